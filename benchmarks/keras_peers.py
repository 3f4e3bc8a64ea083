"""The HAN as a competent competitor writes it in plain Keras, with TensorFlow's own defaults.

Run as a program, it does one timed piece of work and prints its seconds as JSON.
"""

import json
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from sklearn.model_selection import StratifiedKFold

from benchmarks.timing import timed
from quora_han import load_settings
from quora_han.base.ragged import places_within
from quora_han.settings.combine import DataShape, resolve_member
from quora_han.settings.settings import Member
from quora_han.text.corpus import Corpus, build_corpus
from quora_han.text.rules import TextRules
from quora_han.vectors.store import open_store

FOLDS, BATCH, TEXTBOOK_SHAPE, TEXTBOOK_STEPS = 4, 512, (3, 40), 25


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


def frozen(vectors: np.ndarray) -> Any:
    return layers.Embedding(*vectors.shape, weights=[vectors], trainable=False)


def textbook_han(settings: Member, vectors: np.ndarray) -> keras.Model:
    words = keras.Input(TEXTBOOK_SHAPE[1:], dtype="int32")
    states = recurrent(settings)(frozen(vectors)(words), mask=words > 0)
    encoder = keras.Model(words, Pooling(settings)(states, words > 0))
    document = keras.Input(TEXTBOOK_SHAPE, dtype="int32")
    keep = ops.any(document > 0, -1)
    states = recurrent(settings)(layers.TimeDistributed(encoder)(document), mask=keep)
    return keras.Model(document, layers.Dense(1, "sigmoid")(Pooling(settings)(states, keep)))


class BucketedHan(keras.Model):
    """Takes (batch, sentences, words) of any size, and flattens the sentences itself.

    It is spared the count features, which can only make it faster.
    """

    def __init__(self, settings: Member, vectors: np.ndarray) -> None:
        super().__init__()
        self.embed, self.noise = frozen(vectors), layers.SpatialDropout1D(settings.spatial_dropout)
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


def padded(corpus: Corpus, rows: np.ndarray, shape: tuple[int, int] | None = None) -> np.ndarray:
    tokens, word_counts, sentence_counts = corpus.select(rows)
    height, width = shape or (sentence_counts.max(), word_counts.max())
    document = np.repeat(np.repeat(np.arange(len(rows)), sentence_counts), word_counts)
    sentence = np.repeat(places_within(sentence_counts), word_counts)
    word = places_within(word_counts)
    fits = (sentence < height) & (word < width)
    ids = np.zeros((len(rows), height, width), np.int32)
    ids[document[fits], sentence[fits], word[fits]] = tokens[fits]
    return ids


def buckets(corpus: Corpus, rows: np.ndarray, labels: np.ndarray) -> Any:
    """Batches of like sentence count and length, in random order, prefetched."""
    import tensorflow as tf

    longest = np.maximum.reduceat(np.diff(corpus.sentence_offsets), corpus.document_offsets[:-1])
    rows = rows[np.lexsort((longest[rows], np.diff(corpus.document_offsets)[rows]))]
    groups = np.split(rows, range(BATCH, len(rows), BATCH))
    order = np.random.default_rng(0).permutation(len(groups))
    signature = tf.TensorSpec([None] * 3, tf.int32), tf.TensorSpec([None], tf.int8)
    batches = tf.data.Dataset.from_generator(
        lambda: ((padded(corpus, groups[i]), labels[groups[i]]) for i in order),
        output_signature=signature,
    )
    return batches.apply(tf.data.experimental.assert_cardinality(len(groups))).prefetch(2)


def compiled(model: keras.Model) -> keras.Model:
    model.compile("adam", "binary_crossentropy")
    return model


def textbook_seconds(settings: Member, corpus: Corpus, vectors: np.ndarray, labels: Any) -> dict:
    """Time some steps, and give what the rest of the cross-validation would add."""
    rows = np.arange(BATCH * TEXTBOOK_STEPS)
    ids, model = padded(corpus, rows, TEXTBOOK_SHAPE), compiled(textbook_han(settings, vectors))
    options = {"batch_size": BATCH, "verbose": 0}
    model.fit(ids[:BATCH], labels[:BATCH], **options)
    model.predict(ids[:BATCH], **options)
    fit = timed(lambda: model.fit(ids, labels[rows], **options))
    predict = timed(lambda: model.predict(ids, **options))
    whole = len(corpus) / len(rows) * ((FOLDS - 1) * fit + predict)
    return {"untimed_rest": whole - fit - predict}


def main(work: str, preset: str, folder: str, store: str) -> dict:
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
    if work == "textbook":
        return textbook_seconds(settings, corpus, vectors, labels)
    if work == "predict":
        model, rows = compiled(BucketedHan(settings, vectors)), np.arange(len(corpus))
        model.predict(buckets(corpus, rows[:5000], labels), verbose=0)
        seconds = timed(lambda: model.predict(buckets(prepare()[0], rows, labels), verbose=0))
        return {"seconds": seconds}
    for train, held_out in StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(
        labels, labels
    ):
        model = compiled(BucketedHan(settings, vectors))
        weights = {0: 1.0, 1: settings.positive_weight}
        model.fit(buckets(corpus, train, labels), class_weight=weights, verbose=0)
        model.predict(buckets(corpus, held_out, labels), verbose=0)
    return {}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
