"""Lets a background save walk a replay buffer on its thread. The loop waits only for a plain copy of it.

A deque of many small transitions takes ten times as long to walk as to copy.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from tensorkeep.contract.places import Describe, Place
from tensorkeep.frameworks import active_adapters
from tensorkeep.objects import registry
from tensorkeep.objects.containers import Container, describe_sequence
from tensorkeep.state.walk import StateWalk
from tensorkeep.tree.nodes import children_of, join
from tensorkeep.tree.values import SCALARS

_LEAST_ITEMS = 1000
_MOST_BYTES = 16 << 10  # A larger tensor is copied faster into the stage.
_MOST_DEPTH = 4


class _NotData(Exception):
    """An item holds something that only the walk can copy."""


class WalkSparingDeques(StateWalk):
    """A save's walk that visits only the first item of a long deque. `finish` adds the copies of the rest."""

    def __init__(self, state: Any) -> None:
        self.spared: list[tuple[Container, list[Any]]] = []
        super().__init__(state, active_adapters(), saving=True)

    def _describer(self, obj: Any) -> Describe:
        describe = super()._describer(obj)
        is_long = describe is describe_sequence and type(obj) is deque and len(obj) >= _LEAST_ITEMS
        return self._describe_long if is_long and not registry.SAVERS else describe

    def _describe_long(self, items: deque[Any], key: str, walk: Any) -> Place:
        try:
            rest = _Copier().all(islice(items, 1, None))
        except _NotData:
            return describe_sequence(items, key, self)
        place = self.remember(Container(items, "deque", {"maxlen": items.maxlen}))
        place.children[0] = self.visit(items[0], join(key, 0))
        self.spared.append((place, rest))
        return place.settle()

    def finish(self) -> None:
        """Walks the copies, on any thread."""
        while self.spared:
            place, rest = self.spared.pop()
            # The empty dict stands for the first item, and keeps a list of numbers from becoming one value.
            walked = StateWalk([{}, *rest], self.frameworks, saving=True).root
            place.children = dict(children_of(walked)) | place.children


class _Copier:
    """Copies data. What several items share, such as a step's last observation, is shared by their copies."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._ways: dict[type, Callable[[Any, int], Any]] = {}

    def all(self, items: Any, depth: int = _MOST_DEPTH) -> list[Any]:
        if not depth:
            raise _NotData
        ways = self._ways
        return [
            each if (cls := type(each)) in SCALARS else (ways.get(cls) or self._way(cls))(each, depth - 1)
            for each in items
        ]

    def _way(self, cls: Any) -> Callable[[Any, int], Any]:
        way: Callable[[Any, int], Any]
        if registry.recipe_for(cls):
            raise _NotData
        if cls is np.ndarray:
            way = self._array
        elif cls is getattr(sys.modules.get("torch"), "Tensor", None):
            way = self._tensor
        elif issubclass(cls, np.number | np.bool_):
            way = lambda number, depth: number  # noqa: E731
        elif cls is tuple or (cls.__bases__ == (tuple,) and hasattr(cls, "_fields")):
            if hasattr(cls, "state_dict"):
                raise _NotData
            way = lambda items, depth: tuple.__new__(cls, self.all(items, depth))  # noqa: E731
        elif cls in (list, dict):
            way = self._container
        else:
            raise _NotData
        self._ways[cls] = way
        return way

    def _array(self, array: Any, depth: int) -> Any:
        if (copy := self._copies.get(id(array))) is None:
            if array.nbytes > _MOST_BYTES or array.dtype.kind not in "biuf":
                raise _NotData
            copy = self._copies[id(array)] = array.copy()
        return copy

    def _tensor(self, tensor: Any, depth: int) -> Any:
        if (copy := self._copies.get(id(tensor))) is None:
            is_plain = tensor.is_cpu and not tensor.requires_grad and str(tensor.layout) == "torch.strided"
            if not is_plain or tensor.is_nested or tensor.nbytes > _MOST_BYTES:
                raise _NotData
            copy = self._copies[id(tensor)] = tensor.clone()
        return copy

    def _container(self, container: Any, depth: int) -> Any:
        if id(container) not in self._copies:
            if type(container) is list:
                self._copies[id(container)] = self.all(container, depth)
            elif all(type(name) is str and name and "/" not in name for name in container):
                self._copies[id(container)] = dict(
                    zip(container, self.all(container.values(), depth), strict=True)
                )
            else:
                raise _NotData
        return self._copies[id(container)]
