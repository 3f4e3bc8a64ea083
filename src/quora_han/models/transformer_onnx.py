"""Fine-tuned encoders as ONNX graphs.

The folds of a member differ only in their weights. So PyTorch's exporter traces the first, and
each fold's graph is that trace with its own weights put in.
"""

import logging
import warnings

import numpy as np
import onnx
import safetensors.numpy

from quora_han.core.errors import RunError
from quora_han.core.settings import Member
from quora_han.models.encoder_torch import TorchEncoderNetwork
from quora_han.models.learner import TENSOR_FILE, Parts, Weights
from quora_han.models.onnx_graph import IR_VERSION, OPSET
from quora_han.models.sentence_encoder import DESCRIPTION_FILE, ONNX_FILE, TOKENIZER_FILE
from quora_han.models.transformer_torch import EncoderModel, torch
from quora_han.tasks.task import Task


def encoder_parts(member: Member, task: Task, models: list[Weights], texts_per_row: int) -> Parts:
    """The files of an exported transformer: a graph for each of `models`, and their tokeniser."""
    first = EncoderModel.restored(models[0], member, task)
    first.network.encoder.set_attn_implementation("eager")
    traced = trace_encoder(TraceableModel(first), member.encoder, first.reads_types(texts_per_row))
    graphs = {f"{number}.onnx": with_weights(traced, own) for number, own in enumerate(models)}
    return {
        **graphs,
        "encoders.json": {"graphs": list(graphs), "padding": first.padding_id},
        "tokenizer.json": models[0]["tokenizer"].item(),
    }


class TraceableModel(torch.nn.Module):
    """An `EncoderModel` on the CPU, as the module that PyTorch's exporter needs."""

    def __init__(self, model: EncoderModel) -> None:
        super().__init__()
        self.model = model
        self.network = model.network.cpu()

    def forward(
        self, ids: torch.Tensor, mask: torch.Tensor, types: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The logits (texts, outputs). The graph's inputs are named after these arguments."""
        return self.model.forward(ids, mask, types)


def with_traced_network(files: dict[str, bytes], name: str) -> dict[str, bytes]:
    """The files of the frozen encoder `name`, with an ONNX graph in place of PyTorch's two."""
    layers = TorchEncoderNetwork(files).layers
    layers.set_attn_implementation("eager")
    traced = trace_encoder(TraceableStates(layers), name)
    kept = {own: files[own] for own in (DESCRIPTION_FILE, TOKENIZER_FILE)}
    return kept | {ONNX_FILE: graph_file(traced, [], list(traced.graph.initializer))}


class TraceableStates(torch.nn.Module):
    """A frozen encoder's layers on the CPU, with the inputs that ONNX copies on the hub have."""

    def __init__(self, layers: torch.nn.Module) -> None:
        super().__init__()
        self.layers = layers.cpu()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        """The last layer's states (texts, tokens, width)."""
        return self.layers(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


def trace_encoder(module: torch.nn.Module, name: str, with_types: bool = False) -> onnx.ModelProto:
    """The graph of a module that takes token ids, a mask and perhaps types, of any shape.

    It is not optimised, so each weight keeps the name by which `with_weights` finds it.
    """
    ids = torch.zeros(2, 3, dtype=torch.long)
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    inputs = (ids, mask, 1 - mask) if with_types else (ids, mask)
    any_shape = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                module.eval(),
                inputs,
                dynamic_shapes=[any_shape] * len(inputs),
                dynamo=True,
                optimize=False,
                verbose=False,
                opset_version=OPSET,
            )
    except Exception as error:  # Tracing runs the architecture's own code, which may raise any.
        cause = " ".join(str(error.__cause__ or error).split())
        raise RunError(
            f"PyTorch cannot write {name} as ONNX ({cause:.200}). Choose another "
            "encoder, or let it teach a HAN with `train --teacher RUN`, and export that."
        ) from None
    return program.model_proto


def with_weights(traced: onnx.ModelProto, weights: Weights) -> bytes:
    """The file of the traced graph, with one model's weights in place of those that it has.

    They stay in half precision, as the run has them, and are cast to float32 when it is opened.
    """
    saved = safetensors.numpy.load(weights[TENSOR_FILE].tobytes())
    tensors = {f"network.{name}": tensor for name, tensor in saved.items()}
    constants = []
    casts = []
    for constant in traced.graph.initializer:
        name = constant.name
        if name in tensors and tensors[name].dtype == np.float16:
            half = onnx.numpy_helper.from_array(tensors[name], f"{name}.half")
            cast = onnx.helper.make_node("Cast", [half.name], [name], to=onnx.TensorProto.FLOAT)
            constants.append(half)
            casts.append(cast)
        else:
            constants.append(constant)
    return graph_file(traced, casts, constants)


def graph_file(
    traced: onnx.ModelProto, casts: list[onnx.NodeProto], constants: list[onnx.TensorProto]
) -> bytes:
    """The file of the traced graph with these constants, which `casts` first convert."""
    for node in traced.graph.node:
        node.ClearField("metadata_props")  # These hold stack traces, which name local files.
    graph = onnx.helper.make_graph(
        [*casts, *traced.graph.node], "encoder", traced.graph.input, traced.graph.output, constants
    )
    model = onnx.helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=traced.opset_import, functions=traced.functions
    )
    return model.SerializeToString()
