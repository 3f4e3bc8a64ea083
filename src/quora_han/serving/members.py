"""The one place that imports ONNX Runtime.

The three kinds of exported member. Each gives logits as (models, rows, outputs).
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.process import core_count
from quora_han.core.ragged import offsets_of, ragged_take, segment_ids
from quora_han.core.settings import Member
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_lookup import VectorRecipe
from quora_han.models.features import (
    LONGEST_TOKEN,
    BatchMaker,
    Texts,
    columns_of,
    hashed_words,
    packed_strings,
)
from quora_han.serving.file import PartReader

# Otherwise it reports to its makers, from a thread that a fork would leave behind.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

GROUP_TOKENS = 2500  # Padding included. More share more words, but leave the CPU's cache.
# Once it has freed a block this large, glibc keeps smaller ones. Otherwise each group would
# return its memory to the system, and pay to fault it in again. The block is never touched.
np.empty(31 << 20, np.uint8)


def open_graph(content: bytes) -> onnxruntime.InferenceSession:
    """With no threads and no memory pool of its own, so that a fork finds no lock held."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.enable_mem_reuse = False  # The allocator's last freed block is the warmer one.
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    # A graph may name other files to take its weights from. Under this folder there are none.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])


def group_starts(segments: list[int], longest: list[int]) -> Iterator[int]:
    """Where each group but the first begins, when each is as full as it may be."""
    height = width = 0
    for row, (count, steps) in enumerate(zip(segments, longest, strict=True)):
        height, width = height + count, max(width, steps)
        if row and height * width > GROUP_TOKENS:
            height, width = count, steps
            yield row


def in_like_groups(
    logits: Callable[[np.ndarray], np.ndarray], segments: np.ndarray, longest: np.ndarray
) -> np.ndarray:
    """`logits` of all rows, as (models, rows, outputs). Each pads `segments` to its `longest`."""
    if len(longest) == 1:
        return logits(np.zeros(1, int))

    order = np.lexsort([longest, segments])
    groups = np.split(order, list(group_starts(segments[order].tolist(), longest[order].tolist())))
    if (threads := min(core_count(), len(groups))) > 1:
        with ThreadPoolExecutor(threads) as pool:
            parts = list(pool.map(logits, groups))
    else:
        parts = list(map(logits, groups))
    return np.concatenate(parts, axis=1)[:, np.argsort(order)]


BULK_TOKENS = 200


def padded(items: np.ndarray, lengths: np.ndarray, filler: int = -1) -> np.ndarray:
    """(segments, the longest's length)."""
    present = np.arange(lengths.max()) < lengths[:, None]
    table = np.full(present.shape, filler, np.int64)
    table[present] = items
    return table


class Networks:
    """A graph holds the networks of every fold and seed. A second may lay them out for bulk."""

    def __init__(self, member: Member, parts: PartReader) -> None:
        self.rules, self.recipe = TextRules.of(member), VectorRecipe.of(member)
        self.graph = open_graph(parts.content("networks.onnx"))
        self.bulk = open_graph(parts.content("bulk.onnx")) if "bulk.onnx" in parts else self.graph
        self.inputs = [found.name for found in self.graph.get_inputs()]
        self.tuned = {word: row for row, word in enumerate(parts.json("tuned_words.json"), 1)}

    def logits(self, texts: Texts) -> np.ndarray:
        make = BatchMaker(texts.embedded(self.rules, self.recipe))
        corpus = make.features.corpus
        if self.tuned:
            make.tuned_rows = np.array([self.tuned.get(word, 0) for word in corpus.vocabulary])

        def read(rows: np.ndarray) -> np.ndarray:
            batch = make(rows)
            feed = batch._asdict()
            for over in {"sentences", "texts", "documents"}.intersection(self.inputs):
                items = np.arange(len(batch.sentences)) if over == "documents" else batch.words
                feed[over] = padded(items, feed[over])
            graph = self.bulk if len(batch.words) > BULK_TOKENS else self.graph
            return graph.run(None, {name: feed[name] for name in self.inputs})[0]

        words, starts = np.diff(corpus.sentence_offsets), corpus.document_offsets
        return in_like_groups(read, np.diff(starts), np.maximum.reduceat(words, starts[:-1]))


def distinct_pairs(owners: np.ndarray, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each owner's items once, in the owners' order. Item -1 is left out."""
    return np.divmod(np.unique((owners << 32 | items)[items >= 0]), 2**32)


def summed(table: np.ndarray, owners: np.ndarray, items: np.ndarray, size: int) -> np.ndarray:
    """For each of `size` owners, the sum of its distinct items' rows."""
    owners, items = distinct_pairs(owners, items)
    sums, starts = np.zeros((size, *table.shape[1:])), np.flatnonzero(np.diff(owners, prepend=-1))
    sums[owners[starts]] = np.add.reduceat(table[items].astype(np.float32), starts)
    return sums


class LinearModels:
    """A table is (features, models, outputs + 1): each weight times the IDF, then its square."""

    def __init__(self, member: Member, parts: PartReader) -> None:
        self.rules, self.bias = TextRules.of(member), parts.array("bias.npy")
        self.terms, self.term_table = parts.array("terms.npy"), parts.array("terms-table.npy")
        self.grams, self.gram_table = parts.array("grams.npy"), parts.array("grams-table.npy")

    def logits(self, texts: Texts) -> np.ndarray:
        hashed = hashed_words(texts, self.rules)
        gram_rows = columns_of(hashed.grams, self.grams)

        def read(rows: np.ndarray) -> np.ndarray:
            tokens, offsets, terms = hashed.select(rows)
            owners, (words, places) = segment_ids(np.diff(offsets)), np.unique_inverse(tokens)
            grams, counts = ragged_take(hashed.gram_offsets, words)
            of_words = summed(self.gram_table, segment_ids(counts), gram_rows[grams], len(words))
            blocks = (
                summed(self.term_table, owners.repeat(2), columns_of(terms, self.terms), len(rows)),
                summed(of_words, owners, places, len(rows)),
            )
            scaled = (sums[..., :-1] / np.sqrt(np.maximum(sums[..., -1:], 1)) for sums in blocks)
            return sum(scaled, self.bias).swapaxes(0, 1)

        lengths = np.diff(hashed.corpus.token_offsets())
        return in_like_groups(read, np.ones_like(lengths), lengths)


class Encoders:
    """A graph for each fold and seed, and their tokeniser."""

    def __init__(self, member: Member, parts: PartReader) -> None:
        if not find_spec("tokenizers"):
            raise InputError("This model holds a transformer. Run `pip install tokenizers`.")
        from tokenizers import Tokenizer

        about, self.rules = parts.json("encoders.json"), TextRules.of(member)
        self.tokenizer = Tokenizer.from_buffer(parts.content("tokenizer.json"))
        self.graphs = [open_graph(parts.content(name)) for name in about["graphs"]]
        self.padding, limit = about["padding"], (self.tokenizer.truncation or {})["max_length"]
        self.most_chars = LONGEST_TOKEN * limit

    def logits(self, texts: Texts) -> np.ndarray:
        whole = packed_strings(texts, self.rules).take(np.arange(len(texts.strings)))
        strings = (text[: self.most_chars] for text in whole)
        # One by one, as a batch would start threads that a fork leaves behind.
        encoded = [self.tokenizer.encode(text).ids or [self.padding] for text in strings]
        ids, lengths = np.concatenate(encoded), np.array(list(map(len, encoded)))
        offsets = offsets_of(lengths)

        def read(rows: np.ndarray) -> np.ndarray:
            places, own = ragged_take(offsets, rows)
            feed = {"ids": padded(ids[places], own, self.padding)}
            feed["mask"] = padded(np.ones_like(places), own, 0)
            return np.stack([graph.run(None, feed)[0] for graph in self.graphs])

        return in_like_groups(read, np.ones_like(lengths), lengths)


MEMBER_KINDS: dict[str, type[Networks | LinearModels | Encoders]] = {
    "networks": Networks,
    "linear": LinearModels,
    "encoders": Encoders,
}
