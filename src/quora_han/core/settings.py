"""Every setting, each declared once: its default, its help, its limits and its traits.

To add a setting, add a field to `RunSettings` or `MemberSettings`, with `kw_only=True` and an
`absent_in_v2` that keeps older files' meaning. Checking, config files, `--set` and
`quora-han settings` all follow from the field.
"""

import codecs
import difflib
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from enum import Flag, auto
from typing import Any, NamedTuple, Self

from quora_han.core.errors import InputError, unused_name
from quora_han.core.files import Json

MAX_MEMBERS = 200
MAX_SEED = 2**32 - 1  # scikit-learn takes none larger.
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# How spreadsheets, pandas, R and databases write a missing value.
MISSING_LABELS = ("NA", "N/A", "#N/A", "<NA>", "NaN", "null", "\\N", "?")
MAX_SIDE_COLUMNS = 500
SIDE_MODEL = "table"  # In the setting `model`, the learner that reads side columns.
ENCODER_VECTORS = "encoder"  # In the setting `vectors`, the name for words that `encoder` encodes.
# What `--set` is often given, though it is an option of its own.
COMMAND_OPTIONS = ("workers", "preset", "config", "input", "out", "plugin", "scheduler")
MEMBER_NAME = re.compile(r"[A-Za-z0-9_-]{0,64}")  # It names a folder.
TARGET_RATE = re.compile(r"(precision|recall):(0?\.\d*[1-9]\d*|1(\.0*)?)")  # Above 0, up to 1.
LONE_SURROGATE = re.compile(r"[\ud800-\udfff]")  # No UTF-8 file can hold one.
PLUGIN_HINT = "If a plug-in adds it, pass --plugin FILE.py (in Python, `quora_han.load_plugin`)."

# Every setting's rule, by its key. The fields below fill it, and plug-ins add to it.
SETTING_RULES: dict[str, "Rule"] = {}
# The `AddedPart`s of plug-ins, by the setting that chooses each and then by name.
ADDED_PARTS: dict[str, dict[str, Any]] = {"model": {}, "loss": {}, "text_rules": {}}


class Trait(Flag):
    """What other code needs to know about a setting. `setting_names` lists those with a trait."""

    NONE = 0
    # `tune` may vary it. Trials share one corpus, one set of vectors, one encoder and one split,
    # so only a single value that is read while a fold trains can have this trait.
    SEARCHABLE = auto()
    # It does not change a network's traced graph, so members that differ in it share a graph.
    UNTRACED = auto()
    # It says how a table is read, so it may be set again for a file that is scored after training.
    READING = auto()
    # The same for how labels are read, in a labelled file that is scored after training.
    LABELS = auto()
    # An exported model stores it once, or for each member.
    EXPORTED_FOR_RUN = auto()
    EXPORTED_FOR_MEMBER = auto()


class Group(NamedTuple):
    """The settings that are listed under one heading."""

    heading: str
    note: str = ""
    see: str = ""  # A page of docs/ that says more.


RUN = Group("The whole run", "These cannot differ between members.")
TEXT = Group("A member and its text")
VECTORS = Group("Vectors")
NETWORK = Group("The network")
TRANSFORMER = Group("A pretrained encoder, and teaching", see="transformers.md")
TRAINING = Group("Training")
PLUGINS = Group("Added by plug-ins", see="extending.md#settings")


class UnchosenName(str):
    """A column's default name. It equals the plain string, but shows that no user asked for it."""


class RefusedValueError(Exception):
    """A check raises this with what it would accept, such as "true or false"."""


def check_by_kind(rule: "Rule", value: Any) -> Any:
    """The usual check of one value: a number in range, one of the choices, text or a bool."""
    if value in rule.words:
        return value
    if rule.kind in (int, float):
        low, high = rule.within
        is_number = type(value) in (int, float)  # `isinstance` would let True pass for 1.
        if is_number and low <= value <= high and rule.kind(value) == value:
            return rule.kind(value)
        number = "a whole number" if rule.kind is int else "a number"
        raise RefusedValueError(f"{number} from {low} to {high}")
    if rule.one_of is not None:
        if value in rule.one_of:
            return value
        choices = ", ".join(rule.one_of) or "the names that plug-ins add"
        raise RefusedValueError(f"one of {choices}")
    if not isinstance(value, rule.kind) or LONE_SURROGATE.search(str(value)):
        raise RefusedValueError("true or false" if rule.kind is bool else "text")
    return value


def check_threshold(rule: "Rule", value: Any) -> Any:
    """Also accept any rate to aim for, such as `precision:0.95`."""
    if TARGET_RATE.fullmatch(str(value)):
        return value
    return check_by_kind(rule, value)


def check_label(rule: "Rule", value: Any) -> str:
    """Labels are compared as text, so 1 means "1" and True means "true"."""
    if isinstance(value, int):
        value = str(value).lower()
    return check_by_kind(rule, value)


def check_separator(rule: "Rule", value: Any) -> str:
    """Accept any text but none at all, which could part nothing."""
    if not check_by_kind(rule, value):
        raise RefusedValueError("auto, none, or the text between two labels (quote a space)")
    return value


def check_encoding(rule: "Rule", value: Any) -> str:
    """Accept a codec that turns bytes into text, which `rot13` and `base64` do not."""
    name = check_by_kind(rule, value)
    try:
        is_text_encoding = isinstance(codecs.decode("a".encode(name), name), str)
    except (LookupError, ValueError):
        is_text_encoding = False
    if not is_text_encoding:
        raise RefusedValueError("the name of a text encoding, such as utf-8, cp1252 or utf-16")
    return name


def check_member_name(rule: "Rule", value: Any) -> str:
    """Accept a name that is safe as the name of a folder."""
    name = check_by_kind(rule, value)
    if not MEMBER_NAME.fullmatch(name):
        raise RefusedValueError("up to 64 letters, digits, hyphens and underscores")
    return name


@dataclass(frozen=True)
class Rule:
    """All that is known about one setting."""

    group: Group
    default: Any
    help: str
    kind: type  # Of the value, or of each value in a list.
    see: str = ""  # A page of docs/ that says more.
    traits: Trait = Trait.NONE

    # What it accepts.
    within: tuple[float, float] = (-math.inf, math.inf)
    one_of: tuple[str, ...] | None = None
    words: tuple[str, ...] = ()  # Allowed in place of a number or a bool.
    each: tuple[int, int] | None = None  # For a list: the fewest and the most values.
    several: bool = False  # One value, or else a list of them.
    check: Callable[["Rule", Any], Any] = check_by_kind

    # What older files mean. A run must keep its meaning, whatever the presets have become.
    absent_in_v1: Any = None  # Its value if a version 1 file lacks it.
    absent_in_v2: Any = None  # The same for a stored version 2 file, and so for version 1 too.
    v1_stand_in: tuple[Any, Any] | None = None  # A value that version 1 lacks, and what it had.


def setting(group: Group, default: Any, help: str, *, kw_only: bool = False, **rule: Any) -> Any:
    """A dataclass field that carries its `Rule`. `kind` is the default's type unless it is given.

    `Settings` may be called with positional arguments, so a setting that its first release did
    not have is `kw_only`, and the others keep their places.
    """
    rule.setdefault("kind", type(default))
    metadata = {"rule": Rule(group, default, help, **rule)}
    return field(default=default, kw_only=kw_only, metadata=metadata)


@dataclass(frozen=True)
class RunSettings:
    """What all members of a run share: the data, the folds, the task and the time."""

    folds: int = setting(RUN, 5, "The number of stratified folds.", within=(2, 100))
    fold_seed: int = setting(RUN, 0, "Seeds the split into folds.", within=(0, MAX_SEED))
    train_rows: int = setting(
        RUN, 0, "Use a stratified part of the training rows. 0 is all.", within=(0, 10**9)
    )
    threshold: float | str = setting(
        RUN,
        "auto",
        "The probability that makes a prediction positive. `auto` is the metric's exact optimum "
        "on out-of-fold rows. `smooth`, in every preset but `han`, is the optimum of that curve "
        "smoothed by a logistic kernel 0.25 wide in log-odds, which luck moves less. "
        "`precision:` and `recall:` take any rate to aim for. With many classes, a number or "
        "`precision:` makes `predict` abstain where it is less sure.",
        see="evaluating.md#ask-for-a-precision-or-a-recall",
        kind=float,
        within=(0, 1),
        words=("auto", "smooth", "precision:0.9", "recall:0.9"),
        check=check_threshold,
        absent_in_v1="auto",
        v1_stand_in=("smooth", "auto"),
    )
    time_budget: float = setting(
        RUN,
        0.0,
        "Seconds from the start of the process. 0 is no limit.",
        see="running.md",
        within=(0, 10**7),
    )
    id_column: str = setting(
        RUN,
        "qid",
        "The column of ids. Empty numbers the rows. Outputs call it `qid`, unless a sample "
        "submission names it. The default follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
    )
    text_column: str | tuple[str, ...] = setting(
        RUN,
        "question_text",
        "The column of texts. Several are joined by a blank line. The default follows from the "
        "tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        several=True,
    )
    label_column: str | tuple[str, ...] = setting(
        RUN,
        UnchosenName("target"),
        "The column of labels. Several are labels of 0 and 1, or a regression's targets, or with "
        "`task=multiclass` one-hot classes. The default follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.LABELS | Trait.EXPORTED_FOR_RUN,
        kind=str,
        several=True,
    )
    positive_label: str = setting(
        RUN,
        "1",
        "Which of two classes is the positive one. The default follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        check=check_label,
    )
    encoding: str = setting(
        RUN,
        "utf-8",
        "The text encoding of the tables.",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        check=check_encoding,
    )
    tensorboard: bool = setting(RUN, False, "Write each fold's curves and graph for TensorBoard.")
    task: str = setting(
        RUN,
        "auto",
        "What the labels are. `auto` follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        one_of=("auto", "binary", "multiclass", "multilabel", "regression"),
        kw_only=True,
        absent_in_v1="binary",
        v1_stand_in=("auto", "binary"),
    )
    metric: str = setting(
        RUN,
        "auto",
        "What the run is scored by. `auto` follows from the tables.",
        see="tasks.md#what-is-chosen-for-you",
        traits=Trait.EXPORTED_FOR_RUN,
        one_of=(
            *("auto", "f1", "macro_f1", "accuracy", "auc", "log_loss"),
            *("rmse", "mae", "pearson", "spearman", "qwk"),
        ),
        kw_only=True,
        absent_in_v1="f1",
        v1_stand_in=("auto", "f1"),
    )
    group_column: str = setting(
        RUN, "", "Rows with one value in this column share a fold.", kw_only=True, absent_in_v1=""
    )
    weight_column: str = setting(
        RUN,
        "",
        "The column of each row's weight in the loss, 0 or more.",
        kw_only=True,
        absent_in_v1="",
    )
    identity_weight: float = setting(
        RUN,
        1.0,
        "Multiplies the weight of negative rows that name a built-in group, against bias.",
        see="bias.md#a-remedy",
        within=(0.001, 1000),
        kw_only=True,
        absent_in_v2=1.0,
    )
    header: bool | str = setting(
        RUN,
        "auto",
        "Whether a table's first row names its columns. Without a header, they are called `1`, "
        "`2` and so on. `auto` refuses a header that looks like a row.",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        kind=bool,
        words=("auto",),
        kw_only=True,
        absent_in_v2="auto",
    )
    quoting: str = setting(
        RUN,
        "auto",
        "How a CSV or TSV quotes.",
        see="inputs.md#quotes",
        traits=Trait.READING,
        one_of=("auto", "double", "none", "backslash"),
        kw_only=True,
        absent_in_v2="auto",
    )
    label_separator: str = setting(
        RUN,
        "auto",
        "What joins several labels in a cell, such as `,`. `auto` follows from the cells, and "
        "`none` takes each cell whole, as the name of one class.",
        see="tasks.md#labels",
        traits=Trait.LABELS | Trait.EXPORTED_FOR_RUN,
        check=check_separator,
        kw_only=True,
        absent_in_v2="auto",
    )
    missing_labels: tuple[str, ...] = setting(
        RUN,
        MISSING_LABELS,
        "The spellings that mean a row has no label, in any letter case. Such a row is set aside, "
        "as is one with an empty class. Your list replaces this one.",
        see="tasks.md#labels",
        traits=Trait.LABELS | Trait.EXPORTED_FOR_RUN,
        kind=str,
        each=(0, 100),
        check=check_label,
        kw_only=True,
        absent_in_v2=MISSING_LABELS,
    )
    pair_columns: tuple[str, ...] = setting(
        RUN,
        (),
        "Two columns of texts that are compared with each other, in place of `text_column`.",
        see="contests.md#pairs",
        traits=Trait.READING | Trait.EXPORTED_FOR_RUN,
        kind=str,
        each=(0, 2),
        kw_only=True,
        absent_in_v2=(),
    )
    feature_columns: tuple[str, ...] = setting(
        RUN,
        (),
        "Side columns of numbers, dates or categories. `auto` takes those that the test file has "
        "too, without ids and free text.",
        see="contests.md#side-columns",
        traits=Trait.EXPORTED_FOR_RUN,
        kind=str,
        each=(0, MAX_SIDE_COLUMNS),
        kw_only=True,
        absent_in_v2=(),
    )
    train_file: str = setting(
        RUN,
        "",
        "The training table's name inside the input folder. Empty finds it by its name.",
        see="contests.md#files",
        kw_only=True,
        absent_in_v2="",
    )
    test_file: str = setting(RUN, "", "The same for the test table.", kw_only=True, absent_in_v2="")
    sample_file: str = setting(
        RUN, "", "The same for the sample submission.", kw_only=True, absent_in_v2=""
    )
    teach_on_test: bool = setting(
        RUN,
        False,
        "Teachers also label the texts of `test.csv`.",
        see="transformers.md#teachers",
        kw_only=True,
        absent_in_v2=False,
    )


@dataclass(frozen=True)
class MemberSettings:
    """What one member of a run asks for: its model, its text rules and how it trains."""

    name: str = setting(
        TEXT,
        "",
        "Names the member in logs and folders, in up to 64 letters, digits, `-` and `_`. Empty "
        "names it after its model.",
        traits=Trait.UNTRACED | Trait.EXPORTED_FOR_MEMBER,
        check=check_member_name,
    )
    model: str = setting(
        TEXT,
        "han",
        "The kind of model, built in or your own. `flat` is one RNN over the whole text, a "
        "width-1 convolution and a maximum. `frozen` is a linear layer on an encoder that is not "
        "trained. `bayes` is naive Bayes on the features of `linear`. `table` reads the side "
        "columns, and joins the run by itself. `outside` marks imported predictions in a blend.",
        see="extending.md",
        one_of=("han", "flat", "linear", "bayes", "frozen", "transformer", SIDE_MODEL, "outside"),
    )
    seed: int = setting(
        TEXT,
        0,
        "Seeds weights, batches and dropout.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(0, MAX_SEED),
    )
    seeds: int | str = setting(
        TEXT,
        1,
        "How many seeds to train, counting up from `seed`.",
        traits=Trait.UNTRACED,
        within=(1, 1000),
        words=("auto",),
    )
    blend_weight: float | str = setting(
        TEXT,
        "auto",
        "If every member has one, the blend starts from these shares, and leaves them only as far "
        "as the rows show better. `auto` starts from equal shares.",
        kind=float,
        within=(0.001, 1000),
        words=("auto",),
        kw_only=True,
        absent_in_v2="auto",
    )
    max_words: int | str = setting(
        TEXT,
        40,
        "Tokens in a sentence. Under `prose` the rest goes on as a new sentence, and otherwise it "
        "is cut.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        within=(1, 2000),
        words=("auto",),
        absent_in_v1=40,
        v1_stand_in=("auto", 40),
    )
    max_sentences: int | str = setting(
        TEXT,
        12,
        "Sentences kept of a text.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        within=(1, 1000),
        words=("auto",),
        absent_in_v1=12,
        v1_stand_in=("auto", 12),
    )
    punctuation: bool = setting(
        TEXT,
        False,
        "Keep marks as tokens. Case, digits, numbers such as `3.5` and stop words always stay, "
        "and contractions part as in GloVe.",
        traits=Trait.EXPORTED_FOR_MEMBER,
    )
    normalize: bool = setting(
        TEXT,
        False,
        "Straighten quotes and dashes, apply Unicode NFKC, and read a `[math]` span as `formula`.",
        traits=Trait.EXPORTED_FOR_MEMBER,
    )
    case_fallback: bool = setting(
        TEXT,
        False,
        "Before a word counts as unknown, try other letter cases, or for a number a round one of "
        "its size.",
        traits=Trait.EXPORTED_FOR_MEMBER,
    )
    count_features: bool = setting(
        TEXT,
        False,
        "Add length, sentence count, and the shares of capitalised, upper-case and repeated words.",
        traits=Trait.SEARCHABLE,
    )
    prose: bool = setting(
        TEXT,
        False,
        "Read markup, links and sentence ends. On in every preset but `han`.",
        see="text.md",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kw_only=True,
        absent_in_v2=False,
        v1_stand_in=(True, False),
    )
    prose_version: int = setting(
        TEXT,
        2,
        "Which rules `prose` means. An older run keeps 1, which breaks a sentence inside some bare "
        "links, paths and LaTeX commands.",
        see="text.md",
        traits=Trait.EXPORTED_FOR_MEMBER,
        within=(1, 2),
        kw_only=True,
        absent_in_v2=1,
        v1_stand_in=(2, 1),
    )
    text_rules: tuple[str, ...] = setting(
        TEXT,
        (),
        "Your own rules, applied in order before the built-in ones.",
        see="extending.md",
        kind=str,
        one_of=(),
        each=(0, 32),
        kw_only=True,
        absent_in_v1=(),
    )

    vectors: tuple[str, ...] = setting(
        VECTORS,
        ("auto",),
        "The names of the vector sets. `auto` is those given with `--vectors`, or else GloVe. "
        "`encoder` takes each word's vector from that encoder, and `train` falls back on it where "
        "there are no others. A name that ends in `?` is skipped when absent.",
        see="inputs.md#vector-files",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kind=str,
        each=(1, 8),
    )
    vector_weights: tuple[float, ...] = setting(
        VECTORS,
        (),
        "One weight for each name in `vectors`. Empty weighs them equally.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kind=float,
        within=(1e-6, 1000),
        each=(0, 8),
    )
    vector_merge: str = setting(
        VECTORS,
        "mean",
        "How several sets become one. `scaled` is a mean of sets brought to the first one's "
        "standard deviation, so that a weight of 0.3 means 0.3. `mean` takes them as they are.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        one_of=("mean", "scaled", "concat"),
        absent_in_v1="mean",
        v1_stand_in=("scaled", "mean"),
    )
    tuned_words: int = setting(
        VECTORS,
        0,
        "Fine-tune this many of the commonest words, by a correction on top of the frozen vectors.",
        traits=Trait.SEARCHABLE,
        within=(0, 500_000),
    )
    tuned_rank: int = setting(
        VECTORS,
        16,
        "The rank of the correction that `tuned_words` makes.",
        traits=Trait.SEARCHABLE,
        within=(1, 300),
    )

    cell: str = setting(
        NETWORK, "gru", "The recurrent cell.", traits=Trait.SEARCHABLE, one_of=("gru", "lstm")
    )
    units: int = setting(
        NETWORK, 50, "Recurrent units in each direction.", traits=Trait.SEARCHABLE, within=(1, 1024)
    )
    attention_units: int = setting(
        NETWORK,
        100,
        "The width of the projection that attention scores.",
        traits=Trait.SEARCHABLE,
        within=(1, 2048),
    )
    attention_activation: str = setting(
        NETWORK,
        "relu",
        "Follows attention's projection: `relu` as in `han`, or `tanh` as in Yang et al.",
        traits=Trait.SEARCHABLE,
        one_of=("relu", "tanh"),
    )
    pooling: str = setting(
        NETWORK,
        "attention",
        "How words are pooled into a sentence, and sentences into a text.",
        traits=Trait.SEARCHABLE,
        one_of=("attention", "mean", "max", "attention+max"),
    )
    cnn: str = setting(
        NETWORK,
        "none",
        "An n-gram CNN beside the RNN: over the whole text, or words to sentence to document.",
        traits=Trait.SEARCHABLE,
        one_of=("none", "document", "hierarchical"),
    )
    cnn_widths: tuple[int, ...] = setting(
        NETWORK, (1, 2, 3), "The CNN's n-gram widths.", kind=int, within=(1, 16), each=(1, 8)
    )
    cnn_filters: int = setting(
        NETWORK,
        48,
        "Filters for each width of the CNN, and for the convolution of `flat`.",
        traits=Trait.SEARCHABLE,
        within=(1, 1024),
    )
    dropout: float = setting(
        NETWORK, 0.0, "Dropout before the last layer.", traits=Trait.SEARCHABLE, within=(0, 0.9)
    )
    spatial_dropout: float | str = setting(
        NETWORK,
        0.0,
        "Dropout of whole vector channels. Each text draws a mask. All uses of a word in a batch "
        "share the mask of its first text, so that the word is projected only once.",
        traits=Trait.SEARCHABLE,
        within=(0, 0.9),
        words=("auto",),
    )

    encoder: str = setting(
        TRANSFORMER,
        MINILM,
        "The pretrained encoder: a Hugging Face name, or a folder.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kw_only=True,
        absent_in_v2=MINILM,
    )
    encoder_revision: str = setting(
        TRANSFORMER,
        "",
        "A commit or branch on the hub, or a folder's recorded digest. Empty is the newest, except "
        "that `frozen` takes a fixed ONNX copy of the default encoder.",
        traits=Trait.EXPORTED_FOR_MEMBER,
        kw_only=True,
        absent_in_v2="",
    )
    max_tokens: int = setting(
        TRANSFORMER,
        512,
        "How many of a text's first tokens a `transformer` reads. The encoder's own limit holds "
        "too. `frozen` reads all, in windows.",
        traits=Trait.SEARCHABLE,
        within=(8, 8192),
        kw_only=True,
        absent_in_v2=512,
    )
    teacher: tuple[str, ...] = setting(
        TRANSFORMER,
        (),
        "The names of other members. This one also learns from their probabilities on unlabelled "
        "texts.",
        kind=str,
        each=(0, MAX_MEMBERS),
        kw_only=True,
        absent_in_v2=(),
    )
    teaching_weight: float = setting(
        TRANSFORMER,
        1.0,
        "The member's share among a student's teachers.",
        within=(1e-6, 1000),
        kw_only=True,
        absent_in_v2=1.0,
    )
    in_blend: bool = setting(
        TRANSFORMER, True, "False for a member that only teaches.", kw_only=True, absent_in_v2=True
    )

    epochs: int | str = setting(
        TRAINING,
        5,
        "Passes over the training rows. They are fixed beforehand: held-out rows never stop a "
        "fold early.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(1, 10_000),
        words=("auto",),
    )
    batch_size: int | str = setting(
        TRAINING,
        128,
        "Rows in a batch. To bound memory, a network takes a batch of over 64,000 tokens, and "
        "over 64 a row, in several updates.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(1, 16_384),
        words=("auto",),
    )
    learning_rate: float = setting(
        TRAINING,
        0.001,
        "The optimiser's step size. Under `one_cycle` it is the peak.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        within=(1e-8, 100),
    )
    schedule: str = setting(
        TRAINING,
        "constant",
        "How the learning rate moves. `one_cycle` warms up to it, and then decays.",
        traits=Trait.SEARCHABLE | Trait.UNTRACED,
        one_of=("constant", "one_cycle"),
    )
    optimizer: str = setting(
        TRAINING, "adam", "The optimiser.", traits=Trait.SEARCHABLE, one_of=("adam", "sgd")
    )
    momentum: float = setting(
        TRAINING, 0.9, "The momentum of `sgd`.", traits=Trait.SEARCHABLE, within=(0, 0.999)
    )
    loss: str = setting(
        TRAINING,
        "cross_entropy",
        "The loss of a network, built in or your own. For a regression the built-in one is the "
        "squared error.",
        see="extending.md",
        traits=Trait.SEARCHABLE,
        one_of=("cross_entropy",),
        kw_only=True,
        absent_in_v1="cross_entropy",
    )
    positive_weight: float = setting(
        TRAINING,
        2.0,
        "The weight of a positive label in the built-in loss. `multiclass` and `regression` do "
        "not use it.",
        traits=Trait.SEARCHABLE,
        within=(0.001, 1000),
    )
    linear_c: float | str = setting(
        TRAINING,
        4.0,
        "The inverse L2 penalty of `linear`, `frozen` and `table`.",
        traits=Trait.SEARCHABLE,
        within=(1e-6, 1e6),
        words=("auto",),
        v1_stand_in=("auto", 2.0),
    )
    mixed_precision: bool = setting(
        TRAINING,
        True,
        "Float16 recurrent layers on a GPU, and half precision for a transformer.",
        traits=Trait.SEARCHABLE,
    )

    # The settings that plug-ins add, as (key, value) pairs in the order of their keys.
    added: tuple[tuple[str, Any], ...] = field(default=(), kw_only=True)

    def flat(self) -> Json:
        """Every setting by its key, those of plug-ins too. The members are left out."""
        keys = (spec.name for spec in fields(self) if spec.name not in ("added", "members"))
        return {key: getattr(self, key) for key in keys} | dict(self.added)

    @classmethod
    def from_flat(cls, values: Json) -> Self:
        """The inverse of `flat`. It leaves out the built-in settings that this class lacks."""
        own = {spec.name: values[spec.name] for spec in fields(cls) if spec.name in values}
        added = [(key, value) for key, value in values.items() if key not in BUILT_IN_KEYS]
        own["added"] = tuple(sorted(added))
        return cls(**own)


@dataclass(frozen=True)
class Settings(MemberSettings, RunSettings):
    """A run as the user asks for it, checked when it is made. The defaults are the `han` preset."""

    members: tuple["Settings", ...] = ()

    def __post_init__(self) -> None:
        checked = {key: checked_value(key, value) for key, value in self.flat().items()}
        added = tuple((key, checked.pop(key)) for key, _ in self.added)
        vars(self).update(checked, added=added)  # A frozen dataclass refuses plain assignment.

        if self.vector_weights and len(self.vector_weights) != len(self.vectors):
            raise InputError(
                f"vector_weights has {len(self.vector_weights)} numbers, but vectors has "
                f"{len(self.vectors)} names. Give one weight for each name, or none."
            )
        if self.pair_columns and len(set(self.pair_columns)) != 2:
            raise InputError("A pair takes two different columns, as in --pair first,second.")
        if len(self.members) > MAX_MEMBERS:
            raise InputError(f"A run takes at most {MAX_MEMBERS} members. Remove some.")
        # Each member has a folder, and some file systems ignore case.
        names = [member.name.lower() for member in self.members if member.name]
        if len(set(names)) < len(names):
            raise InputError("Two members have the same name. Give each its own, or none.")

    def with_shared(self, values: Json) -> "Settings":
        """A copy with these values in the run and in every member."""
        members = tuple(member.with_shared(values) for member in self.members)
        return replace(self, members=members, **values)

    def named_members(self) -> dict[str, "Settings"]:
        """The run's members by name. A run that lists none is its own only member."""
        members = self.members or (self,)
        taken = {member.name for member in members}
        named: dict[str, Settings] = {}
        for member in members:
            name = member.name or unused_name(member.model, taken)
            taken.add(name)
            named[name] = member
        return named


SETTING_RULES.update(
    (spec.name, spec.metadata["rule"]) for spec in fields(Settings) if "rule" in spec.metadata
)
BUILT_IN_KEYS = {spec.name for spec in fields(Settings)}
RUN_WIDE_KEYS = tuple(spec.name for spec in fields(RunSettings))


@dataclass(frozen=True)
class Member(MemberSettings):
    """A member as it trains: named, with its vector sets found and no `auto` left."""

    # These are repeated only to narrow their types.
    seeds: int = SETTING_RULES["seeds"].default
    spatial_dropout: float = SETTING_RULES["spatial_dropout"].default
    epochs: int = SETTING_RULES["epochs"].default
    batch_size: int = SETTING_RULES["batch_size"].default
    linear_c: float = SETTING_RULES["linear_c"].default


def setting_names(trait: Trait) -> tuple[str, ...]:
    """The keys of the settings with this trait, as declared, and then those of loaded plug-ins."""
    return tuple(key for key, rule in SETTING_RULES.items() if trait in rule.traits)


def add_choice(key: str, name: str) -> None:
    """Let `task`, `metric` or `model` take one more name, for a class defined outside."""
    SETTING_RULES[key] = with_choices(SETTING_RULES[key], name)


def with_choices(rule: Rule, *names: str) -> Rule:
    """A copy of `rule` that also accepts these names."""
    choices = dict.fromkeys([*(rule.one_of or ()), *names])
    return replace(rule, one_of=tuple(choices))


def rule_of(key: str) -> Rule:
    """A setting's rule, with the names of plug-ins' parts among its choices."""
    if key not in SETTING_RULES:
        if key in COMMAND_OPTIONS:
            raise InputError(
                f"{key} is not a setting, but an option of its own. Pass --{key}, or in Python "
                "give it to the function that takes it."
            )
        nearest = difflib.get_close_matches(key.lower(), SETTING_RULES, n=1, cutoff=0)[0]
        raise InputError(f"Unknown setting {key!r}. Did you mean {nearest!r}? {PLUGIN_HINT}")
    if ADDED_PARTS.get(key):
        return with_choices(SETTING_RULES[key], *ADDED_PARTS[key])
    return SETTING_RULES[key]


def checked_value(key: str, value: object) -> Any:
    """Return `value` in the setting's own type, or say what the setting accepts."""
    rule = rule_of(key)
    if rule.each:
        fewest, most = rule.each
        items = value if isinstance(value, list | tuple) else [value]
        if not fewest <= len(items) <= most:
            raise InputError(f"{key} takes {fewest} to {most} values, not {len(items)}.")
        return tuple(checked_item(key, rule, item) for item in items)
    if rule.several and isinstance(value, list | tuple) and value:
        distinct = tuple(dict.fromkeys(checked_item(key, rule, item) for item in value))
        return distinct if len(distinct) > 1 else distinct[0]
    return checked_item(key, rule, value)


def checked_item(key: str, rule: Rule, value: Any) -> Any:
    """Check a single value, or one value of a list, and put a refusal into words."""
    if hasattr(value, "item"):  # A numpy scalar, as grids and searches produce.
        value = value.item()
    try:
        return rule.check(rule, value)
    except RefusedValueError as refusal:
        wanted = ", or ".join([str(refusal), *rule.words])
        message = f"{key} must be {wanted}, not {value!r:.80}."
        if key in ADDED_PARTS:
            message += f" {PLUGIN_HINT}"
        raise InputError(message) from None


def column_names(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """The value of a setting that names one column or several, always as a tuple."""
    return (value,) if isinstance(value, str) else value


def text_columns(settings: RunSettings) -> tuple[str, ...]:
    """The columns that hold a row's text: its pair, or those that are joined."""
    return settings.pair_columns or column_names(settings.text_column)


def has_quora_text(settings: RunSettings) -> bool:
    """Whether the text is read from the column that Quora's contest has."""
    return text_columns(settings) == (RunSettings.text_column,)
