"""The generator behind `keras.random` calls that have no seed of their own."""

from typing import Any

import keras
import numpy as np
from keras.src.backend.common.global_state import get_global_attribute, set_global_attribute

_NAME = "global_seed_generator"


def global_state() -> dict[str, Any]:
    """Keras makes the generator on first use, from Python's. Making it here would change the run."""
    generator = get_global_attribute(_NAME)
    return {"seed": None if generator is None else generator.state.numpy().tolist()}


def set_global_state(state: dict[str, Any]) -> None:
    generator = None
    if state["seed"] is not None:
        generator = get_global_attribute(_NAME) or keras.random.SeedGenerator(0)
        generator.state.assign(np.array(state["seed"], np.int64).astype(generator.state.dtype))
    set_global_attribute(_NAME, generator)
