"""The optimizers of tf-keras and of `tf.compat.v1`, which make their variables on their first step.

They are stored as TensorFlow stores them. Each is matched last, once its parameters have been.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tensorkeep.frameworks.tensorflow.objects import describe_object
from tensorkeep.frameworks.tensorflow.optimizers.common import inner_of
from tensorkeep.frameworks.tensorflow.optimizers.listed import ListOptimizer
from tensorkeep.frameworks.tensorflow.optimizers.slotted import SlotOptimizer
from tensorkeep.state.places import Place

if TYPE_CHECKING:
    from tensorkeep.state.walk import Walk


def is_optimizer(cls: type) -> bool:
    """By its methods, so as not to import tf-keras."""
    return issubclass(cls, tf.compat.v1.train.Optimizer) or any(
        hasattr(cls, method) for method in ("_build_index_dict", "_create_all_weights")
    )


def describe_optimizer(optimizer: Any, key: str, walk: Walk) -> Place:
    if (inner := inner_of(optimizer)) is not optimizer:
        return walk.visit(inner, key)
    return describe_object(
        optimizer, key, walk, ListOptimizer if hasattr(optimizer, "_build_index_dict") else SlotOptimizer
    )
