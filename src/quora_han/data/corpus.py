"""Tokenises many texts into a corpus: flat arrays of token ids, with offsets for the structure.

Flat arrays are small, quick to cut into batches, and can be shared between processes as memmaps.

A chunk is what lies between two spaces, such as `isn't.`. The same chunks come again and again,
so the text rules run in Python only once for each distinct one, and the rest is array work:

1. `ChunkIndex` turns texts into chunk ids.
2. `Tokeniser` turns chunk ids into token ids and sentence ends.
3. `apply_limits` finds the sentences, and cuts what passes `max_words` or `max_sentences`.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np

from quora_han.core.config import DataShape
from quora_han.core.logs import progress_bar
from quora_han.core.ragged import offsets_of, positions_within, ragged_take
from quora_han.data.prose import DOCUMENT_BREAK, FILLER
from quora_han.data.text_rules import (
    FEWEST_AUTO_SENTENCES,
    FEWEST_AUTO_WORDS,
    MATH_OPEN,
    MOST_AUTO_SENTENCES,
    TextRules,
    edited,
    mask_math,
    split_chunk,
)

BLOCK_DOCUMENTS = 20_000  # Texts that are tokenised together. It bounds the temporary arrays.
LOOKUP_DOCUMENTS = 400  # Texts that are looked up together. So few stay in the CPU's cache.

BREAK_CHUNK = 0  # The chunk id of DOCUMENT_BREAK.
EMPTY_TOKEN = 0  # The token id that stands in for a text without words.
SENTENCE_END = -1  # Stands among token ids where a sentence ends.

SLOT_BITS = 17  # The hash table has 2**17 slots of 24 bytes, which is 3 MiB.
KEY_BYTES = 16  # How much of a chunk a slot holds: two 64-bit integers.
HASH_MULTIPLIER = 0x61C8864680B583EB  # 2**64 over the golden ratio squared, to spread the keys.
# BYTE_MASKS[n] keeps the first n bytes of a little-endian 64-bit integer, and zeroes the others.
BYTE_MASKS = np.array([256**size - 1 for size in range(9)], np.uint64).view(np.int64)

MEASURED_TEXTS = 2000  # The most texts that are tokenised to choose the `auto` limits.
# The share that a limit may cut off the average text. Each text counts once, however long it is,
# so that one huge text moves no limit.
TOLERATED_CUT = 0.005


@dataclass
class Corpus:
    """Documents of sentences of token ids. None is empty: a text without words holds id 0.

    The texts `Why not? Go` and `Go`, without punctuation, give:

        vocabulary        ["", "Why", "not", "Go"]
        tokens            [1, 2, 3, 3]
        sentence_offsets  [0, 2, 3, 4]
        document_offsets  [0, 2, 3]
    """

    vocabulary: list[str]  # The token of each id.
    tokens: np.ndarray  # (tokens,)
    sentence_offsets: np.ndarray  # (sentences + 1,), into `tokens`.
    document_offsets: np.ndarray  # (documents + 1,), into the sentences.
    cut_tokens: int = 0  # How many tokens the limits cut off.

    def __len__(self) -> int:
        """The number of documents."""
        return len(self.document_offsets) - 1

    def cut_share(self) -> float:
        """The share of all tokens that the limits cut off."""
        return self.cut_tokens / (len(self.tokens) + self.cut_tokens)

    def token_offsets(self) -> np.ndarray:
        """Where each document starts in `tokens`, and where the last one ends: (documents + 1,)."""
        return self.sentence_offsets[self.document_offsets]

    def select(self, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The chosen documents, end to end.

        Returns their token ids (tokens,), the words in each sentence (sentences,) and the
        sentences in each document (documents,).
        """
        sentences, sentence_counts = ragged_take(self.document_offsets, documents)
        places, word_counts = ragged_take(self.sentence_offsets, sentences)
        return self.tokens[places], word_counts, sentence_counts


class ChunkIndex:
    """Numbers the distinct chunks, in the order in which they first appear.

    The dict `ids` holds every chunk and is always right. But to ask it, a chunk must be sliced
    out as a Python object and hashed, and that is slow when it is done for every word.
    So a hash table in a numpy array stands in front of it, as a cache:

    - A chunk's key is its first 16 bytes, padded with zeros, read as two integers. numpy reads
      the keys of many chunks at once, straight from the bytes of the text.
    - A key hashes to one slot. A slot holds three integers: the key and the id of the chunk
      that was last stored there.
    - If the slot has the chunk's key, it is a hit, and the slot gives the id. Common words
      nearly always hit, so most chunks never become Python objects.
    - Otherwise it is a miss: the dict gives the id, and the chunk takes over the slot. That is
      all that happens on a collision, too. Two chunks that share a slot evict each other, which
      costs time but never gives a wrong id.

    A hit is exact. No word holds a zero byte, so a key that ends in padding spells out its whole
    chunk. A chunk of 16 bytes or more has no padding, and always counts as a miss. An unused
    slot is all zeros, which is the right key and id for DOCUMENT_BREAK, and for nothing else.
    """

    def __init__(self, slot_bits: int) -> None:
        self.slot_bits = slot_bits
        self.slots = np.zeros((2**slot_bits, 3), np.int64)
        # Asking for a chunk that is not there gives it the next id.
        self.ids = defaultdict(count(1).__next__, {DOCUMENT_BREAK.encode(): BREAK_CHUNK})

    def look_up(self, text: str) -> np.ndarray:
        """The id of each of the text's chunks: (chunks,)."""
        # The spaces give every chunk two edges, and leave room to read a whole key at the end.
        content = f" {text}{' ' * KEY_BYTES}".encode(errors="surrogatepass")
        starts, sizes = find_chunks(content)
        head, tail = chunk_keys(content, starts, sizes)

        # The product wraps round, and its top bits choose the slot. They are signed, and numpy
        # counts a negative index from the end, so they reach every slot.
        slots = ((head + tail * 31) * HASH_MULTIPLIER) >> (64 - self.slot_bits)
        stored_head, stored_tail, ids = self.slots.take(slots, axis=0).T
        is_miss = (stored_head != head) | (stored_tail != tail) | (sizes >= KEY_BYTES)

        misses = np.flatnonzero(is_miss)
        spans = zip(starts[misses].tolist(), sizes[misses].tolist(), strict=True)
        ids[misses] = [self.ids[content[start : start + size]] for start, size in spans]
        self.slots[slots[misses]] = np.stack([head[misses], tail[misses], ids[misses]], axis=1)
        return ids


def find_chunks(content: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's start and size in bytes, both (chunks,). `content` has a space at each end."""
    is_space = np.frombuffer(content, np.uint8) == ord(" ")
    edges = np.flatnonzero(np.diff(is_space)) + 1
    starts = edges[::2]
    ends = edges[1::2]
    return starts, ends - starts


def chunk_keys(
    content: bytes, starts: np.ndarray, sizes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each chunk's first eight bytes and its next eight, as integers padded with zeros."""
    # With a stride of one byte the integers overlap: windows[n] is content[n : n + 8], uncopied.
    windows = np.ndarray(len(content) - 7, "<i8", content, strides=1)
    head = windows[starts] & BYTE_MASKS.take(sizes, mode="clip")
    tail = windows[starts + 8] & BYTE_MASKS.take(sizes - 8, mode="clip")
    return head, tail


class Tokeniser:
    """Turns texts into codes, and remembers the codes of each distinct chunk.

    A code is a token id or SENTENCE_END. Those of chunk `n` are
    `codes[offsets[n] : offsets[n + 1]]`.
    """

    def __init__(self, rules: TextRules, slot_bits: int) -> None:
        self.rules = rules
        self.editors = rules.editors()
        self.chunks = ChunkIndex(slot_bits)
        # Asking for a token that is not there gives it the next id.
        self.token_ids = defaultdict(count(1).__next__, {"": EMPTY_TOKEN})
        # The first chunk is the break between documents, which ends a sentence.
        self.codes = np.array([SENTENCE_END], np.int32)
        self.offsets = np.array([0, 1])

    def encode(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The codes of all the texts end to end, and the text that each came from: (codes,)."""
        parts = []
        for start in range(0, max(len(texts), 1), LOOKUP_DOCUMENTS):
            joined = self.join_and_edit(texts[start : start + LOOKUP_DOCUMENTS])
            parts.append(self.chunks.look_up(joined))
        chunk_ids = np.concatenate(parts)
        self.split_new_chunks()
        places, code_counts = ragged_take(self.offsets, chunk_ids)
        documents = np.cumsum(chunk_ids == BREAK_CHUNK, dtype=np.int32)
        return self.codes[places], np.repeat(documents, code_counts)

    def join_and_edit(self, texts: Sequence[str]) -> str:
        """The texts as one edited string, with a document break after each."""
        if self.rules.normalize:
            texts = [mask_math(text) if MATH_OPEN in text else text for text in texts]
        # The rules drop both of these control characters, so the swap changes no token.
        parts = [text.replace(DOCUMENT_BREAK, FILLER) for text in texts]
        joined = f" {DOCUMENT_BREAK} ".join([*parts, ""])
        for editor in self.editors:
            joined = edited(joined, editor)
        return joined

    def split_new_chunks(self) -> None:
        """Apply the text rules to the chunks that have no codes yet, and store their codes."""
        codes = []
        ends = []
        known_chunks = len(self.offsets) - 1
        for chunk in islice(self.chunks.ids, known_chunks, None):
            if chunk.isalnum():  # Most are one word of ASCII letters, which no rule changes.
                codes.append(self.token_ids[chunk.decode()])
            else:
                codes += self.codes_of(chunk.decode(errors="surrogatepass"))
            ends.append(len(codes))
        self.offsets = np.concatenate([self.offsets, len(self.codes) + np.array(ends, np.int64)])
        self.codes = np.concatenate([self.codes, np.array(codes, np.int32)])

    def codes_of(self, chunk: str) -> list[int]:
        """One chunk's codes, by the text rules."""
        codes = []
        for part in chunk.split():  # `find_chunks` leaves in tabs, line breaks and rarer spaces.
            for token in split_chunk(part, self.rules):
                if token.text:
                    codes.append(self.token_ids[token.text])
                if token.closes:
                    codes.append(SENTENCE_END)
        return codes


def apply_limits(
    codes: np.ndarray, documents: np.ndarray, document_count: int, rules: TextRules
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the output of `Tokeniser.encode` into sentences, and cut what passes the limits.

    Returns token ids (tokens,), the words in each sentence (sentences,) and the sentences in
    each document (documents,).
    """
    is_token = codes != SENTENCE_END
    follows_end = np.concatenate([[True], ~is_token])[:-1]
    tokens = codes[is_token]
    starts = np.flatnonzero(follows_end[is_token])  # Of each sentence, in `tokens`.
    if rules.prose:  # A long sentence goes on as a new one.
        parts = parts_needed(np.diff(starts, append=len(tokens)), rules.max_words)
        starts = np.repeat(starts, parts) + positions_within(parts) * rules.max_words
    word_counts = np.diff(starts, append=len(tokens))
    sentence_counts = np.bincount(documents[is_token][starts], minlength=document_count)

    is_kept = positions_within(sentence_counts) < rules.max_sentences
    kept_words = np.where(is_kept, np.minimum(word_counts, rules.max_words), 0)
    tokens = tokens[positions_within(word_counts) < np.repeat(kept_words, word_counts)]
    return tokens, kept_words[is_kept], np.minimum(sentence_counts, rules.max_sentences)


def parts_needed(word_counts: np.ndarray, max_words: int) -> np.ndarray:
    """Into how many parts of at most `max_words` each sentence falls: (sentences,)."""
    return (word_counts + max_words - 1) // max_words


def fill_empty_documents(
    tokens: np.ndarray, word_counts: np.ndarray, sentence_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same three arrays, with one sentence of EMPTY_TOKEN in each document that had none."""
    sentence_places = offsets_of(sentence_counts)[:-1][sentence_counts == 0]
    token_places = offsets_of(word_counts)[sentence_places]
    return (
        np.insert(tokens, token_places, EMPTY_TOKEN),
        np.insert(word_counts, sentence_places, 1),
        np.maximum(sentence_counts, 1),
    )


def build_corpus(texts: Sequence[str], rules: TextRules) -> Corpus:
    """Tokenise the texts, and cut each to the limits of the rules."""
    # The hash table is filled after a look-up, so a single look-up would gain nothing from it.
    slot_bits = SLOT_BITS if len(texts) > LOOKUP_DOCUMENTS else 1
    tokeniser = Tokeniser(rules, slot_bits)
    starts: Iterable[int] = range(0, max(len(texts), 1), BLOCK_DOCUMENTS)
    if len(texts) > BLOCK_DOCUMENTS:
        starts = progress_bar("tokenise", None, iterable=starts, delay=1)

    blocks = []
    cut_tokens = 0
    for start in starts:
        block = texts[start : start + BLOCK_DOCUMENTS]
        codes, documents = tokeniser.encode(block)
        tokens, word_counts, sentence_counts = apply_limits(codes, documents, len(block), rules)
        cut_tokens += int(np.count_nonzero(codes != SENTENCE_END)) - len(tokens)
        blocks.append(fill_empty_documents(tokens, word_counts, sentence_counts))

    tokens, word_counts, sentence_counts = map(np.concatenate, zip(*blocks, strict=True))
    return Corpus(
        vocabulary=list(tokeniser.token_ids),
        tokens=tokens,
        sentence_offsets=offsets_of(word_counts),
        document_offsets=offsets_of(sentence_counts),
        cut_tokens=cut_tokens,
    )


def shape_of(texts: Sequence[str], rules: TextRules, rows: int, outputs: int) -> DataShape:
    """Measure an even sample of the texts, and choose the length limits that suit them.

    Each limit starts at its smallest and doubles until it cuts hardly anything. `rows` and
    `outputs` are only passed on.
    """
    step = len(texts) // MEASURED_TEXTS + 1
    corpus = build_corpus(texts[::step], rules)
    word_counts = np.diff(corpus.sentence_offsets)  # (sentences,)
    sentence_counts = np.diff(corpus.document_offsets)  # (documents,)
    token_counts = np.diff(corpus.token_offsets())  # (documents,)

    max_words = FEWEST_AUTO_WORDS
    document_sizes = np.repeat(token_counts, sentence_counts)  # Of each sentence's document.
    tolerated = TOLERATED_CUT * len(corpus)
    while (np.maximum(word_counts - max_words, 0) / document_sizes).sum() > tolerated:
        max_words *= 2

    if rules.prose:  # Each part of a long sentence counts as a sentence.
        parts = parts_needed(word_counts, max_words)
        sentence_counts = np.add.reduceat(parts, corpus.document_offsets[:-1])
        sentence_counts = np.minimum(sentence_counts, MOST_AUTO_SENTENCES)
    max_sentences = FEWEST_AUTO_SENTENCES
    while np.maximum(1 - max_sentences / sentence_counts, 0).mean() > TOLERATED_CUT:
        max_sentences *= 2
    return DataShape(rows, outputs, float(token_counts.mean()), max_words, max_sentences)
