"""The network against the paper's equations, and the fast path against Keras' own layers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quora_han.config.settings import Settings
from quora_han.data.corpus import Corpus, build_corpus, offsets_of
from quora_han.data.text import TextRules
from quora_han.model.backend import tf
from quora_han.model.batches import BatchMaker, runs_of
from quora_han.model.engine import Engine, prefetched
from quora_han.model.layers import NgramCnn
from quora_han.model.network import Network

DIM, WORDS = 6, 30
VECTORS = np.random.default_rng(0).normal(size=(WORDS, DIM)).astype(np.float32)
VECTORS[0] = 0
DOCUMENTS = [[[1, 2, 3], [4]], [[5]], [[6, 7, 8, 9, 2, 2, 1], [3, 3], [10, 11, 12]], [[0]]]
EVERYTHING = {
    "pooling": "attention+max",
    "cnn": "hierarchical",
    "cnn_filters": 3,
    "tuned_words": 4,
    "tuned_rank": 2,
}
VARIANTS = [EVERYTHING, {"cell": "lstm", "cnn": "document"}, {"model": "flat", "cell": "lstm"}]


def maker(documents):
    sentences = [sentence for document in documents for sentence in document]
    corpus = Corpus(
        ["", *(f"w{number}" for number in range(1, WORDS))],
        np.concatenate(sentences),
        offsets_of(np.array([len(sentence) for sentence in sentences])),
        offsets_of(np.array([len(document) for document in documents])),
    )
    return BatchMaker(corpus, VECTORS, ["w2", "w5"])


def batch_of(documents):
    return maker(documents)(np.arange(len(documents)))


def small(**overrides):
    return Settings(units=4, attention_units=5, **overrides)


def randomise(network):
    """Biases too, which training would start at zero."""
    random = np.random.default_rng(1)
    network.assign({k: random.normal(0, 0.5, v.shape) for k, v in network.arrays().items()})
    return network


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def paper_rnn(inputs, weights, prefix, cell):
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


def paper_level(inputs, weights, level, chosen):
    forward = paper_rnn(inputs, weights, f"{level}_states.forward", chosen.cell)
    backward = paper_rnn(inputs[::-1], weights, f"{level}_states.backward", chosen.cell)[::-1]
    h = np.hstack([forward, backward])
    if chosen.pooling != "attention":
        return getattr(h, chosen.pooling)(axis=0), None
    u = h @ weights[f"{level}_attention.kernel"] + weights[f"{level}_attention.bias"]
    u = np.tanh(u) if chosen.attention_activation == "tanh" else np.maximum(u, 0)
    alpha = np.exp(u @ weights[f"{level}_attention.context"][:, 0])
    return alpha @ h / alpha.sum(), alpha / alpha.sum()


def paper_han(document, weights, chosen):
    read = [paper_level(VECTORS[sentence], weights, "word", chosen) for sentence in document]
    vector, attention = paper_level(np.array([v for v, _ in read]), weights, "sentence", chosen)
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
    chosen = small(**overrides)
    network = randomise(Network(chosen, DIM, path))
    outputs = network(batch_of(DOCUMENTS))
    expected = [paper_han(document, network.arrays(), chosen) for document in DOCUMENTS]
    np.testing.assert_allclose(outputs.logits, [logit for logit, _, _ in expected], atol=1e-5)
    if chosen.pooling == "attention":
        words = np.concatenate([alpha for _, alphas, _ in expected for alpha in alphas])
        np.testing.assert_allclose(outputs.word_attention, words, atol=1e-5)
        sentences = np.concatenate([attention for _, _, attention in expected])
        np.testing.assert_allclose(outputs.sentence_attention, sentences, atol=1e-5)


def loss_and_gradients(engine, batch):
    labels = tf.constant(np.arange(len(batch.counts)) % 2, tf.float32)
    weights = engine.network.named_weights()
    with tf.GradientTape() as tape:
        loss = engine.loss(tf.nest.map_structure(tf.constant, batch), labels, np.array([1, 2]))
    found = tape.gradient(loss, list(weights.values()))
    return loss, dict(zip(weights, map(tf.convert_to_tensor, found), strict=True))


@pytest.mark.parametrize("overrides", VARIANTS)
def test_packed_path_matches_keras_layers_in_loss_and_gradients(overrides):
    engines = [Engine(small(**overrides), DIM, path) for path in ("packed", "plain")]
    for engine in engines:
        randomise(engine.network)
    (loss, fast), (plain_loss, plain) = (
        loss_and_gradients(e, batch_of(DOCUMENTS)) for e in engines
    )
    np.testing.assert_allclose(loss, plain_loss, atol=1e-5)
    for name, gradient in plain.items():
        np.testing.assert_allclose(fast[name], gradient, atol=1e-5, err_msg=name)


def test_written_out_gradients_match_finite_differences():
    engine = Engine(small(**EVERYTHING), DIM, "packed")
    start, batch = randomise(engine.network).arrays(), batch_of(DOCUMENTS)
    _, gradients = loss_and_gradients(engine, batch)
    for name in ("word_cnn.kernel", "word_states.forward.kernel", "correction.codes"):
        norm = np.linalg.norm(gradients[name])
        losses = []
        for step in (-2e-3, 2e-3):
            engine.network.assign(start | {name: start[name] + step * gradients[name] / norm})
            losses.append(float(loss_and_gradients(engine, batch)[0]))
        assert (losses[1] - losses[0]) / 4e-3 == pytest.approx(norm, rel=0.03), name


@pytest.mark.parametrize("path", ["packed", "plain"])
@pytest.mark.parametrize("overrides", VARIANTS)
def test_a_question_scores_the_same_alone_and_beside_longer_ones(overrides, path):
    network = randomise(Network(small(**overrides), DIM, path))
    alone = [network(batch_of([document])).logits[0] for document in DOCUMENTS]
    crowded = network(batch_of([[list(range(1, 16))] * 4, *DOCUMENTS[::-1]]))
    np.testing.assert_allclose(crowded.logits[:0:-1], alone, atol=1e-5)


def test_padding_gets_no_attention():
    batch = batch_of(DOCUMENTS)
    outputs = randomise(Network(small(), DIM, "plain"))(batch)
    # The real items hold all of it, although this path pads them.
    np.testing.assert_allclose(np.bincount(batch.sentences.owner, outputs.word_attention), 1, 1e-6)
    np.testing.assert_allclose(
        np.bincount(batch.documents.owner, outputs.sentence_attention), 1, 1e-6
    )


@pytest.mark.parametrize("path", ["packed", "plain"])
def test_questions_without_words_give_finite_loss_and_gradients(path):
    chosen = small(**EVERYTHING)
    corpus = build_corpus(["", "?!...", "  "], TextRules.of(chosen))
    batch = BatchMaker(corpus, VECTORS[:1], [])(np.arange(3))
    assert batch.sentences.lengths.tolist() == [1, 1, 1]  # cuDNN never meets an empty row.
    loss, gradients = loss_and_gradients(Engine(chosen, DIM, path), batch)
    assert np.isfinite(loss)
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.fixture(scope="module")
def traced():
    engine = Engine(small(), DIM, "packed")
    randomise(engine.network)
    return engine


sentences = st.lists(st.integers(1, WORDS - 1), min_size=1, max_size=5)


@settings(max_examples=25)
@given(st.lists(st.lists(sentences, min_size=1, max_size=12), min_size=1, max_size=6), st.randoms())
def test_roll_up_keeps_documents_in_step(traced, documents, random):
    rows = np.array(random.sample(range(len(documents)), len(documents)))
    weights, make = traced.network.arrays(), maker(documents)
    expected = [paper_han(documents[row], weights, traced.settings)[0] for row in rows]
    np.testing.assert_allclose(traced.outputs(make(rows)).logits, expected, atol=1e-5)
    np.testing.assert_allclose(traced.logits(make, rows), expected, atol=1e-5)


def test_cnn_reads_only_its_own_run_and_padding_never_wins():
    cnn = NgramCnn(1, (1, 4), 1, "cnn")
    cnn.kernel.assign(np.array([[1, 1, 10, 100, 1000]], np.float32))
    cnn.bias.assign([5000, 5000])
    table = np.array([[-1], [-2], [3]], np.float32)
    pooled = cnn(table, np.arange(3, dtype=np.int32), runs_of(np.array([2, 1])))
    # A window of padding alone would score 0, and so beat both real windows of the first run.
    np.testing.assert_allclose(pooled - 5000, [[-1, -2], [3, 3]])


def test_fine_tuning_moves_only_the_chosen_words():
    network = randomise(Network(small(tuned_words=2), DIM, "packed"))
    batch = batch_of([[[1, 2, 3, 5]]])
    tuned = network.stages["correction"](batch.vectors, batch.tuned_rows)
    assert (np.abs(tuned - batch.vectors).sum(axis=1) > 0).tolist() == [False, True, False, True]


def test_recurrent_layers_meet_cudnns_conditions():
    for cell in ("gru", "lstm"):
        for layer in Network(small(cell=cell), DIM, "mixed").stages["word_states"].directions:
            config = layer.get_config()
            assert (config["activation"], config["recurrent_activation"]) == ("tanh", "sigmoid")
            assert config["use_bias"] and config.get("reset_after", True)
            assert not config["unroll"] and not config["recurrent_dropout"]
            assert layer.compute_dtype == "float16" and layer.variable_dtype == "float32"


def test_prefetching_keeps_the_order():
    assert list(prefetched(lambda number: number * 2, range(4))) == [0, 2, 4, 6]
