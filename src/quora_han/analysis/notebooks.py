"""What the notebooks need, so that they hold no logic of their own."""

import os
import warnings
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.core.config import load_settings, resolve_member
from quora_han.core.errors import InputError
from quora_han.core.process import configure_process
from quora_han.core.python_advice import advises_in_python
from quora_han.core.sample import SAMPLE, SAMPLE_NOTICE, input_or_sample
from quora_han.core.settings import Settings
from quora_han.data.corpus import build_corpus, shape_of
from quora_han.data.inputs import InputTables
from quora_han.data.rows import GivenRows, checked_rows
from quora_han.data.text_rules import TextRules
from quora_han.serving.scorer import Scorer

SHOWN_CLASSES = 3


def start_notebook(table: Path | str | None = None) -> Path:
    """Step up from notebooks/, and return the data: `table`, or else input/, or else the sample.

    `table` is sought beside the notebook, in the project's folder and in input/. From the project's
    folder, a notebook shares runs/ and the cache with the commands. This also sets TensorFlow up as
    they do, and loads it, so that the first run's seconds can be compared with the next one's.
    """
    configure_process()
    # Hugging Face's client would warn in red that its progress bar has no widget. Text serves.
    warnings.filterwarnings("ignore", "IProgress not found")
    for module in ("quora_han.models.neural.fit", "sklearn.model_selection", "scipy.optimize"):
        import_module(module)
    if Path.cwd().name == "notebooks":
        os.chdir("..")
    data = input_or_sample() if table is None else found_table(Path(table).expanduser())
    print(SAMPLE_NOTICE if data == SAMPLE else f"Using the data in {data}.")
    return data


def found_table(name: Path) -> Path:
    """The first of the usual places that has this file or folder."""
    for folder in ("notebooks", "", "input"):
        if Path(folder, name).exists():
            return Path(folder, name)
    raise InputError(
        f"{name}: not found beside the notebook, in {Path.cwd()} or in its input/. Upload it, or "
        "give its whole path."
    )


def answer_table(model: Scorer, texts: GivenRows) -> pd.DataFrame:
    """What a run or an exported model makes of some texts, with the classes by their names."""
    task = model.task
    rows = checked_rows(texts, model.settings)
    probabilities = model.probabilities(rows)
    decided = task.decide_or_abstain(probabilities, model.decision)
    table = {"text": rows.whole_texts(), "prediction": task.titled(decided, model.settings)}
    names, values = task.best_classes(probabilities, SHOWN_CLASSES)
    titles = dict(zip(task.classes, task.class_titles(model.settings), strict=True))
    if names.size:
        table["likeliest"] = [
            ", ".join(f"{titles[name]} ({value:.2f})" for name, value in zip(*row, strict=True))
            for row in zip(names, values, strict=True)
        ]
    return pd.DataFrame(table)


@advises_in_python
def question_table(folder: Path | str, settings: Settings | None = None) -> pd.DataFrame:
    """The training rows: qid, text, label, target, and the tokens and sentences that a model reads.

    `label` is for a reader: the names of a row's classes, or a regression's first target.
    """
    settings = settings or load_settings()
    tables = InputTables(Path(folder), settings)
    questions, task = tables.labelled(tables.train)
    # The length limits may be `auto`, so they are chosen as training would choose them.
    shape = shape_of(
        questions.texts, TextRules.of(settings), len(questions.ids), task.competing_outputs
    )
    member = resolve_member("", settings, shape, {})
    corpus = build_corpus(questions.texts, TextRules.of(member))
    return pd.DataFrame(
        {
            "qid": questions.ids,
            "text": questions.texts,
            "label": task.titled(task.scored_targets(questions.targets), tables.settings),
            **dict(zip(task.columns("target"), questions.targets.T, strict=True)),
            "tokens": np.diff(corpus.token_offsets()),
            "sentences": np.diff(corpus.document_offsets),
        }
    )
