"""Settings: their checks and traits, presets, config files and `auto`."""

import io
import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import example, given
from hypothesis import strategies as st

from quora_han import InputError, Settings, add_network, add_text_rule, load_settings
from quora_han.core.config import (
    VERSION_1_VALUES,
    VERSION_2_VALUES,
    DataShape,
    as_version_1,
    combine_settings,
    config_text,
    parse_config,
    parse_overrides,
    resolve_member,
)
from quora_han.core.presets import PRESETS
from quora_han.core.settings import RUN_WIDE_KEYS, SETTING_RULES, Trait, add_choice, setting_names
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_lookup import VectorRecipe

CONFIG = 'units = 7\ncell = "lstm"\n\n[[members]]\nunits = 9\n\n[[members]]\nmodel = "linear"\n'


def saved(tmp_path, content):
    path = tmp_path / "settings.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def test_han_is_the_write_ups_model():
    han = load_settings("han")
    assert (han.cell, han.units, han.attention_units, han.attention_activation) == (
        "gru",
        50,
        100,
        "relu",
    )
    assert (han.max_words, han.max_sentences, han.batch_size, han.epochs) == (40, 12, 128, 5)
    assert (han.positive_weight, han.learning_rate, han.folds, han.punctuation) == (
        2,
        0.001,
        5,
        False,
    )


def test_later_wins_and_overrides_reach_every_member(tmp_path):
    members = load_settings("ensemble", saved(tmp_path, CONFIG), cell="gru").named_members()
    assert [(name, m.units, m.cell) for name, m in members.items()] == [
        ("han", 9, "gru"),
        ("linear", 7, "gru"),
    ]
    assert {m.units for m in load_settings("ensemble", saved(tmp_path, "units = 3")).members} == {3}


@pytest.mark.parametrize("preset", PRESETS)
def test_a_written_config_reads_back_the_same(tmp_path, preset):
    settings = load_settings(preset, text_column='Frage "ä" 🙂\\', learning_rate=1e-5)
    assert load_settings(config=saved(tmp_path, config_text(settings))) == settings


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + CONFIG,
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("\n", "\r"),
        CONFIG.replace("\n", "  # why\n").replace("7", "7.0"),
    ],
)
def test_a_config_as_people_save_it(tmp_path, content):
    clean = load_settings("han", saved(tmp_path, CONFIG))
    assert load_settings("han", saved(tmp_path, content)) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epochs = 2\nunit = 3", "line 2: Unknown setting 'unit'. Did you mean 'units'"),
        ("\nunits = 99999", "line 2: units must be a whole number from 1 to 1024"),
        ("# units = 2", "holds no settings"),
        ("units = true", "units must be a whole number"),
        ("learning_rate = nan", "learning_rate must be a number"),
        ("cell = “gru”", r"not a valid TOML.*line 1"),
        ("learning_rate = 0,01", r"not a valid TOML.*line 1"),
        ("units = 1\nunits = 2", r"not a valid TOML.*line 2"),
        ("[model]\nunits = 2", "model must be one of"),
        ("[members]\nunits = 2", r"Start each with \[\[members\]\]"),
        ("[[members]]\nfolds = 3", "folds holds for the whole run"),
        ('[[members]]\nname = "../up"', "line 2: name must be"),
        ('encoding = "rot13"', "a text encoding"),
        ("format_version = 3", "format_version 3 is newer"),
        ("units = 2".encode("utf-16"), "line 1: not UTF-8"),
        pytest.param("#" * 1_000_001, "over 1,000,000 characters", id="huge"),
        pytest.param("a = " + "[" * 100_000, "not a valid TOML", id="deep"),
    ],
)
def test_a_faulty_config_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=f"settings.toml.*{message}"):
        load_settings("han", saved(tmp_path, content))


def test_overrides_take_each_settings_own_type():
    pairs = [
        "cnn_widths=2,3",
        "vectors=['a', b?]",
        "threshold=.4",
        "epochs=auto",
        "punctuation=True",
    ]
    assert parse_overrides([*pairs, "positive_label=007", "train_rows=1e3", "id_column="]) == {
        "cnn_widths": (2, 3),
        "vectors": ("a", "b?"),
        "threshold": 0.4,
        "epochs": "auto",
        "punctuation": True,
        "positive_label": "007",
        "train_rows": 1000,
        "id_column": "",
    }
    assert Settings(units=np.int64(3)).units == 3
    with pytest.raises(InputError, match="key=value"):
        parse_overrides(["units"])


@pytest.mark.parametrize(
    "key", [k for k, rule in SETTING_RULES.items() if rule.kind in (int, float)]
)
@pytest.mark.parametrize("value", ["-1", "1e30", "inf", "nan", "many"])
def test_every_number_has_limits(key, value):
    with pytest.raises(InputError, match=f"{key} must be .*number from"):
        parse_overrides([f"{key}={value}"])


def test_presets_reach_the_winners_range_at_full_size():
    def member(preset, rows, **overrides):
        return resolve_member("", load_settings(preset, **overrides), DataShape(rows), {})

    full = member("standard", 1_306_122 * 4 // 5)
    assert full.batch_size == 512 and 3 <= full.epochs <= 5
    assert member("standard", 24_000).batch_size == 128
    assert member("standard", 10**6, epochs=9).epochs == 9
    assert member("han", 10**6).flat().items() < load_settings("han").flat().items()


def test_auto_follows_the_classes_and_the_length_of_the_texts():
    def member(*shape):
        return resolve_member("", load_settings("standard"), DataShape(*shape), {})

    assert member(8000, 77).epochs == 15 and member(8000, 3).epochs == member(8000).epochs == 5
    assert member(8000, 77).linear_c == 4
    assert member(4800, 1, 280).epochs == 4 < member(4800).epochs
    assert member(10**6, 1, 2000).batch_size == 8


def test_every_preset_but_han_smooths_its_threshold_and_a_version_1_file_does_not(tmp_path):
    exact = [preset for preset in PRESETS if load_settings(preset).threshold != "smooth"]
    assert exact == ["han"] and load_settings("ensemble").members[0].vector_merge == "scaled"
    old = load_settings("ensemble", saved(tmp_path, "format_version = 1\nunits = 3"))
    assert (old.threshold, old.members[0].vector_merge, old.units) == ("auto", "mean", 3)
    assert load_settings("ensemble", saved(tmp_path, "units = 3")).threshold == "smooth"


def test_a_config_without_a_version_gets_todays_defaults_whichever_keys_it_has(tmp_path):
    stored = (ROOT / "tests/fixtures/version-2/run/config.toml").read_text()
    assert "prose" not in stored
    assert not load_settings("standard", saved(tmp_path, stored)).prose
    unversioned = stored.removeprefix("format_version = 2\n")
    assert load_settings("standard", saved(tmp_path, unversioned)).prose
    assert load_settings("standard", saved(tmp_path, "format_version = 2\nunits = 3")).prose


def test_what_older_files_mean_stays_as_released():
    version_2 = {
        "prose": False,
        "prose_version": 1,
        "header": "auto",
        "quoting": "auto",
        "encoder": "sentence-transformers/all-MiniLM-L6-v2",
        "encoder_revision": "",
        "max_tokens": 512,
        "teacher": (),
        "teaching_weight": 1.0,
        "in_blend": True,
        "teach_on_test": False,
        "identity_weight": 1.0,
    }
    only_version_1 = {
        "threshold": "auto",
        "vector_merge": "mean",
        "loss": "cross_entropy",
        "text_rules": (),
        "max_words": 40,
        "max_sentences": 12,
        "task": "binary",
        "metric": "f1",
        "group_column": "",
        "weight_column": "",
    }
    assert VERSION_2_VALUES.items() >= version_2.items()
    assert VERSION_2_VALUES | only_version_1 == VERSION_1_VALUES

    today = load_settings("tfidf", vector_merge="scaled", members=[{}])
    then = as_version_1(today)
    assert then.members[0].flat() == then.flat()
    assert dict(then.flat().items() - today.flat().items()) == {
        "threshold": "auto",
        "vector_merge": "mean",
        "max_words": 40,
        "max_sentences": 12,
        "prose": False,
        "prose_version": 1,
        "linear_c": 2.0,
        "task": "binary",
        "metric": "f1",
    }


def test_a_setting_that_an_older_run_lacks_says_what_that_run_meant():
    for version, implied in ((1, VERSION_1_VALUES), (2, VERSION_2_VALUES)):
        config = ROOT / f"tests/fixtures/version-{version}/run/config.toml"
        assert SETTING_RULES.keys() - tomllib.loads(config.read_text()).keys() <= implied.keys()


@pytest.mark.parametrize(
    ("trait", "keys"),
    [
        (Trait.UNTRACED, "name seed seeds epochs batch_size learning_rate schedule"),
        (Trait.READING, "id_column text_column encoding header quoting pair_columns"),
        (
            Trait.EXPORTED_FOR_RUN,
            "id_column text_column label_column encoding metric header label_separator "
            "missing_labels pair_columns feature_columns",
        ),
        (
            Trait.EXPORTED_FOR_MEMBER,
            "name max_words max_sentences punctuation normalize case_fallback prose prose_version "
            "vectors vector_weights vector_merge encoder encoder_revision",
        ),
    ],
)
def test_each_trait_lists_its_settings_as_declared(trait, keys):
    assert setting_names(trait) == tuple(keys.split())


def test_what_all_trials_share_or_no_trial_applies_is_not_searchable():
    lists = {key for key, rule in SETTING_RULES.items() if rule.each}
    corpus = {"punctuation", "normalize", "prose", "prose_version", "max_words", "max_sentences"}
    looked_up_once = {"case_fallback", "vector_merge", "encoder", "encoder_revision"}
    outside_a_fold = {"name", "model", "seeds", "blend_weight", "teaching_weight", "in_blend"}
    unsearchable = SETTING_RULES.keys() - setting_names(Trait.SEARCHABLE)
    assert unsearchable == {*RUN_WIDE_KEYS, *lists, *corpus, *looked_up_once, *outside_a_fold}


def test_the_corpus_and_the_vectors_depend_on_no_searchable_setting():
    shared = Settings().flat()
    for key in setting_names(Trait.SEARCHABLE):
        del shared[key]
    member = SimpleNamespace(**shared)  # Reading a searchable setting fails.
    assert TextRules.of(member) == TextRules.of(Settings())
    assert VectorRecipe.of(member) == VectorRecipe.of(Settings())


def test_a_plugins_setting_is_searchable_unless_a_text_rule_takes_it():
    add_text_rule("cut")(lambda chunk, *, letters=3, units: chunk[:letters])
    add_network("mine")(lambda vectors, mask, *, depth=2, letters=3: vectors)
    searchable = setting_names(Trait.SEARCHABLE)
    assert "depth" in searchable and not {"letters", "units"} & set(searchable)


@pytest.mark.parametrize("key", ["task", "metric", "model"])
def test_a_choice_from_outside_is_accepted_once_it_is_added(key):
    with pytest.raises(InputError, match=f"{key} must be one of"):
        load_settings(**{key: "toy"})
    add_choice(key, "toy")
    add_choice(key, "toy")
    assert getattr(load_settings(**parse_overrides([f"{key}=toy"])), key) == "toy"
    assert SETTING_RULES[key].one_of.count("toy") == 1


def test_a_written_config_starts_with_its_version_and_holds_any_plugins_setting(tmp_path):
    add_network("mine")(lambda vectors, mask, *, größe=2: vectors)
    settings = load_settings("han", größe=3, members=[{"größe": 4}])
    text = config_text(settings)
    assert text.startswith("format_version = 2\n\n# The whole run\nfolds = 5\n")
    assert load_settings("han", saved(tmp_path, text)) == settings


@pytest.mark.slow
@given(text=st.text(), rate=st.floats(1e-8, 100))
@example(text="\x7f\x1b\x00\r\n\u2028'''\\", rate=1e-8)
def test_any_setting_reads_back_from_a_config_file(text, rate):
    members = [{}, {"encoder": text, "vectors": [text, "b"], "learning_rate": rate}]
    settings = load_settings("han", id_column=text, text_column=[text, "b"], members=members)
    content = io.BytesIO(config_text(settings).encode())
    assert combine_settings("han", parse_config(Path("config.toml"), content)) == settings


def test_a_setting_that_no_file_can_hold_is_refused():
    with pytest.raises(InputError, match="id_column must be text"):
        load_settings(id_column="\udcff")
