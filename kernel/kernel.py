"""Quora Insincere Questions with a Hierarchical Attention Network, as one Kaggle kernel.

Run it with no arguments, or paste it into a notebook cell. It reads the competition's files
under /kaggle/input (or $KAGGLE_INPUT_DIR), and writes submission.csv and run/ where it runs.
`quora-han bundle` makes it from the source files that head its sections.
"""

COMPETITION = "quora-insincere-questions-classification"
# A preset, and the values that override it.
KERNEL_PRESET = "ensemble"
KERNEL_SETTINGS = {
    "time_budget": 6900,
}
KERNEL_PLUGINS = []  # Their code is at the end.

# Contents, by line
#    84  The presets
#   247  Attention and the CNN
#   639  Every setting
#  1142  The Hierarchical Attention Network
#  1396  The text rules
#  2270  The linear model
#  2590  The threshold
#  3013  The training loop
#  3545  The time budget
#  4374  The stages of a run
#  4453  Where it starts

import atexit
import codecs
import csv
import ctypes
import difflib
import gc
import hashlib
import heapq
import html
import json
import logging
import math
import multiprocessing
import os
import pickle
import platform
import re
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
import zipfile
import zlib
from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import (
    BrokenExecutor, FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
)
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, fields, replace
from functools import cache, lru_cache, partial, reduce
from importlib import import_module, metadata
from itertools import chain, count, cycle, islice, pairwise, product, repeat, zip_longest
from pathlib import Path, PurePosixPath
from typing import (
    Any, ClassVar, Generic, IO, NamedTuple, NoReturn, Protocol, Self, TypeAlias, TypeVar
)
from unicodedata import category, normalize
from zlib import crc32

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.optimize import minimize
from tqdm import tqdm

# src/quora_han/settings/presets.py ================================================================
# The named starting points. Each lists where it differs from the defaults of `Settings`.

BETTER_BASICS = {"punctuation": True, "normalize": True, "prose": True, "threshold": "smooth"}
BETTER_BASICS |= {"max_words": "auto", "max_sentences": "auto"}
BETTER_NETWORK = BETTER_BASICS | {
    "case_fallback": True,
    "count_features": True,
    "spatial_dropout": "auto",
    "epochs": "auto",
    "batch_size": "auto",
    "learning_rate": 0.003,
    "schedule": "one_cycle",
    "positive_weight": 1.0,
}
STANDARD = BETTER_NETWORK | {
    "units": 64,
    "attention_units": 64,
    "attention_activation": "tanh",
    "pooling": "attention+max",
    "cnn": "document",
    "cnn_widths": (1, 2),
    "cnn_filters": 128,
    "dropout": 0.2,
}
BILSTM = BETTER_NETWORK | {
    "model": "flat",
    "cell": "lstm",
    "units": 128,
    "cnn": "none",
    "cnn_filters": 128,
    "dropout": 0.0,
}
TFIDF = BETTER_BASICS | {"model": "linear", "linear_c": "auto", "positive_weight": 1.0}
ENSEMBLE = STANDARD | {
    "vectors": ("auto", "paragram?"),
    "vector_weights": (0.7, 0.3),
    "vector_merge": "scaled",
    "members": [
        {"name": "han"},
        {"name": "tfidf"} | TFIDF,
        {"name": "bilstm", "seeds": "auto"} | BILSTM,
        {"name": "han-lstm", "seeds": "auto", "cell": "lstm"},
        {"name": "bigru", "seeds": "auto"} | BILSTM | {"cell": "gru", "units": 96},
    ],
}
PRESETS: dict[str, Any] = {
    "han": {},
    "standard": STANDARD,
    "ensemble": ENSEMBLE,
    "bilstm": BILSTM,
    "tfidf": TFIDF,
} | {name: f"settings.pretrained:{name.upper()}" for name in ("transformer", "best", "distilled")}


# src/quora_han/base/process.py ====================================================================
# Process-wide choices. Only our own processes make them: the command, the kernel, the workers.

IMPORTED_AT = time.monotonic()
PROCESS_IS_OURS = threading.Event()
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def own_process() -> None:
    """Call this before TensorFlow is imported."""
    PROCESS_IS_OURS.set()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # oneDNN prepares and keeps a routine for each matrix shape, and ours change with every step.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    # One thread fixes the order of sums, and cores are better spent on whole jobs.
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    logging.getLogger("tensorflow").setLevel(logging.ERROR)
    gc.set_threshold(50_000)  # Importing and tracing make millions of objects that never die.
    # By default glibc hands each freed tensor back to the system, and pays to fault it in again.
    with suppress(AttributeError):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**28)


def process_start() -> float:
    """The start of this process on the `time.monotonic` clock."""
    stat = Path("/proc/self/stat")
    if not stat.exists():
        return IMPORTED_AT
    ticks_after_boot = int(stat.read_bytes().rpartition(b")")[2].split()[19])
    uptime = float(Path("/proc/uptime").read_text().split()[0])
    age = uptime - ticks_after_boot / os.sysconf("SC_CLK_TCK")
    # A container may report its own uptime beside the host's ticks.
    return min(IMPORTED_AT, time.monotonic() - age) if age < 600 else IMPORTED_AT


# Start ============================================================================================
# The time budget of a notebook cell counts from here.

KERNEL_LOADED_AT = time.monotonic()
own_process()


# src/quora_han/base/errors.py =====================================================================
# The two kinds of failure that users see as a message, without a traceback.

class RunError(Exception):
    """The work failed for a reason outside the user's input. The exit code is 1."""


class InputError(ValueError):
    """A fault in the user's files or options. The exit code is 2."""


# src/quora_han/learners/neural/backend.py =========================================================
# The one place that imports TensorFlow and Keras.

OTHER_BACKEND = "Our networks need Keras on TensorFlow. Set KERAS_BACKEND=tensorflow."
if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    raise InputError(OTHER_BACKEND)

import keras
import tensorflow as tf
from tensorflow.python.eager import context as eager_context

Tensor: TypeAlias = tf.Tensor


# src/quora_han/base/names.py ======================================================================
# Names that must not collide.

def unused_name(stem: str, taken: set[str]) -> str:
    candidates = [stem, *(f"{stem[:56]}-{number}" for number in range(2, len(taken) + 3))]
    return next(name for name in candidates if name not in taken)


# src/quora_han/base/ragged.py =====================================================================
# Rows of different lengths, laid end to end in one array.

def offsets_of(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ragged_take(offsets: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places of every item in the chosen rows of a ragged array, and the rows' lengths."""
    starts = offsets[rows]
    lengths = offsets[rows + 1] - starts
    ends = np.cumsum(lengths)
    return np.repeat(starts - ends + lengths, lengths) + np.arange(lengths.sum()), lengths


def places_within(lengths: np.ndarray) -> np.ndarray:
    """0, 1, 2... starting again for each row."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def cut_by_size(items: np.ndarray, sizes: np.ndarray, most: int) -> list[np.ndarray]:
    """In order. A part passes `most` by no more than its first item's size."""
    return np.split(items, np.flatnonzero(np.diff(np.cumsum(sizes) // most)) + 1)


def owners_of(lengths: np.ndarray) -> np.ndarray:
    """The row of each item."""
    return np.repeat(np.arange(len(lengths)), lengths)


# src/quora_han/learners/neural/layers.py ==========================================================
# Layers over items laid end to end in segments: words in sentences, or sentences in documents.
# There is no padding to mask, as a sum, softmax or maximum sees only its own segment's items.

class Stage(keras.layers.Layer):
    """A layer whose index arithmetic, `indices`, is done in numpy before the batch is sent.

    `over` names the lengths in `Batch` that it follows. With `on_words` its input has a row for
    each distinct word, and otherwise one for each item.
    """

    def __init__(self, name: str, over: str = "texts") -> None:
        super().__init__(name=name, dtype="float32")
        self.over, self.on_words, self.built = over, False, True

    def segments(self, batch: "Batch") -> tuple[np.ndarray, np.ndarray]:
        """Each segment's length, and each item's row in the input."""
        lengths = getattr(batch, self.over)
        return lengths, batch.words if self.on_words else np.arange(lengths.sum())

    def indices(self, batch: "Batch") -> list[np.ndarray]:
        lengths = getattr(batch, self.over)
        return [lengths, owners_of(lengths)]

    def named_weights(self) -> dict[str, keras.Variable]:
        """Every weight, those of nested layers too, under a name that Keras will not change."""
        named: dict[str, keras.Variable] = {}
        for weight in self.weights:
            named[unused_name(weight.name, set(named))] = weight
        return named

    def initialise(self, random: np.random.Generator) -> None:
        """Draw Keras' default weights from `random`, so one traced network serves many jobs."""
        for name, weight in self.named_weights().items():
            if name.endswith("recurrent_kernel"):
                basis, triangle = np.linalg.qr(random.normal(size=weight.shape[::-1]))
                weight.assign(np.float32(basis * np.sign(np.diag(triangle))).T)
            elif name.endswith(("kernel", "context")):
                limit = np.sqrt(6 / sum(weight.shape))
                weight.assign(np.float32(random.uniform(-limit, limit, weight.shape)))


class Pool(Stage):
    """One vector for each segment, by attention (Yang et al. 2016), the mean or the maximum.

    Shapes: states (items, dim) -> (segments, self.width), and the attention (items,) or None.
    """

    def __init__(self, name: str, over: str, dim: int, member: "Member") -> None:
        super().__init__(name, over)
        self.kinds = member.pooling.split("+")
        self.width = dim * len(self.kinds)
        if "attention" in self.kinds:
            self.context = self.add_weight(shape=(member.attention_units, 1), name="context")
            self.project = Affine("project", dim, member.attention_units)
            self.activation = keras.activations.get(member.attention_activation)

    def call(self, states: Tensor, segments: list, training: bool) -> tuple[Tensor, Tensor]:
        (lengths, owner), pooled, attention = segments, [], None
        if "attention" in self.kinds:
            scores = tf.matmul(self.activation(self.project(states)), self.context)[:, 0]
            weights = tf.exp(scores - tf.stop_gradient(take(segment_max(scores, segments), owner)))
            attention = weights / take(segment_sum(weights, segments), owner)
            pooled.append(segment_sum(attention[:, None] * states, segments))
        if "mean" in self.kinds:
            pooled.append(segment_sum(states, segments) / tf.cast(lengths[:, None], tf.float32))
        if "max" in self.kinds:
            pooled.append(segment_max(states, segments))
        return tf.concat(pooled, 1), attention


class NgramCnn(Stage):
    """Convolutions of several widths, max pooled over each segment (Kim 2014).

    Shapes: table (rows, dim) -> (segments, self.width). One window starts at each item and reads
    zeros past its segment's end, so a short segment works and no window is all padding.
    """

    def __init__(self, name: str, over: str, dim: int, widths: tuple, filters: int) -> None:
        super().__init__(name, over)
        self.widths, self.filters, self.width = widths, filters, len(widths) * filters
        self.kernel = self.add_weight(shape=(dim, sum(widths) * filters), name="kernel")
        self.bias = self.add_weight(shape=(self.width,), initializer="zeros", name="bias")

    def indices(self, batch: "Batch") -> list[np.ndarray]:
        lengths, rows = self.segments(batch)
        shifts = places_within(np.array(self.widths))[:, None]
        inside = shifts < np.repeat(lengths, lengths) - places_within(lengths)
        read = inside * (rows.take(np.arange(len(rows)) + shifts, mode="clip") + 1)
        return [lengths, owners_of(lengths), read * len(shifts) + np.arange(len(shifts))[:, None]]

    def call(self, table: Tensor, indices: list, training: bool) -> Tensor:
        # Each tap meets each row once, and a window is then a sum of look-ups.
        products = tf.matmul(tf.pad(table, [[1, 0], [0, 0]]), self.kernel)
        found = take(tf.reshape(products, [-1, self.filters]), indices[2])
        taps = iter(tf.unstack(found, sum(self.widths)))
        pooled = [segment_max(tf.add_n(list(islice(taps, w))), indices[:2]) for w in self.widths]
        return tf.nn.relu(tf.concat(pooled, 1) + self.bias)


class Affine(Stage):
    def __init__(self, name: str, dim: int, width: int) -> None:
        super().__init__(name)
        self.kernel = self.add_weight(shape=(dim, width), name="kernel")
        self.bias = self.add_weight(shape=(width,), initializer="zeros", name="bias")

    def call(self, values: Tensor) -> Tensor:
        return tf.nn.bias_add(tf.matmul(values, self.kernel), self.bias)


# TensorFlow's own gradients of these three are slower on a CPU, and make a card wait for its host.
def take(values: Tensor, rows: Tensor) -> Tensor:
    def gradient(d_taken: Tensor) -> Tensor:
        return tf.math.unsorted_segment_sum(d_taken, rows, tf.shape(values)[0])

    return tf.custom_gradient(lambda values: (tf.gather(values, rows), gradient))(values)


def segment_sum(values: Tensor, segments: list) -> Tensor:
    def total(values: Tensor) -> tuple:
        sums = tf.math.unsorted_segment_sum(values, segments[1], tf.size(segments[0]))
        return sums, lambda d_sums: tf.gather(d_sums, segments[1])

    return tf.custom_gradient(total)(values)


def segment_max(values: Tensor, segments: list) -> Tensor:
    def largest(values: Tensor) -> tuple:
        maxima = tf.math.unsorted_segment_max(values, segments[1], tf.size(segments[0]))

        def gradient(d_maxima: Tensor) -> Tensor:
            winners = tf.cast(tf.equal(values, tf.gather(maxima, segments[1])), tf.float32)
            return winners * tf.gather(d_maxima / segment_sum(winners, segments), segments[1])

        return maxima, gradient

    return tf.custom_gradient(largest)(values)


# src/quora_han/learners/neural/batch.py ===========================================================
# A batch without padding: its distinct vectors, and lengths that say what belongs where.

COUNT_FEATURES = 5


class Batch(NamedTuple):
    vectors: np.ndarray  # (distinct words, dim)
    tuned_rows: np.ndarray  # Each distinct word's row in the trainable correction, or 0.
    words: np.ndarray  # Each token's row in `vectors`.
    sentences: np.ndarray  # The tokens in each sentence.
    documents: np.ndarray  # The sentences in each document.
    texts: np.ndarray  # The tokens in each document.
    counts: np.ndarray  # (documents, COUNT_FEATURES)


class BatchMaker:
    def __init__(self, features: "Embedded", tuned_words: Sequence[str] = ()) -> None:
        self.features, words = features, features.corpus.vocabulary
        rows = {word: row for row, word in enumerate(tuned_words, 1)}
        self.tuned_rows = np.fromiter(map(rows.get, words, repeat(0)), int, len(words))

    def __call__(self, rows: np.ndarray) -> Batch:
        tokens, sentences, documents = self.features.corpus.select(rows)
        distinct, words = np.unique(tokens, return_inverse=True)
        texts = np.add.reduceat(sentences, np.cumsum(documents) - documents)
        vectors, counts = self.features.vectors[distinct], self.counts(tokens, texts, documents)
        return Batch(vectors, self.tuned_rows[distinct], words, sentences, documents, texts, counts)

    def counts(self, tokens: np.ndarray, texts: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Length, sentences, and the shares of capitalised, shouted and repeated words."""
        size, owner = len(self.tuned_rows), owners_of(texts)
        capitals, shouts = (np.bincount(owner, trait) for trait in self.features.capitals[tokens].T)
        pairs = np.sort(owner * size + tokens)
        repeats = np.bincount(pairs // size, np.diff(pairs, prepend=-1) == 0)
        # The scales are constants, so nothing is fitted to the data.
        shares = [4 * amount / texts for amount in (capitals, shouts, repeats)]
        return np.stack([np.log(texts / 12), np.log(documents), *shares], axis=1).astype(np.float32)


# src/quora_han/learners/neural/parcel.py ==========================================================
# Hands a batch's many arrays to TensorFlow as four, since each one costs a copy to the card.

Feed = dict[str, list]  # Arrays by the name of the stage that reads them.
Parcel = tuple[np.ndarray, ...]


class Packer:
    """On a card, TensorFlow keeps int32 on the host, so there indices are int64 and only the
    shapes and the seed are int32. Nothing then has to come back from the card.
    """

    def __init__(self, example: Feed, dim: int, path: str) -> None:
        self.example, self.index_type = example, np.int32 if path == "packed" else np.int64
        lines = [tf.TensorSpec([None], kind) for kind in (tf.float32, self.index_type, tf.int32)]
        self.signature = (tf.TensorSpec([None, dim]), *lines)

    def pack(self, vectors: np.ndarray, feed: Feed, seed: Sequence[int] = (0, 0)) -> Parcel:
        joined: dict[bool, list[np.ndarray]] = {False: [], True: []}
        places, ends = [], [0, 0]
        for part in chain(*feed.values()):
            joined[is_index := part.dtype.kind == "i"].append(part)
            places += [ends[is_index], part.size, *part.shape]
            ends[is_index] += part.size
        floats = np.concatenate(joined[False], axis=None, dtype=np.float32)
        indices = np.concatenate(joined[True], axis=None, dtype=self.index_type)
        places += np.array(seed, np.int64).view(np.int32).tolist()
        return vectors, floats, indices, np.array(places, np.int32)

    def unpack(self, parcel: tuple) -> tuple[Tensor, Feed, Tensor]:
        vectors, *joined, places = parcel
        widths = [width for part in chain(*self.example.values()) for width in (1, 1, part.ndim)]
        places = iter(tf.split(places, [*widths, 4]))

        def next_like(example: np.ndarray) -> Tensor:
            is_index, (start, size, shape) = example.dtype.kind == "i", islice(places, 3)
            part = tf.slice(joined[is_index], start, size)
            part = part if example.ndim == 1 else tf.reshape(part, shape)
            return part if is_index else tf.ensure_shape(part, [None, *example.shape[1:]])

        feed = {name: list(map(next_like, parts)) for name, parts in self.example.items()}
        return vectors, feed, next(places)


# src/quora_han/settings/catalog.py ================================================================
# The parts that settings choose by name. A place is `module:name`, and loads on first use.

NETWORK_LEARNER = "learners.neural.learner:NetworkLearner"
# Each kind of model: the place of its learner, then those of any parts that the learner takes.
LEARNERS: dict[str, tuple[str, ...]] = {
    "han": (NETWORK_LEARNER, "learners.neural.han:Han"),
    "flat": (NETWORK_LEARNER, "learners.neural.flat:FlatRnn"),
    "linear": ("learners.linear:LinearLearner",),
    "transformer": ("learners.transformer.learner:TransformerLearner",),
    "outside": ("learners.outside:OutsideLearner",),
}
# These travel only in a kernel whose settings ask for them.
VECTOR_CORRECTION = "learners.neural.correction:VectorCorrection"
TENSORBOARD_EVENTS = "learners.neural.events:tensorboard_events"
OWN_TEXT_RULES, TEACHING = "text.own_rules:own_editor", "training.teaching:TaughtTraining"
ANY_VECTOR_FILE, JOINED_GROUPS = "vectors.any_file:AnyVectorFile", "tables.groups:joined_groups"
FAIRNESS = "tables.fairness:with_identity_weight"
ANY_LABELS, OTHER_METRICS = "tasks.labels:binary_labels", "tasks.other_metrics:other_scorer"
ANY_TABLES, QUORA_TABLES = "tables.inputs:read_inputs", "kaggle.quora:read_quora"

# The `AddedPart`s of plug-ins, by the setting that chooses each and then by name.
ADDED_PARTS: dict[str, dict[str, Any]] = {"model": {}, "loss": {}, "text_rules": {}}


def find_part(place: str) -> Any:
    module, _, name = place.partition(":")
    if "KERNEL_PRESET" not in globals():
        return getattr(import_module(f"quora_han.{module}"), name)
    if name not in globals():
        raise InputError(f"This kernel holds no {name}. Bundle it again with these settings.")
    return globals()[name]


# src/quora_han/base/files.py ======================================================================
# Files that appear whole or not at all, and carry a version.

Json = dict[str, Any]


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary name beside `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        with partial.open("rb") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_path(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=1, allow_nan=False) + "\n")


def check_version(path: Path, found: object, supported: int) -> None:
    if not isinstance(found, int) or found < 1:
        raise InputError(f"{path}: no valid format_version. Restore the file, or make it again.")
    if found > supported:
        raise InputError(
            f"{path}: format_version {found} is newer than this release reads ({supported}). "
            "Upgrade quora-han."
        )


def read_versioned_json(path: Path, supported: int, data: bytes | None = None) -> Json:
    try:
        content = json.loads(path.read_bytes() if data is None else data)
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read ({error}). Restore it, or remake it.") from None
    version = content.get("format_version") if isinstance(content, dict) else None
    check_version(path, version, supported)
    return content


def remove_all(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


# src/quora_han/settings/rules.py ==================================================================
# What each setting accepts.

PLUGIN_HINT = "If a plug-in adds it, pass --plugin FILE.py (in Python, `quora_han.load_plugin`)."
PROMISE = re.compile(r"(precision|recall):(0?\.\d*[1-9]\d*|1(\.0*)?)")


@dataclass(frozen=True)
class Rule:
    kind: type
    within: tuple[float, float] = (-math.inf, math.inf)
    one_of: Collection[str] | None = None
    each: tuple[int, int] | None = None  # For a list: the fewest and the most values.
    words: tuple[str, ...] = ()  # Allowed in place of a number.
    several: bool = False  # One value, or else a list of them.


SETTING_RULES: dict[str, Rule] = {}


def setting(default: object, kind: type | None = None, *, new: bool = False, **rule: Any) -> Any:
    """A field with its rule. A `new` one is keyword-only, so that the others keep their places."""
    limits = Rule(kind or type(default), **rule)
    return field(default=default, kw_only=new, metadata={"rule": limits})


def checked_value(key: str, value: object) -> Any:
    """Return `value` in the setting's own type, or say what the setting accepts."""
    if key not in SETTING_RULES:
        nearest = difflib.get_close_matches(key.lower(), SETTING_RULES, n=1, cutoff=0)[0]
        raise InputError(f"Unknown setting {key!r}. Did you mean {nearest!r}? {PLUGIN_HINT}")
    if SETTING_RULES[key].several and isinstance(value, list | tuple) and value:
        names = tuple(dict.fromkeys(checked_item(key, item) for item in value))
        return names if names[1:] else names[0]
    if not (each := SETTING_RULES[key].each):
        return checked_item(key, value)
    items = value if isinstance(value, list | tuple) else [value]
    if not each[0] <= len(items) <= each[1]:
        raise InputError(f"{key} takes {each[0]} to {each[1]} values, not {len(items)}.")
    return tuple(checked_item(key, item) for item in items)


def checked_item(key: str, value: Any) -> object:
    rule, added = SETTING_RULES[key], ADDED_PARTS.get(key, {})
    if hasattr(value, "item"):  # A numpy scalar, as grids and searches produce.
        value = value.item()
    if value in (*rule.words, *added) or (key == "threshold" and PROMISE.fullmatch(str(value))):
        return value
    if key == "positive_label" and isinstance(value, int):
        value = str(value).lower()
    if rule.kind in (int, float):
        low, high = rule.within
        if type(value) in (int, float) and low <= value <= high and rule.kind(value) == value:
            return rule.kind(value)
        wanted = f"a {'whole ' if rule.kind is int else ''}number from {low} to {high}"
    elif rule.one_of is not None:
        if value in (names := list(dict.fromkeys([*rule.one_of, *added]))):
            return value
        wanted = f"one of {', '.join(names) or 'the names that plug-ins add'}"
    elif not isinstance(value, rule.kind) or re.search(r"[\ud800-\udfff]", str(value)):
        wanted = "true or false" if rule.kind is bool else "text"
    elif key == "name" and not re.fullmatch(r"[A-Za-z0-9_-]{0,64}", str(value)):
        wanted = "up to 64 letters, digits, hyphens and underscores"
    elif key == "encoding" and not is_text_encoding(str(value)):
        wanted = "the name of a text encoding, such as utf-8, cp1252 or utf-16"
    else:
        return value
    wanted, hint = ", or ".join([wanted, *rule.words]), f" {PLUGIN_HINT}" * (key in ADDED_PARTS)
    raise InputError(f"{key} must be {wanted}, not {value!r:.80}.{hint}")


def is_text_encoding(name: str) -> bool:
    try:
        return isinstance(codecs.decode("a".encode(name), name), str)
    except (LookupError, ValueError):
        return False


# src/quora_han/settings/settings.py ===============================================================
# Every setting, with its default and its limits. `docs/settings.md` explains each one.

MAX_MEMBERS = 200
TASK_NAMES = ("auto", "binary", "multiclass", "multilabel")
METRIC_NAMES = ("auto", "f1", "macro_f1", "accuracy", "auc", "log_loss")
THRESHOLD_RULES = ("auto", "smooth", "precision:0.9", "recall:0.9")


@dataclass(frozen=True)
class RunSettings:
    """What all members share."""

    folds: int = setting(5, within=(2, 100))
    fold_seed: int = setting(0, within=(0, 2**32 - 1))
    train_rows: int = setting(0, within=(0, 10**9))
    threshold: float | str = setting("auto", float, within=(0, 1), words=THRESHOLD_RULES)
    time_budget: float = setting(0.0, within=(0, 10**7))
    id_column: str = setting("qid")
    text_column: str | tuple[str, ...] = setting("question_text", several=True)
    label_column: str | tuple[str, ...] = setting("target", several=True)
    positive_label: str = setting("1")
    encoding: str = setting("utf-8")
    tensorboard: bool = setting(False)
    task: str = setting("auto", one_of=TASK_NAMES, new=True)
    metric: str = setting("auto", one_of=METRIC_NAMES, new=True)
    group_column: str = setting("", new=True)
    weight_column: str = setting("", new=True)
    identity_weight: float = setting(1.0, within=(0.001, 1000), new=True)
    header: bool | str = setting("auto", bool, words=("auto",), new=True)
    quoting: str = setting("auto", one_of=("auto", "double", "none", "backslash"), new=True)
    teach_on_test: bool = setting(False, new=True)


@dataclass(frozen=True)
class MemberSettings:
    """What one member asks for."""

    name: str = setting("")
    model: str = setting("han", one_of=LEARNERS)
    seed: int = setting(0, within=(0, 2**32 - 1))
    seeds: int | str = setting(1, within=(1, 1000), words=("auto",))

    # Text
    max_words: int | str = setting(40, within=(1, 2000), words=("auto",))
    max_sentences: int | str = setting(12, within=(1, 1000), words=("auto",))
    punctuation: bool = setting(False)
    normalize: bool = setting(False)
    case_fallback: bool = setting(False)
    count_features: bool = setting(False)
    prose: bool = setting(False, new=True)
    text_rules: tuple[str, ...] = setting((), str, one_of=(), each=(0, 32), new=True)

    # Vectors
    vectors: tuple[str, ...] = setting(("auto",), str, each=(1, 8))
    vector_weights: tuple[float, ...] = setting((), float, each=(0, 8), within=(1e-6, 1000))
    vector_merge: str = setting("mean", one_of=("mean", "scaled", "concat"))
    tuned_words: int = setting(0, within=(0, 500_000))
    tuned_rank: int = setting(16, within=(1, 300))

    # The network
    cell: str = setting("gru", one_of=("gru", "lstm"))
    units: int = setting(50, within=(1, 1024))
    attention_units: int = setting(100, within=(1, 2048))
    attention_activation: str = setting("relu", one_of=("relu", "tanh"))
    pooling: str = setting("attention", one_of=("attention", "mean", "max", "attention+max"))
    cnn: str = setting("none", one_of=("none", "document", "hierarchical"))
    cnn_widths: tuple[int, ...] = setting((1, 2, 3), int, each=(1, 8), within=(1, 16))
    cnn_filters: int = setting(48, within=(1, 1024))
    dropout: float = setting(0.0, within=(0, 0.9))
    spatial_dropout: float | str = setting(0.0, within=(0, 0.9), words=("auto",))

    # A transformer, and teaching
    encoder: str = setting("sentence-transformers/all-MiniLM-L6-v2", new=True)
    encoder_revision: str = setting("", new=True)
    max_tokens: int = setting(512, within=(8, 8192), new=True)
    teacher: tuple[str, ...] = setting((), str, each=(0, MAX_MEMBERS), new=True)
    teaching_weight: float = setting(1.0, within=(1e-6, 1000), new=True)
    in_blend: bool = setting(True, new=True)

    # Training
    epochs: int | str = setting(5, within=(1, 10_000), words=("auto",))
    batch_size: int | str = setting(128, within=(1, 16_384), words=("auto",))
    learning_rate: float = setting(0.001, within=(1e-8, 100))
    schedule: str = setting("constant", one_of=("constant", "one_cycle"))
    optimizer: str = setting("adam", one_of=("adam", "sgd"))
    momentum: float = setting(0.9, within=(0, 0.999))
    loss: str = setting("cross_entropy", one_of=("cross_entropy",), new=True)
    positive_weight: float = setting(2.0, within=(0.001, 1000))
    linear_c: float | str = setting(4.0, within=(1e-6, 1e6), words=("auto",))
    mixed_precision: bool = setting(True)

    added: tuple[tuple[str, Any], ...] = field(default=(), kw_only=True)  # Plug-ins' settings.

    def flat(self) -> Json:
        own = {spec.name: getattr(self, spec.name) for spec in fields(self) if spec.metadata}
        return own | dict(self.added)

    @classmethod
    def from_flat(cls, values: Json) -> Self:
        """The inverse of `flat`. It leaves out the built-in settings that this class lacks."""
        own = {spec.name: values[spec.name] for spec in fields(cls) if spec.name in values}
        added = sorted(pair for pair in values.items() if pair[0] not in BUILT_IN_KEYS)
        own["added"] = tuple(added)
        return cls(**own)


@dataclass(frozen=True)
class Settings(MemberSettings, RunSettings):
    """A run as the user asks for it. The defaults are the `han` preset."""

    members: tuple["Settings", ...] = ()

    def __post_init__(self) -> None:
        checked = {key: checked_value(key, value) for key, value in self.flat().items()}
        added = tuple((key, checked.pop(key)) for key, _ in self.added)
        vars(self).update(checked, added=added)
        if len(self.vector_weights) not in (0, len(self.vectors)):
            raise InputError(
                f"vector_weights has {len(self.vector_weights)} numbers, but vectors has "
                f"{len(self.vectors)} names. Give one weight for each name, or none."
            )
        if len(self.members) > MAX_MEMBERS:
            raise InputError(f"A run takes at most {MAX_MEMBERS} members. Remove some.")
        names = [member.name.lower() for member in self.members if member.name]
        if len(set(names)) < len(names):
            raise InputError("Two members have the same name. Give each its own, or none.")

    def with_shared(self, values: Json) -> "Settings":
        """With these values in the run and in every member."""
        return replace(self, members=tuple(m.with_shared(values) for m in self.members), **values)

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


@dataclass(frozen=True)
class Member(MemberSettings):
    """A member as it trains: named, with its vector sets found and no `auto` left."""

    seeds: int = setting(1)
    spatial_dropout: float = setting(0.0)
    epochs: int = setting(5)
    batch_size: int = setting(128)
    linear_c: float = setting(4.0)


SETTING_RULES.update({f.name: f.metadata["rule"] for f in fields(Settings) if f.metadata})
BUILT_IN_KEYS = {spec.name for spec in fields(Settings)}
RUN_WIDE_KEYS = tuple(spec.name for spec in fields(RunSettings))


# src/quora_han/learners/neural/network.py =========================================================
# What all networks share: the vectors going in, dropout, the CNN branch and the last layer.

RunStage = Callable[[str, Tensor], Tensor]


class Network(keras.layers.Layer):
    """A subclass adds its stages in `assemble`, and joins them up in `encode`."""

    def __init__(self, member: Member, dim: int, outputs: int, path: str) -> None:
        super().__init__(name=member.model, dtype="float32")
        self.member, self.dim, self.compute_path = member, dim, path
        self.stages: dict[str, Stage] = {}
        if member.tuned_words:
            self.add(find_part(VECTOR_CORRECTION)(member, dim))
        width = self.assemble(member, dim, path) + COUNT_FEATURES * member.count_features
        self.classification, self.built = Affine("classification", width, outputs), True
        self.unset = self.arrays()

    def assemble(self, member: Member, dim: int, path: str) -> int:
        """Returns the width of the features."""
        raise NotImplementedError

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each document's features, and any attention over its tokens and its sentences."""
        raise NotImplementedError

    def add(self, stage: Stage, on_words: bool = False) -> Stage:
        self.stages[stage.name], stage.on_words = stage, on_words
        return stage

    def add_cnn(self) -> int:
        kind, shape = self.member.cnn, (self.member.cnn_widths, self.member.cnn_filters)
        if kind == "none":
            return 0
        over = "texts" if kind == "document" else "sentences"
        width = self.add(NgramCnn("word_cnn", over, self.dim, *shape), on_words=True).width
        if kind == "hierarchical":
            self.add(NgramCnn("sentence_cnn", "documents", width, *shape))
        return width

    def cnn_features(self, run: RunStage, table: Tensor) -> list[Tensor]:
        found = [run("word_cnn", table)] if "word_cnn" in self.stages else []
        return [run("sentence_cnn", *found)] if "sentence_cnn" in self.stages else found

    def feed(self, batch: Batch, training: bool) -> Feed:
        feed = {"counts": [batch.counts]}
        if training and self.member.spatial_dropout:
            # A word has one row for the batch, so it takes the mask of the first text that has it.
            first = np.unique(batch.words, return_index=True)[1]
            feed["channels"] = [owners_of(batch.texts)[first]]
        return feed | {name: stage.indices(batch) for name, stage in self.stages.items()}

    def call(self, table: Tensor, feed: Feed, seed: Tensor = None) -> list[Tensor]:
        """The logits, then any attention. With a `seed` it trains, and so applies dropout."""
        member, training, [counts] = self.member, seed is not None, feed["counts"]

        def run(name: str, values: Tensor) -> Tensor:
            return self.stages[name](values, feed[name], training=training)

        if member.tuned_words:
            table = run("correction", table)
        if "channels" in feed:
            kept = dropout_mask(member.spatial_dropout, [tf.shape(counts)[0], self.dim], seed, 3)
            table *= tf.gather(kept, *feed["channels"])
        features, attention = self.encode(run, table)
        joined = tf.concat(features, 1)
        if training and member.dropout:
            joined *= dropout_mask(member.dropout, tf.shape(joined), seed, 4)
        if member.count_features:
            joined = tf.concat([joined, counts], 1)
        return [self.classification(joined), *attention]

    def named_weights(self) -> dict[str, keras.Variable]:
        stages = (*self.stages.values(), self.classification)
        return {f"{s.name}.{name}": w for s in stages for name, w in s.named_weights().items()}

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: weight.numpy() for name, weight in self.named_weights().items()}

    def initialise(self, random: np.random.Generator) -> None:
        for name, weight in self.named_weights().items():
            weight.assign(self.unset[name])  # Biases start the same every time.
        for stage in (*self.stages.values(), self.classification):
            stage.initialise(random)


def dropout_mask(rate: float, shape: Tensor, seed: Tensor, salt: int) -> Tensor:
    with tf.device("CPU"):  # The card's generator reads its seed on the host.
        seed = tf.bitcast(tf.reshape(seed, [2, 2]), tf.int64) + tf.constant([salt, 0], tf.int64)
    draws = tf.raw_ops.StatelessRandomUniform(shape=shape, seed=seed)
    return tf.cast(draws >= rate, tf.float32) * (1 / (1 - rate))


# src/quora_han/learners/neural/packed.py ==========================================================
# A GRU and an LSTM that do no work on padding, for CPUs.
# The segments advance together, longest first, and each drops out when it ends. The input
# projection
# arrives as a table with one row for each distinct word. The gradient is written out, because the
# automatic one spends more time saving and slicing tensors than on arithmetic. The equations and
# the weight layout are those of Keras and cuDNN.

def through_tanh(output: Tensor, gradient: Tensor) -> Tensor:
    return tf.raw_ops.TanhGrad(y=output, dy=gradient)


def through_sigmoid(output: Tensor, gradient: Tensor) -> Tensor:
    return tf.raw_ops.SigmoidGrad(y=output, dy=gradient)


class GruSteps:
    """One step each way. `backward` returns the gradients of the gates' inputs, of their
    recurrent terms, and of the earlier state by every path but those terms.
    """

    gates, states, saved = 3, 1, 5

    @staticmethod
    def forward(inputs: list, recurrent: list, state: list) -> tuple[list, list]:
        update = tf.sigmoid(inputs[0] + recurrent[0])
        reset = tf.sigmoid(inputs[1] + recurrent[1])
        candidate = tf.tanh(inputs[2] + reset * recurrent[2])
        gap = state[0] - candidate
        return [candidate + update * gap], [update, reset, candidate, gap, recurrent[2]]

    @staticmethod
    def backward(d_state: list, saved: list) -> tuple[Tensor, Tensor, list]:
        update, reset, candidate, gap, recurrent = saved
        d_kept = d_state[0] * update
        d_candidate = through_tanh(candidate, d_state[0] - d_kept)
        d_update = through_sigmoid(update, d_state[0] * gap)
        d_reset = through_sigmoid(reset, d_candidate * recurrent)
        d_inputs = tf.concat([d_update, d_reset, d_candidate], 1)
        return d_inputs, tf.concat([d_update, d_reset, d_candidate * reset], 1), [d_kept]


class LstmSteps:
    gates, states, saved = 4, 2, 6

    @staticmethod
    def forward(inputs: list, recurrent: list, state: list) -> tuple[list, list]:
        in_gate, forget, out_gate = (tf.sigmoid(inputs[at] + recurrent[at]) for at in (0, 1, 3))
        candidate = tf.tanh(inputs[2] + recurrent[2])
        cell = forget * state[1] + in_gate * candidate
        squashed = tf.tanh(cell)
        saved = [in_gate, forget, candidate, out_gate, squashed, state[1]]
        return [out_gate * squashed, cell], saved

    @staticmethod
    def backward(d_state: list, saved: list) -> tuple[Tensor, Tensor, list]:
        in_gate, forget, candidate, out_gate, squashed, earlier_cell = saved
        d_cell = d_state[1] + through_tanh(squashed, d_state[0] * out_gate)
        d_in = through_sigmoid(in_gate, d_cell * candidate)
        d_forget = through_sigmoid(forget, d_cell * earlier_cell)
        d_out = through_sigmoid(out_gate, d_state[0] * squashed)
        d_inputs = tf.concat([d_in, d_forget, through_tanh(candidate, d_cell * in_gate), d_out], 1)
        return d_inputs, d_inputs, [None, d_cell * forget]


Cell = type[GruSteps] | type[LstmSteps]
Tape: TypeAlias = tf.TensorArray


def packed_rnn(
    cell: Cell, table: Tensor, kernel: Tensor, bias: Tensor, order: list, training: bool
) -> Tensor:
    """Run one direction, and return its states in packed order.

    Shapes: table (distinct, gates * units), kernel (units, gates * units), bias (units,), added
    to the last gate's recurrent term -> (items, units). `order` is each item's row in `table`, and
    how many segments reach each step.
    """
    (rows, step_sizes), units, steps = order, kernel.shape[0], tf.size(order[1])
    state_shapes = [tf.TensorShape([None, units])] * cell.states
    scalar, unknown = tf.TensorShape([]), tf.TensorShape(None)

    def tape(values: Tensor = None) -> Tape:
        kind = tf.float32 if values is None else values.dtype
        array = tf.TensorArray(kind, steps, infer_shape=False)
        return array if values is None else array.split(values, step_sizes)

    def run_forward(table: Tensor, kernel: Tensor, bias: Tensor) -> list:
        # With each gate's block as a row of its own, one gather also splits the gates.
        blocks, gate_numbers = tf.reshape(table, [-1, units]), tf.range(cell.gates)[:, None]
        step_rows, kernels = tape(rows * cell.gates), tf.split(kernel, cell.gates, 1)

        def step(t: Tensor, state: list, tapes: list) -> tuple:
            first = step_rows.read(t)
            state = [tf.slice(part, [0, 0], [tf.size(first), units]) for part in state]
            inputs = tf.unstack(tf.gather(blocks, first + gate_numbers), cell.gates)
            recurrent = [tf.matmul(state[0], part) for part in kernels]
            if cell is GruSteps:
                recurrent[-1] = tf.nn.bias_add(recurrent[-1], bias)
            after, saved = cell.forward(inputs, recurrent, state)
            kept = zip(tapes, [after[0], state[0], *saved], strict=False)
            after = [tf.ensure_shape(part, [None, units]) for part in after]
            return t + 1, after, [array.write(t, value) for array, value in kept]

        tapes = [tape() for _ in range(2 + cell.saved if training else 1)]
        start = (0, [tf.zeros([step_sizes[0], units])] * cell.states, tapes)
        shapes = (scalar, state_shapes, [unknown] * len(tapes))
        return tf.while_loop(lambda t, *_: t < steps, step, start, shapes)[2]

    def run_backward(d_outputs: Tensor, tapes: list, kernel: Tensor, distinct: Tensor) -> tuple:
        step_gradients, transposed = tape(d_outputs), tf.transpose(kernel)

        def step(t: Tensor, d_state: list, d_kernel: Tensor, d_bias: Tensor, d_tape: Tape) -> tuple:
            d_output = step_gradients.read(t)
            ended = tf.zeros([tf.shape(d_output)[0] - tf.shape(d_state[0])[0], units])
            d_state = [tf.concat([part, ended], 0) for part in d_state]
            earlier, *saved = (array.read(t) for array in tapes[1:])
            d_state[0] += d_output
            d_inputs, d_recurrent, d_state = cell.backward(d_state, saved)
            d_hidden = tf.matmul(d_recurrent, transposed)
            d_state[0] = d_hidden if d_state[0] is None else d_hidden + d_state[0]
            d_kernel += tf.matmul(earlier, d_recurrent, transpose_a=True)
            if cell is GruSteps:
                d_bias += tf.ensure_shape(tf.reduce_sum(d_recurrent, 0), d_bias.shape)
            d_state = [tf.ensure_shape(part, [None, units]) for part in d_state]
            d_kernel = tf.ensure_shape(d_kernel, kernel.shape)
            return t - 1, d_state, d_kernel, d_bias, d_tape.write(t, d_inputs)

        d_state, d_bias = [tf.zeros([0, units])] * cell.states, tf.zeros([cell.gates * units])
        start = (steps - 1, d_state, tf.zeros_like(kernel), d_bias, tape())
        shapes = (scalar, state_shapes, kernel.shape, d_bias.shape, unknown)
        *_, d_kernel, d_bias, d_tape = tf.while_loop(lambda t, *_: t >= 0, step, start, shapes)
        d_table = tf.math.unsorted_segment_sum(d_tape.concat(), rows, distinct)
        return d_table, d_kernel, d_bias[-units:]

    @tf.custom_gradient
    def run(table: Tensor, kernel: Tensor, bias: Tensor) -> tuple:
        tapes = run_forward(*map(tf.stop_gradient, (table, kernel, bias)))
        outputs = tf.ensure_shape(tapes[0].concat(), [None, units])
        return outputs, lambda d_outputs: run_backward(d_outputs, tapes, kernel, tf.shape(table)[0])

    return run(table, kernel, bias)


def permute(values: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`values[order]`. The gradient of a permutation is one more gather, not a scatter."""

    def run(values: Tensor) -> tuple:
        return tf.gather(values, order), lambda gradient: tf.gather(gradient, inverse)

    return tf.custom_gradient(run)(values)


# src/quora_han/learners/neural/recurrent.py =======================================================
# Bidirectional recurrent layers. Their paths share one set of weights.

# A batch runs on a card in this many groups of like length. Most documents have one sentence.
LENGTH_GROUPS = {"sentences": 4, "texts": 4, "documents": 2}


class BiRnn(Stage):
    """A GRU or LSTM each way over each segment. Shapes: table (rows, dim) -> (items, 2 * units).

    The `packed` path suits a CPU. The others pad the segments for Keras' own layers: `cudnn` lets
    those use cuDNN, `mixed` also float16, and `plain` neither.
    """

    def __init__(self, name: str, over: str, dim: int, member: "Member", path: str) -> None:
        super().__init__(name, over)
        self.is_gru, self.is_packed = member.cell == "gru", path == "packed"
        self.units = member.units
        kind = keras.layers.GRU if self.is_gru else keras.layers.LSTM
        options = {"return_sequences": True, "use_cudnn": False if path == "plain" else "auto"}
        options["dtype"] = "mixed_float16" if path == "mixed" else "float32"
        self.sides = [kind(self.units, name=name, **options) for name in ("forward", "backward")]
        for side in self.sides:
            side.build((None, None, dim))

    def named_weights(self) -> dict[str, keras.Variable]:
        return {f"{side.name}.{w.name}": w for side in self.sides for w in side.weights}

    def indices(self, batch: "Batch") -> list[np.ndarray]:
        if self.is_packed:
            return packed_order(*self.segments(batch))
        return padded_order(*self.segments(batch), LENGTH_GROUPS[self.over])

    def call(self, table: Tensor, indices: list, training: bool) -> Tensor:
        run, half = self.packed if self.is_packed else self.padded, len(indices) // 2
        orders = zip(self.sides, (indices[:half], indices[half:]), strict=True)
        return tf.concat([run(side, table, order, training) for side, order in orders], 1)

    def packed(self, side: keras.Layer, table: Tensor, order: list, training: bool) -> Tensor:
        kernel, bias = map(tf.convert_to_tensor, (side.cell.recurrent_kernel, side.cell.bias))
        cell: Cell = GruSteps if self.is_gru else LstmSteps
        inner_bias = bias[1, -self.units :] if self.is_gru else tf.zeros([self.units])
        if self.is_gru:  # All but the bias inside the reset gate is added once for each row.
            bias = bias[0] + tf.pad(bias[1, : -self.units], [[0, self.units]])
        projected = tf.nn.bias_add(tf.matmul(table, side.cell.kernel), bias)
        states = packed_rnn(cell, projected, kernel, inner_bias, order[:2], training)
        return permute(states, *order[2:])

    def padded(self, side: keras.Layer, table: Tensor, order: list, training: bool) -> Tensor:
        states = [tf.reshape(side(take(table, rows)), [-1, self.units]) for rows in order[1:]]
        return tf.cast(take(tf.concat(states, 0), order[0]), tf.float32)


def packed_order(lengths: np.ndarray, rows: np.ndarray) -> list[np.ndarray]:
    """Every segment's first item, longest segment first, then every second item, and so on.

    For each side: the rows in that order, the items at each step, and the order and its inverse.
    """
    owner, place, indices = owners_of(lengths), places_within(lengths), []
    rank, step_sizes = np.argsort(np.argsort(-lengths, kind="stable")), np.bincount(place)
    for step in (place, lengths[owner] - 1 - place):
        slots, items = offsets_of(step_sizes)[step] + rank[owner], np.empty_like(owner)
        items[slots] = np.arange(len(slots))
        indices += [rows[items], step_sizes, slots, items]
    return indices


def padded_order(lengths: np.ndarray, rows: np.ndarray, groups: int) -> list[np.ndarray]:
    """For each side: where each item's state lands, then each group's (segments, steps) of rows.

    The backward side reads reversed segments, so padding comes last on both. Those steps are never
    read back, so cuDNN gets no mask, and no row that it could find empty.
    """
    order, starts = np.argsort(lengths, kind="stable"), offsets_of(lengths)[:-1, None]
    widths, owner = padded_widths(lengths[order], groups), owners_of(lengths)
    landing, place = offsets_of(widths)[np.argsort(order)][owner], places_within(lengths)
    forward, backward = [landing + place], [landing + lengths[owner] - 1 - place]
    for group in np.split(order, np.flatnonzero(np.diff(widths)) + 1):
        last = lengths[group, None] - 1
        steps = np.minimum(np.arange(last.max() + 1), last)
        forward.append(rows[starts[group] + steps])
        backward.append(rows[starts[group] + last - steps])
    unused = [rows[:1, None]] * (groups + 1 - len(forward))  # The graph has room for every group.
    return forward + unused + backward + unused


def padded_widths(ordered: np.ndarray, groups: int) -> np.ndarray:
    """Cut sorted lengths into groups, each time where that saves the most padding."""
    widths = np.full_like(ordered, ordered[-1])
    for _ in range(groups - 1):
        first = np.searchsorted(widths, widths)
        cut = np.argmax((widths - ordered) * (np.arange(len(ordered)) - first + 1))
        widths[first[cut] : cut + 1] = ordered[cut]
    return widths


# src/quora_han/learners/neural/han.py =============================================================
# The Hierarchical Attention Network (Yang et al. 2016).

class Han(Network):
    """An RNN and attention over each sentence's words, then over each document's sentences."""

    def assemble(self, member: Member, dim: int, path: str) -> int:
        self.add(BiRnn("word_states", "sentences", dim, member, path), on_words=True)
        width = self.add(Pool("word_attention", "sentences", 2 * member.units, member)).width
        self.add(BiRnn("sentence_states", "documents", width, member, path))
        self.add(Pool("sentence_attention", "documents", 2 * member.units, member))
        return width + self.add_cnn()

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        sentences, on_words = run("word_attention", run("word_states", table))
        sentences = tf.identity(sentences, "gather")  # They lie in document order already.
        documents, on_sentences = run("sentence_attention", run("sentence_states", sentences))
        attention = [] if on_words is None else [on_words, on_sentences]
        return [documents, *self.cnn_features(run, table)], attention


# src/quora_han/learners/pace.py ===================================================================
# Counts a job's steps, and shortens the job when they would overrun its deadline.

PROBE_SECONDS, PROBE_STEPS = 0.8, 4
WARM_UP_SHARE = 0.2


@dataclass
class Pace:
    planned: int
    seconds: float = math.inf  # Allowed from now.
    most: int = 0  # It may grow to this many steps, if there is time.
    probe: bool = False  # Stop as soon as the speed is known.
    report: Callable[[float], None] = lambda share_done: None
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.started, self.set_up_seconds = self.clock(), 0.0

    def begin(self) -> None:
        """Call this after the set-up that every job repeats, and again to start over."""
        self.first_done = self.last_done = self.clock()
        self.set_up_seconds = self.set_up_seconds or self.first_done - self.started
        self.done, self.total = 0, self.planned

    def advance(self) -> bool:
        """Count one step, and say whether to take another."""
        self.done, self.last_done = self.done + 1, self.clock()
        spent = self.last_done - self.started
        if self.done == 1:  # The first step also traces the graph, so it says nothing of speed.
            self.first_done = self.last_done
        elif self.probe:
            if self.done >= PROBE_STEPS and self.last_done - self.first_done >= PROBE_SECONDS:
                self.total = self.done
        elif spent > WARM_UP_SHARE * self.seconds:  # An early estimate could cut a job that fits.
            affordable = self.done + max(0, int((self.seconds - spent) / self.step_seconds()))
            self.total = min(max(self.planned, self.most), affordable)
        self.report(self.done / self.total)
        return self.done < self.total

    def progress(self) -> float:
        """Where the middle of the next step lies, from 0 to 1."""
        return (self.done + 0.5) / self.total

    def step_seconds(self) -> float:
        return max(self.last_done - self.first_done, 1e-9) / max(self.done - 1, 1)


# src/quora_han/base/logs.py =======================================================================
# The log, progress bars and the cost of each stage.

Listener = Callable[[logging.LogRecord], None]
StageCosts = dict[str, dict[str, float]]
# Control characters other than tab and line feed, and the marks that reorder text.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey instead of showing."""
    return UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def log_line(record: logging.LogRecord) -> str:
    level = "" if record.levelno < logging.WARNING else f"{record.levelname.lower()}: "
    return printable(f"{time.strftime('%H:%M:%S')} {level}{record.getMessage()}")


def tell_user(record: logging.LogRecord) -> None:
    """Write to stderr, unless the program has given the `quora_han` logger a handler."""
    if record.levelno >= (theirs := logging.getLogger("quora_han")).level:
        theirs.handle(record) if theirs.handlers else tqdm.write(log_line(record), file=sys.stderr)


LISTENERS: ContextVar[tuple[Listener, ...]] = ContextVar("listeners", default=(tell_user,))


class RoutedLog(logging.Logger):
    """Outside `logging`'s registry, so it changes nobody's set-up, and each thread has its own."""

    def handle(self, record: logging.LogRecord) -> None:
        for listener in LISTENERS.get():
            listener(record)


log = RoutedLog("quora_han")


@contextmanager
def log_only_to(*listeners: Listener) -> Iterator[None]:
    token = LISTENERS.set(listeners)
    try:
        yield
    finally:
        LISTENERS.reset(token)


def progress_bar(description: str, total: float | None, **options: Any) -> tqdm:
    """A bar on a terminal. It stays silent in a log file, where redrawing is noise."""
    return tqdm(desc=description, total=total, disable=None, leave=False, **options)


def peak_memory_gib() -> float:
    """This process's peak resident memory, since the current stage began where Linux tells."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
    found = re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())
    return (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss) / 2**20


@contextmanager
def stage(name: str, costs: StageCosts) -> Iterator[None]:
    """Log what the block cost, and record it in `costs`."""
    if PROCESS_IS_OURS.is_set():
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Restarts the peak-memory count.
    start = time.perf_counter()
    yield
    seconds, peak = time.perf_counter() - start, peak_memory_gib()
    costs[name] = {"seconds": round(seconds, 3), "peak_memory_gib": round(peak, 3)}
    log.info("%s: %.1f s, peak memory %.2f GiB", name, seconds, peak)


# src/quora_han/text/prose.py ======================================================================
# The rules that need more than one chunk: markup, lists, and where a sentence ends.
# Each yields edits of a text, or of many texts parted by NUL, and never reads past a NUL.

Edits = Iterator[tuple[int, int, str]]  # The characters `start:end`, and what replaces them.
SENTENCE_BREAK = " \3 "
STOPS, OPENERS, LOOK_BACK = ".?!…。？！।؟", "\"'([“‘「«", 30
ENTITY = re.compile(r"&(?:amp;)*(?:(?:#\d{1,7}|#[xX]\w{1,6}|\w{2,31});|amp\b;?)")
MARKUP = re.compile(
    r"</?(?i:(?P<inline>[abiu]|em|strong|span|font|img)|br|p|div|li|[ou]l|h[r1-6]|tr|blockquote)"
    r"(?:\s++[\w-]++=[^<>\0]*+)?\s*+/?>|\n[^\S\n]*+\n|\r\r|\u2029|•|⁃|‣|◦|▪"
    r"|\\(?:(?P<inline_path>(?<=\b[C-F]:\\)\S++)|(?:r\\)?n(?!eq\b|abla\b|otin\b))"
)
MARKUP_STARTS = "<\n\r\u2029•⁃‣◦▪\\"  # Found far quicker than the pattern.
ITEM_MARKS, AFTER_ITEM_MARK = ".)*+–-", r"(?<!\w{3}.)(?<![i-z].)\)?(?=\s+[^\s\0])"
ITEM = re.compile(r"(?:(^|[\n\3]|[:.?!](?=\s))\s*|\s)(\(?(\d\d?|[a-h])(\.?\)|\.)|[-*+–])\Z")
AFTER_STOP = (
    r"(?! \0)(?=(?P<sure>(?:(?<=[a-z]{4}[a-wyz]\.)|(?<=[a-z]\?)) [A-Z])?)"  # The usual case.
    rf"(?P<unspaced>(?<=[。？！]))?(?P<closers>[^\w\s(“「{STOPS}]*+)"
    r"(?=(?(unspaced)\s*+|\s++)(?P<after>[^\s\0]{1,12}))"
)
TITLES = re.compile(r"mrs?|ms|dr|prof|mt|vs?|rs|approx|e\.?g|i\.?e|cf|capt|col|gov|lt|rev|sgt")
ABBREVIATION = re.compile(
    r"(\w{1,2}\.)*[^\W\d]|(\w{1,2}\.)+[a-z]{2}|co|corp|inc|ltd|bros|dept|st|ave|rd|blvd|ft|[js]r"
    r"|etc|al|gen|sen|rep|govt|univ|est|esp|lbs?|oz|jan|feb|apr|aug|sept?|oct|nov|dec"
)
BEFORE_NUMBERS = re.compile(r"nos?|n[°º]|pp|figs?|vols?|ch|sec|art|eq|ed|tel|ca|mar|ju[nl]")
# After an abbreviation a capital may begin a name. These words begin only sentences.
STARTER = re.compile(
    r"(A|An|The|Th(is|at|ese|ose|ere|en|ey|eir)|I[tfns]?|Its|S?[Hh]e|His|Her|We|You|Your|My|Our"
    r"|Wh(at|y|o|en|ere|ich|ile)|How(ever)?|(No|Some|Every|Any)(body|one|thing)?|Not|Now|Are|Was"
    r"|Were|Do(es)?|Did|Can|[CW]ould|Should|Ha(s|ve|d)|But|And|So|Or|Yet|A[st]|On|For|To|With|All"
    r"|After|Also|Because|Many|Most|Please|Thanks?|Yes|Let)(?<!he)(n['’]t)?\b(?!\.)"
)


def marks_in(text: str, marks: str, after: str) -> Iterator[re.Match[str]]:
    """The matches of `[marks]after`. One character is found ten times as fast as one of a set."""
    searches = (re.finditer(re.escape(mark) + after, text) for mark in marks if mark in text)
    return heapq.merge(*searches, key=re.Match.end)


def entities(text: str) -> Edits:
    for found in ENTITY.finditer(text):
        yield *found.span(), html.unescape(re.sub("^&(amp;)+(?=.)", "&", found[0]))


def markup(text: str) -> Edits:
    for found in MARKUP.finditer(text) if any(map(text.__contains__, MARKUP_STARTS)) else ():
        if not found["inline_path"]:
            yield *found.span(), " " if found["inline"] else SENTENCE_BREAK


def list_items(text: str) -> Edits:
    """A bullet starts a line. A number opens a list, or is the one that comes next."""
    expected, done = "", 0
    for end in dict.fromkeys(found.end() for found in marks_in(text, ITEM_MARKS, AFTER_ITEM_MARK)):
        before = text[max(0, end - 16) : end].rpartition("\0")[2]
        if not (item := ITEM.search(before)):
            continue
        (lead, marker, name, stop), start = item.groups(), end - len(item[2])
        if not name:
            yield from [(start, end, SENTENCE_BREAK)] * (lead in ("", "\n", "\3"))
            continue
        opens = (lead is not None and name in "1a") or (lead in ("", "\3") and name.isdigit())
        if opens or (marker == expected and text.find("\0", done, start) < 0):
            yield from [(start, start, SENTENCE_BREAK), (end - len(stop), end, f" {stop[-1]}\1")]
            following = str(int(name) + 1) if name.isdigit() else chr(ord(name) + 1)
            expected, done = marker.replace(name, following), end
        elif marker == expected:
            expected = ""


def sentence_ends(text: str) -> Edits:
    for found in marks_in(text, STOPS, AFTER_STOP):
        before = text[max(0, found.start() - LOOK_BACK) : found.start() + 1].rpartition("\0")[2]
        if found["sure"] or ends_sentence(before, found["closers"], found["after"]):
            yield found.end(), found.end(), SENTENCE_BREAK


def ends_sentence(before: str, closers: str, after: str) -> bool:
    """`before` ends with the stop, and `closers` are the marks that cling to it."""
    body, opening = before.rstrip(f"{STOPS} "), after.lstrip(OPENERS)
    stop = before[len(body) :].replace(" ", "").replace("…", "...")
    previous, typed = ["", "", *body.split()][-2:]
    word, is_lower = typed.lstrip(OPENERS).lower(), opening[:1].islower()
    if after[0] in STOPS or closers.strip("\"')]”’") in (",", ";", "\1") or not word:
        return False
    if is_lower and (closers[:1] in tuple("\"')]”’") or word + stop in ("yahoo!", "jeopardy!")):
        return False
    if stop != ".":  # An ellipsis of four dots holds a full stop, and one of three may.
        begins = opening[:1].isupper() and not re.match(r"I\b", opening)
        return bool(stop.strip(".")) or (not is_lower if len(stop) > 3 else begins)
    if TITLES.fullmatch(word) or (opening[:1].isdigit() and BEFORE_NUMBERS.fullmatch(word)):
        return False
    if word == "etc" or (typed == "I" and previous.islower()):
        return opening[:1].isupper()
    return not ABBREVIATION.fullmatch(word) or bool(STARTER.match(opening))


def ends_glued_sentence(chunk: str, start: int, end: int) -> bool:
    """There are two sentences in `It broke.Then`, and one in `B.Tech` or `notes.txt`."""
    before = chunk[max(0, start - LOOK_BACK) : end]
    if not (rest := re.match(r"(\W{0,3})(\w.*)", chunk[end : end + 15])):
        return False
    has_starter = re.search(r"\w\w\W*\Z", before) and STARTER.match(rest[2])
    has_capital = before.rstrip(".")[-1:].islower() and re.match("[A-Z][a-z]{2}", rest[2])
    is_likely = has_starter or has_capital
    return bool(is_likely or chunk[start:end].strip(".…")) and ends_sentence(before, *rest.groups())


# src/quora_han/text/rules.py ======================================================================
# The text rules: edits of a whole text, and then the tokens of each whitespace-free chunk.
# A chunk's tokens never depend on its neighbours. So a corpus needs those rules only once for each
# distinct chunk, and everything else is array work.

SHORTEST_AUTO, LONGEST_AUTO = (40, 12), (640, 192)  # max_words and max_sentences.


@dataclass(frozen=True)
class TextRules:
    punctuation: bool
    normalize: bool
    max_words: int
    max_sentences: int
    added: tuple[Callable, ...] = ()  # The rules of plug-ins.
    prose: bool = False

    @classmethod
    def of(cls, member: MemberSettings) -> "TextRules":
        added = tuple(ADDED_PARTS["text_rules"][name].of(member) for name in member.text_rules)
        asked = zip((member.max_words, member.max_sentences), LONGEST_AUTO, strict=True)
        words, sentences = (limit if isinstance(limit, int) else most for limit, most in asked)
        return cls(member.punctuation, member.normalize, words, sentences, added, member.prose)

    def editors(self, sentences: bool = True) -> list[Callable[[str], Edits]]:
        own = [find_part(OWN_TEXT_RULES)(self.added)] if self.added else []
        return own + [entities, markup, *[list_items, sentence_ends] * sentences] * self.prose


def edited(text: str, editor: Callable[[str], Edits]) -> str:
    parts, done = list[str](), 0
    for start, end, new in editor(text):
        parts += text[done:start], new
        done = end
    return "".join([*parts, text[done:]])


class Token(NamedTuple):
    """A token, the characters `start:end` that it came from, and whether a sentence ends here."""

    text: str
    start: int
    end: int
    closes: bool


# `\w` leaves out combining marks, which would cut Hindi words and decomposed accents apart.
COMBINING_MARKS = "".join(c for c in map(chr, range(0x300, 0x2000)) if category(c)[0] == "M")
WORD_PATTERN = rf"[^\W_](?:[^\W_]|[{COMBINING_MARKS}])*+"
TOKEN_PATTERN = re.compile(
    rf"(?P<word>{WORD_PATTERN}(?:(?:['’]|(?<=\d)[.,](?=\d)){WORD_PATTERN})*+)"
    r"|(?P<stop>[.?!…。？！।؟]++)"
    r"|[^\x00-\x1f\x7f-\x9f\u200b-\u200f\ufe0f\ufeff]"
)
EMOJI = r"[\u2190-\u2bff\U0001f000-\U0001faff][\ufe0f\U0001f3fb-\U0001f3ff\U000e0020-\U000e007f]*+"
DOMAIN = r"(?<![\w.@-])[\w-]++(?:\.[\w-]+){0,4}\.(?:com|org|net|edu|gov|io|ly|co|uk)\b(?:\.\w\w\b)?"
PROSE_PATTERN = re.compile(  # Marks at the end of a link belong to the sentence.
    rf"(?P<whole>(?:(?i:(?:https?|ftp)://|www\.(?=\w))|{DOMAIN}(?=/\w))(?:[!#-;=?-~]*[\w/=])?"
    rf"|(?<![\w.+-])[\w.+-]++@[\w-]++(?:\.[\w-]++)+|(?<!\w)@\w++(?:\.[a-z]\w*+)*|{DOMAIN})"
    rf"|(?P<emoji>[🇦-🇿]{{2}}|[#*\d]\ufe0f?\u20e3|{EMOJI}(?:\u200d{EMOJI})*+)"
    rf"|(?P<end>\x03)|{TOKEN_PATTERN.pattern}"
)
LINK_HOST = re.compile(r"(?i)(?:\w+://|(?=www\.|[^/]+/))(?:www\.)?([^/?#]*)")
# Chinese, Japanese, Thai, Lao, Burmese and Khmer put no spaces between words.
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
CONTRACTION = re.compile(r"(?i)(?<=\w)(?:n't|'(?:s|m|d|re|ve|ll))$")
# Each stays one character, so that tokens keep their places in the text as typed.
PLAIN_MARKS = str.maketrans("‘’´`“”„–—？！。", "''''\"\"\"--?!.")
ABBREVIATIONS = frozenset(
    ("mr", "mrs", "ms", "dr", "prof", "st", "jr", "sr", "vs", "etc", "rs", "approx", "inc", "eg")
)
MATH_OPEN, MATH_CLOSE, MATH_WORD = "[math]", "[/math]", "formula"


def mask_math(text: str) -> str:
    """Put one word in place of each [math] span, padded so that nothing else moves."""
    parts, done = [], 0
    while (start := text.find(MATH_OPEN, done)) >= 0 and (end := text.find(MATH_CLOSE, start)) >= 0:
        end += len(MATH_CLOSE)
        parts += [text[done:start], f" {MATH_WORD}".ljust(end - start)]
        done = end
    return "".join(parts) + text[done:]


def split_chunk(chunk: str, rules: TextRules) -> list[Token]:
    """Tokenise a chunk. A dropped mark that ends a sentence stays, as a token without text."""
    if rules.normalize:
        chunk = chunk.translate(PLAIN_MARKS)
    if rules.prose:
        return [t for match in PROSE_PATTERN.finditer(chunk) for t in prose_tokens(match, rules)]
    found = list(TOKEN_PATTERN.finditer(chunk))
    last_word = max((index for index, match in enumerate(found) if match["word"]), default=-1)
    tokens, ends_sentence = list[Token](), False
    for index, match in enumerate(found):
        text, (start, end) = match[0], match.span()
        if match["word"]:
            tokens += split_word(text, start, rules)
            continue
        closes = False
        if match["stop"] and index > last_word:
            ends_sentence |= text != "." or not (index and is_abbreviation(found, index - 1))
        elif match["stop"]:
            closes = text.strip(".…") != ""  # "Why?Because" has two sentences, "B.Tech" one.
        if rules.punctuation:
            tokens.append(Token(text[-1], start, end, closes))
        elif closes:
            tokens.append(Token("", start, end, True))
    if ends_sentence:  # Only now, so that a closing quote stays with its sentence.
        tokens.append(Token("", len(chunk), len(chunk), True))
    return tokens


def prose_tokens(match: re.Match[str], rules: TextRules) -> list[Token]:
    text, (start, end) = match[0], match.span()
    if match["word"]:
        return split_word(text, start, rules)
    if match["whole"]:  # A link reads as its host, since the rest of it seldom recurs.
        link = LINK_HOST.match(text)
        return [Token(f"http://{link[1].lower()}" if link else text, start, end, False)]
    closes = match["end"] or (match["stop"] and ends_glued_sentence(match.string, start, end))
    mark = text.replace("\ufe0f", "") if match["emoji"] else text[-1].strip("\3")
    return [Token(mark * rules.punctuation, start, end, bool(closes))]


def is_abbreviation(found: list[re.Match[str]], index: int) -> bool:
    word = found[index][0]
    initial = len(word) == 1 and word.isalpha()
    after_dot = index > 0 and found[index - 1][0] == "."
    return word.lower() in ABBREVIATIONS or (initial and (word.isupper() or after_dot))


def split_word(word: str, start: int, rules: TextRules) -> list[Token]:
    """Part a contraction as GloVe does: it knows "Trump" and "'s", but not "Trump's"."""
    word = word.replace("’", "'")
    ending = CONTRACTION.search(word)
    cut = ending.start() if ending else len(word)
    stem = normalize("NFKC", word[:cut]) if rules.normalize else word[:cut]
    first = Token(stem, start, start + cut, False)
    return [first, Token(ending[0], first.end, start + len(word), False)] if ending else [first]


# src/quora_han/text/corpus.py =====================================================================
# A corpus as flat arrays: small, quick to cut into batches, and shared through memmaps.

BLOCK_DOCUMENTS, CACHED_DOCUMENTS = 20_000, 400  # The words of so few stay in the CPU's cache.
DOCUMENT_BREAK, RECENT_BITS = "\0", 17
BYTE_MASKS = np.array([256**size - 1 for size in range(9)], np.uint64).view(np.int64)


@dataclass
class Corpus:
    """Documents of sentences of token ids. None is empty: a text without words holds id 0."""

    vocabulary: list[str]
    tokens: np.ndarray
    sentence_offsets: np.ndarray  # Into `tokens`, with one more entry than there are sentences.
    document_offsets: np.ndarray  # Into the sentences, likewise.
    cut_tokens: int = 0

    def __len__(self) -> int:
        return len(self.document_offsets) - 1

    def cut_share(self) -> float:
        return self.cut_tokens / (len(self.tokens) + self.cut_tokens)

    def token_offsets(self) -> np.ndarray:
        """Where each document starts in `tokens`, and where the last one ends."""
        return self.sentence_offsets[self.document_offsets]

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The documents' token ids, the words in each sentence, and the sentences in each."""
        sentences, sentence_counts = ragged_take(self.document_offsets, documents)
        places, word_counts = ragged_take(self.sentence_offsets, sentences)
        return self.tokens[places], word_counts, sentence_counts


class ChunkTable:
    """Remembers each distinct chunk's token ids. Id -1 marks the end of a sentence."""

    def __init__(self, rules: TextRules, bits: int) -> None:
        self.rules, self.editors, self.bits = rules, rules.editors(), bits
        self.chunk_ids = defaultdict(count(1).__next__, {DOCUMENT_BREAK.encode(): 0})
        self.token_ids = defaultdict(count(1).__next__, {"": 0})
        self.offsets, self.items = np.array([0, 1]), np.array([-1], np.int32)
        self.recent = np.zeros((2**bits, 3), np.int64)  # A chunk's first 16 bytes; its id.

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of all the texts end to end, and the text that each id belongs to."""
        starts = range(0, len(texts) or 1, CACHED_DOCUMENTS)
        ids = np.concatenate([self.ids_of(texts[at : at + CACHED_DOCUMENTS]) for at in starts])
        self.learn_new_chunks()
        places, lengths = ragged_take(self.offsets, ids)
        return self.items[places], np.repeat(np.cumsum(ids == 0, dtype=np.int32), lengths)

    def ids_of(self, texts: Sequence[str]) -> np.ndarray:
        """Most chunks are short and recent, and so are found without making a string of each."""
        if self.rules.normalize:
            texts = [mask_math(text) if MATH_OPEN in text else text for text in texts]
        # The rules treat every control character alike, so the swap changes no token.
        parts = [text.replace(DOCUMENT_BREAK, "\1") for text in [*texts, ""]]
        joined = reduce(edited, self.editors, f" {DOCUMENT_BREAK} ".join(parts))
        content = f" {joined}{' ' * 16}".encode(errors="surrogatepass")
        edges = np.flatnonzero(np.diff(np.frombuffer(content, np.uint8) == ord(" "))) + 1
        starts, sizes = edges[::2], edges[1::2] - edges[::2]
        eights = np.ndarray(len(content) - 7, "<i8", content, strides=1)  # From every byte.
        head, tail = (eights[starts + n] & BYTE_MASKS.take(sizes - n, mode="clip") for n in (0, 8))
        slots = ((head + tail * 31) * 0x61C8864680B583EB) >> (64 - self.bits)
        old_head, old_tail, ids = self.recent.take(slots, axis=0).T
        new = np.flatnonzero((old_head != head) | (old_tail != tail) | (sizes > 15))
        spans = zip(starts[new].tolist(), sizes[new].tolist(), strict=True)
        ids[new] = [self.chunk_ids[content[at : at + size]] for at, size in spans]
        self.recent[slots[new]] = np.stack([head[new], tail[new], ids[new]], axis=1)
        return ids

    def learn_new_chunks(self) -> None:
        items, ends = list[int](), list[int]()
        for chunk in islice(self.chunk_ids, len(self.offsets) - 1, None):
            if chunk.isalnum():  # Most are one plain word.
                items.append(self.token_ids[chunk.decode()])
            else:
                parts = chunk.decode(errors="surrogatepass").split()  # At rarer kinds of space.
                for token in (t for part in parts for t in split_chunk(part, self.rules)):
                    if token.text:
                        items.append(self.token_ids[token.text])
                    if token.closes:
                        items.append(-1)
            ends.append(len(items))
        self.offsets = np.concatenate([self.offsets, len(self.items) + np.array(ends, np.int64)])
        self.items = np.concatenate([self.items, np.array(items, np.int32)])


def cut_block(
    items: np.ndarray, owners: np.ndarray, documents: int, rules: TextRules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Apply the limits. Returns token ids, words in each sentence and sentences in each text."""
    is_token = items >= 0
    opens_sentence = np.concatenate([[True], ~is_token])[:-1][is_token]
    tokens, starts = items[is_token], np.flatnonzero(opens_sentence)
    if rules.prose:  # A long sentence goes on as a new one.
        parts = -(-np.diff(starts, append=len(tokens)) // rules.max_words)
        starts = np.repeat(starts, parts) + places_within(parts) * rules.max_words
    word_counts = np.diff(starts, append=len(tokens))
    sentence_counts = np.bincount(owners[is_token][starts], minlength=documents)

    kept = places_within(sentence_counts) < rules.max_sentences
    allowed = np.minimum(word_counts, rules.max_words) * kept
    tokens = tokens[places_within(word_counts) < np.repeat(allowed, word_counts)]
    word_counts, sentence_counts = allowed[kept], np.minimum(sentence_counts, rules.max_sentences)

    gaps = offsets_of(sentence_counts)[:-1][sentence_counts == 0]
    tokens = np.insert(tokens, offsets_of(word_counts)[gaps], 0)
    return tokens, np.insert(word_counts, gaps, 1), np.maximum(sentence_counts, 1)


def build_corpus(texts: Sequence[str], rules: TextRules) -> Corpus:
    table = ChunkTable(rules, RECENT_BITS if len(texts) > CACHED_DOCUMENTS else 1)
    starts, blocks, found = range(0, max(len(texts), 1), BLOCK_DOCUMENTS), [], 0
    for start in progress_bar("tokenise", None, iterable=starts, delay=1) if starts[1:] else starts:
        block = texts[start : start + BLOCK_DOCUMENTS]
        items, owners = table.encode(block)
        found += int(np.count_nonzero(items > 0))
        blocks.append(cut_block(items, owners, len(block), rules))
    tokens, *counts = (np.concatenate(part) for part in zip(*blocks, strict=True))
    sentences, documents = map(offsets_of, counts)
    cut_tokens = found - int(np.count_nonzero(tokens))
    return Corpus(list(table.token_ids), tokens, sentences, documents, cut_tokens)


# src/quora_han/vectors/unknown.py =================================================================
# The UNK vector, which a full and a partial read of a file must draw alike.

UNK_SAMPLE_VECTORS, UNK_SEED = 10_000, 2016


class UnknownVector:
    """A Gaussian draw with the mean and deviation of the first vectors that it observes."""

    def __init__(self) -> None:
        # Kept by row, so that rounding does not depend on where the blocks were cut.
        self.dim, self.sums, self.squares = 0, list[float](), list[float]()

    def observe(self, vectors: np.ndarray) -> None:
        self.dim = vectors.shape[1]
        sample = vectors[: UNK_SAMPLE_VECTORS - len(self.sums)].astype(np.float64)
        self.sums += sample.sum(axis=1).tolist()
        self.squares += np.square(sample).sum(axis=1).tolist()

    def draw(self) -> np.ndarray:
        count = len(self.sums) * self.dim
        mean = math.fsum(self.sums) / count
        deviation = math.sqrt(max(0.0, math.fsum(self.squares) / count - mean**2))
        # Unlike Generator, RandomState promises the same numbers in every numpy release.
        return np.random.RandomState(UNK_SEED).normal(mean, deviation, self.dim).astype(np.float32)


# src/quora_han/vectors/files.py ===================================================================
# Vector files as the competition has them: finding them, and streaming them once.

COMPETITION_VECTOR_NAMES = {
    "glove.840b": "glove",
    "paragram_300": "paragram",
    "wiki-news-300d": "fasttext",
    "googlenews-vectors": "word2vec",
}
VECTOR_FILE_NAME = re.compile(r"(?!readme|licen[sc]e|\.).*\.(txt|vec|bin)(\.gz|\.bz2)?", re.I)


@dataclass
class FoundVectors:
    rows: np.ndarray  # (tokens,), int32: an index into `matrix`, or -1 when the token is absent
    matrix: np.ndarray  # (any, dim), float32; may be a store's read-only memmap
    unk: np.ndarray  # (dim,), float32


@dataclass(frozen=True)
class VectorFile:
    """A file of vectors at `path`, or the `member` of a zip there."""

    path: Path
    member: str | None = None

    @property
    def file_name(self) -> PurePosixPath:
        return PurePosixPath(re.sub(r"(?i).*/|\.(gz|bz2)$", "", self.member or self.path.name))

    @property
    def name(self) -> str:
        """The short name of one of the competition's four files, or else the file's stem."""
        stem = self.file_name.stem
        known = COMPETITION_VECTOR_NAMES.items()
        return next((name for prefix, name in known if stem.lower().startswith(prefix)), stem)

    @staticmethod
    def members_of(path: Path) -> list[str]:
        with zip_or_text_faults_named(path), zipfile.ZipFile(path) as archive:
            return archive.namelist()

    def lines(self) -> Iterator[list[bytes]]:
        """Blocks of lines, read ahead in a thread so that inflating overlaps parsing."""
        source = zipfile.Path(self.path, self.member) if self.member else self.path
        with source.open("rb") as stream, ThreadPoolExecutor(1) as thread:
            ahead = thread.submit(read := lambda: stream.read(1 << 22) + stream.readline())
            while block := ahead.result():
                ahead = thread.submit(read)
                yield block.rstrip().split(b"\n")

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The vectors of distinct `tokens`, from one pass that skips most other lines."""
        if not (self.member or self.path.name).endswith((".txt", ".vec")):
            return find_part(ANY_VECTOR_FILE)(self.path, self.member).lookup(tokens)
        wanted = {token.encode(errors="replace"): place for place, token in enumerate(tokens)}
        rows, unknown = np.full(len(tokens), -1, np.int32), UnknownVector()
        parts, dim = list[np.ndarray](), 0
        with zip_or_text_faults_named(self.path):
            for lines in self.lines():
                if not dim:  # fastText's file starts with its count of vectors and their width.
                    lines = lines[bool(re.fullmatch(rb"\d+ \d+\s*", lines[0])) :]
                    dim = lines[0].rstrip().count(b" ")
                if len(unknown.sums) == UNK_SAMPLE_VECTORS:
                    lines[1:] = [line for line in lines[1:] if line[: line.find(b" ")] in wanted]
                # Some of GloVe's tokens hold spaces, so the numbers are counted from the end.
                split = [x.split(b" ", x.count(b" ") + 1 - dim) for x in map(bytes.rstrip, lines)]
                vectors = np.loadtxt([fields[-1] for fields in split], np.float32, None, ndmin=2)
                unknown.observe(np.asarray_chkfinite(vectors))
                places = np.array([wanted.pop(b" ".join(fields[:-1]), -1) for fields in split])
                rows[places[places >= 0]] = sum(map(len, parts)) + np.arange(np.sum(places >= 0))
                parts.append(vectors[places >= 0])
            return FoundVectors(rows, np.concatenate(parts), unknown.draw())


FileKind = TypeVar("FileKind", bound=VectorFile)


@contextmanager
def zip_or_text_faults_named(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, IndexError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        remedy = "Download it again, or make a store of it with `quora-han embed`."
        raise InputError(f"{path}: damaged, or not plain vectors ({error}). {remedy}") from None


def vector_files_in(folder: Path, kind: type[VectorFile] = VectorFile) -> dict[str, VectorFile]:
    """An input folder's vector files by name. The zip wins, as its checksum shows damage."""
    known, archive = COMPETITION_VECTOR_NAMES.values(), folder / "embeddings.zip"
    files = zipped_vector_files(archive, kind) if archive.is_file() else []
    for path in (p for each in ("*", "*/*", "embeddings/*/*") for p in sorted(folder.glob(each))):
        is_meant = kind(path).name in known or path.relative_to(folder).parts[0] == "embeddings"
        if is_meant and VECTOR_FILE_NAME.fullmatch(path.name) and path.is_file():
            files.append(kind(path))
    return {f.name: next(first for first in files if first.name == f.name) for f in files}


def zipped_vector_files(path: Path, kind: type[FileKind]) -> list[FileKind]:
    members = kind.members_of(path)
    likely = [name for name in members if VECTOR_FILE_NAME.fullmatch(PurePosixPath(name).name)]
    return [kind(path, name) for name in likely or members]


# src/quora_han/vectors/store.py ===================================================================
# The vector store: a matrix to map from disk, its tokens, and a manifest written last.

STORE_FORMAT_VERSION = 1
STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST = "vectors.npy", "tokens.json", "manifest.json"
STORE_FILES = (STORE_MATRIX, STORE_TOKENS, STORE_MANIFEST)
STORE_UNK_ROW = 1


def damaged_store(folder: Path, cause: object) -> InputError:
    return InputError(f"{folder}: a damaged store ({cause}). Remake it with `quora-han embed`.")


@dataclass(frozen=True, eq=False)
class VectorStore:
    """An open store. It stays whole even if the folder is rebuilt meanwhile."""

    path: Path
    name: str
    manifest: Json = field(repr=False)
    matrix: np.ndarray = field(repr=False)
    tokens_json: bytes = field(repr=False)  # A sixth of the memory of the parsed list.

    def tokens(self) -> list[str | None]:
        """The token of each row; None for NULL and UNK."""
        try:
            tokens = json.loads(self.tokens_json)
        except (ValueError, RecursionError) as error:
            raise damaged_store(self.path, f"{STORE_TOKENS}: {error}") from None
        if not isinstance(tokens, list) or len(tokens) != len(self.matrix):
            raise damaged_store(self.path, f"{STORE_TOKENS} does not hold a token for each row")
        if tokens[:2] != [None, None] or set(map(type, tokens[2:])) - {str}:
            raise damaged_store(self.path, f"{STORE_TOKENS} is not two nulls and then text")
        return tokens

    def lookup(self, tokens: Sequence[str]) -> FoundVectors:
        """The rows of distinct `tokens` in the mapped matrix."""
        # Indexing the few tokens asked for is far cheaper than indexing the store's millions.
        wanted: dict[str | None, int] = {token: place for place, token in enumerate(tokens)}
        places = np.fromiter(map(wanted.get, self.tokens(), repeat(-1)), np.int32, len(self.matrix))
        found = np.flatnonzero(places >= 0)
        rows = np.full(len(tokens), -1, np.int32)
        rows[places[found]] = found
        return FoundVectors(rows, self.matrix, np.array(self.matrix[STORE_UNK_ROW]))


def is_store(folder: Path) -> bool:
    """Whether `folder` has a store's manifest. `open_store` checks the rest."""
    try:
        manifest = json.loads((folder / STORE_MANIFEST).read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(manifest, dict) and manifest.keys() >= {"format_version", "rows", "dim"}


def open_store(folder: Path) -> VectorStore:
    if not (folder / STORE_MANIFEST).is_file():
        raise InputError(
            f"{folder}: not a finished vector store, as it has no {STORE_MANIFEST}. "
            "Make one with `quora-han embed SOURCE --out DIR`."
        )
    manifest = read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION)
    try:
        for name in (STORE_MATRIX, STORE_TOKENS):
            size, expected = (folder / name).stat().st_size, manifest["bytes"][name]
            if size != expected:
                raise ValueError(f"{name} has {size} bytes, expected {expected}")
        matrix = np.lib.format.open_memmap(folder / STORE_MATRIX, mode="r")
        shape = (manifest["rows"], manifest["dim"])
        if matrix.shape != shape or matrix.dtype != np.float32 or len(matrix) <= STORE_UNK_ROW:
            raise ValueError(f"{STORE_MATRIX} is not the float32 matrix that the manifest states")
        tokens_json = (folder / STORE_TOKENS).read_bytes()
        store = VectorStore(folder, str(manifest["name"]), manifest, matrix, tokens_json)
    except KeyError as error:
        raise damaged_store(folder, f"{STORE_MANIFEST} lacks {error}") from None
    except (OSError, ValueError, TypeError) as error:
        raise damaged_store(folder, error) from None
    if read_versioned_json(folder / STORE_MANIFEST, STORE_FORMAT_VERSION) != manifest:
        raise InputError(f"{folder}: the store was rebuilt while it was being opened. Try again.")
    return store


# src/quora_han/vectors/lookup.py ==================================================================
# From a corpus's vocabulary to its own small matrix, out of one or several vector sets.

VectorSource = VectorFile | VectorStore
SAMPLED_WORDS, SAMPLED_WORDS_KEY = 200, "witnesses"
COPY_ROWS = 20_000


@dataclass(frozen=True)
class VectorRecipe:
    """Which sets a member reads, and how it makes one vector of them."""

    names: tuple[str, ...]
    weights: tuple[float, ...]
    merge: str
    case_fallback: bool
    prose: bool = False

    @classmethod
    def of(cls, member: Member) -> "VectorRecipe":
        weights = member.vector_weights or (1.0,) * len(member.vectors)
        return cls(member.vectors, weights, member.vector_merge, member.case_fallback, member.prose)


def other_spellings(word: str, prose: bool = False) -> tuple[str, ...]:
    """What to try before UNK: other letter cases, a round number, or a word for its kind."""
    # Without `prose` a comma counts as a number, since stored runs learned it so.
    if (number := re.fullmatch(r"([\d,]+)(\.\d+)?", word)) and not (prose and word == ","):
        return ("1" + "0" * min(len(number[1].replace(",", "")) - 1, 6),)
    if kind := re.match(r"(http)://|(@)\w|[^@]+@|([\u2190-\u2bff\U0001f000-\U0001faff]).", word):
        return (kind[1] or kind[2] or kind[3] or "email",)
    return word.lower(), word.capitalize(), word.upper()


def spellings(vocabulary: Iterable[str], case_fallback: bool) -> list[str]:
    """Every token that a look-up of `vocabulary` may ask for."""
    words = dict.fromkeys(vocabulary)
    if case_fallback:
        words |= dict.fromkeys(other for word in words for other in other_spellings(word))
    return list(words)


class WordVectors:
    """What one vector set holds for some tokens, fetched in one pass."""

    def __init__(self, source: VectorSource, tokens: Sequence[str]) -> None:
        self.found, self.path = source.lookup(tokens), source.path
        pairs = zip(tokens, self.found.rows.tolist(), strict=True)
        self.row_of = {token: row for token, row in pairs if row >= 0}
        self.dim = len(self.found.unk)

    def rows(self, vocabulary: list[str], case_fallback: bool, prose: bool = False) -> np.ndarray:
        rows = np.array([self.row_of.get(word, -1) for word in vocabulary], int)
        for index in np.flatnonzero(rows < 0) if case_fallback else ():
            others = other_spellings(vocabulary[index], prose)
            rows[index] = next((self.row_of[o] for o in others if o in self.row_of), -1)
        return rows

    def take(self, rows: np.ndarray) -> np.ndarray:
        vectors = np.tile(self.found.unk, (len(rows), 1))
        vectors[rows >= 0] = self.found.matrix[rows[rows >= 0]]
        if not np.isfinite(vectors.sum() + self.found.unk.sum()):
            raise damaged_store(self.path, "a vector holds NaN or infinity")
        return vectors

    def sampled_words(self) -> list[str]:
        """A few known words from all over the vocabulary, to recognise this set by."""
        return list(self.row_of)[:: len(self.row_of) // SAMPLED_WORDS + 1]

    def digest(self, words: list[str]) -> str:
        # UNK stays out: its last bits may differ between versions of numpy.
        rows = self.rows(words, case_fallback=False)
        content = (rows >= 0).tobytes() + self.take(rows[rows >= 0]).tobytes()
        return hashlib.sha256(content).hexdigest()


def vocabulary_vectors(
    vocabulary: list[str], recipe: VectorRecipe, parts: list[WordVectors]
) -> tuple[np.ndarray, np.ndarray]:
    """One vector for each word, and whether any set knows it. The empty token gets NULL."""
    dims = [part.dim for part in parts]
    averaged = recipe.merge != "concat"
    if averaged and len(set(dims)) > 1:
        raise InputError(
            f"The vector sets {', '.join(recipe.names)} have widths {dims}, so they have no mean. "
            "Set vector_merge=concat."
        )
    rows = np.stack([part.rows(vocabulary, recipe.case_fallback, recipe.prose) for part in parts])
    known = rows.max(axis=0) >= 0
    weights = np.array(recipe.weights, np.float32)[:, None]
    if averaged:  # Over the sets that know the word; over their UNKs if none does.
        weights = weights * ((rows >= 0) | ~known)
        weights /= weights.sum(axis=0)
    if recipe.merge == "scaled":  # UNK is drawn with its set's deviation, whatever the texts.
        deviations = np.array([part.found.unk.std() or 1 for part in parts], np.float32)
        weights *= deviations[0] / deviations[:, None]
    weights = np.broadcast_to(weights, rows.shape)

    matrix = np.empty((len(vocabulary), dims[0] if averaged else sum(dims)), np.float32)
    for start in range(0, len(vocabulary), COPY_ROWS):
        block = slice(start, start + COPY_ROWS)
        scaled = [p.take(rows[i, block]) * weights[i, block, None] for i, p in enumerate(parts)]
        matrix[block] = sum(scaled) if averaged else np.hstack(scaled)
    matrix[0], known[0] = 0, True
    return matrix, known


# src/quora_han/learners/texts.py ==================================================================
# Texts in the forms that learners read. Each form is made once, for all members that share it.

Shared = TypeVar("Shared")


def shared(make: Callable[..., Shared]) -> Callable[..., Shared]:
    def once(texts: "Texts", *arguments: Hashable) -> Shared:
        if (make, arguments) not in texts.made:
            texts.made[make, arguments] = make(texts, *arguments)
        return texts.made[make, arguments]

    return once


@dataclass
class Embedded:
    """A corpus, and a row about each word of its vocabulary."""

    corpus: Corpus
    vectors: np.ndarray
    known: np.ndarray  # Whether any vector set has the word.
    capitals: np.ndarray  # Whether it is capitalised, and whether it is all upper case.


@dataclass
class Texts:
    strings: list[str]
    members: Collection[Member]
    vector_source: Callable[[str], VectorSource]
    made: dict[Hashable, Any] = field(default_factory=dict)

    @shared
    def corpus(self, rules: TextRules) -> Corpus:
        return build_corpus(self.strings, rules)

    def wordless(self) -> np.ndarray:
        """Whether no member finds anything to read in each text."""
        corpora = map(self.corpus, set(map(TextRules.of, self.members)))
        return ~np.any([corpus.tokens[corpus.token_offsets()[:-1]] for corpus in corpora], axis=0)

    @shared
    def vector_set(self, name: str) -> WordVectors:
        """One pass over a set serves every member."""
        words = (word for m in self.members for word in self.corpus(TextRules.of(m)).vocabulary)
        tokens = spellings(words, any(member.case_fallback for member in self.members))
        return WordVectors(self.vector_source(name), tokens)

    @shared
    def embedded(self, rules: TextRules, recipe: VectorRecipe) -> Embedded:
        words, sets = self.corpus(rules).vocabulary, list(map(self.vector_set, recipe.names))
        capitals = np.array([(w[:1].isupper(), w.isupper() and len(w) > 1) for w in words])
        return Embedded(self.corpus(rules), *vocabulary_vectors(words, recipe, sets), capitals)


# src/quora_han/tasks/task.py ======================================================================
# What a run predicts. Targets, logits and probabilities are arrays of (rows, outputs).

Decision: TypeAlias = np.ndarray  # A threshold for each output, or none where the likeliest wins.
Place = Callable[[int], str]  # Names a row in a message.
GRADED_METRICS = ("auc", "log_loss")


def expit(logits: np.ndarray) -> np.ndarray:  # An exported model runs without SciPy.
    return 1 / (1 + np.exp(np.minimum(-logits, 80)))


def log_odds(probabilities: np.ndarray) -> np.ndarray:
    return np.log((kept := np.clip(probabilities, 1e-7, 1 - 1e-7)) / (1 - kept))


@dataclass(frozen=True)
class Task(ABC):
    classes: tuple[str, ...] = ("0", "1")  # As the training table spells them.
    metric: str = "f1"
    threshold: float | str = "auto"
    name: ClassVar[str]
    link: ClassVar[str]  # How logits become probabilities, for learners that bring their own loss.
    exclusive: ClassVar[bool] = True  # A row has exactly one class.

    @abstractmethod
    def encode(self, columns: list[list[str]], place: Place) -> np.ndarray: ...
    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray: ...  # What folds must share evenly.
    @abstractmethod
    def check(self, targets: np.ndarray, folds: int, source: Path) -> None: ...
    @abstractmethod
    def probabilities(self, logits: np.ndarray) -> np.ndarray: ...
    @abstractmethod
    def logits(self, probabilities: np.ndarray) -> np.ndarray: ...
    @abstractmethod
    def loss(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray: ...
    @abstractmethod
    def slope(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray: ...
    @abstractmethod
    def fit_decision(self, targets: np.ndarray, probabilities: np.ndarray) -> Decision: ...
    @abstractmethod
    def decide(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray: ...
    @abstractmethod
    def by_class(self, values: np.ndarray) -> np.ndarray: ...  # A column for each of `classes`.
    @abstractmethod
    def columns(self, stem: str) -> list[str]: ...
    @abstractmethod
    def predictions(self, decided: np.ndarray) -> np.ndarray: ...  # One value for each row.

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def is_graded(self) -> bool:
        """The metric judges probabilities, not decisions."""
        return self.metric in GRADED_METRICS

    def reported(self) -> list[str]:
        """The metric, then what else a run should state."""
        promise = ["precision", "recall"] * (":" in str(self.threshold))
        return [self.metric, *promise]

    def plain(self, values: np.ndarray) -> np.ndarray:
        """In the shape that users see."""
        return values[..., 0] if self.outputs == 1 else values

    def first_logits(self, targets: np.ndarray) -> np.ndarray:
        return np.zeros(self.outputs)  # One rate is soon found, and the write-up starts here.

    def stress(self, targets: np.ndarray) -> np.ndarray:
        """How much each row or output counts in a blend."""
        return np.ones(1)


# src/quora_han/learners/learner.py ================================================================
# What every kind of model offers. Fitting gives weights, and weights give a predictor.

Weights = dict[str, np.ndarray]
TENSOR_FILE = ".safetensors"  # The bytes under this name are kept as a file of their own.
Features = TypeVar("Features")


class Predictor(ABC, Generic[Features]):
    """Owns its weights and never changes, so threads may share it."""

    @abstractmethod
    def logits(self, features: Features, rows: np.ndarray, threads: int = 1) -> np.ndarray: ...

    def attention(self, features: Features, rows: np.ndarray) -> list[np.ndarray]:
        """The weights of the rows' tokens and of their sentences, if the model has any."""
        return []


@dataclass
class Fitting:
    """What a learner may know about one job. The held-out labels are not among it."""

    rows: np.ndarray
    targets: np.ndarray  # One for each of `rows`. A teacher's lie between 0 and 1.
    row_weights: np.ndarray  # Likewise, as a column with a mean of 1.
    seed: tuple[int, int]
    pace: Pace
    curve_point: Callable[[Predictor], dict[str, float]]  # To be recorded, never to steer.


@dataclass
class Fitted:
    weights: Weights
    history: list[dict[str, float]] = field(default_factory=list)
    device: str = "CPU"


@dataclass(frozen=True)
class Learner(ABC, Generic[Features]):
    """One member's way of learning a task. Its module imports no heavy library until it fits."""

    member: Member
    task: Task
    uses_vectors = uses_card = uses_encoder = False

    @abstractmethod
    def prepare(self, texts: Texts) -> Features:
        """Runs once, and sees no label. All the member's jobs share the result."""

    @abstractmethod
    def steps(self, rows: int) -> int:
        """How often a full fit calls `pace.advance`."""

    @abstractmethod
    def fit(self, features: Features, fitting: Fitting) -> Fitted: ...

    @abstractmethod
    def load(self, weights: Weights) -> Predictor[Features]: ...

    def settled(self, asked: Settings) -> Self:
        """With its own choices made. It fetches what it needs, or refuses, before any work."""
        return self

    def card_fault(self) -> str:
        """Why this process cannot train on its card, or nothing if it can."""
        return ""

    def board_events(self, features: Features, history: list[dict[str, float]]) -> bytes:
        """A fit's TensorBoard file, if the model has one."""
        return b""


def check_finite(value: float, what: str) -> None:
    if not math.isfinite(value):
        raise RunError(f"{what} is {value}. Lower learning_rate, or check the vectors' scale.")


def learner_class(member: MemberSettings) -> type[Learner]:
    return find_part(LEARNERS[member.model][0])


# src/quora_han/learners/neural/learner.py =========================================================
# Networks over word vectors, as a learner. TensorFlow loads only where one fits or predicts.

class NetworkLearner(Learner[Embedded]):
    uses_vectors = uses_card = True

    def prepare(self, texts: Texts) -> Embedded:
        return texts.embedded(TextRules.of(self.member), VectorRecipe.of(self.member))

    def steps(self, rows: int) -> int:
        return math.ceil(rows / self.member.batch_size) * self.member.epochs

    def fit(self, features: Embedded, fitting: Fitting) -> Fitted:
        fitting.pace.begin()

        fit = partial(fit_network, self, features, fitting)
        return on_best_path(self.member.mixed_precision, fit)

    def load(self, weights: Weights) -> Predictor[Embedded]:
        return NetworkPredictor(self.member, self.task, weights)

    def card_fault(self) -> str:
        return tensorflow_card_fault()

    def board_events(self, features: Embedded, history: list[dict[str, float]]) -> bytes:
        return find_part(TENSORBOARD_EVENTS)(self.member, self.task, features, history)


# src/quora_han/learners/ngrams.py =================================================================
# Words, pairs and character n-grams as CRC-32 hashes, so that a model needs no vocabulary.

GRAM_SIZES, GRAM_WORD_LENGTH = (2, 3, 4, 5), 30


def columns_of(hashes: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Each hash's place among the sorted `features`, or -1."""
    distinct, inverse = np.unique(hashes, return_inverse=True)
    first, after = np.searchsorted(features, distinct), np.searchsorted(features, distinct, "right")
    return np.where(after > first, first, -1).astype(np.int32)[inverse].ravel()


@dataclass
class HashedWords:
    corpus: Corpus
    words: np.ndarray  # A hash for each word of the vocabulary.
    grams: np.ndarray  # The hashes of each word's character n-grams, end to end.
    gram_offsets: np.ndarray

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tokens, where each document starts, and two hashes a token: it, and its pair."""
        places, lengths = ragged_take(self.corpus.token_offsets(), documents)
        tokens, offsets = self.corpus.tokens[places], offsets_of(lengths)
        previous = np.roll(single := self.words[tokens], 1)
        previous[offsets[:-1]] = 1
        return tokens, offsets, np.stack([single, previous * np.uint32(0x9E3779B1) + single], 1)


@shared
def hashed_words(texts: Texts, rules: TextRules) -> HashedWords:
    corpus, grams, ends = texts.corpus(rules), array("I"), [0]
    spelled = [f" {word.lower()} ".encode(errors="replace") for word in corpus.vocabulary]
    for word, typed in zip(spelled, corpus.vocabulary, strict=True):
        if rules.prose and UNSPACED_SCRIPT.search(typed):  # A whole clause, of short words.
            pieces = (typed[at : at + size] for size in (1, 2, 3) for at in range(len(typed)))
            grams.extend(crc32(piece.encode(errors="replace")) for piece in pieces)
        for size in GRAM_SIZES:
            starts = range(min(len(word), GRAM_WORD_LENGTH) - size + 1)
            grams.extend([crc32(word[start : start + size]) for start in starts])
        ends.append(len(grams))
    words = np.array(list(map(crc32, spelled)), np.uint32)
    return HashedWords(corpus, words, np.array(grams), np.array(ends))


# src/quora_han/learners/linear.py =================================================================
# Logistic regression on TF-IDF of words, word pairs and the character n-grams of words.
# The character block is kept as a product, (documents x words) @ (words x n-grams). Multiplied
# out, it would take gigabytes at the competition's size.

LINEAR_ITERATIONS, FEWEST_DOCUMENTS = 60, 2


def presence_matrix(columns: np.ndarray, offsets: np.ndarray, width: int) -> sparse.csr_matrix:
    """A sparse 0/1 matrix from each row's columns. Column -1 is left out."""
    kept = columns >= 0
    parts = (np.ones(kept.sum(), np.float32), columns[kept], offsets_of(kept)[offsets])
    matrix = sparse.csr_matrix(parts, shape=(len(offsets) - 1, width))
    matrix.sum_duplicates()
    matrix.data[:] = 1
    return matrix


class NgramTable:
    """The n-gram features of some documents."""

    def __init__(self, hashed: HashedWords, documents: np.ndarray) -> None:
        tokens, self.offsets, self.term_hashes = hashed.select(documents)
        self.words = presence_matrix(tokens, self.offsets, len(hashed.words))
        self.grams = hashed.grams, hashed.gram_offsets

    def matrices(self, terms: np.ndarray, grams: np.ndarray) -> list[sparse.csr_matrix]:
        blocks = (self.term_hashes, 2 * self.offsets, terms), (*self.grams, grams)
        return [presence_matrix(columns_of(h, kept), ends, len(kept)) for h, ends, kept in blocks]

    def learn_features(self) -> Weights:
        """Choose the features that recur, and weigh each by its inverse document frequency."""
        hashes = {"terms": np.unique(self.term_hashes), "grams": np.unique(self.grams[0])}
        terms, grams = self.matrices(**hashes)
        counts = {"terms": terms.getnnz(axis=0), "grams": grams.T @ self.words.getnnz(axis=0)}
        model: Weights = {}
        rows = self.words.shape[0]
        for block, found in counts.items():
            kept = found >= FEWEST_DOCUMENTS
            idf = 1 + np.log((1 + rows) / (1 + np.minimum(found[kept], rows)))
            model |= {block: hashes[block][kept], f"{block}_idf": idf.astype(np.float32)}
        return model


class TfidfOperator:
    """Multiplies by the TF-IDF matrix, or its transpose. The last weight is the intercept."""

    def __init__(self, table: NgramTable, model: Weights) -> None:
        self.terms, self.grams = table.matrices(model["terms"], model["grams"])
        self.terms.data *= model["terms_idf"][self.terms.indices]
        self.grams.data *= model["grams_idf"][self.grams.indices]
        self.words = table.words
        squares = self.terms.power(2) @ np.ones(self.terms.shape[1])
        self.term_scale = 1 / np.sqrt(np.maximum(squares, 1))[:, None]
        squares = self.words @ (self.grams.power(2) @ np.ones(self.grams.shape[1]))
        self.gram_scale = 1 / np.sqrt(np.maximum(squares, 1))[:, None]
        self.width = self.terms.shape[1] + self.grams.shape[1] + 1

    def logits(self, weights: np.ndarray) -> np.ndarray:
        weights = weights.reshape(self.width, -1)  # A column for each output.
        terms, grams = np.split(weights[:-1].astype(np.float32), [self.terms.shape[1]])
        by_grams = self.gram_scale * (self.words @ (self.grams @ grams))
        return self.term_scale * (self.terms @ terms) + by_grams + weights[-1]

    def transposed(self, errors: np.ndarray) -> np.ndarray:
        terms = self.terms.T @ (self.term_scale * errors).astype(np.float32)
        grams = self.grams.T @ (self.words.T @ (self.gram_scale * errors).astype(np.float32))
        return np.concatenate([terms, grams, [errors.sum(axis=0)]])


@dataclass(frozen=True)
class LinearPredictor(Predictor[HashedWords]):
    model: Weights

    def logits(self, features: HashedWords, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        operator = TfidfOperator(NgramTable(features, rows), self.model)
        return operator.logits(self.model["weights"]).astype(np.float32)


class LinearLearner(Learner[HashedWords]):
    def prepare(self, texts: Texts) -> HashedWords:
        return hashed_words(texts, TextRules.of(self.member))

    def steps(self, rows: int) -> int:
        return LINEAR_ITERATIONS

    def fit(self, features: HashedWords, fitting: Fitting) -> Fitted:
        task, weight = self.task, self.member.positive_weight
        table = NgramTable(features, fitting.rows)
        model = table.learn_features()
        operator = TfidfOperator(table, model)
        del table

        def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits, penalty = operator.logits(weights), weights / self.member.linear_c
            penalty[-task.outputs :] = 0
            # Plain sums, since a threaded dot product would make the result depend on the machine.
            loss = (fitting.row_weights * task.loss(fitting.targets, logits, weight)).sum()
            errors = fitting.row_weights * task.slope(fitting.targets, logits, weight)
            slope = operator.transposed(errors).ravel() + penalty
            return loss + (weights * penalty).sum() / 2, slope

        def each_step(_: np.ndarray) -> None:
            if not fitting.pace.advance():
                raise StopIteration

        fitting.pace.begin()
        start = np.zeros(operator.width * task.outputs)
        start[-task.outputs :] = task.first_logits(fitting.targets)
        options = {"method": "L-BFGS-B", "options": {"maxcor": 6}, "callback": each_step}
        weights = minimize(objective, start, jac=True, **options).x.astype(np.float32)
        return Fitted(model | {"weights": weights})

    def load(self, weights: Weights) -> LinearPredictor:
        return LinearPredictor(weights)


# src/quora_han/learners/neural/flat.py ============================================================
# A reference model in the style of the contest's first place.

class FlatRnn(Network):
    """One RNN over the whole text, a convolution of width 1, and the maximum."""

    def assemble(self, member: Member, dim: int, path: str) -> int:
        self.add(BiRnn("word_states", "texts", dim, member, path), on_words=True)
        self.add(NgramCnn("state_cnn", "texts", 2 * member.units, (1,), member.cnn_filters))
        return member.cnn_filters + self.add_cnn()

    def encode(self, run: RunStage, table: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        return [run("state_cnn", run("word_states", table)), *self.cnn_features(run, table)], []


# src/quora_han/tables/folds.py ====================================================================
# Which rows train, and which fold scores each. Workers are spared the slow scikit-learn.

def kept_rows(strata: np.ndarray, settings: RunSettings, needs_all: bool) -> np.ndarray:
    """`train_rows` of them, evenly through the strata."""
    size, total, counts = settings.train_rows, len(strata), np.bincount(strata)
    if not needs_all:
        order = np.lexsort([np.random.default_rng(settings.fold_seed).random(total), strata])
        return order[np.arange(size) * total // size]
    if size * counts.min() // total < settings.folds:
        raise InputError(
            f"train_rows={size} leaves too few rows of one class for {settings.folds} folds. "
            f"Raise it to {-(-settings.folds * total // counts.min())} or more."
        )
    from sklearn.model_selection import train_test_split

    size = min(size, total - len(counts))  # The split leaves a row of each class.
    options = {"train_size": size, "stratify": strata, "random_state": settings.fold_seed}
    return train_test_split(np.arange(total), **options)[0]


def text_key(text: str) -> str:
    """The same for copies in another case or spacing."""
    return "".join(text.casefold().split())


def first_copies(texts: list[str], targets: np.ndarray) -> np.ndarray:
    """For each row, the first with its text. Empty texts have nothing to give away."""
    seen: dict[str | int, int] = {}
    firsts = np.array([seen.setdefault(text_key(text) or at, at) for at, text in enumerate(texts)])
    if copies := len(texts) - len(seen):
        conflicts = np.count_nonzero((targets != targets[firsts]).any(axis=1))
        log.info("copies: %d rows repeat a text, %d with a conflicting label", copies, conflicts)
    return firsts


def folds_of(
    strata: np.ndarray, firsts: np.ndarray, groups: np.ndarray | None, settings: RunSettings
) -> np.ndarray:
    """Copies share a fold, as groups do: a model would score them from memory."""
    rows, leaders = np.arange(len(strata)), np.unique(firsts)
    if len(leaders) == len(rows):
        return split_rows(strata, groups, settings)
    if np.sort(np.bincount(strata[leaders], minlength=2))[-2] < settings.folds:
        log.warning("too few texts differ for copies to share a fold, so the scores flatter")
        return split_rows(strata, groups, settings)
    if groups is None and len(leaders) >= 0.99 * len(rows):  # Too few to unbalance the folds.
        return split_rows(strata[leaders], None, settings)[np.searchsorted(leaders, firsts)]
    if groups is not None:
        firsts = find_part(JOINED_GROUPS)(firsts, groups)
    return split_rows(strata, firsts, settings)


def split_rows(strata: np.ndarray, groups: np.ndarray | None, settings: RunSettings) -> np.ndarray:
    """Each stratum is shared out evenly, and a group stays together."""
    if groups is not None or np.unique(strata, return_counts=True)[1].min() < settings.folds:
        return dealt_folds(strata, np.arange(len(strata)) if groups is None else groups, settings)
    from sklearn.model_selection import StratifiedKFold

    folds = np.empty(len(strata), int)
    splitter = StratifiedKFold(settings.folds, shuffle=True, random_state=settings.fold_seed)
    for fold, (_, held_out) in enumerate(splitter.split(strata, strata)):
        folds[held_out] = fold
    return folds


def dealt_folds(strata: np.ndarray, groups: np.ndarray, settings: RunSettings) -> np.ndarray:
    """Largest first, each group goes to the fold that has the least of its strata."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) < settings.folds:
        raise InputError(
            f"Fewer rows or groups ({len(sizes)}) than folds ({settings.folds}). Lower the "
            "setting folds, or check train_rows, group_column and repeated texts."
        )
    members = np.split(strata[np.argsort(groups, kind="stable")], sizes.cumsum()[:-1])
    shares = 1 / np.maximum(np.bincount(strata), 1)
    held, rows = np.zeros((len(shares), settings.folds)), np.zeros(settings.folds)
    folds, random = np.empty(len(sizes), int), np.random.default_rng(settings.fold_seed)
    leading = np.array([own[0] for own in members])
    for group in np.lexsort([random.random(len(sizes)), leading, -sizes]):
        own = members[group]
        folds[group] = fold = np.lexsort([rows, shares[own] ** 2 @ held[own]])[0]
        np.add.at(held[:, fold], own, 1)
        rows[fold] += len(own)
    return folds[groups]


# src/quora_han/tables/dataset.py ==================================================================
# A run's rows in one order, each with its fold.

Table = tuple[list[str], Sequence[Sequence]]  # A header, and the columns.
EXTRA_ROW, TEST_ROW, UNLABELLED_ROW = -1, -2, -3
TABLE_SUFFIXES = [".csv", ".csv.zip", ".csv.gz", ".zip", ".tsv", ".tsv.zip", ".tsv.gz"]
TABLE_SUFFIXES += [".jsonl", ".jsonl.zip", ".jsonl.gz", ".ndjson", ".parquet"]


@dataclass
class Questions:
    ids: list[str]
    texts: list[str]
    targets: np.ndarray = field(default_factory=lambda: np.empty(0))
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None  # Rows with one value share a fold.

    def take(self, rows: np.ndarray) -> "Questions":
        ids, texts = ([column[row] for row in rows.tolist()] for column in (self.ids, self.texts))
        optional = (None if part is None else part[rows] for part in (self.weights, self.groups))
        return Questions(ids, texts, self.targets[rows], *optional)


def plain_submission(task: Task, ids: list[str], chances: np.ndarray, decided: np.ndarray) -> Table:
    if not task.is_graded:
        return ["qid", "prediction"], [ids, task.predictions(decided).tolist()]
    names = task.columns("probability") if task.outputs > 1 else ["prediction"]
    return ["qid", *names], [ids, *chances.T.tolist()]


@dataclass
class Dataset:
    """Training rows, then extra rows, test rows and those for a teacher to label."""

    task: Task
    train_ids: list[str]
    test_ids: list[str]
    texts: list[str]
    targets: np.ndarray  # Zero for test rows.
    folds: np.ndarray  # The fold that scores each row, or its kind, such as TEST_ROW.
    weights: np.ndarray = field(default_factory=lambda: np.empty(0))  # Test rows have none.
    chosen: Json = field(default_factory=dict)  # The settings that followed from the tables.
    sources: list[tuple[str, Path, int]] = field(default_factory=list)  # Role, file and rows.
    blank: Json = field(default_factory=lambda: {"train": [], "test": []})  # Rows without words.
    submission: Callable[[Task, list[str], np.ndarray, np.ndarray], Table] = plain_submission

    def scored(self) -> tuple[np.ndarray, np.ndarray]:
        """The training rows' targets and folds."""
        return self.targets[: len(self.train_ids)], self.folds[: len(self.train_ids)]

    def size(self) -> int:
        """In rows of one output, by what it costs to score and write the results."""
        return len(self.texts) * (self.task.outputs + 7) // 8

    def digest(self) -> str:
        digest = hashlib.sha256(self.targets.tobytes() + self.folds.tobytes())
        for strings in (self.train_ids, self.test_ids, self.texts):
            digest.update("\0".join(strings).encode(errors="replace"))
        digest.update(self.weights.tobytes() if (self.weights != 1).any() else b"")
        return digest.hexdigest()


def find_table(folder: Path, stem: str) -> Path | None:
    """The folder's table called `stem`, plain or compressed, in any letter case."""
    files = sorted(path for path in folder.glob("*") if path.is_file() or path.is_symlink())
    by_name = {path.name.lower(): path for path in files}
    names = (stem.lower() + suffix for suffix in TABLE_SUFFIXES)
    return next((by_name[name] for name in names if name in by_name), None)


def column_key(name: str) -> str:
    """One key for `question_text` and ` Question Text`."""
    return "_".join(name.casefold().split())


def training_part(rows: Questions, task: Task, settings: RunSettings, source: Path) -> Questions:
    """The rows that `train_rows` keeps, after a check that they suit the folds."""
    task.check(rows.targets, settings.folds, source)
    if not 0 < settings.train_rows < len(rows.ids):
        return rows
    return rows.take(np.sort(kept_rows(task.strata(rows.targets), settings, task.outputs == 1)))


def dataset_of(
    task: Task, settings: RunSettings, train: Questions, test: Questions, *extras: Questions
) -> Dataset:
    labelled, blank = (train, *extras), np.zeros((len(test.ids), task.outputs), np.int8)
    texts = [text for part in (*labelled, test) for text in part.texts]
    targets = np.concatenate([*(part.targets for part in labelled), blank])
    weights = [np.ones(len(p.ids)) if p.weights is None else p.weights for p in labelled]
    folds = np.full(len(texts), EXTRA_ROW, np.int16)
    folds[len(texts) - len(test.ids) :] = TEST_ROW
    firsts = first_copies(train.texts, train.targets)
    folds[: len(firsts)] = folds_of(task.strata(train.targets), firsts, train.groups, settings)
    share = f" ({train.targets.mean():.1%} positive)" * (task.outputs == 1)
    counts = len(train.ids), share, np.sum(folds == EXTRA_ROW), len(test.ids)
    log.info("rows: %d training%s, %d extra, %d test", *counts)
    rows = Dataset(task, train.ids, test.ids, texts, targets, folds, np.concatenate(weights))
    return rows if (weight := settings.identity_weight) == 1 else find_part(FAIRNESS)(rows, weight)


# src/quora_han/tasks/thresholds.py ================================================================
# Where to cut one output's probabilities, so that `probability >= threshold` serves best.

SMOOTHING_BINS, SMOOTHING_WIDTH = 2000, 0.25  # The width is in log-odds.


def chosen_threshold(labels: np.ndarray, scores: np.ndarray, rule: float | str, aim: str) -> float:
    if not isinstance(rule, str):
        return rule
    if not labels.any():
        return 0.5
    search = smooth_threshold if rule == "smooth" else best_threshold
    return search(labels, scores, rule if ":" in rule else aim)


def best_cut(aim: str, hits: np.ndarray, flagged: np.ndarray, labels: np.ndarray) -> int:
    """Of rising cuts, the one that serves `aim`: a metric, or a promise such as recall:0.9."""
    positives, rows, (name, _, least) = labels.sum(), len(labels), aim.partition(":")
    gain = hits / (flagged + positives)  # Half of F1, which also serves metrics that need no cut.
    if name == "macro_f1":
        gain += (rows - positives - flagged + hits) / (2 * rows - positives - flagged)
    elif name == "accuracy":
        gain = 2 * hits - flagged
    elif name == "recall":
        gain = np.where(hits / positives >= float(least), hits / flagged, -1)
    elif name == "precision":  # Where no cut keeps the promise, the nearest wins.
        gain = hits / flagged + np.where(hits / flagged >= float(least), hits, 0)
    return int(np.argmax(gain))


def best_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    cuts, ranks = np.unique(probabilities, return_inverse=True)
    hits, flagged = (np.bincount(ranks, part)[::-1].cumsum()[::-1] for part in (labels, None))
    return float(cuts[best_cut(aim, hits, flagged, labels)])


def smooth_threshold(labels: np.ndarray, probabilities: np.ndarray, aim: str = "f1") -> float:
    """The same, when a row near the threshold counts partly on each side. Luck moves it less."""
    odds = log_odds(probabilities)
    width = min(SMOOTHING_WIDTH, odds.std() / 4)  # A timid model's rows all lie within one width.
    if width < 1e-9:
        return best_threshold(labels, probabilities, aim)
    rows, edges = np.histogram(odds, SMOOTHING_BINS)
    positives = np.histogram(odds[labels == 1], SMOOTHING_BINS, (edges[0], edges[-1]))[0]
    cuts = (edges[1:] + edges[:-1]) / 2
    kernel = expit(np.arange(SMOOTHING_BINS - 1, -SMOOTHING_BINS, -1) * (cuts[1] - cuts[0]) / width)
    hits, flagged = (np.convolve(counts, kernel, "valid") for counts in (positives, rows))
    return float(expit(cuts[best_cut(aim, hits, flagged, labels)]))


# src/quora_han/tasks/binary.py ====================================================================
# Outputs that are each a yes or a no, and the task with just one of them.

class YesOrNo(Task):
    link = "sigmoid"

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return expit(logits.astype(float, copy=False))

    def logits(self, probabilities: np.ndarray) -> np.ndarray:
        return log_odds(probabilities)

    def loss(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return (1 + (weight - 1.0) * targets) * np.logaddexp(0, logits) - weight * targets * logits

    def slope(self, targets: np.ndarray, logits: np.ndarray, weight: float) -> np.ndarray:
        return (1 + (weight - 1.0) * targets) * expit(logits) - weight * targets

    def decide(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        return probabilities >= decision


class Binary(YesOrNo):
    """`classes` are the negative, then the positive."""

    name, outputs = "binary", 1

    def encode(self, columns: list[list[str]], place: Place) -> np.ndarray:
        return find_part(ANY_LABELS)(columns[0], place, *self.classes)[:, None]

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, 0]

    def check(self, targets: np.ndarray, folds: int, source: Path) -> None:
        positives = int(targets.sum())
        count, kind = min((positives, "positive"), (len(targets) - positives, "negative"))
        if count == 0:
            raise InputError(
                f"{source}: one class only, as no row is {kind}. Add rows of both classes, "
                "or check the settings label_column and positive_label."
            )
        if count < folds:
            raise InputError(
                f"{source}: fewer {kind} rows ({count}) than folds ({folds}). "
                "Add rows, or lower the setting folds."
            )

    def fit_decision(self, targets: np.ndarray, probabilities: np.ndarray) -> Decision:
        rule = self.threshold, self.metric
        return np.array([chosen_threshold(targets[:, 0], probabilities[:, 0], *rule)])

    def reported(self) -> list[str]:
        return list(dict.fromkeys([*super().reported(), "f1"]))

    def by_class(self, values: np.ndarray) -> np.ndarray:
        return np.concatenate([1 - values, values], axis=-1)

    def columns(self, stem: str) -> list[str]:
        return [stem]

    def predictions(self, decided: np.ndarray) -> np.ndarray:
        return decided[:, 0].astype(int)


# src/quora_han/kaggle/quora.py ====================================================================
# The Quora contest's tables. They are regular, and need none of the allowances of `tables/`.

OTHER_TABLES = "This kernel reads Quora's plain CSV. For other tables, bundle with --competition."


def read_quora(folder: Path, settings: Settings) -> Dataset:
    task = Binary(("0", "1"), settings.metric.replace("auto", "f1"), settings.threshold)
    path, (ids, texts, labels) = quora_columns(folder, "train", "target")
    targets = pd.to_numeric(pd.Series(labels), errors="coerce").to_numpy()[:, None]
    if len(wrong := np.flatnonzero(~np.isin(targets, (0, 1)))):
        raise InputError(f"{path}, row {wrong[0] + 1}: the target is not 0 or 1. {OTHER_TABLES}")
    train = training_part(Questions(ids, texts, targets.astype(np.int8)), task, settings, path)
    test_ids, test_texts = quora_columns(folder, "test")[1]
    return dataset_of(task, settings, train, Questions(test_ids, test_texts))


def quora_columns(folder: Path, stem: str, *more: str) -> tuple[Path, list[list[str]]]:
    path = find_table(folder, stem) or folder / f"{stem}.csv"
    try:
        separator = "\t" if ".tsv" in path.name else ","
        table = pd.read_csv(path, sep=separator, dtype=object, na_filter=False)
        ids = (table := table.rename(columns=column_key))["qid"]
        if ids.empty or not ids.is_unique or not all(ids):
            raise ValueError("no rows, or a missing or repeated id")
        return path, [table[name].tolist() for name in ("qid", "question_text", *more)]
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        cause = f"no column {error}" if isinstance(error, KeyError) else str(error).strip()
        raise InputError(f"{path}: {cause}. {OTHER_TABLES}") from None


# src/quora_han/learners/neural/devices.py =========================================================
# Where a network runs: on a CPU, or on a card by the best path that works there.

TENSORFLOW_PROCESS = os.getpid()
FAILED_PATHS: set[str] = set()
PathResult = TypeVar("PathResult")
UNOPTIMISED = tf.compat.v1.ConfigProto()
UNOPTIMISED.graph_options.rewrite_options.disable_meta_optimizer = True


def check_tensorflow_is_usable() -> None:
    if keras.backend.backend() != "tensorflow":
        raise InputError(OTHER_BACKEND)
    if os.getpid() != TENSORFLOW_PROCESS:
        raise RunError(
            "TensorFlow would hang in a process that was forked after using it. Use threads, or "
            'multiprocessing.get_context("spawn").'
        )


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def tensorflow_card_fault() -> str:
    name, cuda = f"TensorFlow {tf.__version__}", tf.sysconfig.get_build_info().get("cuda_version")
    if not tf.test.is_built_with_cuda():
        return f"this {name} was built without CUDA"
    try:
        if not has_gpu():
            return f"{name} cannot load the CUDA {cuda or 12} libraries or driver that it needs"
        tf.matmul([[1.0]], [[1.0]]).numpy()
    except (tf.errors.OpError, RuntimeError) as error:
        return f"{name} fails on the card: {error}"[:300]
    return ""


def compute_paths(mixed_precision: bool) -> list[str]:
    """The ways to run the recurrent layers here: the fastest, then what to fall back on."""
    return ["mixed", "cudnn", "plain"][not mixed_precision :] if has_gpu() else ["packed"]


def on_best_path(mixed_precision: bool, work: Callable[[str], PathResult]) -> PathResult:
    """A path that fails where a later one succeeds is not tried again in this process."""
    check_tensorflow_is_usable()
    paths = [path for path in compute_paths(mixed_precision) if path not in FAILED_PATHS]
    for tried in count():
        try:
            result = work(paths[tried])
            break
        except Exception as error:
            if tried == len(paths) - 1:
                raise
            log.warning(f"the {paths[tried]} path failed ({' '.join(str(error).split())[-300:]})")
    FAILED_PATHS.update(paths[:tried])
    return result


@contextmanager
def execution_for(path: str) -> Iterator[None]:
    """On a CPU, run this thread's graphs inline and as written. The default executor's scheduling
    costs as much as our small operations do, and the graph optimiser makes them slower.
    """
    context = eager_context.context()
    before, lean = context.function_call_options, ("SINGLE_THREADED_EXECUTOR", UNOPTIMISED)
    if path == "packed":
        context.function_call_options = eager_context.FunctionCallOptions(*lean)
    try:
        yield
    finally:
        context.function_call_options = before


def ready_ahead(make: Callable, groups: Iterable, path: str) -> Iterator:
    """Pack the next batch while the card works on this one. A CPU's other cores are busy."""
    if path == "packed":
        yield from map(make, groups)
        return
    with ThreadPoolExecutor(1) as thread:
        for current, _ in pairwise(chain((thread.submit(make, g) for g in groups), [None])):
            yield current.result()  # type: ignore[union-attr]


# src/quora_han/learners/neural/engine.py ==========================================================
# Traced graphs. Tracing takes seconds, so a process keeps them from one job to the next.

UNTRACED_KEYS = ("name", "seed", "seeds", "epochs", "batch_size", "learning_rate", "schedule")
LINK_LOSSES = {
    "sigmoid": tf.nn.weighted_cross_entropy_with_logits,
    "softmax": lambda targets, logits, weight: -targets * tf.nn.log_softmax(logits),
}
BUILD_LOCK = threading.RLock()
FIRST_LOSS_SCALE, LOSS_SCALE_GROWTH = 2.0**15, 2 ** (1 / 2000)


class Blueprint:
    """All that shapes a graph. Members that differ only outside it have equal blueprints."""

    def __init__(self, member: Member, task: Task, dim: int, path: str) -> None:
        self.member, self.task, self.dim, self.path = member, task, dim, path
        chosen = {"model": member.model, "loss": member.loss}.items()
        self.added = {k: ADDED_PARTS[k][n].of(member) for k, n in chosen if n in ADDED_PARTS[k]}
        traced = [pair for pair in member.flat().items() if pair[0] not in UNTRACED_KEYS]
        self.key = (*traced, *self.added.values(), task.outputs, task.link, dim, path)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Blueprint) and self.key == other.key

    def build(self) -> tuple[Network, Batch]:
        """The network, and a batch of one word that shows what it is fed."""
        kind, one = find_part(LEARNERS[self.member.model][1]), np.ones(1, int)
        floats = np.zeros((1, self.dim)), np.zeros((1, COUNT_FEATURES))
        example = Batch(floats[0], one, one, one, one, one, floats[1])
        return kind(self.member, self.dim, self.task.outputs, self.path), example


def traced(function: Callable, path: str, *signature: object) -> tf.types.experimental.Callable:
    with execution_for(path):
        return tf.function(function, autograph=False).get_concrete_function(*signature)


class Reader:
    """A network as a pure function of its weights and a batch, which any thread may call."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.network, example = blueprint.build()
        self.packer = Packer(self.network.feed(example, False), blueprint.dim, blueprint.path)
        self.shapes = {name: tuple(w.shape) for name, w in self.network.named_weights().items()}
        weights = [tf.TensorSpec(w.shape, w.dtype) for w in self.network.named_weights().values()]
        self.outputs = traced(self.forward, blueprint.path, weights, self.packer.signature)

    def pack(self, batch: Batch) -> Parcel:
        return self.packer.pack(batch.vectors, self.network.feed(batch, False))

    def forward(self, weights: list[Tensor], parcel: tuple) -> list[Tensor]:
        with tf.name_scope("inputs"):
            vectors, feed, _ = self.packer.unpack(parcel)
        with keras.StatelessScope(zip(self.network.named_weights().values(), weights, strict=True)):
            return self.network(vectors, feed)


class Trainer:
    """A network with its optimizer. It serves one job at a time."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.blueprint, member = blueprint, blueprint.member
        self.network, example = blueprint.build()
        is_adam, kinds = member.optimizer == "adam", keras.optimizers
        self.optimizer = kinds.Adam() if is_adam else kinds.SGD(momentum=member.momentum)
        self.optimizer.build(self.network.trainable_weights)
        # The losses add up on the card, as fetching each one would make it wait.
        self.loss_sum, self.loss_scale = tf.Variable(0.0), tf.Variable(FIRST_LOSS_SCALE)
        state = (*self.optimizer.variables, self.loss_sum, self.loss_scale)
        self.blank = [(variable, variable.numpy()) for variable in state]
        feed = self.feed(example, np.zeros((1, blueprint.task.outputs)), 1)
        self.packer = Packer(feed, blueprint.dim, blueprint.path)
        self.traced_step = traced(self.update, blueprint.path, self.packer.signature)

    def start(self, random: np.random.Generator) -> None:
        """Begin again with fresh weights and an optimizer that remembers nothing."""
        self.network.initialise(random)
        for variable, value in self.blank:
            variable.assign(value)

    def feed(self, batch: Batch, targets: np.ndarray, row_weights: ArrayLike) -> Feed:
        # The gradient of a mean would send the count of rows to the card, so the weights carry it.
        shares = np.broadcast_to(np.divide(row_weights, len(targets)), targets.shape)
        step = [np.zeros(1), targets.astype(np.float32), shares]
        return {"step": step} | self.network.feed(batch, True)

    def pack(
        self, batch: Batch, targets: np.ndarray, seed: Sequence[int], row_weights: ArrayLike = 1
    ) -> Parcel:
        return self.packer.pack(batch.vectors, self.feed(batch, targets, row_weights), seed)

    def step(self, parcel: Parcel, learning_rate: float) -> None:
        parcel[1][0] = learning_rate  # It follows the deadline, so it cannot be packed ahead.
        with execution_for(self.blueprint.path):
            self.traced_step(tuple(map(tf.constant, parcel)))

    def loss(self, vectors: Tensor, feed: Feed, seed: Tensor) -> Tensor:
        (_, targets, shares), blueprint = feed["step"], self.blueprint
        logits = self.network(vectors, feed, seed=seed)[0]
        if "loss" in blueprint.added:
            losses = blueprint.added["loss"](targets, logits)
            losses = losses[:, None] if losses.shape.rank == 1 else losses
            shares /= blueprint.task.outputs
        else:
            link_loss, weight = LINK_LOSSES[blueprint.task.link], blueprint.member.positive_weight
            losses = link_loss(targets, logits, weight)
        return sum(self.network.losses, tf.reduce_sum(losses * shares))

    def update(self, parcel: tuple) -> None:
        vectors, feed, seed = self.packer.unpack(parcel)
        weights, mixed = self.network.trainable_weights, self.blueprint.path == "mixed"
        with tf.GradientTape() as tape:
            loss = self.loss(vectors, feed, seed)
        scale = self.loss_scale.read_value() if mixed else None
        found = tape.gradient(loss, [weight.value for weight in weights], scale, "zero")
        gradients = list(map(tf.convert_to_tensor, found))
        if mixed:  # Keras' own loss scaling branches, which makes the host wait for the card.
            finite = tf.math.is_finite(tf.add_n(list(map(tf.reduce_sum, gradients))))
            gradients = [tf.where(finite, part / scale, 0.0) for part in gradients]
            self.loss_scale.assign(scale * tf.where(finite, LOSS_SCALE_GROWTH, 0.5))
        self.optimizer.learning_rate.assign(feed["step"][0][0])
        self.optimizer.apply(gradients, weights)
        self.loss_sum.assign_add(loss)


cached_reader = lru_cache(8)(Reader)
idle_trainers: Callable[[Blueprint], list[Trainer]] = lru_cache(8)(lambda blueprint: [])


def reader_for(blueprint: Blueprint) -> Reader:
    with BUILD_LOCK:
        return cached_reader(blueprint)


@contextmanager
def borrowed_trainer(blueprint: Blueprint) -> Iterator[Trainer]:
    with BUILD_LOCK:
        idle = idle_trainers(blueprint)
        trainer = idle.pop() if idle else Trainer(blueprint)
    yield trainer
    idle.append(trainer)


# src/quora_han/learners/neural/predictor.py =======================================================
# A trained network.

PREDICT_TOKENS = 12_000


class NetworkPredictor(Predictor[Embedded]):
    def __init__(self, member: Member, task: Task, weights: Weights) -> None:
        check_tensorflow_is_usable()
        self.member, self.task = member, task
        self.tuned_words = json.loads(weights["tuned_words"].item())
        self.weights = {k: tf.constant(value) for k, value in weights.items() if k != "tuned_words"}

    def logits(self, features: Embedded, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """Predict in groups of similar length, each with about the same number of tokens."""
        lengths = np.diff(features.corpus.token_offsets())[rows]
        order = np.argsort(lengths, kind="stable")
        groups = cut_by_size(rows[order], lengths[order], PREDICT_TOKENS)
        outputs = on_best_path(False, partial(self.read, features, groups, threads))
        return np.concatenate([output[0] for output in outputs])[np.argsort(order)]

    def attention(self, features: Embedded, rows: np.ndarray) -> list[np.ndarray]:
        return on_best_path(False, partial(self.read, features, [rows], 1))[0][1:]

    def read(self, features: Embedded, groups: list, threads: int, path: str) -> list[list]:
        reader = reader_for(Blueprint(self.member, self.task, features.vectors.shape[1], path))
        if reader.shapes != {name: tuple(weight.shape) for name, weight in self.weights.items()}:
            raise InputError(
                f"The weights of {self.member.name} do not fit its settings. Copy the run again, "
                "and load any plug-in as it was in training."
            )
        weights = [self.weights[name] for name in reader.shapes]
        make = BatchMaker(features, self.tuned_words)

        def pack(group: np.ndarray) -> Parcel:
            return reader.pack(make(group))

        def run(parcel: Parcel) -> list[np.ndarray]:
            with execution_for(path):
                outputs = reader.outputs(weights, tuple(map(tf.constant, parcel)))
                return [part.numpy() for part in outputs]

        if path == "packed" and min(threads, len(groups)) > 1:
            with ThreadPoolExecutor(threads) as pool:
                return list(pool.map(lambda group: run(pack(group)), groups))
        return list(map(run, ready_ahead(pack, groups, path)))


# src/quora_han/learners/neural/fit.py =============================================================
# The training loop of a network.

LOSS_CHECK_STEPS, PART_TOKENS = 64, 64_000


def fit_network(learner: Learner, features: Embedded, fitting: Fitting, path: str) -> Fitted:
    member, task, rows, targets = learner.member, learner.task, fitting.rows, fitting.targets
    pace, random, tuned_words = fitting.pace, np.random.default_rng(fitting.seed), []
    pace.begin()
    if member.tuned_words:
        choose = find_part(VECTOR_CORRECTION).commonest_words
        tuned_words = choose(features.corpus, rows, member.tuned_words)
    make, words = BatchMaker(features, tuned_words), np.array(json.dumps(tuned_words).encode())
    epoch_steps = math.ceil(len(rows) / member.batch_size)
    sizes = np.diff(features.corpus.token_offsets())[rows]
    fitted = Fitted({}, device="CPU" if path == "packed" else f"GPU ({path})")
    with borrowed_trainer(Blueprint(member, task, features.vectors.shape[1], path)) as trainer:
        trainer.start(random)
        trainer.network.classification.bias.assign(np.float32(task.first_logits(targets)))
        noise_key = int(random.integers(2**40))

        def pack(numbered: tuple[int, tuple]) -> tuple[Parcel, bool]:
            step, (part, group) = numbered
            batch, weights = make(rows[part]), fitting.row_weights[part] * (len(part) / len(group))
            parcel = trainer.pack(batch, targets[part], (noise_key, step), weights)
            return parcel, part[-1] == group[-1]

        # Batches are random: sorting the rows by length would cost accuracy.
        epochs = (np.array_split(random.permutation(len(rows)), epoch_steps) for _ in count())
        most = max(PART_TOKENS, 64 * member.batch_size)  # Long texts go in parts, to bound memory.
        parts = ((p, g) for epoch in epochs for g in epoch for p in cut_by_size(g, sizes[g], most))
        for parcel, ends_batch in ready_ahead(pack, enumerate(parts), path):
            trainer.step(parcel, learning_rate_at(member, pace.progress()))
            if not ends_batch:
                continue
            going = pace.advance()
            ends_epoch = pace.done % epoch_steps == 0 or not going
            if ends_epoch or pace.done % LOSS_CHECK_STEPS == 0:
                check_finite(loss := float(trainer.loss_sum), f"the loss by step {pace.done}")
            if ends_epoch:
                trainer.loss_sum.assign(0.0)
                fitted.weights = trainer.network.arrays() | {"tuned_words": words}
                point = fitting.curve_point(NetworkPredictor(member, task, fitted.weights))
                loss /= pace.done % epoch_steps or epoch_steps
                fitted.history.append({"epoch": pace.done / epoch_steps, "loss": loss} | point)
            if not going:
                break
    return fitted


def learning_rate_at(member: Member, progress: float) -> float:
    if member.schedule == "constant":
        return member.learning_rate
    rise = 0.2  # One cycle (Smith 2018): a short climb to the peak, then a cosine descent.
    if progress < rise:
        return member.learning_rate * (0.1 + 0.9 * progress / rise)
    descent = (progress - rise) / (1 - rise)
    return member.learning_rate * (0.01 + 0.495 * (1 + math.cos(math.pi * descent)))


# src/quora_han/base/watchdog.py ===================================================================
# Ends one of our own processes inside its time budget, however slow the machine has become.

SHORTEST_ENFORCED_BUDGET = 30.0  # A shorter one may overrun, to measure what budget would do.
LAST_SECONDS, SLOW_EXIT_SECONDS = 1.5, 30.0
OUT_OF_TIME = "time_budget ran out before the run was finished. Raise it, or train less."


class Watchdog:
    deadline, timer = math.inf, None

    def arm(self, started: float, budget: float) -> None:
        if budget >= SHORTEST_ENFORCED_BUDGET:
            self.deadline = started + budget
            self.timer = threading.Timer(self.deadline - LAST_SECONDS - time.monotonic(), self.stop)
            self.timer.daemon = True
            self.timer.start()

    def stop(self) -> None:
        log.error(OUT_OF_TIME)
        os._exit(1)

    def exit(self, code: int) -> NoReturn:
        if self.timer:
            self.timer.cancel()
        if time.monotonic() + SLOW_EXIT_SECONDS > self.deadline:  # Skip TensorFlow's teardown.
            atexit._run_exitfuncs()
            sys.stdout.flush()
            os._exit(code)
        sys.exit(code)


# src/quora_han/jobs/hardware.py ===================================================================
# What this machine offers, found without starting TensorFlow.

WORKER_MEMORY_GIB = 2.0


def ask_driver(*options: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(["nvidia-smi", *options], text=True, timeout=30)
    return ""


def visible_gpus() -> list[str]:
    """The names by which CUDA_VISIBLE_DEVICES can pick each NVIDIA card that we may use."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name.strip() for name in chosen.split(",") if name.strip() not in ("", "-1")]
    return ask_driver("--query-gpu=index", "--format=csv,noheader").split()


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory_gib() -> float:
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError, ValueError):  # A container's limit, if there is one.
        size = min(size, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return size / 2**30


def worker_devices(workers: int | None, gpus: list, card_jobs: int, cpu_jobs: int) -> list[str]:
    """Each worker's card, or "" for a CPU core. One share of the memory stays with the parent."""
    room = workers or max(1, int(memory_gib() / WORKER_MEMORY_GIB) - 1)
    if not (gpus and card_jobs):
        return [""] * min(room, workers or core_count(), card_jobs + cpu_jobs)
    total = min(room, workers or max(core_count(), len(gpus) + 1))
    cards = min(total, card_jobs, total if workers and not cpu_jobs else len(gpus))
    return list(islice(cycle(gpus), cards)) + [""] * min(total - cards, cpu_jobs)


# src/quora_han/jobs/job.py ========================================================================
# What a worker is given, and what it gives back. One job trains one fold of one model.

@dataclass(frozen=True)
class Job:
    learner: Learner
    features: str  # Their name in the scratch folder.
    seed: int
    tensorboard: bool = False
    fold: int = 0
    share: float = 1.0  # The part of the full training steps to take.
    train_seconds: float = math.inf  # The deadline, relative because clocks differ in a cluster.
    may_grow: bool = False  # Past its share, up to its deadline, if the estimate was gloomy.
    probe: bool = False  # Only measure the cost.
    rows: str = "rows"  # In the scratch folder. A student's name holds {fold}.


@dataclass(frozen=True)
class Cost:
    """What one job of a member takes: all its steps, and everything else."""

    steps: int
    train_seconds: float
    other_seconds: float

    def seconds(self, share: float) -> float:
        return self.other_seconds + share * self.train_seconds


@dataclass
class JobResult:
    cost: Cost
    fitted: Fitted
    steps_planned: int
    steps_taken: int
    logits: dict[str, np.ndarray] = field(default_factory=dict)  # By the kind of row.
    events: bytes = b""  # A TensorBoard file, when asked for.
    notes: list[str] = field(default_factory=list)  # For the log, which only the parent writes.
    usage: dict[str, float] = field(default_factory=dict)


def share_with_workers(content: object, folder: Path) -> None:
    """Save `content` so that every worker maps its arrays, and none copies them."""
    buffers: list[pickle.PickleBuffer] = []
    folder.mkdir(parents=True)
    (folder / "shell").write_bytes(pickle.dumps(content, 5, buffer_callback=buffers.append))
    for number, buffer in enumerate(buffers):
        np.save(folder / f"{number}.npy", np.frombuffer(buffer.raw(), np.uint8))


def open_shared(folder: Path) -> Any:
    buffers = (np.load(folder / f"{number}.npy", mmap_mode="r") for number in count())
    return pickle.loads((folder / "shell").read_bytes(), buffers=buffers)


# src/quora_han/tasks/metrics.py ===================================================================
# The metrics. Each is a function of how often every row counts, so that resampling is cheap.

OTHER_METRIC_NAMES = ("accuracy", "auc", "log_loss")


class Answers(NamedTuple):
    targets: np.ndarray
    probabilities: np.ndarray
    decided: np.ndarray

    def take(self, rows: np.ndarray) -> "Answers":
        return Answers(*(part[rows] for part in self))


def score_of(task: Task, answers: Answers, metric: str = "") -> float:
    return float(scorer(task, answers, metric or task.metric)(np.ones(len(answers.targets))))


def scorer(task: Task, answers: Answers, metric: str) -> Callable[[np.ndarray], float]:
    targets, _, decided = answers
    if metric in OTHER_METRIC_NAMES:
        return find_part(OTHER_METRICS)(task, answers, metric)
    if metric == "macro_f1":
        targets, decided = task.by_class(targets), task.by_class(decided)
    hits = 1.0 * targets * decided
    of_what = 1.0 * {"precision": decided, "recall": targets}.get(metric, (targets + decided) / 2)
    if metric != "macro_f1":
        hits, of_what = hits.sum(axis=1, keepdims=True), of_what.sum(axis=1, keepdims=True)

    def mean_ratio(counts: np.ndarray) -> float:
        ratios = counts @ hits / np.maximum(totals := counts @ of_what, 0.5)
        # As in scikit-learn, a class that never occurs is left out, and such a label scores 0.
        return ratios.sum() / (max(np.count_nonzero(totals), 1) if task.exclusive else len(ratios))

    return mean_ratio


def average_precision(targets: np.ndarray, probabilities: np.ndarray) -> float:
    """Over all outputs pooled."""
    every, positives = np.sort(-probabilities, axis=None), np.sort(-probabilities[targets == 1])
    hits, flagged = (np.searchsorted(part, positives, "right") for part in (positives, every))
    return float((hits / flagged).sum() / max(len(hits), 1))


# src/quora_han/jobs/runner.py =====================================================================
# Runs one job in this process, wherever that is.

CURVE_ROWS = PROBE_ROWS = 2000


def run_job(job: Job, scratch: Path, report: Callable[[float], None] = lambda _: None) -> JobResult:
    """`report` hears the share of the job done so far, and may raise to stop it."""
    began, cpu_before, notes = time.monotonic(), time.process_time(), []
    with log_only_to(lambda record: notes.append(record.getMessage())):
        result = fit_and_predict(job, scratch, report)
    usage = {"seconds": time.monotonic() - began, "cpu_seconds": time.process_time() - cpu_before}
    return replace(result, notes=notes, usage=usage | {"peak_memory_gib": peak_memory_gib()})


def fit_and_predict(job: Job, scratch: Path, report: Callable[[float], None]) -> JobResult:
    targets, weights, folds = open_shared(scratch / job.rows.format(fold=job.fold))
    kinds = {"held_out": job.fold, "test": TEST_ROW, "unlabelled": UNLABELLED_ROW}
    train = np.flatnonzero(~np.isin(folds[: len(weights)], (job.fold, TEST_ROW)))  # With labels.
    learner, held_out = job.learner, np.flatnonzero(folds == job.fold)
    steps, watched = learner.steps(len(train)), held_out[:: math.ceil(len(held_out) / CURVE_ROWS)]
    planned, most = max(1, round(steps * job.share)), steps * job.may_grow
    pace = Pace(planned, job.train_seconds, most, job.probe, report)
    features = open_shared(scratch / job.features)
    scored = np.flatnonzero(np.isin(folds, list(kinds.values())))

    def curve_point(predictor: Predictor) -> dict[str, float]:
        if job.probe or not targets[watched].any():
            return {}
        check_finite((logits := predictor.logits(features, watched)).sum(), "a prediction")
        losses = learner.task.loss(targets[watched], logits, learner.member.positive_weight)
        precision = average_precision(targets[watched], learner.task.probabilities(logits))
        loss = float(losses.sum()) / len(watched)
        return {"held_out_loss": loss, "held_out_average_precision": precision}

    lesson = train, targets[train], weights[train, None] / (weights[train].mean() or 1)
    fitting = Fitting(*lesson, (job.seed, job.fold), pace, curve_point)
    fitted = learner.fit(features, fitting)
    predict = partial(learner.load(fitted.weights).logits, features)
    cost = Cost(steps, pace.step_seconds() * steps, 0)
    # The steps taken are `total`, since converging early is not being cut short.
    result = JobResult(cost, fitted, pace.planned, pace.total)
    if job.probe:
        predict_seconds = seconds_to_predict(predict, scored)
    else:
        check_finite((logits := predict(scored)).sum(), "a prediction")
        result.logits = {name: logits[folds[scored] == kind] for name, kind in kinds.items()}
        result.events = learner.board_events(features, fitted.history) if job.tensorboard else b""
        predict_seconds = time.monotonic() - pace.last_done
    result.cost = replace(cost, other_seconds=pace.set_up_seconds + predict_seconds)
    return result


def seconds_to_predict(predict: Callable[[np.ndarray], object], rows: np.ndarray) -> float:
    """Estimated from one row and from a sample. The first call also traces the graph."""
    sample, seconds = rows[:: min(len(rows) // PROBE_ROWS + 1, 100)], []
    for part in (sample[:PROBE_ROWS], rows[:1], sample):
        began = time.monotonic()
        predict(part)
        seconds.append(time.monotonic() - began)
    return seconds[1] + max(0, seconds[2] - seconds[1]) * len(rows) / len(sample)


# src/quora_han/jobs/workers.py ====================================================================
# Places to run jobs. Each worker takes one job at a time.

SINGLE_THREADED = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
ENVIRONMENT_LOCK = threading.Lock()
SHARE_DONE: list[ctypes.c_double] = []  # In a worker process: the cell that its parent reads.


class Worker(Protocol):
    has_card: bool

    def submit(self, job: Job) -> Future[JobResult]:
        """Start the job. If the worker dies, the future raises BrokenExecutor."""

    def progress(self) -> float:
        """The share of the current job that is done."""


class JobStopped(BaseException):
    """Unwinds a job that nobody waits for, past any handler that would try it again."""


class ThreadWorker:
    """Runs jobs in this process."""

    def __init__(self, scratch: Path, device: str) -> None:
        self.scratch, self.has_card, self.executor = scratch, bool(device), ThreadPoolExecutor(1)
        self.share_done, self.closed = 0.0, False

    def submit(self, job: Job) -> Future[JobResult]:
        self.share_done = 0.0
        return self.executor.submit(run_job, job, self.scratch, self.hear)

    def hear(self, share_done: float) -> None:
        if self.closed:
            raise JobStopped
        self.share_done = share_done

    def progress(self) -> float:
        return self.share_done

    def close(self) -> None:
        self.closed = True
        self.executor.shutdown(wait=False)


class ProcessWorker:
    """Runs jobs in a process of its own, so that its death takes no other job with it."""

    def __init__(self, scratch: Path, device: str, set_up: Callable[[], object]) -> None:
        self.scratch, self.set_up = scratch, set_up
        self.device, self.has_card = device, bool(device)
        self.share_done = multiprocessing.RawValue("d", 0.0)
        self.start()

    def start(self) -> None:
        spawn = multiprocessing.get_context("spawn")
        self.executor = ProcessPoolExecutor(1, spawn, start_worker, (self.share_done, self.set_up))
        with inherited_by_child(SINGLE_THREADED | {"CUDA_VISIBLE_DEVICES": self.device}):
            self.executor.submit(os.getpid)
        self.processes = list(self.executor._processes.values())

    def submit(self, job: Job) -> Future[JobResult]:
        self.share_done.value = 0.0
        try:
            return self.executor.submit(run_in_worker, job, self.scratch)
        except BrokenExecutor:
            self.close()
            self.start()
            return self.executor.submit(run_in_worker, job, self.scratch)

    def progress(self) -> float:
        return self.share_done.value

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        self.executor.shutdown(cancel_futures=True)


@contextmanager
def inherited_by_child(variables: dict[str, str]) -> Iterator[None]:
    """A child has these before its first import, and leaves Ctrl-C to its parent."""
    with ENVIRONMENT_LOCK:
        before = {name: os.environ[name] for name in variables if name in os.environ}
        os.environ.update(variables)
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            yield
        finally:
            for name in variables:
                del os.environ[name]
            os.environ.update(before)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def start_worker(share_done: ctypes.c_double, set_up: Callable[[], object]) -> None:
    def leave_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    SHARE_DONE.append(share_done)
    own_process()
    set_up()


def run_in_worker(job: Job, scratch: Path) -> JobResult:
    return run_job(job, scratch, partial(setattr, SHARE_DONE[0], "value"))


@contextmanager
def local_workers(
    scratch: Path, learners: Sequence[Learner], workers: int | None, set_up: Callable | None
) -> Iterator[Sequence[Worker]]:
    """`workers` of them, or as many as suit the machine, for a job by each of `learners`.

    A lone worker is a thread. So are all when there is no way to `set_up` a process.
    """
    on_card = [learner for learner in learners if learner.uses_card]
    gpus = visible_gpus()[: None if set_up else 1] if on_card else []
    for cards in (gpus, []):
        devices = worker_devices(workers, cards, len(on_card), len(learners) - len(on_card))
        with ExitStack() as stack:
            opened: list[ThreadWorker | ProcessWorker] = []
            for device in devices:
                if set_up and len(devices) > 1:
                    opened.append(ProcessWorker(scratch, device, set_up))
                else:
                    opened.append(ThreadWorker(scratch, device))
                stack.callback(opened[-1].close)
            checks = [w.executor.submit(on_card[0].card_fault) for w in opened if w.has_card]
            if fault := max((str(c.exception() or c.result()) for c in checks), default=""):
                driver = re.search(r"CUDA Version: [\d.]+", ask_driver())
                fault += f" (the driver reports {driver[0]})" if driver else ""
                log.warning("no GPU can be used, so the CPU cores do the work: %s", fault)
                continue
            where = f"{len(opened)} worker processes" if set_up and opened[1:] else "this process"
            log.info("devices: %d cores, %d GPUs; jobs run in %s", core_count(), len(cards), where)
            yield opened
            return


# src/quora_han/vectors/sources.py =================================================================
# Which of the vector sets at hand a member uses.

def by_set_name(sources: Iterable[VectorSource]) -> dict[str, VectorSource]:
    named: dict[str, VectorSource] = {}
    for source in sources:
        named[unused_name(source.name, set(named))] = source
    return named


class VectorShelf:
    """The sets that the user gave, and those in the input folder."""

    file_kind = VectorFile

    def __init__(self, given: dict[str, VectorSource], folder: Path | None) -> None:
        found = vector_files_in(folder, self.file_kind) if folder else {}
        self.sets: dict[str, VectorSource] = {**found, **given}
        self.automatic = list(given) or (list(self.sets) if len(self.sets) == 1 else ["glove"])
        self.folder = folder

    def weights_for(self, member: MemberSettings) -> dict[str, float]:
        """The member's sets by their real names, without the optional ones that are absent."""
        weights: dict[str, float] = {}
        for wanted, weight in zip_longest(member.vectors, member.vector_weights, fillvalue=1.0):
            for name in self.automatic if wanted == "auto" else [str(wanted).removesuffix("?")]:
                if name in self.sets:
                    weights[name] = float(weight)
                elif not str(wanted).endswith("?"):
                    raise self.missing(name)
        if not weights:
            raise self.missing(member.vectors[0])
        return weights

    def open(self, name: str) -> VectorSource:
        return self.sets[name]

    def missing(self, name: str) -> InputError:
        cause = f"only {', '.join(self.sets)} at hand" if self.sets else "embeddings.zip is missing"
        return InputError(
            f"{self.folder or 'vectors'}: no {name} vectors ({cause}). Fetch GloVe with "
            "`quora-han embed glove`, pass a vector file or store with --vectors, put the "
            "competition's embeddings.zip in the input folder, or do without: --preset tfidf."
        )


# src/quora_han/kaggle/competition.py ==============================================================
# A competition's files as Kaggle mounts them.

QUORA = "quora-insincere-questions-classification"
SMOKE_MARKER = "SMOKE_TEST.txt"
MOUNT_LISTING_LIMIT = 60


def table_reader(competition: str, settings: Settings) -> str:
    """Quora's own columns need only a few lines, which keeps its kernel short."""
    endings = ("_column", "_label", "encoding", "header", "quoting")
    keys = [key for key in RUN_WIDE_KEYS if key.endswith(endings)]
    is_plain = all(getattr(settings, key) == getattr(RunSettings, key) for key in keys)
    is_quora = competition == QUORA and is_plain and settings.task in ("auto", "binary")
    return QUORA_TABLES if is_quora else ANY_TABLES


def missing_mount(root: Path, cause: str) -> InputError:
    patterns = ("*", "*/*", "competitions/*/*", "datasets/*/*", "datasets/*/*/*")
    found = sorted(f"  {path.relative_to(root)}" for each in patterns for path in root.glob(each))
    listed = "\n".join(found[:MOUNT_LISTING_LIMIT]) or "  nothing"
    return InputError(
        f"{cause} Attach the whole competition. If it is attached, run again: a first run "
        f"sometimes finds a new source missing.\nMounted under {root}:\n{listed}"
    )


def read_mounts(root: Path, settings: Settings, slug: str = QUORA) -> tuple[Dataset, VectorShelf]:
    """Find the competition and any attached vector stores, in each of Kaggle's layouts."""
    places = (root / slug, root / "competitions" / slug, root)
    folder = next((place for place in places if find_table(place, "train")), root)
    if not (find_table(folder, "train") and find_table(folder, "test")):
        raise missing_mount(root, f"Found no train.csv and test.csv of {slug}.")
    # One mount can show up in two layouts, through a link.
    mounts = {path.resolve() for pattern in ("*", "datasets/*/*") for path in root.glob(pattern)}
    stores = sorted(filter(is_store, mounts))
    log.info("inputs: %s", ", ".join(map(str, [folder, *stores])))
    shelf = VectorShelf(by_set_name(map(open_store, stores)), folder)
    members = settings.named_members()
    if not shelf.sets and any(learner_class(member).uses_vectors for member in members.values()):
        raise missing_mount(root, f"Found neither embeddings.zip in {folder} nor a vector store.")
    return find_part(table_reader(slug, settings))(folder, settings), shelf


# src/quora_han/jobs/plan.py =======================================================================
# Fits the models into the time that is left. It is arithmetic only, and reads no clock.

Costs = dict[str, Cost]  # By member.
CAUTION = 1.04  # Estimates are stretched by this.
FEWEST_USEFUL_STEPS = 50
FILL_BELOW = 0.95  # A plan that ends before this share of the budget takes one shortened model,
FEWEST_FILL_SHARE = 0.2  # if that model gets at least this share of its steps.


@dataclass(unsafe_hash=True)
class PlannedModel:
    """One seed of one member: a job for each fold."""

    member: str
    seed: int
    share: float = field(default=1.0, compare=False)  # Of the full training steps. 0 means cut.
    failure: str = field(default="", compare=False)

    @property
    def label(self) -> str:
        return f"{self.member} seed {self.seed}"


@dataclass(frozen=True)
class Budget:
    """Its times count from `started`."""

    seconds: float
    started: float  # On the scheduler's clock.
    rows: int

    @property
    def hard_end(self) -> float:
        """When unfinished jobs are abandoned. The rest lets a slow machine write and exit."""
        return self.seconds - min(5.0, self.seconds / 10) - 8e-5 * self.rows

    @property
    def end(self) -> float:
        """When the plan and the jobs' deadlines aim to be done."""
        return self.hard_end - 1 - 0.01 * self.seconds


def models_in_rounds(members: Collection[Member]) -> list[PlannedModel]:
    """Every member's first seed, then every second one: variety gains more than repeats do."""
    rounds = range(max(member.seeds for member in members))
    return [PlannedModel(m.name, m.seed + n) for n in rounds for m in members if n < m.seeds]


def by_member(models: Iterable[PlannedModel]) -> dict[str, list[PlannedModel]]:
    groups: dict[str, list[PlannedModel]] = {}
    for model in models:
        groups.setdefault(model.member, []).append(model)
    return groups


def after_jobs(free_at: list[float], jobs: int, seconds: float) -> list[float]:
    """When each worker is free again, once each job has gone to the first free one."""
    free_at = sorted(free_at)
    for _ in range(jobs):
        heapq.heapreplace(free_at, free_at[0] + seconds * CAUTION)
    return free_at


def largest_share(cost: Cost, folds: int, free_at: list[float], end: float) -> float:
    def overruns(part: int) -> bool:
        return max(after_jobs(free_at, folds, cost.seconds(part / 100_000))) > end

    parts = bisect_left(range(1, 100_001), True, key=overruns) if overruns(100_000) else 100_000
    return parts / 100_000


def least_useful_share(cost: Cost) -> float:
    return min(1.0, FEWEST_USEFUL_STEPS / cost.steps)


def has_too_few_steps(taken: int, planned: int, have_one: bool) -> bool:
    """A fold cut this far would spoil the result. The bar is lower while there is no other."""
    return taken < max(planned / (4 if have_one else 10), min(planned, FEWEST_USEFUL_STEPS) / 2)


def fit_plan(
    models: list[PlannedModel], costs: Costs, folds: int, free_at: list, end: float, have_one: bool
) -> str | None:
    """Set each model's share, or name the member whose cost must be measured first.

    The cut falls from the back. So it takes seeds, then members, then the last one's steps.
    """
    shares = []
    for model in models:
        if not (cost := costs.get(model.member)):
            return model.member
        share = largest_share(cost, folds, free_at, end)
        room_to_fill = max(free_at) < FILL_BELOW * end and share >= FEWEST_FILL_SHARE
        if share >= least_useful_share(cost) and (share == 1 or not have_one or room_to_fill):
            shares.append(share)
            free_at, have_one = after_jobs(free_at, folds, cost.seconds(share)), True
        if share < 1:
            break
    for model, share in zip(models, chain(shares, repeat(0.0)), strict=False):
        model.share = share
    return None


def describe_cuts(models: list[PlannedModel]) -> list[str]:
    cuts = []
    for member, own in by_member(model for model in models if not model.failure).items():
        if dropped := sum(model.share == 0 for model in own):
            part = "member" if dropped == len(own) else f"{dropped} of {len(own)} seeds of"
            cuts.append(f"{part} {member}")
        cuts += [f"{m.label} to {m.share:.1%} of its steps" for m in own if 0 < m.share < 1]
    return cuts


# src/quora_han/settings/combine.py ================================================================
# From a preset and overrides to settings, from those to members, and back to a config file.

CONFIG_VERSION = 2
SMALL_ROWS, LARGE_ROWS = 24_000, 1_000_000
ROWS_FOR_A_SEED, MOST_SEEDS = 125_000, 8
SHORT_TEXT_TOKENS, MOST_BATCH_TOKENS, ROWS_FOR_A_CLASS = 40, 16_000, 1200


class DataShape(NamedTuple):
    """What `auto` follows."""

    rows: int  # That a fold trains on.
    outputs: int = 1
    tokens: float = 15  # In a text, on average.
    max_words: int = 40
    max_sentences: int = 12


def combine_settings(preset: str, *layers: Json) -> Settings:
    """Later layers win, and their flat keys reach every member."""
    if preset not in PRESETS:
        raise InputError(f"Unknown preset {preset!r}. Choose one of {', '.join(PRESETS)}.")
    flat: Json = {}
    tables: list[Json] = []
    first = find_part(place) if isinstance(place := PRESETS[preset], str) else place
    for layer in (first, *map(checked_layer, layers)):
        values = {key: value for key, value in layer.items() if key != "members"}
        flat |= values
        tables = layer.get("members", [table | values for table in tables])
    members = tuple(Settings.from_flat(flat | table) for table in tables)
    return Settings.from_flat(flat | {"members": members})


def checked_layer(layer: Json) -> Json:
    checked = {key: checked_value(key, value) for key, value in layer.items() if key != "members"}
    if "members" in layer:
        tables = layer["members"]
        if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise InputError("members must be a list of tables. Start each with [[members]].")
        for key in (*RUN_WIDE_KEYS, "members"):
            if any(key in table for table in tables):
                raise InputError(f"{key} holds for the whole run. Move it above [[members]].")
        checked["members"] = [checked_layer(table) for table in tables]
    return checked


def resolve_member(name: str, asked: Settings, data: DataShape, vectors: Json) -> Member:
    """The member that trains on such data, with these weights for its vector sets.

    `auto` moves with the logarithm of the rows, from what we measured to be best at `SMALL_ROWS`
    to the contest winners' range at `LARGE_ROWS`. A long text teaches as much as several, and a
    class with few rows needs more passes. Seeds grow so as to fill the two hours.
    """

    def size(rows: float) -> float:
        return min(max(math.log(rows / SMALL_ROWS) / math.log(LARGE_ROWS / SMALL_ROWS), -1), 1)

    lessons = data.rows * max(1, data.tokens / SHORT_TEXT_TOKENS)
    scarcity = math.log(min(max(ROWS_FOR_A_CLASS * (data.outputs - 1) / data.rows, 1), 20))
    widest = max(math.log2(MOST_BATCH_TOKENS / data.tokens), 0)
    automatic = {
        "epochs": round(4 - 4 * min(size(lessons), 0) + 4 * scarcity),
        "batch_size": 2 ** round(min(7 + 2 * size(data.rows), widest)),
        "spatial_dropout": round(0.2 - 0.1 * max(size(data.rows), 0), 2),
        "seeds": min(max(data.rows // ROWS_FOR_A_SEED, 1), MOST_SEEDS),
        "linear_c": round(2 * math.exp(scarcity), 1),
        "max_words": data.max_words,
        "max_sentences": data.max_sentences,
    }
    values = asked.flat() | {"name": name}
    values |= {key: value for key, value in automatic.items() if values[key] == "auto"}
    if vectors:
        values |= {"vectors": tuple(vectors), "vector_weights": tuple(vectors.values())}
    for parts in ADDED_PARTS.values():  # Recorded, so that a plug-in's defaults may change.
        for used in parts.keys() & {asked.model, asked.loss, *asked.text_rules}:
            values = dict(parts[used].values) | values
    return Member.from_flat(values)


def plain_toml(values: Json) -> str:
    """For the kernel, since Kaggle's image has no TOML writer. JSON escapes all but U+007F."""
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
    return "".join(lines).replace("\x7f", r"\u007f")


def config_text(settings: Settings, toml: Callable[[Json], str]) -> str:
    """Every setting as TOML. A member lists only where it differs from the flat keys."""
    flat = {"format_version": CONFIG_VERSION} | settings.flat()
    own = ({k: v for k, v in m.flat().items() if v != flat.get(k)} for m in settings.members)
    return "\n[[members]]\n".join(map(toml, [flat, *own]))


# src/quora_han/runs/folder.py =====================================================================
# The run folder's layout. `docs/formats.md` describes each file.

RUN_VERSION = 2
# Results come first, so a folder whose clearing is interrupted never looks finished.
RUN_ENTRIES = (
    *("metrics.json", "submission.csv", "oof.csv", "test.csv", "report.html", "analysis.json"),
    *("lengths.npy", "models", "tensorboard", "plan.json", "config.toml", "train.log", "run.json"),
)
JOB_FILE = re.compile(r".*\bseed\d+-fold\d+(\.npz|\.safetensors|/events\.out\.tfevents\.0)")


class RunFolder:
    toml_writer = staticmethod(plain_toml)

    def __init__(self, path: Path) -> None:
        self.path, self.scratch = path, path / ".quora-han-scratch"
        self.held_lines: list[str] = []
        self.saved = defaultdict[PlannedModel, set[int]](set)  # The folds that each model has here.
        self.keeps_log = False  # Until it does, the folder may still hold another run.

    def add_to_log(self, record: logging.LogRecord) -> None:
        self.held_lines.append(log_line(record) + "\n")
        if self.keeps_log:
            # A full disk is reported by the write that matters, not by the log.
            with suppress(OSError), (self.path / "train.log").open("a", encoding="utf-8") as file:
                file.writelines(self.held_lines)
            self.held_lines.clear()

    def write(self, name: str, content: Json) -> None:
        write_json(self.path / name, {"format_version": RUN_VERSION} | content)

    def own_files(self) -> list[str]:
        """Those with a run's names. A user may keep others here, also under models/."""
        deep = (path for name in RUN_ENTRIES for path in self.path.glob(f"{name}/*/*"))
        jobs = list(filter(JOB_FILE.fullmatch, (str(path.relative_to(self.path)) for path in deep)))
        return [name for name in RUN_ENTRIES if (self.path / name).is_file()] + jobs

    def start(self, record: Json, settings: Settings) -> None:
        """Remove an earlier run's files, and no others, and mark the folder as ours."""
        remove_all(self.path / name for name in self.own_files())
        self.write("run.json", {"made_by": "quora-han"} | record)
        write_text(self.path / "config.toml", config_text(settings, self.toml_writer))
        self.keeps_log = True

    def save_plan(self, models: list[PlannedModel]) -> None:
        self.write("plan.json", {"models": list(map(vars, models))})

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None:
        path, fitted = self.path / job_file(model, fold), result.fitted
        events = self.path / f"tensorboard/{model.member}-{path.stem}/events.out.tfevents.0"
        tensors = bytes(fitted.weights.pop(TENSOR_FILE, b""))
        for place, content in ((events, result.events), (path.with_suffix(TENSOR_FILE), tensors)):
            if content:
                with atomic_path(place) as partial:
                    partial.write_bytes(content)
        record = {"steps_planned": result.steps_planned, "steps_taken": result.steps_taken}
        facts = record | {"history": fitted.history, "device": fitted.device} | result.usage
        arrays: Json = {f"weight.{name}": value for name, value in fitted.weights.items()}
        arrays |= {f"{rows}_logits": logits for rows, logits in result.logits.items()}
        with atomic_path(path) as partial:
            np.savez(partial, record=json.dumps(facts).encode(), **arrays)
        self.saved[model].add(fold)


def job_file(model: PlannedModel, fold: int) -> str:
    member = checked_value("name", model.member)  # A run from elsewhere names no other path.
    return f"models/{member}/seed{model.seed:d}-fold{fold}.npz"


@contextmanager
def opened_job(path: Path, content: IO[bytes] | None = None) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with np.load(content or path, allow_pickle=False) as arrays:
            yield arrays
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        remedy = "Copy the run again, or delete this file and train with --resume."
        raise InputError(f"{path}: cannot be read ({error}). {remedy}") from None


# src/quora_han/tasks/blend.py =====================================================================
# The blend of members, and scoring that learns nothing from a row's own fold.

BLEND_PULL = 30.0  # Toward equal weights. It decides on small data, and fades on large.


@dataclass(frozen=True)
class Blend:
    """A weighted sum of the members' logits. Each row is blended without regard to others."""

    weights: list[float]
    bias: float
    task: Task = field(default=Binary(), repr=False)

    def __call__(self, probabilities: np.ndarray) -> np.ndarray:
        """(rows, outputs, members) -> (rows, outputs)."""
        if (self.weights, self.bias) == ([1], 0):
            return probabilities[..., 0].copy()
        logits = self.task.logits(probabilities)
        return self.task.probabilities((logits * self.weights).sum(axis=-1) + self.bias)


def fit_blend(task: Task, targets: np.ndarray, probabilities: np.ndarray) -> Blend:
    """Logistic regression on the members' logits, with no weight below zero."""
    from scipy.optimize import minimize

    members = probabilities.shape[-1]
    if members == 1 and task.metric != "log_loss":  # Only log loss gains from calibrating.
        return Blend([1.0], 0.0, task)
    logits, stress = task.logits(probabilities).reshape(-1, members), task.stress(targets)

    def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        blended = (logits @ values[:-1] + values[-1]).reshape(targets.shape)
        spread = values[:-1] - values[:-1].mean()
        errors = (stress * task.slope(targets, blended, 1)).ravel()
        loss = (stress * task.loss(targets, blended, 1)).sum() + BLEND_PULL * spread @ spread
        gradient = np.append(errors @ logits + 2 * BLEND_PULL * spread, errors.sum())
        return loss / len(targets), gradient / len(targets)

    start, bounds = [1 / members] * members + [0], [(0, 10)] * members + [(-20, 20)]
    options = {"gtol": 1e-7, "ftol": 1e-12}
    fitted = minimize(objective, start, jac=True, bounds=bounds, options=options)
    return Blend(fitted.x[:-1].tolist(), float(fitted.x[-1]), task)


def cross_fit(
    task: Task, targets: np.ndarray, probabilities: np.ndarray, folds: np.ndarray, blank: list
) -> tuple[Answers, list[Decision]]:
    """Each fold's answers, from a blend and a decision that the other folds chose."""
    blended, decided, decisions = np.empty(targets.shape), np.empty(targets.shape, bool), []
    for fold in np.unique(folds):
        own, others = folds == fold, folds != fold
        scores = fit_blend(task, targets[others], probabilities[others])(probabilities)
        scores[blank] = targets[others].mean(axis=0)
        decisions.append(task.fit_decision(targets[others], scores[others]))
        blended[own], decided[own] = scores[own], task.decide(scores[own], decisions[-1])
    return Answers(targets, blended, decided), decisions


# src/quora_han/runs/results.py ====================================================================
# From finished jobs to the blend, the decision, the scores and the result files.

LIBRARIES = ("tensorflow", "keras", "numpy", "pandas", "scipy", "scikit-learn")
LISTED_MISTAKES = 12


def library_versions() -> dict[str, str]:
    found = {name: [d.version for d in metadata.distributions(name=name)] for name in LIBRARIES}
    return {"python": platform.python_version()} | {n: [*v, "unknown"][0] for n, v in found.items()}


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Python prints a float in the fewest digits that read back exactly."""
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(chain([header], rows))


class Outcome:
    """The complete models' probabilities, as means over seeds and folds for each member."""

    def __init__(self, folder: RunFolder, models: list[PlannedModel], rows: Dataset) -> None:
        self.folder, self.rows, self.task = folder, rows, (task := rows.task)
        (self.targets, self.folds), self.jobs, self.members = rows.scored(), [], by_member(models)
        self.oof = np.zeros((len(rows.train_ids), task.outputs, len(self.members)))
        test, folds = np.zeros((len(rows.test_ids), *self.oof.shape[1:])), int(self.folds.max()) + 1
        for column, seeds in enumerate(self.members.values()):
            for model, fold in product(seeds, range(folds)):
                with opened_job(folder.path / job_file(model, fold)) as job:
                    logits = (job[f"{part}_logits"] for part in ("held_out", "test"))
                    own, new = (task.probabilities(x.reshape(-1, task.outputs)) for x in logits)
                    self.oof[self.folds == fold, :, column] += own / len(seeds)
                    test[..., column] += new / (len(seeds) * folds)
                    place = {"member": model.member, "seed": model.seed, "fold": fold}
                    self.jobs.append(place | json.loads(job["record"].item()))
        self.blend = fit_blend(task, self.targets, self.oof)
        self.test, self.prior = self.blend(test), self.targets.mean(axis=0).tolist()
        self.test[rows.blank["test"]] = self.prior

    def write_table(self, name: str, ids: list[str], **arrays: np.ndarray) -> None:
        names = [n for s in arrays for n in ([s] if s == "fold" else self.task.columns(s))]
        columns = [column for values in arrays.values() for column in values.T.tolist()]
        if ids:
            write_rows(self.folder.path / name, ["qid", *names], zip(ids, *columns, strict=True))

    def write_submission(self, decision: Decision | None = None) -> None:
        if decision is None:
            decision = self.task.fit_decision(self.targets, self.blend(self.oof))
        if ids := self.rows.test_ids:
            decided = self.task.decide(self.test, decision)
            header, columns = self.rows.submission(self.task, ids, self.test, decided)
            write_rows(self.folder.path / "submission.csv", header, zip(*columns, strict=True))

    def score(self) -> Json:
        task, targets = self.task, self.targets
        honest, decisions = cross_fit(task, targets, self.oof, self.folds, self.rows.blank["train"])
        self.probabilities = honest.probabilities
        self.decision = task.fit_decision(targets, self.probabilities)
        tuned = honest._replace(decided=task.decide(self.probabilities, self.decision))

        def threshold(decision: Decision) -> object:
            return task.plain(decision).tolist() if decision.size else None

        def scores(prefix: str, answers: Answers) -> Json:
            return {prefix + name: score_of(task, answers, name) for name in task.reported()}

        metrics: Json = {"task": task.name, "metric": task.metric, "classes": list(task.classes)}
        metrics |= {"score": score_of(task, honest), "threshold": threshold(self.decision)}
        metrics |= scores("oof_", tuned) | scores("cross_fold_", honest)
        metrics |= {
            "oof_average_precision": average_precision(targets, self.probabilities),
            "oof_positive_share": float(tuned.decided.mean()),
            "rows": {"train": len(targets), "test": len(self.test)},
            "blend": {"weights": self.blend.weights, "bias": self.blend.bias},
        } | {"prior": self.prior, "folds": [], "members": [], "jobs": self.jobs}
        for fold, decision in enumerate(decisions):
            own = honest.take(self.folds == fold)
            entry = {"fold": fold, "threshold": threshold(decision), "rows": len(own.targets)}
            entry["average_precision"] = average_precision(own.targets, own.probabilities)
            metrics["folds"].append(entry | scores("", own))
        for column, (name, models) in enumerate(self.members.items()):
            entry = {"name": name, "seeds": [model.seed for model in models]}
            entry["average_precision"] = average_precision(targets, self.oof[..., column])
            metrics["members"].append(entry)
        if len(self.test):
            metrics["test_positive_share"] = share = task.decide(self.test, self.decision).mean()
            warn_of_shift(metrics["oof_positive_share"], share, len(self.test))
        name, _, least = str(task.threshold).partition(":")
        if least and (reached := metrics[f"oof_{name}"]) < float(least):
            log.warning(f"threshold={task.threshold} is out of reach: the {name} is {reached:.3f}")
        return metrics

    def write_tables(self) -> None:
        known = {"fold": self.folds[:, None], "target": self.targets}
        self.write_table("oof.csv", self.rows.train_ids, **known, probability=self.probabilities)
        self.write_table("test.csv", self.rows.test_ids, probability=self.test)
        self.write_submission(self.decision)

    def finish(self, metrics: Json, plan: list[PlannedModel], costs: StageCosts) -> None:
        """Complete `metrics` and write it, which marks the run as finished."""
        metrics |= {"cuts": describe_cuts(plan), "stages": costs, "versions": library_versions()}
        if late := sum(job["steps_taken"] < job["steps_planned"] for job in self.jobs):
            metrics["cuts"].append(f"the last steps of {late} jobs, at their deadlines")
        metrics["failures"] = [f"{model.label}: {model.failure}" for model in plan if model.failure]
        self.folder.write("metrics.json", metrics)

    def mistakes(self, texts: dict[int, str] | list[str]) -> list[Json]:
        """The most confident wrong answers of each kind, among the rows that `texts` holds."""
        wrong = np.argwhere(self.task.decide(self.probabilities, self.decision) != self.targets)
        wrong = wrong[np.isin(wrong[:, 0], list(texts))] if isinstance(texts, dict) else wrong
        wrong = wrong[np.argsort(self.probabilities[*wrong.T], kind="stable")]
        is_miss = self.targets[*wrong.T] == 1
        alarms, misses = wrong[~is_miss][::-1], wrong[is_miss]
        return [
            {"row": row, "qid": self.rows.train_ids[row], "fold": int(self.folds[row])}
            | {"text": texts[row], "output": output, "target": int(self.targets[row, output])}
            | {"probability": self.probabilities[row, output]}
            for row, output in alarms[:LISTED_MISTAKES].tolist() + misses[:LISTED_MISTAKES].tolist()
        ]


def warn_of_shift(oof_share: float, test_share: float, test_rows: int) -> None:
    chance = 3 * np.sqrt(oof_share * (1 - oof_share) / test_rows)
    if abs(test_share - oof_share) > max(0.25 * oof_share, chance):
        log.warning(
            f"{test_share:.1%} of test rows are predicted positive, against {oof_share:.1%} of "
            "out-of-fold rows. The test file may be unlike the training file, and the threshold "
            "may not suit it"
        )


def run_summary(path: Path, metrics: Json, settings: Settings) -> str:
    metric = metrics["metric"]
    keys = [key for key in metrics if key.startswith("cross_fold_")]
    lines = [(key, f"{metrics[key]:.4f}") for key in keys]
    if metrics["threshold"] is not None and metric not in GRADED_METRICS:
        remark = "  (threshold tuned on these rows)" * isinstance(settings.threshold, str)
        lines.append((f"oof_{metric}", f"{metrics[f'oof_{metric}']:.4f}{remark}"))
    lines.append(("oof_average_precision", f"{metrics['oof_average_precision']:.4f}"))
    if metrics["threshold"] is not None:
        lines.append(("threshold", value_range(metrics["threshold"])))
    lines += [("cut for time", cut) for cut in metrics["cuts"]]
    lines += [("dropped", failure) for failure in metrics["failures"]] + [("run folder", str(path))]
    lines += [("submission", str(path / "submission.csv"))] * bool(metrics["rows"]["test"])
    return "\n".join(f"{name:<23}{value}" for name, value in lines)


def value_range(values: float | list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{end:.4f}" for end in (np.min(values), np.max(values))))


# src/quora_han/jobs/dispatch.py ===================================================================
# The one loop that hands jobs to workers, for training, tuning and the benchmarks.

@dataclass(eq=False)
class Ticket:
    """A job on its way. It ends with a result or a failure."""

    job: Job
    label: str
    result: JobResult | None = None
    failure: str = ""
    retried: bool = False
    began: float = 0.0


@dataclass
class Dispatcher:
    workers: Sequence[Worker]
    on_idle: Callable[[Worker], None] = lambda worker: None  # May add to `waiting`.
    before_start: Callable[[Ticket], Job] = lambda ticket: ticket.job
    waiting: list[Ticket] = field(default_factory=list)
    running: dict[Future[JobResult], tuple[Ticket, Worker]] = field(default_factory=dict)

    def lane(self, job: Job) -> list[Worker]:
        """The workers that may take `job`: cards or cores, unless there is only the other kind."""
        suited = [worker for worker in self.workers if worker.has_card == job.learner.uses_card]
        return suited or list(self.workers)

    def rounds(self) -> Iterator[list[Ticket]]:
        """Keep the workers busy, and yield the tickets that have ended, a few times a second."""
        while self.start_jobs():
            yield []  # Slow work belongs here, while every worker has a job.
            finished = wait(self.running, 0.25, FIRST_COMPLETED).done
            yield [ticket for future in finished if (ticket := self.collect(future))]

    def start_jobs(self) -> bool:
        for worker in self.workers:
            if all(worker is not busy for _, busy in self.running.values()):
                if not self.next_for(worker):
                    self.on_idle(worker)
                if ticket := self.next_for(worker):
                    self.running[worker.submit(self.before_start(ticket))] = ticket, worker
                    self.waiting.remove(ticket)
        return bool(self.running)

    def next_for(self, worker: Worker) -> Ticket | None:
        return next((ticket for ticket in self.waiting if worker in self.lane(ticket.job)), None)

    def collect(self, future: Future[JobResult]) -> Ticket | None:
        (ticket, _), error = self.running.pop(future), future.exception()
        if isinstance(error, BrokenExecutor) and not ticket.retried:
            log.warning("%s: its worker died; running it again", ticket.label)
            ticket.retried = True
            self.waiting.insert(0, ticket)
            return None
        if error:
            ticket.failure = describe_failure(error)
            return ticket
        ticket.result = future.result()
        for note in ticket.result.notes:
            log.warning("%s: %s", ticket.label, note)
        return ticket


def describe_failure(error: BaseException) -> str:
    if isinstance(error, BrokenExecutor):
        return "its worker died twice. If memory ran out, lower --workers or batch_size."
    return str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"[:600]


# src/quora_han/jobs/scheduler.py ==================================================================
# Turns the plan into jobs, keeps it up to date, and decides what a failure costs.

class Ledger(Protocol):
    saved: defaultdict[PlannedModel, set[int]]

    def save_job(self, model: PlannedModel, fold: int, result: JobResult) -> None: ...
    def save_plan(self, models: list[PlannedModel]) -> None: ...


@dataclass
class Scheduler:
    models: list[PlannedModel]
    jobs: dict[str, Job]  # The first of each member that is to train now.
    folds: int
    workers: Sequence[Worker]
    ledger: Ledger
    budget: Budget | None = None
    follow_plan: bool = False  # Keep the shares as they are, as a resumed run does.
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.dispatcher = Dispatcher(self.workers, self.open_next_model, self.with_deadline)
        self.done = self.ledger.saved
        self.whole = len(self.complete())
        self.next_up: dict[bool, list[PlannedModel]] = {True: [], False: []}  # By `has_card`.
        self.model_of: dict[Ticket, PlannedModel] = {}
        self.opened: set[PlannedModel] = set()  # These are past changing.
        self.costs: dict[str, Cost] = {}
        self.announced = ""

    def run(self, on_model: Callable[[list], None], on_round: Callable) -> list[PlannedModel]:
        """Run the plan, and return the models whose folds are all done."""
        published, budget = 0, self.budget
        for ended in self.dispatcher.rounds():
            for ticket in ended:
                self.collect(ticket, self.model_of.pop(ticket))
            if budget and self.opened and self.now() > budget.hard_end:
                log.warning("out of time: abandoning the unfinished models")
                break
            in_time = not (ended or (budget and self.now() > budget.end))
            if in_time and self.whole > 1.1 * published:  # Each call reads all the models.
                published = self.whole
                on_model(self.complete())
            on_round(self)
        if not (complete := self.complete()):
            raise self.reason_for_nothing()
        for model in set(self.planned()) - set(complete):
            model.share = 0.0
        self.announce()
        return complete

    def now(self) -> float:
        return self.clock() - (self.budget.started if self.budget else 0)

    def planned(self) -> list[PlannedModel]:
        return [m for m in self.models if m.share and not m.failure and m.member in self.jobs]

    def complete(self) -> list[PlannedModel]:
        return [model for model in self.planned() if len(self.done[model]) == self.folds]

    def open_next_model(self, worker: Worker) -> None:
        if not (next_up := self.next_up[worker.has_card]):
            self.plan_ahead(worker)
        if next_up:
            self.opened.add(model := next_up.pop())
            for fold in sorted(set(range(self.folds)) - self.done[model]):
                self.queue(model, fold)

    def plan_ahead(self, worker: Worker) -> None:
        """Cards and CPUs are planned apart, each with the newest measurements."""
        members = {name for name, job in self.jobs.items() if worker in self.dispatcher.lane(job)}
        models = [model for model in self.models if model.member in members and not model.failure]
        undecided = [m for m in models if m not in self.opened and len(self.done[m]) < self.folds]
        if (budget := self.budget) and not self.follow_plan:
            have_one, free_at = len(undecided) < len(models), self.free_at(worker)
            if name := fit_plan(undecided, self.costs, self.folds, free_at, budget.end, have_one):
                # Every idle worker probes at once, since that is how the jobs will run.
                return self.queue(next(m for m in undecided if m.member == name), 0, probe=True)
        # Those that are cut stay undecided: a failure or a quick job may free the time.
        if chosen := [model for model in undecided if model.share]:
            self.announce()
        # A long plan is followed for a stretch, as planning for each model takes quadratic time.
        self.next_up[worker.has_card] += chosen[len(chosen) // 50 :: -1]

    def queue(self, model: PlannedModel, fold: int, probe: bool = False) -> None:
        share = 1 if probe else model.share
        job = replace(self.jobs[model.member], seed=model.seed, fold=fold, share=share, probe=probe)
        self.dispatcher.waiting.append(ticket := Ticket(job, f"{model.label} fold {fold}"))
        self.model_of[ticket] = model

    def free_at(self, peer: Worker) -> list[float]:
        """When each worker of the same kind will be free."""
        times = {id(w): self.now() for w in self.workers if w.has_card == peer.has_card}
        for ticket, worker in self.dispatcher.running.values():
            cost = self.costs.get(self.model_of[ticket].member)
            if cost and id(worker) in times and not ticket.job.probe:
                times[id(worker)] = max(self.now(), ticket.began + cost.seconds(ticket.job.share))
        return list(times.values())

    def with_deadline(self, ticket: Ticket) -> Job:
        job, lane, ticket.began = ticket.job, self.dispatcher.lane(ticket.job), self.now()
        if not self.budget or job.probe:
            return job
        queued = sum(self.dispatcher.lane(other.job) == lane for other in self.dispatcher.waiting)
        allowed = (self.budget.end - self.now()) / math.ceil(queued / len(lane))
        cost = self.costs.get(self.model_of[ticket].member)
        allowed -= cost.other_seconds if cost else allowed / 10
        return replace(job, train_seconds=allowed, may_grow=not self.follow_plan)

    def collect(self, ticket: Ticket, model: PlannedModel) -> None:
        result, fold = ticket.result, ticket.job.fold
        if ticket.job.probe and result:
            self.costs.setdefault(model.member, result.cost)
        elif ticket.job.probe:
            for other in self.models if model.member not in self.costs else ():
                if other.member == model.member:
                    self.drop(other, ticket.failure)
        elif not result:
            self.drop(model, f"fold {fold}: {ticket.failure}")
        elif not model.failure:
            self.costs[model.member] = result.cost
            taken, planned = result.steps_taken, result.steps_planned
            steps = f"{taken} steps" + f" (the deadline cut it from {planned})" * (taken < planned)
            if has_too_few_steps(taken, planned, self.whole > 0):
                return self.drop(model, f"fold {fold} took only {steps}")
            self.ledger.save_job(model, fold, result)
            self.whole += len(self.done[model]) == self.folds
            seconds, device = result.usage["seconds"], result.fitted.device
            log.info("%s: %s in %.1f s on the %s", ticket.label, steps, seconds, device)

    def drop(self, model: PlannedModel, cause: str) -> None:
        if not model.failure:
            log.warning("dropping %s: %s", model.label, cause)
            model.failure, waiting = cause, self.dispatcher.waiting
            waiting[:] = [ticket for ticket in waiting if self.model_of[ticket] != model]

    def announce(self) -> None:
        """Save the plan, and log it if it has changed."""
        self.ledger.save_plan(self.models)
        cuts, models = ", ".join(describe_cuts(self.models)), len(self.planned())
        plan = f"{models} model{'s' * (models != 1)} of {self.folds} folds"
        if (plan := plan + f"; cut to fit the time budget: {cuts}" * bool(cuts)) != self.announced:
            self.announced = plan
            log.info("plan: %s", plan)

    def reason_for_nothing(self) -> Exception:
        if failed := next((model for model in self.models if model.failure), None):
            return RunError(f"No model finished. {failed.label}: {failed.failure}")
        if self.opened or not self.budget:
            return RunError("No model finished inside time_budget. Raise it, or train less.")
        name = next(model.member for model in self.models if model.member in self.jobs)
        cost, workers = self.costs[name], len(self.dispatcher.lane(self.jobs[name]))
        shortest = cost.seconds(least_useful_share(cost))
        ends = max(after_jobs([self.now()] * workers, self.folds, shortest))
        needed = math.ceil(1.15 * (ends + max(6, self.budget.seconds - self.budget.end)))
        return InputError(
            f"Nothing useful fits in time_budget={self.budget.seconds:g}. The shortest useful "
            f"model needs about time_budget={needed}. Raise it, or lower train_rows."
        )


# src/quora_han/text/shape.py ======================================================================
# How long the texts are, and the length limits that suit them.

MEASURED_TEXTS = 2000
TOLERATED_CUT = 0.005  # Of the average text, so that one huge text moves no limit.


def shape_of(texts: Sequence[str], rules: TextRules, rows: int, outputs: int) -> DataShape:
    """Each limit doubles until it cuts hardly anything."""
    corpus = build_corpus(texts[:: len(texts) // MEASURED_TEXTS + 1], rules)
    words, sentences = np.diff(corpus.sentence_offsets), np.diff(corpus.document_offsets)
    tokens, (max_words, max_sentences) = np.diff(corpus.token_offsets()), SHORTEST_AUTO
    sizes = np.repeat(tokens, sentences)
    while (np.maximum(words - max_words, 0) / sizes).sum() > TOLERATED_CUT * len(corpus):
        max_words *= 2
    if rules.prose:
        parts = np.add.reduceat(-(-words // max_words), corpus.document_offsets[:-1])
        sentences = np.minimum(parts, LONGEST_AUTO[1])
    while np.maximum(1 - max_sentences / sentences, 0).mean() > TOLERATED_CUT:
        max_sentences *= 2
    return DataShape(rows, outputs, float(tokens.mean()), max_words, max_sentences)


# src/quora_han/training/prepare.py ================================================================
# Turns settings and a dataset into learners, and the features that their jobs read.

LISTED_UNKNOWN_WORDS, WORRYING_CUT = 40, 0.05


class Preparation:
    def __init__(self, settings: Settings, dataset: Dataset, shelf: VectorShelf) -> None:
        self.dataset, self.shelf, self.events = dataset, shelf, settings.tensorboard
        self.learners: dict[str, Learner] = {}
        rows = int(np.count_nonzero((dataset.folds > 0) | (dataset.folds == EXTRA_ROW)))
        train, outputs = dataset.texts[: len(dataset.train_ids)], dataset.task.outputs
        shape = cache(lambda rules: shape_of(train, rules, rows, outputs))
        for name, asked in settings.named_members().items():
            kind = learner_class(asked)
            vectors = shelf.weights_for(asked) if kind.uses_vectors else {}
            member = resolve_member(name, asked, shape(TextRules.of(asked)), vectors)
            self.learners[name] = kind(member, dataset.task).settled(asked)
        self.members = [learner.member for learner in self.learners.values()]
        self.texts = Texts(dataset.texts, self.members, shelf.open)
        self.jobs: dict[str, Job] = {}  # Each member's first.
        self.vector_records: dict[str, Json] = {}
        self.analysis: Json = {"blank_rows": dataset.blank}

    def tokenise(self) -> None:
        corpora = {rules: self.texts.corpus(rules) for rules in map(TextRules.of, self.members)}
        for rules, corpus in corpora.items():
            size = f"{len(corpus.tokens)} tokens, {len(corpus.vocabulary) - 1} distinct"
            limits = f"max_words={rules.max_words}, max_sentences={rules.max_sentences}"
            log.info(f"text: {size}; {corpus.cut_share():.2%} cut off by {limits}")
            if corpus.cut_share() > WORRYING_CUT:
                log.warning("much of the text is cut off. Raise max_words and max_sentences")
        first = next(iter(corpora.values()))
        offsets = [first.token_offsets(), first.document_offsets]
        self.lengths = np.diff(offsets).T[: len(self.dataset.train_ids)].astype(np.int32)
        blank, folds = self.texts.wordless(), self.dataset.folds
        for part, rows in {"train": folds >= 0, "test": folds == TEST_ROW}.items():
            self.dataset.blank[part] = np.flatnonzero(blank[rows]).tolist()

    def make_jobs(self, scratch: Path) -> None:
        rows = self.dataset
        share_with_workers((rows.targets, rows.weights, rows.folds), scratch / "rows")
        prepared = {name: learner.prepare(self.texts) for name, learner in self.learners.items()}
        for name, learner in self.learners.items():
            first = next(other for other in prepared if prepared[other] is prepared[name])
            self.jobs[name] = Job(learner, f"features-{first}", learner.member.seed, self.events)
            if first == name:
                share_with_workers(prepared[name], scratch / f"features-{name}")
                if learner.uses_vectors:
                    self.record_vectors(learner.member)
        self.texts.made.clear()

    def record_vectors(self, member: Member) -> None:
        """Where each set was, how to recognise it elsewhere, and what it does not know."""
        for name in member.vectors:
            source, vectors = self.shelf.open(name), self.texts.vector_set(name)
            place = {"path": str(source.path.resolve()), "member": getattr(source, "member", None)}
            place[SAMPLED_WORDS_KEY] = words = vectors.sampled_words()
            self.vector_records[name] = place | {"digest": vectors.digest(words)}
        embedded = self.texts.embedded(TextRules.of(member), VectorRecipe.of(member))
        corpus, known, sets = embedded.corpus, embedded.known, ", ".join(member.vectors)
        if not known[1:].any():
            raise InputError(f"No word has a vector in {sets}. Check them, or use --preset tfidf.")
        unknown = np.bincount(corpus.tokens, minlength=len(known)) * ~known
        share, words = float(unknown.sum() / len(corpus.tokens)), corpus.vocabulary
        log.info("vectors (%s): %.2f%% of tokens have none", sets, 100 * share)
        clauses = (i for i in np.flatnonzero(unknown) if UNSPACED_SCRIPT.search(words[i]))
        if unknown[list(clauses)].sum() > 0.05 * len(corpus.tokens):
            log.warning("a script without spaces has no vectors. Part its words, or use tfidf")
        elif share > 0.5:
            log.warning("most tokens have no vector. Check the vector file and text_column")
        commonest = np.argsort(-unknown, kind="stable")[:LISTED_UNKNOWN_WORDS]
        listed = [[words[i], int(unknown[i])] for i in commonest if unknown[i]]
        coverage = {"unknown_share": share, "cut_share": corpus.cut_share()}
        self.analysis = coverage | {"unknown_words": listed} | self.analysis  # The first member's.


# src/quora_han/training/stages.py =================================================================
# The whole job: read, tokenise, look up vectors, cross-validate, choose the threshold, write.

OpenWorkers = Callable[[Path, Sequence[Learner]], AbstractContextManager[Sequence[Worker]]]


@dataclass
class Training:
    folder: RunFolder
    settings: Settings
    read: Callable[[], tuple[Dataset, VectorShelf]]
    open_workers: OpenWorkers
    started: float  # When the time budget began, on the `time.monotonic` clock.
    costs: StageCosts = field(default_factory=dict, init=False)
    preparation = Preparation

    def run(self) -> Json:
        """Fill the run folder, and return its metrics."""
        with log_only_to(*LISTENERS.get(), self.folder.add_to_log), self.prepared() as prepared:
            plan, resumed = self.open_folder(prepared)
            with stage("cross-validate", self.costs):
                complete = self.cross_validate(prepared, plan, resumed)
            with stage("threshold", self.costs):
                outcome = Outcome(self.folder, complete, prepared.dataset)
                metrics = outcome.score()
            with stage("write", self.costs):
                outcome.write_tables()
                with atomic_path(self.folder.path / "lengths.npy") as lengths:
                    np.save(lengths, prepared.lengths)
                mistakes = outcome.mistakes(prepared.dataset.texts)
                self.folder.write("analysis.json", prepared.analysis | {"mistakes": mistakes})
            outcome.finish(metrics, plan, self.costs)
        return metrics

    @contextmanager
    def prepared(self) -> Iterator[Preparation]:
        log.info("versions: %s", ", ".join(map(" ".join, library_versions().items())))
        remove_all([self.folder.scratch])
        try:
            with stage("read", self.costs):
                dataset, shelf = self.read()
                self.settings = self.settings.with_shared(dataset.chosen)
                prepared = self.preparation(self.settings, dataset, shelf)
            with stage("tokenise", self.costs):
                prepared.tokenise()
            with stage("vectors", self.costs):
                prepared.make_jobs(self.folder.scratch)
            yield prepared
        finally:
            remove_all([self.folder.scratch])

    def show(self, scheduler: Scheduler) -> None:
        """Called a few times a second. A kernel's log has no use for a progress bar."""

    def record(self, prepared: Preparation) -> Json:
        shared = {key: getattr(self.settings, key) for key in RUN_WIDE_KEYS}
        members = {member.name: shared | member.flat() for member in prepared.members}
        digest = prepared.dataset.digest()
        return {"data_digest": digest, "vectors": prepared.vector_records, "members": members}

    def open_folder(self, prepared: Preparation) -> tuple[list[PlannedModel], bool]:
        """Returns the plan, and whether it is an earlier one to be followed."""
        self.folder.start(self.record(prepared), self.settings)
        return models_in_rounds(prepared.members), False

    def cross_validate(self, prepared: Preparation, plan: list, resumed: bool) -> list:
        seconds, rows = self.settings.time_budget, prepared.dataset
        budget = Budget(seconds, self.started, rows.size()) if seconds else None
        with self.scheduler(prepared.jobs, plan, resumed, budget) as jobs:
            return jobs.run(lambda m: Outcome(self.folder, m, rows).write_submission(), self.show)

    @contextmanager
    def scheduler(self, jobs: dict, plan: list, resumed: bool, budget: Budget | None) -> Iterator:
        folder, folds = self.folder, self.settings.folds
        each = ([job.learner] * min(job.learner.member.seeds * folds, 256) for job in jobs.values())
        with self.open_workers(folder.scratch, list(chain(*each))) as workers:
            yield Scheduler(plan, jobs, folds, workers, folder, budget, resumed)


# src/quora_han/kaggle/kernel.py ===================================================================
# The kernel's entry: train on what Kaggle mounted, and leave submission.csv.

def runs_as_script() -> bool:
    """Whether a spawned worker could import this code again. In a notebook cell it cannot."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    return script == runs_as_script.__code__.co_filename and Path(str(script)).is_file()


def kernel_training(settings: Settings, started: float, competition: str) -> Training:
    out, root = Path("run"), Path(os.environ.get("KAGGLE_INPUT_DIR") or "/kaggle/input")
    if any(out.glob("[!.]*")) and not (out / "run.json").exists():
        raise InputError(f"{out}: holds files that are not a run's. Move them away.")
    workers = partial(local_workers, workers=None, set_up=tuple if runs_as_script() else None)
    read = partial(read_mounts, root, settings, competition)
    is_taught = any(member.teacher for member in settings.named_members().values())
    kind = find_part(TEACHING) if is_taught else Training
    return kind(RunFolder(out), settings, read, workers, started)


def make_submission(settings: Settings, started: float, competition: str) -> None:
    metrics = kernel_training(settings, started, competition).run()
    with atomic_path(Path("submission.csv")) as copy:
        shutil.copyfile("run/submission.csv", copy)
    print(run_summary(Path("run"), metrics, settings))


def run_kernel(work: Callable, slug: str, preset: str, overrides: Json, loaded_at: float) -> None:
    """Write submission.csv and run/ into the current folder, or exit with a non-zero code."""
    watchdog, code, started = Watchdog(), 0, process_start() if runs_as_script() else loaded_at
    try:
        settings = combine_settings(preset, overrides)
        if runs_as_script():
            watchdog.arm(started, settings.time_budget)
        else:
            log.info("Running in one process, because workers cannot import a notebook cell.")
        work(settings, started, slug)
    except (InputError, RunError, OSError) as error:
        log.error("%s", error)
        if Path("submission.csv").exists():
            log.error("The submission.csv in this folder is from an earlier run.")
        code = 2 if isinstance(error, InputError) else 1
    if code or runs_as_script():
        watchdog.exit(code)


if __name__ == "__main__":
    run_kernel(make_submission, COMPETITION, KERNEL_PRESET, KERNEL_SETTINGS, KERNEL_LOADED_AT)
