"""The L2 penalty of the linear models, and how a fold chooses it from its own training rows."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quora_han.core.files import Json
from quora_han.core.settings import Settings
from quora_han.models import linear_fit
from quora_han.models.learner import Features, FitInputs, Learner, SearchRanges, StepBudget
from quora_han.models.linear_fit import LinearProblem

SEARCHED_VALUES = np.geomspace(0.01, 100, 9).tolist()  # Of `linear_c`, the most cautious first.
SEARCH_ITERATIONS = 30  # For each value. It starts from the weights of the one before.
CHECKED_PART = 5  # One group in this many is kept back to check the values on.


@dataclass(frozen=True)
class PenalisedLearner(Learner[Features]):
    """A linear model under an L2 penalty, whose strength is 1 / `linear_c`."""

    chooses_penalty: bool = False  # Whether `linear_c` is `auto`, and so may follow a fold's rows.

    def resolved(self, asked: Settings) -> Self:
        """Note whether the penalty is left to the learner."""
        return replace(self, chooses_penalty=asked.linear_c == "auto")

    def with_values(self, values: Json) -> Self:
        """A trial's own `linear_c` is used as it is."""
        chooses_penalty = self.chooses_penalty and "linear_c" not in values
        return replace(super().with_values(values), chooses_penalty=chooses_penalty)

    def search_ranges(self) -> SearchRanges:
        """The strength of the penalty, and the weight of the positive class."""
        return {"linear_c": (0.1, 100.0), "positive_weight": (1.0, 4.0)}

    def problem(self, features: linear_fit.Features, fitting: FitInputs) -> LinearProblem:
        """The fit of these features, at the member's own `linear_c`."""
        return LinearProblem(
            features,
            self.task,
            fitting.targets,
            fitting.row_weights,
            self.member.positive_weight,
            self.member.linear_c,
        )


def searched_c(problem: LinearProblem, fitting: FitInputs, tolerance: float) -> float:
    """The `linear_c` with the least loss on a part of the training rows that the fit leaves out.

    Rows of one group are left out together. The search ends as soon as the loss rises.
    """
    groups = np.arange(len(fitting.rows)) if fitting.groups is None else fitting.groups
    shuffled = np.random.default_rng(fitting.seed).permutation(np.unique(groups))
    is_checked = np.isin(groups, shuffled[::CHECKED_PART])[:, None]
    checked_weights = problem.row_weights * is_checked
    rest = replace(problem, row_weights=problem.row_weights - checked_weights)
    if not (checked_weights.any() and rest.row_weights.any()):
        return problem.c

    best_c, least_loss, weights = problem.c, math.inf, None
    for c in SEARCHED_VALUES:
        steps = StepBudget(SEARCH_ITERATIONS)
        steps.begin()
        weights = replace(rest, c=c).solve(tolerance, steps.advance, weights)
        logits = problem.features.logits(weights)
        losses = problem.task.loss(problem.targets, logits, problem.positive_weight)
        loss = (checked_weights * losses).sum()
        if loss > least_loss:
            break
        best_c, least_loss = c, loss
    return best_c
