"""The one place that imports TensorFlow and Keras."""

import os
from typing import TypeAlias

from quora_han.base.errors import InputError

OTHER_BACKEND = "Our networks need Keras on TensorFlow. Set KERAS_BACKEND=tensorflow."
if os.environ.get("KERAS_BACKEND", "tensorflow") != "tensorflow":
    raise InputError(OTHER_BACKEND)

import keras
import tensorflow as tf
from tensorflow.python.eager import context as eager_context

__all__ = ["eager_context", "keras", "tf"]

Tensor: TypeAlias = tf.Tensor
