"""Keras 3. This package is imported only once the program has imported keras."""

from tensorkeep.state.adapter import Adapter


class KerasAdapter(Adapter):
    name = "keras"
