"""The places of objects that a registered saver writes. In the tree, its files are tensors of bytes."""

from __future__ import annotations

from typing import Any, NamedTuple

from tensorkeep.contract.places import Place, Plan, Walk
from tensorkeep.errors import UnsupportedError
from tensorkeep.objects import registry
from tensorkeep.objects.containers import Group
from tensorkeep.objects.registry import Saver
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Entry, Value
from tensorkeep.tree.nodes import Branch, Node, Tree, edges, root_key


class SaverCall(NamedTuple):
    """One call of a saver, for all its objects. `files` is `None` if the checkpoint predates it."""

    saver: Saver
    files: Branch | None
    places: dict[str, Place]

    def objects(self) -> dict[str, Any]:
        """Returns the live objects by their keys, as the saver's functions take them."""
        return {key: place.target for key, place in self.places.items()}


def saver_calls(within: Walk | Plan) -> dict[Any, SaverCall]:
    """Returns the table of the calls that a save's walk, or a restore's plan, has to make."""
    calls: dict[Any, SaverCall] = within.shared.setdefault(SaverCall, {})
    return calls


class SaverPlace(Group):
    """An open place, whose children are the saver's name and the folder that all its objects share."""

    __slots__ = ("saver",)
    keeps_identity = True

    def __init__(self, target: Any, saver: Saver, key: str) -> None:
        super().__init__(target, notes={"role": roles.SAVER, "key": key, "strict": saver.strict})
        self.closed = False
        self.saver = saver

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        saver, files, name = self.saver, None, plan.stored_key(key)
        if isinstance(stored, Branch) and is_saved(stored):
            # The object is handed over under the key that it was saved with, which may be in a file's name.
            saver, files, name = (
                registry.SAVERS[_saver_name(stored)],
                stored.children["files"],
                stored.notes["key"],
            )
        saver_call = saver_calls(plan).setdefault((saver.name, files), SaverCall(saver, files, {}))
        if saver_call.places.setdefault(name, self) is not self:
            return plan.mismatch(
                key,
                f"the saver {saver.name!r} stored one object here, and the state has two different ones for "
                "it",
            )
        plan.take_whole(stored, key)
        plan.count_as_match()
        return None

    def stands_for(self, stored: Node) -> bool:
        return is_saved(stored)


def describe_saved(saver: Saver, target: Any, key: str, walk: Walk) -> Place:
    """Makes the place of an object that `saver` takes, and adds it to that saver's call."""
    place = walk.remember(SaverPlace(target, saver, key))
    if walk.saving:
        saver_call = saver_calls(walk).setdefault(saver.name, SaverCall(saver, Branch("dict", {}), {}))
        saver_call.places[key] = place
        place.children = {"saver": Value(saver.name), "files": saver_call.files}
    return place


def is_saved(node: Node) -> bool:
    """Says whether a saver has written the node."""
    return (
        isinstance(node, Branch)
        and node.role == roles.SAVER
        and type(node.notes.get("key")) is str
        and isinstance(node.children.get("saver"), Value)
        and isinstance(node.children.get("files"), Branch)
    )


def _saver_name(stored: Branch) -> str:
    return str(stored.children["saver"].value)


def may_take(place: Place, stored: Branch, key: str, plan: Plan) -> bool:
    """Says whether the place may take what a saver wrote. If not, it is a mismatch or is passed over."""
    saver = _recorded_saver(stored, key)
    if saver and isinstance(place, SaverPlace) and saver.predicate(place.target):
        return True
    if saver and saver.strict:
        kind = type(place.target).__name__
        plan.mismatch(key, f"the saver {saver.name!r} wrote it, and does not accept the state's {kind}")
    else:
        plan.pass_over(place, key)
    return False


def _recorded_saver(stored: Branch, key: str) -> Saver | None:
    """Returns the saver that wrote the node. Raises if that was strict, and is not registered now."""
    name = _saver_name(stored)
    if name not in registry.SAVERS and stored.notes.get("strict", True):
        raise UnsupportedError(
            f"{key or 'The state'!r} was written by the saver {name!r}, which is not registered. "
            "Import the code that calls register_saver(), or name the key in skip=."
        )
    return registry.SAVERS.get(name)


def unused_entries(tree: Tree, used: set[Node], *, minds_savers: bool) -> dict[Entry, str]:
    """Returns the entries that are not used, with their keys. A saver's files count once for each object."""
    unused = tree.keys_outside(used)
    folders = set()
    for key, node in edges(tree.root, root_key(tree.root)) if unused else ():
        if isinstance(node, Branch) and is_saved(node):
            marker = node.children["saver"]
            if unused.get(marker) == tree.keys[marker]:
                if minds_savers:
                    _recorded_saver(node, key)
                unused[marker] = key
            folders.add(node.children["files"])
    for folder in folders:
        for _, file in edges(folder, ""):
            unused.pop(file, None)  # type: ignore[arg-type]
    return unused
