"""The parts that settings choose by name. A place is `module:name`, and loads on first use."""

from importlib import import_module
from typing import Any

from quora_han.base.errors import InputError

NETWORK_LEARNER = "learners.neural.learner:NetworkLearner"
# Each kind of model: the place of its learner, then those of any parts that the learner takes.
LEARNERS: dict[str, tuple[str, ...]] = {
    "han": (NETWORK_LEARNER, "learners.neural.han:Han"),
    "flat": (NETWORK_LEARNER, "learners.neural.flat:FlatRnn"),
    "linear": ("learners.linear:LinearLearner",),
    "transformer": ("learners.transformer.learner:TransformerLearner",),
    "outside": ("learners.outside:OutsideLearner",),
}
# These travel only in a kernel whose settings ask for them.
VECTOR_CORRECTION = "learners.neural.correction:VectorCorrection"
TENSORBOARD_EVENTS = "learners.neural.events:tensorboard_events"
OWN_TEXT_RULES, TEACHING = "text.own_rules:own_editor", "training.teaching:TaughtTraining"
ANY_VECTOR_FILE, JOINED_GROUPS = "vectors.any_file:AnyVectorFile", "tables.groups:joined_groups"
FAIRNESS = "tables.fairness:with_identity_weight"
ANY_LABELS, OTHER_METRICS = "tasks.labels:binary_labels", "tasks.other_metrics:other_scorer"
ANY_TABLES, QUORA_TABLES = "tables.inputs:read_inputs", "kaggle.quora:read_quora"

# The `AddedPart`s of plug-ins, by the setting that chooses each and then by name.
ADDED_PARTS: dict[str, dict[str, Any]] = {"model": {}, "loss": {}, "text_rules": {}}


def find_part(place: str) -> Any:
    module, _, name = place.partition(":")
    if "KERNEL_PRESET" not in globals():
        return getattr(import_module(f"quora_han.{module}"), name)
    if name not in globals():
        raise InputError(f"This kernel holds no {name}. Bundle it again with these settings.")
    return globals()[name]
