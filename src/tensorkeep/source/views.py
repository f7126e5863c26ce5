"""Implements the views of `Source`, which documents them. Each takes a `Table`, and returns a new tree."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, cached_property, partial
from typing import Any

from tensorkeep.errors import MismatchError, UnsupportedError, first_few
from tensorkeep.source import reshaping, shadows
from tensorkeep.source.routes import Index, Route, routes_of, slashed, tree_from
from tensorkeep.tree import casts, derived
from tensorkeep.tree.dtypes import as_dtype, is_float
from tensorkeep.tree.entry import Entry, Tensor
from tensorkeep.tree.nodes import Node, Tree
from tensorkeep.util.arguments import regular_expression
from tensorkeep.util.spellings import did_you_mean

Pattern = str | re.Pattern[str]

_AVERAGE_SUFFIX = "/ExponentialMovingAverage"


class Table:
    """A tree as a list of routes, for a view to work on.

    `hidden` holds the tree's aliases, the keys that a lookup finds but no path spells. Each follows its entry
    through a view.
    """

    def __init__(self, tree: Tree) -> None:
        self._omits_empty = tree.omits_empty
        self.routes = list(routes_of(tree.root))
        self.hidden = [Route(key, entry, ()) for key, entry in tree.aliases.items()]

    def tree(self, routes: Iterable[Route], hidden: Iterable[Route] | None = None) -> Tree:
        """Builds a tree from routes. An alias stays if its entry does, and no route has taken its key."""
        routes = list(routes)
        keys, nodes = {route.key for route in routes}, {route.node for route in routes}
        aliases: Any = {
            route.key: route.node
            for route in (self.hidden if hidden is None else hidden)
            if route.node in nodes and route.key not in keys
        }
        return Tree(tree_from(routes), aliases, omits_empty=self._omits_empty)

    def matching(self, pattern: Pattern, *, tensors: bool = False) -> list[Route]:
        """Returns the routes whose keys match, or else those whose aliases do. Raises if there are none.

        With `tensors`, only tensors count, and a part of a sparse or quantized one is refused.
        """
        search = compiled(pattern).search
        wanted = [route for route in self.routes if not tensors or isinstance(route.node, Tensor)]
        found = [route for route in wanted if search(route.key)]
        if not found:
            nodes = {route.node for route in self.hidden if search(route.key)}
            found = [route for route in wanted if route.node in nodes]
        if not found:
            raise self.nothing(
                f"The pattern {compiled(pattern).pattern!r} matches no {'tensor' if tensors else 'key'}",
                compiled(pattern).pattern.strip("^$/"),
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

    def nothing(self, what: str, wanted: str = "") -> MismatchError:
        """Returns the error for a search that found nothing. It lists a few of the keys that there are."""
        keys = [route.key for route in self.routes]
        parts = (re.split("(?=[/.])", key) for key in keys[:5000])
        prefixes = dict.fromkeys("".join(each[:count]) for each in parts for count in range(1, len(each) + 1))
        names = dict.fromkeys(name for key in keys[:5000] for name in re.split("[/.]", key))
        hint = wanted and did_you_mean(wanted, [each for each in (*prefixes, *names) if each != wanted])
        return MismatchError(f"{what}. The source has {first_few(keys, 5) or 'none'}.{hint}")

    def changed(self, chosen: Iterable[Route], change: Callable[[Any, str], Node]) -> Tree:
        """Returns the tree with `change(node, key)` in place of each chosen node, under all of its keys."""
        new: dict[Node, Node] = {}
        for route in chosen:
            if route.node not in new:
                new[route.node] = change(route.node, route.key)
        routes, hidden = (
            [each.to(node=new.get(each.node)) for each in side] for side in (self.routes, self.hidden)
        )
        return self.tree(routes, hidden)


def refuse_compounds(routes: Iterable[Route]) -> None:
    """Raises `UnsupportedError` if a route leads into a sparse or quantized tensor."""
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
        raise MismatchError(
            f"The replacement would leave {key!r} without a name. To remove a key, use drop()."
        )
    return new_key


def select(table: Table, prefix: str) -> Tree:
    found = table.index.beneath(prefix)
    if not found:
        tensors = (route.key for route in table.routes if isinstance(route.node, Tensor))
        tops = dict.fromkeys(slashed(key).partition("/")[0] for key in tensors if "/" in slashed(key))
        where = f". There are tensors under {first_few(list(tops))}" if tops else ""
        raise table.nothing(f"Nothing is stored under {prefix!r}{where}", prefix)
    return table.tree(found, table.hidden_index.beneath(prefix))


def keep(table: Table, pattern: Pattern) -> Tree:
    return table.tree(table.matching(pattern))


def drop(table: Table, pattern: Pattern) -> Tree:
    dropped, search = {route.key for route in table.matching(pattern)}, compiled(pattern).search
    hidden = [route for route in table.hidden if not search(route.key)]
    return table.tree((route for route in table.routes if route.key not in dropped), hidden)


def rename(table: Table, pattern: Pattern, replacement: str | Callable[[re.Match[str]], str]) -> Tree:
    table.matching(pattern)  # This raises if nothing matches.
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
    return table.changed(floats, lambda tensor, key: casts.cast(tensor, wanted, key))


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
                raise MismatchError(
                    f"Both {rival.key!r} and {route.key!r} would be one part of {key!r}. Keep what tells "
                    "them apart in the replacement."
                )
    for key, found in members.items():
        if lacking := [compiled(each).pattern for number, each in enumerate(patterns) if number not in found]:
            raise MismatchError(
                f"{key!r} cannot be fused: nothing matches {first_few(lacking)} for it. Check the patterns."
            )

    @cache  # The same parts give the same tensor, so ties stay.
    def whole(*parts: Tensor) -> Tensor:
        return reshaping.joined(parts, key, axis, groups)

    routes = []
    for route in table.routes:
        if (key := fused_keys.get(route.key, "")) in members:
            route = route.to(key, whole(*(part.node for part in members[key].values())))
        routes.append(route)
    return table.tree(routes)


def ema(table: Table, averages: str | None, weights: str | None) -> Tree:
    averaged = shadows.averaged_models(table.index)
    are_averaged = [slashed(each or "").strip("/") in averaged for each in (averages, weights)]
    if are_averaged == [False, True]:
        raise MismatchError(f"{weights!r} holds the averages. Give that prefix first, then the weights'.")
    live = table.index.beneath(weights or "")
    if averages is None:
        stored = [*table.hidden_index.beneath(weights or ""), *live]
        by_weight = {
            slashed(each.key[: -len(_AVERAGE_SUFFIX)]): each
            for each in stored
            if each.key.endswith(_AVERAGE_SUFFIX)
        }
    else:
        by_weight = {slashed(each.key): each for each in table.index.beneath(averages)}
    found: dict[Node, Any] = {
        route.node: by_weight[slashed(route.key)].node
        for route in reversed(live)
        if isinstance(route.node, Tensor) and slashed(route.key) in by_weight
    }
    found = found or shadows.paired(table.index, averages, weights)
    is_implied = not found and averages is None and len(averaged) == 1
    if is_implied and (owner := weights or shadows.owner_of(table.index, averaged[0])):
        return ema(table, averaged[0], owner)
    refuse_compounds(route for route in live if route.node in found)
    if not found:
        raise table.nothing(_no_averages(averages, weights, averaged))
    return table.changed((each for each in table.routes if each.node in found), partial(_average_for, found))


def _average_for(averages: dict[Node, Entry], weight: Tensor, key: str) -> Tensor:
    """Returns a weight's average, in the weight's type if both are floats."""
    average = averages[weight]
    both_floats = derived.holds_floats(average) and derived.holds_floats(weight)
    if not isinstance(average, Tensor) or average.shape != weight.shape:
        raise MismatchError(f"{key!r} is {weight.spec}, and its average is {average!r}. Check both prefixes.")
    return casts.cast(average, weight.dtype if both_floats else average.dtype, key)


def _no_averages(averages: str | None, weights: str | None, averaged: list[str]) -> str:
    """Returns the message for `ema` finding no average, with a hint if there is an `AveragedModel`."""
    what = f"Nothing under {averages!r} has the name of a tensor under {weights or 'the root'!r}"
    if averages is None:
        what = (
            "No moving averages were found beside their weights. Give the prefixes of both, as in "
            "ema(averages, weights) or --ema AVERAGES WEIGHTS, before you select either"
        )
    return f"{what}. An AveragedModel's weights are under {averaged[0]!r}" if averaged else what
