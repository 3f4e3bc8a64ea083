"""A fold's curves and graph as the bytes of a TensorBoard file."""

import tempfile
import time
from pathlib import Path

from quora_han.model.backend import tf
from quora_han.model.engine import Engine


def tensorboard_events(engine: Engine, history: list[dict[str, float]]) -> bytes:
    graph = engine.traced_outputs.get_concrete_function().graph.as_graph_def()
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
