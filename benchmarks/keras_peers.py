"""The HAN as a competent competitor writes it in plain Keras.

As a program: WORK PRESET FOLDER STORE [FOLD...]. `predict` prints its seconds, and `warm` those
for a document.
"""

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from sklearn.model_selection import StratifiedKFold

from benchmarks.timing import BATCH, FOLDS, WARM_BATCHES, timed
from quora_han import load_settings
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.ragged import positions_within
from quora_han.core.settings import Member
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_store import open_store


class Pooling(layers.Layer):
    """(batch, steps, dim) and a mask -> attention, with the maximum beside it if asked for."""

    def __init__(self, settings: Member) -> None:
        super().__init__()
        self.project = layers.Dense(settings.attention_units, settings.attention_activation)
        self.score = layers.Dense(1, use_bias=False)
        self.with_max = "max" in settings.pooling

    def call(self, states: Any, keep: Any) -> Any:
        hidden = 1e4 * (ops.cast(keep, "float32")[..., None] - 1)
        pooled = ops.sum(ops.softmax(self.score(self.project(states)) + hidden, 1) * states, 1)
        if self.with_max:
            return ops.concatenate([pooled, ops.max(states + hidden, 1)], -1)
        return pooled


def recurrent(settings: Member) -> Any:
    cell = layers.GRU if settings.cell == "gru" else layers.LSTM
    return layers.Bidirectional(cell(settings.units, return_sequences=True))


class BucketedHan(keras.Model):
    """Takes (batch, sentences, words) of any size, and flattens the sentences itself.

    It is spared the count features, which can only make it faster.
    """

    def __init__(self, settings: Member, vectors: np.ndarray) -> None:
        super().__init__()
        self.embed = layers.Embedding(*vectors.shape, weights=[vectors], trainable=False)
        self.noise = layers.SpatialDropout1D(settings.spatial_dropout)
        self.word_rnn, self.word_pool = recurrent(settings), Pooling(settings)
        self.sentence_rnn, self.sentence_pool = recurrent(settings), Pooling(settings)
        widths = () if settings.cnn == "none" else settings.cnn_widths
        self.convolutions = [layers.Conv1D(settings.cnn_filters, w, padding="same") for w in widths]
        self.dropout, self.classify = layers.Dropout(settings.dropout), layers.Dense(1, "sigmoid")

    def call(self, ids: Any) -> Any:
        batch, sentences, words = ops.shape(ids)
        flat = ops.reshape(ids, (-1, words))
        vectors = self.noise(self.embed(flat))
        pooled = self.word_pool(self.word_rnn(vectors, mask=flat > 0), flat > 0)
        pooled, keep = (
            ops.reshape(pooled, (batch, sentences, pooled.shape[-1])),
            ops.any(ids > 0, -1),
        )
        features = [self.sentence_pool(self.sentence_rnn(pooled, mask=keep), keep)]
        hidden = 1e4 * (ops.cast(flat > 0, "float32")[..., None] - 1)
        for convolve in self.convolutions:
            found = ops.reshape(convolve(vectors) + hidden, (batch, -1, convolve.filters))
            features.append(ops.relu(ops.max(found, 1)))
        return self.classify(self.dropout(ops.concatenate(features, -1)))


def padded(corpus: Corpus, rows: np.ndarray) -> np.ndarray:
    tokens, word_counts, sentence_counts = corpus.select(rows)
    document = np.repeat(np.repeat(np.arange(len(rows)), sentence_counts), word_counts)
    sentence = np.repeat(positions_within(sentence_counts), word_counts)
    ids = np.zeros((len(rows), sentence_counts.max(), word_counts.max()), np.int32)
    ids[document, sentence, positions_within(word_counts)] = tokens
    return ids


def buckets(corpus: Corpus, rows: np.ndarray, labels: np.ndarray, every: int = 1) -> Any:
    """Batches of like sentence count and length, in random order, prefetched."""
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
    # The peers get the product's own tokeniser and store, so that only the models are compared.
    table = pd.read_csv(Path(folder) / "train.csv", na_filter=False)
    settings, labels = (
        resolve_member(preset, load_settings(preset), DataShape(len(table)), {}),
        table["target"].to_numpy(np.int8),
    )

    def prepare() -> tuple[Corpus, np.ndarray]:
        corpus = build_corpus(table["question_text"].tolist(), TextRules.of(settings))
        found = open_store(Path(store)).lookup(corpus.vocabulary)
        return corpus, np.where(found.rows[:, None] < 0, found.unk, found.matrix[found.rows])

    corpus, vectors = prepare()
    model, rows = BucketedHan(settings, vectors), np.arange(len(corpus))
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
        fit(batches := buckets(corpus, rows, labels, len(rows) // (BATCH * WARM_BATCHES)))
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
