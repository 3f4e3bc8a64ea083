"""The network against the paper's equations, and the fast path against Keras' own layers."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from conftest import tiny_member
from hypothesis import given, settings
from hypothesis import strategies as st

from quora_han.core.ragged import offsets_of
from quora_han.data.corpus import Corpus, build_corpus
from quora_han.data.text_rules import TextRules
from quora_han.models.features import BatchMaker, EmbeddedCorpus
from quora_han.models.neural import engine, recurrent
from quora_han.models.neural.backend import tf
from quora_han.models.neural.engine import GraphSpec, InputLayout, Trainer
from quora_han.models.neural.fit import NetworkPredictor
from quora_han.models.neural.layers import NgramCnn
from quora_han.models.neural.recurrent import packed_order, padded_order, padded_widths
from quora_han.tasks.binary import Binary

DIM = 6
WORDS = 30
VECTORS = np.random.default_rng(0).normal(size=(WORDS, DIM)).astype(np.float32)
VECTORS[0] = 0
# Documents of sentences of token ids. The last is a text without words.
DOCUMENTS = [[[1, 2, 3], [4]], [[5]], [[6, 7, 8, 9, 2, 2, 1], [3, 3], [10, 11, 12]], [[0]]]
EVERYTHING = {
    "pooling": "attention+max",
    "cnn": "hierarchical",
    "cnn_filters": 3,
    "tuned_words": 4,
    "tuned_rank": 2,
}
VARIANTS = [
    EVERYTHING,
    {"cell": "lstm", "cnn": "document", "spatial_dropout": 0.2},
    {"model": "flat", "cell": "lstm"},
]


def embedded(documents):
    """These documents as a corpus over VECTORS, in which token n is the word "wn"."""
    sentences = [sentence for document in documents for sentence in document]
    corpus = Corpus(
        ["", *(f"w{number}" for number in range(1, WORDS))],
        np.concatenate(sentences),
        offsets_of(np.array([len(sentence) for sentence in sentences])),
        offsets_of(np.array([len(document) for document in documents])),
    )
    return EmbeddedCorpus(corpus, VECTORS, np.ones(WORDS, bool), np.zeros((WORDS, 2), bool))


def batch_of(documents):
    """These documents as one batch, with tokens 2 and 5 as the tuned words."""
    return BatchMaker(embedded(documents), ["w2", "w5"])(np.arange(len(documents)))


def small(**overrides):
    return tiny_member(units=4, attention_units=5, **overrides)


def assign(network, arrays):
    for name, weight in network.named_weights().items():
        weight.assign(arrays[name])


def randomise(network):
    """Give every weight a random value, even the biases, which training would start at zero."""
    random = np.random.default_rng(1)
    for weight in network.named_weights().values():
        weight.assign(random.normal(0, 0.5, weight.shape))
    return network


def network_for(member, path):
    return randomise(GraphSpec(member, Binary(), DIM, path).build_network())


def outputs_of(network, batch):
    """Each document's logit, followed by any attention on the words and on the sentences."""
    arrays = network.batch_arrays(batch, training=False)
    layout = InputLayout(arrays, DIM, network.compute_path)
    vectors, tensors, _ = layout.split(layout.join(batch.vectors, arrays).as_tensors())
    logits, *attention = network(vectors, tensors)
    return logits[:, 0], *attention


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def paper_rnn(inputs, weights, prefix, cell):
    """One direction over one sequence, in plain numpy: (steps, dim) -> (steps, units)."""
    kernel, recurrent, bias = (
        weights[f"{prefix}.{n}"] for n in ("kernel", "recurrent_kernel", "bias")
    )
    h = c = np.zeros(len(recurrent))
    states = []
    for x in inputs:
        if cell == "gru":
            xz, xr, xh = np.split(x @ kernel + bias[0], 3)
            hz, hr, hh = np.split(h @ recurrent + bias[1], 3)
            z = 1 - sigmoid(xz + hz)  # Keras stores the gate that keeps; the paper's replaces.
            h = (1 - z) * h + z * np.tanh(xh + sigmoid(xr + hr) * hh)
        else:
            i, f, g, o = np.split(x @ kernel + h @ recurrent + bias, 4)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        states.append(h)
    return np.array(states)


def paper_level(inputs, weights, level, member):
    """The "word" or "sentence" level over one sequence: its pooled vector and its attention."""
    forward = paper_rnn(inputs, weights, f"{level}_states.forward", member.cell)
    backward = paper_rnn(inputs[::-1], weights, f"{level}_states.backward", member.cell)[::-1]
    h = np.hstack([forward, backward])
    if member.pooling != "attention":
        return getattr(h, member.pooling)(axis=0), None
    u = h @ weights[f"{level}_attention.kernel"] + weights[f"{level}_attention.bias"]
    u = np.tanh(u) if member.attention_activation == "tanh" else np.maximum(u, 0)
    alpha = np.exp(u @ weights[f"{level}_attention.context"][:, 0])
    return alpha @ h / alpha.sum(), alpha / alpha.sum()


def paper_han(document, weights, member):
    """One document's logit, its attention on each sentence's words, and that on its sentences."""
    read = [paper_level(VECTORS[sentence], weights, "word", member) for sentence in document]
    vector, attention = paper_level(np.array([v for v, _ in read]), weights, "sentence", member)
    logit = vector @ weights["classification.kernel"][:, 0] + weights["classification.bias"][0]
    return logit, [alpha for _, alpha in read], attention


@pytest.mark.parametrize("path", ["packed", "plain"])
@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"attention_activation": "tanh"},
        {"cell": "lstm"},
        {"pooling": "mean"},
        {"pooling": "max"},
    ],
)
def test_forward_pass_follows_the_paper(overrides, path):
    member = small(**overrides)
    network = network_for(member, path)
    outputs = outputs_of(network, batch_of(DOCUMENTS))
    expected = [paper_han(document, network.weight_values(), member) for document in DOCUMENTS]
    np.testing.assert_allclose(outputs[0], [logit for logit, _, _ in expected], atol=1e-5)
    if member.pooling == "attention":
        words = np.concatenate([alpha for _, alphas, _ in expected for alpha in alphas])
        np.testing.assert_allclose(outputs[1], words, atol=1e-5)
        sentences = np.concatenate([attention for _, _, attention in expected])
        np.testing.assert_allclose(outputs[2], sentences, atol=1e-5)


def trainer_for(member, path):
    trainer = Trainer(GraphSpec(member, Binary(), DIM, path))
    randomise(trainer.network)
    return trainer


def loss_and_gradients(trainer, batch):
    step_inputs = trainer.pack(batch, np.c_[np.arange(len(batch.counts)) % 2], (1, 2))
    weights = trainer.network.named_weights()
    with tf.GradientTape() as tape:
        loss = trainer.loss(*trainer.layout.split(step_inputs.as_tensors()))
    found = tape.gradient(loss, list(weights.values()))
    return loss, dict(zip(weights, map(tf.convert_to_tensor, found), strict=True))


@pytest.fixture
def untraced(monkeypatch):
    """Skip the seconds of tracing, for a test that calls a trainer's loss directly."""
    monkeypatch.setattr(engine, "trace", lambda function, *_: function)


@pytest.mark.slow
@pytest.mark.parametrize("overrides", VARIANTS)
def test_packed_path_matches_keras_layers_in_loss_and_gradients(overrides, untraced):
    (loss, fast), (plain_loss, plain) = (
        loss_and_gradients(trainer_for(small(**overrides), path), batch_of(DOCUMENTS))
        for path in ("packed", "plain")
    )
    np.testing.assert_allclose(loss, plain_loss, atol=1e-5)
    for name, gradient in plain.items():
        np.testing.assert_allclose(fast[name], gradient, atol=1e-5, err_msg=name)


def test_written_out_gradients_match_finite_differences(untraced):
    trainer = trainer_for(small(**EVERYTHING), "packed")
    start = trainer.network.weight_values()
    batch = batch_of(DOCUMENTS)
    _, gradients = loss_and_gradients(trainer, batch)
    for name in ("word_cnn.kernel", "word_states.forward.kernel", "correction.codes"):
        norm = np.linalg.norm(gradients[name])
        losses = []
        for step in (-2e-3, 2e-3):
            assign(trainer.network, start | {name: start[name] + step * gradients[name] / norm})
            losses.append(float(loss_and_gradients(trainer, batch)[0]))
        assert (losses[1] - losses[0]) / 4e-3 == pytest.approx(norm, rel=0.03), name


@pytest.mark.slow
@pytest.mark.parametrize("path", ["packed", "plain"])
@pytest.mark.parametrize("overrides", VARIANTS)
def test_a_question_scores_the_same_alone_and_beside_longer_ones(overrides, path):
    network = network_for(small(**overrides), path)
    alone = [outputs_of(network, batch_of([document]))[0][0] for document in DOCUMENTS]
    crowded = outputs_of(network, batch_of([[list(range(1, 16))] * 4, *DOCUMENTS[::-1]]))
    np.testing.assert_allclose(crowded[0][:0:-1], alone, atol=1e-5)


def test_padding_gets_no_attention(monkeypatch):
    """Whatever the padded steps hold, every real word keeps the paper's weight."""

    def poisoned(lengths, rows, groups):
        order = padded_order(lengths, rows, 1)
        for slots, group in (order[:2], order[2:]):
            padding = np.setdiff1d(np.arange(group.size), slots)
            assert padding.size
            group.flat[padding] = rows.max() - group.flat[padding]
        return order

    monkeypatch.setattr(recurrent, "padded_order", poisoned)
    network = network_for(small(), "plain")
    _, on_words, on_sentences = outputs_of(network, batch_of(DOCUMENTS))
    expected = [paper_han(document, network.weight_values(), small()) for document in DOCUMENTS]
    words = np.concatenate([alpha for _, alphas, _ in expected for alpha in alphas])
    np.testing.assert_allclose(on_words, words, atol=1e-5)
    np.testing.assert_allclose(on_sentences, np.concatenate([e[2] for e in expected]), atol=1e-5)


@pytest.mark.parametrize("path", ["packed", "plain"])
def test_questions_without_words_give_finite_loss_and_gradients(path, untraced):
    member = small(**EVERYTHING)
    corpus = build_corpus(["", "?!...", "  "], TextRules.of(member))
    batch = BatchMaker(replace(embedded(DOCUMENTS), corpus=corpus))(np.arange(3))
    assert batch.sentences.tolist() == [1, 1, 1]  # cuDNN never meets an empty row.
    loss, gradients = loss_and_gradients(trainer_for(member, path), batch)
    assert np.isfinite(loss)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.fixture(scope="module")
def weights():
    return network_for(small(), "packed").weight_values()


sentences = st.lists(st.integers(1, WORDS - 1), min_size=1, max_size=5)


@settings(max_examples=25)
@given(st.lists(st.lists(sentences, min_size=1, max_size=12), min_size=1, max_size=6), st.randoms())
def test_roll_up_keeps_documents_in_step(weights, documents, random):
    rows = np.array(random.sample(range(len(documents)), len(documents)))
    predictor = NetworkPredictor(small(), Binary(), weights | {"tuned_words": np.array(b"[]")})
    expected = [paper_han(documents[row], weights, small())[0] for row in rows]
    np.testing.assert_allclose(
        predictor.logits(embedded(documents), rows)[:, 0], expected, atol=1e-5
    )


def test_cnn_reads_only_its_own_segment_and_padding_never_wins():
    cnn = NgramCnn("cnn", "texts", 1, (1, 4), 1)
    cnn.kernel.assign(np.array([[1, 1, 10, 100, 1000]], np.float32))
    cnn.bias.assign([5000, 5000])
    table = np.array([[-1], [-2], [3]], np.float32)
    pooled = cnn(table, cnn.indices(batch_of([[[1, 2]], [[3]]])), training=False)
    # A window of padding alone would score 0, and so beat both real windows of the first text.
    np.testing.assert_allclose(pooled - 5000, [[-1, -2], [3, 3]])


def test_fine_tuning_moves_only_the_chosen_words():
    correction = network_for(small(tuned_words=2), "packed").correction
    batch = batch_of([[[1, 2, 3, 5]]])
    tuned = correction(batch.vectors, correction.indices(batch), training=False)
    assert (np.abs(tuned - batch.vectors).sum(axis=1) > 0).tolist() == [False, True, False, True]


def test_a_word_takes_the_dropout_mask_of_the_first_text_that_has_it():
    batch = batch_of([[[1, 2, 2]], [[3], [1, 4]], [[4, 5, 1]]])
    network = network_for(small(spatial_dropout=0.5), "packed")
    arrays = network.batch_arrays(batch, training=True)
    layout = InputLayout(arrays, DIM, "packed")
    step_inputs = layout.join(np.ones_like(batch.vectors), arrays, seed=(0, 2))
    vectors, tensors, seed = layout.split(step_inputs.as_tensors())
    [han] = network.branches
    with mock.patch.object(han, "encode", wraps=han.encode) as encode:
        network(vectors, tensors, seed=seed)
    masks = encode.call_args.args[0].numpy()  # The vectors were all ones before dropout.
    one, two, three, four, five = map(tuple, masks)
    assert one == two and three == four and len({one, three, five}) == 3
    assert set(masks.flat) == {0, 2}


def test_the_examples_in_the_docstrings_are_true():
    lengths = np.array([2, 3, 1])
    letters = np.array(list("abcdef"))
    rows, step_sizes, *_ = packed_order(lengths, np.arange(6))
    assert "".join(letters[rows]) == "cafdbe"
    assert step_sizes.tolist() == [3, 2, 1]
    assert padded_widths(np.array([1, 1, 2, 9]), groups=2).tolist() == [2, 2, 2, 9]
