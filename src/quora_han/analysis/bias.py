"""How a model treats groups of rows, by the measures of Borkan et al. (2019).

The subgroup AUC uses a group's own rows. BPSN (background positive, subgroup negative) sets its
negatives against all other positives, and is low where the group is flagged too readily. BNSP is
the other way round, and is low where the group's positives slip through.
"""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd
from scipy.stats import fisher_exact

from quora_han.core.errors import InputError, counted
from quora_han.core.logs import printable
from quora_han.core.settings import RunSettings
from quora_han.data.identities import IDENTITY_TERMS, naming_rows
from quora_han.data.tables import read_table
from quora_han.tasks.metrics import Predictions, auc_by_rank
from quora_han.tasks.task import Task

ANY_GROUP = "(any of these)"
NO_GROUP = "(none of these)"
MAX_GROUPS = 100
MAX_TERMS = 5000
FEWEST_SHOWN_ROWS = 30  # With fewer, the figures of a built-in group are mostly noise.
SIGNIFICANCE = 0.05  # For all of a table's groups together.
MEASURE_TITLES = {
    "error_rate": "Error rate",
    "false_positive_rate": "False positives",
    "subgroup_auc": "Subgroup AUC",
    "bpsn_auc": "BPSN AUC",
    "bnsp_auc": "BNSP AUC",
}


class GroupScore(TypedDict):
    """One group's measures. Each is None where it lacks the positives or negatives it needs."""

    group: str
    rows: int
    error_rate: float  # The share of its rows whose answer is not exactly right.
    false_positive_rate: float | None
    subgroup_auc: float | None
    bpsn_auc: float | None
    bnsp_auc: float | None


@dataclass(frozen=True)
class Grouping:
    """How rows fall into groups: `by` a column, by a file of `terms`, or by the built-in terms."""

    terms: Path | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        if self.terms and self.by:
            raise InputError("Pass --terms or --by, not both.")

    def check_suits(self, task: Task) -> None:
        """Refuse groups that the user asked for, if the task has no bias to measure."""
        if (self.terms or self.by) and not task.has_false_positives:
            raise InputError(
                f"Bias is measured by false positives, and a {task.name} has none. Leave out "
                "--terms and --by."
            )

    def worth_showing(self, scores: list[GroupScore]) -> list[GroupScore]:
        """All the groups that the user asked for, or the built-in ones that have enough rows."""
        if self.terms or self.by:
            return scores
        large = [score for score in scores if score["rows"] >= FEWEST_SHOWN_ROWS]
        return large if any(score["group"] == ANY_GROUP for score in large) else []

    def column_values(self, table: Path, settings: RunSettings, rows: np.ndarray) -> list[str]:
        """These rows' cells in the column `by`, or nothing when the groups come from terms."""
        if not self.by:
            return []
        column = [cells[0] for _, cells in read_table(table, [("--by", self.by)], settings)]
        return [column[row] for row in rows.tolist()]

    def groups(self, texts: list[str], column_values: list[str]) -> dict[str, np.ndarray]:
        """The numbers of each group's rows."""
        if self.by:
            names = [value.strip() or "(empty)" for value in column_values]
            by_name = pd.Series(names).groupby(names)
            if len(by_name) > MAX_GROUPS:
                raise InputError(
                    f"The column {self.by} has {len(by_name):,} values, past the limit of "
                    f"{MAX_GROUPS} groups. Name another with --by."
                )
            return dict(by_name.indices)

        groups = naming_rows(texts, read_terms(self.terms) if self.terms else IDENTITY_TERMS)
        in_any = np.unique(np.concatenate(list(groups.values())))
        if not len(in_any):
            return {}
        return {ANY_GROUP: in_any, NO_GROUP: np.delete(np.arange(len(texts)), in_any), **groups}


def read_terms(path: Path) -> dict[str, list[str]]:
    """Each group's terms, from a TOML file."""
    remedy = 'Write one group a line, such as Cyclists = ["cyclist", "bike rider"].'
    try:
        groups = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as TOML in UTF-8 ({error}). {remedy}") from None
    for group, terms in groups.items():
        is_list = isinstance(terms, list) and len(terms) > 0
        if not (is_list and all(isinstance(term, str) and term.strip() for term in terms)):
            raise InputError(f"{path}: the group {group!r} is not a list of terms. {remedy}")
    if not 0 < len(groups) <= MAX_GROUPS or sum(map(len, groups.values())) > MAX_TERMS:
        limits = f"1 to {MAX_GROUPS} groups, of {MAX_TERMS:,} terms"
        raise InputError(f"{path}: needs {limits}. {remedy}")
    return groups


def group_scores(predictions: Predictions, groups: dict[str, np.ndarray]) -> list[GroupScore]:
    """The measures of each group that has rows, the worst first. Several outputs are pooled."""
    if not groups:
        return []
    targets, probabilities, decided = predictions
    distinct, ranks = np.unique(probabilities, return_inverse=True)
    ranks = ranks.reshape(targets.shape)

    def count_by_rank(rows: np.ndarray | slice, label: int) -> np.ndarray:
        return np.bincount(ranks[rows][targets[rows] == label], minlength=len(distinct))

    all_positives = count_by_rank(slice(None), 1)
    all_negatives = count_by_rank(slice(None), 0)
    scores = []
    for group, rows in groups.items():
        if not len(rows):
            continue
        positives = count_by_rank(rows, 1)
        negatives = count_by_rank(rows, 0)
        false_alarms = decided[rows][targets[rows] == 0]
        score = GroupScore(
            group=group,
            rows=len(rows),
            error_rate=float((decided[rows] != targets[rows]).any(axis=1).mean()),
            false_positive_rate=float(false_alarms.mean()) if len(false_alarms) else None,
            subgroup_auc=auc_by_rank(positives, negatives),
            bpsn_auc=auc_by_rank(all_positives - positives, negatives),
            bnsp_auc=auc_by_rank(positives, all_negatives - negatives),
        )
        scores.append(score)

    def totals_then_worst(score: GroupScore) -> tuple[bool, float]:
        rate = score["false_positive_rate"] if targets.shape[1] == 1 else score["error_rate"]
        return score["group"] not in (ANY_GROUP, NO_GROUP), -(rate or 0)

    return sorted(scores, key=totals_then_worst)


def bias_finding(predictions: Predictions, groups: dict[str, np.ndarray]) -> str:
    """In a sentence, the group that most surely fares worse than the other rows, if any does.

    Two classes are judged by their false alarms, and many by their errors.
    """
    targets, _, decided = predictions
    is_wrong = (targets != decided).any(axis=1)
    is_binary = targets.shape[1] == 1
    counts = targets[:, 0] == 0 if is_binary else np.ones(len(targets), bool)
    measure = "false-positive rate" if is_binary else "error rate"

    findings = []
    for group, rows in groups.items():
        own = int(counts[rows].sum())
        own_wrong = int((counts & is_wrong)[rows].sum())
        rest, rest_wrong = int(counts.sum()) - own, int((counts & is_wrong).sum()) - own_wrong
        if own and rest and group != NO_GROUP:
            table = [[own_wrong, own - own_wrong], [rest_wrong, rest - rest_wrong]]
            chance = fisher_exact(table, alternative="greater").pvalue
            findings.append((chance, group, own_wrong / own, own, rest_wrong / rest))
    if not findings or min(findings)[0] > SIGNIFICANCE / len(findings):
        return f"No group's {measure} is clearly above that of the other rows."
    _, group, rate, own, rest_rate = min(findings)
    subject = "the rows that name any group" if group == ANY_GROUP else f"“{group}”"
    basis = counted(own, "negative row" if is_binary else "row")
    return (
        f"The {measure} is {rate:.1%} for {subject}, over {basis}, against {rest_rate:.1%} for "
        "the others. That is more than chance explains."
    )


def group_table(scores: list[GroupScore]) -> str:
    """The measures as a table for a terminal."""
    table = pd.DataFrame(scores).set_index("group").astype(dict.fromkeys(MEASURE_TITLES, float))
    table = table.rename(columns=MEASURE_TITLES | {"rows": "Rows"}).rename_axis(None)
    return printable(table.to_string(na_rep="-", float_format="{:.3f}".format))
