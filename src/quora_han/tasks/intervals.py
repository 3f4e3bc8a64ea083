"""How far a score would move on other rows of the same kind."""

import numpy as np
import pandas as pd

from quora_han.tasks.metrics import Answers, scorer
from quora_han.tasks.task import Task

FEWEST_RESAMPLES, MOST_RESAMPLES, RESAMPLED_CELLS = 200, 10_000, 10**8


def score_interval(
    task: Task, answers: Answers, baseline: Answers | None = None
) -> tuple[float, float]:
    """The 95% bootstrap interval of the score, less any baseline's on the same rows.

    Rows that the metric cannot tell apart are drawn as one kind, and F1 sees only eight.
    """
    sides = [answers] if baseline is None else [answers, baseline]
    seen = [side.probabilities if task.is_graded else side.decided for side in sides]
    keys = pd.util.hash_pandas_object(pd.DataFrame(np.hstack([answers.targets, *seen])), False)
    _, rows, sizes = np.unique(keys.to_numpy(), return_index=True, return_counts=True)
    first, *others = (scorer(task, side.take(rows), task.metric) for side in sides)
    count = np.clip(RESAMPLED_CELLS // (len(rows) * task.outputs), FEWEST_RESAMPLES, MOST_RESAMPLES)
    random, shares = np.random.default_rng(0), sizes / len(keys)
    draws = (random.multinomial(len(keys), shares).astype(float) for _ in range(count))
    scores = [first(draw) - sum(other(draw) for other in others) for draw in draws]
    low, high = np.quantile(scores, [0.025, 0.975])
    return float(low), float(high)
