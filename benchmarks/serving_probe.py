"""One way of answering, measured in a process of its own on one core: KIND PATH [QUESTIONS.csv].

Without questions it gives one answer and exits, to be timed from outside.
"""

import csv
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

Answer = Callable[[list[str]], object]
SECONDS_ALONE, BATCH_TOKENS = 3, 512


def exported(path: str) -> Answer:
    import quora_han

    return quora_han.load_model(path).predict_proba


def run(path: str) -> Answer:
    """With TensorFlow set up as the command sets it, which is its quickest."""
    os.environ |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_NUM_INTRAOP_THREADS": "1"}
    import quora_han

    return quora_han.load_run(path).predict_proba


def minilm(folder: str) -> Answer:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import numpy as np
    import onnxruntime
    from tokenizers import Tokenizer

    (options := onnxruntime.SessionOptions()).intra_op_num_threads = 1
    graph = onnxruntime.InferenceSession(f"{folder}/onnx/model.onnx", options)
    (tokenizer := Tokenizer.from_file(f"{folder}/tokenizer.json")).no_padding()

    def answer(texts: list[str]) -> None:
        """A batch holds texts of one length, so nothing is padded."""
        by_length: dict[int, list] = {}
        for text in tokenizer.encode_batch(texts):
            by_length.setdefault(len(text.ids), []).append(text.ids)
        for length, rows in by_length.items():
            for ids in np.array_split(rows, min(len(rows), len(rows) * length // BATCH_TOKENS + 1)):
                masks = {"attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
                graph.run(None, {"input_ids": ids} | masks)[0].mean(axis=1)

    return answer


def fasttext_words(text: str) -> str:
    return " ".join(re.findall(r"\w+|[^\w\s]", text.lower()))


def fasttext(path: str) -> Answer:
    import fasttext

    model = fasttext.load_model(path)
    return lambda texts: model.predict(list(map(fasttext_words, texts)))


def seconds_of(answer: Answer, texts: list[str]) -> float:
    began = time.perf_counter()
    answer(texts)
    return time.perf_counter() - began


def main(kind: str, path: str, questions: str = "") -> None:
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    (answer := globals()[kind](path))(["Why is the sky blue?"])
    if not questions:
        return
    with Path(questions).open(encoding="utf-8", newline="") as file:
        texts = [row["question_text"] for row in csv.DictReader(file)]
    end = time.monotonic() + SECONDS_ALONE
    alone = [seconds_of(answer, [text]) for text in texts if time.monotonic() < end]
    texts = texts[:: 5 if kind == "minilm" else 1]
    bulk = seconds_of(answer, texts) / len(texts)
    peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6
    print(json.dumps({"alone": 1000 * statistics.median(alone), "bulk": 1000 * bulk, "peak": peak}))


if __name__ == "__main__":
    main(*sys.argv[1:])
