"""TensorFlow's global random state. Looking at it makes no generator, and starts no device."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.ops import stateful_random_ops

from tensorkeep.frameworks.tensorflow.tensors import require_eager


def global_state() -> dict[str, Any] | None:
    state = {"generator": _generator_state(), "seeds": _seeds_state()}
    return {name: part for name, part in state.items() if part is not None} or None


def set_global_state(state: dict[str, Any]) -> None:
    if stored := state.get("generator"):
        require_eager("")
        live, words = stateful_random_ops.global_generator, np.array(stored["state"], np.int64)
        if live is not None and int(live.algorithm) == stored["algorithm"]:
            live.reset(words)  # in place, since a traced function may refer to it
        else:
            tf.random.set_global_generator(tf.random.Generator.from_state(words, stored["algorithm"]))
    if (seeds := state.get("seeds")) and seeds != _seeds_state():
        tf.random.set_seed(seeds["seed"])  # which also drops the kernels that have counted their draws
        context.context()._rng.setstate(seeds["state"])


def seed_global_state(seed: int) -> None:
    require_eager("")
    tf.random.get_global_generator().reset_from_seed(seed)
    if _seeds_state():  # without a seed, its operations differ from those of other processes already
        tf.random.set_seed(seed)


def _generator_state() -> dict[str, Any] | None:
    generator = stateful_random_ops.global_generator
    if generator is None:
        return None
    require_eager("")
    return {"algorithm": int(generator.algorithm), "state": generator.state.numpy().tolist()}


def _seeds_state() -> dict[str, Any] | None:
    """After `tf.random.set_seed`, each eager operation takes its seed from this generator."""
    eager = context.context_safe()
    if eager is None or eager._seed is None:
        return None
    return {"seed": int(eager._seed), "state": eager._rng.getstate()}
