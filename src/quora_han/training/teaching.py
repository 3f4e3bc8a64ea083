"""Distillation: teachers train first, and give soft labels to texts that a student then learns.

A student's fold learns only from the same fold of its teachers, because every other fold has seen
its held-out labels. So have the blend's fitted weights, and teachers are averaged by fixed ones.
"""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Protocol

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.logs import log
from quora_han.core.settings import Settings
from quora_han.data.dataset import EXTRA_ROW, TEST_ROW, UNLABELLED_ROW, Dataset
from quora_han.data.rows import Rows
from quora_han.models.catalog import learner_class
from quora_han.tasks.task import Task
from quora_han.training.folder import RunFolder, job_file, opened_job
from quora_han.training.jobs import Labels, share_with_workers
from quora_han.training.plan import PlannedModel, by_member
from quora_han.training.prepare import Preparation


class OutsideTeacher(Protocol):
    """A teacher that is not a member of the run."""

    digest: str  # A resumed run knows it again by this.

    def check(self, dataset: Dataset, settings: Settings) -> None:
        """Refuse a student whose task, rows or folds are not the teacher's."""

    def soft_labels(self, rows: Rows, fold: int) -> np.ndarray:
        """The probabilities, (texts, outputs), that the models of one fold give."""


class Teaching:
    """Who teaches whom in a run. With no teachers it has no waves, and changes nothing."""

    def __init__(self, settings: Settings, outside: OutsideTeacher | None = None) -> None:
        self.outside = outside
        self.teachers_of = teachers_by_student(settings)
        self.waves = teaching_waves(self.teachers_of)
        self.students = set(self.teachers_of)
        self.rows = Rows([])  # Those that the teachers label.
        if outside:
            members = settings.named_members()
            self.students = {
                name for name, member in members.items() if learner_class(member).can_be_student
            }
            if not self.students:
                raise InputError("--teacher teaches networks, and this run has none. Add one.")

    def with_unlabelled(self, dataset: Dataset, rows: Rows, settings: Settings) -> Dataset:
        """The dataset with the rows that the teachers are to label at its end."""
        if settings.teach_on_test:
            rows += dataset.rows.take(np.flatnonzero(dataset.folds == TEST_ROW))
        if not (rows or self.students):
            return dataset
        if not self.students:
            raise InputError(
                "No member has a teacher, so nothing would learn from the unlabelled texts. Pass "
                "--teacher RUN or --preset distilled, or leave out --unlabelled and teach_on_test."
            )
        if not rows:
            raise InputError(
                f"The teachers of {min(self.students)} have no texts to label. Pass --unlabelled "
                "FILE, or --set teach_on_test=true to use those of test.csv."
            )
        if self.outside:
            self.outside.check(dataset, settings)

        log.info("teaching: %s, on %d texts", ", ".join(sorted(self.students)), len(rows))
        self.rows = rows
        return replace(
            dataset,
            rows=dataset.rows + rows,
            targets=np.pad(dataset.targets, [(0, len(rows)), (0, 0)]),
            folds=np.pad(dataset.folds, (0, len(rows)), constant_values=UNLABELLED_ROW),
        )

    def give_soft_labels(
        self,
        members: set[str],
        finished: list[PlannedModel],
        plan: list[PlannedModel],
        prepared: Preparation,
        folder: RunFolder,
    ) -> None:
        """Point the jobs of the students among `members` at labels of their own, fold by fold.

        `finished` are the teachers' models so far. A student none of whose teachers finished fails.
        """
        for student in sorted(members & self.students):
            models = by_member(plan)[student]
            own_teachers = self.teachers_of.get(student, [])
            teachers = [model for model in finished if model.member in own_teachers]
            if not (teachers or self.outside):
                for model in models:
                    model.failure = "none of its teachers finished"
                continue

            # An outside teacher gives every student the same labels.
            rows_name = "rows-outside-{fold}" if self.outside else f"rows-for-{student}-{{fold}}"
            prepared.jobs[student] = replace(prepared.jobs[student], rows=rows_name)
            teaches_too = any(student in wave for wave in self.waves)
            for fold in range(prepared.settings.folds):
                place = folder.scratch / rows_name.format(fold=fold)
                is_done = all(fold in folder.saved[model] for model in models)
                if not (place.exists() or is_done):
                    labels = self.soft_labels(teachers, fold, prepared, folder)
                    rows = student_rows(prepared.dataset, labels, fold, teaches_too)
                    share_with_workers(rows, place)

    def soft_labels(
        self, teachers: list[PlannedModel], fold: int, prepared: Preparation, folder: RunFolder
    ) -> np.ndarray:
        """What one fold of the teachers says about the unlabelled texts, (texts, outputs)."""
        if self.outside:
            return self.outside.soft_labels(self.rows, fold)
        task = prepared.dataset.task
        means, weights = [], []
        for name, seeds in by_member(teachers).items():
            of_seeds = []
            for model in seeds:
                with opened_job(folder.path / job_file(model, fold)) as job:
                    of_seeds.append(task.probabilities(job["unlabelled_logits"]))
            means.append(np.mean(of_seeds, axis=0))
            weights.append(prepared.learners[name].member.teaching_weight)
        return mean_of_teachers(task, np.stack(means, axis=-1), weights)


def teachers_by_student(settings: Settings) -> dict[str, list[str]]:
    """The names of each student's teachers, after a check that all of them are members."""
    members = settings.named_members()
    teachers_of = {}
    for name, member in members.items():
        # A flat setting reaches every member, so a teacher may name itself. That is ignored.
        if teachers := [teacher for teacher in member.teacher if teacher != name]:
            teachers_of[name] = teachers

    all_teachers = {teacher for teachers in teachers_of.values() for teacher in teachers}
    if unknown := all_teachers - members.keys():
        raise InputError(
            f"teacher names {min(unknown)!r}, but the members are {', '.join(members)}. Add it as "
            "a member. For a finished run, pass --teacher RUN."
        )
    for name, member in members.items():
        if not member.in_blend and name not in all_teachers:
            raise InputError(f"{name} is nobody's teacher and has in_blend=false. Change either.")
    return teachers_of


def teaching_waves(teachers_of: dict[str, list[str]]) -> list[set[str]]:
    """The teachers in groups that can train together. Each comes after its own teachers."""
    all_teachers = {teacher for teachers in teachers_of.values() for teacher in teachers}
    order = TopologicalSorter({name: teachers_of.get(name, ()) for name in all_teachers})
    try:
        order.prepare()
    except CycleError as error:
        circle = " -> ".join(error.args[1])
        raise InputError(f"The teachers form a circle: {circle}. Leave one untaught.") from None
    waves = []
    while wave := order.get_ready():
        waves.append(set(wave))
        order.done(*wave)
    return waves


def mean_of_teachers(task: Task, probabilities: np.ndarray, weights: list[float]) -> np.ndarray:
    """(rows, outputs, teachers) -> (rows, outputs), by a weighted mean of the logits."""
    return task.probabilities(np.average(task.logits(probabilities), axis=-1, weights=weights))


def student_rows(dataset: Dataset, soft_labels: np.ndarray, fold: int, teaches_too: bool) -> Labels:
    """The labels that one fold of a student trains with."""
    is_taught = dataset.folds == UNLABELLED_ROW
    targets = dataset.targets.astype(np.result_type(dataset.targets, np.float32))
    targets[is_taught] = soft_labels

    # A taught row weighs what the fold's own training rows do on average.
    labelled = len(dataset.weights)
    usual_weight = dataset.weights[dataset.folds[:labelled] != fold].mean()
    weights = np.pad(dataset.weights, (0, len(targets) - labelled), constant_values=usual_weight)

    # A job predicts the unlabelled rows, which is wasted unless the student teaches in its turn.
    folds = dataset.folds if teaches_too else np.where(is_taught, EXTRA_ROW, dataset.folds)
    groups = dataset.groups
    if groups is not None:  # Each further row is a group by itself.
        groups = np.append(groups, np.arange(labelled, len(targets)))
    return Labels(targets, weights, folds, groups)
