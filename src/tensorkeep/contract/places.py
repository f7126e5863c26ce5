"""The interface between the passes over a state and the places that they visit.

A *place* stands for one live object. It is also a node of a tree, so a walked state can be written as it is.
Three passes call places, and places call them back:

1. A `Walk` visits the objects, and an adapter makes a place for each.
2. A `Plan` offers each place a stored node. `Place.match` records what it would take, and changes nothing.
3. After the tensors have been read, a `Builder` asks each place for its `result`.

Each pass lets a place put work off, and that work runs in this order: `Walk.descend`, `Walk.postpone`;
`Plan.postpone`; the reading of tensors; `Builder.soon`, `Plan.when_built`, and last `later`.

A save needs only the first pass. `state/` implements all three. They share this file with `Place` because
each names the other in its signatures.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from tensorkeep.contract.scalars import NUMBERS, as_scalar
from tensorkeep.contract.staging import Stager, Updater
from tensorkeep.tree.dtypes import bytes_of
from tensorkeep.tree.entry import Buffer, Sink, Spec, Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, Spellings, Tree, describe
from tensorkeep.tree.values import Symbol

Choice = Literal["saved", "live"] | None
"""The `settings` argument of a restore: which side wins where the program has changed a setting."""

Describe = Callable[[Any, str, "Walk"], "Place"]
"""Makes the place for an object at a key, and visits what the object holds."""

Allocate = Callable[["Plan", Spec, str, "Place | None"], "TensorPlace"]
"""Makes a new tensor for a stored one, given its spec, its name, and what the state has there now."""

_AnyPlace = TypeVar("_AnyPlace", bound="Place")


class CannotStore(Exception):
    """Says why an object cannot be stored. The walk adds the object's key."""


class CannotStoreYet(CannotStore):
    """Says that an object of a storable type has no values at the moment."""


class CannotTake(Exception):
    """Says why a new tensor cannot hold the stored values. The builder adds their key."""


class Order(enum.IntEnum):
    """The order in which objects are handed their state. Each may disturb later ones, never earlier ones."""

    TENSOR = 0
    MODULE = 1
    OPTIMIZER = 2
    SCHEDULER = 3
    OBJECT = 4
    LOADER = 5
    GENERATOR = 6


class Place:
    """One live object in a walked state.

    A *closed* place, such as a module, matches each of its children by key. An *open* place, such as a
    tensor or an object with `load_state_dict`, takes a stored node as a whole.
    """

    __slots__ = ()

    target: Any
    """The live object."""

    closed = False

    plain = False
    """Whether it holds nothing but plain values."""

    keeps_identity = False
    """Whether the target is filled in place, and so can be recognised in a later walk."""

    takes_parts = False
    """Whether it is open, but takes what is stored piece by piece as the state grows."""

    waits_for_others = False
    """Whether it is filled only together with other places, which may be attached later."""

    bookkeeping = False
    """Whether it is never reported as missing, and does not count as a real match, like a save counter."""

    is_excerpt = False
    """Whether it shows only some of the target's children."""

    by_value = False
    """Whether it is made of immutable tensors, so that two keys that hold it may get different values."""

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        """Tells the plan what this place would take from `stored`, or why it cannot. Changes nothing."""
        raise NotImplementedError

    def result(self, builder: Builder) -> Any:
        """Returns what its holder should refer to after the restore: the target, unless that is immutable."""
        return self.target

    def rebinds(self, plan: Plan) -> bool:
        """Says whether the result will be a new object."""
        return False

    def stands_for(self, stored: Node) -> bool:
        """Says whether other paths to the stored node that it took should lead to its result too."""
        return False

    def conforms(self, stored: Branch) -> bool:
        """Says whether a branch from another format must be given this open place's form first."""
        is_pickled_member = isinstance(self.target, enum.Enum) and "class" in stored.notes
        is_flat = self.target is not None and "flat" in stored.notes
        is_listed = type(self.target) is tuple and stored.kind == "list"  # Orbax records a tuple as a list.
        is_other_form = is_flat or is_listed or _is_numbered(stored, self.target)
        return is_pickled_member or (self.plain and is_other_form)

    def identity(self) -> tuple[Any, str | None]:
        """Returns what a later walk knows the target by: itself, or another object and a path in that."""
        return self.target, None

    def protect(self) -> None:
        """Makes a restore replace a container of immutable tensors, which others may hold, with a new one."""

    # `load(like=...)` deep-copies its template. These three let a place correct that copy.

    def attributes(self) -> dict[str, Any] | None:
        """Returns what a copy of the target must have, if `copy.deepcopy` would leave some of it out."""
        return None

    def copy_into(self, copies: dict[int, Any]) -> None:
        """Adds to the memo of `copy.deepcopy` what that would get wrong. Children are called first."""

    def check_copy(self) -> None:
        """Raises if a deep copy of the target would not be independent of it."""


class TensorPlace(Tensor, Place):
    """A live tensor. It gives bytes as a `Tensor`, and takes them through the `Sink` from `prepare`."""

    __slots__ = ("target",)
    keeps_identity = True

    must_agree = False
    """Whether it is an error that two ranks hold different values in it, as in a weight or a random key."""

    is_immutable = False
    """Whether nothing can change the values of `unboxed`, so that the same object means the same values."""

    @property
    def stager(self) -> Callable[[], Stager] | None:
        """The class that stages it together with others of its kind, if its device has a faster way."""
        return None

    @property
    def filled_through(self) -> TensorPlace:
        """The place that takes its bytes."""
        return self

    @property
    def unboxed(self) -> Any:
        """The framework's tensor, where the target is only a wrapper around one."""
        return self.target

    @property
    def has_values(self) -> bool:
        """False for a tensor that is only a shape, such as one on the meta device."""
        return True

    def match(self, stored: Node, key: str, plan: Plan) -> None:
        if isinstance(stored, Tensor):
            if self.accepts(stored.spec):
                return plan.fill(self, stored, key)
            return plan.misfit(self, stored, key)
        if isinstance(stored, Value) and isinstance(stored.value, NUMBERS) and self.spec.shape == ():
            converted = as_scalar(stored.value, self.spec)
            if converted is None:
                return plan.mismatch(key, f"{stored.value!r:.40} is stored, which {self.spec} cannot hold")
            plan.use(stored)
            return plan.fill(self, Buffer(self.spec, bytes_of(converted)), key)
        return plan.mismatch(key, f"{describe(stored)} is stored, but the state has {describe(self)}")

    def accepts(self, spec: Spec) -> bool:
        """Says whether a stored tensor of this shape and dtype fits."""
        return spec.shape == self.spec.shape and spec.same_elements(self.spec)

    def alias(self) -> Tensor:
        """Returns a tensor whose `read_range` another thread may call, whatever becomes of the target.

        It is on the same memory if that is safe, and a copy otherwise. Only an `Updater`'s places need it.
        """
        raise NotImplementedError

    def prepare(self, stored: Tensor) -> Sink:
        """Returns where the stored bytes go. This is the first step that may change the target."""
        raise NotImplementedError

    def extent(self) -> tuple[int, int] | None:
        """Returns the first address of its memory and the one after the last, if it has any."""
        return None

    def blank(self, original: Any) -> Any:
        """Returns an unfilled tensor like `original`, which is the target or another view of its memory."""
        raise NotImplementedError

    def stands_for(self, stored: Node) -> bool:
        return isinstance(stored, Tensor)


class Walk(Protocol):
    """One pass over a state, as an adapter sees it. Plain values are copied; tensors are only referred to."""

    root: Any
    """The place of the whole state. It is set only in time for work that was postponed."""
    saving: bool
    is_glance: bool
    """Whether only settings are wanted, so that no loader or other object need be asked for its state."""
    is_late: bool
    """Whether training may already have moved the settings of an object that is seen for the first time."""
    ranks: int
    """How many ranks make this save together."""

    shared: dict[Hashable, Any]
    """Scratch space for objects that are described together."""
    ties: list[tuple[Any, TensorPlace]]
    """For each tensor that was met again: the object that was met, and the place that it shares."""
    tensor_keys: dict[int, str]
    """By `id`, the keys of tensors that their owners store only as copies."""
    left_out: set[int]
    """By `id`, the objects that are passed over if they cannot be stored."""
    per_rank: dict[Any, Any]
    """The places that each rank stores for itself, each with the `PerRank` around it, if there is one."""
    buffers: set[Any]
    """The tensors that may differ a little between ranks, and of which any rank's will do."""
    updaters: list[Updater]
    """In a save, the optimizers that change their tensors in place."""

    has_trackables: bool
    known: Mapping[int, Any]
    """By `id`, the trackables that a deferred restore has already matched, and that are not entered again."""
    placeholders: dict[Place, Callable[[Node], bool]]
    """Open places, each with a test for the stored nodes that it should leave to a child attached later."""
    hosted: dict[Any, Any]
    """For the place of a framework's module that is also a trackable, the place of its tracked children."""

    def visit(self, obj: Any, key: str, describe: Describe | None = None) -> Place:
        """Returns the place of an object, made by `describe` or else by the adapter of its class."""

    def visit_separately(self, obj: Any) -> Any:
        """Returns the place of an object from a new walk, which shares nothing with this one."""

    def remember(self, place: _AnyPlace) -> _AnyPlace:
        """Makes later paths to a mutable object lead to this place. Call it before visiting the children."""

    def share(self, identity: Hashable, place: TensorPlace, key: str, address: int = 0) -> TensorPlace:
        """Returns the one place for all tensors of this identity, which ties views of the same memory.

        The identity is the tensor's `id` or, with an `address`, says how the memory there is viewed.
        """

    def postpone(self, work: Callable[[], None]) -> None:
        """Runs `work` once every object has been visited."""

    def descend(self, visit_children: Callable[[], None], key: str) -> None:
        """Runs `visit_children` now, or later if the stack is deep, so that long chains of objects work."""

    def freeze(self, value: Any) -> Any:
        """Returns a private copy of a plain value, in the form that is stored."""

    def note_class(self, cls: type) -> str:
        """Returns the stored name of a class, and remembers the class so that a restore can find it."""

    def locate(self, tensor: Any, describe: Describe) -> tuple[str, Place]:
        """Returns a tensor's key and place, without making a tie. The key is empty if the state lacks it."""

    def tensors(self) -> list[tuple[Any, str, Place]]:
        """Returns each mutable tensor that has been met, with its key and its place."""

    def places(self) -> Iterable[Place]:
        """Returns the places of the mutable objects that have been met, some of them more than once."""

    def has_met(self, obj: Any) -> bool:
        """Says whether this mutable object has been visited."""

    def is_stateful(self, obj: Any) -> bool:
        """Says whether the object is more than a plain value or a container."""

    def holds_state(self, value: Any) -> bool:
        """Says whether it is or contains a tensor or a stateful object. If so, the rest may be left out."""

    def search(self, value: Any) -> tuple[bool, list[Any]]:
        """Looks through containers. Returns whether they hold state, and the objects of unknown classes."""

    def takes_over(self, obj: Any) -> bool:
        """Says whether a registration or another framework, not its owner's adapter, stores the object."""

    def describer_of_own_state(self, obj: Any) -> Describe | None:
        """Returns how a trackable is walked as a framework's object or through `state_dict()`, if at all."""


class ClaimOptions(NamedTuple):
    """How an open place takes what is stored beneath it."""

    allocate: Allocate | None = None  # By default, a tensor comes back in the framework that saved it.
    refill: bool = False  # The live containers there are the user's own, and keep their identity.
    whole: bool = False  # The state is of no use in parts, so `skip` does not reach into it.
    incidental: bool = False  # Its tensors are only the insides of a generator or a loader.
    as_data: bool = False  # No object is restored, so the files of savers are just bytes.
    # Makes the place of a new tensor subclass, given the stored one and its name. May raise `CannotTake`.
    new_subclass: Callable[[Plan, Node, Any], Place] | None = None


DEFAULT_CLAIM = ClaimOptions()


class Part(NamedTuple):
    """One piece of what a place takes piece by piece, such as an optimizer's state for one parameter."""

    place: Place
    name: str
    stored: Node | None
    key: str
    is_guess: bool = False  # It was paired only by position.
    is_optional: bool = False  # It is never reported as missing.


@dataclass
class Messages:
    """What a plan has to tell the user, by where each line goes."""

    remarks: list[str] = field(default_factory=list)
    """For the status."""
    warnings: list[str] = field(default_factory=list)
    """For the log, which also reaches those who never look at the status."""
    replaced_fields: list[str] = field(default_factory=list)
    """For the log at the level INFO: each plain value of a config that the checkpoint replaces."""
    hints: list[str] = field(default_factory=list)
    """For the error: why keys are missing or unused, where their names do not show it."""
    changed_settings: list[str] = field(default_factory=list)
    """For the error: each setting that the program has changed since the saved run's launch."""


class Plan(Protocol):
    """What a restore is going to do, as a place sees it while it matches."""

    settings: Choice
    is_warm: bool
    """Whether it starts a new run from another's values, rather than resuming one."""
    is_partial: bool
    """Whether it sees only an excerpt of the state."""
    may_grow: bool
    """Whether more of the state may be attached later, so that waiting is better than guessing."""
    stored: Tree
    messages: Messages
    shared: dict[Hashable, Any]
    """Scratch space for places that decide together."""
    live: Walk

    # Places read these, and change them only through the methods below.
    taken: dict[Place, Node]
    """The stored node of each place that has one."""
    fills: list[tuple[Tensor, TensorPlace]]
    """Each stored tensor that will be read, with the live one that it goes into."""
    required_equal: list[tuple[str, Node, Node]]
    """Pairs of stored nodes that go into one place, and so must be equal. Each has a key first."""
    mismatches: dict[str, str]
    """By key, why what is stored does not fit."""

    # Looking at the checkpoint.

    def offered(self, place: Any, stored: Node, key: str) -> Mapping[Any, Node]:
        """Returns the stored children, by the names that a closed place has for them."""

    def spellings(self, key: str) -> Spellings:
        """Returns what is stored for a live key. Unlike a branch's children, it also serves flat formats."""

    def is_stored(self, key: str) -> bool:
        """Says whether anything is stored at or beneath a live key."""

    def stored_key(self, key: str) -> str:
        """Returns the key under which the checkpoint has a live key, after any renames."""

    def redirect(self, key: str, stored_key: str) -> None:
        """Looks for all that is beneath the live `key` under `stored_key` from now on."""

    def follow(self, key: str, inner: str) -> Node | None:
        """Redirects `key` into the stored child `inner`, such as a wrapper's `module`, if there is one."""

    def skips(self, key: str, node: Any = None) -> bool:
        """Says whether `skip` covers the key. `node` is the live or the stored node there."""

    def has_skips(self) -> bool:
        """Says whether any key may be skipped."""

    def find_class(self, name: str) -> type | None:
        """Returns the class with this stored name, if the program already has it. Nothing is imported."""

    def revive(self, symbol: Symbol) -> Any:
        """Returns the constant, enum member or named tuple of a symbol, or raises `LookupError`."""

    # Taking what is stored.

    def offer(self, place: Place, stored: Node | None, key: str) -> None:
        """Lets a child match the stored node at the same edge. With `None`, it is looked up by its key."""

    def assign(self, place: Place, stored: Node | None) -> None:
        """Gives a place a stored node without matching the two. `None` takes an offer back."""

    def fill(self, place: TensorPlace, stored: Tensor, key: str) -> None:
        """Plans to read a stored tensor into a live one."""

    def claim(
        self, stored: Node, key: str, live: Place | None = None, options: ClaimOptions = DEFAULT_CLAIM
    ) -> None:
        """Plans to make new values of all that is stored at `key`. `live` is what the state has there now."""

    def read_array(self, place: Place, stored: Tensor, key: str) -> None:
        """Plans to read a stored tensor into a new NumPy array, which `Builder.array` then returns."""

    def take_whole(self, stored: Node, key: str) -> None:
        """Counts all that is stored at `key` as restored, without reading it."""

    def use(self, *nodes: Node) -> None:
        """Keeps stored nodes from being reported as unused."""

    def tie(self, first: Node, second: Node, key: str) -> None:
        """Counts `second` as restored through `first`, and requires the two to be equal."""

    def require_equal(self, first: Node, second: Node, key: str) -> None:
        """Makes the restore fail unless two stored nodes have the same values."""

    def count_as_match(self) -> None:
        """Keeps the restore from failing as one that finds none of the state's tensors."""

    def new_tensor(
        self, framework: object, spec: Spec, near: Any = None, on_host: bool = False
    ) -> TensorPlace:
        """Allocates a tensor in that framework where possible, and otherwise in NumPy."""

    # Reporting what does not fit.

    def mismatch(self, key: str, reason: str) -> None:
        """Makes the restore fail. `reason` reads as in "a list is stored, but the state has a dict"."""

    def misfit(self, place: TensorPlace, stored: Tensor, key: str) -> None:
        """Reports another shape or dtype. That is a mismatch, except where a warm start can adapt it."""

    def not_ready(self, key: str, reason: str) -> None:
        """Reports that the object at `key` has yet to make the tensors that are stored for it."""

    def report_missing(self, *keys: str) -> None:
        """Reports keys of the state for which nothing is stored."""

    def report_unused(self, *keys: str) -> None:
        """Reports items of a list that is stored as one value, and for which the state has no place."""

    def pass_over(self, place: Place, key: str) -> None:
        """Leaves a place unfilled although something is stored for it. It is reported as missing."""

    def excuse(self, *places: Node) -> None:
        """Keeps places from being reported as missing."""

    def leaves_live(self, key: str) -> None:
        """Warns that a key keeps its live value, for state that a checkpoint is allowed to lack."""

    # Putting work off.

    def postpone(self, order: int, work: Callable[[], None]) -> None:
        """Runs `work` once the other places have matched, lowest `order` first."""

    def when_built(self, work: Callable[[Builder], object]) -> None:
        """Runs `work` once every place has its result, if the plan is carried out."""

    def later(self, order: int, place: Place, work: Callable[[], object]) -> None:
        """As `Builder.later`, if the plan is carried out."""

    # A deferred restore plans many times, and gives each value once. These tell what earlier plans did.

    def begin(self, part: Part) -> bool:
        """Says whether the part is to be taken now, and records it if so."""

    def begin_part(self, place: Place, name: str, stored: Node | None, key: str) -> bool:
        """As `begin`, for an optional part. Without `stored`, `key` is that of the place."""

    def has_done(self, part: Part) -> bool:
        """Says whether an earlier plan has given the part."""

    def is_superseded(self, part: Part) -> bool:
        """Says whether a part that is done was last given by another restore, or to another object."""

    def is_spent(self, place: Place, key: str) -> bool:
        """Says whether the place has had its value, or the key has given one."""

    def node_for(self, place: Any) -> Node | None:
        """Returns the stored node that the place takes now, or has taken from an earlier plan."""

    def needs_whole_state(self) -> None:
        """Reports that a place depends on others that this partial plan has not seen."""

    def meet_again(self, place: Place, stored: Node, key: str) -> None:
        """Records a further path to a place that has already matched."""


class Builder(Protocol):
    """Makes live values of stored nodes, as a place sees it while it gives its result."""

    in_place: bool
    """False for a `load`, which must change nothing outside the state that it returns."""
    plan: Plan

    def result(self, place: Place) -> Any:
        """Returns the result of a place, which is worked out once."""

    def build(self, stored: Node) -> Any:
        """Returns the live value of a claimed node. A shared node gives one object, so ties survive."""

    def contents(self, stored: Node) -> Any:
        """Returns a claimed node as a new tensor, value or plain container, whatever its role."""

    def refill(self, container: Any, stored: Node) -> Any:
        """Replaces the items of a live container with those of a claimed node, and returns the container."""

    def has_array(self, place: Place) -> bool:
        """Says whether the place has called `Plan.read_array`."""

    def array(self, place: Place) -> Any:
        """Returns the array that the place has asked for with `Plan.read_array`."""

    def soon(self, work: Callable[[], None]) -> None:
        """Runs `work` once the current result is done, so that a long chain needs no deep stack."""

    def later(self, order: int, place: Place, load: Callable[[], object]) -> None:
        """Hands an object its state once all results are known, in that `Order`."""


def _is_numbered(stored: Branch, live: Any) -> bool:
    """Says whether it is a sequence as Flax writes one: a dict whose keys are "0", "1" and so on."""
    has_items = isinstance(live, list | tuple) and len(live) > 0
    return (
        has_items and stored.kind == "dict" and all(name == str(n) for n, name in enumerate(stored.children))
    )
