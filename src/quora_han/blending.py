"""One run from several finished runs that share their folds."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quora_han.base.errors import InputError
from quora_han.base.files import atomic_path, write_text
from quora_han.base.logs import log, log_to_file, stage
from quora_han.config.load import config_text
from quora_han.config.settings import RUN_WIDE_KEYS, Settings, unused_name
from quora_han.pipeline.folder import RunFolder
from quora_han.pipeline.results import Outcome, ScoredRows
from quora_han.pipeline.run import Run, read_result_table
from quora_han.training.planner import PlannedModel


def blend_runs(runs: Sequence[Run], out: Path, overwrite: bool = False) -> Run:
    """Copy the runs' members into `out`, and fit a new blend and threshold over them all."""
    if len({run.path.resolve() for run in runs} - {out.resolve()}) < max(len(runs), 2):
        raise InputError("Name two or more different runs, and another folder for --out.")
    rows, folder = shared_rows(runs), RunFolder(out)
    flat = replace(runs[0].settings, threshold="auto", time_budget=0, name="", members=())
    run_wide = {key: getattr(flat, key) for key in RUN_WIDE_KEYS}
    members: dict[str, Settings] = {}
    vectors: dict[str, Any] = {}
    copies: list[tuple[Run, PlannedModel, PlannedModel]] = []
    for run in runs:
        renamed = {
            n: merged_name(n, record, vectors) for n, record in run.record["vectors"].items()
        }
        for old_name, member in run.members.items():
            name = unused_name(old_name, set(members))
            sets = tuple(renamed.get(old, old) for old in member.vectors)
            seeds = len(run.models[old_name])
            members[name] = replace(member, name=name, vectors=sets, seeds=seeds, **run_wide)
            copies += [(run, model, replace(model, member=name)) for model in run.models[old_name]]
    settings = replace(flat, members=tuple(members.values()))
    plan = [model for _, _, model in copies]

    costs: dict[str, dict[str, float]] = {}
    with folder.claimed(overwrite=overwrite), log_to_file() as start_log_file:
        described = {name: member.flat() for name, member in members.items()}
        folder.start({"data_digest": "", "vectors": vectors, "members": described})
        start_log_file(out / "train.log")
        log.info("blending %s", ", ".join(str(run.path) for run in runs))
        with stage("blend", costs):
            write_text(out / "config.toml", config_text(settings))
            folder.save_plan(plan)
            copy_whole(runs[0].path / "lengths.npy", out / "lengths.npy")
            for run, old, new in copies:
                for fold in range(settings.folds):
                    copy_whole(run.folder.job_path(old, fold), folder.job_path(new, fold))
            outcome = Outcome(folder, plan, rows, settings)
            metrics = outcome.score()
            outcome.write_tables()
            # A run keeps only the text of its own worst mistakes, so the blend's come from those.
            analyses = [run.folder.read("analysis.json") for run in runs]
            texts = {row["row"]: row["text"] for part in analyses for row in part["mistakes"]}
            coverage = max(analyses, key=lambda part: "unknown_words" in part)
            folder.write("analysis.json", coverage | {"mistakes": outcome.mistakes(texts)})
        outcome.finish(metrics, plan, costs)
    return Run(out)


def shared_rows(runs: Sequence[Run]) -> ScoredRows:
    def test_ids(run: Run) -> list[str] | None:
        has_test = run.metrics["rows"]["test"]
        return read_result_table(run.path / "test.csv")["qid"].tolist() if has_test else None

    first, keys = runs[0], ["qid", "fold", "target"]
    table, ids = first.oof()[keys], test_ids(first)
    for run in runs[1:]:
        if not run.oof()[keys].equals(table) or test_ids(run) != ids:
            raise InputError(
                f"{run.path} and {first.path} differ in their rows or folds. Train both on the "
                "same files, with the same folds, fold_seed and train_rows."
            )
    return ScoredRows(
        table["qid"].tolist(), table["target"].to_numpy(), table["fold"].to_numpy(), ids
    )


def merged_name(name: str, record: dict[str, Any], merged: dict[str, Any]) -> str:
    """Add a vector set to `merged`, under a new name if another set already has its own."""
    if merged.get(name, record)["digest"] != record["digest"]:
        name = unused_name(name, set(merged))
    merged.setdefault(name, record)
    return name


def copy_whole(source: Path, target: Path) -> None:
    with atomic_path(target) as partial:
        shutil.copyfile(source, partial)
