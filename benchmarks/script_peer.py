"""The script that a good engineer would write: a frozen encoder and TF-IDF, each fitted once.

`python -m benchmarks.script_peer TRAIN TEST OUT` reads tables of `text` and `label`, and writes
each variant's answers for the test rows. It uses nothing of this package.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
from huggingface_hub import hf_hub_download
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.pipeline import FeatureUnion, make_union
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
REVISION = "751bff37182d3f1213fa05d7196b954e230abad9"
BATCH = 32


class BareEncoder:
    """MiniLM in float32 on ONNX Runtime, with mean pooling. No `threads` means every core."""

    def __init__(self, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        graph = hf_hub_download(REPOSITORY, "onnx/model.onnx", revision=REVISION)
        self.session = onnxruntime.InferenceSession(graph, options)
        self.tokenizer = Tokenizer.from_file(
            hf_hub_download(REPOSITORY, "tokenizer.json", revision=REVISION)
        )
        self.tokenizer.enable_truncation(256)
        self.tokenizer.enable_padding()

    def batch(self, texts: list[str]) -> np.ndarray:
        encoded = self.tokenizer.encode_batch(texts)
        ids = np.array([one.ids for one in encoded])
        mask = np.array([one.attention_mask for one in encoded])
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        sums = (self.session.run(None, inputs)[0] * mask[..., None]).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def __call__(self, texts: list[str]) -> np.ndarray:
        order = np.argsort([len(text) for text in texts])
        parts = np.array_split(order, -(-len(texts) // BATCH))
        vectors = np.concatenate([self.batch([texts[row] for row in part]) for part in parts])
        return vectors[np.argsort(order)]


def tfidf() -> FeatureUnion:
    return make_union(
        TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True),
        TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), min_df=2, sublinear_tf=True),
    )


def fitted(features: np.ndarray, labels: np.ndarray, choices: list[float]) -> LogisticRegression:
    """A regression on all the rows, with the penalty that does best on a fifth of them."""
    fit, check = train_test_split(
        np.arange(len(labels)), test_size=0.2, stratify=labels, random_state=0
    )

    def accuracy(c: float) -> float:
        model = LogisticRegression(C=c).fit(features[fit], labels[fit])
        return model.score(features[check], labels[check])

    return LogisticRegression(C=max(choices, key=accuracy)).fit(features, labels)


def main(train_path: Path, test_path: Path, out: Path) -> None:
    train, test = (pd.read_csv(path, keep_default_na=False) for path in (train_path, test_path))
    labels = train.label.to_numpy()
    encode = BareEncoder()
    frozen = fitted(encode(train.text.tolist()), labels, [3, 30])
    words = tfidf()
    linear = fitted(words.fit_transform(train.text), labels, [3, 30])
    variants = {
        "tfidf": linear.predict_proba(words.transform(test.text)),
        "frozen": frozen.predict_proba(encode(test.text.tolist())),
    }
    variants["both"] = variants["tfidf"] + variants["frozen"]
    answers = {name: frozen.classes_[values.argmax(axis=1)] for name, values in variants.items()}
    pd.DataFrame(answers).to_csv(out, index=False)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
