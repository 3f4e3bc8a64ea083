"""The kinds of member in an exported model: networks, linear models, encoders and tables.

Each is made from its settings and its parts of the file, and gives logits as (models, rows,
outputs), with a model for each fold and seed.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np

from quora_han.core.process import core_count
from quora_han.core.ragged import offsets_of, ragged_take, segment_ids
from quora_han.core.settings import Member
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_lookup import VectorRecipe
from quora_han.models.dense_layer import layer_logits
from quora_han.models.features import (
    LONGEST_TOKEN,
    Batch,
    BatchMaker,
    HashedWords,
    Texts,
    columns_of,
    packed_strings,
    word_encoder,
)
from quora_han.models.onnx_session import open_graph
from quora_han.models.row_features import row_encodings, row_words
from quora_han.models.sentence_encoder import EncoderChoice, open_tokenizer
from quora_han.models.table import TablePredictor, side_table
from quora_han.serving.file import PartReader

# The most tokens in a group of rows, padding included. A larger group shares more of its words,
# but outgrows the CPU's cache.
GROUP_TOKENS = 2500
BULK_TOKENS = 200  # A group with more tokens than this goes to the networks' bulk graph.
SMALL_TABLE_BYTES = 16_000_000
ALLOCATOR_BLOCK_BYTES = 31 << 20  # Just under the 32 MiB up to which glibc adapts; see below.

# Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise each group
# would return its memory to the system, and pay to fault it in again. The block is never touched.
np.empty(ALLOCATOR_BLOCK_BYTES, np.uint8)


class Networks:
    """A member's networks over word vectors, with every fold and seed in one ONNX graph.

    The file may have a second graph of the same networks, which is quicker for many tokens.
    """

    def __init__(self, member: Member, parts: PartReader) -> None:
        self.reading = TextRules.of(member), VectorRecipe.of(member), word_encoder(member)
        self.graph = open_graph(parts.content("networks.onnx"))
        self.bulk = open_graph(parts.content("bulk.onnx")) if "bulk.onnx" in parts else self.graph
        self.input_names = [graph_input.name for graph_input in self.graph.get_inputs()]
        # The words whose vectors were fine-tuned. Row 0 of the corrections is for all others.
        self.tuned_row_of = {
            word: row for row, word in enumerate(parts.json("tuned_words.json"), start=1)
        }

    def logits(self, texts: Texts) -> np.ndarray:
        """The logits of `texts`, as (models, rows, outputs)."""
        make_batch = BatchMaker(texts.embedded_by(*self.reading))
        corpus = make_batch.features.corpus
        # Given the tuned words, BatchMaker would index them all again on every call.
        if self.tuned_row_of:
            tuned_rows = [self.tuned_row_of.get(word, 0) for word in corpus.vocabulary]
            make_batch.tuned_rows = np.array(tuned_rows)

        def logits_of(rows: np.ndarray) -> np.ndarray:
            batch = make_batch(rows)
            graph = self.bulk if len(batch.words) > BULK_TOKENS else self.graph
            return graph.run(None, self.graph_inputs(batch))[0]

        sentence_counts = np.diff(corpus.document_offsets)
        sentence_lengths = np.diff(corpus.sentence_offsets)
        longest_sentences = np.maximum.reduceat(sentence_lengths, corpus.document_offsets[:-1])
        by_row = make_batch.features.by_row
        heights, widths = by_row(sentence_counts).sum(axis=1), by_row(longest_sentences).max(axis=1)
        return logits_by_group(logits_of, heights, widths)

    def graph_inputs(self, batch: Batch) -> dict[str, np.ndarray]:
        """The batch's fields that the graph takes, with a padded table in place of any lengths."""
        inputs = {}
        for name in self.input_names:
            values = getattr(batch, name)
            if name in ("sentences", "texts"):  # A row of words for each.
                values = padded(batch.words, lengths=values)
            elif name == "documents":  # A row of sentence numbers for each.
                values = padded(np.arange(len(batch.sentences)), lengths=values)
            inputs[name] = values
        return inputs


class LinearModels:
    """A member's TF-IDF models, over two blocks of features: terms and character n-grams.

    A term is a word or a pair of words. A block has its features' sorted hashes, and a table of
    (features, models, outputs + 1): each weight times the feature's IDF, and last the IDF squared.
    So one sum over a text's features gives both its dot products and its squared length.
    """

    def __init__(self, member: Member, parts: PartReader) -> None:
        self.rules = TextRules.of(member)
        self.bias = parts.array("bias.npy")  # (models, outputs)
        self.terms = parts.array("terms.npy")
        self.term_table = widened_if_small(parts.array("terms-table.npy"))
        self.grams = parts.array("grams.npy")
        self.gram_table = widened_if_small(parts.array("grams-table.npy"))
        # The weights (models, figures, outputs) of a pair's likeness, or of a text's size.
        self.figures = parts.array("figures.npy") if "figures.npy" in parts else None

    def logits(self, texts: Texts) -> np.ndarray:
        """The logits of `texts`, as (models, rows, outputs)."""
        hashed = row_words(texts, self.rules, self.figures is not None)
        logits = self.lone_logits(hashed) if len(texts.rows) == 1 else self.bulk_logits(hashed)
        return logits if self.figures is None else logits + hashed.figures @ self.figures

    def bulk_logits(self, hashed: HashedWords) -> np.ndarray:
        """The bias plus the terms' and the n-grams' part, as (models, rows, outputs)."""
        gram_features = columns_of(hashed.grams, self.grams)

        def logits_of(rows: np.ndarray) -> np.ndarray:
            tokens, offsets, terms = hashed.select(rows)
            text_of_token = segment_ids(np.diff(offsets))
            # Each token brings two terms: itself, and its pair with the token before it.
            term_features = columns_of(terms, self.terms)
            term_sums = sum_rows(self.term_table, text_of_token.repeat(2), term_features, len(rows))

            # The n-grams are summed once for each distinct word, and the words for each text.
            words, word_of_token = np.unique_inverse(tokens)
            grams, gram_counts = ragged_take(hashed.gram_offsets, words)
            word_of_gram = segment_ids(gram_counts)
            word_sums = sum_rows(self.gram_table, word_of_gram, gram_features[grams], len(words))
            gram_sums = sum_rows(word_sums, text_of_token, word_of_token, len(rows))

            logits = self.bias + normalised(term_sums) + normalised(gram_sums)
            return logits.swapaxes(0, 1)

        lengths = np.diff(hashed.corpus.token_offsets())
        return logits_by_group(logits_of, np.ones_like(lengths), lengths)

    def lone_logits(self, hashed: HashedWords) -> np.ndarray:
        """The same for a single row, in a third of the time."""
        tokens, _, terms = hashed.select(np.zeros(1, int))
        grams, offsets = hashed.grams.tolist(), hashed.gram_offsets.tolist()
        grams_by_word = (set(grams[offsets[at] : offsets[at + 1]]) for at in set(tokens.tolist()))
        term_sums = sum_known(self.term_table, self.terms, set(terms.ravel().tolist()))
        gram_sums = sum_known(self.gram_table, self.grams, chain.from_iterable(grams_by_word))
        return (self.bias + normalised(term_sums) + normalised(gram_sums))[:, None]


def widened_if_small(table: np.ndarray) -> np.ndarray:
    """The table in float32 if that costs little memory. numpy is slow to convert from float16."""
    return table.astype(np.float32, copy=False) if table.nbytes < SMALL_TABLE_BYTES else table


def sum_known(table: np.ndarray, features: np.ndarray, hashes: Iterable[int]) -> np.ndarray:
    """The sum of the table's rows for those `hashes` that are among its sorted `features`."""
    wanted = np.fromiter(hashes, features.dtype)
    first = features.searchsorted(wanted)
    is_known = features.searchsorted(wanted, side="right") > first
    return table[first[is_known]].sum(axis=0, dtype=np.float32).astype(float)


def sum_rows(table: np.ndarray, owners: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` owners, the sum of its distinct rows of `table`, as (count, ...).

    `owners[i]` has the row `rows[i]`. Row -1 is a feature that the table lacks, and adds nothing.
    """
    # With each pair packed into one integer, a single call sorts by owner and drops the repeats.
    pairs = np.unique(((owners << 32) | rows)[rows >= 0])
    owners, rows = np.divmod(pairs, 1 << 32)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))  # Where each owner's rows begin.
    sums = np.zeros((count, *table.shape[1:]))
    sums[owners[starts]] = np.add.reduceat(table[rows].astype(np.float32), starts)
    return sums


def normalised(sums: np.ndarray) -> np.ndarray:
    """Divide dot products by the text's length: (rows, models, outputs + 1) -> (..., outputs)."""
    dot_products = sums[..., :-1]
    squared_lengths = sums[..., -1:]
    # The floor keeps a text without any known feature from dividing by zero.
    return dot_products / np.sqrt(np.maximum(squared_lengths, 1))


class FrozenLayers:
    """A member's linear layers over a frozen encoder, which the model's file holds apart."""

    def __init__(self, member: Member, parts: PartReader) -> None:
        self.rules = TextRules.of(member)
        self.encoder = EncoderChoice.of(member)
        self.weights = parts.array("weights.npy")  # (models, width + 1, outputs); the bias is last.

    def logits(self, texts: Texts) -> np.ndarray:
        """The logits of `texts`, as (models, rows, outputs)."""
        matrix = row_encodings(texts, self.rules, self.encoder)
        return layer_logits(matrix, np.arange(len(texts.rows)), self.weights)


class Tables:
    """A member's models of the side columns."""

    def __init__(self, member: Member, parts: PartReader) -> None:
        self.models = [
            TablePredictor(coding, parts.array(f"{number}.npy"))
            for number, coding in enumerate(parts.json("codings.json"))
        ]

    def logits(self, texts: Texts) -> np.ndarray:
        """The logits of `texts`, as (models, rows, outputs)."""
        rows = np.arange(len(texts.rows))
        return np.stack([model.logits(side_table(texts), rows) for model in self.models])


class Encoders:
    """A member's fine-tuned transformers: a graph for each fold and seed, and their tokeniser."""

    def __init__(self, member: Member, parts: PartReader) -> None:
        description = parts.json("encoders.json")
        self.rules = TextRules.of(member)
        tokenizer = parts.json("tokenizer.json")
        self.tokenizer = open_tokenizer(tokenizer)
        self.graphs = [open_graph(parts.content(name)) for name in description["graphs"]]
        self.reads_types = any(one.name == "types" for one in self.graphs[0].get_inputs())
        self.padding_id = description["padding"]
        # Text past this would be tokenised only to be cut off.
        self.max_chars = LONGEST_TOKEN * tokenizer["truncation"]["max_length"]

    def logits(self, texts: Texts) -> np.ndarray:
        """The logits of `texts`, as (models, rows, outputs)."""
        strings = packed_strings(texts, self.rules).take(np.arange(len(texts.rows)), self.max_chars)
        # They are encoded one by one, as `encode_batch` starts threads that a fork would lack.
        encoded = [self.tokenizer.encode(*own) for own in strings]
        # A text without tokens gets a padding token, so that no row is empty.
        ids = np.concatenate([one.ids or [self.padding_id] for one in encoded])
        types = np.concatenate([one.type_ids or [0] for one in encoded])
        lengths = np.array([len(one.ids) or 1 for one in encoded])
        offsets = offsets_of(lengths)

        def logits_of(rows: np.ndarray) -> np.ndarray:
            positions, row_lengths = ragged_take(offsets, rows)
            inputs = {
                "ids": padded(ids[positions], row_lengths, filler=self.padding_id),
                "mask": padded(np.ones_like(positions), row_lengths, filler=0),
            }
            if self.reads_types:
                inputs["types"] = padded(types[positions], row_lengths, filler=0)
            return np.stack([graph.run(None, inputs)[0] for graph in self.graphs])

        return logits_by_group(logits_of, np.ones_like(lengths), lengths)


# By the `kind` that the file's header gives each member.
MEMBER_KINDS: dict[str, type[Networks | LinearModels | FrozenLayers | Tables | Encoders]] = {
    "networks": Networks,
    "linear": LinearModels,
    "frozen": FrozenLayers,
    "table": Tables,
    "encoders": Encoders,
}


def logits_by_group(
    logits_of: Callable[[np.ndarray], np.ndarray], heights: np.ndarray, widths: np.ndarray
) -> np.ndarray:
    """Score rows in groups of a similar shape on all cores, and return (models, rows, outputs).

    `logits_of` scores an array of row numbers. Once padded, row i is a table of `heights[i]`
    sequences by `widths[i]` tokens, so grouping similar rows wastes little on padding.
    """
    if len(widths) == 1:
        return logits_of(np.zeros(1, int))

    order = np.lexsort([widths, heights])  # By height, and then by width.
    groups = np.split(order, group_starts(heights[order].tolist(), widths[order].tolist()))
    threads = min(core_count(), len(groups))
    if threads > 1:
        with ThreadPoolExecutor(threads) as pool:
            logits = list(pool.map(logits_of, groups))
    else:
        logits = [logits_of(group) for group in groups]
    return np.concatenate(logits, axis=1)[:, np.argsort(order)]


def group_starts(heights: list[int], widths: list[int]) -> list[int]:
    """Where each group after the first begins, when each takes rows up to `GROUP_TOKENS`."""
    starts = []
    group_height = group_width = 0
    for row, (height, width) in enumerate(zip(heights, widths, strict=True)):
        group_height += height
        group_width = max(group_width, width)
        if row > 0 and group_height * group_width > GROUP_TOKENS:
            starts.append(row)
            group_height = height
            group_width = width
    return starts


def padded(items: np.ndarray, lengths: np.ndarray, filler: int = -1) -> np.ndarray:
    """Lay sequences that are end to end in `items` out as (sequences, the greatest length)."""
    present = np.arange(lengths.max()) < lengths[:, None]
    table = np.full(present.shape, filler, np.int64)
    table[present] = items
    return table
