"""Runs a study's trials on the workers: each takes one trial, a fold at a time."""

from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, replace

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState
from scipy.special import expit
from sklearn.metrics import average_precision_score

from quora_han.base.logs import log, progress_bar
from quora_han.training.job import Job, JobResult
from quora_han.training.scheduler import describe_failure
from quora_han.training.scoring import cross_fit, f1_of
from quora_han.training.workers import Worker
from quora_han.tuning.space import Space


def settled(study: optuna.Study) -> list[FrozenTrial]:
    """The trials that ended by themselves. An interrupted one does not count."""
    return [
        trial
        for trial in study.trials
        if trial.state in (TrialState.COMPLETE, TrialState.PRUNED) or "failure" in trial.user_attrs
    ]


def requeue_interrupted(study: optuna.Study) -> None:
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        study.enqueue_trial(trial.params)
        study.tell(trial.number, state=TrialState.FAIL)


@dataclass
class Attempt:
    trial: optuna.Trial
    job: Job
    worker: Worker
    probabilities: np.ndarray


@dataclass
class Search:
    study: optuna.Study
    space: Space
    job_for: Callable[[dict], Job]
    labels: np.ndarray
    folds: np.ndarray
    on_trial: Callable[[], None]

    def run(self, count: int, workers: Sequence[Worker]) -> None:
        running: dict[Future[JobResult], Attempt] = {}
        idle, unstarted = list(workers), count
        with progress_bar("tune", count, unit="trial") as bar:
            while running or unstarted:
                while idle and unstarted:
                    trial, unstarted = self.study.ask(self.space), unstarted - 1
                    blank = np.zeros(len(self.labels))
                    attempt = Attempt(trial, self.job_for(trial.params), idle.pop(), blank)
                    running[attempt.worker.submit(attempt.job)] = attempt
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    attempt = running.pop(future)
                    if outcome := self.conclude(attempt, future):
                        log.info("trial %d: %s", attempt.trial.number, outcome)
                        idle.append(attempt.worker)
                        self.on_trial()
                        bar.update()
                    else:
                        attempt.job = replace(attempt.job, fold=attempt.job.fold + 1)
                        running[attempt.worker.submit(attempt.job)] = attempt

    def conclude(self, attempt: Attempt, future: Future[JobResult]) -> str:
        """Take in a fold's result. Says how the trial ended, or nothing if it goes on."""
        trial, fold, probabilities = attempt.trial, attempt.job.fold, attempt.probabilities
        if error := future.exception():
            trial.set_user_attr("failure", describe_failure(error))
            self.study.tell(trial, state=TrialState.FAIL)
            return f"failed: {describe_failure(error)}"
        probabilities[self.folds == fold] = expit(future.result().held_out_logits.astype(float))
        # On a part of the rows, average precision is steadier than F1.
        done = self.folds <= fold
        trial.report(average_precision_score(self.labels[done], probabilities[done]), fold)
        if done.all():
            score = self.cross_fold_f1(probabilities)
            self.study.tell(trial, score)
            return f"cross_fold_f1 {score:.4f}, with {describe_values(trial.params)}"
        if trial.should_prune():
            self.study.tell(trial, state=TrialState.PRUNED)
            return f"pruned after fold {fold}, with {describe_values(trial.params)}"
        return ""

    def cross_fold_f1(self, probabilities: np.ndarray) -> float:
        threshold = self.job_for({}).settings.threshold
        fixed = None if threshold == "auto" else float(threshold)
        _, thresholds = cross_fit(self.labels, probabilities[:, None], self.folds, fixed)
        return f1_of(self.labels, probabilities >= thresholds)


def describe_values(values: dict) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in values.items()
    )
