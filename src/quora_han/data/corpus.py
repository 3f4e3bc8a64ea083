"""A corpus as flat arrays: small, quick to cut into batches, and shared through memmaps.

How long the texts are, and the length limits that suit them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import count, islice

import numpy as np

from quora_han.core.config import DataShape
from quora_han.core.logs import progress_bar
from quora_han.core.ragged import offsets_of, positions_within, ragged_take
from quora_han.data.text_rules import (
    LONGEST_AUTO,
    MATH_OPEN,
    SHORTEST_AUTO,
    TextRules,
    edited,
    mask_math,
    split_chunk,
)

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
        starts = np.repeat(starts, parts) + positions_within(parts) * rules.max_words
    word_counts = np.diff(starts, append=len(tokens))
    sentence_counts = np.bincount(owners[is_token][starts], minlength=documents)

    kept = positions_within(sentence_counts) < rules.max_sentences
    allowed = np.minimum(word_counts, rules.max_words) * kept
    tokens = tokens[positions_within(word_counts) < np.repeat(allowed, word_counts)]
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
