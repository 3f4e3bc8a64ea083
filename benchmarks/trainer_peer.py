"""One fold of `transformer` beside Hugging Face's Trainer, each on one core.

Both have the same encoder, frozen word table, precision, batch size and rows, and both tokenise,
train and predict. The peer pads each batch to its longest text. It needs `pip install accelerate`.
"""

import sys
import tempfile
from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks.generate import source_folder
from benchmarks.timing import timed
from quora_han import load_settings
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.process import configure_process
from quora_han.core.settings import Member
from quora_han.data.rows import Rows
from quora_han.models.features import Texts
from quora_han.models.learner import FitInputs, StepBudget
from quora_han.models.transformer import TransformerLearner
from quora_han.models.transformer_torch import torch, training_precision, transformers
from quora_han.tasks.binary import Binary

# How many times as fast as the peer we must be, and would like to be.
FLOOR = 1.2
GOAL = 2
DEFAULT_ROWS = 30_000

# Trains on the first table, and gives the logits (rows, 1) of the second.
Side = Callable[[Member, pd.DataFrame, pd.DataFrame], np.ndarray]


def ours(member: Member, train: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    """One fold through `TransformerLearner`."""
    learner = TransformerLearner(member, Binary())
    texts = Texts(Rows([*train.question_text, *held_out.question_text]), [member], None, None)
    features = learner.prepare(texts)
    fitting = FitInputs(
        rows=np.arange(len(train)),
        targets=train[["target"]].to_numpy(),
        row_weights=np.ones((len(train), 1)),
        seed=(0, 0),
        step_budget=StepBudget(learner.steps(len(train))),
        curve_point=lambda predictor: {},
    )
    predictor = learner.load(learner.fit(features, fitting).weights)
    return predictor.logits(features, len(train) + np.arange(len(held_out)))


def peer(member: Member, train: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    """The same fold through `Trainer`, whose two logits a row are made into one."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(member.encoder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(member.encoder)
    model.get_input_embeddings().requires_grad_(False)

    def records(table: pd.DataFrame) -> list[dict[str, object]]:
        ids = tokenizer(table.question_text.tolist(), truncation=True)["input_ids"]
        return [{"input_ids": x, "label": y} for x, y in zip(ids, table.target, strict=True)]

    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            per_device_train_batch_size=member.batch_size,
            per_device_eval_batch_size=member.batch_size,
            num_train_epochs=member.epochs,
            learning_rate=member.learning_rate,
            bf16=training_precision("cpu", True) == torch.bfloat16,
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        padder = transformers.DataCollatorWithPadding(tokenizer)
        trainer = transformers.Trainer(model, arguments, padder, records(train))
        trainer.train()
        return np.diff(trainer.predict(records(held_out)).predictions)


def seconds_for_a_fold(side: Side, member: Member, table: pd.DataFrame) -> float:
    """Time one side with every fifth row held out, and print its average precision."""
    side(member, table[:8], table[:8])  # Imports and downloads are not timed.
    held_out = table[::5]

    def fold() -> None:
        logits = side(member, table.drop(held_out.index), held_out)
        precision = Binary().ranking_score(held_out[["target"]].to_numpy(), logits)
        print(f"{side.__name__} AP {precision:.3f}")

    return timed(fold)


def main(rows: int) -> int:
    """Print a row of the table in the docs. The exit status is 1 if we fall below the floor."""
    torch.set_num_threads(1)
    table = pd.read_csv(source_folder() / "train.csv", na_filter=False, nrows=rows)
    settings = load_settings("transformer", epochs=2, batch_size=64)
    member = resolve_member("transformer", settings, DataShape(rows), {})
    peer_seconds = seconds_for_a_fold(peer, member, table)
    our_seconds = seconds_for_a_fold(ours, member, table)
    ratio = peer_seconds / our_seconds
    work = f"One fold of `transformer` on {len(table):,} rows; `Trainer`"
    figures = f"{peer_seconds:.1f} | {our_seconds:.1f} | {ratio:.2f}× | {FLOOR}× | {GOAL}×"
    print(f"| {work} | {figures} |")
    return int(ratio < FLOOR)


if __name__ == "__main__":
    configure_process()
    sys.exit(main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_ROWS))
