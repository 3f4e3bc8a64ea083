"""One run from several finished runs that share their folds.

The rows that several runs share. Like ids prove little, as they may be mere row numbers.
"""

import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError, unused_name
from quora_han.core.files import Json, atomic_path
from quora_han.core.logs import LISTENERS, StageCosts, log, log_only_to, stage
from quora_han.core.settings import RUN_WIDE_KEYS, Settings
from quora_han.data.dataset import Dataset
from quora_han.data.submission import submission_form
from quora_han.data.vector_lookup import are_same_vectors
from quora_han.models.learner import TENSOR_FILE
from quora_han.tasks.task import Task
from quora_han.training.claim import ClaimedFolder
from quora_han.training.folder import job_file
from quora_han.training.imported import ImportedRun
from quora_han.training.plan import PlannedModel
from quora_han.training.records import Provenance, are_other_rows, maker_record, merged_data_record
from quora_han.training.results import RunResults
from quora_han.training.run import COPY_AGAIN, Run


def blend_runs(runs: Sequence[Run], out: Path, overwrite: bool = False) -> Run:
    """Copy the runs' members into `out`, and fit a new blend and threshold over them all."""
    if len({run.path.resolve() for run in runs} - {out.resolve()}) < max(len(runs), 2):
        raise InputError("Name two or more different runs, and another folder for --out.")
    runs = sorted(runs, key=lambda run: isinstance(run, ImportedRun))  # A run has the form.
    searches = [run.settings.threshold for run in runs]
    promises = [search for search in searches if ":" in str(search)]
    threshold = [*promises, "smooth" if "smooth" in searches else "auto"][0]
    flat = replace(runs[0].settings, threshold=threshold, time_budget=0, name="", members=())
    flat = replace(flat, teacher=(), teach_on_test=False)  # Teachers stay in their own runs.
    rows = shared_rows(runs, task := replace(runs[0].task, threshold=threshold))
    if any(run.task.metric != task.metric for run in runs):
        log.warning("the runs differ in their metrics, and the blend follows %s", task.metric)
    shared = {key: getattr(flat, key) for key in (*RUN_WIDE_KEYS, "teacher")}
    members: dict[str, Settings] = {}
    vectors: Json = {}
    origins: dict[str, tuple[Run, str]] = {}  # Each member's run, and its name there.
    for run in runs:
        renamed = {
            n: merged_name(n, record, vectors) for n, record in run.record["vectors"].items()
        }
        for old_name, member in run.members.items():
            name = unused_name(old_name, set(members))
            sets = tuple(renamed.get(old, old) for old in member.vectors)
            seeds = len(run.models[old_name])
            members[name] = replace(member, name=name, vectors=sets, seeds=seeds, **shared)
            origins[name] = run, old_name
    settings = replace(flat, members=tuple(members.values()))
    plan = merged_plan(runs, origins)

    costs: StageCosts = {}
    with (
        ClaimedFolder(out).claimed(overwrite=overwrite, aside=True) as folder,
        log_only_to(*LISTENERS.get(), folder.add_to_log),
    ):
        described = {name: member.flat() for name, member in members.items()}
        record: Json = {"data_digest": "", "teacher": "of a member" * any(map(was_taught, runs))}
        record = maker_record() | merged_data_record([run.record for run in runs]) | record
        folder.start(record | {"vectors": vectors, "members": described}, settings)
        log.info("blending %s", ", ".join(str(run.path) for run in runs))
        with stage("blend", costs):
            folder.save_plan(plan)
            write_bytes(runs[0].files["lengths.npy"], folder.path / "lengths.npy")
            copied = [copy_jobs(*origin, name, folder.path) for name, origin in origins.items()]
            analyses = [run.read("analysis.json") for run in runs]
            rows.blank = next((a["blank_rows"] for a in analyses if "blank_rows" in a), rows.blank)
            outcome = RunResults(folder, list(chain(*copied)), rows)
            metrics = outcome.score()
            for member in metrics["members"]:
                check_as_scored(*origins[member["name"]], member["average_precision"])
            outcome.write_tables()
            # A run keeps only the text of its own worst mistakes, so the blend's come from those.
            texts = {row["row"]: row["text"] for part in analyses for row in part["mistakes"]}
            coverage = max(analyses, key=lambda part: "unknown_words" in part)
            own = {"blank_rows": rows.blank, "mistakes": outcome.mistakes(texts)}
            folder.write("analysis.json", coverage | own)
        outcome.finish(metrics, plan, costs)
    return Run(out)


def merged_plan(runs: Sequence[Run], origins: dict[str, tuple[Run, str]]) -> list[PlannedModel]:
    """The members' models, with whatever was cut or dropped in their own runs."""
    plan, taken = [], set(origins)
    for run in runs:
        names = {old: new for new, (owner, old) in origins.items() if owner is run}
        for model in (PlannedModel(**entry) for entry in run.read("plan.json")["models"]):
            if model.member not in names and (model.failure or model.share < 1):
                names[model.member] = unused_name(model.member, taken)
                taken.add(names[model.member])
            if model.member in names:
                plan.append(replace(model, member=names[model.member]))
    return plan


def copy_jobs(run: Run, old_name: str, name: str, out: Path) -> list[PlannedModel]:
    copies = [replace(model, member=name) for model in run.models[old_name]]
    for old, new in zip(run.models[old_name], copies, strict=True):
        for fold in range(run.settings.folds):
            write_bytes(run.files[file := job_file(old, fold)], target := out / job_file(new, fold))
            if (tensors := file.removesuffix(".npz") + TENSOR_FILE) in run.files:
                write_bytes(run.files[tensors], target.with_suffix(TENSOR_FILE))
    return copies


def check_as_scored(run: Run, name: str, precision: float) -> None:
    [own] = (member for member in run.metrics["members"] if member["name"] == name)
    if abs(own["average_precision"] - precision) > 1e-6:
        raise InputError(f"{run.path}: the models of {name} do not fit its folds. {COPY_AGAIN}")


def was_taught(run: Run) -> bool:
    return bool(run.record.get("teacher")) or any(m.teacher for m in run.members.values())


def merged_name(name: str, record: Json, merged: Json) -> str:
    """Add a vector set to `merged`, under a new name if another set already has its own."""
    if not are_same_vectors(merged.get(name, record), record):
        name = unused_name(name, set(merged))
    merged.setdefault(name, record)
    return name


def write_bytes(content: bytes, target: Path) -> None:
    with atomic_path(target) as partial:
        partial.write_bytes(content)


SURE_DEVIATIONS = 5


def shared_rows(runs: Sequence[Run], task: Task) -> Dataset:
    first, keys = runs[0], ["qid", "fold", *task.columns("target")]
    table, ids = first.oof()[keys], first.test_ids()
    for run in runs[1:]:
        is_alike = run.task.name == task.name and run.oof().reindex(columns=keys).equals(table)
        if not is_alike or run.test_ids() != ids:
            raise InputError(
                f"{run.path} and {first.path} differ in their rows or folds, or in test.csv. "
                "Train both on the same files, with the same folds, fold_seed and train_rows."
            )
    for one, other in combinations(runs, 2):
        check_same_texts(one, other)
    targets, folds = table[keys[2:]].to_numpy(), table["fold"].to_numpy()
    rows = Dataset(task, table["qid"].tolist(), ids, [], targets, folds)
    if ids:  # The first run's submission stands in for the competition's sample.
        header, *cells = csv.reader(io.StringIO(first.files["submission.csv"].decode(), newline=""))
        path, sample = first.path / "submission.csv", (header, list(zip(*cells, strict=True)))
        form = submission_form(path, sample, task, ids, first.settings, set())
        rows.submission = form or rows.submission
    return rows


def check_same_texts(one: Run, other: Run) -> None:
    ours, theirs = (Provenance(run.record, run.settings) for run in (one, other))
    parts = [part for part in ("train", "test") if are_other_rows(ours, theirs, part)]
    if parts or (not ours.marks("test") & theirs.marks("test") and disagree_on_test(one, other)):
        files = "training files" if "train" in parts else "test files"
        raise InputError(
            f"{other.path} and {one.path} were made on different {files}, though the ids agree. "
            "Train both on the same files."
        )


def disagree_on_test(one: Run, other: Run) -> bool:
    """For runs with no record to compare: models that agree out of fold agree on the same rows."""

    def agreement(name: str) -> float:
        tables = (run.table(name)[run.task.columns("probability")] for run in (one, other))
        ranks = [table.rank().to_numpy().ravel() for table in tables]
        return np.corrcoef(ranks)[0, 1] if all(map(np.ptp, ranks)) else np.nan

    if not (rows := one.metrics["rows"]["test"]):
        return False
    known, tested = agreement("oof.csv"), agreement("test.csv")
    return tested < min(known / 3, known - SURE_DEVIATIONS / np.sqrt(rows))
