"""Teachers train first. Then each student's fold learns from the same fold of its teachers.

Any other fold has seen the student's held-out labels, and so has a fitted blend weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from graphlib import CycleError, TopologicalSorter
from time import monotonic
from typing import Protocol

import numpy as np

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import Settings
from quora_han.data.dataset import EXTRA_ROW, TEST_ROW, UNLABELLED_ROW, Dataset
from quora_han.data.vector_sets import VectorSets
from quora_han.models.catalog import learner_class
from quora_han.tasks.task import Task
from quora_han.training.folder import job_file, opened_job
from quora_han.training.jobs import share_with_workers
from quora_han.training.plan import Budget, PlannedModel, by_member
from quora_han.training.prepare import Preparation
from quora_han.training.stages import Training

TEACHERS_SHARE = 0.7  # Of the time that is left.


class Teacher(Protocol):
    """One from outside the run."""

    digest: str

    def check(self, rows: Dataset, settings: Settings) -> None: ...
    def lesson(self, texts: list[str], fold: int) -> np.ndarray: ...


def fixed_mean(task: Task, probabilities: np.ndarray, weights: list[float]) -> np.ndarray:
    """(rows, outputs, teachers) -> (rows, outputs), in log-odds."""
    return task.probabilities(np.average(task.logits(probabilities), axis=-1, weights=weights))


def teachers_by_student(settings: Settings) -> dict[str, list[str]]:
    """A setting reaches every member, so one that names itself is left untaught."""
    members = settings.named_members()
    named = {name: [own for own in m.teacher if own != name] for name, m in members.items()}
    used = {teacher for teachers in named.values() for teacher in teachers}
    if unknown := used - members.keys():
        raise InputError(
            f"teacher names {min(unknown)!r}, but the members are {', '.join(members)}. Add it as "
            "a member. For a finished run, pass --teacher RUN."
        )
    if idle := [name for name, m in members.items() if not m.in_blend and name not in used]:
        raise InputError(f"{idle[0]} is nobody's teacher and has in_blend=false. Change either.")
    return {name: teachers for name, teachers in named.items() if teachers}


def teaching_waves(teachers_of: dict[str, list[str]]) -> list[set[str]]:
    """The teachers, each in a wave after its own."""
    teachers = {teacher for own in teachers_of.values() for teacher in own}
    order, waves = TopologicalSorter({name: teachers_of.get(name, ()) for name in teachers}), []
    try:
        order.prepare()
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        raise InputError(f"The teachers form a circle: {circle}. Leave one untaught.") from None
    while wave := order.get_ready():
        waves.append(set(wave))
        order.done(*wave)
    return waves


@dataclass
class TaughtTraining(Training):
    unlabelled: Callable[[Dataset], list[str]] = lambda rows: []
    outside: Teacher | None = None  # It teaches every network.

    def __post_init__(self) -> None:
        self.teachers_of = teachers_by_student(self.settings)
        self.waves, self.students = teaching_waves(self.teachers_of), set(self.teachers_of)
        members = self.settings.named_members()
        if self.outside:
            self.students = {name for name, m in members.items() if learner_class(m).uses_gpu}
            if not self.students:
                raise InputError("--teacher teaches networks, and this run has none. Add one.")
        self.read = partial(self.with_unlabelled, self.read)

    def with_unlabelled(self, read: Callable) -> tuple[Dataset, VectorSets]:
        rows, vector_sets = read()
        tests = np.flatnonzero(rows.folds == TEST_ROW) if self.settings.teach_on_test else ()
        self.lesson_texts = texts = [*self.unlabelled(rows), *(rows.texts[at] for at in tests)]
        if not (texts or self.students):
            return rows, vector_sets
        if not self.students:
            raise InputError(
                "No member has a teacher, so nothing would learn from the unlabelled texts. Pass "
                "--teacher RUN or --preset distilled, or leave out --unlabelled and teach_on_test."
            )
        if not texts:
            raise InputError(
                f"The teachers of {min(self.students)} have no texts to label. Pass --unlabelled "
                "FILE, or --set teach_on_test=true to use those of test.csv."
            )
        if self.outside:
            self.outside.check(rows, self.settings.with_shared(rows.chosen))
        log.info("teaching: %s, on %d texts", ", ".join(sorted(self.students)), len(texts))
        targets = np.pad(rows.targets, [(0, len(texts)), (0, 0)])
        folds = np.pad(rows.folds, (0, len(texts)), constant_values=UNLABELLED_ROW)
        return replace(rows, texts=rows.texts + texts, targets=targets, folds=folds), vector_sets

    def record(self, prepared: Preparation) -> Json:
        return super().record(prepared) | {"teacher": self.outside.digest if self.outside else ""}

    def cross_validate(self, prepared: Preparation, plan: list, resumed: bool) -> list:
        trained: list[PlannedModel] = []
        for wave in self.waves:
            self.set_lessons(prepared, wave, plan, trained)
            try:
                trained += self.train_teachers(prepared, wave, plan, resumed)
            except RunError as error:
                log.warning("no teacher of %s finished. %s", ", ".join(sorted(wave)), error)
            except InputError as error:
                share = f"Teachers get {TEACHERS_SHARE:.0%} of the time"
                raise InputError(f"{share}, and these figures are theirs. {error}") from None
        blended = {member.name for member in prepared.members if member.in_blend}
        self.set_lessons(prepared, blended.difference(*self.waves), plan, trained)
        prepared.jobs = {name: job for name, job in prepared.jobs.items() if name in blended}
        return super().cross_validate(prepared, plan, resumed)

    def train_teachers(self, prepared: Preparation, wave: set, plan: list, resumed: bool) -> list:
        """On workers of their own, which give back their memory and their GPUs."""
        seconds = self.settings.time_budget
        jobs = {name: job for name, job in prepared.jobs.items() if name in wave}
        end = round(seconds - (1 - TEACHERS_SHARE) * (seconds - (monotonic() - self.started)))
        budget = Budget(end, self.started, 0) if seconds else None
        with self.scheduler(jobs, plan, resumed, budget) as scheduler:
            return scheduler.run(lambda complete: None, self.show)

    def set_lessons(self, prepared: Preparation, names: set, plan: list, trained: list) -> None:
        """Each fold of a student reads rows of its own, in which the teachers have labelled."""
        saved, models = self.folder.saved, by_member(plan)
        for name in sorted(names & self.students):
            own = models[name]
            teachers = [m for m in trained if m.member in self.teachers_of.get(name, ())]
            if not (teachers or self.outside):
                for model in own:
                    model.failure = "none of its teachers finished"
                continue
            stem = "outside" if self.outside else f"for-{name}"
            prepared.jobs[name] = replace(prepared.jobs[name], rows=f"rows-{stem}-{{fold}}")
            for fold in range(self.settings.folds):
                place = self.folder.scratch / f"rows-{stem}-{fold}"
                if not (place.exists() or all(fold in saved[model] for model in own)):
                    rows, lesson = prepared.dataset, self.lesson(prepared, teachers, fold)
                    # Only a student that teaches in turn need answer for those rows.
                    mark = UNLABELLED_ROW if any(name in wave for wave in self.waves) else EXTRA_ROW
                    folds = np.where(rows.folds == UNLABELLED_ROW, mark, rows.folds)
                    share_with_workers((*with_lesson(rows, lesson, fold), folds), place)

    def lesson(self, prepared: Preparation, teachers: list[PlannedModel], fold: int) -> np.ndarray:
        if self.outside:
            return self.outside.lesson(self.lesson_texts, fold)
        task, seeds = prepared.dataset.task, dict[str, list[np.ndarray]]()
        for model in teachers:
            with opened_job(self.folder.path / job_file(model, fold)) as job:
                found = task.probabilities(job["unlabelled_logits"])
            seeds.setdefault(model.member, []).append(found)
        means = np.stack([np.mean(own, axis=0) for own in seeds.values()], axis=-1)
        return fixed_mean(task, means, [prepared.learners[n].member.teaching_weight for n in seeds])


def with_lesson(rows: Dataset, lesson: np.ndarray, fold: int) -> tuple[np.ndarray, ...]:
    """The targets and weights. A taught row weighs what the fold's own do on average."""
    targets = rows.targets.astype(np.float32)
    targets[rows.folds == UNLABELLED_ROW] = lesson
    usual = rows.weights[rows.folds[: len(rows.weights)] != fold].mean()
    weights = np.pad(rows.weights, (0, len(targets) - len(rows.weights)), constant_values=usual)
    return targets, weights
