"""Runs a study's trials on the workers, a fold at a time, so that a weak one can be stopped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import optuna
from optuna.trial import FrozenTrial, TrialState

from quora_han.base.files import Json
from quora_han.base.logs import log, progress_bar
from quora_han.jobs.dispatch import Dispatcher, Ticket
from quora_han.jobs.job import Job
from quora_han.jobs.workers import Worker
from quora_han.settings.settings import Member
from quora_han.tables.dataset import Dataset
from quora_han.tasks.blend import cross_fit
from quora_han.tasks.metrics import average_precision, score_of
from quora_han.tasks.other_metrics import better_sign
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
class Search:
    study: optuna.Study
    space: Space
    start: Job
    dataset: Dataset
    on_trial: Callable[[], None]
    attempts: dict[Ticket, tuple[optuna.Trial, np.ndarray]] = field(default_factory=dict)

    def run(self, count: int, workers: Sequence[Worker]) -> None:
        unstarted = list(range(count))

        def queue(job: Job, trial: optuna.Trial, probabilities: np.ndarray) -> None:
            dispatcher.waiting.append(
                ticket := Ticket(job, f"trial {trial.number} fold {job.fold}")
            )
            self.attempts[ticket] = trial, probabilities

        def begin_trial(worker: Worker) -> None:
            if unstarted and worker in dispatcher.lane(self.start):
                unstarted.pop()
                trial = self.study.ask(self.space)
                queue(self.job_for(trial.params), trial, np.zeros(self.dataset.scored()[0].shape))

        dispatcher = Dispatcher(workers, begin_trial)
        with progress_bar("tune", count, unit="trial") as bar:
            for ticket in chain.from_iterable(dispatcher.rounds()):
                trial, probabilities = self.attempts.pop(ticket)
                if outcome := self.conclude(ticket, trial, probabilities):
                    log.info("trial %d: %s", trial.number, outcome)
                    self.on_trial()
                    bar.update()
                else:
                    queue(replace(ticket.job, fold=ticket.job.fold + 1), trial, probabilities)

    def job_for(self, values: Json) -> Job:
        member = Member.from_flat(self.start.learner.member.flat() | values)
        return replace(
            self.start, learner=replace(self.start.learner, member=member), seed=member.seed
        )

    def conclude(self, ticket: Ticket, trial: optuna.Trial, probabilities: np.ndarray) -> str:
        """Take in a fold's result. Says how the trial ended, or nothing if it goes on."""
        task, (targets, folds), fold = self.dataset.task, self.dataset.scored(), ticket.job.fold
        if not ticket.result:
            trial.set_user_attr("failure", ticket.failure)
            self.study.tell(trial, state=TrialState.FAIL)
            return f"failed: {ticket.failure}"
        probabilities[folds == fold] = task.probabilities(ticket.result.logits["held_out"])
        # On a part of the rows, average precision is steadier than the score.
        done = folds <= fold
        trial.report(
            better_sign(task) * average_precision(targets[done], probabilities[done]), fold
        )
        if done.all():
            blank = self.dataset.blank["train"]
            answers, _ = cross_fit(task, targets, probabilities[..., None], folds, blank)
            score = score_of(task, answers)
            self.study.tell(trial, score)
            return f"cross_fold_{task.metric} {score:.4f}, with {describe_values(trial.params)}"
        if trial.should_prune():
            self.study.tell(trial, state=TrialState.PRUNED)
            return f"pruned after fold {fold}, with {describe_values(trial.params)}"
        return ""


def describe_values(values: dict) -> str:
    return " ".join(
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in values.items()
    )
