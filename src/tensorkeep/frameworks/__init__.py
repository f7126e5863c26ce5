"""One adapter for each framework. Nothing here knows of files."""

import importlib
import sys

from tensorkeep.frameworks.numpy import NumpyAdapter
from tensorkeep.frameworks.python import PythonAdapter
from tensorkeep.state.adapter import Adapter

# In the order in which they are asked. A Keras model is also an object of its backend.
_ADAPTERS = {
    "keras": "KerasAdapter",
    "torch": "TorchAdapter",
    "tensorflow": "TensorflowAdapter",
    "jax": "JaxAdapter",
}


def active_adapters() -> list[Adapter]:
    """Those of the frameworks that the program has imported. No other can have objects in a state."""
    adapters = [PythonAdapter(), NumpyAdapter()]
    for framework, cls in _ADAPTERS.items():
        if sys.modules.get(framework) is not None:
            adapters.append(getattr(importlib.import_module(f"{__name__}.{framework}"), cls)())
    return adapters
