"""TensorFlow. This package is imported only once the program has imported tensorflow."""

from tensorkeep.state.adapter import Adapter


class TensorflowAdapter(Adapter):
    name = "tensorflow"
