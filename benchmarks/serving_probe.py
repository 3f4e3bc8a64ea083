"""One way of answering, measured in a process of its own on one core: KIND PATH [CSV ROWS].

It answers the first ROWS questions of the CSV. Without them it gives one answer and exits, to be
timed from outside, so each kind imports only what it needs.
"""

import csv
import json
import os
import pickle
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# Gives a score for each text that rises with its chance of being insincere, or else its encoding.
Answer = Callable[[list[str]], np.ndarray]
SECONDS_ALONE, BATCH_TOKENS = 3, 512
# The files in an encoder's folder.
GRAPH, TOKENIZER, HEAD = "onnx/model.onnx", "tokenizer.json", "head.npz"


def exported(path: str) -> Answer:
    import quora_han

    return quora_han.load_model(path).predict_proba


def run(path: str) -> Answer:
    """With TensorFlow set up as the command sets it, which is its quickest."""
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_NUM_INTRAOP_THREADS": "1"}
    import quora_han

    return quora_han.load_run(path).predict_proba


def minilm(folder: str) -> Answer:
    """The mean of the encoder's token states."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    graph = onnxruntime.InferenceSession(f"{folder}/{GRAPH}", options)
    (tokenizer := Tokenizer.from_file(f"{folder}/{TOKENIZER}")).no_padding()

    def encode(texts: list[str]) -> np.ndarray:
        """A batch holds texts of one length, so nothing is padded."""
        tokens = [text.ids for text in tokenizer.encode_batch(texts)]
        by_length: dict[int, list[int]] = {}
        for row, ids in enumerate(tokens):
            by_length.setdefault(len(ids), []).append(row)
        means = {}
        for length, rows in by_length.items():
            batches = min(len(rows), len(rows) * length // BATCH_TOKENS + 1)
            for batch in np.array_split(rows, batches):
                ids = np.array([tokens[row] for row in batch])
                masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
                states = graph.run(None, {"input_ids": ids} | masks)[0]
                means.update(zip(batch, states.mean(axis=1), strict=True))
        return np.array([means[row] for row in range(len(texts))])

    return encode


def unit_length(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def frozen(folder: str) -> Answer:
    encode, head = minilm(folder), dict(np.load(f"{folder}/{HEAD}"))
    return lambda texts: unit_length(encode(texts)) @ head["weights"] + head["bias"]


def fine_tuned(folder: str) -> Answer:
    encode, head = minilm(folder), dict(np.load(f"{folder}/{HEAD}"))
    return lambda texts: encode(texts) @ head["weights"] + head["bias"]


def tfidf(path: str) -> Answer:
    return pickle.loads(Path(path).read_bytes()).decision_function


def fasttext_words(text: str) -> str:
    return " ".join(re.findall(r"\w+|[^\w\s]", text.lower()))


def fasttext(path: str) -> Answer:
    import fasttext

    model = fasttext.load_model(path)

    def answer(texts: list[str]) -> np.ndarray:
        labels, chances = model.predict(list(map(fasttext_words, texts)), k=2)
        return np.array(chances)[np.array(labels) == "__label__1"]

    return answer


LOADERS = {
    load.__name__: load for load in (exported, run, minilm, frozen, fine_tuned, tfidf, fasttext)
}


def seconds_of(answer: Answer, texts: list[str]) -> float:
    began = time.perf_counter()
    answer(texts)
    return time.perf_counter() - began


def main(kind: str, path: str, questions: str = "", rows: str = "") -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    (answer := LOADERS[kind](path))(["Why is the sky blue?"])
    if not questions:
        return
    with Path(questions).open(encoding="utf-8", newline="") as file:
        texts = [row["question_text"] for row in csv.DictReader(file)][: int(rows)]
    end = time.monotonic() + SECONDS_ALONE
    alone = [seconds_of(answer, [text]) for text in texts if time.monotonic() < end]
    bulk = seconds_of(answer, texts) / len(texts)
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6
    print(json.dumps({"alone": 1000 * statistics.median(alone), "bulk": 1000 * bulk, "peak": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
