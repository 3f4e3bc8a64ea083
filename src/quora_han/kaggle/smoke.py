"""A smoke test: proves the set-up in minutes, and measures what the full run would fit."""

import math
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

from quora_han.base.errors import RunError
from quora_han.base.files import Json, write_text
from quora_han.jobs.dispatch import Dispatcher, Ticket
from quora_han.jobs.job import JobResult
from quora_han.jobs.plan import Budget, describe_cuts, fit_plan, models_in_rounds
from quora_han.kaggle.competition import SMOKE_MARKER
from quora_han.kaggle.kernel import kernel_training, make_submission
from quora_han.settings.combine import combine_settings
from quora_han.tables.dataset import TEST_ROW
from quora_han.training.prepare import Preparation
from quora_han.training.stages import Training

SMOKE_SETTINGS = {"train_rows": 4000, "folds": 2, "seeds": 1, "epochs": 1}


def smoke_test(preset: str, overrides: Json, started: float) -> None:
    forecast(kernel_training(combine_settings(preset, overrides), started))
    write_text(Path(SMOKE_MARKER), "This run used a few thousand rows. Do not submit it.\n")
    make_submission(preset, overrides | SMOKE_SETTINGS, started)


def forecast(training: Training) -> None:
    """Time a few steps of each member on all the data, as the full run's plan does."""
    with training.prepared() as prepared:
        models, folds = models_in_rounds(prepared.members), training.settings.folds
        learners = [prepared.learners[model.member] for model in models] * folds
        with training.open_workers(training.folder.scratch, learners) as workers:
            probes = [Ticket(replace(job, probe=True), name) for name, job in prepared.jobs.items()]
            dispatcher = Dispatcher(workers, waiting=list(probes))
            for _ in dispatcher.rounds():
                pass
    if failed := next((probe for probe in probes if probe.failure), None):
        raise RunError(f"The smoke test failed. {failed.label}: {failed.failure}")
    results = {probe.label: probe.result for probe in probes if probe.result}
    print_speeds(prepared, results)

    seconds, costs = training.settings.time_budget, {name: r.cost for name, r in results.items()}
    end = Budget(seconds, 0, len(prepared.dataset.texts)).end if seconds else math.inf
    lanes = {name: tuple(dispatcher.lane(job)) for name, job in prepared.jobs.items()}
    for lane in set(lanes.values()):
        own = [model for model in models if lanes[model.member] == lane]
        fit_plan(own, costs, folds, [time.monotonic() - training.started] * len(lane), end, False)
    fitted, cuts = sum(bool(model.share) for model in models), ", ".join(describe_cuts(models))
    print(f"The full run would fit {fitted} of {len(models)} models. Cut: {cuts or 'nothing'}.")

    on_cpu = [name for name, result in results.items() if result.fitted.device == "CPU"]
    if stranded := [name for name in on_cpu if prepared.learners[name].uses_card]:
        raise RunError(
            f"The smoke test asked for a GPU and got none: {', '.join(stranded)} ran on the CPU. "
            "A warning above names any card that TensorFlow could not use. Without one, check "
            "that your account has a verified phone number and GPU quota left."
        )


def print_speeds(prepared: Preparation, results: dict[str, JobResult]) -> None:
    folds = prepared.dataset.folds
    rows = np.count_nonzero((folds != 0) & (folds != TEST_ROW))
    print(f"{'member':<16}{'device (path)':<16}{'documents a second':>20}{'seconds a fold':>16}")
    for name, result in results.items():
        passes = prepared.learners[name].steps(1)  # A lone row takes one step in each pass.
        speed, seconds = rows * passes / result.cost.train_seconds, result.cost.seconds(1)
        print(f"{name:<16}{result.fitted.device:<16}{speed:>20,.0f}{seconds:>16,.0f}")
