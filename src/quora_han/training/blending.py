"""One run from several finished runs that share their folds, without training."""

import csv
import io
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from quora_han.core.errors import InputError, unused_name
from quora_han.core.files import Json
from quora_han.core.logs import LISTENERS, StageCosts, log, log_only_to, stage
from quora_han.core.settings import RUN_WIDE_KEYS, Settings
from quora_han.data.dataset import Dataset
from quora_han.data.rows import Rows
from quora_han.data.submission import SampleSubmission
from quora_han.data.vector_lookup import are_same_vectors
from quora_han.tasks.metrics import target_rate
from quora_han.tasks.task import Task
from quora_han.training.claim import ClaimedFolder
from quora_han.training.folder import RunFolder, job_file, tensor_file
from quora_han.training.imported import ImportedRun
from quora_han.training.plan import PlannedModel
from quora_han.training.records import (
    MemberMetrics,
    figure,
    merged_data_record,
    mistaken_rows,
    new_run_record,
)
from quora_han.training.results import RunResults
from quora_han.training.run import COPY_AGAIN, Run

# Two runs' test predictions count as unrelated only if their correlation falls this many standard
# errors below the one that they have out of fold.
SURE_STANDARD_ERRORS = 5


class Origin(NamedTuple):
    """The run that a member of the blend comes from, and its name there."""

    run: Run
    name: str


def blend_runs(runs: Sequence[Run], out: Path, overwrite: bool = False) -> Run:
    """Copy the runs' members into `out`, and fit a new blend and threshold over them all."""
    distinct = {run.path.resolve() for run in runs} - {out.resolve()}
    if len(runs) < 2 or len(distinct) < len(runs):
        raise InputError("Name two or more different runs, and another folder for --out.")
    # The first run gives the settings and the submission's form, which imported tables lack.
    runs = sorted(runs, key=lambda run: isinstance(run, ImportedRun))
    shared = shared_settings(runs)
    task = replace(runs[0].task, threshold=shared.threshold)
    dataset = shared_dataset(runs, task)
    if any(run.task.metric != task.metric for run in runs):
        log.warning("the runs differ in their metrics, and the blend follows %s", task.metric)

    members, origins, vectors = merged_members(runs, shared)
    plan = merged_plan(runs, origins)
    encoders = {one.folder: run.encoder_files(one) for run in runs for one in run.frozen_encoders()}
    record = new_run_record(
        merged_data_record([run.record for run in runs]),
        data_digest="",
        vectors=vectors,
        members={name: member.flat() for name, member in members.items()},
        teacher="of a member" if any(map(was_taught, runs)) else "",
        plugins={key: one for run in runs for key, one in run.record.get("plugins", {}).items()},
        encoders=encoders,
    )

    costs: StageCosts = {}
    with (
        ClaimedFolder(out).claimed(overwrite=overwrite, aside=True) as folder,
        log_only_to(*LISTENERS.get(), folder.add_to_log),
    ):
        settings = replace(shared, members=tuple(members.values()))
        folder.start(record, settings)
        log.info("blending %s", ", ".join(str(run.path) for run in runs))
        with stage("blend", costs):
            folder.save_plan(plan)
            for name, files in encoders.items():
                folder.save_encoder(name, files)
            folder.write_bytes("lengths.npy", runs[0].files["lengths.npy"])
            folder.save_labelled(np.concatenate([run.labelled_hashes() for run in runs]))
            models = []
            for name, origin in origins.items():
                models += copy_jobs(origin, name, folder)
            results = RunResults(folder, models, dataset, settings)
            metrics = results.score()
            for member in metrics["members"]:
                check_as_scored(origins[member["name"]], member)
            results.write_tables()
            write_analysis(runs, results)
        results.finish(metrics, plan, costs)
    return Run(out)


def shared_settings(runs: Sequence[Run]) -> Settings:
    """The first run's settings, with the most demanding threshold rule of any, and no members."""
    rules = [run.settings.threshold for run in runs]
    side_columns = dict.fromkeys(name for run in runs for name in run.settings.feature_columns)
    usual = "smooth" if "smooth" in rules else "auto"
    return replace(
        runs[0].settings,
        threshold=next(filter(target_rate, rules), usual),
        feature_columns=tuple(side_columns),
        time_budget=0,
        name="",
        members=(),
        teacher=(),  # Teachers stay in their own runs.
        teach_on_test=False,
    )


def was_taught(run: Run) -> bool:
    """Whether a member of the run learned from a teacher."""
    return bool(run.record.get("teacher")) or any(member.teacher for member in run.members.values())


def merged_members(
    runs: Sequence[Run], shared: Settings
) -> tuple[dict[str, Settings], dict[str, Origin], dict[str, Json]]:
    """Every run's members under distinct names, where each came from, and their vector sets."""
    shared_values = {key: getattr(shared, key) for key in (*RUN_WIDE_KEYS, "teacher")}
    members: dict[str, Settings] = {}
    origins: dict[str, Origin] = {}
    vectors: dict[str, Json] = {}
    for run in runs:
        set_names = {
            name: add_vector_set(name, record, vectors)
            for name, record in run.record["vectors"].items()
        }
        for old_name, member in run.members.items():
            name = unused_name(old_name, set(members))
            members[name] = replace(
                member,
                name=name,
                vectors=tuple(set_names.get(old, old) for old in member.vectors),
                seeds=len(run.models[old_name]),
                **shared_values,
            )
            origins[name] = Origin(run, old_name)
    return members, origins, vectors


def add_vector_set(name: str, record: Json, merged: dict[str, Json]) -> str:
    """Add a set to `merged`, and return its name there: a new one, if another set has its own."""
    if name in merged and not are_same_vectors(merged[name], record):
        name = unused_name(name, set(merged))
    merged.setdefault(name, record)
    return name


def merged_plan(runs: Sequence[Run], origins: dict[str, Origin]) -> list[PlannedModel]:
    """The members' models, with whatever was cut or dropped in their own runs."""
    plan = []
    taken = set(origins)
    for run in runs:
        new_names = {origin.name: name for name, origin in origins.items() if origin.run is run}
        for entry in run.read("plan.json")["models"]:
            model = PlannedModel(**entry)
            if model.member not in new_names and (model.failure or model.share < 1):
                new_names[model.member] = unused_name(model.member, taken)
                taken.add(new_names[model.member])
            if model.member in new_names:
                plan.append(replace(model, member=new_names[model.member]))
    return plan


def copy_jobs(origin: Origin, name: str, folder: RunFolder) -> list[PlannedModel]:
    """Copy a member's files into `folder` under its new name, and return its models."""
    run = origin.run
    copies = []
    for model in run.models[origin.name]:
        copy = replace(model, member=name)
        for fold in range(run.settings.folds):
            folder.write_bytes(job_file(copy, fold), run.files[job_file(model, fold)])
            if tensor_file(model, fold) in run.files:
                folder.write_bytes(tensor_file(copy, fold), run.files[tensor_file(model, fold)])
        copies.append(copy)
    return copies


def check_as_scored(origin: Origin, copied: MemberMetrics) -> None:
    """Refuse a member whose copied jobs do not score as they did in its own run."""
    run, name = origin
    [original] = (member for member in run.metrics["members"] if member["name"] == name)
    key = run.task.ranking_name
    if abs(figure(original, key) - figure(copied, key)) > 1e-6:
        raise InputError(f"{run.path}: the models of {name} do not fit its folds. {COPY_AGAIN}")


def write_analysis(runs: Sequence[Run], results: RunResults) -> None:
    """Write the blend's analysis.json from those of its runs."""
    analyses = [run.analysis() for run in runs]
    with_vectors = next((one for one in analyses if "unknown_words" in one), analyses[0])
    # A run keeps only the texts of its own worst mistakes, so the blend's are chosen among those.
    known = {mistake["row"]: mistake for one in analyses for mistake in one["mistakes"]}
    side = {column["name"]: column for one in analyses for column in one.get("side_columns", [])}
    own = {
        "blank_rows": results.dataset.blank,
        "mistakes": results.mistakes(mistaken_rows(list(known.values())), list(known)),
        "side_columns": list(side.values()),
    }
    results.write_analysis({**with_vectors, **own})


def shared_dataset(runs: Sequence[Run], task: Task) -> Dataset:
    """The rows that all the runs have, without their texts. Runs that differ are refused."""
    first = runs[0]
    columns = ["qid", "fold", *task.columns("target")]
    table = first.oof()[columns]
    test_ids = first.test_ids()
    for run in runs[1:]:
        if run.task.name == task.name and run.task.columns("target") != task.columns("target"):
            raise InputError(
                f"{run.path} and {first.path} differ in their classes, or in the order of those. "
                "Train both on the same files, with any --extra-train in the same order."
            )
        is_alike = run.task.name == task.name and run.oof().reindex(columns=columns).equals(table)
        if not is_alike or run.test_ids() != test_ids:
            raise InputError(
                f"{run.path} and {first.path} differ in their rows or folds, or in test.csv. "
                "Train both on the same files, with the same folds, fold_seed and train_rows."
            )
        if len(run.settings.pair_columns) != len(first.settings.pair_columns):
            raise InputError(
                f"Only one of {run.path} and {first.path} reads a pair, so no one row would suit "
                "both. Train both with --pair."
            )
    for one, other in combinations(runs, 2):
        check_same_texts(one, other)

    targets = table[task.columns("target")].to_numpy()
    ids, folds = table["qid"].tolist(), table["fold"].to_numpy()
    dataset = Dataset(task, ids, test_ids, Rows([]), targets, folds)
    # With side columns no row is blank, so a run that has some comes first.
    for run in sorted(runs, key=lambda run: not run.settings.feature_columns):
        if blank := run.analysis().get("blank_rows"):
            dataset.blank = blank
            break
    if test_ids:  # The first run's submission stands in for the competition's sample.
        header, *rows = csv.reader(io.StringIO(first.files["submission.csv"].decode(), newline=""))
        table = header, list(zip(*rows, strict=True))
        sample = SampleSubmission(first.path / "submission.csv", table, task, first.settings)
        dataset.submission_order = first.analysis().get("submission_order", [])
        form = sample.form_of_run(test_ids, dataset.submission_order)
        dataset.submission = form or dataset.submission
    return dataset


def check_same_texts(one: Run, other: Run) -> None:
    """Two runs can share their ids and still be on different texts, so the texts are checked."""
    ours, theirs = one.provenance, other.provenance
    if ours.differs_from(theirs, "train"):
        files = "training files"
    elif ours.differs_from(theirs, "test") or (
        not ours.shares(theirs, "test") and disagree_on_test(one, other)
    ):
        files = "test files"
    else:
        return
    raise InputError(
        f"{other.path} and {one.path} were made on different {files}, though the ids agree. "
        "Train both on the same files."
    )


def disagree_on_test(one: Run, other: Run) -> bool:
    """Whether two runs agree far less on the test rows than out of fold.

    That exposes different test files where the runs have no digests to compare.
    """

    def rank_correlation(name: str) -> float:
        tables = (run.table(name)[run.task.columns("probability")] for run in (one, other))
        ranks = [table.rank().to_numpy().ravel() for table in tables]
        return np.corrcoef(ranks)[0, 1] if all(map(np.ptp, ranks)) else np.nan

    rows = one.metrics["rows"]["test"]
    if not rows:
        return False
    out_of_fold = rank_correlation("oof.csv")
    noise = SURE_STANDARD_ERRORS / np.sqrt(rows)
    return rank_correlation("test.csv") < min(out_of_fold / 3, out_of_fold - noise)
