"""The report's words that follow the data."""

import numpy as np
import pandas as pd

from quora_han.locations import SAMPLE
from quora_han.runs.run import Run
from quora_han.settings.settings import RunSettings

NOTABLE_GAP, SURE_DEVIATIONS = 0.03, 2


def class_words(run: Run) -> tuple[str, str]:
    """What to call a binary task's negative and positive rows."""
    settings, (no, yes) = run.settings, run.classes[:2]
    columns = settings.text_column, settings.label_column
    if columns == (RunSettings.text_column, RunSettings.label_column) and (no, yes) == ("0", "1"):
        return "sincere", "insincere"
    if yes.isdigit() or yes.lower() in ("true", "false", "yes", "no"):  # Alone it says nothing.
        return f"{settings.label_column} = {no}", f"{settings.label_column} = {yes}"
    return no, yes


def is_sample(ids: pd.Series) -> bool:
    known = pd.read_csv(SAMPLE / "train.csv", dtype=str)["qid"]
    return len(ids) <= len(known) and bool(ids.isin(known).all())


def calibration_caption(labels: np.ndarray, probabilities: np.ndarray) -> str:
    """Each half of the range is judged by itself, since a timid model errs both ways."""
    verdicts = []
    for name, own in {"below 0.5": probabilities < 0.5, "above 0.5": probabilities >= 0.5}.items():
        if rows := np.count_nonzero(own):
            said, seen = probabilities[own].mean(), labels[own].mean()
            noise = SURE_DEVIATIONS * np.sqrt(said * (1 - said) / rows)
            is_off = abs(said - seen) > max(NOTABLE_GAP, noise)
            verdict = ("run high" if said > seen else "run low") if is_off else "are about right"
            verdicts.append(
                f"Probabilities {name} {verdict}: their mean is {said:.1%}; {seen:.1%} came true."
            )
    return " ".join(verdicts)
