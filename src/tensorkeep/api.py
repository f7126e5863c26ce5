"""The functions of the public interface."""

from __future__ import annotations

import importlib
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep import formats
from tensorkeep.arguments import positive_number
from tensorkeep.collector import without_collector
from tensorkeep.errors import NotFoundError, UnsupportedError, first_few
from tensorkeep.formats.native.writer import write_checkpoint
from tensorkeep.frameworks import active_adapters, team_for
from tensorkeep.progress import bar, wanted
from tensorkeep.source.source import Source
from tensorkeep.state.build import Builder
from tensorkeep.state.claims import Terms, on_host
from tensorkeep.state.plan import Plan
from tensorkeep.state.status import Status
from tensorkeep.state.template import blank_copy
from tensorkeep.state.verdict import check_fit, check_root
from tensorkeep.state.walk import Walk
from tensorkeep.storage import PathLike, StorageOptions, with_options
from tensorkeep.team import Call
from tensorkeep.transfer.accord import Accord
from tensorkeep.transfer.capture import frozen_metadata, tree_of, walked
from tensorkeep.transfer.fill import carry_out
from tensorkeep.transfer.restoration import Restoration, overtake_pending
from tensorkeep.transfer.sharing import agree_on_share

if TYPE_CHECKING:
    from tensorkeep.source.assignment import AssignmentMap

logger = logging.getLogger("tensorkeep")

_FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow")


@without_collector
def save(
    path: PathLike,
    state: Any,
    *,
    format: str | None = None,
    metadata: Mapping[Any, Any] | None = None,
    object_map: Iterable[tuple[Any, Any]] = (),
    distributed: Any = False,
    timeout: float | None = None,
    max_shard_bytes: int | None = None,
    object_graph: bool | None = None,
    state_file: bool | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> None:
    """Stores `state` at `path`, and returns when it is durable.

    An earlier checkpoint there is replaced in one step: after any crash, one of the two is whole.
    `state` may be a `Source`, which is streamed. `metadata` is a dict of plain values. `object_map` is
    pairs `(live, copy)`: the keys come from `live`, which is in the state, and the values from `copy`.

    `format` is "tensorkeep", "safetensors", "huggingface", "tensorflow", "torch" or "npz". By default a
    suffix that names one decides, and all else is "tensorkeep". `max_shard_bytes` is for "huggingface"
    and "tensorflow". For the latter, `object_graph` chooses between an object-based checkpoint and a
    name-based one, and `state_file` also writes the file that `tf.train.latest_checkpoint` reads.

    `distributed`, which is `True` or a torch process group, makes the call collective: every rank must make
    it, and an error on one is raised on all. None waits over `timeout` seconds for another, by default 1,800.
    """
    with _call("save()", distributed, timeout) as call, wanted(progress):
        path = with_options(path, storage_options)
        inherited = metadata is None and isinstance(state, Source)
        frozen = frozen_metadata(state.metadata if inherited else {} if metadata is None else metadata)
        options = {"max_shard_bytes": max_shard_bytes, "object_graph": object_graph, "state_file": state_file}
        write = formats.writer_for(path, format, frozen, options, inherited=inherited)

        def write_whole() -> None:
            with tree_of(state, object_map) as tree, bar("Saving", "write", tree.size):
                write(tree)

        if call.size == 1 or isinstance(state, Source):
            call.led(write_whole)
            return
        folder = formats.folder_for_many(path, format)
        with walked(state, object_map, call.size) as walk:
            share = agree_on_share(walk, call)
            with bar("Saving", "write", share.size):
                write_checkpoint(folder, share, frozen, None, call)


@without_collector
def restore(
    source: PathLike | Source,
    state: Any,
    *,
    strict: bool = True,
    skip: str | re.Pattern[str] | None = None,
    distributed: Any = False,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Status:
    """Fills `state` in place from a checkpoint, or from the latest of a run.

    A wrong shape or dtype raises `MismatchError`, and so does a missing or unused key if `strict`.
    Nothing has been changed then. Keys in which the regular expression `skip` is found keep their
    live values. Immutable values are rebound in the dict, list or object that holds them.

    Unless `strict`, what nothing takes stays pending for children that a `Trackable` gets later, and
    for `Status.run_restore_ops`. `distributed` and `timeout` are as for `save`.
    """
    source = with_options(source, storage_options)
    with _accord("restore()", source, state, skip, distributed, timeout) as accord, wanted(progress):
        if not strict:
            return _restore_gradually(accord, state, skip, may_match_nothing=False)
        plan = _match(accord, state, skip)
        check_root(plan)
        accord.go_ahead(plan)
        carry_out(Builder(plan, in_place=True), accord.source, partial(overtake_pending, plan))
    for line in plan.surprises:
        logger.warning("%s", line)
    return Status(plan.tally())


@without_collector
def restore_gradually(source: PathLike | Source, state: Any) -> Status:
    """For a state that may have nothing in it yet."""
    with _opened(source) as stored:
        return _restore_gradually(Accord(None, stored, state), state, None, may_match_nothing=True)


def _restore_gradually(
    accord: Accord, state: Any, skip: str | re.Pattern[str] | None, *, may_match_nothing: bool
) -> Status:
    restoration = Restoration(accord.source, state, skip)
    restoration.start(accord, may_match_nothing=may_match_nothing)
    return Status(restoration, state)


@without_collector
def load(
    source: PathLike | Source,
    like: Any = None,
    *,
    framework: str = "numpy",
    distributed: Any = False,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Any:
    """Returns a checkpoint as a new tree.

    With `like`, which is left unchanged and may be on the meta device, the result has its structure
    and types. Without, it is the tree as saved, with tensors of `framework` ("numpy", "torch", "jax" or
    "tensorflow") in host memory; modules, dataclasses and other classes come back as plain data.
    `distributed` and `timeout` are as for `save`.
    """
    if framework not in _FRAMEWORKS:
        raise UnsupportedError(f"framework={framework!r} is not supported. Use {first_few(_FRAMEWORKS)}.")
    source = with_options(source, storage_options)
    with _accord("load()", source, like, None, distributed, timeout) as accord, wanted(progress):
        if like is not None:
            blank = blank_copy(like, active_adapters())
            plan = _match(accord, blank, None)
            accord.go_ahead(plan)
            result = carry_out(Builder(plan, in_place=False), accord.source)
            return blank if result is plan.live.root.target else result  # which may be only what it wraps
        try:
            importlib.import_module(framework)
        except ImportError as error:
            raise UnsupportedError(f"{framework} is not installed. Use framework='numpy'.") from error
        plan = Plan(Walk(None, active_adapters(), saving=False), accord.source._tree)
        plan.take_all(Terms(on_host(framework), as_data=True))
        accord.pool(plan)
        return carry_out(Builder(plan, in_place=False, plain_as=framework), accord.source)


@without_collector
def warm_start(
    source: PathLike | Source,
    state: Any,
    *,
    assignment_map: AssignmentMap | None = None,
    on_mismatch: str = "error",
    dry_run: bool = False,
    skip: str | re.Pattern[str] | None = None,
    distributed: Any = False,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Status:
    """Fills what matches, casting between float types, and leaves the rest as it was initialised.

    It logs and returns a report with a line for each tensor, and raises `MismatchError` if nothing matches.
    `assignment_map`, a dict or pairs, maps stored keys, or prefixes that end in "/", to those of the state;
    only what it maps is loaded. `on_mismatch` says what another shape means: "error", "skip", or "overlap",
    which copies the common corner. Keys in which `skip` is found are left alone. A `dry_run` changes nothing.
    `distributed` and `timeout` are as for `save`.
    """
    from tensorkeep.transfer import warm_start as warm  # which most programs never need

    source = with_options(source, storage_options)
    with _accord("warm_start()", source, state, skip, distributed, timeout) as accord, wanted(progress):
        return warm.warm_start(accord, state, assignment_map, on_mismatch, dry_run, skip)


@without_collector
def average(
    sources: Iterable[PathLike | Source],
    weights: Sequence[float] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Source:
    """The lazy mean of the float tensors, summed in float64. All else comes from the last source."""
    from tensorkeep.source.averaging import averaged, checked_weights

    if isinstance(sources, str | os.PathLike | Source):
        raise TypeError("average() takes a list of sources.")
    sources = [with_options(each, storage_options) for each in sources]
    shares = checked_weights(weights, len(sources))
    with ExitStack() as stack:
        opened = [stack.enter_context(_opened(each)) for each in sources]
        return opened[-1]._with(averaged(opened, shares), opened[:-1])


@without_collector
def open(
    path: PathLike, *, step: int | Literal["best"] | None = None, storage_options: StorageOptions = None
) -> Source:
    """Opens a checkpoint of any format, without reading its tensors.

    In a run, `step` is a number, "best" by the run's `keep_best`, or `None` for the latest.
    """
    return formats.open_source(with_options(path, storage_options), step)


def verify(
    path: PathLike | Source, *, storage_options: StorageOptions = None, progress: bool = False
) -> None:
    """Reads every byte of a checkpoint, or of each step of a run.

    Raises `CorruptError` naming each damaged file and key. Warns if the format has no checksums.
    """
    with wanted(progress):
        if isinstance(path, Source):
            formats.verify_source(path)
        else:
            formats.verify_all(with_options(path, storage_options))


def _match(accord: Accord, state: Any, skip: str | re.Pattern[str] | None) -> Plan:
    plan = Plan(Walk(state, active_adapters(), saving=False), accord.source._tree, skip)
    plan.match_state()
    accord.pool(plan)
    check_fit(plan, accord.source._path, strict=True)
    return plan


def _call(label: str, distributed: Any, timeout: float | None) -> Call:
    return team_for(distributed).call(label, None if timeout is None else positive_number("timeout", timeout))


@contextmanager
def _accord(
    label: str,
    source: PathLike | Source,
    state: Any,
    skip: str | re.Pattern[str] | None,
    distributed: Any,
    timeout: float | None,
) -> Iterator[Accord]:
    with _call(label, distributed, timeout) as call, ExitStack() as stack:
        try:
            stored = stack.enter_context(_opened(source))
        except NotFoundError as error:
            if call.rank:  # which is what the others get only if rank 0 has found it
                raise NotFoundError(f"{error} Its folder must be shared by all ranks.") from None
            raise
        yield Accord(call if distributed else None, stored, state, skip)


@contextmanager
def _opened(source: PathLike | Source) -> Iterator[Source]:
    if isinstance(source, Source):
        yield source
    else:
        with open(source) as opened:
            yield opened
