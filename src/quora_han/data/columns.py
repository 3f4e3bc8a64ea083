"""Which columns hold the id, the text and the labels, where a table lacks the default ones."""

import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from quora_han.core.errors import InputError, brief_list, brief_repr
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import RunSettings, column_names
from quora_han.data.delimited import DelimitedTable
from quora_han.data.table_files import column_key
from quora_han.data.tables import open_table, read_columns
from quora_han.tasks.labels import NO_WORDS, YES_WORDS, label_key

COLUMN_KEYS = ("id_column", "text_column", "label_column")
PREVIEW_ROWS = 2000
ID_NAME = re.compile(r"(.*[ _.-])?(?i:id|uid|uuid|guid|idx|index|qid)|.*[a-z](Id|ID)")
NOT_A_WORD = re.compile(r"://|^(?=.*\d)[!-~]+$")
WORTHY_LETTERS = 15
LABEL_NAMES = ("label", "labels", "class", "category", "sentiment", "intent", "y")
USUAL_NAME = re.compile(
    rf"(?i)(\w*[_ ])?({'|'.join(LABEL_NAMES)}|target|(q?id)|index"
    r"|(text|question|sentence|comment|review|tweet|message|content|title|body)\d?)"
)
NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?")


def set_flag(key: str, names: list[str]) -> str:
    return "--set " + shlex.quote(f"{key}={','.join(names)}")


class TablePreview:
    """A table's header and its first rows."""

    def __init__(self, path: Path, likely: Sequence[str], settings: RunSettings) -> None:
        self.path, self.table = path, open_table(path, likely, settings)
        self.names = [name.strip() for name in self.table.names if name.strip()]
        is_named = any(name in self and not name.isdigit() for name in likely)
        if isinstance(self.table, DelimitedTable) and settings.header == "auto" and not is_named:
            self.check_header()
        if not settings.header and self.names[:1] == ["1"]:
            first = [cells[0] for cells in self.values.values()]
            if sum(bool(USUAL_NAME.fullmatch(cell)) for cell in first) >= min(2, len(first)):
                log.warning(f"{path}: its first row may be a header. If so, --set header=true")

    def check_header(self) -> None:
        """A first row taken for a header would be lost in silence."""
        is_from_pandas = self.names == list(map(str, range(len(self.names))))
        if is_from_pandas or any(map(USUAL_NAME.fullmatch, self.names)) or not self.is_like_a_row():
            return
        numbers = {name.strip(): at + 1 for at, name in enumerate(self.table.names)}
        text = max(self.names, key=self.letters)
        flags = f"--set header=false --set text_column={numbers[text]}"
        if others := [name for name in self.names if name != text and self.could_be_labels(name)]:
            label = min(reversed(others), key=lambda name: len(set(self.values[name])))
            flags += f" --set label_column={numbers[label]}"
        raise InputError(
            f"{self.table.place}: {brief_list(list(map(brief_repr, self.names)), 12)} looks like a "
            f"row, not a header. To name the columns by position, pass {flags}. "
            "If it is a header, pass --set header=true."
        )

    def is_like_a_row(self) -> bool:
        if any(name in map(str.strip, self.values[name]) for name in self.names):
            return True
        numeric = [n for n, cells in self.values.items() if all(map(NUMBER.fullmatch, cells))]
        if numeric:
            return all(map(NUMBER.fullmatch, numeric))
        return any(len(name.split()) >= (4 if self.names[1:] else 2) for name in self.names)

    def __contains__(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.names)

    @cached_property
    def values(self) -> dict[str, tuple[str, ...]]:
        columns = read_columns(self.table, PREVIEW_ROWS)
        return dict(zip(map(str.strip, self.table.names), columns, strict=True))

    def is_unique(self, name: str) -> bool:
        return len(set(map(str.strip, self.values[name])) - {""}) == len(self.values[name])

    def could_be_labels(self, name: str) -> bool:
        """It varies and is mostly filled. A rare label may show no 1 in the first rows."""
        cells = list(filter(None, map(str.strip, self.values[name])))
        is_filled = 2 * len(cells) > len(self.values[name])
        return is_filled and (len(set(cells)) > 1 or self.is_yes_or_no(name))

    def is_yes_or_no(self, name: str) -> bool:
        return set(map(label_key, set(self.values[name]))) <= YES_WORDS | NO_WORDS

    def has_phrases(self, name: str) -> bool:
        return any(" " in cell.strip() for cell in self.values[name])

    def letters(self, name: str) -> float:
        """In an average cell, without links and hashes. Labels and names are marked down."""
        cells = self.values[name]
        words = (word for cell in cells for word in cell.split() if not NOT_A_WORD.search(word))
        mean = sum(map(str.isalpha, "".join(words))) / len(cells)
        return mean * (len(set(cells)) / len(cells)) ** 0.5 / (1 if self.has_phrases(name) else 3)

    def unclear(self, key: str, options: list[str], together: bool) -> InputError:
        flags = [set_flag(key, [name]) for name in options[:4]] or [f"--set {key}=NAME"]
        flags += [f"for them all, {set_flag(key, options)}"] * (together and len(options) > 1)
        cause = f"{'several' if options[1:] else 'none'} could be the {key.split('_')[0]}"
        return InputError(
            f"{self.table.place}: no column {getattr(RunSettings, key)!r} among "
            f"{brief_list(list(map(brief_repr, self.names)), 12)}, and {cause}. "
            f"Pass {' or '.join(flags)}."
        )


def named_columns(settings: RunSettings) -> list[str]:
    keys = (*COLUMN_KEYS, "group_column", "weight_column")
    names = [name for key in keys for name in column_names(getattr(settings, key))]
    return list(filter(None, [*names, *(part for name in names for part in name.split(","))]))


def log_columns(settings: RunSettings, keys: Iterable[str]) -> None:
    values = {key: brief_list(column_names(getattr(settings, key))) for key in keys}
    columns = [f"{key}={value or '(row numbers)'}" for key, value in values.items()]
    log.info("columns: %s", "; ".join(columns))


def as_in(table: TablePreview, settings: RunSettings) -> RunSettings:
    """`a,b` means two columns, unless the table has one of that name."""
    lists: Json = {
        key: tuple(dict.fromkeys(map(str.strip, value.split(","))))
        for key in ("text_column", "label_column")
        if isinstance(value := getattr(settings, key), str) and "," in value and value not in table
    }
    return replace(settings, **lists)


def lacks_default(table: TablePreview, settings: RunSettings, key: str) -> bool:
    default = getattr(RunSettings, key)
    return getattr(settings, key) == default and default not in table


def unclaimed(table: TablePreview, settings: RunSettings) -> list[str]:
    claimed = set(map(column_key, named_columns(settings)))
    return [name for name in table.names if column_key(name) not in claimed]


def with_columns(
    settings: RunSettings,
    train: TablePreview,
    test: TablePreview | None = None,
    sample: TablePreview | None = None,
) -> RunSettings:
    settings = as_in(train, settings)
    if lacks_default(train, settings, "id_column"):
        settings = replace(settings, id_column=likely_id(test or train, settings, sample))
    if lacks_default(train, settings, "text_column"):
        settings = replace(settings, text_column=likely_text(train, settings, test))
    if lacks_default(train, settings, "label_column"):
        settings = replace(settings, label_column=likely_labels(train, settings, test, sample))
    return settings


def with_columns_of_run(settings: RunSettings, path: Path, given: Json) -> RunSettings:
    """A later file is read as the run's tables were, but it may have other ids, or none."""
    settings = replace(settings, group_column="", weight_column="", quoting="auto")
    settings = replace(settings, **given)
    # The search for a header goes on until it has every name, and a pipe cannot wait for that.
    sought = settings if path.is_file() else replace(settings, id_column="", label_column="")
    table = TablePreview(path, named_columns(sought), settings)
    settings = as_in(table, settings)
    if "id_column" not in given and settings.id_column and settings.id_column not in table:
        settings = replace(settings, id_column=likely_id(table, settings, None))
    if "text_column" not in given and lacks_default(table, settings, "text_column"):
        settings = replace(settings, text_column=likely_text(table, settings, None))
    return settings


def likely_id(table: TablePreview, settings: RunSettings, sample: TablePreview | None) -> str:
    """The column that the sample shares, or one with an id's name. With none, rows are numbered."""
    names = ["qid"] if "qid" in table else unclaimed(table, settings)
    shared = [name for name in names if sample and name in sample]
    named = sorted(filter(ID_NAME.fullmatch, names), key=len)
    unnamed = [name for name in shared if name not in named and not table.has_phrases(name)]
    likeliest = [*(name for name in named if name in shared), *unnamed, *named]
    return next(filter(table.is_unique, likeliest), "")


def likely_labels(
    train: TablePreview,
    settings: RunSettings,
    test: TablePreview | None,
    sample: TablePreview | None,
) -> str | tuple[str, ...]:
    names = unclaimed(train, settings)
    names = [name for name in names if test and name not in test] or names
    asked = [name for name in names if sample and name in sample]
    options = asked or [name for name in names if not train.is_unique(name)] or names
    options = asked or list(filter(train.could_be_labels, options)) or options
    if len(options) == 1:
        return options[0]
    is_sure = asked or (test and not any(name in test for name in options)) or len(options) > 2
    if options and is_sure and all(map(train.is_yes_or_no, options)):
        return tuple(options)
    if sample and not asked:  # The sample may have a column for each class, or show some classes.
        shown = [*sample.names, *(cell for cells in sample.values.values() for cell in cells)]
        keys = set(map(label_key, shown))
        fits = [name for name in options if set(map(label_key, train.values[name])) <= keys]
        if len(fits) == 1 and not train.is_yes_or_no(fits[0]):
            return fits[0]
    if not asked and len(usual := [n for n in options if column_key(n) in LABEL_NAMES]) == 1:
        return usual[0]
    raise train.unclear("label_column", options, all(map(train.is_yes_or_no, options)))


def likely_text(table: TablePreview, settings: RunSettings, test: TablePreview | None) -> str:
    """The column with the most letters, if it has twice those of any other."""
    names = unclaimed(table, settings)
    names = [name for name in names if test and name in test] or names
    sizes = {name: table.letters(name) for name in names if not ID_NAME.fullmatch(name)}
    options = [name for name in sizes if 2 * sizes[name] > max(sizes.values())]
    options = [name for name in options if column_key(name) not in LABEL_NAMES] or options
    if len(options) != 1:
        raise table.unclear("text_column", options, True)
    if len(worthy := [name for name in sizes if sizes[name] > WORTHY_LETTERS]) > 1:
        log.info("other columns hold text too. %s reads them all", set_flag("text_column", worthy))
    return options[0]
