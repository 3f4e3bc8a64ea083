"""The Hierarchical Attention Network, its optional branches, and its flat reference model."""

from typing import Any, NamedTuple

import numpy as np

from quora_han.config.settings import Settings
from quora_han.model.backend import keras, tf
from quora_han.model.batches import COUNT_FEATURES, Batch
from quora_han.model.layers import BiRnn, NgramCnn, Pool, VectorCorrection, built_dense


class Outputs(NamedTuple):
    logits: Any  # (documents,)
    word_attention: Any  # (tokens,), or None for a model without attention
    sentence_attention: Any  # (sentences,), likewise


class Network(keras.layers.Layer):
    """Batch -> Outputs. With a `noise_seed` of two integers it applies dropout."""

    def __init__(self, settings: Settings, dim: int, path: str) -> None:
        super().__init__(name=settings.model)
        self.settings = settings
        cell, units, states = settings.cell, settings.units, 2 * settings.units
        attention = (settings.attention_units, settings.attention_activation)
        stages: list[Any] = []

        def add(layer: Any) -> Any:
            stages.append(layer)
            return layer

        if settings.tuned_words:
            add(VectorCorrection(settings.tuned_words, settings.tuned_rank, dim, "correction"))
        add(BiRnn(cell, dim, units, path, "word_states"))
        if settings.model == "flat":
            width = add(NgramCnn(states, (1,), settings.cnn_filters, "state_cnn")).width
        else:
            width = add(Pool(settings.pooling, states, *attention, "word_attention")).width
            add(BiRnn(cell, width, units, path, "sentence_states"))
            width = add(Pool(settings.pooling, states, *attention, "sentence_attention")).width
        width += COUNT_FEATURES * settings.count_features
        if settings.cnn != "none":
            cnn = add(NgramCnn(dim, settings.cnn_widths, settings.cnn_filters, "word_cnn"))
            width += cnn.width
            if settings.cnn == "hierarchical":
                add(NgramCnn(cnn.width, settings.cnn_widths, settings.cnn_filters, "sentence_cnn"))
        add(built_dense(width, 1, "classification"))
        self.stages = {layer.name: layer for layer in stages}
        self.built = True
        self.unset = self.arrays()

    def call(self, batch: Batch, noise_seed: Any = None) -> Outputs:
        settings, stages, training = self.settings, self.stages, noise_seed is not None

        def noise(rate: Any, shape: Any, salt: int) -> Any:
            draws = tf.random.stateless_uniform(
                shape, noise_seed + tf.constant([salt, 0], tf.int64)
            )
            return tf.cast(draws >= rate, tf.float32) * (1 / (1 - rate))

        with tf.name_scope("inputs"):
            table, words = batch.vectors, batch.words
            if settings.tuned_words:
                table = stages["correction"](table, batch.tuned_rows)
            if training and settings.spatial_dropout:
                # Each document loses its own channels, so its words can no longer share rows.
                shape = [tf.size(batch.texts.lengths), table.shape[1]]
                kept = tf.gather(noise(settings.spatial_dropout, shape, 3), batch.texts.owner)
                table, words = tf.gather(table, words) * kept, tf.range(tf.size(words))

        word_attention = sentence_attention = None
        with tf.name_scope("gather"):
            # Sentences lie in document order, so the roll-up needs only their row numbers.
            sentence_rows = tf.range(tf.size(batch.sentences.lengths))
        if settings.model == "flat":
            states = stages["word_states"](table, words, batch.texts, training=training)
            features = [stages["state_cnn"](states, tf.range(tf.size(words)), batch.texts)]
        else:
            states = stages["word_states"](table, words, batch.sentences, training=training)
            sentences, word_attention = stages["word_attention"](states, batch.sentences)
            in_context = stages["sentence_states"](
                sentences, sentence_rows, batch.documents, training=training
            )
            document, sentence_attention = stages["sentence_attention"](in_context, batch.documents)
            features = [document]

        if settings.cnn == "document":
            features.append(stages["word_cnn"](table, words, batch.texts))
        elif settings.cnn == "hierarchical":
            phrases = stages["word_cnn"](table, words, batch.sentences)
            features.append(stages["sentence_cnn"](phrases, sentence_rows, batch.documents))
        joined = tf.concat(features, 1)
        if training and settings.dropout:
            joined *= noise(settings.dropout, tf.shape(joined), 4)
        if settings.count_features:
            joined = tf.concat([joined, batch.counts], 1)
        return Outputs(stages["classification"](joined)[:, 0], word_attention, sentence_attention)

    def named_weights(self) -> dict[str, Any]:
        """The weights under names of our own, which stay put when Keras changes its paths."""
        named: dict[str, Any] = {}
        for name, layer in self.stages.items():
            parts = layer.directions if isinstance(layer, BiRnn) else [layer]
            for part in parts:
                prefix = name if part is layer else f"{name}.{part.name}"
                named |= {f"{prefix}.{weight.name}": weight for weight in part.weights}
        return named

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: weight.numpy() for name, weight in self.named_weights().items()}

    def assign(self, arrays: dict[str, np.ndarray]) -> None:
        for name, weight in self.named_weights().items():
            weight.assign(arrays[name])

    def initialise(self, random: np.random.Generator) -> None:
        """Draw Keras' default weights from `random`, so one traced network serves many jobs."""
        fresh = dict(self.unset)  # Biases start the same every time.
        for name, value in self.unset.items():
            if name.endswith("recurrent_kernel"):
                basis, triangle = np.linalg.qr(random.normal(size=value.shape[::-1]))
                fresh[name] = (basis * np.sign(np.diag(triangle))).T.astype(np.float32)
            elif name.endswith(("kernel", "context")):
                limit = np.sqrt(6 / sum(value.shape))
                fresh[name] = random.uniform(-limit, limit, value.shape).astype(np.float32)
        self.assign(fresh)
