"""NumPy."""

import sys
from typing import Any

import numpy as np

from tensorkeep.frameworks.numpy import arrays, generators
from tensorkeep.source.entry import Spec
from tensorkeep.state.adapter import Adapter, Describe
from tensorkeep.state.places import TensorPlace


class NumpyAdapter(Adapter):
    name = "numpy"

    def __init__(self) -> None:
        self.rebuilders = generators.REBUILDERS
        if "numpy.random" in sys.modules:  # which NumPy imports on first use
            self.generators = generators.recipes()

    def describer(self, cls: type) -> Describe | None:
        return arrays.describe_array if issubclass(cls, np.ndarray) else None

    def new_tensor(self, spec: Spec, near: Any = None, on_host: bool = False) -> TensorPlace:
        return arrays.new_array(spec)

    def random_state(self) -> Any:
        return np.random.get_state(legacy=False)

    def set_random_state(self, state: Any) -> None:
        np.random.set_state(state)

    def seed_random_state(self, seed: int) -> None:
        np.random.seed(divmod(seed, 1 << 32))
