"""The whole job: read, tokenise, look up vectors, cross-validate, choose the threshold, write."""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quora_han.base.errors import InputError
from quora_han.base.files import atomic_path, write_text
from quora_han.base.logs import log, log_to_console, log_to_file, stage
from quora_han.config.load import config_text, load_settings
from quora_han.config.settings import Settings
from quora_han.data.corpus import Corpus
from quora_han.pipeline.folder import RunFolder
from quora_han.pipeline.inputs import Inputs, read_inputs
from quora_han.pipeline.prepare import Prepared, prepare_jobs, tokenise
from quora_han.pipeline.results import Outcome, ScoredRows, library_versions
from quora_han.pipeline.run import Run, as_paths
from quora_han.pipeline.sources import as_stores, choose_sources
from quora_han.training.planner import PlannedModel
from quora_han.training.scheduler import Budget, Scheduler
from quora_han.training.workers import WorkerOpener, open_workers

MAX_WORKERS = 256
WRITING_SECONDS, WRITING_SECONDS_PER_ROW = 2.0, 3e-5


def train(
    input_dir: Path | str,
    out: Path | str,
    settings: Settings | None = None,
    *,
    vectors: Sequence[Path | str] = (),
    extra_train: Path | str | None = None,
    resume: bool = False,
    overwrite: bool = False,
    workers: int | WorkerOpener | None = 1,
    stream_vectors: bool = False,
    require_test: bool = False,
    started: float | None = None,
) -> Run:
    """Cross-validate on `input_dir`, fill the run folder `out`, and return the finished run.

    `workers=None` suits the machine. More than one worker spawns processes, so a script must
    call this under `if __name__ == "__main__":`. `stream_vectors` reads the vector files without
    making a store. The time budget counts from `started`, on the `time.monotonic` clock, or else
    from this call.
    """
    started = time.monotonic() if started is None else started
    settings = settings or load_settings()
    folder, extra = Path(input_dir), Path(extra_train) if extra_train else None
    if Path(out).resolve() == folder.resolve():
        raise InputError(f"{out}: a run would overwrite the input's files. Choose another folder.")
    training = Training(
        Path(out), settings, as_paths(vectors), folder, stream_vectors, workers, started
    )
    read = partial(read_inputs, folder, settings, extra, require_test)
    return training.run(read, resume=resume, overwrite=overwrite)


@dataclass
class Training:
    out: Path
    settings: Settings
    vectors: Sequence[Path]
    input_dir: Path | None
    stream_vectors: bool
    workers: int | WorkerOpener | None
    started: float
    costs: dict[str, dict[str, float]] = field(default_factory=dict, init=False)

    def run(self, read: Callable[[], Inputs], *, resume: bool, overwrite: bool) -> Run:
        log_to_console()
        if isinstance(self.workers, int) and not 1 <= self.workers <= MAX_WORKERS:
            raise InputError(f"workers must be from 1 to {MAX_WORKERS}, not {self.workers}.")
        folder = self.folder = RunFolder(self.out)
        with folder.claimed(resume=resume, overwrite=overwrite), log_to_file() as start_log_file:
            log.info("versions: %s", ", ".join(map(" ".join, library_versions().items())))
            with stage("read", self.costs):
                inputs = read()
                members, sources = choose_sources(
                    self.settings.named_members(), self.vectors, self.input_dir
                )
            with stage("tokenise", self.costs):
                corpora = tokenise(inputs.texts, members)
            with stage("vectors", self.costs):
                sources = sources if self.stream_vectors else as_stores(sources)
                prepared = prepare_jobs(inputs, members, corpora, sources, folder.scratch)
            resumed = self.open_folder(inputs, prepared, resume)
            start_log_file(self.out / "train.log")

            scored = len(inputs.train_ids)
            rows = ScoredRows(
                inputs.train_ids, inputs.labels[:scored], inputs.folds[:scored], inputs.test_ids
            )
            with stage("cross-validate", self.costs):
                plan, complete = self.cross_validate(prepared, rows, resumed)
            with stage("threshold", self.costs):
                outcome = Outcome(folder, complete, rows, self.settings)
                metrics = outcome.score()
            with stage("write", self.costs):
                outcome.write_tables()
                self.write_lengths(next(iter(corpora.values())), scored)
                mistakes = outcome.mistakes(inputs.texts)
                folder.write("analysis.json", prepared.coverage | {"mistakes": mistakes})
            outcome.finish(metrics, plan, self.costs)
        return Run(self.out)

    def open_folder(self, inputs: Inputs, prepared: Prepared, resume: bool) -> bool:
        """Start the run folder, or check that it holds this very run. Says if it is resumed."""
        record = {
            "data_digest": inputs.digest(),
            "vectors": prepared.vector_records,
            "members": {name: job.settings.flat() for name, job in prepared.templates.items()},
        }
        resumed = resume and self.folder.has_work()
        if resumed:
            self.check_unchanged(json.loads(json.dumps(record)))
            self.folder.write("run.json", self.folder.read("run.json") | record)
            (self.out / "metrics.json").unlink(missing_ok=True)
        else:
            self.folder.start(record)
            write_text(self.out / "config.toml", config_text(self.settings))
        return resumed

    def check_unchanged(self, record: dict[str, Any]) -> None:
        def digests(record: dict[str, Any]) -> list[str]:
            return [entry["digest"] for entry in record["vectors"].values()]

        saved, config = self.folder.read("run.json"), self.out / "config.toml"
        before = load_settings("han", config)
        if before != self.settings:
            keys = [key for key, value in vars(before).items() if value != vars(self.settings)[key]]
            cause = f"the settings changed ({', '.join(keys)}). Pass --config {config}"
        elif saved["data_digest"] != record["data_digest"]:
            cause = "the data changed. Pass the same --input and --extra-train"
        elif digests(saved) != digests(record):
            cause = "the vectors changed. Pass the same --vectors"
        else:
            return
        raise InputError(f"{self.out}: cannot resume, because {cause}, or use --overwrite.")

    def cross_validate(
        self, prepared: Prepared, rows: ScoredRows, resumed: bool
    ) -> tuple[list[PlannedModel], list[PlannedModel]]:
        """Returns the plan as it ended, and its complete models."""
        settings, folder = self.settings, self.folder
        if resumed:
            plan = [replace(model, failure="") for model in folder.saved_plan()]
            log.info("resuming: %d jobs are done", len(list(self.out.glob("models/*/seed*.npz"))))
        else:
            plan = [
                PlannedModel(name, job.seed + offset)
                for name, job in prepared.templates.items()
                for offset in range(int(job.settings.seeds))
            ]
        budget = None
        if settings.time_budget:
            row_count = len(rows.ids) + len(rows.test_ids or [])
            reserve = WRITING_SECONDS + WRITING_SECONDS_PER_ROW * row_count
            budget = Budget(settings.time_budget, self.started, reserve)

        def keep_a_submission(complete: list[PlannedModel]) -> None:
            Outcome(folder, complete, rows, settings).write_interim_submission()

        with open_workers(self.workers, folder.scratch, len(plan) * settings.folds) as workers:
            scheduler = Scheduler(
                plan,
                prepared.templates,
                settings.folds,
                workers,
                folder,
                budget,
                resumed,
                keep_a_submission,
            )
            return plan, scheduler.run()

    def write_lengths(self, corpus: Corpus, rows: int) -> None:
        lengths = [np.diff(corpus.token_offsets()), np.diff(corpus.document_offsets)]
        with atomic_path(self.out / "lengths.npy") as partial_path:
            np.save(partial_path, np.stack(lengths, axis=1)[:rows].astype(np.int32))
