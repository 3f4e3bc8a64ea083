"""scikit-learn's TF-IDF and logistic regression on a run's own folds, which run in parallel.

`python -m benchmarks.tfidf_peer TRAIN RUN` prints the accuracy.
"""

import sys
from pathlib import Path

import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline

from benchmarks.script_peer import tfidf


def main(train_path: Path, run: Path) -> None:
    train = pd.read_csv(train_path, keep_default_na=False)
    folds = PredefinedSplit(pd.read_csv(run / "oof.csv", usecols=["fold"]).fold)
    model = make_pipeline(tfidf(), LogisticRegression(C=20))
    answers = cross_val_predict(model, train.text, train.label, cv=folds, n_jobs=-1)
    print((answers == train.label).mean())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
