"""Four usual ways to train a text classifier, each fitted once: KIND TRAIN.csv OUT.

Each saves a model that `serving_probe` loads under the same name, and uses nothing of this package.
Where a peer has a choice of settings, a fifth of the training rows makes it.
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from huggingface_hub import snapshot_download
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score
from sklearn.model_selection import GridSearchCV, StratifiedShuffleSplit
from sklearn.pipeline import make_pipeline

from benchmarks import script_peer, serving_probe
from benchmarks.serving_probe import GRAPH, HEAD, TOKENIZER

A_FIFTH = StratifiedShuffleSplit(1, test_size=0.2, random_state=0)

FASTTEXT_CHOICES = [
    {"epoch": epochs, "wordNgrams": 2, "minn": shortest, "maxn": longest}
    for epochs in (5, 15)
    for shortest, longest in ((0, 0), (3, 5))
]
# With ten threads or fewer, its training ends in NaN.
FASTTEXT_FIXED = {"dim": 16, "lr": 0.3, "bucket": 200_000, "thread": 12, "verbose": 0}

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
EPOCHS, BATCH, PARTS, MAX_TOKENS, LEARNING_RATE = 2, 64, 3, 64, 1e-4


def fitted_regression(features: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    penalties = {"C": [1, 3, 10]}
    search = GridSearchCV(LogisticRegression(), penalties, scoring="average_precision", cv=A_FIFTH)
    return search.fit(features, labels).best_estimator_


def tfidf(texts: pd.Series, labels: np.ndarray, out: Path) -> None:
    words = script_peer.tfidf()
    model = fitted_regression(words.fit_transform(texts), labels)
    out.write_bytes(pickle.dumps(make_pipeline(words, model)))


def fasttext(texts: pd.Series, labels: np.ndarray, out: Path) -> None:
    from fasttext import train_supervised

    words = texts.map(serving_probe.fasttext_words)
    lines = np.array([f"__label__{y} {x}\n" for x, y in zip(words, labels, strict=True)], object)
    fit, check = next(A_FIFTH.split(texts, labels))

    def save_model(rows: np.ndarray | slice, settings: dict[str, int]) -> None:
        (examples := out.with_suffix(".txt")).write_text("".join(lines[rows]), encoding="utf-8")
        train_supervised(str(examples), **settings | FASTTEXT_FIXED).save_model(str(out))

    def precision(settings: dict[str, int]) -> float:
        save_model(fit, settings)
        answer = serving_probe.fasttext(str(out))
        return average_precision_score(labels[check], answer(texts.iloc[check].tolist()))

    save_model(slice(None), max(FASTTEXT_CHOICES, key=precision))


def frozen(texts: pd.Series, labels: np.ndarray, out: Path) -> None:
    source = {"repo_id": script_peer.REPOSITORY, "revision": script_peer.REVISION}
    download = Path(snapshot_download(**source, allow_patterns=[GRAPH, TOKENIZER]))
    (out / GRAPH).parent.mkdir(parents=True)
    for name in GRAPH, TOKENIZER:
        (out / name).symlink_to(download / name)
    encodings = serving_probe.minilm(str(out))(texts.tolist())
    model = fitted_regression(serving_probe.unit_length(encodings), labels)
    np.savez(out / HEAD, weights=model.coef_[0], bias=model.intercept_[0])


def fine_tuned(texts: pd.Series, labels: np.ndarray, out: Path) -> None:
    """MiniLM with mean pooling, trained in PyTorch and saved for ONNX Runtime."""
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(ENCODER)
    encoder = transformers.AutoModel.from_pretrained(ENCODER, add_pooling_layer=False).train()
    encoder.get_input_embeddings().requires_grad_(False)
    head = torch.nn.Linear(encoder.config.hidden_size, 1)
    tokens = tokenizer(texts.tolist(), truncation=True, max_length=MAX_TOKENS)["input_ids"]
    targets = torch.tensor(labels, dtype=torch.float32)

    def summed_loss(rows: np.ndarray) -> torch.Tensor:
        inputs = tokenizer.pad({"input_ids": [tokens[row] for row in rows]}, return_tensors="pt")
        mask = inputs["attention_mask"][..., None]
        means = (encoder(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)
        loss = torch.nn.functional.binary_cross_entropy_with_logits
        return loss(head(means)[:, 0], targets[rows], reduction="sum")

    random, steps = np.random.default_rng(0), len(tokens) // BATCH
    orders = [random.permutation(len(tokens)) for _ in range(EPOCHS)]
    batches = [batch for order in orders for batch in np.array_split(order, steps)]
    groups = [{"params": encoder.parameters()}]
    groups.append({"params": head.parameters(), "lr": 10 * LEARNING_RATE})
    optimizer = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)
    warm_up = len(batches) // 10
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, warm_up, len(batches))
    for batch in batches:
        # A batch runs in parts of similar length, which spares most of the padding.
        for part in np.array_split(sorted(batch, key=lambda row: len(tokens[row])), PARTS):
            (summed_loss(part) / len(batch)).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    (out / GRAPH).parent.mkdir(parents=True)
    example = dict(tokenizer(texts[:2].tolist(), padding=True, return_tensors="pt"))
    shapes = {name: {0: "texts", 1: "tokens"} for name in example}
    torch.onnx.export(encoder.eval(), (), out / GRAPH, kwargs=example, dynamic_shapes=shapes)
    tokenizer.backend_tokenizer.enable_truncation(MAX_TOKENS)
    tokenizer.backend_tokenizer.save(str(out / TOKENIZER))
    np.savez(out / HEAD, weights=head.weight[0].detach().numpy(), bias=head.bias.item())


TRAINERS = {train.__name__: train for train in (tfidf, fasttext, frozen, fine_tuned)}


def main(kind: str, table: str, out: str) -> None:
    rows = pd.read_csv(table, na_filter=False)
    TRAINERS[kind](rows.question_text, rows.target.to_numpy(), Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
