"""`quora-han export`: write a run as one file, and measure how far its answers are from the run's.

Each learner makes its own member's files. This module adds the word vectors and the header, and
`serving` reads them all back.
"""

import zipfile
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np

from quora_han.core.errors import InputError
from quora_han.core.files import atomic_path, is_stream
from quora_han.core.logs import log, log_suited_to_notebook
from quora_han.core.python_advice import advises_in_python
from quora_han.core.settings import Member, Settings, Trait, setting_names
from quora_han.data.rows import Rows, copy_hashes
from quora_han.data.text_rules import TextRules
from quora_han.data.vector_lookup import spellings
from quora_han.data.vector_store import STORE_RESERVED_ROWS
from quora_han.models.encoders import require_extra
from quora_han.models.features import stored_sets
from quora_han.models.sentence_encoder import ONNX_FILE
from quora_han.serving.file import (
    LABELLED_HASHES,
    MODEL_HEADER,
    MODEL_VERSION,
    VECTOR_SCALES,
    is_model_file,
    vector_parts,
    write_parts,
)
from quora_han.serving.model import load_model
from quora_han.training.outputs import check_output
from quora_han.training.run import Run, as_run, rows_of_run

# The exported model is compared with the run on up to this many texts, and about this much text.
COMPARED_ROWS = 2000
COMPARED_CHARACTERS = 500_000
# If a probability differs from the run's by more than this, the export warns.
NOTABLE_DIFFERENCE = 0.005
PRECISIONS = ("int8", "float16", "float32")


@dataclass(frozen=True)
class Compaction:
    """What an export gives up to make its file smaller."""

    words: int = 100_000  # Keep the vectors of this many common words, beside the training words.
    precision: str = "float16"  # Of the vectors: float32, float16 or int8.
    fold: int | None = None  # Keep only this fold's models.


@advises_in_python
def export_model(
    run: Run | Path | str,
    out: Path | str,
    *,
    words: int = Compaction.words,
    precision: str = Compaction.precision,
    fold: int | None = None,
    source: Path | str | None = None,
) -> Path:
    """Write a run as one file for `load_model`, and return its path.

    The options are those of `quora-han export`. The log compares its answers with the run's.
    """
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}.")
    if words < 0:
        raise InputError(f"words must be 0 or more, not {words}.")
    compaction = Compaction(words, precision, fold)
    with log_suited_to_notebook():
        facts = export_run(as_run(run), Path(out), Path(source) if source else None, compaction)
        for name, value in facts.items():
            log.info("%s: %s", name, value)
    return Path(out)


def export_run(run: Run, out: Path, source: Path | None, compaction: Compaction) -> dict[str, str]:
    """Write the run to `out`. `source` names its input, if that has moved since it was trained.

    Returns lines to print, by their headings: what the file holds, and how its answers differ.
    """
    check_export(run, out, compaction)
    train, test = rows_of_run(run, source)
    sample = sample_of(test or train)
    with atomic_path(out.resolve()) as unfinished:
        with zipfile.ZipFile(unfinished, "w") as archive:
            write_members(archive, run, compaction)
            vector_count = write_vectors(archive, run, train, compaction)
            write_encoders(archive, run)
            write_labelled(archive, run, train)
            write_header(archive, run)
        log.info("comparing it with the run on %d texts", len(sample))
        exported = load_model(unfinished).probabilities(sample)
        original = run.probabilities(sample)

    differences = np.abs(exported - original).max(axis=1)
    is_off = (np.abs(exported - original) > NOTABLE_DIFFERENCE * run.task.spreads()).any(axis=1)
    # One fold's models are bound to differ from the mean of all folds, so that draws no warning.
    if is_off.any() and compaction.fold is None:
        log.warning(
            f"{is_off.mean():.2%} of rows are {NOTABLE_DIFFERENCE * run.task.spreads().min():.2g} "
            "off. Raise --words or --precision to come closer"
        )

    lines = {"model": f"{out} ({out.stat().st_size / 1e6:.1f} MB)"}
    if vector_count:
        lines["vectors"] = f"{vector_count:,}, as {compaction.precision}"
    compared = "test rows" if test else "training rows, so no word was missing"
    lines["compared on"] = f"{len(sample):,} {compared}"
    lines["largest difference"] = f"{differences.max():.6f}"
    lines["mean difference"] = f"{differences.mean():.6f}"
    ours, theirs = (run.task.decide_or_abstain(side, run.decision) for side in (exported, original))
    if not np.array_equal(ours, exported):  # Estimates that are not cut are no decisions.
        lines["decisions changed"] = f"{(ours != theirs).any(axis=1).sum():,}"
    return lines


def check_export(run: Run, out: Path, compaction: Compaction) -> None:
    """Refuse, before any work, an export that could not finish or would replace another file."""
    check_output(out, run, replaces="model")
    if is_stream(out):
        raise InputError(f"{out}: not a file. Choose another --out.")
    if out.exists() and out.stat().st_size > 0 and not is_model_file(out):
        raise InputError(f"{out}: exists, and is not an exported model. Choose another --out.")
    if compaction.fold is not None and not 0 <= compaction.fold < run.settings.folds:
        raise InputError(f"--fold must be from 0 to {run.settings.folds - 1} for {run.path}.")
    for learner in run.learners.values():
        learner.check_exportable()
    # One prediction finds out whether the run lacks its vectors, its weights or a library.
    run.probabilities(Rows.blank(run.settings), 0)


def sample_of(rows: Rows) -> Rows:
    """Evenly spaced rows, few enough to compare the two models quickly."""
    stride = len(rows) // COMPARED_ROWS + 1
    return next(rows.part(slice(None, None, stride)).chunks(COMPARED_CHARACTERS))


def write_members(archive: zipfile.ZipFile, run: Run, compaction: Compaction) -> None:
    """Write a folder for each member, with the models of all its seeds and of the kept folds."""
    folds = range(run.settings.folds) if compaction.fold is None else [compaction.fold]
    # Only vectors are ever stored as int8. Under that precision, a member's tables take float16.
    float_type = np.float32 if compaction.precision == "float32" else np.float16
    for name, learner in run.learners.items():
        log.info("exporting %s", name)
        models = [run.weights(model, fold) for model in run.models[name] for fold in folds]
        write_parts(archive, f"members/{name}/", learner.exported_parts(models, float_type))


def write_vectors(archive: zipfile.ZipFile, run: Run, train: Rows, compaction: Compaction) -> int:
    """Write a folder for each vector set, and return how many words' vectors they hold."""
    needed = training_words(run, train)
    count = 0
    for number, name in enumerate(vector_set_names(run)):
        store = run.vectors.source(name)
        parts = vector_parts(store, needed, compaction.words, compaction.precision)
        write_parts(archive, f"vectors/{number}/", parts)
        count += len(parts[VECTOR_SCALES]) - STORE_RESERVED_ROWS
    return count


def write_encoders(archive: zipfile.ZipFile, run: Run) -> None:
    """Write a folder for each frozen encoder, with its network as an ONNX graph."""
    for choice in run.frozen_encoders():
        files = run.encoder_files(choice)
        if ONNX_FILE not in files:
            require_extra("torch", "transformers", "onnxscript")
            from quora_han.models.transformer_onnx import with_traced_network

            files = with_traced_network(files, choice.name)
        write_parts(archive, f"encoders/{choice.folder}/", files)


def write_labelled(archive: zipfile.ZipFile, run: Run, train: Rows) -> None:
    """Write the hashes of the training texts, which an earlier release's run did not keep."""
    hashes = run.labelled_hashes()
    if not len(hashes):
        hashes = np.unique(copy_hashes(train.copy_keys()))
    write_parts(archive, "", {LABELLED_HASHES: hashes})


def write_header(archive: zipfile.ZipFile, run: Run) -> None:
    """Write model.json: the task, the blend, and the settings that a prediction needs."""
    members = [
        {
            "kind": learner.exported_kind,
            "settings": values_with(Trait.EXPORTED_FOR_MEMBER, learner.member),
        }
        for learner in run.learners.values()
    ]
    header = {
        "format_version": MODEL_VERSION,
        "made_by": f"quora-han {metadata.version('quora-han')}",
        "task": run.metrics["task"],
        "classes": run.metrics["classes"],
        "units": run.task.stored(),
        "threshold": run.metrics["threshold"],
        "blend": run.metrics["blend"],
        "prior": run.prior,
        "reading": values_with(Trait.EXPORTED_FOR_RUN, run.settings),
        "inputs": run.input_digests(),
        "encoders": [choice.folder for choice in run.frozen_encoders()],
        "members": members,
        "vectors": vector_set_names(run),
    }
    write_parts(archive, "", {MODEL_HEADER: header})


def values_with(trait: Trait, settings: Settings | Member) -> dict[str, object]:
    """The values of the settings that have this trait."""
    return {key: getattr(settings, key) for key in setting_names(trait)}


def members_with_vectors(run: Run) -> list[Member]:
    """The members that read word vectors."""
    return [learner.member for learner in run.learners.values() if learner.uses_vectors]


def vector_set_names(run: Run) -> list[str]:
    """The vector sets that the members read, each once, in the order of their first use."""
    names = (name for member in members_with_vectors(run) for name in stored_sets(member))
    return list(dict.fromkeys(names))


def training_words(run: Run, train: Rows) -> list[str]:
    """The words of the training texts, with the other spellings that a look-up may fall back on."""
    texts = run.texts(train)
    words = []
    for member in members_with_vectors(run):
        vocabulary = texts.corpus(TextRules.of(member)).vocabulary
        words += spellings(vocabulary, member.case_fallback)
    return words
