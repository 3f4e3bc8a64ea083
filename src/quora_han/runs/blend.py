"""One run from several finished runs that share their folds."""

import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from quora_han.base.errors import InputError
from quora_han.base.files import Json, atomic_path
from quora_han.base.logs import LISTENERS, StageCosts, log, log_only_to, stage
from quora_han.base.names import unused_name
from quora_han.jobs.plan import PlannedModel
from quora_han.runs.claim import ClaimedFolder
from quora_han.runs.folder import job_file
from quora_han.runs.imported import ImportedRun
from quora_han.runs.results import Outcome
from quora_han.runs.run import Run
from quora_han.settings.settings import RUN_WIDE_KEYS, Settings
from quora_han.tables.dataset import Dataset
from quora_han.tables.form import submission_form
from quora_han.tasks.task import Task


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
    task, folder = replace(runs[0].task, threshold=threshold), ClaimedFolder(out)
    rows = shared_rows(runs, task)
    if any(run.task.metric != task.metric for run in runs):
        log.warning("the runs differ in their metrics, and the blend follows %s", task.metric)
    shared = {key: getattr(flat, key) for key in (*RUN_WIDE_KEYS, "teacher")}
    members: dict[str, Settings] = {}
    vectors: Json = {}
    copies: list[tuple[Run, PlannedModel, PlannedModel]] = []
    for run in runs:
        renamed = {
            n: merged_name(n, record, vectors) for n, record in run.record["vectors"].items()
        }
        for old_name, member in run.members.items():
            name = unused_name(old_name, set(members))
            sets = tuple(renamed.get(old, old) for old in member.vectors)
            seeds = len(run.models[old_name])
            members[name] = replace(member, name=name, vectors=sets, seeds=seeds, **shared)
            copies += [(run, model, replace(model, member=name)) for model in run.models[old_name]]
    settings = replace(flat, members=tuple(members.values()))
    plan = [model for _, _, model in copies]

    costs: StageCosts = {}
    with folder.claimed(overwrite=overwrite), log_only_to(*LISTENERS.get(), folder.add_to_log):
        described = {name: member.flat() for name, member in members.items()}
        record: Json = {"data_digest": "", "teacher": "of a member" * any(map(was_taught, runs))}
        record["inputs"] = max((run.record.get("inputs", []) for run in runs), key=bool)
        folder.start(record | {"vectors": vectors, "members": described}, settings)
        log.info("blending %s", ", ".join(str(run.path) for run in runs))
        with stage("blend", costs):
            folder.save_plan(plan)
            write_bytes(runs[0].files["lengths.npy"], out / "lengths.npy")
            for run, old, new in copies:
                for fold in range(settings.folds):
                    stem, target = job_file(old, fold).removesuffix("npz"), job_file(new, fold)
                    for file in (name for name in run.files if name.startswith(stem)):
                        write_bytes(run.files[file], (out / target).with_suffix(Path(file).suffix))
            outcome = Outcome(folder, plan, rows)
            metrics = outcome.score()
            outcome.write_tables()
            # A run keeps only the text of its own worst mistakes, so the blend's come from those.
            analyses = [run.read("analysis.json") for run in runs]
            texts = {row["row"]: row["text"] for part in analyses for row in part["mistakes"]}
            coverage = max(analyses, key=lambda part: "unknown_words" in part)
            folder.write("analysis.json", coverage | {"mistakes": outcome.mistakes(texts)})
        outcome.finish(metrics, plan, costs)
    return Run(out)


def was_taught(run: Run) -> bool:
    return bool(run.record.get("teacher")) or any(m.teacher for m in run.members.values())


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
    targets, folds = table[keys[2:]].to_numpy(), table["fold"].to_numpy()
    rows = Dataset(task, table["qid"].tolist(), ids, [], targets, folds)
    if ids:  # The first run's submission stands in for the competition's sample.
        header, *cells = csv.reader(io.StringIO(first.files["submission.csv"].decode(), newline=""))
        path, sample = first.path / "submission.csv", (header, list(zip(*cells, strict=True)))
        form = submission_form(path, sample, task, ids, first.settings, set())
        rows.submission = form or rows.submission
    return rows


def merged_name(name: str, record: Json, merged: Json) -> str:
    """Add a vector set to `merged`, under a new name if another set already has its own."""
    if merged.get(name, record)["digest"] != record["digest"]:
        name = unused_name(name, set(merged))
    merged.setdefault(name, record)
    return name


def write_bytes(content: bytes, target: Path) -> None:
    with atomic_path(target) as partial:
        partial.write_bytes(content)
