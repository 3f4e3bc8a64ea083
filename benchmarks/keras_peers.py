"""The peer in plain Keras: the starter kernel's HAN, fed as fast as TensorFlow allows.

As a program: WORK PRESET FOLDER STORE [FOLD...]. WORK is one of:

- `predict`, which prints the seconds from strings to probabilities;
- `warm`, which prints the seconds that training takes for a document, after a warm-up;
- `folds`, which trains for an epoch and predicts on each FOLD, and is timed by its caller.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedKFold

from benchmarks.timing import BATCH, FOLDS, WARM_BATCHES, timed
from kernel.starter import Han
from quora_han import load_settings
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.ragged import positions_within
from quora_han.core.settings import Member
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_store import open_store


def network(settings: Member, vectors: np.ndarray) -> Han:
    """The starter's network at a preset's sizes. It has no count features, which only helps it."""
    return Han(
        vectors,
        units=settings.units,
        attention_units=settings.attention_units,
        attention_activation=settings.attention_activation,
        with_max="max" in settings.pooling,
        cnn_widths=() if settings.cnn == "none" else settings.cnn_widths,
        cnn_filters=settings.cnn_filters,
        spatial_dropout=settings.spatial_dropout,
        dropout=settings.dropout,
    )


def padded(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    """The word ids of these documents, as (documents, sentences, words) with zeros after them."""
    tokens, word_counts, sentence_counts = corpus.select(rows)
    document = np.repeat(np.repeat(np.arange(len(rows)), sentence_counts), word_counts)
    sentence = np.repeat(positions_within(sentence_counts), word_counts)
    ids = np.zeros((len(rows), sentence_counts.max(), word_counts.max()), np.int32)
    ids[document, sentence, positions_within(word_counts)] = tokens
    return ids


def buckets(corpus: Corpus, rows: np.ndarray, labels: np.ndarray, every: int = 1) -> Any:
    """A prefetched dataset of batches of like shape, in random order. It keeps one in `every`."""
    import tensorflow as tf

    longest = np.maximum.reduceat(np.diff(corpus.sentence_offsets), corpus.document_offsets[:-1])
    rows = rows[np.lexsort((longest[rows], np.diff(corpus.document_offsets)[rows]))]
    groups = np.split(rows, range(BATCH, len(rows), BATCH))[every // 2 :: every]
    order = np.random.default_rng(0).permutation(len(groups))
    signature = tf.TensorSpec([None] * 3, tf.int32), tf.TensorSpec([None], tf.int8)
    batches = tf.data.Dataset.from_generator(
        lambda: ((padded(corpus, groups[i]), labels[groups[i]]) for i in order),
        output_signature=signature,
    )
    return batches.apply(tf.data.experimental.assert_cardinality(len(groups))).prefetch(2)


def main(work: str, preset: str, folder: str, store: str, *folds: str) -> None:
    """Do one kind of work, as the module's docstring lists them."""
    table = pd.read_csv(Path(folder) / "train.csv", na_filter=False)
    labels = table["target"].to_numpy(np.int8)
    settings = resolve_member(preset, load_settings(preset), DataShape(len(table)), {})

    def prepare() -> tuple[Corpus, np.ndarray]:
        # The peer gets the product's own tokeniser and store, so that only the models are compared.
        corpus = build_corpus(table["question_text"].tolist(), TextRules.of(settings))
        found = open_store(Path(store)).lookup(corpus.vocabulary)
        return corpus, np.where(found.rows[:, None] < 0, found.unk, found.matrix[found.rows])

    corpus, vectors = prepare()
    rows = np.arange(len(corpus))
    model = network(settings, vectors)
    model.compile("adam", "binary_crossentropy")

    def fit(batches: Any) -> None:
        weights = {0: 1.0, 1: settings.positive_weight}
        model.fit(batches, class_weight=weights, shuffle=False, verbose=0)

    def predict(corpus: Corpus, rows: np.ndarray) -> None:
        model.predict(buckets(corpus, rows, labels), verbose=0)

    if work == "predict":
        predict(corpus, rows[:5000])
        print(timed(lambda: predict(prepare()[0], rows)))
    elif work == "warm":  # On a sample of a whole epoch's buckets, which are padded least.
        batches = buckets(corpus, rows, labels, every=len(rows) // (BATCH * WARM_BATCHES))
        fit(batches)
        print(timed(fit, batches) / (len(batches) * BATCH))
    else:  # One model serves all of a process's folds, so it is traced once, as ours is.
        model(padded(corpus, rows[:1]))
        model.optimizer.build(model.trainable_weights)
        fresh = [(v, v.numpy()) for v in (*model.trainable_weights, *model.optimizer.variables)]
        splits = list(StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(rows, labels))
        for train, held_out in (splits[int(fold)] for fold in folds):
            for variable, value in fresh:
                variable.assign(value)
            fit(buckets(corpus, train, labels))
            predict(corpus, held_out)


if __name__ == "__main__":
    main(*sys.argv[1:])
