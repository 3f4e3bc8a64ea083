"""What every kind of model offers, and what one training job gives it.

A `Learner` turns texts into its own features, fits weights on some of their rows, and loads those
weights as a `Predictor`. A new one needs only `prepare`, `steps`, `fit` and `load`. The rest of
the class has defaults, and says how the model is tuned, explained, taught and exported.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from quora_han.core.errors import InputError, RunError
from quora_han.core.files import Json
from quora_han.core.settings import ENCODER_VECTORS, Member, MemberSettings, Settings
from quora_han.models.features import Texts, word_encoder
from quora_han.models.sentence_encoder import EncoderChoice
from quora_han.tasks.task import Task

# A probe knows a job's speed once it has taken this many steps and timed them for this long.
PROBE_STEPS = 4
PROBE_SECONDS = 0.8
# A job keeps to its plan for this share of its time. An earlier estimate could cut a job that fits.
WARM_UP_SHARE = 0.2
# In `Weights`, the bytes under this name are saved as a file of their own.
TENSOR_FILE = ".safetensors"

# What a learner makes of the texts, and what its predictor reads.
Features = TypeVar("Features")
# One fitted model, as named arrays.
Weights = dict[str, np.ndarray]
# The files of an exported member, by name: an array for .npy, any value for .json, or else bytes.
Parts = dict[str, Any]
# What `tune` tries for each setting: a tuple (low, high) of numbers, or a list of choices.
SearchRanges = dict[str, tuple[float, float] | list[Any]]


@dataclass
class StepBudget:
    """Counts a job's steps, and shortens the job when they would overrun its time.

    A fit calls `begin` before its first step and `advance` after each. `done` is the number of
    steps so far, and `total` is the number that the job is expected to take at its present speed.
    """

    planned: int  # The steps of a full fit.
    seconds: float = math.inf  # The time allowed, counted from when the budget is made.
    most: int = 0  # The job may grow to this many steps, if there is time.
    probe: bool = False  # Whether to stop as soon as the speed is known.
    report: Callable[[float], None] = lambda share_done: None
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self.started = self.clock()
        self.set_up_seconds = 0.0

    def begin(self) -> None:
        """Start counting steps. The time before the first call is taken as the job's set-up.

        Call it again to start over.
        """
        now = self.clock()
        if not self.set_up_seconds:
            self.set_up_seconds = now - self.started
        self.first_done = now
        self.last_done = now
        self.done = 0
        self.total = self.planned

    def advance(self) -> bool:
        """Count one step, and say whether to take another."""
        self.done += 1
        self.last_done = self.clock()
        spent = self.last_done - self.started
        if self.done == 1:
            # The first step also traces the graph, so it says nothing about the speed.
            self.first_done = self.last_done
        elif self.probe:
            if self.done >= PROBE_STEPS and self.last_done - self.first_done >= PROBE_SECONDS:
                self.total = self.done
        elif spent > WARM_UP_SHARE * self.seconds:
            steps_left = max(0, int((self.seconds - spent) / self.step_seconds()))
            self.total = min(max(self.planned, self.most), self.done + steps_left)
        self.report(self.done / self.total)
        return self.done < self.total

    def progress(self) -> float:
        """Where the middle of the next step lies, from 0 to 1, for a learning-rate schedule."""
        return (self.done + 0.5) / self.total

    def step_seconds(self) -> float:
        """The mean time of a step, leaving out the first. It is never zero."""
        return max(self.last_done - self.first_done, 1e-9) / max(self.done - 1, 1)


class Predictor(ABC, Generic[Features]):
    """One fitted model. It owns its weights and never changes, so threads may share it."""

    @abstractmethod
    def logits(self, features: Features, rows: np.ndarray, threads: int = 1) -> np.ndarray:
        """The logits (len(rows), outputs) of the rows with these numbers, on up to `threads`."""

    def attention(self, features: Features, rows: np.ndarray) -> list[np.ndarray]:
        """The attention on the rows' tokens and on their sentences. Empty if the model has none."""
        return []


@dataclass
class FitInputs:
    """What a learner may know about one job. The held-out labels are not among it."""

    rows: np.ndarray  # The numbers of the rows to train on.
    targets: np.ndarray  # (len(rows), outputs). Soft labels lie between 0 and 1.
    row_weights: np.ndarray  # (len(rows), 1), with a mean of 1.
    seed: tuple[int, int]
    step_budget: StepBudget
    # Scores a model for the learning curve. A fit records the result, and must not act on it.
    curve_point: Callable[[Predictor[Any]], dict[str, float]]
    groups: np.ndarray | None = None  # (len(rows),): each row's group, if the run has any.


@dataclass
class FitResult:
    """What a fit gives back: its weights, a point of the learning curve an epoch, its device."""

    weights: Weights
    history: list[dict[str, float]] = field(default_factory=list)
    device: str = "CPU"


@dataclass(frozen=True)
class Learner(ABC, Generic[Features]):
    """One member's way of learning a task.

    Whatever loads a saved run imports every learner. So a learner's module imports its heavy
    libraries inside the methods that need them.
    """

    member: Member
    task: Task
    texts_per_row: int = 1  # 2 for pairs.

    uses_vectors: ClassVar[bool] = False  # It reads word vectors.
    uses_encoder: ClassVar[bool] = False  # It starts from the pretrained `encoder`.
    gpu_library: ClassVar[str] = ""  # The library with which it can train on a GPU, if any.
    can_be_student: ClassVar[bool] = False  # `train --teacher RUN` gives it soft labels.
    # The kind of member, in `serving/members.py`, that reads its `exported_parts`.
    exported_kind: ClassVar[str | None] = None

    @classmethod
    def needs_vectors(cls, member: MemberSettings) -> bool:
        """Whether such a member reads word vectors from a file or a store."""
        return cls.uses_vectors and set(member.vectors) != {ENCODER_VECTORS}

    @classmethod
    def needs_encoder(cls, member: MemberSettings) -> bool:
        """Whether such a member needs the pretrained `encoder`, if only for its word vectors."""
        return cls.uses_encoder or (cls.uses_vectors and ENCODER_VECTORS in member.vectors)

    def frozen_encoder(self) -> EncoderChoice | None:
        """The encoder that its features come from, which a run and an export must hold."""
        return word_encoder(self.member) if self.uses_vectors else None

    @abstractmethod
    def prepare(self, texts: Texts) -> Features:
        """Make the features of all the texts. It sees no label, and all folds share the result."""

    @abstractmethod
    def steps(self, rows: int) -> int:
        """How many times a full fit on this many rows calls `step_budget.advance`."""

    @abstractmethod
    def fit(self, features: Features, fitting: FitInputs) -> FitResult:
        """Train one model on `fitting.rows`.

        Call `fitting.step_budget.begin` before the first step and `advance` after each, and stop
        when `advance` returns False.
        """

    @abstractmethod
    def load(self, weights: Weights) -> Predictor[Features]:
        """The predictor for weights that `fit` gave, perhaps in another process."""

    def resolved(self, asked: Settings) -> Self:
        """This learner, with its own values for what the user's settings left at `auto`.

        It is called before any work, so it is also the place to fetch a file or to refuse.
        """
        return self

    def with_values(self, values: Json) -> Self:
        """This learner with other values for some settings, as for a trial of `tune`."""
        return replace(self, member=Member.from_flat(self.member.flat() | values))

    def free_gpu_memory(self) -> None:
        """Give back what a job held on the GPU, whose next job may be another library's."""
        return None

    def tensorboard_events(self, features: Features, history: list[dict[str, float]]) -> bytes:
        """The content of a fit's TensorBoard file. Empty if the model has none."""
        return b""

    def search_ranges(self) -> SearchRanges:
        """What `tune` varies when it is given no --search."""
        return {}

    def attention_gaps(self) -> list[str] | None:
        """The parts of the model that bypass its attention, or None if it has none to show."""
        return None

    def check_exportable(self) -> None:
        """Raise an InputError if the member cannot be exported. It is called before any work."""
        if self.member.text_rules:
            rule = f"text rule {self.member.text_rules[0]}"
            raise self.plugin_code_error(rule, "Apply it to the texts beforehand")
        if self.exported_kind is None:
            raise InputError(
                f"The member {self.member.name} cannot be exported: model={self.member.model} has "
                "no exported form. Let it teach a HAN with `train --teacher RUN`, or train "
                "without it."
            )

    def exported_parts(self, models: list[Weights], float_type: type[np.floating]) -> Parts:
        """The files from which `exported_kind` predicts, given the weights of each fold and seed.

        `float_type` is the precision that the user asked for, which a large table may follow.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define exported_parts.")

    def plugin_code_error(self, part: str, remedy: str) -> InputError:
        """The error for exporting a member whose `part` comes from a plug-in."""
        return InputError(
            f"The member {self.member.name} cannot be exported: its {part} is a plug-in's Python "
            f"code, and an exported model holds no code. {remedy}, or train without it."
        )


def check_finite(value: float, what: str) -> None:
    """Stop a fit that has diverged. `what` names the value in the message."""
    if not math.isfinite(value):
        raise RunError(f"{what} is {value}. Lower learning_rate, or check the vectors' scale.")
