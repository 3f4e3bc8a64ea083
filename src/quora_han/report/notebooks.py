"""What the notebooks need, so that they hold no logic of their own."""

import os
from pathlib import Path

import numpy as np
import pandas as pd

from quora_han.config.load import load_settings
from quora_han.config.settings import Settings
from quora_han.data.corpus import build_corpus
from quora_han.data.questions import find_table, read_questions
from quora_han.data.text import TextRules
from quora_han.locations import SAMPLE, SAMPLE_NOTICE, input_or_sample
from quora_han.pipeline.inputs import columns_for, missing_input


def start_notebook() -> Path:
    """Step up from notebooks/, and return input/ if it has data, or else the sample.

    From the project's folder, a notebook shares runs/ and the vector cache with the commands.
    """
    if Path.cwd().name == "notebooks":
        os.chdir("..")
    folder = input_or_sample()
    print(SAMPLE_NOTICE if folder == SAMPLE else f"Using the data in {folder}/.")
    return folder


def question_table(folder: Path | str, settings: Settings | None = None) -> pd.DataFrame:
    """The training rows: qid, text, target, and the tokens and sentences that a model reads."""
    settings, path = settings or load_settings(), find_table(Path(folder), "train")
    if path is None:
        raise missing_input(Path(folder), ["train.csv"])
    questions = read_questions(path, columns_for(settings), labelled=True)
    corpus = build_corpus(questions.texts, TextRules.of(settings))
    return pd.DataFrame(
        {"qid": questions.ids, "text": questions.texts, "target": questions.labels}
        | {"tokens": np.diff(corpus.token_offsets()), "sentences": np.diff(corpus.document_offsets)}
    )
