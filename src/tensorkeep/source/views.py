"""What the views of a source do to its tree. `Source` documents them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

from tensorkeep.arguments import regular_expression
from tensorkeep.errors import MismatchError, UnsupportedError, first_few
from tensorkeep.source import derived, reshaping
from tensorkeep.source.dtypes import as_dtype, is_float
from tensorkeep.source.entry import Entry, Tensor
from tensorkeep.source.routes import Index, Route, routes_of, slashed, tree_from
from tensorkeep.source.tree import Node, Tree

Pattern = str | re.Pattern[str]

_SHADOW = "/ExponentialMovingAverage"


class Table:
    """A tree's paths. `hidden` are the spellings that only a lookup finds; each follows its entry."""

    def __init__(self, tree: Tree) -> None:
        self._omits_empty = tree.omits_empty
        self.routes = list(routes_of(tree.root))
        self.hidden = [Route(key, entry, ()) for key, entry in tree.aliases.items()]

    def tree(self, routes: Iterable[Route], hidden: Iterable[Route] | None = None) -> Tree:
        routes = list(routes)
        keys, nodes = {route.key for route in routes}, {route.node for route in routes}
        aliases: Any = {
            route.key: route.node
            for route in (self.hidden if hidden is None else hidden)
            if route.node in nodes and route.key not in keys
        }
        return Tree(tree_from(routes), aliases, omits_empty=self._omits_empty)

    def matching(self, pattern: Pattern, *, tensors: bool = False) -> list[Route]:
        """Those in whose key it is found. If there are none, those that have such a hidden spelling."""
        search = compiled(pattern).search
        wanted = [route for route in self.routes if not tensors or isinstance(route.node, Tensor)]
        found = [route for route in wanted if search(route.key)]
        if not found:
            nodes = {route.node for route in self.hidden if search(route.key)}
            found = [route for route in wanted if route.node in nodes]
        if not found:
            raise self.nothing(
                f"The pattern {compiled(pattern).pattern!r} matches no {'tensor' if tensors else 'key'}"
            )
        if tensors:
            refuse_compounds(found)
        return found

    @cached_property
    def index(self) -> Index:
        return Index(self.routes)

    @cached_property
    def hidden_index(self) -> Index:
        return Index(self.hidden)

    def nothing(self, what: str) -> MismatchError:
        return MismatchError(
            f"{what}. The source has {first_few([route.key for route in self.routes], 5) or 'none'}."
        )

    def changed(self, chosen: Iterable[Route], change: Callable[[Any, str], Node]) -> Tree:
        """A tie stays one: the entry changes under all its keys."""
        new: dict[Node, Node] = {}
        for route in chosen:
            if route.node not in new:
                new[route.node] = change(route.node, route.key)
        routes, hidden = (
            [each.to(node=new.get(each.node)) for each in side] for side in (self.routes, self.hidden)
        )
        return self.tree(routes, hidden)


def refuse_compounds(routes: Iterable[Route]) -> None:
    if parts := [route.key for route in routes if route.is_in_compound]:
        raise UnsupportedError(
            f"{parts[0]!r} is part of a sparse or quantized tensor, whose values a view cannot change. "
            "Drop that tensor, or make the pattern narrower."
        )


compiled = partial(regular_expression, "pattern")


def _substituted(pattern: Pattern, replacement: Any, key: str) -> str:
    try:
        new_key = compiled(pattern).sub(replacement, key)
    except (re.error, IndexError) as error:
        raise ValueError(
            f"{replacement!r} is no replacement for {compiled(pattern).pattern!r}: {error}."
        ) from None
    if key and not new_key:
        raise MismatchError(f"The replacement would leave {key!r} without a name.")
    return new_key


def select(table: Table, prefix: str) -> Tree:
    found = table.index.beneath(prefix)
    if not found:
        raise table.nothing(f"Nothing is stored under {prefix!r}")
    return table.tree(found, table.hidden_index.beneath(prefix))


def keep(table: Table, pattern: Pattern) -> Tree:
    return table.tree(table.matching(pattern))


def drop(table: Table, pattern: Pattern) -> Tree:
    dropped, search = {route.key for route in table.matching(pattern)}, compiled(pattern).search
    hidden = [route for route in table.hidden if not search(route.key)]
    return table.tree((route for route in table.routes if route.key not in dropped), hidden)


def rename(table: Table, pattern: Pattern, replacement: str | Callable[[re.Match[str]], str]) -> Tree:
    table.matching(pattern)
    routes, hidden = (
        [route.to(_substituted(pattern, replacement, route.key)) for route in side]
        for side in (table.routes, table.hidden)
    )
    return table.tree(routes, hidden)


def transpose(table: Table, pattern: Pattern, axes: Sequence[int] | None) -> Tree:
    return table.changed(table.matching(pattern, tensors=True), partial(reshaping.transposed, axes))


def cast(table: Table, dtype: Any, pattern: Pattern | None) -> Tree:
    wanted = as_dtype(dtype)
    if not is_float(wanted):
        raise ValueError(f"cast() changes floats into floats, and {wanted} is none. Use map() for that.")
    chosen: Any = table.routes if pattern is None else table.matching(pattern)
    chosen = [route for route in chosen if not route.is_in_compound]
    floats = [route for route in chosen if derived.holds_floats(route.node) and route.node.dtype != wanted]
    return table.changed(floats, lambda tensor, key: derived.cast(tensor, wanted, key))


def map_tensors(table: Table, pattern: Pattern, function: Any, shape: Any, dtype: Any) -> Tree:
    if not callable(function):
        raise TypeError(f"map() takes a function, not a {type(function).__name__}.")
    change = partial(reshaping.mapped, function, shape, None if dtype is None else as_dtype(dtype))
    return table.changed(table.matching(pattern, tensors=True), change)


def split(
    table: Table,
    pattern: Pattern,
    replacements: Sequence[str],
    axis: int,
    sizes: Sequence[int] | None,
    groups: int,
) -> Tree:
    if isinstance(replacements, str) or not replacements:
        raise TypeError("split() takes a list of replacements, one for each part.")
    chosen = {route.key for route in table.matching(pattern, tensors=True)}
    parts: dict[Node, list[Tensor]] = {}
    routes = []
    for route in table.routes:
        if route.key not in chosen or not isinstance(route.node, Tensor):
            routes.append(route)
            continue
        if route.node not in parts:
            parts[route.node] = reshaping.parts_of(
                route.node, route.key, len(replacements), axis, sizes, groups
            )
        for replacement, part in zip(replacements, parts[route.node], strict=True):
            routes.append(route.to(_substituted(pattern, replacement, route.key), part))
    return table.tree(routes)


def fuse(table: Table, patterns: Sequence[Pattern], replacement: str, axis: int, groups: int) -> Tree:
    if isinstance(patterns, str | re.Pattern) or not patterns:
        raise TypeError("fuse() takes a list of patterns, one for each part.")
    members: dict[str, dict[int, Route]] = {}
    fused_keys: dict[str, str] = {}
    for number, pattern in enumerate(patterns):
        for route in table.matching(pattern, tensors=True):
            if route.key in fused_keys:
                raise MismatchError(f"{route.key!r} matches two of the patterns. Make them narrower.")
            key = fused_keys[route.key] = _substituted(pattern, replacement, route.key)
            if (rival := members.setdefault(key, {}).setdefault(number, route)) is not route:
                raise MismatchError(f"Both {rival.key!r} and {route.key!r} would be one part of {key!r}.")
    for key, found in members.items():
        if lacking := [compiled(each).pattern for number, each in enumerate(patterns) if number not in found]:
            raise MismatchError(f"{key!r} cannot be fused: nothing matches {first_few(lacking)} for it.")

    @cache  # so that ties stay
    def whole(*parts: Tensor) -> Tensor:
        return reshaping.joined(parts, key, axis, groups)

    routes = []
    for route in table.routes:
        if (key := fused_keys.get(route.key, "")) in members:
            route = route.to(key, whole(*(part.node for part in members[key].values())))
        routes.append(route)
    return table.tree(routes)


def ema(table: Table, averages: str | None, weights: str | None) -> Tree:
    live = table.index.beneath(weights or "")
    if averages is None:
        stored = [*table.hidden_index.beneath(weights or ""), *live]
        shadows = {slashed(each.key[: -len(_SHADOW)]): each for each in stored if each.key.endswith(_SHADOW)}
    else:
        shadows = {slashed(each.key): each for each in table.index.beneath(averages)}
    found: dict[Node, Any] = {
        route.node: shadows[slashed(route.key)].node
        for route in reversed(live)
        if isinstance(route.node, Tensor) and slashed(route.key) in shadows
    }
    refuse_compounds(route for route in live if route.node in found)
    if not found:
        raise table.nothing(_no_averages(table, averages, weights))
    return table.changed((each for each in table.routes if each.node in found), partial(_average_for, found))


def _average_for(averages: dict[Node, Entry], weight: Tensor, key: str) -> Tensor:
    average = averages[weight]
    both_floats = derived.holds_floats(average) and derived.holds_floats(weight)
    if not isinstance(average, Tensor) or average.shape != weight.shape:
        raise MismatchError(f"{key!r} is {weight.spec}, and its average is {average!r}.")
    return derived.cast(average, weight.dtype if both_floats else average.dtype, key)


def _no_averages(table: Table, averages: str | None, weights: str | None) -> str:
    if averages is None:
        what = f"No key K has an average K{_SHADOW}, so say where they are, as in ema(averages, weights)"
    else:
        what = f"Nothing under {averages!r} has the name of a tensor under {weights or 'the root'!r}"
    counters = [route.key for route in table.routes if slashed(f"/{route.key}").endswith("/n_averaged")]
    return what + "".join(
        f". An AveragedModel's weights are under {key.removesuffix('n_averaged') + 'module'!r}"
        for key in counters[:1]
    )
