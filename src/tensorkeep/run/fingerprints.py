"""Tells batches, and the states of generators, apart."""

from typing import Any

from xxhash import xxh3_128

from tensorkeep.frameworks import active_adapters
from tensorkeep.source.entry import Tensor, Value
from tensorkeep.source.tree import edges
from tensorkeep.state.walk import Walk


def fingerprint(state: Any) -> str:
    """A hash of its tensors and plain values."""
    digest = xxh3_128()
    for _, node in edges(Walk(state, active_adapters(), saving=False).root, ""):
        if isinstance(node, Value):
            digest.update(
                ascii(node.value if type(node.value) in (str, int, float, list, tuple) else "").encode()
            )
        elif isinstance(node, Tensor) and node.spec.traits.get("device") != "meta":
            for window in node.windows():
                with node.reading(*window) as data:
                    digest.update(data)
    return digest.hexdigest()
