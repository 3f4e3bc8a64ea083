"""A smoke test: proves the set-up in minutes, and measures what the full run would fit."""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from quora_han.core.errors import RunError
from quora_han.core.files import Json, write_text
from quora_han.core.settings import Settings
from quora_han.data.dataset import TEST_ROW
from quora_han.kaggle.kernel import SMOKE_MARKER, kernel_training, make_submission
from quora_han.training.plan import Budget, describe_cuts, fit_plan, models_in_rounds
from quora_han.training.stages import Training
from quora_han.training.workers import Dispatcher, QueuedJob

SMOKE_SETTINGS: Json = {"train_rows": 4000, "folds": 2, "seeds": 1, "epochs": 1}


def smoke_test(settings: Settings, started: float, competition: str) -> None:
    forecast = Forecast(kernel_training(settings, started, competition))
    print(report := "\n".join([*forecast.speeds(), forecast.plan()]), flush=True)
    if stranded := forecast.stranded():
        raise RunError(
            f"The smoke test asked for a GPU and got none: {', '.join(stranded)} ran on the CPU. "
            "A warning above names any GPU that TensorFlow could not use. Without one, check "
            "that your account has a verified phone number and GPU quota left."
        )
    write_text(Path(SMOKE_MARKER), f"This is a smoke test. Do not submit it.\n{report}\n")
    make_submission(settings.with_shared(SMOKE_SETTINGS), started, competition)


class Forecast:
    """Times a few steps of each member on all the data, as the full run's plan does."""

    def __init__(self, training: Training) -> None:
        self.training = training
        with training.prepared() as self.prepared:
            self.models, self.jobs = models_in_rounds(self.prepared.members), self.prepared.jobs
            learners = [self.jobs[model.member].learner for model in self.models]
            probes = [QueuedJob(replace(job, probe=True), name) for name, job in self.jobs.items()]
            scratch, folds = training.folder.scratch, training.settings.folds
            with training.open_workers(scratch, learners * folds) as workers:
                self.dispatcher = Dispatcher(workers, waiting=list(probes))
                for probe in chain.from_iterable(self.dispatcher.rounds()):
                    if probe.failure:
                        raise RunError(f"The smoke test failed. {probe.label}: {probe.failure}")
        self.results = {probe.label: probe.result for probe in probes if probe.result}

    def speeds(self) -> Iterator[str]:
        folds = self.prepared.dataset.folds
        rows = np.count_nonzero((folds != 0) & (folds > TEST_ROW))
        yield f"{'member':<16}{'device (path)':<16}{'documents a second':>20}{'seconds a fold':>16}"
        for name, result in self.results.items():
            passes = self.jobs[name].learner.steps(1)  # A lone row takes one step in each pass.
            speed, seconds = rows * passes / result.cost.train_seconds, result.cost.seconds(1)
            yield f"{name:<16}{result.fitted.device:<16}{speed:>20,.0f}{seconds:>16,.0f}"

    def plan(self) -> str:
        settings, spent = self.training.settings, time.monotonic() - self.training.started
        budget = Budget(settings.time_budget, 0, self.prepared.dataset.size())
        costs = {name: result.cost for name, result in self.results.items()}
        lanes = {name: tuple(self.dispatcher.lane(job)) for name, job in self.jobs.items()}
        for lane in set(lanes.values()) if budget.seconds else ():
            models = [model for model in self.models if lanes[model.member] == lane]
            fit_plan(models, costs, settings.folds, [spent] * len(lane), budget.end, False)
        fitted = f"{sum(bool(model.share) for model in self.models)} of {len(self.models)} models"
        cuts = ", ".join(describe_cuts(self.models)) or "nothing"
        return f"The full run would fit {fitted}. Cut: {cuts}."

    def stranded(self) -> list[str]:
        """The members that should have had a GPU, and did not."""
        on_cpu = [name for name, result in self.results.items() if result.fitted.device == "CPU"]
        return [name for name in on_cpu if self.jobs[name].learner.uses_gpu]
