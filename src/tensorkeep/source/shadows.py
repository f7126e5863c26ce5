"""Finds whose averages a checkpoint holds, in torch's `AveragedModel` or in the `EMAModel` of diffusers.

The latter's list follows `parameters()`, or the trainable ones: it has no names, no buffers and each tied
weight once. So the order and the shapes must show the pairs, and if they leave a choice, that raises.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tensorkeep.errors import MismatchError, first_few
from tensorkeep.source.routes import Index, Route, slashed
from tensorkeep.tree import roles
from tensorkeep.tree.derived import holds_floats
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Node, join

BUFFERS, FROZEN = "buffers", "frozen"
"""The notes in which a torch submodule lists those of its children."""

_LIST = "shadow_params"
_STATISTICS = ("running_mean", "running_var")


def paired(index: Index, averages: str | None, weights: str | None) -> dict[Node, Any]:
    """Returns each weight's average. It is empty if `averages` holds no such list."""
    lists = _lists_in(index, averages)
    if not lists:
        return {}
    if len(lists) > 1:
        raise MismatchError(
            f"There are averages under {first_few(list(lists))}. Say which: ema(averages, weights)."
        )
    ((prefix, shadows),) = lists.items()
    if weights is not None:
        return _pairs(shadows, index.beneath(weights), prefix, weights)
    fitting = {}
    for model in _models_in(index):
        with suppress(MismatchError):
            fitting[model] = _pairs(shadows, index.beneath(model), prefix, model)
    if len(fitting) != 1:
        raise MismatchError(
            f"The averages under {prefix!r} fit {first_few(list(fitting)) or 'no model for certain'}. "
            f"Say whose they are: ema({prefix!r}, weights)."
        )
    return fitting.popitem()[1]


def averaged_models(index: Index) -> list[str]:
    """Returns the prefix of the weights of each `AveragedModel` of torch."""
    counters = (slashed(route.key) for route in index.beneath(""))
    return [
        key.removesuffix("n_averaged") + "module" for key in counters if f"/{key}".endswith("/n_averaged")
    ]


def owner_of(index: Index, averages: str) -> str | None:
    """Returns the prefix of the one other model with just the names of these averages, if there is one."""

    def names(prefix: str) -> set[str]:
        return {slashed(route.key) for route in index.beneath(prefix)}

    tops = (slashed(route.key).partition("/")[0] for route in index.beneath(""))
    fitting = [each for each in {*_models_in(index), *tops} - {averages} if names(each) == names(averages)]
    return fitting[0] if len(fitting) == 1 else None


def _lists_in(index: Index, averages: str | None) -> dict[str, list[Any]]:
    """Returns the list of tensors at `averages`, or else each list of shadows beneath that, by its key."""
    top = (averages or "").rstrip("/.")
    found: dict[str, dict[str, Node]] = {}
    for route in index.beneath(top):
        holder, _, name = slashed(route.key).rpartition("/")
        if holder.rpartition("/")[2] == _LIST or (top and not holder):
            found.setdefault(join(top, holder) if holder else top, {})[name] = route.node
    return {
        key: [items[str(number)] for number in range(len(items))]
        for key, items in found.items()
        if all(isinstance(items.get(str(number)), Tensor) for number in range(len(items)))
    }


def _models_in(index: Index) -> list[str]:
    """Returns the keys of the outermost modules."""
    keys: dict[str, None] = {}
    for route in index.beneath(""):
        key = ""
        for branch, name in route.steps:
            if branch and branch.role == roles.MODULE:
                keys[key] = None
                break
            key = join(key, name)
    return list(keys)


def _pairs(shadows: list[Any], routes: list[Route], averages: str, weights: str) -> dict[Node, Any]:
    refusal = f"The averages under {averages!r} have no names, and cannot be paired with {weights!r}"
    own = set(shadows)
    shadows = list(filter(holds_floats, shadows))
    firsts: dict[Node, Route] = {}
    for route in routes:
        if holds_floats(route.node) and route.node not in own and not _is_buffer(route):
            firsts.setdefault(route.node, route)
    if not all(map(_is_ordered, firsts.values())):
        raise MismatchError(
            f"{refusal}: that is no module or state_dict(), so the order of its parameters is not known."
        )
    trainable = [node for node, route in firsts.items() if not _is_listed(route, FROZEN)]
    for candidates in (list(firsts), trainable):
        if _shapes(candidates) == _shapes(shadows):
            return dict(zip(candidates, shadows, strict=True))
    # Where nothing says what was left out, the shapes may still allow only one answer.
    earliest = _first_fit(shadows, list(firsts))
    if earliest is None:
        raise MismatchError(f"{refusal}: their shapes are not those of its parameters. Check both prefixes.")
    latest = reversed(_first_fit(shadows[::-1], list(firsts)[::-1]) or [])
    for number, (one, other) in enumerate(zip(earliest, latest, strict=True)):
        if one is not other:
            raise MismatchError(
                f"{refusal}: number {number} may belong to {firsts[one].key!r} or to {firsts[other].key!r}. "
                "Restore both, and use the average's copy_to()."
            )
    return dict(zip(earliest, shadows, strict=True))


def _first_fit(shadows: list[Any], candidates: list[Any]) -> list[Node] | None:
    """Gives each average the next weight of its shape. Returns those, or `None` if they run out."""
    remaining = iter(candidates)
    found = [next((each for each in remaining if each.shape == shadow.shape), None) for shadow in shadows]
    return None if None in found else found  # type: ignore[return-value]


def _shapes(tensors: Sequence[Any]) -> list[tuple[int, ...]]:
    return [each.shape for each in tensors]


def _is_buffer(route: Route) -> bool:
    is_statistic = slashed(route.key).rpartition("/")[2] in _STATISTICS
    return is_statistic or _is_listed(route, BUFFERS) or _is_listed(route, "attributes")


def _is_listed(route: Route, note: str) -> bool:
    """Says whether the submodule that holds a route's node names it in a note."""
    for branch, name in reversed(route.steps):
        if branch and branch.role == roles.MODULE:
            names = branch.notes.get(note)
            return type(names) is list and name in names
    return False


def _is_ordered(route: Route) -> bool:
    """Says whether a tensor lies in what keeps the order of `parameters()`. Flat formats may sort it."""
    return any(each and (each.role == roles.MODULE or each.kind == "ordered_dict") for each, _ in route.steps)
