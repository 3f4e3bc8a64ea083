"""A batch without padding: its own distinct vectors, and indices that say what belongs where."""

from typing import Any, NamedTuple

import numpy as np

from quora_han.data.corpus import Corpus, places_in_runs

COUNT_FEATURES = 5


class Runs(NamedTuple):
    """How items laid end to end form runs: words into sentences, or sentences into documents.

    Packed order lists the first item of every run, longest run first, then every second item,
    and so on. Row 0 of `slots` and `packed` reads the runs forward, and row 1 backward.
    """

    lengths: Any  # (runs,)
    owner: Any  # (items,) the run of each item
    place: Any  # (items,) its place in that run
    step_sizes: Any  # (longest,) how many runs reach each step
    slots: Any  # (2, items) where each item stands in packed order
    packed: Any  # (2, items) the item that stands at each slot


class Batch(NamedTuple):
    vectors: Any  # (distinct words, dim)
    tuned_rows: Any  # (distinct words,) each one's row in the trainable correction, or 0
    words: Any  # (tokens,) into `vectors`
    sentences: Runs  # tokens into sentences
    documents: Runs  # sentences into documents
    texts: Runs  # tokens straight into documents
    counts: Any  # (documents, COUNT_FEATURES)


def runs_of(lengths: np.ndarray) -> Runs:
    owner = np.repeat(np.arange(len(lengths)), lengths)
    place = places_in_runs(lengths)
    rank = np.argsort(np.argsort(-lengths, kind="stable"))
    step_sizes = np.bincount(place)
    steps = np.stack([place, lengths[owner] - 1 - place])
    slots = (np.cumsum(step_sizes) - step_sizes)[steps] + rank[owner]
    packed = np.empty_like(slots)
    packed[0, slots[0]] = packed[1, slots[1]] = np.arange(len(owner))
    return Runs(
        *(part.astype(np.int32) for part in (lengths, owner, place, step_sizes, slots, packed))
    )


class BatchMaker:
    """Cuts batches from a corpus. `vectors` has one row for each word of its vocabulary."""

    def __init__(self, corpus: Corpus, vectors: np.ndarray, tuned_words: list[str]) -> None:
        self.corpus = corpus
        self.vectors = np.asarray(vectors)  # A plain view indexes faster than a memmap.
        words = corpus.vocabulary
        rows = {word: row for row, word in enumerate(tuned_words, 1)}
        self.tuned_rows = np.array([rows.get(word, 0) for word in words], np.int32)
        self.word_traits = np.array(
            [(word[:1].isupper(), word.isupper() and len(word) > 1) for word in words], bool
        )

    def __call__(self, documents: np.ndarray) -> Batch:
        tokens, word_counts, sentence_counts = self.corpus.select(documents)
        distinct, words = np.unique(tokens, return_inverse=True)
        texts = runs_of(np.add.reduceat(word_counts, np.cumsum(sentence_counts) - sentence_counts))
        return Batch(
            vectors=self.vectors[distinct],
            tuned_rows=self.tuned_rows[distinct],
            words=words.astype(np.int32),
            sentences=runs_of(word_counts),
            documents=runs_of(sentence_counts),
            texts=texts,
            counts=self.counts(tokens, texts, sentence_counts),
        )

    def counts(self, tokens: np.ndarray, texts: Runs, sentence_counts: np.ndarray) -> np.ndarray:
        """Length, sentences, and the shares of capitalised, shouted and repeated words.

        The scales are constants, so nothing is fitted to the data.
        """
        size = len(self.tuned_rows)
        capitals, shouts = (np.bincount(texts.owner, trait) for trait in self.word_traits[tokens].T)
        pairs = np.sort(texts.owner.astype(np.int64) * size + tokens)
        repeats = np.bincount(pairs // size, np.diff(pairs, prepend=-1) == 0)
        shares = [4 * amount / texts.lengths for amount in (capitals, shouts, repeats)]
        sizes = [np.log(texts.lengths / 12), np.log(sentence_counts)]
        return np.stack(sizes + shares, axis=1).astype(np.float32)
