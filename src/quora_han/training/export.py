"""Writes a run as one file, and measures what that cost."""

import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import Json, atomic_path, is_stream
from quora_han.core.logs import log
from quora_han.data.questions import sized_chunks
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_lookup import spellings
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


@dataclass(frozen=True)
class Compaction:
    words: int = 100_000  # The store's commonest, beside the training words.
    precision: str = "float16"
    fold: int | None = None  # Only this fold's models.


def check_export(run: Run, out: Path, compaction: Compaction) -> None:
    check_output(out)
    if is_stream(out):
        raise InputError(f"{out}: not a file. Choose another --out.")
    if out.exists() and out.stat().st_size and not is_model_file(out):
        raise InputError(f"{out}: exists, and is not an exported model. Choose another --out.")
    if (compaction.fold or 0) >= run.settings.folds:
        raise InputError(f"--fold must be from 0 to {run.settings.folds - 1} for {run.path}.")
    for learner in run.learners.values():
        learner.check_exportable()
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
        models = [run.weights(model, fold) for model in run.models[name] for fold in folds]
        parts = learner.exported_parts(
            models, np.float32 if how.precision == "float32" else np.float16
        )
        write_parts(archive, f"members/{name}/", parts)
        settings = {key: getattr(learner.member, key) for key in MEMBER_KEYS}
        members.append({"kind": learner.exported_kind, "settings": settings})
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
