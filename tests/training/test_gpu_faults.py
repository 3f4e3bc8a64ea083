"""GPUs that fail as real ones do. Each library is tried on its own, and ends up on the CPU."""

import gc
import os
import re
import weakref
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from conftest import tiny_member, tiny_settings
from fake_kaggle import stand_in_driver

import quora_han
from quora_han import RunError, load_settings
from quora_han.cli.doctor import doctor
from quora_han.core.process import configure_process
from quora_han.core.sample import SAMPLE
from quora_han.models import devices
from quora_han.models.catalog import learner_class
from quora_han.models.devices import PYTORCH, TENSORFLOW, Trial
from quora_han.tasks.binary import Binary
from quora_han.training import workers
from quora_han.training.jobs import Job

NO_LIBDEVICE = "libdevice not found at ./libdevice.10.bc [[{{node Pow}}]] JIT compilation failed."
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


def learner(model):
    member = tiny_member(model=model)
    return learner_class(member)(member, Binary())


def transformer_settings(encoder, **changes):
    return load_settings("transformer", encoder=encoder, folds=2, epochs=1, **changes)


@pytest.mark.parametrize("first", ["han", "transformer"])
@pytest.mark.parametrize(
    ("broken", "on_gpu"),
    [
        ([], ["han", "transformer"]),
        ([TENSORFLOW], ["transformer"]),
        ([PYTORCH], ["han"]),
        ([TENSORFLOW, PYTORCH], []),
    ],
)
def test_each_library_is_tried_and_placed_on_its_own(
    tmp_path, monkeypatch, capsys, first, broken, on_gpu
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(workers, "try_gpu", lambda name: Trial("no" * (name in broken), []))
    learners = {model: learner(model) for model in (first, "han", "transformer", "linear")}
    with workers.local_workers(tmp_path, [*learners.values()] * 5, 4, None) as opened:
        lanes = {
            model: workers.Dispatcher(opened).lane(Job(own, "", 0))
            for model, own in learners.items()
        }
    for model, lane in lanes.items():
        assert {bool(worker.gpu_libraries) for worker in lane} == {model in on_gpu}
    assert len(lanes["linear"]) == (3 if on_gpu else 4)
    log = capsys.readouterr().err
    assert [name for name in (TENSORFLOW, PYTORCH) if f"used by {name}, so" in log] == broken


def crash_as_tensorflow(library):
    """A cuDNN of another version aborts the process that loads it."""
    if library == TENSORFLOW:
        os._exit(134)
    return Trial("", [])


@pytest.mark.slow
def test_a_library_that_crashes_its_worker_leaves_the_gpu_to_the_other(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(workers, "try_gpu", crash_as_tensorflow)
    learners = [learner("han"), learner("transformer"), learner("linear")]
    with workers.local_workers(tmp_path, learners, 2, configure_process) as opened:
        assert [worker.gpu_libraries for worker in opened] == [(PYTORCH,), ()]
    assert "TensorFlow crashed the process" in capsys.readouterr().err


@pytest.fixture
def without_libdevice(monkeypatch):
    """TensorFlow sees a GPU that multiplies matrices, but cannot take an optimiser's step."""
    from quora_han.models.neural import backend, engine, probe

    def step(trainer, *arguments, real=engine.Trainer.step):
        if trainer.spec.path != "packed":
            raise backend.tf.errors.UnknownError(None, None, NO_LIBDEVICE)
        return real(trainer, *arguments)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(backend, "has_gpu", lambda: True)
    monkeypatch.setattr(backend, "FAILED_PATHS", {})
    monkeypatch.setattr(engine.Trainer, "step", step)
    probe.tensorflow_gpu_fault.cache_clear()
    yield
    probe.tensorflow_gpu_fault.cache_clear()


@pytest.mark.slow
@pytest.mark.slowest
def test_without_libdevice_a_thread_trains_on_the_cpu(tmp_path, tiny_run, without_libdevice):
    run = quora_han.train(SAMPLE, tmp_path, tiny_settings(), workers=1)
    assert {job["device"] for job in run.metrics["jobs"]} == {"CPU"}
    log = (run.path / "train.log").read_text()
    assert log.count("libdevice not found") == 1 and "no GPU can be used by TensorFlow" in log
    np.testing.assert_allclose(run.oof().probability, tiny_run.oof().probability, atol=1e-6)


@pytest.fixture
def torch_module(tiny_encoder):
    from quora_han.models import transformer_torch

    real = transformer_torch.torch_gpu_fault
    real.cache_clear()
    yield transformer_torch
    real.cache_clear()


@pytest.mark.slow
def test_a_gpu_that_pytorch_has_no_kernels_for_is_left_alone(
    tmp_path, monkeypatch, tiny_encoder, torch_module
):
    def take_step(device, real=torch_module.take_step):
        with torch_module.torch.inference_mode():  # The caller may be predicting.
            real("cpu")
        raise RuntimeError(NO_KERNEL)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(torch_module, "take_step", take_step)
    with monkeypatch.context() as patch:
        patch.setattr(torch_module.torch.cuda, "is_available", lambda: True)
        assert NO_KERNEL in devices.try_gpu(PYTORCH).fault
        assert torch_module.torch_device().type == "cpu"
    run = quora_han.train(SAMPLE, tmp_path, transformer_settings(tiny_encoder), workers=1)
    assert {job["device"] for job in run.metrics["jobs"]} == {"CPU"}
    assert (run.path / "train.log").read_text().count(NO_KERNEL) == 1


@pytest.mark.slow
def test_an_encoder_that_overflows_float16_still_predicts(tiny_encoder, torch_module, monkeypatch):
    from quora_han.data.rows import Rows
    from quora_han.data.text_rules import TextRules
    from quora_han.models.features import Texts, packed_strings

    def model_on_gpu(mixed_precision):
        member = tiny_member(model="transformer", mixed_precision=mixed_precision)
        with monkeypatch.context() as patch:
            patch.setattr(torch_module, "torch_device", lambda: SimpleNamespace(type="cuda"))
            patch.setattr(torch_module.torch.nn.Module, "to", lambda network, *_: network)
            model = torch_module.EncoderModel.pretrained(Path(tiny_encoder), member, Binary(), 0)
        model.device = torch_module.torch.device("cpu")  # It has float16 too, with the same range.
        model.network.encoder.encoder.layer[0].intermediate.dense.weight.data *= 1e6
        return model

    texts = Texts(Rows(["why is the sky blue", "who"]), [tiny_member()], None, None)
    features, rows = packed_strings(texts, TextRules.of(tiny_member())), np.arange(2)
    mixed, full = model_on_gpu(True), model_on_gpu(False)
    assert mixed.predicts_in_half and not full.predicts_in_half
    assert not np.isfinite(mixed.predict(mixed.tokenise(features, rows), rows, True)).any()
    assert np.isfinite(full.logits(features, rows)).all()
    np.testing.assert_allclose(mixed.logits(features, rows), full.logits(features, rows))


@pytest.mark.slow
@pytest.mark.parametrize("runs_out_of_memory", [False, True])
def test_a_transformers_memory_is_given_back_after_each_job(
    tmp_path, monkeypatch, tiny_encoder, torch_module, runs_out_of_memory
):
    def logits(model, *arguments, real=torch_module.EncoderModel.logits):
        networks.add(model.network)
        if runs_out_of_memory:
            raise torch_module.torch.OutOfMemoryError("CUDA out of memory")
        return real(model, *arguments)

    def empty_gpu_cache():
        gc.collect()
        still_held.append(len(networks))

    networks, still_held = weakref.WeakSet(), []
    monkeypatch.setattr(torch_module.EncoderModel, "logits", logits)
    monkeypatch.setattr(torch_module, "empty_gpu_cache", empty_gpu_cache)
    with pytest.raises(RunError) if runs_out_of_memory else nullcontext():
        quora_han.train(SAMPLE, tmp_path, transformer_settings(tiny_encoder))
    assert set(still_held) == {0}


def examined(monkeypatch, installed):
    """What `doctor` says where these distributions are installed too, or with None are not."""
    versions = {one.name: one.version for one in metadata.distributions()} | installed
    found = [SimpleNamespace(name=name, version=own) for name, own in versions.items() if own]
    monkeypatch.setattr(metadata, "distributions", lambda: found)
    return CliRunner().invoke(doctor)


def test_doctor_names_the_remedy_for_a_missing_extra_and_for_two_cudnns(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    healthy = examined(monkeypatch, {"optuna": None, "nvidia-cudnn-cu12": "9.10"})
    assert healthy.exit_code == 0 and "FAULT" not in healthy.output
    assert "Needs optuna: pip install '.[tune]'" in healthy.output
    assert "the CPU trains" in healthy.output and "word vectors" in healthy.output
    clash = examined(monkeypatch, {"nvidia_cudnn_cu13": "9.20"})
    assert isinstance(clash.exception, RunError)
    assert "pip uninstall nvidia-cudnn-cu12 nvidia-cudnn-cu13" in clash.output


@pytest.mark.slow
def test_doctor_tries_each_library_on_each_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", stand_in_driver(tmp_path, 2))
    monkeypatch.setattr(devices, "try_gpu", crash_as_tensorflow)
    done = examined(monkeypatch, {"torch": "2.13"})
    assert isinstance(done.exception, RunError) and "CUDA Version: 13.0" in done.output
    for gpu in range(2):
        assert re.search(f"FAULT +GPU {gpu} +TensorFlow crashed.*and-cuda", done.output)
        assert re.search(f"ok +GPU {gpu} +PyTorch took a training step", done.output)
