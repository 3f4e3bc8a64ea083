"""Which rows to label next: those that the model is least sure of, and unlike each other."""

from collections.abc import Sequence
from dataclasses import replace
from heapq import heappop, heappush
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics.pairwise import cosine_similarity

from quora_han.core.errors import InputError
from quora_han.core.files import Json
from quora_han.core.logs import log, log_only_to
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.columns import named_columns
from quora_han.data.questions import rows_of_chunk, text_rows
from quora_han.data.rows import Rows, copy_hashes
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

MOST_ROWS = 5000
CANDIDATES_PER_PICK = 5
MOST_CANDIDATES = 6000  # Each is compared with every other, so the memory grows as the square.
COMPARED_CHARACTERS = 1000  # Of each text, where n-grams stand in for an encoder.


def write_suggestions(
    model: Scorer, source: Path, out: Path, count: int, overrides: Json, skip: Sequence[Path] = ()
) -> int:
    """Write up to `count` rows of `source`, the most useful first, and return how many.

    They keep all their columns, and gain any label column that they lack. `skip` are tables whose
    texts count as labelled, beside those that the model was trained on.
    """
    if count > MOST_ROWS:
        raise InputError(
            f"--rows {count} is past the limit of {MOST_ROWS:,}. Label fewer, train, and ask again."
        )
    if is_pipe(source):
        raise InputError(f"{source}: `suggest` reads its table twice. Save it to a file first.")
    task = model.task
    task.uncertainty(np.empty((0, task.outputs)), model.decision)  # It refuses before the reading.
    if not (skip or len(model.labelled_hashes())):
        log.warning(
            f"{model.path} is from an earlier release, and does not know the texts that it was "
            "trained on. To leave them out, name their table with --skip"
        )

    settings, rows = read_rows(model, source, overrides)
    skipped = [read_rows(model, path, overrides)[1] for path in skip]
    new = unlabelled_rows(model, rows, skipped)
    if not len(new):
        raise InputError(
            f"{source}: every text is empty or labelled already. Name a table with new ones."
        )
    if len(new) < count:
        log.warning(f"{source} has only {len(new):,} different texts that are not labelled yet")

    uncertainty = task.uncertainty(
        probabilities_with_progress(model, rows.take(new)), model.decision
    )
    room = min(CANDIDATES_PER_PICK * count, MOST_CANDIDATES)
    candidates = np.argsort(-uncertainty, kind="stable")[:room]
    likeness = likeness_of(model, rows.take(new[candidates]))
    picks = new[candidates[covering_picks(likeness, uncertainty[candidates], count)]]
    write_sheet(out, *sheet_of(source, settings, picks.tolist()))
    return len(picks)


def read_rows(model: Scorer, source: Path, overrides: Json) -> tuple[RunSettings, Rows]:
    """How the table is read, and what the model takes from each of its rows."""
    settings = reading_settings(model, source, overrides, READING_SETTINGS)
    without_ids = replace(settings, id_column="")  # They are only copied, so they may repeat.
    return settings, rows_of_chunk(list(text_rows(source, without_ids)), model.settings)


def unlabelled_rows(model: Scorer, rows: Rows, skipped: list[Rows]) -> np.ndarray:
    """The number of the first row with each text that is neither empty nor labelled."""
    keys = rows.copy_keys()
    hashes = copy_hashes(keys)
    labelled = [model.labelled_hashes(), *(copy_hashes(own.copy_keys()) for own in skipped)]
    is_new = ~np.isin(hashes, np.concatenate(labelled)) & np.array(list(map(bool, keys)))
    _, firsts = np.unique(hashes, return_index=True)
    new = np.sort(firsts[is_new[firsts]])
    log.info(
        "%d of %d rows are empty, labelled already or repeated", len(rows) - len(new), len(rows)
    )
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
