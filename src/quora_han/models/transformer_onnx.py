"""Fine-tuned encoders as ONNX, through PyTorch's exporter."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx

from quora_han.core.errors import RunError
from quora_han.core.settings import Member
from quora_han.models.learner import TENSOR_FILE, Parts, Weights
from quora_han.models.onnx_graph import IR_VERSION, OPSET
from quora_han.models.transformer import require_extra
from quora_han.tasks.task import Task


def traced_encoder(member: Member, task: Task, weights: Weights) -> tuple[onnx.ModelProto, int]:
    """The graph, and the id that pads. It is not optimised, so each weight keeps its name."""
    from quora_han.models.transformer_torch import EncoderModel, torch

    model = EncoderModel.restored(weights, member, task)
    model.network.encoder.set_attn_implementation("eager")

    class Traced(torch.nn.Module):
        def forward(self, ids: Any, mask: Any) -> Any:
            return model.forward(ids, mask)

    (traced := Traced()).network = model.network.cpu()
    example = torch.zeros(2, 3, dtype=torch.long), torch.tensor([[1, 1, 1], [1, 1, 0]])
    options = {"dynamo": True, "optimize": False, "verbose": False, "opset_version": OPSET}
    shapes = [dict.fromkeys([0, 1], torch.export.Dim.DYNAMIC)] * 2
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(traced.eval(), example, dynamic_shapes=shapes, **options)
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise RunError(
            f"PyTorch cannot write {member.encoder} as ONNX ({cause:.200}). Choose another "
            "encoder, or let it teach a HAN with `train --teacher RUN`, and export that."
        ) from None
    return program.model_proto, model.padding


def with_weights(traced: onnx.ModelProto, weights: Weights) -> bytes:
    """They stay in half precision, as the run has them, and widen when the graph is opened."""
    from safetensors.numpy import load

    tensors = {f"network.{k}": v for k, v in load(weights[TENSOR_FILE].tobytes()).items()}
    constants, casts = [], []
    for constant in traced.graph.initializer:
        if (own := tensors.get(name := constant.name)) is not None and own.dtype == np.float16:
            constant = onnx.numpy_helper.from_array(own, f"{name}.half")
            casts.append(onnx.helper.make_node("Cast", [constant.name], [name], to=1))
        constants.append(constant)
    old = traced.graph
    for node in old.node:
        node.ClearField("metadata_props")  # Stack traces, which name local files.
    graph = onnx.helper.make_graph([*casts, *old.node], "encoder", old.input, old.output, constants)
    kept = {"opset_imports": traced.opset_import, "functions": traced.functions}
    return onnx.helper.make_model(graph, ir_version=IR_VERSION, **kept).SerializeToString()


def encoder_parts(member: Member, task: Task, models: list[Weights]) -> Parts:
    require_extra("torch", "transformers", "onnxscript")
    traced, padding = traced_encoder(member, task, models[0])
    graphs = {f"{at}.onnx": with_weights(traced, weights) for at, weights in enumerate(models)}
    about = {"graphs": list(graphs), "padding": padding}
    return graphs | {"encoders.json": about, "tokenizer.json": models[0]["tokenizer"].item()}
