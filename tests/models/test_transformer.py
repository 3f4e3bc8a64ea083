"""Where an encoder may come from, what is refused, and how it trains beside TensorFlow."""

import json
import pickle
import shutil
import sys
from fnmatch import fnmatch
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from conftest import read_result_table, run_python, tiny_member, tiny_settings

import quora_han
from quora_han import HANClassifier, InputError, RunError, load_settings
from quora_han.core.sample import SAMPLE
from quora_han.data.rows import Rows
from quora_han.data.text_rules import TextRules
from quora_han.models.encoders import find_encoder
from quora_han.models.features import Texts, packed_strings
from quora_han.models.transformer import TransformerLearner
from quora_han.tasks.binary import Binary
from quora_han.training.blending import blend_runs

TRAIN, TEST = (pd.read_csv(SAMPLE / f"{name}.csv") for name in ("train", "test"))


def settings_for(encoder, **changes):
    return load_settings("transformer", encoder=str(encoder), **{"folds": 2, "epochs": 1} | changes)


def test_without_the_extra_the_install_command_comes_before_any_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="make install EXTRAS=transformer"):
        quora_han.train(SAMPLE, tmp_path / "run", load_settings("best"))
    assert "tokenise" not in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_encoder_that_is_absent_without_weights_or_changed_is_refused(tmp_path, tiny_encoder):
    for_flax = shutil.copytree(tiny_encoder, tmp_path / "flax")
    (for_flax / "model.safetensors").rename(for_flax / "flax_model.msgpack")
    for settings, message in [
        (settings_for(tmp_path / "absent"), "not a folder, and it cannot be fetched"),
        (settings_for(for_flax), "lacks config.json, or weights"),
        (settings_for(tiny_encoder, encoder_revision="sha256:0"), "not those of encoder_revision"),
    ]:
        with pytest.raises(InputError, match=message):
            quora_han.train(SAMPLE, tmp_path / "run", settings)
        assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "unheard-of"])
def test_an_encoders_code_is_never_run(tmp_path, tiny_encoder, kind):
    folder = shutil.copytree(tiny_encoder, tmp_path / "encoder")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((folder / "config.json").read_text()) | {"model_type": kind}
    config |= {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(config | {"_attn_implementation": "own"}))
    try:
        quora_han.train(SAMPLE, tmp_path / "run", settings_for(folder))
        assert kind == "bert"
    except RunError as error:
        assert kind != "bert" and "cannot be used" in str(error)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_run_needs_neither_vectors_nor_its_encoder_and_blends(tmp_path, tiny_encoder, tiny_run):
    encoder = shutil.copytree(tiny_encoder, tmp_path / "encoder")
    tables = shutil.copytree(SAMPLE, tmp_path / "input", ignore=shutil.ignore_patterns("*.zip"))
    run = quora_han.train(tables, tmp_path / "run", settings_for(encoder, epochs="auto"))
    member = run.record["members"]["transformer"]
    assert (member["epochs"], member["batch_size"]) == (4, 16)
    assert member["encoder_revision"].startswith("sha256:")
    assert {path.suffix for path in run.path.glob("models/*/*")} == {".npz", ".safetensors"}
    (encoder / "vocab.txt").write_text("[PAD]\n[UNK]")
    with pytest.raises(InputError, match="encoder of transformer changed"):
        quora_han.train(tables, run.path, settings_for(encoder, epochs="auto"), resume=True)
    shutil.rmtree(encoder)
    blend = blend_runs([run, tiny_run], tmp_path / "blend")
    written = read_result_table(blend.path / "test.csv").probability
    np.testing.assert_allclose(blend.predict_proba(TEST.question_text), written, atol=1e-5)
    assert "no attention" in quora_han.write_report(run).read_text()
    (run.path / "models/transformer/seed0-fold1.safetensors").write_bytes(b"cut")
    with pytest.raises(InputError, match="cannot be loaded"):
        quora_han.load_run(run.path).predict_proba(["Why?"])


@pytest.mark.slow
def test_the_classifier_pickles_and_leaves_the_hosts_generator_alone(tiny_encoder):
    import torch

    before = torch.get_rng_state()
    model = HANClassifier("transformer", folds=2, epochs=1, settings={"encoder": tiny_encoder})
    texts = ["Why?", "cut \ud83d"]
    expected = model.fit(TRAIN.question_text, TRAIN.target).predict_proba(texts)
    unpickled = pickle.loads(pickle.dumps(model))
    assert (unpickled.predict_proba(texts) == expected).all()
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
def test_it_learns_in_bfloat16(tmp_path, tiny_encoder, monkeypatch):
    from quora_han.models import transformer_torch

    bfloat16 = transformer_torch.torch.bfloat16
    monkeypatch.setattr(transformer_torch, "training_precision", lambda *_: bfloat16)
    settings = settings_for(tiny_encoder, epochs=6, learning_rate=0.002)
    assert quora_han.train(SAMPLE, tmp_path, settings).metrics["oof_average_precision"] > 0.6


@pytest.mark.slow
def test_parts_cost_the_least_and_keep_within_their_size(tiny_encoder):
    from quora_han.models.transformer_torch import PASS_TOKENS, parts_of_like_length

    def cost(parts):
        sizes = [len(part) * part.max() for part in parts]
        return sum(sizes) + overhead * len(sizes) if max(sizes) <= most else np.inf

    overhead, most = PASS_TOKENS["cpu"]
    random = np.random.default_rng(0)
    for longest in (5, 100, 100, 3000):
        lengths = random.integers(1, longest, 8)
        parts = parts_of_like_length(lengths, "cpu")
        assert sorted(np.concatenate(parts)) == list(range(8))
        cuts = (cut for size in range(8) for cut in combinations(range(1, 8), size))
        least = min(cost(np.split(np.sort(lengths), cut)) for cut in cuts)
        assert cost([lengths[part] for part in parts]) == least


@pytest.mark.slow
@pytest.mark.slowest
def test_triton_never_loads_after_tensorflow(tmp_path, tiny_encoder):
    """The stand-in ends the process, as the real one does."""
    (tmp_path / "triton.py").write_text("import os\nos._exit(139)")
    settings = tiny_settings(members=[{}, {"model": "transformer", "encoder": tiny_encoder}])
    (tmp_path / "settings").write_bytes(pickle.dumps(settings))
    program = """
        import pickle, sys, quora_han
        run = quora_han.train(sys.argv[1], "run", pickle.load(open("settings", "rb")))
        print(len(run.members), len(run.predict_proba(["Why?"])))
    """
    assert run_python(program, SAMPLE, cwd=tmp_path) == "2 1\n"


@pytest.mark.slow
@pytest.mark.slowest
def test_the_default_encoder_is_fetched_by_name(tmp_path, tiny_encoder):
    settings = load_settings("transformer", folds=2, epochs=2, train_rows=300)
    run = quora_han.train(SAMPLE, tmp_path, settings)
    assert run.metrics["oof_average_precision"] > 0.7
    revision = run.record["members"]["transformer"]["encoder_revision"]
    assert len(bytes.fromhex(revision)) == 20 and not Path(settings.encoder).exists()
    written = read_result_table(tmp_path / "test.csv").probability[:3]
    alone = [run.predict_proba([text])[0] for text in TEST.question_text[:3]]
    np.testing.assert_allclose(alone, written, atol=1e-5)


@pytest.mark.slow
def test_a_pair_is_read_as_the_tokenisers_pair(tiny_encoder):
    from quora_han.models.transformer_torch import EncoderModel, transformers

    member = tiny_member(model="transformer", encoder=tiny_encoder)
    model = EncoderModel.pretrained(Path(tiny_encoder), member, Binary(), seed=0)
    first, second = ["why is it", "how"], ["what", "do you know"]
    features = packed_strings(
        Texts(Rows(first, second), [member], None, None), TextRules.of(member)
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_encoder)
    inputs = tokenizer(first, second, return_tensors="pt", return_token_type_ids=True)
    states = model.network.encoder(**inputs)[0]
    expected = model.network.last(states.mean(1)).detach().numpy()
    np.testing.assert_allclose(model.logits(features, np.arange(2)), expected, atol=1e-5)


@pytest.fixture(scope="module")
def tiny_deberta(tmp_path_factory, tiny_encoder):
    """A random model in the files that DeBERTa-v3 ships: a pickle, and SentencePiece's alone."""
    import sentencepiece

    from quora_han.models.transformer_torch import seeded_torch, torch, transformers

    folder = tmp_path_factory.mktemp("deberta")
    special = {"pad": "[PAD]", "bos": "[CLS]", "eos": "[SEP]", "unk": "[UNK]"}
    with (folder / "spm.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TRAIN.question_text),
            model_writer=file,
            vocab_size=400,
            minloglevel=2,
            **{f"{role}_id": number for number, role in enumerate(special)},
            **{f"{role}_piece": piece for role, piece in special.items()},
        )
    (folder / "tokenizer_config.json").write_text('{"do_lower_case": false, "vocab_type": "spm"}')
    config = {
        "model_type": "deberta-v2",
        "vocab_size": 410,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
        "relative_attention": True,
        "position_buckets": 256,
        "norm_rel_ebd": "layer_norm",
        "share_att_key": True,
        "pos_att_type": "p2c|c2p",
        "max_relative_positions": -1,
        "position_biased_input": False,
        "type_vocab_size": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    with seeded_torch(0):
        encoder = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(**config))
    tensors = {f"deberta.{name}": tensor for name, tensor in encoder.state_dict().items()}
    tensors["mask_predictions.classifier.bias"] = torch.zeros(1)
    torch.save(tensors, folder / "pytorch_model.bin")
    return folder


@pytest.mark.slow
def test_deberta_v3_trains_reads_past_512_tokens_and_exports(tmp_path, tiny_deberta):
    run = quora_han.train(SAMPLE, tmp_path / "run", settings_for(tiny_deberta, max_tokens=2000))
    assert not list(run.path.rglob("*.bin")) and list(run.path.rglob("*.safetensors"))
    texts = ["Why?", "why " * 600 + "is it", "why " * 600 + "do men hate " * 50]
    expected = run.predict_proba(texts)
    assert expected[1] != expected[2]
    quora_han.export_model(run, tmp_path / "model")
    exported = quora_han.load_model(tmp_path / "model").predict_proba(texts)
    np.testing.assert_allclose(exported, expected, atol=1e-3)


@pytest.mark.slow
def test_a_pickle_that_holds_code_is_refused_and_not_run(tmp_path, tiny_deberta, monkeypatch):
    from quora_han.models.transformer_torch import torch

    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    folder = shutil.copytree(tiny_deberta, tmp_path / "encoder")
    torch.save({"weight": Touches()}, folder / "pytorch_model.bin")
    with pytest.raises(RunError, match="holds more than tensors"):
        quora_han.train(SAMPLE, tmp_path / "run", settings_for(folder))
    assert not (tmp_path / "ran").exists()

    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(InputError, match=r"needs sentencepiece\. Run `make install"):
        quora_han.train(SAMPLE, tmp_path / "other", settings_for(tiny_deberta))


def test_pickled_weights_are_fetched_only_where_the_hub_has_no_others(tmp_path, monkeypatch):
    def snapshot_download(name, allow_patterns, **options):
        for file in on_hub:
            if any(fnmatch(file, pattern) for pattern in allow_patterns):
                (tmp_path / name / file).parent.mkdir(exist_ok=True)
                (tmp_path / name / file).touch()
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    for name, weights in (("old", "pytorch_model.bin"), ("new", "model.safetensors")):
        on_hub = {"config.json", "pytorch_model.bin", weights, "training_args.bin"}
        fetched = find_encoder(name, "").folder
        assert {path.name for path in fetched.iterdir()} == {"config.json", weights}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "padding_id", "limit"), [("bert", 0, 40), ("roberta", 1, 38), ("roberta", 3, 36)]
)
def test_the_length_limit_is_the_most_that_the_encoder_can_place(
    tiny_encoder, kind, padding_id, limit
):
    from quora_han.models.transformer_torch import most_positions, torch, transformers

    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind, max_position_embeddings=40, pad_token_id=padding_id, **sizes
    )
    encoder = transformers.AutoModel.from_config(config)
    assert most_positions(encoder) == limit
    encoder(torch.full((1, limit), 5))
    with pytest.raises((IndexError, RuntimeError)):
        encoder(torch.full((1, limit + 1), 5))


@pytest.mark.slow
def test_pairs_train_in_smaller_batches(tiny_encoder):
    member = tiny_member(model="transformer", encoder=tiny_encoder, batch_size=128)
    learners = (TransformerLearner(member, Binary(), texts) for texts in (1, 2))
    resolved = (learner.resolved(load_settings("transformer")) for learner in learners)
    assert [learner.member.batch_size for learner in resolved] == [64, 32]
