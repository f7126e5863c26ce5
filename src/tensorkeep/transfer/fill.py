"""Carries out a restore that has been planned and found to fit."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

from tensorkeep.errors import CorruptError, MismatchError
from tensorkeep.progress import bar
from tensorkeep.source.entry import Sink, Store, Tensor
from tensorkeep.source.source import Source
from tensorkeep.source.tiles import is_tiled
from tensorkeep.state.build import Builder
from tensorkeep.state.places import TensorPlace
from tensorkeep.state.plan import Plan
from tensorkeep.state.sharded import in_parts, sharded_in
from tensorkeep.state.stateful import Order
from tensorkeep.state.verdict import equal
from tensorkeep.threads import run_tasks
from tensorkeep.transfer.saver_files import prepare_saver

_OVERWRITTEN = "The state is partly overwritten: restore another checkpoint over it."

_Item = TypeVar("_Item")


def carry_out(builder: Builder, source: Source, when_read: Callable[[], object] | None = None) -> Any:
    """Fills the places of the builder's plan, and returns the root.

    `when_read` is called once the tensors have their values, before any object is handed its state.
    """
    with ExitStack() as cleanup:
        for errand in builder.plan.errands.values():
            first = next(iter(errand.places.values()))
            builder.later(Order.TENSOR, first, prepare_saver(errand, source, cleanup))
        with bar("Reading", "read", lambda: sum(t.spec.nbytes for t in _needed(builder.plan))):
            _fill_tensors(builder)
        if when_read:
            when_read()
        return builder.finish()


def _needed(plan: Plan) -> list[Tensor]:
    return [*(stored for stored, _ in plan.fills), *plan.claims.tensors, *plan.arrays.values()]


def _fill_tensors(builder: Builder) -> None:
    plan = builder.plan
    # A missing or cut file is found before anything is allocated or changed. But a sharded state needs so
    # little of a tiled tensor that it should not even look at the other tiles' files.
    is_sharded = bool(sharded_in(plan))
    _check([each for each in _needed(plan) if not (is_sharded and is_tiled(each))])
    pairs = list(in_parts(builder.prepare()))
    if is_sharded:
        _check([stored for stored, _ in pairs])
    entangled = _overlapping(plan.fills)
    try:
        _read([pair for pair in pairs if pair[1] not in entangled] if entangled else pairs)
        for place, stored in entangled.items():  # one by one, or they would spoil each other's checksums
            _read([(stored, place)])
    except CorruptError as error:
        if not builder.in_place:
            raise
        raise CorruptError(f"{error} {_OVERWRITTEN}") from None
    for place, stored in entangled.items():
        if not equal(stored, place, set()):
            key = plan.stored.keys.get(stored)
            raise MismatchError(
                f"{key!r} shares memory with another tensor of the state, but the two are stored with "
                f"different values. {_OVERWRITTEN}"
            )


def _check(tensors: list[Tensor]) -> None:
    for store, some in _by_store(zip(tensors, tensors, strict=True)).items():
        store.check(some)


def _read(pairs: list[tuple[Tensor, Sink]]) -> None:
    grouped = _by_store((pair[0], pair) for pair in pairs)
    run_tasks([task for store, some in grouped.items() for task in store.reads(some)])


def _overlapping(fills: list[tuple[Tensor, TensorPlace]]) -> dict[Any, Tensor]:
    """Different views whose memory overlaps, such as a weight and its transpose."""
    extents = sorted(
        (extent, number) for number, (_, place) in enumerate(fills) if (extent := place.extent())
    )
    numbers = []
    reach = furthest = 0
    for (start, stop), number in extents:
        if start < reach:
            numbers += [furthest, number]
        if stop > reach:
            reach, furthest = stop, number
    return {fills[number][1]: fills[number][0] for number in numbers}


def _by_store(items: Iterable[tuple[Tensor, _Item]]) -> dict[Store, list[_Item]]:
    grouped: dict[Store, list[_Item]] = defaultdict(list)
    for tensor, item in items:
        grouped[tensor.store].append(item)
    return grouped
