"""A network's traced graphs, for prediction and for training, and how a batch reaches them.

Tracing a graph takes seconds, and a run may train dozens of folds and seeds of one network. So a
process keeps its graphs from one job to the next, under a `GraphSpec`, and no graph belongs to one
set of weights:

- A `ForwardPass` takes the weights as an argument, so all folds and all threads share one.
- A `Trainer` holds variables, so it is lent to one job at a time, which draws them again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from quora_han.core.plugins import AddedPart
from quora_han.core.settings import ADDED_PARTS, Member, Trait, setting_names
from quora_han.models.features import COUNT_FEATURES, Batch, EmbeddedCorpus
from quora_han.models.neural.backend import BUILD_LOCK, Tensor, execution_for, keras, tf
from quora_han.models.neural.networks import BatchArrays, BatchTensors, Network
from quora_han.tasks.task import Task

# A process keeps the graphs of this many different networks, and drops the least recently used.
CACHED_SPECS = 8
# Members that differ only in these settings, such as the seed, can share a graph.
UNTRACED_SETTINGS = setting_names(Trait.UNTRACED)
# A step's seed is two int64s, which travel as this many int32s.
SEED_LENGTH = 4
# In float16 the loss is scaled up, so that small gradients do not round to zero. The scale starts
# here, doubles over 2,000 steps that do not overflow, and is halved by one that does.
FIRST_LOSS_SCALE = 2.0**15
LOSS_SCALE_GROWTH = 2 ** (1 / 2000)
LOSS_SCALE_CUT = 0.5


class StepInputs(NamedTuple):
    """One batch, as the four arrays that a traced graph takes. `InputLayout` explains them."""

    vectors: np.ndarray  # (distinct words, dim)
    floats: np.ndarray  # The other arrays of floats, flattened and end to end.
    indices: np.ndarray  # The arrays of integers, likewise.
    header: np.ndarray  # Each array's start, size and shape, and then the seed.

    def as_tensors(self) -> tuple[Tensor, ...]:
        """The four arrays, ready to pass to a graph."""
        return tuple(map(tf.constant, self))


class InputLayout:
    """Joins a batch's many arrays into four, and splits them again inside the graph.

    A HAN's layers need about twenty arrays for each batch, and every array that is passed to a
    graph costs a copy to the GPU. Joined, they cost three: the word vectors, the other floats and
    the indices. The fourth array, the header, says where each one lies, and stays on the host.

    The types decide what is copied. TensorFlow keeps int32 tensors on the host, where it also wants
    sizes and seeds. So with a GPU the header is int32 and the indices are int64, and nothing ever
    has to come back from the GPU.

    `example` is any batch's arrays. Every batch has as many, with the same types and ranks.
    """

    def __init__(self, example: BatchArrays, dim: int, path: str) -> None:
        self.example = example
        self.index_type = np.int32 if path == "packed" else np.int64
        self.signature = (
            tf.TensorSpec([None, dim], tf.float32),
            tf.TensorSpec([None], tf.float32),
            tf.TensorSpec([None], self.index_type),
            tf.TensorSpec([None], tf.int32),
        )

    def join(
        self, vectors: np.ndarray, arrays: BatchArrays, seed: Sequence[int] = (0, 0)
    ) -> StepInputs:
        """Join a batch's arrays, in numpy. `seed` is for dropout."""
        floats: list[np.ndarray] = []
        indices: list[np.ndarray] = []
        header: list[int] = []
        floats_end = 0
        indices_end = 0
        for array in chain(*arrays.values()):
            if array.dtype.kind == "i":
                indices.append(array)
                header += [indices_end, array.size, *array.shape]
                indices_end += array.size
            else:
                floats.append(array)
                header += [floats_end, array.size, *array.shape]
                floats_end += array.size
        header += np.array(seed, np.int64).view(np.int32).tolist()
        return StepInputs(
            vectors,
            np.concatenate(floats, axis=None, dtype=np.float32),
            np.concatenate(indices, axis=None, dtype=self.index_type),
            np.array(header, np.int32),
        )

    def split(self, step_inputs: Sequence[Tensor]) -> tuple[Tensor, BatchTensors, Tensor]:
        """Undo `join`, in the graph: return the word vectors, the arrays and the seed."""
        vectors, floats, indices, header = step_inputs
        field_lengths = []
        for example in chain(*self.example.values()):
            field_lengths += [1, 1, example.ndim]
        fields = iter(tf.split(header, [*field_lengths, SEED_LENGTH]))

        def next_tensor(example: np.ndarray) -> Tensor:
            start, size, shape = islice(fields, 3)
            is_index = example.dtype.kind == "i"
            tensor = tf.slice(indices if is_index else floats, start, size)
            if example.ndim > 1:
                tensor = tf.reshape(tensor, shape)
            if not is_index:  # Layers and losses need to know how many columns there are.
                tensor = tf.ensure_shape(tensor, [None, *example.shape[1:]])
            return tensor

        tensors = {
            name: [next_tensor(example) for example in examples]
            for name, examples in self.example.items()
        }
        return vectors, tensors, next(fields)


class GraphSpec:
    """All that decides a network's graph. Two specs are equal if they can share one.

    `dim` is the width of a word vector, and `path` is a compute path.
    """

    def __init__(
        self, member: Member, task: Task, dim: int, path: str, texts_per_row: int = 1
    ) -> None:
        self.member = member
        self.task = task
        self.dim = dim
        self.path = path
        self.texts_per_row = texts_per_row
        self.plugin_loss = chosen_plugin("loss", member.loss, member)
        # A plug-in can be loaded again with other code, so its name alone does not identify it.
        plugins = (chosen_plugin("model", member.model, member), self.plugin_loss)
        settings = [
            (key, value) for key, value in member.flat().items() if key not in UNTRACED_SETTINGS
        ]
        self.key = (*settings, *plugins, task.outputs, task.link, dim, path, texts_per_row)

    @classmethod
    def of(cls, member: Member, task: Task, features: EmbeddedCorpus, path: str) -> Self:
        """The spec of a network that reads these features."""
        return cls(member, task, features.vectors.shape[1], path, features.texts_per_row)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphSpec) and self.key == other.key

    def build_network(self) -> Network:
        """A new network, whose weights are yet to be drawn or loaded."""
        return Network(self.member, self.dim, self.task.outputs, self.path, self.texts_per_row)

    def example_batch(self) -> Batch:
        """A batch of one word, from which `InputLayout` learns the arrays' types and ranks."""
        one = np.ones(1, int)
        return Batch(
            vectors=np.zeros((1, self.dim)),
            tuned_rows=one,
            words=one,
            sentences=one,
            documents=one,
            texts=one,
            counts=np.zeros((1, COUNT_FEATURES)),
        )


def chosen_plugin(setting: str, name: str, member: Member) -> AddedPart | None:
    """The plug-in's function that `setting=name` chooses, or None if that name is built in."""
    if name not in ADDED_PARTS[setting]:
        return None
    return ADDED_PARTS[setting][name].of(member)


def trace(
    function: Callable[..., object], path: str, *signature: object
) -> tf.types.experimental.ConcreteFunction:
    """Trace `function` into a graph that takes arguments of this signature, of any batch size."""
    with execution_for(path):
        return tf.function(function, autograph=False).get_concrete_function(*signature)


class ForwardPass:
    """A network as a pure function of its weights and a batch, which any thread may call."""

    def __init__(self, spec: GraphSpec) -> None:
        self.path = spec.path
        self.network = spec.build_network()
        example = self.network.batch_arrays(spec.example_batch(), training=False)
        self.layout = InputLayout(example, spec.dim, spec.path)
        variables = self.network.named_weights()
        # The weights' shapes by name, in the order in which `run` takes the weights.
        self.shapes = {name: tuple(variable.shape) for name, variable in variables.items()}
        weights = [tf.TensorSpec(variable.shape, variable.dtype) for variable in variables.values()]
        self.traced_forward = trace(self.forward, spec.path, weights, self.layout.signature)

    def pack(self, batch: Batch) -> StepInputs:
        """Prepare a batch for `run`. This is all numpy, so another thread can do it ahead."""
        return self.layout.join(batch.vectors, self.network.batch_arrays(batch, training=False))

    def run(self, weights: list[Tensor], step_inputs: StepInputs) -> list[np.ndarray]:
        """The logits (documents, outputs), followed by any attention on words and sentences."""
        with execution_for(self.path):
            outputs = self.traced_forward(weights, step_inputs.as_tensors())
            return [output.numpy() for output in outputs]

    def forward(self, weights: list[Tensor], step_inputs: Sequence[Tensor]) -> list[Tensor]:
        """The function that is traced: the network, with `weights` in place of its variables."""
        with tf.name_scope("inputs"):
            vectors, tensors, _ = self.layout.split(step_inputs)
        variables = self.network.named_weights().values()
        with keras.StatelessScope(zip(variables, weights, strict=True)):
            return self.network(vectors, tensors)


def sigmoid_loss(targets: Tensor, logits: Tensor, member: Member) -> Tensor:
    """Binary cross-entropy for each output, with positives weighted by `positive_weight`."""
    return tf.nn.weighted_cross_entropy_with_logits(targets, logits, member.positive_weight)


def softmax_loss(targets: Tensor, logits: Tensor, member: Member) -> Tensor:
    """Each class's term of the categorical cross-entropy."""
    return -targets * tf.nn.log_softmax(logits)


def squared_loss(targets: Tensor, logits: Tensor, member: Member) -> Tensor:
    """Half the squared error of each output."""
    return tf.square(logits - targets) / 2


# By `Task.link`. Each takes targets and logits (rows, outputs), and returns terms of that shape,
# which add up to a row's loss.
LINK_LOSSES = {"sigmoid": sigmoid_loss, "softmax": softmax_loss, "identity": squared_loss}


class Trainer:
    """A network, its optimizer, and their traced training step. It serves one job at a time.

    A job calls `start` once, and then `pack` and `step` for each batch.
    """

    def __init__(self, spec: GraphSpec) -> None:
        self.spec = spec
        self.network = spec.build_network()
        if spec.member.optimizer == "adam":
            self.optimizer = keras.optimizers.Adam()
        else:
            self.optimizer = keras.optimizers.SGD(momentum=spec.member.momentum)
        self.optimizer.build(self.network.trainable_weights)
        # The steps' losses add up on the GPU, because fetching each one would make it wait.
        self.loss_sum = tf.Variable(0.0)
        self.loss_scale = tf.Variable(FIRST_LOSS_SCALE)
        state = (*self.optimizer.variables, self.loss_sum, self.loss_scale)
        self.initial_state = [(variable, variable.numpy()) for variable in state]

        example = self.batch_arrays(spec.example_batch(), np.zeros((1, spec.task.outputs)), 1)
        self.layout = InputLayout(example, spec.dim, spec.path)
        self.traced_step = trace(self.update, spec.path, self.layout.signature)

    def start(self, random: np.random.Generator) -> None:
        """Begin a job, with weights drawn from `random` and an optimizer that remembers nothing."""
        self.network.initialise(random)
        for variable, value in self.initial_state:
            variable.assign(value)

    def pack(
        self, batch: Batch, targets: np.ndarray, seed: Sequence[int], row_weights: ArrayLike = 1
    ) -> StepInputs:
        """Prepare a batch for `step`. This is all numpy, so another thread can do it ahead.

        Shapes: targets (documents, outputs), and row_weights (documents, 1) or one number for all.
        `seed` is two integers, which decide the step's dropout.
        """
        return self.layout.join(batch.vectors, self.batch_arrays(batch, targets, row_weights), seed)

    def step(self, step_inputs: StepInputs, learning_rate: float) -> None:
        """Update the weights on one batch, and add its loss to `loss_sum`."""
        # The rate follows the job's deadline, so it is not yet known when the batch is packed.
        step_inputs.floats[0] = learning_rate
        with execution_for(self.spec.path):
            self.traced_step(step_inputs.as_tensors())

    def batch_arrays(
        self, batch: Batch, targets: np.ndarray, row_weights: ArrayLike
    ) -> BatchArrays:
        """The arrays of the optimizer and the loss, and then those of the network."""
        # The gradient of a mean would send the number of rows to the GPU. So the weights are
        # divided by it here, and the loss is a sum.
        loss_weights = np.broadcast_to(np.divide(row_weights, len(targets)), targets.shape)
        return {
            "learning_rate": [np.zeros(1)],  # It comes first, so that `step` can fill it in.
            "loss": [targets.astype(np.float32), loss_weights],
            **self.network.batch_arrays(batch, training=True),
        }

    def update(self, step_inputs: Sequence[Tensor]) -> None:
        """The function that is traced: find the gradients, and apply them."""
        vectors, tensors, seed = self.layout.split(step_inputs)
        with tf.GradientTape() as tape:
            loss = self.loss(vectors, tensors, seed)
        if self.spec.path == "mixed":
            gradients = self.float16_gradients(tape, loss)
        else:
            gradients = self.gradients(tape, loss)
        [learning_rate] = tensors["learning_rate"]
        self.optimizer.learning_rate.assign(learning_rate[0])
        self.optimizer.apply(gradients, self.network.trainable_weights)
        self.loss_sum.assign_add(loss)

    def loss(self, vectors: Tensor, tensors: BatchTensors, seed: Tensor) -> Tensor:
        """The batch's weighted mean loss, plus any penalties that a plug-in's layers add."""
        spec = self.spec
        targets, loss_weights = tensors["loss"]
        logits = self.network(vectors, tensors, seed=seed)[0]
        if spec.plugin_loss is None:
            losses = LINK_LOSSES[spec.task.link](targets, logits, spec.member)
        else:
            # A plug-in may return a loss for each row or for each output. Either way, it is the
            # mean that is lowered.
            losses = spec.plugin_loss(targets, logits)
            if losses.shape.rank == 1:
                losses = losses[:, None]
            loss_weights /= spec.task.outputs
        return sum(self.network.losses, tf.reduce_sum(losses * loss_weights))

    def gradients(
        self, tape: tf.GradientTape, loss: Tensor, scale: Tensor | None = None
    ) -> list[Tensor]:
        """The gradient of `loss` for each trainable weight, times `scale` if there is one."""
        variables = [weight.value for weight in self.network.trainable_weights]
        found = tape.gradient(loss, variables, output_gradients=scale, unconnected_gradients="zero")
        return [tf.convert_to_tensor(gradient) for gradient in found]

    def float16_gradients(self, tape: tf.GradientTape, loss: Tensor) -> list[Tensor]:
        """The gradients by way of loss scaling. They are all zero if any of them overflowed.

        Keras' own loss scaling branches on the overflow, which makes the host wait for the GPU.
        """
        scale = self.loss_scale.read_value()
        scaled = self.gradients(tape, loss, scale)
        finite = tf.math.is_finite(tf.add_n([tf.reduce_sum(gradient) for gradient in scaled]))
        gradients = [tf.where(finite, gradient / scale, 0.0) for gradient in scaled]
        self.loss_scale.assign(scale * tf.where(finite, LOSS_SCALE_GROWTH, LOSS_SCALE_CUT))
        return gradients


@lru_cache(CACHED_SPECS)
def cached_forward_pass(spec: GraphSpec) -> ForwardPass:
    """The forward pass for a spec. Call it under BUILD_LOCK."""
    return ForwardPass(spec)


@lru_cache(CACHED_SPECS)
def idle_trainers(spec: GraphSpec) -> list[Trainer]:
    """The trainers for a spec that no job is using. It is the same list each time."""
    return []


def forward_pass_for(spec: GraphSpec) -> ForwardPass:
    """This process's forward pass for a spec, which is traced on first use."""
    with BUILD_LOCK:
        return cached_forward_pass(spec)


@contextmanager
def borrowed_trainer(spec: GraphSpec) -> Iterator[Trainer]:
    """Lend an idle trainer for a spec, or a new one if none is idle.

    A trainer whose job raised an error is not lent again.
    """
    with BUILD_LOCK:
        idle = idle_trainers(spec)
        trainer = idle.pop() if idle else Trainer(spec)
    yield trainer
    idle.append(trainer)
