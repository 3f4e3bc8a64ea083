"""`quick` as a router of Banking77's tickets: abstaining, unknown intents, and what to label next.

`python -m benchmarks.routing [PART...]` prints each figure for three seeds, and exits 1 if a mean
is below its floor. Every figure is on rows of the training file that the model never saw.
"""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import quora_han
from benchmarks.first_minute import task_table
from benchmarks.generate import WORK
from quora_han.analysis.suggest import write_suggestions
from quora_han.data.rows import Rows
from quora_han.data.text_rules import TextRules
from quora_han.models.features import encodings
from quora_han.models.sentence_encoder import EncoderChoice

FOLDER = WORK / "routing"
SEEDS = 3
HELD_OUT_ROWS = 2000
WITHHELD_CLASSES = 17
ROUNDS, ROWS_PER_ROUND = 3, 200


class Figure(NamedTuple):
    name: str
    value: float
    floor: float | None = None
    goal: float | None = None


def trained(rows: pd.DataFrame, extra: list[pd.DataFrame], **settings: Any) -> quora_han.Run:
    chosen = quora_han.load_settings("quick", **settings)
    return quora_han.train(rows, FOLDER / "run", chosen, extra_train=extra, overwrite=True)


def abstaining(pool: pd.DataFrame, test: pd.DataFrame, seed: int) -> Iterator[Figure]:
    run = trained(pool.groupby("label").head(10), [], threshold="precision:0.95")
    result = quora_han.evaluate(run, test)
    yield Figure("Accuracy on all rows, with 10 rows a class", result["score"])
    yield Figure("`precision:0.95`: accuracy on the answered rows", result["precision"], 0.93, 0.95)
    yield Figure("The share answered", result["answered"], 0.5, 0.75)


def unknown_intents(pool: pd.DataFrame, test: pd.DataFrame, seed: int) -> Iterator[Figure]:
    """Low confidence as the sign of one, beside the distance to the nearest training row."""
    classes = np.sort(pool.label.unique())
    withheld = np.random.default_rng(seed).choice(classes, WITHHELD_CLASSES, replace=False)
    rows = pool[~pool.label.isin(withheld)].groupby("label").head(30)
    run = trained(rows, [], threshold="precision:0.95")
    is_known = ~test.label.isin(withheld).to_numpy()
    confidence = run.predict_proba(test.text.tolist()).max(axis=1)

    member = run.members["frozen"]
    asked, seen = (
        encodings(
            run.texts(Rows(table.text.tolist())), TextRules.of(member), EncoderChoice.of(member)
        )
        for table in (test, rows)
    )
    nearness = (asked @ seen.T).max(axis=1)
    both = pd.DataFrame([confidence, nearness]).rank(axis=1).sum()
    yield Figure(
        "Unknown intents: AUC of confidence", roc_auc_score(is_known, confidence), 0.8, 0.9
    )
    yield Figure("AUC of the nearest training row's cosine", roc_auc_score(is_known, nearness))
    yield Figure("AUC of both, by their ranks", roc_auc_score(is_known, both))
    abstains = confidence < run.threshold
    yield Figure("The share of unknown intents that it abstains on", abstains[~is_known].mean())
    yield Figure("The share of known ones", abstains[is_known].mean())


def labelling(pool: pd.DataFrame, test: pd.DataFrame, seed: int) -> Iterator[Figure]:
    """The labels of the picked rows are looked up, as if a person had filled them in."""
    first = pool.groupby("label").head(5)
    others = pool.drop(first.index)
    table, sheet = FOLDER / "pool.csv", FOLDER / "to-label.csv"
    picked: list[pd.DataFrame] = []
    run = trained(first, picked)
    pool[["text"]].to_csv(table, index_label="row")
    for _ in range(ROUNDS):
        write_suggestions(run, table, sheet, ROWS_PER_ROUND, {})
        picked.append(pool.loc[pd.read_csv(sheet).row])
        run = trained(first, picked)
    suggested = quora_han.evaluate(run, test)["score"]

    run = trained(first, [others.sample(ROUNDS * ROWS_PER_ROUND, random_state=seed)])
    at_random = quora_han.evaluate(run, test)["score"]
    yield Figure("5 rows a class and 600 random ones: accuracy", at_random)
    yield Figure("With three rounds of `suggest` in their place", suggested)
    yield Figure("The gain", suggested - at_random, 0.015, 0.04)


def main(names: list[str]) -> int:
    parts = {part.__name__: part for part in (abstaining, unknown_intents, labelling)}
    if unknown := set(names) - set(parts):
        raise SystemExit(f"Unknown part {min(unknown)}. Choose from {', '.join(parts)}.")
    print("| Figure | Mean | Each seed | Floor | Goal |\n|---|---|---|---|---|")
    missed = 0
    for name in names or parts:
        by_seed = []
        for seed in range(SEEDS):
            table = task_table("banking").sample(frac=1, random_state=seed)
            by_seed.append(list(parts[name](table[HELD_OUT_ROWS:], table[:HELD_OUT_ROWS], seed)))
        for figures in zip(*by_seed, strict=True):
            title, _, floor, goal = figures[0]
            values = [figure.value for figure in figures]
            missed += floor is not None and np.mean(values) < floor
            each = ", ".join(f"{value:.3f}" for value in values)
            print(
                f"| {title} | {np.mean(values):.3f} | {each} | {floor or ''} | {goal or ''} |",
                flush=True,
            )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
