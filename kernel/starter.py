"""A Hierarchical Attention Network for Quora Insincere Questions, in plain Keras 3.

    read -> tokenise -> GloVe -> network -> k-fold training -> F1 threshold -> submission.csv

One GRU reads the words of each sentence, and attention pools them into a sentence vector. A second
GRU and attention do the same with the sentences (Yang et al. 2016). Beside them, a small CNN picks
out single words and pairs (Kim 2014).

Attach the competition, turn the GPU on, and run this as a script or as one notebook cell. It needs
no internet and no other data, and it watches the clock so as to end within the two hours.
"""

import io
import math
import os
import re
import time
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

os.environ.setdefault("KERAS_BACKEND", "tensorflow")  # Or "torch", or "jax".

import keras
import numpy as np
import pandas as pd
from keras import layers, ops
from sklearn.metrics import average_precision_score, precision_recall_curve
from sklearn.model_selection import StratifiedKFold

# ---- Settings ----

COMPETITION = "quora-insincere-questions-classification"
GLOVE_FILE = "glove.840B.300d/glove.840B.300d.txt"
GLOVE_DIM = 300

MAX_WORDS = 40  # A longer sentence is read as several.
MAX_SENTENCES = 8  # Later sentences are dropped.

UNITS = 64  # In each direction of each GRU.
ATTENTION_UNITS = 64
CNN_WIDTHS = (1, 2)  # In words. With () there is no CNN.
CNN_FILTERS = 128
SPATIAL_DROPOUT = 0.1  # Drops whole dimensions of a sentence's word vectors.
DROPOUT = 0.2  # Before the last layer.

FOLDS = 5
EPOCHS = 4
BATCH_SIZE = 512
PEAK_LEARNING_RATE = 0.003
SEED = 0

# A sample of the data needs more steps in an epoch, and overfits sooner.
SMALL_DATA_ROWS = 200_000
SMALL_DATA_BATCH_SIZE = 128
SMALL_DATA_SPATIAL_DROPOUT = 0.2

TIME_BUDGET = 6900  # In seconds. Kaggle stops a GPU kernel at 7,200.
SPARE_SECONDS = 60  # Kept out of the budget, for the imports and for writing the files.

Question = list[list[int]]  # Its sentences, each a list of word ids.
Tensor = Any  # Its type depends on the backend.


# ---- 1. Find the files ----


def find_inputs() -> tuple[Path, Path | zipfile.Path]:
    """Return the competition's folder and the GloVe file, wherever Kaggle has mounted them."""
    root = Path(os.environ.get("KAGGLE_INPUT_DIR") or "/kaggle/input")
    for folder in (root / COMPETITION, root / "competitions" / COMPETITION, root):
        if (folder / "train.csv").is_file() and (folder / "test.csv").is_file():
            break
    else:
        raise missing_input("train.csv and test.csv", root)

    for unpacked in (GLOVE_FILE, f"embeddings/{GLOVE_FILE}", Path(GLOVE_FILE).name):
        if (folder / unpacked).is_file():
            return folder, folder / unpacked
    if (folder / "embeddings.zip").is_file():
        zipped = zipfile.Path(folder / "embeddings.zip", GLOVE_FILE)
        if zipped.exists():
            return folder, zipped
    raise missing_input(f"{GLOVE_FILE}, in embeddings.zip or unpacked", root)


def missing_input(wanted: str, root: Path) -> FileNotFoundError:
    """Make an error that says what is missing, and lists what is there."""
    mounted = sorted([*root.glob("*"), *root.glob("*/*"), *root.glob("competitions/*/*")])
    listing = "\n".join(f"  {path.relative_to(root)}" for path in mounted[:60]) or "  nothing"
    return FileNotFoundError(
        f"Found no {wanted}. Attach the competition {COMPETITION}, or set KAGGLE_INPUT_DIR to "
        f"the folder of its files.\nMounted under {root}:\n{listing}"
    )


# ---- 2. Tokenise ----

PLAIN_QUOTES = str.maketrans("‘’´`“”", "''''\"\"")
FORMULA = re.compile(r"\[math\].*?\[/math\]", re.DOTALL)
# A sentence ends at . ? or !, but not after "U.S." or "Mr.", nor before a small letter.
SENTENCE_BREAK = re.compile(r"(?<=[.?!])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+(?![a-z\s])")
# Tokens are cut as GloVe's were, and keep their case: it knows "Trump" and "'s", not "Trump's".
TOKEN = re.compile(
    r"""
      \w+(?=n't\b) | n't\b            # do|n't
    | \b'(?:s|m|d|re|ve|ll)\b         # it|'s
    | \d+(?:[.,]\d+)+                 # 3.14 and 10,000
    | \w+ | \S                        # Any other word, or one mark.
    """,
    re.VERBOSE | re.IGNORECASE,
)


def split_question(text: str) -> list[list[str]]:
    """Split a question into sentences of tokens. Even a blank one gets a token to read."""
    text = FORMULA.sub(" formula ", text.translate(PLAIN_QUOTES))
    sentences = []
    for sentence in SENTENCE_BREAK.split(text):
        tokens = TOKEN.findall(sentence)
        for start in range(0, len(tokens), MAX_WORDS):
            sentences.append(tokens[start : start + MAX_WORDS])
    return sentences[:MAX_SENTENCES] or [["<blank>"]]


def tokenise(texts: Iterable[str]) -> tuple[list[Question], list[str]]:
    """Return the questions as word ids, and the word that each id stands for. Id 0 is padding."""
    ids = {"<padding>": 0}
    questions = []
    for text in texts:
        sentences = split_question(text)
        questions.append([[ids.setdefault(word, len(ids)) for word in s] for s in sentences])
    return questions, list(ids)


# ---- 3. Load the GloVe vectors that we need ----


def spellings(word: str) -> list[bytes]:
    """List the forms of a word to look for in GloVe, best first."""
    return [form.encode() for form in (word, word.lower(), word.capitalize(), word.upper())]


def load_glove(path: Path | zipfile.Path, vocabulary: list[str]) -> np.ndarray:
    """Return (words, GLOVE_DIM), with zeros for the padding and for words that GloVe lacks.

    The file has 2.2 million lines, so it is streamed, and only the wanted lines are parsed.
    """
    wanted = {form for word in vocabulary for form in spellings(word)}
    found = {}
    with path.open("rb") as file:
        for line in io.BufferedReader(file, buffer_size=2**20):  # A zip's own buffer is tiny.
            word, _, rest = line.partition(b" ")
            if word in wanted and word not in found:
                numbers = rest.split()
                if len(numbers) == GLOVE_DIM:  # A token with spaces, such as ". . .", has more.
                    found[word] = np.array(numbers, np.float32)
    if not found:
        raise ValueError(f"{path}: no line holds one of our words and {GLOVE_DIM} numbers.")

    vectors = np.zeros((len(vocabulary), GLOVE_DIM), np.float32)
    for row, word in enumerate(vocabulary[1:], start=1):
        known = [form for form in spellings(word) if form in found]
        if known:
            vectors[row] = found[known[0]]
    return vectors


# ---- 4. The network ----
# `keep` is 1 at real steps and 0 at padding, which always comes last. Every layer ignores the
# padding, so a question's probability does not depend on the others in its batch.


def hide_padding(values: Tensor, keep: Tensor) -> Tensor:
    """Push padded steps so low that no softmax or maximum picks them. (rows, steps, dim)."""
    return values + 1e4 * (keep[:, :, None] - 1)


def reverse_steps(values: Tensor, keep: Tensor) -> Tensor:
    """Reverse each row's real steps, and leave its padding last. (rows, steps, dim)."""
    rows, steps, dim = ops.shape(values)
    lengths = ops.cast(ops.sum(keep, axis=1, keepdims=True), "int32")
    step = ops.arange(steps, dtype="int32")[None, :]
    source = ops.where(step < lengths, lengths - 1 - step, step)
    row_starts = steps * ops.arange(rows, dtype="int32")[:, None]
    return ops.take(ops.reshape(values, (-1, dim)), row_starts + source, axis=0)


class Encoder(layers.Layer):
    """One level of the hierarchy: a GRU each way, then attention, with the maximum if asked for.

    Shapes: inputs (rows, steps, dim) and keep (rows, steps) -> (rows, 2 or 4 times units).

    `Bidirectional` would need a mask, and cuDNN refuses one with a row of pure padding, such as
    the second sentence of a one-sentence question. So the backward GRU reads reversed rows: both
    GRUs then meet the padding last, where it changes nothing that we keep, and need no mask.
    """

    def __init__(self, units: int, attention_units: int, activation: str, with_max: bool) -> None:
        super().__init__()
        self.forward_gru = layers.GRU(units, return_sequences=True)
        self.backward_gru = layers.GRU(units, return_sequences=True)
        self.project = layers.Dense(attention_units, activation)
        self.score = layers.Dense(1, use_bias=False)
        self.with_max = with_max

    def call(self, inputs: Tensor, keep: Tensor) -> Tensor:
        """Pool each row's steps into one vector."""
        backward = reverse_steps(self.backward_gru(reverse_steps(inputs, keep)), keep)
        states = ops.concatenate([self.forward_gru(inputs), backward], axis=-1)
        attention = ops.softmax(hide_padding(self.score(self.project(states)), keep), axis=1)
        pooled = ops.sum(attention * states, axis=1)
        if self.with_max:
            return ops.concatenate([pooled, ops.max(hide_padding(states, keep), axis=1)], axis=-1)
        return pooled


class Han(keras.Model):
    """The whole network, over frozen word vectors.

    Shapes: word ids (questions, sentences, words) -> probabilities (questions, 1).
    """

    def __init__(
        self,
        vectors: np.ndarray,
        units: int = UNITS,
        attention_units: int = ATTENTION_UNITS,
        attention_activation: str = "tanh",
        with_max: bool = True,
        cnn_widths: tuple[int, ...] = CNN_WIDTHS,
        cnn_filters: int = CNN_FILTERS,
        spatial_dropout: float = SPATIAL_DROPOUT,
        dropout: float = DROPOUT,
    ) -> None:
        super().__init__()
        self.embed = layers.Embedding(*vectors.shape, weights=[vectors], trainable=False)
        self.spatial_dropout = layers.SpatialDropout1D(spatial_dropout)
        self.word_encoder = Encoder(units, attention_units, attention_activation, with_max)
        self.sentence_encoder = Encoder(units, attention_units, attention_activation, with_max)
        self.convolutions = [layers.Conv1D(cnn_filters, w, padding="same") for w in cnn_widths]
        self.dropout = layers.Dropout(dropout)
        self.classify = layers.Dense(1, "sigmoid")

    def call(self, ids: Tensor) -> Tensor:
        """Read every sentence of the batch as a row of its own, then regroup them by question."""
        questions, sentences, words = ops.shape(ids)
        keep_sentences = ops.cast(ids[:, :, 0] > 0, "float32")
        ids = ops.reshape(ids, (-1, words))
        keep_words = ops.cast(ids > 0, "float32")
        vectors = self.spatial_dropout(self.embed(ids))  # (questions * sentences, words, dim)

        encoded = self.word_encoder(vectors, keep_words)
        encoded = ops.reshape(encoded, (questions, sentences, encoded.shape[-1]))
        features = [self.sentence_encoder(encoded * keep_sentences[:, :, None], keep_sentences)]
        for convolve in self.convolutions:
            matches = hide_padding(convolve(vectors), keep_words)
            matches = ops.reshape(matches, (questions, -1, convolve.filters))
            features.append(ops.relu(ops.max(matches, axis=1)))
        return self.classify(self.dropout(ops.concatenate(features, axis=-1)))


# ---- 5. Batches ----


def padded_shape(question: Question) -> tuple[int, int]:
    """Round the sentences up to a power of two, and the longest one up to a multiple of 8 words.

    JAX compiles the network anew for each shape, and this leaves it at most 20 of them.
    """
    sentences = 2 ** math.ceil(math.log2(len(question)))
    words = 8 * math.ceil(max(map(len, question)) / 8)
    return sentences, words


class Batcher:
    """Groups questions of the same shape, so that little work is spent on padding."""

    def __init__(self, questions: list[Question], batch_size: int) -> None:
        self.questions = questions
        self.batch_size = batch_size
        self.shapes = np.array([padded_shape(question) for question in questions])

    def batches(self, rows: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """Deal the rows into (batches, batch_size), afresh each time. A few repeat to fill up."""
        rows = random.permutation(rows)
        sentences, words = self.shapes[rows].T
        rows = rows[np.lexsort((words, sentences))]
        count = math.ceil(len(rows) / self.batch_size)
        return random.permutation(np.resize(rows, (count, self.batch_size)))

    def pad(self, rows: np.ndarray) -> np.ndarray:
        """Return the word ids as (rows, sentences, words), padded only as far as these need."""
        ids = np.zeros((len(rows), *self.shapes[rows].max(axis=0)), np.int32)
        for place, row in enumerate(rows):
            for number, sentence in enumerate(self.questions[row]):
                ids[place, number, : len(sentence)] = sentence
        return ids


# ---- 6. Train and predict, against the clock ----


def learning_rate(progress: float) -> float:
    """One cycle (Smith 2018), as progress goes from 0 to 1: a short climb, then a cosine fall."""
    climb = 0.2
    if progress < climb:
        return PEAK_LEARNING_RATE * (0.1 + 0.9 * progress / climb)
    fall = (progress - climb) / (1 - climb)
    return PEAK_LEARNING_RATE * (0.01 + 0.99 * (1 + math.cos(math.pi * fall)) / 2)


def train(
    model: Han, batcher: Batcher, epochs: list[np.ndarray], labels: np.ndarray, stop_at: float
) -> None:
    """Take a step on each batch of each epoch, or on as many as fit before the time `stop_at`.

    The schedule follows the steps or the clock, whichever is further on, so a training that is cut
    short still ends at a low learning rate. The clock joins in after a tenth of the time, so that
    the slow first steps leave the schedule alone when there is time enough.
    """
    steps = sum(map(len, epochs))
    clock_from = 0.9 * time.monotonic() + 0.1 * stop_at
    done = 0
    for epoch, batches in enumerate(epochs, start=1):
        losses = []
        for rows in batches:
            now = time.monotonic()
            if now >= stop_at:
                log(f"  out of time: stopped after {done:,} of {steps:,} steps")
                return
            progress = max(done / steps, (now - clock_from) / (stop_at - clock_from))
            model.optimizer.learning_rate = learning_rate(progress)
            losses.append(model.train_on_batch(batcher.pad(rows), labels[rows, None]))
            done += 1
        log(f"  epoch {epoch}: training loss {np.mean(losses):.4f}")


def predict(model: Han, batcher: Batcher, batches: np.ndarray) -> np.ndarray:
    """Return a probability for every question: the model's if it is in `batches`, or else 0."""
    probabilities = np.zeros(len(batcher.questions))
    for rows in batches:
        probabilities[rows] = model.predict_on_batch(batcher.pad(rows))[:, 0]
    return probabilities


def seconds_to_predict(model: Han, batcher: Batcher, batches: np.ndarray) -> float:
    """Estimate the time that `predict` needs from a few batches, and double it for safety."""
    sample = batches[:20]
    predict(model, batcher, sample)  # The first pass also compiles, so it is not timed.
    began = time.monotonic()
    predict(model, batcher, sample)
    return 2 * (time.monotonic() - began) * len(batches) / len(sample)


def cross_validate(
    questions: list[Question], vectors: np.ndarray, labels: np.ndarray, deadline: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Train a model for each fold that fits before `deadline`. The labelled questions come first.

    Return the rows that were held out, their probabilities, and the models' mean probabilities for
    the test questions. No model sees the labels of its held-out rows, not even to stop early.
    """
    is_small = len(labels) < SMALL_DATA_ROWS
    batcher = Batcher(questions, SMALL_DATA_BATCH_SIZE if is_small else BATCH_SIZE)
    spatial_dropout = SMALL_DATA_SPATIAL_DROPOUT if is_small else SPATIAL_DROPOUT
    test_rows = np.arange(len(labels), len(questions))
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(labels, labels)

    scored_rows, out_of_fold, on_test = [], [], []
    for fold, (train_rows, held_out) in enumerate(folds, start=1):
        log(f"fold {fold} of {FOLDS}")
        began = time.monotonic()
        keras.utils.clear_session()
        keras.utils.set_random_seed(SEED * FOLDS + fold)
        random = np.random.default_rng([SEED, fold])
        model = Han(vectors, spatial_dropout=spatial_dropout)
        # JAX needs XLA. On TensorFlow it would only recompile for each shape, and shut out cuDNN.
        model.compile("adam", "binary_crossentropy", jit_compile=keras.backend.backend() == "jax")

        epochs = [batcher.batches(train_rows, random) for _ in range(EPOCHS)]
        to_predict = batcher.batches(np.concatenate([held_out, test_rows]), random)
        stop_at = deadline - seconds_to_predict(model, batcher, to_predict)
        if fold == 1 and stop_at <= time.monotonic():
            raise TimeoutError("No time is left to train. Raise TIME_BUDGET, or use a GPU.")
        train(model, batcher, epochs, labels, stop_at)
        probabilities = predict(model, batcher, to_predict)

        scored_rows.append(held_out)
        out_of_fold.append(probabilities[held_out])
        on_test.append(probabilities[test_rows])
        precision = average_precision_score(labels[held_out], probabilities[held_out])
        log(f"  held-out average precision {precision:.4f}")
        now = time.monotonic()
        if fold < FOLDS and now - began > deadline - now:
            log(f"no time for another fold: stopped after {fold} of {FOLDS}")
            break
    return np.concatenate(scored_rows), np.concatenate(out_of_fold), np.mean(on_test, axis=0)


# ---- 7. The threshold and the submission ----


def best_threshold(labels: np.ndarray, probabilities: np.ndarray) -> tuple[float, float]:
    """Return the threshold at which `probabilities >= threshold` has the best F1, and that F1."""
    precision, recall, thresholds = precision_recall_curve(labels, probabilities)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    best = np.argmax(f1[:-1])  # The curve's last point has no threshold.
    return float(thresholds[best]), float(f1[best])


def log(message: str) -> None:
    """Print a line with the time of day."""
    print(time.strftime("%H:%M:%S"), message, flush=True)


def main() -> None:
    """Write submission.csv, and the probabilities behind it for blending with other models."""
    deadline = time.monotonic() + TIME_BUDGET - SPARE_SECONDS
    # Attention over the only sentence of a question is as intended, but Keras warns of it.
    warnings.filterwarnings("ignore", "You are using a softmax over axis")
    folder, glove = find_inputs()
    log(f"Keras {keras.__version__} on {keras.backend.backend()}, device {ops.ones(1).device}")

    # With no parsing of missing values, a question that reads "NA" or "null" stays text.
    as_text = {"qid": str, "question_text": str}
    train_table = pd.read_csv(folder / "train.csv", dtype=as_text, na_filter=False)
    test_table = pd.read_csv(folder / "test.csv", dtype=as_text, na_filter=False)
    labels = train_table["target"].to_numpy(np.float32)
    log(f"{len(labels):,} questions to train on, {labels.mean():.1%} of them insincere")

    questions, vocabulary = tokenise([*train_table["question_text"], *test_table["question_text"]])
    vectors = load_glove(glove, vocabulary)
    log(f"{len(vocabulary):,} distinct words, {vectors.any(axis=1).mean():.1%} of them in GloVe")

    rows, out_of_fold, on_test = cross_validate(questions, vectors, labels, deadline)
    threshold, f1 = best_threshold(labels[rows], out_of_fold)
    precision = average_precision_score(labels[rows], out_of_fold)
    log(f"out of fold, on {len(rows):,} rows: average precision {precision:.4f}")
    log(f"F1 {f1:.4f} at threshold {threshold:.4f} (tuned on these same rows, so a little high)")

    submission = test_table[["qid"]].assign(prediction=(on_test >= threshold).astype(int))
    submission.to_csv("submission.csv", index=False)
    held_out = train_table.loc[rows, ["qid", "target"]].assign(probability=out_of_fold)
    held_out.sort_index().to_csv("oof_probabilities.csv", index=False)
    test_table[["qid"]].assign(probability=on_test).to_csv("test_probabilities.csv", index=False)
    log(f"wrote submission.csv: {submission['prediction'].sum():,} of {len(submission):,} flagged")


if __name__ == "__main__":
    main()
