"""Keras 3. This package is imported only once the program has imported keras."""

from typing import Any

import keras

from tensorkeep.state.adapter import Adapter, Describe

_IS_KERAS_3 = int(keras.__version__.partition(".")[0]) >= 3  # Keras 2 is made of TensorFlow's objects

if _IS_KERAS_3:
    from tensorkeep.frameworks.keras import layers, optimizers, seeds, variables


class KerasAdapter(Adapter):
    name = "keras"

    def describer(self, cls: type) -> Describe | None:
        if not _IS_KERAS_3:
            return None
        if issubclass(cls, keras.Variable):
            return variables.describe_variable
        if issubclass(cls, keras.optimizers.Optimizer):
            return optimizers.describe_optimizer
        if issubclass(cls, keras.Layer):
            return layers.describe_layer
        return layers.describe_owner if issubclass(cls, keras.Metric | keras.random.SeedGenerator) else None

    def finds_trackables(self, cls: type) -> bool:
        return _IS_KERAS_3 and issubclass(cls, keras.Layer)

    overrules = finds_trackables

    def random_state(self) -> Any:
        return seeds.global_state() if _IS_KERAS_3 else None

    def set_random_state(self, state: Any) -> None:
        if _IS_KERAS_3:
            seeds.set_global_state(state)

    def seed_random_state(self, seed: int) -> None:
        if _IS_KERAS_3:
            seeds.set_global_state({"seed": [seed % 2**31, 0]})
