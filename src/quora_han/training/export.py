"""Writes a run as one file, and measures what that cost."""

import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json, atomic_path, is_stream
from quora_han.core.logs import log
from quora_han.core.settings import ADDED_PARTS
from quora_han.data.questions import sized_chunks
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_lookup import spellings
from quora_han.models.learner import Learner, Parts, Weights
from quora_han.models.linear import linear_parts
from quora_han.models.neural.export import encode_flat, encode_han, network_parts
from quora_han.models.transformer_onnx import encoder_parts
from quora_han.serving.file import (
    MODEL_HEADER,
    MODEL_VERSION,
    is_model_file,
    vector_parts,
    write_parts,
)
from quora_han.serving.model import load_model
from quora_han.training.folder import check_output
from quora_han.training.run import Run, texts_of_run

READING_KEYS = ("id_column", "text_column", "label_column", "encoding", "header", "metric")
MEMBER_KEYS = (
    *("name", "punctuation", "normalize", "prose", "max_words", "max_sentences"),
    *("vectors", "vector_weights", "vector_merge", "case_fallback"),
)
MEASURED_ROWS, MEASURED_CHARS, NOTABLE_GAP = 2000, 500_000, 0.005
# For each model: the kind of member that `serving` makes of it, and what writes its parts.
WRITERS: dict[str, tuple[str, Callable[[Learner, list[Weights], type], Parts]]] = {
    "han": ("networks", lambda own, models, _: network_parts(encode_han, own.member, models)),
    "flat": ("networks", lambda own, models, _: network_parts(encode_flat, own.member, models)),
    "linear": ("linear", lambda _, models, kind: linear_parts(models, kind)),
    "transformer": ("encoders", lambda own, models, _: encoder_parts(own.member, own.task, models)),
}


@dataclass(frozen=True)
class Compaction:
    words: int = 100_000  # The store's commonest, beside the training words.
    precision: str = "float16"
    fold: int | None = None  # Only this fold's models.


def refuse_what_is_code(learner: Learner) -> None:
    member = learner.member
    if member.text_rules:
        part, remedy = f"text rule {member.text_rules[0]}", "Apply it to the texts beforehand"
    elif ADDED_PARTS["model"].get(member.model):
        part, remedy = f"network {member.model}", "Let it teach a HAN with `train --teacher RUN`"
    else:
        return
    raise InputError(
        f"The member {member.name} cannot be exported: its {part} is a plug-in's Python code, and "
        f"an exported model holds no code. {remedy}, or train without it."
    )


def check_export(run: Run, out: Path, compaction: Compaction) -> None:
    check_output(out)
    if is_stream(out):
        raise InputError(f"{out}: not a file. Choose another --out.")
    if out.exists() and out.stat().st_size and not is_model_file(out):
        raise InputError(f"{out}: exists, and is not an exported model. Choose another --out.")
    if (compaction.fold or 0) >= run.settings.folds:
        raise InputError(f"--fold must be from 0 to {run.settings.folds - 1} for {run.path}.")
    for learner in run.learners.values():
        refuse_what_is_code(learner)
    run.probabilities([""], 0)  # What it lacks to predict is named before any work.


def export_run(run: Run, out: Path, source: Path | None, compaction: Compaction) -> Json:
    """Returns what the file holds, and how its answers differ from the run's."""
    check_export(run, out, compaction)
    train, test = texts_of_run(run, source)
    rows = test or train
    rows = next(sized_chunks(rows[:: len(rows) // MEASURED_ROWS + 1], len, MEASURED_CHARS))
    with atomic_path(out.resolve()) as partial:
        with zipfile.ZipFile(partial, "w") as archive:
            words = write_model(archive, run, train, compaction)
        log.info("comparing it with the run on %d texts", len(rows))
        ours, theirs = load_model(partial).probabilities(rows), run.probabilities(rows)
    changed = run.task.decide(ours, run.decision) != run.task.decide(theirs, run.decision)
    gaps = np.abs(ours - theirs).max(axis=1)
    if gaps.max() > NOTABLE_GAP and compaction.fold is None:
        remedy = "Raise --words or --precision to come closer"
        log.warning(f"{np.mean(gaps > NOTABLE_GAP):.2%} of rows are {NOTABLE_GAP} off. {remedy}")
    return {
        "model": f"{out} ({out.stat().st_size / 1e6:.1f} MB)",
        **({"vectors": f"{words:,}, as {compaction.precision}"} if words else {}),
        "compared on": f"{len(rows):,} "
        + ("test rows" if test else "training rows, so no word was missing"),
        "largest difference": f"{gaps.max():.6f}",
        "mean difference": f"{gaps.mean():.6f}",
        "decisions changed": f"{changed.any(axis=1).sum():,}",
    }


def training_words(run: Run, texts: list[str]) -> list[str]:
    """With the other spellings that a look-up may fall back on."""
    prepared, words = run.texts(texts), list[str]()
    for learner in run.learners.values():
        if learner.uses_vectors:
            vocabulary = prepared.corpus(TextRules.of(learner.member)).vocabulary
            words += spellings(vocabulary, learner.member.case_fallback)
    return words


def write_model(archive: zipfile.ZipFile, run: Run, texts: list[str], how: Compaction) -> int:
    """Returns the number of vectors."""
    folds = range(run.settings.folds) if how.fold is None else [how.fold]
    members, count, sets = [], 0, dict[str, None]()
    for name, learner in run.learners.items():
        log.info("exporting %s", name)
        kind, write = WRITERS[learner.member.model]
        models = [run.weights(model, fold) for model in run.models[name] for fold in folds]
        parts = write(learner, models, np.float32 if how.precision == "float32" else np.float16)
        write_parts(archive, f"members/{name}/", parts)
        settings = {key: getattr(learner.member, key) for key in MEMBER_KEYS}
        members.append({"kind": kind, "settings": settings})
        sets |= dict.fromkeys(learner.member.vectors * learner.uses_vectors)
    needed = training_words(run, texts)
    for at, name in enumerate(sets):
        parts = vector_parts(run.vectors.source(name), needed, how.words, how.precision)
        write_parts(archive, f"vectors/{at}/", parts)
        count += len(parts["scales.npy"]) - 2
    made_by = f"quora-han {metadata.version('quora-han')}"
    header: Json = {"format_version": MODEL_VERSION, "made_by": made_by}
    header |= {key: run.metrics[key] for key in ("task", "classes", "threshold", "blend")}
    header["prior"] = run.prior
    header["reading"] = {key: getattr(run.settings, key) for key in READING_KEYS}
    write_parts(archive, "", {MODEL_HEADER: header | {"members": members, "vectors": list(sets)}})
    return count
