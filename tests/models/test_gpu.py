"""The GPU's compute paths, as far as they can be tested without a GPU."""

import numpy as np
import pandas as pd
import pytest
from conftest import tiny_member, tiny_settings
from hypothesis import given
from hypothesis import strategies as st

import quora_han
from benchmarks.gpu_step import count_copies, keras_sees_a_gpu, step_graph, steps_for_each_word
from quora_han import RunError
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.sample import SAMPLE
from quora_han.data.corpus import build_corpus
from quora_han.data.text_rules import TextRules
from quora_han.models.neural import backend
from quora_han.models.neural.backend import tf
from quora_han.models.neural.engine import ForwardPass, GraphSpec, Trainer
from quora_han.models.neural.probe import tensorflow_gpu_fault
from quora_han.models.neural.recurrent import LENGTH_GROUPS, padded_order
from quora_han.tasks.binary import Binary


@pytest.fixture
def pretend_gpu(monkeypatch):
    """The GPU's paths are taken, and run on the CPU."""
    monkeypatch.setattr(backend, "has_gpu", lambda: True)
    monkeypatch.setattr(backend, "FAILED_PATHS", {})


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["standard", "bilstm"])
def test_a_step_uses_cudnn_and_nothing_comes_back_from_the_gpu(preset):
    member = resolve_member("", quora_han.load_settings(preset, units=4), DataShape(10**6), {})
    assert count_copies(step_graph(GraphSpec(member, Binary(), 6, "mixed"))) == (0, 3)


def test_the_count_sees_a_copy_in_each_direction():
    def careless(values, rows):
        values.shape.assert_has_rank(2)
        total.assign_add(tf.reduce_sum(tf.gather(values, tf.cast(rows * 2, tf.int32) + 1)))

    total = tf.Variable(0.0)
    signature = (tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64))
    assert count_copies(tf.function(careless).get_concrete_function(*signature).graph) == (1, 3)


def test_prediction_uses_cudnn_first(pretend_gpu):
    assert backend.compute_paths(mixed_precision=False) == ["cudnn", "plain", "packed"]
    with keras_sees_a_gpu():
        graph = ForwardPass(GraphSpec(tiny_member(), Binary(), 6, "cudnn")).traced_forward.graph
    assert any(operation.type.startswith("CudnnRNN") for operation in graph.get_operations())


def test_groups_of_like_length_cut_the_padding():
    texts = pd.read_csv(SAMPLE / "train.csv").question_text.tolist()
    corpus = build_corpus(texts, TextRules.of(quora_han.load_settings()))
    assert steps_for_each_word(corpus, "texts", LENGTH_GROUPS["texts"]) < 1.3
    assert steps_for_each_word(corpus, "texts", 1) > 2


@given(st.lists(st.integers(1, 9), min_size=1, max_size=20), st.integers(1, 5))
def test_each_item_lands_once_on_each_side_and_no_group_is_empty(lengths, groups):
    rows = np.arange(sum(lengths))
    order = padded_order(np.array(lengths), rows, groups)
    assert len(order) == 2 * (groups + 1)
    for slots, *parts in (order[: groups + 1], order[groups + 1 :]):
        assert all(part.size for part in parts)
        assert (np.concatenate(parts, axis=None)[slots] == rows).all()


@pytest.mark.parametrize(
    ("broken", "tried"),
    [
        ({"mixed"}, ["mixed", "cudnn", "cudnn"]),
        ({"mixed", "cudnn"}, ["mixed", "cudnn", "plain", "plain"]),
        ({"mixed", "cudnn", "plain"}, ["mixed", "cudnn", "plain", "packed", "packed"]),
    ],
)
def test_the_fallback_goes_step_by_step_and_is_remembered(pretend_gpu, broken, tried):
    def work(path):
        seen.append(path)
        if path in broken:
            raise tf.errors.InternalError(None, None, "CUDNN_STATUS_BAD_PARAM")

    seen = []
    for _ in range(2):
        backend.on_best_path(True, work)
    assert seen == tried


def test_a_fault_on_every_path_is_not_blamed_on_any(pretend_gpu):
    with pytest.raises(ZeroDivisionError):
        backend.on_best_path(True, lambda path: 1 / 0)
    assert backend.on_best_path(True, str) == "mixed"


@pytest.mark.parametrize(
    "error",
    [
        RunError("nan"),
        tf.errors.ResourceExhaustedError(None, None, ""),
        tf.errors.InternalError(None, None, "Failed copying: Dst tensor is not initialized."),
    ],
)
def test_a_fit_that_diverges_or_is_too_large_is_not_repeated_on_the_cpu(pretend_gpu, error):
    def work(path):
        seen.append(path)
        raise error

    seen = []
    with pytest.raises(type(error)):
        backend.on_best_path(True, work)
    assert seen == ["mixed", "cudnn", "plain"] and not backend.FAILED_PATHS


def test_beside_a_gpu_the_cpus_path_is_pinned_to_the_cpu(pretend_gpu):
    def device_on(path):
        with backend.execution_for(path):
            return backend.eager_context.context().device_name

    assert device_on("packed").endswith("CPU:0") and device_on("cudnn") == ""


def test_prefetching_keeps_the_order():
    assert list(backend.prefetch(lambda number: number * 2, range(4), "cudnn")) == [0, 2, 4, 6]
    assert list(backend.prefetch(str, [], "cudnn")) == []


@pytest.mark.slow
@pytest.mark.slowest
def test_the_gpus_paths_train_like_the_cpus(tmp_path, tiny_run, pretend_gpu, monkeypatch):
    mixed = quora_han.train(SAMPLE, tmp_path / "mixed", tiny_settings())
    assert tensorflow_gpu_fault.__wrapped__() == "" and not backend.FAILED_PATHS
    assert {job["device"] for job in mixed.metrics["jobs"]} == {"GPU (mixed)"}
    np.testing.assert_allclose(mixed.oof().probability, tiny_run.oof().probability, atol=0.02)

    def step(trainer, *arguments, real=Trainer.step):
        if trainer.spec.path == "mixed":
            raise tf.errors.InternalError(None, None, "CUDNN_STATUS_BAD_PARAM")
        return real(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", step)
    full = quora_han.train(SAMPLE, tmp_path / "full", tiny_settings())
    assert {job["device"] for job in full.metrics["jobs"]} == {"GPU (cudnn)"}
    assert (full.path / "train.log").read_text().count("CUDNN_STATUS_BAD_PARAM") == 1
    np.testing.assert_allclose(full.oof().probability, tiny_run.oof().probability, atol=1e-3)


@pytest.mark.slow
def test_a_step_that_overflows_in_float16_changes_no_weight_and_lowers_the_scale():
    spec = GraphSpec(tiny_member(model="flat"), Binary(), 6, "mixed")
    trainer = Trainer(spec)
    batch = spec.example_batch()._replace(vectors=np.ones((2, 6), np.float32))
    before = trainer.network.weight_values()
    step_inputs = trainer.pack(batch, np.ones((1, 1)), (0, 0))
    trainer.loss_scale.assign(2.0**60)
    trainer.step(step_inputs, 0.1)
    assert float(trainer.loss_scale) == 2.0**59
    after = trainer.network.weight_values()
    assert all((before[name] == after[name]).all() for name in after)
