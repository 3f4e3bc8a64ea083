"""A fold's curves and graph as the bytes of a TensorBoard file."""

import tempfile
import time
from functools import partial
from pathlib import Path

from quora_han.learners.neural.backend import tf
from quora_han.learners.neural.devices import on_best_path
from quora_han.learners.neural.engine import Blueprint, reader_for
from quora_han.learners.texts import Embedded
from quora_han.settings.settings import Member
from quora_han.tasks.task import Task


def tensorboard_events(
    member: Member, task: Task, features: Embedded, history: list[dict[str, float]]
) -> bytes:
    blueprint = partial(Blueprint, member, task, features.vectors.shape[1])
    graph = on_best_path(
        False, lambda path: reader_for(blueprint(path))
    ).outputs.graph.as_graph_def()
    event, summary = tf.compat.v1.Event, tf.compat.v1.Summary
    events = [event(file_version="brain.Event:2"), event(graph_def=graph.SerializeToString())]
    for epoch, figures in enumerate(history, 1):
        values = [summary.Value(tag=tag, simple_value=value) for tag, value in figures.items()]
        events.append(event(step=epoch, wall_time=time.time(), summary=summary(value=values)))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "events"
        with tf.io.TFRecordWriter(str(path)) as writer:
            for record in events:
                writer.write(record.SerializeToString())
        return path.read_bytes()
