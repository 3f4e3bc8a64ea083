"""Works out which columns hold the id, the text and the labels, if a table lacks Quora's names.

The evidence is a preview of the training table, and the test file and the sample submission where
there are any. A column that the user named is never replaced. Where the evidence leaves several
choices, the error gives the `--set` option for each.
"""

import re
import shlex
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from quora_han.core.errors import InputError, brief_list
from quora_han.core.files import Json
from quora_han.core.logs import log
from quora_han.core.settings import (
    RunSettings,
    UnchosenName,
    column_names,
    has_quora_text,
    text_columns,
)
from quora_han.data.preview import FEW_VALUES, LABEL_NAMES, TEXT_WORDS, TablePreview
from quora_han.data.table_files import column_key, is_folder
from quora_han.tasks.catalog import asked_task_name
from quora_han.tasks.labels import label_key
from quora_han.tasks.regression import Regression

COLUMN_KEYS = ("id_column", "text_column", "label_column")  # The settings that can be inferred.
OFFERED_COLUMNS = 4  # The most columns for which an error offers an option.
NOTABLE_TEXT_SCORE = 15  # Above this `text_score`, the log points out a column that is not used.

TARGET = str(RunSettings.label_column)
PLAIN_LABEL_NAMES = ("label", "labels")  # No other column wins against one of these in silence.
# The name of an id column: `id`, `Tweet ID`, `row_index` or `PhraseId`, but not `valid`.
ID_NAME = re.compile(r"(.*[ _.-])?(?i:id|uid|uuid|guid|idx|index|qid)|.*[a-z](Id|ID)")
TEXT_NAME = re.compile(rf"(?i)(\w*[_ ])?({TEXT_WORDS})s?\d?([_ ].*)?")
# What an annotator says of a label that a tool has proposed.
ACCEPTING = {"accept", "accepted"}
REFUSING = {"reject", "rejected", "ignore", "ignored"}


def with_columns(
    settings: RunSettings,
    train: TablePreview,
    test: TablePreview | None = None,
    sample: TablePreview | None = None,
) -> RunSettings:
    """The settings, with an inferred column in place of each default one that does not suit."""
    settings = with_lists_split(settings, train)
    check_text_or_pair(settings)
    if lacks_default(train, settings, "id_column"):
        settings = replace(settings, id_column=likely_id(test or train, settings, sample))
    if lacks_default(train, settings, "text_column") and not settings.pair_columns:
        settings = replace(settings, text_column=likely_text(train, settings, test))
    lacks_target = lacks_default(train, settings, "label_column") or is_target_an_input(settings)
    if lacks_target or is_target_doubtful(train, settings, test, sample):
        settings = replace(settings, label_column=likely_labels(train, settings, test, sample))
    return settings


def check_text_or_pair(settings: RunSettings) -> None:
    """Refuse settings that name both a text and a pair."""
    if settings.pair_columns and settings.text_column != RunSettings.text_column:
        raise InputError(
            "Pass --text or --pair, not both: the one joins texts, the other compares."
        )


def with_columns_of_run(settings: RunSettings, path: Path, given: Json) -> RunSettings:
    """The settings for a new file, from those of a finished run and those that the user has given.

    The file is read as the run's tables were, but it may have another id column, or none.
    """
    settings = replace(settings, group_column="", weight_column="", quoting="auto")
    settings = replace(settings, **given)
    # The search for a header reads on until it has every name, and a pipe cannot wait for that.
    is_stored = path.is_file() or is_folder(path)
    sought = settings if is_stored else replace(settings, id_column="", label_column="")
    table = TablePreview(path, named_columns(sought), settings)
    settings = with_lists_split(settings, table)
    if "id_column" not in given and settings.id_column and settings.id_column not in table:
        settings = replace(settings, id_column=likely_id(table, settings, None))
    is_text_named = "text_column" in given or settings.pair_columns
    if not is_text_named and lacks_default(table, settings, "text_column"):
        settings = replace(settings, text_column=likely_text(table, settings, None))
    return settings


def named_columns(settings: RunSettings) -> list[str]:
    """Every name that the settings may mean as a column. `a,b` may mean `a,b`, `a` or `b`."""
    keys = ("id_column", "label_column", "feature_columns", "group_column", "weight_column")
    names = [name for key in keys for name in column_names(getattr(settings, key))]
    names += text_columns(settings)
    parts = [part for name in names for part in name.split(",")]
    return [name for name in names + parts if name]


def log_columns(settings: RunSettings, keys: Iterable[str]) -> None:
    """Log the columns that the settings `keys` name."""
    choices = []
    for key in keys:
        if key == "text_column" and settings.pair_columns:
            key = "pair_columns"
        names = brief_list(column_names(getattr(settings, key)))
        choices.append(f"{key}={names or '(row numbers)'}")
    log.info("columns: %s", "; ".join(choices))


def review_unused_columns(table: TablePreview, settings: RunSettings) -> None:
    """Name the training table's columns that are left out, and warn of one that splits its rows."""
    unused = unclaimed_columns(table, settings)
    if unused:
        log.info("columns left out: %s", brief_list(unused, 20))
    for name in filter(table.is_split, unused):
        log.warning(
            f"{table.path}: the column {name!r} seems to split the rows, but it is not used: all "
            "rows are cross-validated. To score the held-out rows alone, move them to a file of "
            "their own, and after training run `quora-han evaluate RUN FILE`"
        )


def refuse_verdicts(table: TablePreview, settings: RunSettings) -> None:
    """Refuse an annotation tool's export in which some labels are only rejected proposals."""
    for name in unclaimed_columns(table, settings):
        keys = table.keys(name)
        # Under another name, an accept and a reject alone may be about anything, such as a paper.
        is_about_labels = column_key(name) == "answer" or len(keys) > 2
        if is_about_labels and keys <= ACCEPTING | REFUSING and keys & REFUSING:
            raise InputError(
                f"{table.table.place}: the column {name!r} marks some rows as rejected or ignored, "
                "so their labels are not true. Keep only the accepted rows. Or, to learn whether "
                f"one label applies, pass {set_option('label_column', [name])} "
                "--set positive_label=accept --set missing_labels=ignore."
            )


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
    """The text column: the one called `text`, or whose `text_score` is twice that of any other."""
    names = unclaimed_columns(table, replace(settings, group_column=""))
    if test:
        names = preferring(names, lambda name: name in test)
    scores = {name: table.text_score(name) for name in names if not ID_NAME.fullmatch(name)}
    best_score = max(scores.values(), default=0)
    candidates = [name for name, score in scores.items() if 2 * score > best_score]
    candidates = preferring(candidates, lambda name: column_key(name) not in LABEL_NAMES)
    if (plain := table.spelled("text")) in scores:
        # Without a letter in it, it may be a flag or a count, so the user is asked.
        candidates = [plain] if scores[plain] else [plain, *candidates]
    if len(candidates) != 1:
        raise unclear_column(table, "text_column", candidates, offer_all=True)

    [chosen] = candidates
    rivals = [name for name in scores if TEXT_NAME.fullmatch(name) and table.has_phrases(name)]
    notable = [name for name in scores if scores[name] > NOTABLE_TEXT_SCORE or name == chosen]
    if rivals and not TEXT_NAME.fullmatch(chosen):
        log.warning(
            f"{table.path}: the text is read from {chosen!r}, which holds the most. If it is "
            f"{rivals[0]!r}, pass {set_option('text_column', rivals[:1])}"
        )
    elif len(notable) > 1:
        log.info(
            "other columns hold text too. %s joins them all, and --pair A,B compares two",
            set_option("text_column", notable),
        )
    return chosen


def is_target_an_input(settings: RunSettings) -> bool:
    """Whether the label is at its default, `target`, and the user has the model read that."""
    inputs = map(column_key, (*text_columns(settings), *settings.feature_columns))
    return isinstance(settings.label_column, UnchosenName) and TARGET in inputs


def is_target_doubtful(
    train: TablePreview,
    settings: RunSettings,
    test: TablePreview | None,
    sample: TablePreview | None,
) -> bool:
    """Whether a column called `target` may not be the label, though that is the default name.

    It may be what a text is about. That shows if the test file has it and lacks other columns, or
    if another column is called `label` and says something else.
    """
    if has_quora_text(settings) or not isinstance(settings.label_column, UnchosenName):
        return False
    target = train.spelled(TARGET)
    others = unclaimed_columns(train, settings)
    if sample and target in sample and not any(name in sample for name in others):
        return False
    if test and (withheld := withheld_columns([target, *others], test)):
        if target not in withheld:
            return any(map(train.could_be_labels, withheld))
        others = [name for name in others if name in withheld]
    plain = [name for name in others if column_key(name) in PLAIN_LABEL_NAMES]
    return not all(are_one_to_one(train, target, name) for name in plain)


def withheld_columns(names: list[str], test: TablePreview) -> list[str]:
    """Those that the test file lacks. A label's column with only a placeholder counts as absent."""

    def is_placeholder(name: str) -> bool:
        is_label = column_key(name) in (*LABEL_NAMES, TARGET)
        return is_label and len(test.keys(test.spelled(name))) < 2

    return [name for name in names if name not in test or is_placeholder(name)]


def are_one_to_one(table: TablePreview, one: str, other: str) -> bool:
    """Whether two columns say the same in other words, as a class's number and its name do."""
    pairs = set(zip(table.values[one], table.values[other], strict=True))
    return len(pairs) == len(set(table.values[one])) == len(set(table.values[other]))


def likely_labels(
    train: TablePreview,
    settings: RunSettings,
    test: TablePreview | None,
    sample: TablePreview | None,
) -> str | tuple[str, ...]:
    """The label column, or the columns of several labels or of several numeric targets.

    It is among the columns that `train` has and `test` lacks. The sample submission decides between
    them, or failing that their names and values.
    """
    every = unclaimed_columns(train, replace(settings, label_column=""))
    withheld = withheld_columns(every, test) if test else []
    names = withheld or every

    in_sample = [name for name in names if sample and name in sample]
    if len(in_sample) == 1:
        return in_sample[0]
    if in_sample:
        if all(train.is_yes_or_no(name) or train.is_numeric(name) for name in in_sample):
            return tuple(in_sample)
        raise unclear_column(train, "label_column", in_sample, offer_all=False)

    candidates = preferring(names, lambda name: not train.is_split(name))
    if asked_task_name(settings) == Regression.name:
        candidates = preferring(candidates, train.is_numeric)
        candidates = preferring(candidates, lambda name: not ID_NAME.fullmatch(name))
    else:
        candidates = preferring(candidates, lambda name: not train.could_be_ids(name))
    usual = [name for name in candidates if column_key(name) in LABEL_NAMES]
    candidates = preferring(candidates, train.could_be_labels)
    plain = [name for name in every if column_key(name) in PLAIN_LABEL_NAMES]
    if plain:
        rivals = [name for name in names if column_key(name) == TARGET]
        if plain[0] not in names:  # The test file has it too.
            rivals += filter(train.could_be_labels, candidates)
        if len(plain) == 1 and not rivals:
            return plain[0]
        raise unclear_column(train, "label_column", plain + rivals, offer_all=False)

    # A column with a label's name that is mostly empty may still be the label.
    sparse = [name for name in usual if name not in candidates and len(train.keys(name)) > 1]
    if sparse and len(sparse) == len(usual):
        raise unclear_column(train, "label_column", sparse + candidates, offer_all=False)
    chosen = label_by_values(train, candidates, sample, are_withheld=bool(withheld))
    if chosen not in usual:
        warn_of_sparse_rivals(train, [name for name in names if name not in candidates])
    if (target := train.spelled(TARGET)) in every:
        log.warning(
            f"{target!r} is in the test file too, so it is not taken for the label. If it is the "
            f"label, pass {set_option('label_column', [target])}"
        )
    return chosen


def warn_of_sparse_rivals(train: TablePreview, passed_over: list[str]) -> None:
    """Point out a column with a few values that lost only because it is mostly empty."""
    for name in passed_over:
        if not train.could_be_labels(name) and 1 < len(train.keys(name)) < FEW_VALUES:
            log.warning(
                f"{train.path}: the mostly empty column {name!r} is not taken for the label. If it "
                f"is the label, pass {set_option('label_column', [name])}"
            )


def label_by_values(
    train: TablePreview, candidates: list[str], sample: TablePreview | None, are_withheld: bool
) -> str | tuple[str, ...]:
    """The label among `candidates`, none of which the sample names or is called `label`."""
    if len(candidates) == 1:
        return candidates[0]
    shown = classes_shown_in(sample, train, candidates) if sample else []
    if len(shown) == 1 and not train.is_yes_or_no(shown[0]):  # Any sample may hold 0 and 1.
        return shown[0]
    usual = [name for name in candidates if column_key(name) in LABEL_NAMES]
    if len(usual) == 1:
        return usual[0]
    # Two yes-or-no columns could be a label and a feature, unless the test file lacks both.
    all_yes_or_no = all(map(train.is_yes_or_no, candidates))
    all_numeric = all(map(train.is_numeric, candidates))
    if candidates and all_yes_or_no and (are_withheld or len(candidates) > 2):
        return tuple(candidates)
    raise unclear_column(train, "label_column", candidates, offer_all=all_yes_or_no or all_numeric)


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
    if key == "text_column" and len(candidates) == 2:
        both = shlex.quote(",".join(candidates))
        options[-1] = f"--text {both} to join the two, or --pair {both} to compare them"
    how_many = "several" if len(candidates) > 1 else "none"
    default = getattr(RunSettings, key)
    found = "its columns are" if default in table else f"no column {default!r} among"
    return InputError(
        f"{table.table.place}: {found} {table.listed_names()}, and {how_many} could be the "
        f"{key.removesuffix('_column')}. Pass {' or '.join(options)}."
    )
