"""One fold of `transformer` beside Hugging Face's Trainer, each on one core.

Both have the same encoder, frozen word table, precision, batch size and rows, and both tokenise,
train and predict. The peer pads each batch to its longest text. It needs `pip install accelerate`.
"""

import sys
import tempfile

import numpy as np
import pandas as pd

from benchmarks.generate import source_folder
from benchmarks.timing import timed
from quora_han import load_settings
from quora_han.core.config import DataShape, resolve_member
from quora_han.core.process import configure_process
from quora_han.core.settings import Member
from quora_han.models.features import Texts
from quora_han.models.learner import FitInputs, StepBudget
from quora_han.models.transformer import TransformerLearner
from quora_han.models.transformer_torch import torch, training_precision, transformers
from quora_han.tasks.binary import Binary
from quora_han.tasks.metrics import average_precision

FLOOR, GOAL = 1.2, 2


def ours(member: Member, train: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    learner, rows = TransformerLearner(member, Binary()), np.arange(len(train))
    texts = Texts([*train.question_text, *held_out.question_text], [member], lambda name: None)
    features, step_budget = learner.prepare(texts), StepBudget(learner.steps(len(train)))
    lesson = rows, train[["target"]].to_numpy(), np.ones((len(train), 1))
    fitted = learner.fit(features, FitInputs(*lesson, (0, 0), step_budget, lambda _: {}))
    return learner.load(fitted.weights).logits(features, len(train) + np.arange(len(held_out)))


def peer(member: Member, train: pd.DataFrame, held_out: pd.DataFrame) -> np.ndarray:
    tokenizer = transformers.AutoTokenizer.from_pretrained(member.encoder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(member.encoder)
    model.get_input_embeddings().requires_grad_(False)

    def records(table: pd.DataFrame) -> list[dict]:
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


def main(rows: int) -> int:
    torch.set_num_threads(1)
    table = pd.read_csv(source_folder() / "train.csv", na_filter=False, nrows=rows)
    held_out = table[::5]
    settings = load_settings("transformer", epochs=2, batch_size=64)
    member, seconds = resolve_member("transformer", settings, DataShape(rows), {}), []
    for side in (peer, ours):
        side(member, table[:8], table[:8])  # Imports and downloads are not timed.

        def fold(side=side) -> None:
            logits = side(member, table.drop(held_out.index), held_out)
            print(side.__name__, f"AP {average_precision(held_out[['target']].values, logits):.3f}")

        seconds.append(timed(fold))
    ratio = seconds[0] / seconds[1]
    work = f"One fold of `transformer` on {len(table):,} rows; `Trainer`"
    print(f"| {work} | {seconds[0]:.1f} | {seconds[1]:.1f} | {ratio:.2f}× | {FLOOR}× | {GOAL}× |")
    return int(ratio < FLOOR)


if __name__ == "__main__":
    configure_process()
    sys.exit(main(int(sys.argv[1]) if sys.argv[1:] else 30_000))
