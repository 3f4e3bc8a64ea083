"""Works out which columns hold the id, the text and the labels, if a table lacks Quora's names.

The evidence is the first rows of the training table, and the test file and the sample submission
where there are any. A column that the user named is never replaced. Where the evidence leaves
several choices, the error gives the `--set` option for each.
"""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.delimited import DelimitedTable
from quora_han.data.table_files import column_key
from quora_han.data.tables import LISTED_COLUMNS, open_table, read_columns
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, label_key

COLUMN_KEYS = ("id_column", "text_column", "label_column")  # The settings that can be inferred.
PREVIEW_ROWS = 2000  # How many rows of a table are looked at.
OFFERED_COLUMNS = 4  # The most columns for which an error offers an option.
NOTABLE_TEXT_SCORE = 15  # Above this `text_score`, the log points out a column that is not used.

LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "intent", "y")
# The name of an id column: `id`, `Tweet ID`, `row_index` or `PhraseId`, but not `valid`.
ID_NAME = re.compile(r"(.*[ _.-])?(?i:id|uid|uuid|guid|idx|index|qid)|.*[a-z](Id|ID)")
# A name that is common in a header and rare in a row: `label`, `comment_text` or `question1`.
USUAL_NAME = re.compile(
    rf"(?i)(\w*[_ ])?({'|'.join(LABEL_NAMES)}|target|(q?id)|index"
    r"|(text|question|sentence|comment|review|tweet|message|content|title|body)\d?)"
)
NOT_A_WORD = re.compile(r"://|^(?=.*\d)[!-~]+$")  # A link, or ASCII with a digit, such as a hash.
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")  # `3`, `-0.5` or `1,5`.


class TablePreview:
    """A table's header and its first rows, with the questions that inference asks of a column."""

    def __init__(self, path: Path, likely_names: Sequence[str], settings: RunSettings) -> None:
        self.path = path
        self.table = open_table(path, likely_names, settings)
        self.names = [name.strip() for name in self.table.names if name.strip()]
        has_likely_name = any(name in self and not name.isdigit() for name in likely_names)
        if not settings.header:
            self.warn_of_header()
        elif settings.header == "auto" and not has_likely_name:
            self.check_header()

    def __contains__(self, name: str) -> bool:
        """Whether the table has this column, in any letter case or spacing."""
        return column_key(name) in map(column_key, self.names)

    @cached_property
    def values(self) -> dict[str, tuple[str, ...]]:
        """Each column's first PREVIEW_ROWS cells. They are read only if something asks."""
        columns = read_columns(self.table, PREVIEW_ROWS)
        return dict(zip(map(str.strip, self.table.names), columns, strict=True))

    def listed_names(self) -> str:
        """The columns' names, for a message."""
        return brief_list([brief_repr(name) for name in self.names], LISTED_COLUMNS)

    def is_unique(self, name: str) -> bool:
        """Whether the column's cells are all filled and all different, as ids are."""
        cells = self.values[name]
        return len({cell.strip() for cell in cells} - {""}) == len(cells)

    def is_yes_or_no(self, name: str) -> bool:
        """Whether each of the column's cells is a spelling of yes or no, such as 1 or `false`."""
        return set(map(label_key, set(self.values[name]))) <= YES_WORDS | NO_WORDS

    def could_be_labels(self, name: str) -> bool:
        """Whether the column is mostly filled, and varies.

        A column of yes or no need not vary, since a rare label may be absent from the first rows.
        """
        cells = self.values[name]
        filled = [cell.strip() for cell in cells if cell.strip()]
        if 2 * len(filled) <= len(cells):
            return False
        return len(set(filled)) > 1 or self.is_yes_or_no(name)

    def has_phrases(self, name: str) -> bool:
        """Whether any of the column's cells has several words."""
        return any(" " in cell.strip() for cell in self.values[name])

    def text_score(self, name: str) -> float:
        """How much text the column holds: the letters in its average cell, less links and hashes.

        The score is lowered for cells that repeat, as labels do, and for single words, as names
        often are.
        """
        cells = self.values[name]
        words = (word for cell in cells for word in cell.split() if not NOT_A_WORD.search(word))
        mean_letters = sum(map(str.isalpha, "".join(words))) / len(cells)
        distinct_share = len(set(cells)) / len(cells)
        score = mean_letters * distinct_share**0.5
        return score if self.has_phrases(name) else score / 3

    def check_header(self) -> None:
        """Refuse a header that looks like a row, because that row would be lost without a sign."""
        if not isinstance(self.table, DelimitedTable):  # The other formats always name columns.
            return
        is_numbered_by_pandas = self.names == [str(number) for number in range(len(self.names))]
        if is_numbered_by_pandas or any(map(USUAL_NAME.fullmatch, self.names)):
            return
        if self.header_looks_like_a_row():
            raise InputError(
                f"{self.table.place}: {self.listed_names()} looks like a row, not a header. "
                f"To name the columns by position, pass {self.headerless_options()}. "
                "If it is a header, pass --set header=true."
            )

    def header_looks_like_a_row(self) -> bool:
        """Whether the names are like the cells below them: repeated there, numbers or sentences."""
        if any(name in map(str.strip, self.values[name]) for name in self.names):
            return True
        numeric = [name for name, cells in self.values.items() if all(map(NUMBER.fullmatch, cells))]
        if numeric:
            return all(map(NUMBER.fullmatch, numeric))
        sentence_words = 4 if len(self.names) > 1 else 2
        return any(len(name.split()) >= sentence_words for name in self.names)

    def headerless_options(self) -> str:
        """The options that read this table without a header, with its likeliest text and label."""
        numbers = {name.strip(): number for number, name in enumerate(self.table.names, 1)}
        text = max(self.names, key=self.text_score)
        options = f"--set header=false --set text_column={numbers[text]}"
        labels = [name for name in self.names if name != text and self.could_be_labels(name)]
        if labels:  # The one with the fewest distinct values, and of those the last.
            label = min(reversed(labels), key=lambda name: len(set(self.values[name])))
            options += f" --set label_column={numbers[label]}"
        return options

    def warn_of_header(self) -> None:
        """Warn if a file that is read without a header seems to start with one."""
        if not self.names or self.names[0] != "1":  # JSON Lines and Parquet keep their names.
            return
        first_row = [cells[0] for cells in self.values.values()]
        usual_names = [cell for cell in first_row if USUAL_NAME.fullmatch(cell)]
        if len(usual_names) >= min(2, len(first_row)):
            log.warning(f"{self.path}: its first row may be a header. If so, --set header=true")


def with_columns(
    settings: RunSettings,
    train: TablePreview,
    test: TablePreview | None = None,
    sample: TablePreview | None = None,
) -> RunSettings:
    """The settings, with an inferred column in place of each default one that `train` lacks."""
    settings = with_lists_split(settings, train)
    if lacks_default(train, settings, "id_column"):
        settings = replace(settings, id_column=likely_id(test or train, settings, sample))
    if lacks_default(train, settings, "text_column"):
        settings = replace(settings, text_column=likely_text(train, settings, test))
    if lacks_default(train, settings, "label_column"):
        settings = replace(settings, label_column=likely_labels(train, settings, test, sample))
    return settings


def with_columns_of_run(settings: RunSettings, path: Path, given: Json) -> RunSettings:
    """The settings for a new file, from those of a finished run and those that the user has given.

    The file is read as the run's tables were, but it may have another id column, or none.
    """
    settings = replace(settings, group_column="", weight_column="", quoting="auto")
    settings = replace(settings, **given)
    # The search for a header reads on until it has every name, and a pipe cannot wait for that.
    sought = settings if path.is_file() else replace(settings, id_column="", label_column="")
    table = TablePreview(path, named_columns(sought), settings)
    settings = with_lists_split(settings, table)
    if "id_column" not in given and settings.id_column and settings.id_column not in table:
        settings = replace(settings, id_column=likely_id(table, settings, None))
    if "text_column" not in given and lacks_default(table, settings, "text_column"):
        settings = replace(settings, text_column=likely_text(table, settings, None))
    return settings


def named_columns(settings: RunSettings) -> list[str]:
    """Every name that the settings may mean as a column. `a,b` may mean `a,b`, `a` or `b`."""
    keys = (*COLUMN_KEYS, "group_column", "weight_column")
    names = [name for key in keys for name in column_names(getattr(settings, key))]
    parts = [part for name in names for part in name.split(",")]
    return [name for name in names + parts if name]


def log_columns(settings: RunSettings, keys: Iterable[str]) -> None:
    """Log the columns that the settings `keys` name."""
    choices = []
    for key in keys:
        names = brief_list(column_names(getattr(settings, key)))
        choices.append(f"{key}={names or '(row numbers)'}")
    log.info("columns: %s", "; ".join(choices))


def with_lists_split(settings: RunSettings, table: TablePreview) -> RunSettings:
    """The settings with `a,b` read as two columns, unless the table has one of that name."""
    lists: dict[str, Any] = {}
    for key in ("text_column", "label_column"):
        value = getattr(settings, key)
        if isinstance(value, str) and "," in value and value not in table:
            lists[key] = tuple(dict.fromkeys(name.strip() for name in value.split(",")))
    return replace(settings, **lists)


def lacks_default(table: TablePreview, settings: RunSettings, key: str) -> bool:
    """Whether the setting `key` is at its default, and the table has no such column."""
    default = getattr(RunSettings, key)
    return getattr(settings, key) == default and default not in table


def unclaimed_columns(table: TablePreview, settings: RunSettings) -> list[str]:
    """The table's columns that no setting names yet."""
    claimed = set(map(column_key, named_columns(settings)))
    return [name for name in table.names if column_key(name) not in claimed]


def preferring(names: list[str], condition: Callable[[str], bool]) -> list[str]:
    """The names that meet the condition, or all of them if none does."""
    return [name for name in names if condition(name)] or names


def likely_id(table: TablePreview, settings: RunSettings, sample: TablePreview | None) -> str:
    """The id column, or "" to number the rows. Its values must all differ.

    Best is a column that the sample submission has too, and next is one with an id's name.
    """
    names = ["qid"] if "qid" in table else unclaimed_columns(table, settings)
    in_sample = [name for name in names if sample and name in sample]
    id_names = sorted(filter(ID_NAME.fullmatch, names), key=len)
    candidates = [name for name in id_names if name in in_sample]
    candidates += [name for name in in_sample if not table.has_phrases(name)]
    candidates += id_names
    return next(filter(table.is_unique, candidates), "")


def likely_text(table: TablePreview, settings: RunSettings, test: TablePreview | None) -> str:
    """The text column: the one whose `text_score` is at least twice that of any other."""
    names = unclaimed_columns(table, settings)
    if test:
        names = preferring(names, lambda name: name in test)
    scores = {name: table.text_score(name) for name in names if not ID_NAME.fullmatch(name)}
    best_score = max(scores.values(), default=0)
    candidates = [name for name, score in scores.items() if 2 * score > best_score]
    candidates = preferring(candidates, lambda name: column_key(name) not in LABEL_NAMES)
    if len(candidates) != 1:
        raise unclear_column(table, "text_column", candidates, offer_all=True)
    notable = [name for name, score in scores.items() if score > NOTABLE_TEXT_SCORE]
    if len(notable) > 1:
        option = set_option("text_column", notable)
        log.info("other columns hold text too. %s reads them all", option)
    return candidates[0]


def likely_labels(
    train: TablePreview,
    settings: RunSettings,
    test: TablePreview | None,
    sample: TablePreview | None,
) -> str | tuple[str, ...]:
    """The label column, or the yes-or-no columns of a task with several labels.

    The label is the column that `train` has and `test` lacks. If there are several, the sample
    submission decides, or failing that the columns' values and names.
    """
    names = unclaimed_columns(train, settings)
    if test:
        names = preferring(names, lambda name: name not in test)
    in_sample = [name for name in names if sample and name in sample]
    if in_sample:
        candidates = in_sample
    else:
        candidates = preferring(names, lambda name: not train.is_unique(name))
        candidates = preferring(candidates, train.could_be_labels)
    if len(candidates) == 1:
        return candidates[0]

    # Two yes-or-no columns could be a label and a feature, unless another file shows otherwise.
    all_yes_or_no = all(map(train.is_yes_or_no, candidates))
    none_in_test = test is not None and not any(name in test for name in candidates)
    if candidates and all_yes_or_no and (in_sample or none_in_test or len(candidates) > 2):
        return tuple(candidates)

    if not in_sample:
        shown = classes_shown_in(sample, train, candidates) if sample else []
        if len(shown) == 1 and not train.is_yes_or_no(shown[0]):  # Any sample may hold 0 and 1.
            return shown[0]
        usual = [name for name in candidates if column_key(name) in LABEL_NAMES]
        if len(usual) == 1:
            return usual[0]
    raise unclear_column(train, "label_column", candidates, offer_all=all_yes_or_no)


def classes_shown_in(sample: TablePreview, train: TablePreview, names: list[str]) -> list[str]:
    """The columns among `names` whose values all appear in the sample, as its columns or cells."""
    shown = set(map(label_key, sample.names))
    for cells in sample.values.values():
        shown.update(map(label_key, cells))
    return [name for name in names if set(map(label_key, train.values[name])) <= shown]


def set_option(key: str, names: list[str]) -> str:
    """The option that sets `key` to these columns, quoted for a shell."""
    return "--set " + shlex.quote(f"{key}={','.join(names)}")


def unclear_column(
    table: TablePreview, key: str, candidates: list[str], offer_all: bool
) -> InputError:
    """The error for a column that cannot be inferred, with an option for each candidate.

    With `offer_all`, it also offers to use them all together.
    """
    options = [set_option(key, [name]) for name in candidates[:OFFERED_COLUMNS]]
    if not candidates:
        options.append(f"--set {key}=NAME")
    elif offer_all and len(candidates) > 1:
        options.append(f"for them all, {set_option(key, candidates)}")
    how_many = "several" if len(candidates) > 1 else "none"
    return InputError(
        f"{table.table.place}: no column {getattr(RunSettings, key)!r} among "
        f"{table.listed_names()}, and {how_many} could be the {key.removesuffix('_column')}. "
        f"Pass {' or '.join(options)}."
    )
