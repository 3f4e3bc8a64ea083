"""How a model treats groups of rows, by the measures of Borkan et al. (2019)."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import printable
from quora_han.core.settings import RunSettings
from quora_han.data.identities import IDENTITY_TERMS, naming_rows
from quora_han.data.tables import read_table
from quora_han.tasks.metrics import Predictions, auc_by_rank

ANY_GROUP, NO_GROUP, MOST_GROUPS, MOST_TERMS = "(any of these)", "(none of these)", 100, 5000
MEASURES = {
    "false_positive_rate": "False positives",
    "subgroup_auc": "Subgroup AUC",
    "bpsn_auc": "BPSN AUC",
    "bnsp_auc": "BNSP AUC",
}


@dataclass(frozen=True)
class Grouping:
    """By a table's column, or by the terms in a file, or else by the built-in terms."""

    terms: Path | None = None
    by: str | None = None

    def __post_init__(self) -> None:
        if self.terms and self.by:
            raise InputError("Pass --terms or --by, not both.")

    def groups(self, texts: list[str], values: list[str]) -> dict[str, np.ndarray]:
        """Each group's rows. `values` are those of the column."""
        if self.by:
            groups = pd.Series(values).groupby([value.strip() or "(empty)" for value in values])
            if len(groups) > MOST_GROUPS:
                raise InputError(
                    f"The column {self.by} has {len(groups):,} values, past the limit of "
                    f"{MOST_GROUPS} groups. Name another with --by."
                )
            return dict(groups.indices)
        groups = naming_rows(texts, read_terms(self.terms) if self.terms else IDENTITY_TERMS)
        named = np.unique(np.concatenate(list(groups.values())))
        others = np.delete(np.arange(len(texts)), named)
        return {ANY_GROUP: named, NO_GROUP: others} | groups if len(named) else {}

    def values(self, table: Path, settings: RunSettings) -> list[str]:
        if not self.by:
            return []
        return [cells[0] for _, cells in read_table(table, [("--by", self.by)], settings)]


def read_terms(path: Path) -> dict[str, list[str]]:
    form = 'Write one group a line, such as Cyclists = ["cyclist", "bike rider"].'
    try:
        groups = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as TOML in UTF-8 ({error}). {form}") from None
    for group, own in groups.items():
        if not (
            own and isinstance(own, list) and all(isinstance(t, str) and t.strip() for t in own)
        ):
            raise InputError(f"{path}: the group {group!r} is not a list of terms. {form}")
    if not 0 < len(groups) <= MOST_GROUPS or sum(map(len, groups.values())) > MOST_TERMS:
        raise InputError(
            f"{path}: needs 1 to {MOST_GROUPS} groups, of {MOST_TERMS:,} terms. {form}"
        )
    return groups


def group_scores(answers: Predictions, groups: dict[str, np.ndarray]) -> list[Json]:
    """Several outputs are pooled. A measure is None where it lacks positives or negatives."""
    if not groups:
        return []
    targets, probabilities, decided = answers
    levels, ranks = np.unique(probabilities, return_inverse=True)
    ranks, scores = ranks.reshape(targets.shape), []

    def by_rank(rows: np.ndarray | slice) -> list[np.ndarray]:
        return [np.bincount(ranks[rows][targets[rows] == at], None, len(levels)) for at in (0, 1)]

    all_no, all_yes = by_rank(slice(None))
    for group, rows in groups.items():
        (no, yes), flagged = by_rank(rows), decided[rows][targets[rows] == 0]
        rate = float(flagged.mean()) if len(flagged) else None
        pairs = (yes, no), (all_yes - yes, no), (yes, all_no - no)
        measures = rate, *(auc_by_rank(*pair) for pair in pairs)
        scores.append(
            {"group": group, "rows": len(rows)} | dict(zip(MEASURES, measures, strict=True))
        )
    return sorted(
        (score for score in scores if score["rows"]),
        key=lambda s: (s["group"] not in (ANY_GROUP, NO_GROUP), -(s["false_positive_rate"] or 0)),
    )


def group_table(scores: list[Json]) -> str:
    table = pd.DataFrame(scores).set_index("group").astype(dict.fromkeys(MEASURES, float))
    table = table.rename(columns=MEASURES | {"rows": "Rows"}).rename_axis(None)
    return printable(table.to_string(na_rep="-", float_format="{:.3f}".format))
