"""Reads the several labels that one cell may hold, and writes such a cell for a submission.

People store them as a list, `['a', 'b']`; as flags, `[1, 0, 1]`; as a map, `{"a": 1, "b": 0}` or
`{"choices": ["a", "b"]}`; or joined, `a,b`. Each becomes `a|b`, the one form that the tasks read.
"""

import ast
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from quora_han.core.errors import InputError, brief_repr
from quora_han.core.logs import log
from quora_han.tasks.labels import JOINER, NO_WORDS, YES_WORDS, label_key, split_labels
from quora_han.tasks.task import RowLocator

# What may join labels, where the setting `label_separator` is `auto`.
SEPARATORS = (JOINER, "#", ";", ",")
# A sample submission may also join them by spaces.
SAMPLE_SEPARATORS = (*SEPARATORS, " ")
MISSING_ITEMS = ("nan", "None", "null", "NULL")  # Without quotes, these name no label.
WHOLE_CELLS = "--set label_separator=none"

QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
# A list, tuple or set of strings. NumPy leaves out the commas, and R starts with a `c`.
QUOTED_LIST = re.compile(rf"(?:[\[{{]|c?\()(?:\s*+{QUOTED}\s*+,?)++\s*[\]}})]")
NUMBER_LIST = re.compile(r"\[[-\d.,\s]*\]")
INTERVAL = re.compile(r"\[-?\d+, ?-?\d+\]")
NUMPY_SCALAR = re.compile(rf"np\.\w+\(({QUOTED}|[-\w.]+)\)")  # As NumPy 2 prints an item of a list.
# Spark and PostgreSQL write lists without quotes.
BARE_LIST = re.compile(r"""[\[{][^\[\]{}'":]*[\]}]""")
MAP_START = re.compile(rf"\{{\s*(?:{QUOTED}|\d+)\s*:")
LIST_START = re.compile(r"""\[|[{(]\s*['"\d]""")
# A rating with a decimal comma, such as `2,5`, which is one number and not two labels.
DECIMAL_RATING = re.compile(r"-?\d+,(0|5|25|75)0*")


class LabelCells(NamedTuple):
    """A label column in which `|` joins each row's labels."""

    cells: list[str]
    are_lists: bool  # Whether the column's form shows that a row may have several labels, or none.


class UnreadableCellError(Exception):
    """One cell cannot be read. Its arguments are the cell and the cause."""


def read_label_cells(
    column: list[str], locate: RowLocator, separator: str, classes: Collection[str] = ()
) -> LabelCells:
    """The column with every form of list brought to `a|b`.

    `separator` is as the setting `label_separator`, or "" if nothing joins labels. `classes` are
    those of a task that is already known, and a cell that names one of them is never taken apart.
    """
    if separator == "none":
        return LabelCells(column, are_lists=False)
    known = set(map(label_key, classes))
    counts = Counter(column)
    cells = [cell for cell in counts if cell.strip() and label_key(cell) not in known]
    try:
        lists = bracketed_lists(cells, len(known))
        if not lists:
            if separator == "auto":
                separator = known_separator(cells, known) if known else likely_separator(counts)
            lists = {cell: split_labels(cell, separator) for cell in cells} if separator else {}
        joined = {cell: joined_labels(cell, names) for cell, names in lists.items()}
    except UnreadableCellError as error:
        cell, cause = error.args
        raise InputError(
            f"{locate(column.index(cell))}: the label cell {brief_repr(cell)} {cause}. Correct it, "
            f"or pass {WHOLE_CELLS} if each cell is the name of one class."
        ) from None
    are_lists = any(len(names) != 1 for names in lists.values())
    return LabelCells([joined.get(cell, cell) for cell in column] if joined else column, are_lists)


def joined_labels(cell: str, names: list[str]) -> str:
    """One cell's labels as `a|b`."""
    if any(JOINER in name for name in names):
        raise UnreadableCellError(cell, f"has a label with {JOINER!r}, which joins labels")
    return JOINER.join(names)


# Lists and maps


def bracketed_lists(cells: list[str], known_classes: int) -> dict[str, list[str]]:
    """Each distinct cell's labels, if the column holds lists or maps; or else nothing.

    A plain name among them is one label, which is how annotation tools export a single choice.
    """
    if not any(map(is_clearly_bracketed, cells)):
        return {}
    contents = {cell: cell_content(cell) for cell in cells}
    maps = {cell: content for cell, content in contents.items() if isinstance(content, dict)}
    lists = {cell: content for cell, content in contents.items() if isinstance(content, list)}

    if len(maps) == len(cells) and len({key for map_ in maps.values() for key in map_}) == 1:
        # A map with a single key is that label's own column.
        return {cell: [str(int(bool(marked_labels(cell, map_))))] for cell, map_ in maps.items()}
    # Flags have a place for each known class. Shorter lists of 0 and 1 name those two classes.
    if are_flags(list(lists.values())) and min(map(len, lists.values())) >= known_classes:
        maps |= {cell: dict(enumerate(flags)) for cell, flags in lists.items()}
    elif not known_classes and all(map(INTERVAL.fullmatch, cells)):
        log.warning(
            f"{brief_repr(cells[0])} is read as two labels. If it is the name of one class, such "
            f"as a range, pass {WHOLE_CELLS}"
        )
    lists |= {cell: marked_labels(cell, map_) for cell, map_ in maps.items()}
    for cell, names in lists.items():
        check_names(cell, names)
    return lists


def is_clearly_bracketed(cell: str) -> bool:
    """Whether a cell must be a list or a map. `[spam]` could be a class's name."""
    cell = NUMPY_SCALAR.sub(r"\1", cell.strip())
    if QUOTED_LIST.fullmatch(cell) or NUMBER_LIST.fullmatch(cell) or MAP_START.match(cell):
        return True
    return cell.startswith(("[{", "[[", "['", '["')) or bool("," in cell and BARE_LIST.match(cell))


def cell_content(cell: str) -> list[str] | dict[Any, Any]:
    """The items of a cell's list, or its map from labels to marks."""
    text = NUMPY_SCALAR.sub(r"\1", cell.strip())
    if QUOTED_LIST.fullmatch(text):
        return [str(literal(cell, item)).strip() for item in re.findall(QUOTED, text)]
    if NUMBER_LIST.fullmatch(text):
        return text[1:-1].replace(",", " ").split()
    if MAP_START.match(text):
        return map_content(cell, literal(cell, text))
    if BARE_LIST.fullmatch(text):
        return [name for name in split_labels(text[1:-1], ",") if name not in MISSING_ITEMS]
    if LIST_START.match(text):
        raise UnreadableCellError(cell, "is not a whole, flat list of labels")
    return [text]


def literal(cell: str, text: str) -> Any:
    """The value that `text`, a part of `cell`, spells in JSON or in Python. Nothing is run."""
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise UnreadableCellError(cell, "is neither JSON nor a Python literal")


def map_content(cell: str, content: Any) -> list[str] | dict[Any, Any]:
    """The map itself, or the list that it only wraps, as `{"choices": [...]}` does."""
    if not isinstance(content, dict):
        raise UnreadableCellError(cell, "holds more than one map")
    [first, *others] = content.values()
    if others or not isinstance(first, list):
        return content
    if any(isinstance(item, list | dict) for item in first):
        raise UnreadableCellError(cell, "is not a flat list of labels")
    return [str(item).strip() for item in first]


def are_flags(lists: list[list[str]]) -> bool:
    """Whether the lists are all as long, and hold only 0 and 1, so that each place is a label."""
    lengths = set(map(len, lists))
    items = {item for items in lists for item in items}
    return len(lengths) == 1 and min(lengths) > 1 and set(map(label_key, items)) <= {"0", "1"}


def marked_labels(cell: str, marks: dict[Any, Any]) -> list[str]:
    """The labels that a map marks with a yes."""
    keys = {str(name).strip(): label_key(str(mark or 0)) for name, mark in marks.items()}
    for name, key in keys.items():
        if key not in YES_WORDS | NO_WORDS:
            cause = f"marks {brief_repr(name)} with {brief_repr(key)}, not 0 or 1"
            raise UnreadableCellError(cell, cause)
    return [name for name, key in keys.items() if key in YES_WORDS]


def check_names(cell: str, names: list[str]) -> None:
    """Refuse a list that holds something other than labels, such as counts or scores."""
    if len(set(names)) < len(names):
        raise UnreadableCellError(cell, "repeats a label, so it seems to hold counts or marks")
    if len(names) > 1 and any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name) for name in names):
        raise UnreadableCellError(cell, "holds fractions, so it seems to hold scores")


# Joined labels


def known_separator(cells: list[str], known: set[str]) -> str:
    """The separator that parts some cell into known classes, or "" if none does."""
    for separator in SEPARATORS:
        for cell in cells:
            names = split_labels(cell, separator)
            if names and known.issuperset(map(label_key, names)):
                return separator
    return ""


def likely_separator(counts: Counter[str]) -> str:
    """The separator that joins a training column's labels, or "". `counts` are of its cells.

    Unless `|` joins them, the other reading may be the right one, so a warning names it.
    """
    names = [cell for cell in counts if cell.strip()]
    if len(counts) <= 2:  # Either reading sorts the rows in the same way.
        return ""
    doubts = []
    for separator in SEPARATORS:
        joined = [name for name in names if len(split_labels(name, separator)) > 1]
        if not joined:
            continue
        example = brief_repr(joined[0])
        if joins_labels(separator, counts, joined):
            if separator != JOINER:
                log.warning(
                    f"{example} is read as several labels. If it is the name of one class, pass "
                    f"{WHOLE_CELLS}"
                )
            return separator
        doubts.append(
            f"{example} is read as one name. If {separator!r} joins several labels, pass "
            f"--set 'label_separator={separator}'"
        )
    if doubts:
        log.warning(doubts[0])
    return ""


def joins_labels(separator: str, counts: Counter[str], joined: list[str]) -> bool:
    """Whether the `joined` cells are lists, and not names such as `Health, Beauty`.

    A label is free: it also occurs alone, or at another place in a list. The parts of a name
    always stand in the same place. One free part is enough for `|`, which few names have.
    """
    places = defaultdict(set)
    for cell in counts:
        names = split_labels(cell, separator)
        for place, name in enumerate(names):
            places[label_key(name)].add(place if len(names) > 1 else "alone")

    parts: Counter[str] = Counter()
    for cell in joined:
        for name in split_labels(cell, separator):
            parts[label_key(name)] += counts[cell]
    free = sum(rows for key, rows in parts.items() if len(places[key]) > 1)
    if separator == JOINER:
        return free > 0
    is_lone_name = len(joined) == 1 and f"{separator} " in joined[0]
    are_ratings = all(DECIMAL_RATING.fullmatch(cell.strip()) for cell in joined)
    return 2 * free > parts.total() and not is_lone_name and not are_ratings


def could_be_numbered_labels(cells: set[str]) -> bool:
    """Whether numbers such as `1,2` could be lists of labels, and not ones with a decimal comma.

    A list repeats no label, and its labels are plain whole numbers that stand in either place.
    """
    pairs = [split_labels(cell, ",") for cell in cells if "," in cell]
    if not pairs or all(DECIMAL_RATING.fullmatch(",".join(pair)) for pair in pairs):
        return False
    are_plain = all(re.fullmatch(r"0|[1-9]\d*", name) for pair in pairs for name in pair)
    if not are_plain or any(pair[0] == pair[1] for pair in pairs):
        return False
    firsts = {cell.partition(",")[0].strip() for cell in cells}
    if sum(pair[1] in firsts for pair in pairs) > len(pairs) / 2:
        return True
    log.warning(
        f"{brief_repr(','.join(min(pairs)))} is read as one number. If the comma joins several "
        "labels, pass --set label_separator=,"
    )
    return False


# Writing


def list_writer(shown: set[str], classes: Sequence[str]) -> Callable[[list[str]], str] | None:
    """What writes a row's labels as a list or a map, if the sample's cells `shown` are such."""
    examples = sorted(filter(is_clearly_bracketed, shown - set(classes)), key=len)
    if not examples:
        return None
    example = examples[-1].strip()
    try:
        content = cell_content(example)
    except UnreadableCellError:
        return None

    def spelled(value: object) -> str:
        return repr(value) if "'" in example else json.dumps(value, ensure_ascii=False)

    if isinstance(content, dict):
        return lambda names: spelled({key: int(str(key) in names) for key in content})
    if MAP_START.match(example):
        [key] = literal(example, example)
        return lambda names: spelled({key: names})
    if are_flags([content]):
        places = list(map(str, range(len(content))))
        labels = places if set(classes) <= set(places) else classes
        return lambda names: spelled([int(label in names) for label in labels])
    if content and NUMBER_LIST.fullmatch(example):
        return lambda names: f"[{', '.join(names)}]"
    return spelled


def sample_separator(shown: set[str], classes: Sequence[str]) -> str:
    """What joins the labels in a sample submission's cells, or `|` if none shows it."""
    lists = shown - set(classes)
    for separator in SAMPLE_SEPARATORS:
        if any(f"{separator} " in cell for cell in lists):
            return f"{separator} "
        if any(separator in cell for cell in lists):
            return separator
    return JOINER
