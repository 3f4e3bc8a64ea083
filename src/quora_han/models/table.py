"""A model of the side columns: a smooth curve for each number, and an effect for each category.

The effects add up, so it cannot learn that one column matters only beside another. It also reads
how long the texts are, which the models of their words scale away. All that it knows of a column
comes from a fold's training rows, and an exported model predicts with the same code.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self, TypedDict

import numpy as np

from quora_han.core.errors import brief_repr
from quora_han.core.logs import log
from quora_han.data.columns import ID_NAME
from quora_han.data.side_columns import category_key, side_number
from quora_han.models.dense_layer import DenseLayerLearner, layer_logits
from quora_han.models.features import Texts, shared
from quora_han.models.learner import FitInputs, FitResult, Parts, Predictor, Weights
from quora_han.tasks.numbers import has_decimal_commas

QUANTILES = np.linspace(0.005, 0.995, 100)  # A number beyond the outer two counts as those.
BUMPS = 9  # A curve is a straight line plus this many bumps, evenly spread over the ranks.
BUMP_SCALE = 0.5  # So the penalty prefers the straight line.
FEWEST_CATEGORY_ROWS = 2
MOST_CATEGORIES = 500  # Of one column. The rarer ones count as unseen.
MOST_CATEGORY_CELLS = 200_000_000  # With many rows, fewer categories are kept.
# A column of numbers that has no more values than this may hold codes, so each is a category too.
MOST_CODES = 30
NOTABLE_UNREADABLE_SHARE = 0.1


class Column(NamedTuple):
    """A side column, with each distinct cell once."""

    cells: list[str]
    codes: np.ndarray  # (rows,): each row's place in `cells`.

    @classmethod
    def of(cls, cells: list[str]) -> Self:
        """From each row's cell."""
        places: dict[str, int] = {}
        codes = np.array([places.setdefault(cell, len(places)) for cell in cells], np.int32)
        return cls(list(places), codes)

    def take(self, rows: np.ndarray) -> "Column":
        """The column of these rows alone."""
        present, codes = np.unique(self.codes[rows], return_inverse=True)
        return Column([self.cells[place] for place in present.tolist()], codes)


class SideTable(NamedTuple):
    """What the model reads: the side columns by name, and then the length of each text."""

    side: dict[str, Column]
    lengths: list[Column]


@shared
def side_table(texts: Texts) -> SideTable:
    """The rows' side columns, and the characters in their texts."""
    side = {name: Column.of(cells) for name, cells in texts.rows.side.items()}
    lengths = [Column.of([str(len(text)) for text in own]) for own in texts.rows.text_columns()]
    return SideTable(side, lengths)


class ColumnCoding(TypedDict):
    """How one column's cells become features. A cell may be a number, a category or both."""

    decimal_comma: bool
    quantiles: list[float]  # Of its numbers. Empty unless they vary.
    categories: list[str]  # Their `category_key`s. A missing value is the category "".


class TableCoding(TypedDict):
    """The coding of each part of a `SideTable`."""

    side: dict[str, ColumnCoding]
    lengths: list[ColumnCoding]


def column_coding(column: Column, most_categories: int, holds_ids: bool = False) -> ColumnCoding:
    """The coding that suits these training rows. Numbers that are ids are categories too."""
    decimal_comma = has_decimal_commas(column.cells)
    numbers = np.array([side_number(cell, decimal_comma) for cell in column.cells])
    is_number = np.isfinite(numbers)
    distinct = len(np.unique(numbers[is_number]))
    quantiles = []
    if distinct > 1:
        quantiles = np.quantile(numbers[column.codes][is_number[column.codes]], QUANTILES).tolist()

    rows: Counter[str] = Counter()
    is_category = ~is_number | (holds_ids or distinct <= MOST_CODES)
    counts = np.bincount(column.codes).tolist()
    for place in np.flatnonzero(is_category).tolist():
        rows[category_key(column.cells[place])] += counts[place]
    commonest = sorted(rows, key=lambda key: (-rows[key], key))[:most_categories]
    categories = [key for key in commonest if rows[key] >= FEWEST_CATEGORY_ROWS]
    return ColumnCoding(decimal_comma=decimal_comma, quantiles=quantiles, categories=categories)


def column_features(column: Column, coding: ColumnCoding) -> np.ndarray:
    """Each row's features, (rows, width). All are 0 for an unseen category."""
    place_of = {key: place for place, key in enumerate(coding["categories"])}
    places = np.array([place_of.get(category_key(cell), -1) for cell in column.cells])
    features = [places[:, None] == np.arange(len(place_of))]
    if coding["quantiles"]:
        numbers = np.array([side_number(cell, coding["decimal_comma"]) for cell in column.cells])
        features.append(number_features(numbers, np.array(coding["quantiles"])))
    return np.hstack(features, dtype=np.float32)[column.codes]


def unreadable_cell(column: Column, coding: ColumnCoding) -> str:
    """An example, if many of the cells in a column of numbers are not numbers; or else ""."""
    if not coding["quantiles"]:
        return ""
    known = {"", *coding["categories"]}
    is_unreadable = np.array(
        [
            math.isnan(side_number(cell, coding["decimal_comma"]))
            and category_key(cell) not in known
            for cell in column.cells
        ]
    )
    are_many = is_unreadable[column.codes].sum() > NOTABLE_UNREADABLE_SHARE * len(column.codes)
    return column.cells[is_unreadable.argmax()] if are_many else ""


@lru_cache(maxsize=1000)  # Each fold's model meets the same cells, and one warning is enough.
def warn_of_unreadable(name: str, cell: str) -> None:
    """Say that the cells like this one tell the model nothing."""
    log.warning(
        f"the side column {name!r} was numbers in training, so cells such as {brief_repr(cell)} "
        "count as missing. Write them as plain numbers"
    )


def number_features(numbers: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Each number, its rank and the bumps, as (numbers, 2 + BUMPS). NaN gets their means."""

    def curves(values: np.ndarray) -> np.ndarray:
        ranks = np.interp(values, distinct, middle_ranks)
        standard = (values.clip(distinct[0], distinct[-1]) - distinct[0]) / (quantiles.std() or 1)
        bumps = np.maximum(1 - np.abs(ranks[:, None] * (BUMPS - 1) - np.arange(BUMPS)), 0)
        # A rank is uniform, with a variance of 1/12. Each of the two lines gets one of 1/4.
        return np.column_stack([standard / 2, ranks * 3**0.5, BUMP_SCALE * bumps])

    distinct, counts = np.unique(quantiles, return_counts=True)
    middle_ranks = (counts.cumsum() - counts / 2) / len(quantiles)
    return np.nan_to_num(curves(numbers) - curves(quantiles).mean(axis=0))


@dataclass(frozen=True)
class CodedTable:
    """A `SideTable` as a matrix of (rows, width), whose rows are made when they are taken."""

    table: SideTable
    coding: TableCoding

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        coded = [(self.table.side[name], own) for name, own in self.coding["side"].items()]
        coded += zip(self.table.lengths, self.coding["lengths"], strict=True)
        return np.hstack([column_features(column.take(rows), own) for column, own in coded])


class TableLearner(DenseLayerLearner[SideTable]):
    """`model=table`. Under "coding" its weights hold a `TableCoding`, as JSON."""

    exported_kind = "table"

    def prepare(self, texts: Texts) -> SideTable:
        """The rows' side columns, and their lengths."""
        return side_table(texts)

    def fit(self, features: SideTable, fitting: FitInputs) -> FitResult:
        """Choose each column's coding from the training rows alone, and fit the layer."""
        rows = fitting.rows
        most = min(MOST_CATEGORIES, MOST_CATEGORY_CELLS // (len(rows) * len(features.side) or 1))
        coding = TableCoding(
            side={
                name: column_coding(column.take(rows), most, bool(ID_NAME.fullmatch(name)))
                for name, column in features.side.items()
            },
            lengths=[column_coding(column.take(rows), 1) for column in features.lengths],
        )
        weights = self.fit_layer(CodedTable(features, coding), fitting)
        return FitResult(weights | {"coding": np.array(json.dumps(coding).encode())})

    def load(self, weights: Weights) -> "TablePredictor":
        """The model with this coding and these weights."""
        return TablePredictor(json.loads(weights["coding"].item()), weights["weights"])

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """Each model's coding, and its weights in a file of its own, as their widths differ."""
        weights = {f"{number}.npy": model["weights"] for number, model in enumerate(models)}
        return {"codings.json": [self.load(model).coding for model in models], **weights}


@dataclass(frozen=True)
class TablePredictor(Predictor[SideTable]):
    """One fitted model of the side columns."""

    coding: TableCoding
    weights: np.ndarray

    def logits(self, features: SideTable, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs)."""
        for name, coding in self.coding["side"].items():
            if cell := unreadable_cell(features.side[name].take(rows), coding):
                warn_of_unreadable(name, cell)
        return layer_logits(CodedTable(features, self.coding), rows, self.weights)
