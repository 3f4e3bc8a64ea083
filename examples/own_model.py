"""A network, a loss and a text rule of your own. `docs/extending.md` explains them.

quora-han train --sample --out runs/own --plugin examples/own_model.py \
    --set model=own --set loss=focal --set text_rules=squeeze --set blocks=2
"""

import re

from keras import KerasTensor, layers, ops

from quora_han import add_loss, add_network, add_text_rule


@add_network("own")
def gated_cnn(
    vectors: KerasTensor, mask: KerasTensor, *, units: int, blocks: int = 1
) -> KerasTensor:
    """`units` is the built-in setting, and `blocks` a new one."""
    real = ops.expand_dims(ops.cast(mask, "float32"), -1)
    states = layers.Dense(2 * units)(vectors) * real
    for _ in range(blocks):
        gate = layers.Conv1D(2 * units, 3, padding="same", activation="sigmoid")(states)
        states += gate * layers.Conv1D(2 * units, 3, padding="same")(states) * real
    return ops.max(ops.relu(states), axis=1)  # Padding is zero, so it never wins.


@add_loss("focal")
def focal(targets: KerasTensor, logits: KerasTensor, *, focus: float = 2.0) -> KerasTensor:
    """Rows that are already right count less (Lin et al. 2017)."""
    surprise = ops.binary_crossentropy(targets, logits, from_logits=True)
    return ops.abs(targets - ops.sigmoid(logits)) ** focus * surprise


@add_text_rule("squeeze")
def squeeze(chunk: str) -> str:
    """Reads "sooooo" as "soo"."""
    return re.sub(r"([a-z])\1{2,}", r"\1\1", chunk)
