"""Which rows to label next: those that the model is least sure of, and unlike each other."""

from collections.abc import Sequence
from dataclasses import replace
from heapq import heappop, heappush
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_similarity

from quora_han.core.errors import InputError
from quora_han.core.files import Json, is_stream
from quora_han.core.logs import log, log_only_to
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import named_columns
from quora_han.data.questions import rows_of_chunk, text_rows
from quora_han.data.rows import Rows, copy_hashes, other_cells
from quora_han.data.spreadsheet import write_sheet
from quora_han.data.table_files import is_pipe, spelled_in
from quora_han.data.tables import open_table
from quora_han.data.text_rules import TextRules
from quora_han.models.features import encodings
from quora_han.models.sentence_encoder import EncoderChoice
from quora_han.serving.predict import (
    READING_SETTINGS,
    probabilities_with_progress,
    reading_settings,
)
from quora_han.serving.scorer import Scorer
from quora_han.tasks.labels import label_key

MOST_ROWS = 5000
CANDIDATES_PER_PICK = 5
MOST_CANDIDATES = 6000  # Each is compared with every other, so the memory grows as the square.
COMPARED_CHARACTERS = 1000  # Of each text, where n-grams stand in for an encoder.


class TextTable(NamedTuple):
    """What the model takes from each row of a table, and which of the rows have a label."""

    path: Path
    settings: RunSettings
    rows: Rows
    hashes: np.ndarray
    is_labelled: np.ndarray

    @classmethod
    def read(cls, model: Scorer, path: Path, overrides: Json) -> "TextTable":
        """Read the table. Its ids are only copied, so they may repeat."""
        settings = reading_settings(model, path, overrides, READING_SETTINGS)
        with log_only_to():  # The reading below gives any warnings.
            names = open_table(path, named_columns(settings), settings).names
        labels = [name for name in column_names(settings.label_column) if spelled_in(names, name)]
        wanted = [("label_column", name) for name in labels]
        lines = list(text_rows(path, replace(settings, id_column=""), also=wanted))
        rows = rows_of_chunk(lines, model.settings)

        no_label = {"", *map(label_key, settings.missing_labels)}
        first = other_cells(settings)
        is_labelled = [
            not no_label.issuperset(map(label_key, cells[first:])) for *_, cells in lines
        ]
        return cls(path, settings, rows, copy_hashes(rows.copy_keys()), np.array(is_labelled))

    def labelled_hashes(self) -> np.ndarray:
        """Those of the rows that have a label."""
        return self.hashes[self.is_labelled]


def write_suggestions(
    model: Scorer, source: Path, out: Path, count: int, overrides: Json, skip: Sequence[Path] = ()
) -> int:
    """Write up to `count` rows of `source`, the most useful first, and return how many.

    They keep all their columns, and gain any label column that they lack. `skip` are tables whose
    texts count as labelled, beside those that the model was trained on.
    """
    check_request(model, source, count, has_skip=bool(skip))
    pool = TextTable.read(model, source, overrides)
    known = [
        model.labelled_hashes(),
        *(TextTable.read(model, one, overrides).hashes for one in skip),
    ]
    check_sheet(model, out, overrides, np.concatenate([*known, pool.labelled_hashes()]))
    new = new_rows(pool, np.concatenate(known))
    if not len(new):
        raise InputError(
            f"{source}: every text is empty or labelled already. Name a table with new ones."
        )
    if len(new) < count:
        log.warning(f"{source} has only {len(new):,} different texts that are not labelled yet")

    probabilities = probabilities_with_progress(model, pool.rows.take(new))
    uncertainty = model.task.uncertainty(probabilities, model.decision)
    room = min(CANDIDATES_PER_PICK * count, MOST_CANDIDATES)
    candidates = np.argsort(-uncertainty, kind="stable")[:room]
    likeness = likeness_of(model, pool.rows.take(new[candidates]))
    picks = new[candidates[covering_picks(likeness, uncertainty[candidates], count)]]
    write_sheet(out, *sheet_of(source, pool.settings, picks.tolist()), pool.settings.encoding)
    return len(picks)


def check_request(model: Scorer, source: Path, count: int, has_skip: bool) -> None:
    """Refuse what cannot be done, and warn of what would waste the labelling."""
    # A task that cannot say how sure it is refuses here, before the slow work.
    model.task.uncertainty(np.empty((0, model.task.outputs)), model.decision)
    if count > MOST_ROWS:
        raise InputError(
            f"--rows {count} is past the limit of {MOST_ROWS:,}. Label fewer, train, and ask again."
        )
    if is_pipe(source):
        raise InputError(f"{source}: `suggest` reads its table twice. Save it to a file first.")
    if not (has_skip or len(model.labelled_hashes())):
        log.warning(
            f"{model.path} is from an earlier release, and does not know the texts that it was "
            "trained on. To leave them out, name their table with --skip"
        )
    if model.settings.group_column:
        log.warning(
            "--extra-train drops the rows of a group that training has, so add the new labels to "
            "the training table itself"
        )


def check_sheet(model: Scorer, out: Path, overrides: Json, kept_elsewhere: np.ndarray) -> None:
    """Refuse to replace a sheet whose labels would be lost."""
    if is_stream(out) or not out.is_file():
        return
    try:
        with log_only_to():
            labelled = TextTable.read(model, out, overrides).labelled_hashes()
    except InputError as error:
        if out.stat().st_size:
            raise InputError(f"{error} That file is the --out, so it is not replaced.") from None
        return
    if not np.isin(labelled, kept_elsewhere).all():
        raise InputError(f"{out}: it has labels that would be lost. Choose another name.")


def new_rows(pool: TextTable, known: np.ndarray) -> np.ndarray:
    """The number of the first row with each text that is neither empty, labelled nor `known`."""
    is_new = ~np.isin(pool.hashes, np.append(known, copy_hashes([""])))
    if not pool.is_labelled.all():
        is_new &= ~np.isin(pool.hashes, pool.labelled_hashes())
    elif is_new.any():
        log.warning(f"{pool.path}: every row has a label already, so the picks are rows to check")
    _, firsts = np.unique(pool.hashes, return_index=True)
    new = np.sort(firsts[is_new[firsts]])
    log.info("%d of the %d rows have a new text", len(new), len(pool.rows))
    return new


def likeness_of(model: Scorer, rows: Rows) -> np.ndarray:
    """How alike each two rows are, from 0 to 1: by the model's frozen encoder, or by n-grams."""
    frozen = [view.member for view in model.member_views() if view.member.model == "frozen"]
    if frozen:
        vectors = encodings(model.texts(rows), TextRules.of(frozen[0]), EncoderChoice.of(frozen[0]))
        # Any two encodings are somewhat alike. The square leaves that to close neighbours.
        return cosine_similarity(vectors.reshape(len(rows), -1)).clip(min=0) ** 2
    grams = TfidfVectorizer(
        analyzer="char_wb", ngram_range=(3, 4), sublinear_tf=True, dtype=np.float32
    )
    texts = (text.strip()[:COMPARED_CHARACTERS] for text in rows.whole_texts())
    return cosine_similarity(grams.fit_transform(texts))


def covering_picks(likeness: np.ndarray, uncertainty: np.ndarray, count: int) -> list[int]:
    """Pick rows one at a time, so that each uncertain row has a pick as like it as can be.

    This is greedy facility location (Wei et al. 2015). A row that resembles an earlier pick adds
    little, and so does one that resembles nothing.
    """
    covered = np.zeros(len(likeness), likeness.dtype)  # Each row's likeness to its nearest pick.

    def gain(row: int) -> float:
        return float(np.maximum(likeness[row] - covered, 0) @ uncertainty)

    # A gain only falls as picks are added, so an old one is worked out again only at the top.
    queue = sorted((-gain(row), row) for row in range(len(likeness)))
    picks: list[int] = []
    while queue and len(picks) < count:
        _, row = heappop(queue)
        entry = -gain(row), row
        if queue and entry > queue[0]:
            heappush(queue, entry)
        else:
            picks.append(row)
            covered = np.maximum(covered, likeness[row])
    return picks


def sheet_of(
    source: Path, settings: RunSettings, picks: list[int]
) -> tuple[list[str], list[list[str]]]:
    """The header and the picked rows of the table, with room for the labels."""
    with log_only_to():  # The first reading gave any warnings.
        table = open_table(source, named_columns(settings), settings)
        wanted = set(picks)
        every_row = enumerate(table.rows(list(range(len(table.names)))))
        cells = {number: values for number, (_, values) in every_row if number in wanted}
    added = [
        name for name in column_names(settings.label_column) if not spelled_in(table.names, name)
    ]
    header = [*table.names, *added] if settings.header else []
    return header, [[*cells[number], *[""] * len(added)] for number in picks]
