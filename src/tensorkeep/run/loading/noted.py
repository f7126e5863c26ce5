"""Stores one entry of an object's state in the manifest's notes, where a reader may ignore it."""

from __future__ import annotations

from typing import Any

from tensorkeep.contract.places import Plan, Walk
from tensorkeep.objects.stateful import Recipe, Stateful
from tensorkeep.tree.nodes import Branch, Node
from tensorkeep.tree.values import thaw

PLACE = "place"
"""That entry's name. It holds plain values that show whether the data is at the same position again.

A checkpoint may lack it.
"""


class NotedRecipe(Recipe):
    """A recipe that stores the entry `PLACE` as a note. Its `check` and `put` get it back with the rest."""

    def describe(self, target: Any, key: str, walk: Walk) -> Stateful:
        return Noted(target, self).unfold(key, walk)


class Noted(Stateful):
    """The place that a `NotedRecipe` makes."""

    __slots__ = ("_given",)

    def __init__(self, target: Any, recipe: Recipe) -> None:
        super().__init__(target, recipe)
        self._given = recipe

    def adopt_mapping(self, mapping: Any, key: str, walk: Walk) -> None:
        if PLACE in mapping:
            self.notes[PLACE] = walk.freeze(mapping.pop(PLACE))
        super().adopt_mapping(mapping, key, walk)

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        notes = stored.notes if isinstance(stored, Branch) else {}
        note = {PLACE: thaw(notes[PLACE])} if PLACE in notes else {}
        check, put = self._given.check, self._given.put
        self.recipe = self._given._replace(
            check=lambda target, parts: check(target, parts | note) if check else None,
            put=lambda target, state: put(target, state | note),
        )
        super().match(stored, key, plan)
