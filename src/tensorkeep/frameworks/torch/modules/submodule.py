"""The place of one submodule, which matches its children with the stored ones by name."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from tensorkeep.contract.allocators import on_host
from tensorkeep.contract.places import CannotStore, ClaimOptions, Part, Place, Plan
from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.modules import attributes, migration
from tensorkeep.frameworks.torch.modules.attributes import Attribute, LateBuffer
from tensorkeep.frameworks.torch.modules.structure import WRAPPER_NAMES, Structure, migrates
from tensorkeep.objects.containers import Group
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Tensor
from tensorkeep.tree.nodes import Branch, Node, Spellings, children_of, join

_MOST_WRAPPERS = 8


class SubmodulePlace(Group):
    """One branch of a module's tree: a submodule's own values, and the places of its submodules.

    The target is `None` for a prefix in `state_dict()` that belongs to no submodule.
    """

    __slots__ = (
        "has_extra_children",
        "key",
        "migrated",
        "prefix",
        "root",
        "stored",
        "takers",
        "versions",
        "wrapping",
    )

    def __init__(self, module: Module | None, prefix: str, key: str, root: Any = None) -> None:
        super().__init__(module, notes={"role": roles.MODULE})
        self.root = root  # the place of the outermost module, unless this is it
        self.prefix = prefix
        self.key = key
        self.wrapping: list[str] = []  # the names that its wrappers add in torch's own files
        # The children as they are matched. Extra state is made open here, so that it takes any stored form.
        self.takers: dict[str, Place] = {}
        # Whether it has children, at any depth, that are not in its state_dict().
        self.has_extra_children = False
        # The stored nodes that its own load takes, if their keys or shapes differ from its children's.
        self.migrated: dict[str, Node] | None = None
        # The versions with which that load takes them, by the names that torch has within this submodule.
        self.versions: dict[str, Any] = {}
        self.stored: Node | None = None

    @property
    def keeps_identity(self) -> bool:  # type: ignore[override]
        return self.target is not None

    def renews(self, name: Any) -> bool:
        # Only a parameter stays the same object, since hooks make copies and to() replaces buffers.
        parameters = {} if self.target is None else private.parameters_of(self.target)
        return name not in parameters or parameters[name] is not self.children[name].target

    def add(self, name: str, place: Place, taker: Place | None = None) -> None:
        """Adds a child that is not in `state_dict()`. If `taker` is given, it is matched instead."""
        if self.children.setdefault(name, place) is not place:
            raise CannotStore(f"two different children have the name {name!r}. Rename either of them.")
        self.takers[name] = taker or place

    def names(self, plan: Plan) -> tuple[list[str], list[str]]:
        """Returns the dotted names of the values within it, and those among them that the plan restores."""
        if self.migrated is not None:
            return list(self.migrated), list(self.migrated)
        names, filled = [], []
        for name, taker in self.takers.items():
            if isinstance(taker, SubmodulePlace):
                inner_names, inner_filled = taker.names(plan)
                names += [f"{name}.{each}" for each in inner_names]
                filled += [f"{name}.{each}" for each in inner_filled]
            elif not isinstance(taker, Attribute):
                names.append(name)
                filled += [name] if taker in plan.taken else []
        return names, filled

    def stored_note(self, name: str) -> Any:
        """Returns a note of the stored branch that it has matched, or `None`."""
        return self.stored.notes.get(name) if isinstance(self.stored, Branch) else None

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if wrapping := self._stored_wrapping(stored, key, plan):
            stored = plan.follow(key, "/".join(wrapping)) or stored
        self.stored = self.stored or stored
        self._expect_attributes(stored)
        if self.target is not None and migrates(self.target) and self._migrate(stored, key, plan):
            return
        for name in [name for name, taker in self.takers.items() if type(taker) is LateBuffer]:
            if plan.is_stored(join(key, name)):
                self.has_extra_children = True
            else:
                del self.takers[name]  # It was still `None` in the stored module too.
        offered = plan.offered(self, stored, key)
        for name, child in self.takers.items():
            plan.offer(child, offered.get(name), join(key, name))

    def _stored_wrapping(self, stored: Node, key: str, plan: Plan) -> list[str]:
        """Returns the names that wrappers have put before all that is stored for it, as `module.`."""
        steps: list[str] = []
        # Looking up every submodule's key would be slow, and a branch with several children has no wrapper.
        if all(str(name).startswith(tuple(WRAPPER_NAMES)) for name in children_of(stored)):
            found = plan.spellings(key)
            while (step := self._wrapper_in(found)) and len(steps) < _MOST_WRAPPERS:
                steps.append(step)
                found = found.children[step]
        is_wrapped = self.wrapping and self.wrapping[0] not in self.takers
        return steps or (self.wrapping if is_wrapped else [])

    def _wrapper_in(self, found: Spellings) -> str | None:
        """Returns the only stored name, if that is a wrapper's and cannot be one of its own children."""
        if len(found.children) != 1 or (step := next(iter(found.children))) not in WRAPPER_NAMES:
            return None
        inner = found.children[step].children.keys()
        is_own = step in self.takers and (len(self.takers) == 1 or not inner >= self.takers.keys())
        return step if inner and not is_own else None

    def _expect_attributes(self, stored: Node) -> None:
        """Adds a place for each stored attribute that the live module has yet to make."""
        names = self.stored_note(attributes.NOTE)
        if type(names) is not list or self.target is None:
            return
        for name in names:
            if (
                name in children_of(stored)
                and name not in self.takers
                and attributes.may_set(self.target, name)
            ):
                self.takers[name] = Attribute(self, name)
                self.has_extra_children = True

    def _migrate(self, stored: Node, key: str, plan: Plan) -> bool:
        """Hands all that is stored to the module's own load, if it differs and a trial load takes it.

        Returns whether it has done so. If not, the children are matched by name as usual.
        """
        whole = Part(self, "migrated", stored, key)
        if plan.has_done(whole):
            return True
        live, flat = migration.flatten(self), migration.flatten(stored)
        if not flat or (live.keys() == flat.keys() and all(_fits(live[name], flat[name]) for name in live)):
            return False
        keys = {name: join(key, name.replace(".", "/")) for name in (*live, *flat)}
        if self.has_extra_children or any(map(plan.skips, keys.values())):
            return False
        if any(plan.is_spent(place, keys[name]) for name, place in live.items()):  # type: ignore[arg-type]
            return False
        trials = self._possible_versions(stored)
        versions = next((each for each in trials if migration.accepts(self.target, live, stored, each)), None)
        if versions is None:
            return False
        self.migrated, self.versions = flat, versions
        plan.begin(whole)
        # The load makes the live names of the old ones, but a norm only keeps the count that it has.
        old = next((node for name, node in flat.items() if name not in live), None)
        for name in live:
            if old is not None and name not in flat and not name.endswith("num_batches_tracked"):
                plan.take_whole(old, keys[name])
        for name, node in flat.items():
            plan.claim(node, keys[name], options=ClaimOptions(on_host("torch")))
        return True

    def _possible_versions(self, stored: Node) -> list[dict[str, Any]]:
        """Returns the versions to try. Where none is stored, it is the live one, or else as old as can be."""
        root: Any = self.root or self
        structure, whole = Structure(self.target), root.contents.structure
        of_root = migration.stored_metadata(whole, root.stored)
        known = {
            part.attribute_prefix[:-1]: of_root[name]
            for prefix, part in structure.parts.items()
            if (outer := whole.parts.get(self.prefix + prefix))
            and (name := outer.attribute_prefix[:-1]) in of_root
        } | migration.stored_metadata(structure, stored)
        live = structure.versions()
        return [live | known, *([{name: {} for name in live} | known] if live.keys() - known.keys() else [])]


def _fits(live: Any, stored: Node) -> bool:
    """Says whether a stored node fits a live one. Only two tensors can fail to."""
    return not isinstance(live, Tensor) or not isinstance(stored, Tensor) or live.accepts(stored.spec)  # type: ignore[attr-defined]
