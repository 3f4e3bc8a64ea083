"""A run's out-of-fold mistakes: all of them as a table, and the worst as heat maps."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from quora_han.analysis.attention import read_attention, shown_member
from quora_han.analysis.explanation import Explanation, Sentence, in_words
from quora_han.data.spreadsheet import write_sheet
from quora_han.training.outputs import check_output
from quora_han.training.records import mistaken_rows
from quora_han.training.run import Run, as_run, read_training_rows

# A mistake's text is drawn up to this length.
MISTAKE_CHARACTERS = 5000


def explain_mistakes(run: Run | Path | str, *, attention: bool = True) -> list[Explanation]:
    """The most confident false alarms, then misses, as the models that held them out saw them.

    Without `attention` they are plain text, which needs neither the vectors nor TensorFlow.
    """
    run = as_run(run)
    task = run.task
    records = run.analysis()["mistakes"]
    whole = mistaken_rows(records)
    rows = whole.with_columns(
        [[text[:MISTAKE_CHARACTERS] for text in own] for own in whole.columns()]
    )
    texts, whole_texts = rows.whole_texts(), whole.whole_texts()
    if attention:
        member = shown_member(run).member.name
        documents = read_attention(run, rows, [record["fold"] for record in records])
    else:
        member = next(iter(run.members))
        documents = [[Sentence(0, len(text), cut=False, words=[])] for text in texts]

    outputs = [record.get("output", 0) for record in records]
    names = [task.output_name(output) for output in outputs]
    # Reading oof.csv is slow, and only an explanation that names its class needs it.
    predictions = run.tuned_answers() if any(name is not None for name in names) else None
    mistakes = []
    for at, record in enumerate(records):
        mistake = Explanation(
            texts[at],
            record["probability"],
            task.class_threshold(run.decision, task.class_of_output(outputs[at])),
            member,
            documents[at],
            label=record["target"],
            class_name=names[at],
            quantity=task.quantity,
            titles=task.class_titles(run.settings),
        )
        if mistake.text != whole_texts[at]:
            mistake.notes.append(f"Only the first {len(mistake.text):,} characters are drawn.")
        if predictions is not None:
            own = predictions.take(np.array([record["row"]]))
            mistake.answer = task.shown_answer(own.decided, outputs[at])
            labelled = in_words(task.shown_answer(own.targets, outputs[at]))
            mistake.notes.append(f"Labelled {labelled}; predicted {mistake.predicted}.")
        mistakes.append(mistake)
    return mistakes


def write_mistakes(run: Run, out: Path, source: Path | None) -> tuple[int, int]:
    """Write the mistakes, the largest loss first. `source` is the training table, if it has moved.

    Returns how many there are, and how many of them are likely label errors.
    """
    check_output(out, run)
    task = run.task
    oof = run.oof()
    tables, questions, _ = read_training_rows(run, oof["qid"].tolist(), source)
    check_output(out, inputs=tables.paths())

    predictions = run.tuned_answers(oof)
    is_wrong = (predictions.targets != predictions.decided).any(axis=1)
    worst_first = np.argsort(-task.row_losses(predictions).sum(axis=1), kind="stable")
    rows = worst_first[is_wrong[worst_first]]
    texts = questions.rows.take(rows).text_columns()
    label_errors = task.likely_label_errors(predictions)[rows]
    columns: dict[str, Iterable[object]] = {
        "rank": range(1, len(rows) + 1),
        "qid": [questions.ids[row] for row in rows],
        "fold": oof["fold"].to_numpy()[rows].tolist(),
        **task.mistake_table(predictions.take(rows)),
        "likely_label_error": label_errors.astype(int).tolist(),
        **dict(zip(("text", "second_text"), texts, strict=False)),
    }
    write_sheet(out, list(columns), zip(*columns.values(), strict=True))
    return len(rows), int(label_errors.sum())
