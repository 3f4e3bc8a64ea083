"""A smoke test: it proves the set-up in minutes, and measures what the full run would fit."""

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

# The small run that follows the measurements.
SMOKE_SETTINGS: Json = {"train_rows": 4000, "folds": 2, "seeds": 1, "epochs": 1}


def smoke_test(settings: Settings, started: float, competition: str) -> None:
    """Print each member's speed and the full run's plan, and then train on a few rows.

    It fails if a network ran on the CPU.
    """
    forecast = Forecast(kernel_training(settings, started, competition))
    report = "\n".join([*forecast.speeds(), forecast.plan()])
    print(report, flush=True)
    if without_gpu := forecast.members_without_gpu():
        raise RunError(
            f"The smoke test asked for a GPU and got none: {', '.join(without_gpu)} ran on the "
            "CPU. If a warning above names a library that cannot use the GPU, pin another image "
            "with `quora-han kaggle push --docker-image NAME`. If it is TensorFlow, you can also "
            'set the backend in kernel/starter.py to "torch" and push with --starter. Without such '
            "a warning, check that your account has a verified phone number and GPU quota left."
        )
    write_text(Path(SMOKE_MARKER), f"This is a smoke test. Do not submit it.\n{report}\n")
    make_submission(settings.with_shared(SMOKE_SETTINGS), started, competition)


class Forecast:
    """Times a few steps of each member on all the data, as the full run does to make its plan."""

    def __init__(self, training: Training) -> None:
        self.training = training
        with training.prepared() as prepared:
            self.dataset = prepared.dataset
            self.jobs = prepared.jobs
            self.models = models_in_rounds(prepared.members)
            probes = [QueuedJob(replace(job, probe=True), name) for name, job in self.jobs.items()]
            self.dispatcher = self.run_probes(probes)
        self.results = {probe.label: probe.result for probe in probes if probe.result}

    def run_probes(self, probes: list[QueuedJob]) -> Dispatcher:
        """Run the probes on as many workers as the full run would open."""
        folds = self.training.settings.folds
        learners = [self.jobs[model.member].learner for model in self.models] * folds
        with self.training.open_workers(self.training.folder.scratch, learners) as workers:
            dispatcher = Dispatcher(workers, waiting=list(probes))
            for probe in chain.from_iterable(dispatcher.rounds()):
                if probe.failure:
                    raise RunError(f"The smoke test failed. {probe.label}: {probe.failure}")
        return dispatcher

    def speeds(self) -> Iterator[str]:
        """The lines of a table with each member's device and speed."""
        folds = self.dataset.folds
        training_rows = np.count_nonzero((folds != 0) & (folds > TEST_ROW))  # Those of fold 0.
        yield f"{'member':<16}{'device (path)':<16}{'documents a second':>20}{'seconds a fold':>16}"
        for name, result in self.results.items():
            passes = self.jobs[name].learner.steps(1)  # A lone row takes one step in each pass.
            speed = training_rows * passes / result.cost.train_seconds
            seconds = result.cost.seconds(1)
            yield f"{name:<16}{result.fitted.device:<16}{speed:>20,.0f}{seconds:>16,.0f}"

    def plan(self) -> str:
        """Say how many models the full run would train within its budget, and what it would cut."""
        if self.training.settings.time_budget:
            self.fit_models_to_budget()
        kept = sum(1 for model in self.models if model.share)
        cuts = ", ".join(describe_cuts(self.models)) or "nothing"
        return f"The full run would fit {kept} of {len(self.models)} models. Cut: {cuts}."

    def fit_models_to_budget(self) -> None:
        """Set each model's share of its steps. GPUs and CPU cores are planned apart."""
        settings = self.training.settings
        spent = time.monotonic() - self.training.started
        budget = Budget(settings.time_budget, 0, self.dataset.size())
        costs = {name: result.cost for name, result in self.results.items()}
        workers_of = {name: tuple(self.dispatcher.lane(job)) for name, job in self.jobs.items()}
        for workers in set(workers_of.values()):
            models = [model for model in self.models if workers_of[model.member] == workers]
            free_at = [spent] * len(workers)
            fit_plan(models, costs, settings.folds, free_at, budget.end, False)

    def members_without_gpu(self) -> list[str]:
        """The members that should have had a GPU, and did not."""
        on_cpu = [name for name, result in self.results.items() if result.fitted.device == "CPU"]
        return [name for name in on_cpu if self.jobs[name].learner.gpu_library]
