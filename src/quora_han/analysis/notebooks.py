"""What the notebooks need, so that they hold no logic of their own."""

import os
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.core.config import load_settings, resolve_member
from quora_han.core.process import configure_process
from quora_han.core.sample import SAMPLE, SAMPLE_NOTICE, input_or_sample
from quora_han.core.settings import Settings
from quora_han.data.corpus import build_corpus, shape_of
from quora_han.data.inputs import InputTables
from quora_han.data.text_rules import TextRules


def start_notebook() -> Path:
    """Step up from notebooks/, and return input/ if it has data, or else the sample.

    From the project's folder, a notebook shares runs/ and the vector cache with the commands. It
    also sets TensorFlow up as they do, quiet and on one thread, and loads it, so that the first
    run's seconds can be compared with the next one's.
    """
    configure_process()
    for module in ("quora_han.models.neural.fit", "sklearn.model_selection", "scipy.optimize"):
        import_module(module)
    if Path.cwd().name == "notebooks":
        os.chdir("..")
    folder = input_or_sample()
    print(SAMPLE_NOTICE if folder == SAMPLE else f"Using the data in {folder}/.")
    return folder


def question_table(folder: Path | str, settings: Settings | None = None) -> pd.DataFrame:
    """The training rows: qid, text, target, and the tokens and sentences that a model reads."""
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
            **dict(zip(task.columns("target"), questions.targets.T, strict=True)),
            "tokens": np.diff(corpus.token_offsets()),
            "sentences": np.diff(corpus.document_offsets),
        }
    )
