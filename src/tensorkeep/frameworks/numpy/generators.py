"""NumPy's random generators."""

from typing import Any

import numpy as np

from tensorkeep.errors import UnsupportedError
from tensorkeep.state.stateful import Order, Recipe

_ALGORITHMS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_MOST_POOL_WORDS = 4096  # NumPy uses 4, and takes their square in time


def _get_bits(bits: Any) -> dict[str, Any]:
    seeds = getattr(bits, "seed_seq", None)  # decides what spawn() gives next
    return {**bits.state, "seeds": seeds.state if isinstance(seeds, np.random.SeedSequence) else None}


def _put_bits(bits: Any, parts: dict[str, Any]) -> Any:
    state = _as_arrays({name: part for name, part in parts.items() if name != "seeds"})
    if parts.get("seeds") and isinstance(bits.__getstate__(), tuple):  # from NumPy 2.0 on
        if parts["seeds"]["pool_size"] > _MOST_POOL_WORDS:
            raise ValueError(f"its seeds have a pool of over {_MOST_POOL_WORDS} words")
        bits.__setstate__((state, np.random.SeedSequence(**_as_arrays(parts["seeds"]))))
    else:
        bits.state = state
    return bits


def _put_legacy(generator: Any, parts: dict[str, Any]) -> Any:
    generator.set_state(_as_arrays(parts))
    return generator


def _as_arrays(parts: Any) -> Any:
    """A load for another framework has made that framework's tensors of the parts."""
    if isinstance(parts, dict):
        return {name: _as_arrays(part) for name, part in parts.items()}
    return parts.numpy() if hasattr(parts, "numpy") else parts


def _new_bits(parts: dict[str, Any]) -> Any:
    if parts["bit_generator"] not in _ALGORITHMS:
        raise UnsupportedError(
            f"NumPy has no {parts['bit_generator']} generator. Restore into one that exists."
        )
    return getattr(np.random, parts["bit_generator"])(0)


REBUILDERS = {
    "numpy.Generator": lambda parts: np.random.Generator(_put_bits(_new_bits(parts), parts)),
    "numpy.BitGenerator": lambda parts: _put_bits(_new_bits(parts), parts),
    "numpy.RandomState": lambda parts: _put_legacy(np.random.RandomState(_new_bits(parts)), parts),
}


def recipes() -> dict[type, Recipe]:
    same = (Order.GENERATOR, ("bit_generator",))
    return {
        np.random.Generator: Recipe(
            "numpy.Generator",
            lambda generator: _get_bits(generator.bit_generator),
            lambda generator, parts: _put_bits(generator.bit_generator, parts),
            *same,
        ),
        np.random.BitGenerator: Recipe("numpy.BitGenerator", _get_bits, _put_bits, *same),
        np.random.RandomState: Recipe(
            "numpy.RandomState", lambda generator: generator.get_state(legacy=False), _put_legacy, *same
        ),
    }
