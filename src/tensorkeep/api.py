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
from tensorkeep.collector import without_collector
from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.frameworks import active_adapters
from tensorkeep.progress import bar, wanted
from tensorkeep.source.source import Source
from tensorkeep.source.tree import Tree
from tensorkeep.state.build import Builder
from tensorkeep.state.claims import Terms, on_host
from tensorkeep.state.object_map import MappedWalk
from tensorkeep.state.places import CannotStore
from tensorkeep.state.plan import Plan
from tensorkeep.state.status import Status
from tensorkeep.state.template import blank_copy
from tensorkeep.state.verdict import check_fit, check_root
from tensorkeep.state.walk import Walk, freeze
from tensorkeep.storage import PathLike, StorageOptions, with_options
from tensorkeep.transfer.fill import carry_out
from tensorkeep.transfer.restoration import Restoration, overtake_pending, warn_of_pending
from tensorkeep.transfer.saver_files import run_savers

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
    """
    inherited = metadata is None and isinstance(state, Source)
    frozen = _frozen_metadata(state.metadata if inherited else {} if metadata is None else metadata)
    options = {"max_shard_bytes": max_shard_bytes, "object_graph": object_graph, "state_file": state_file}
    write = formats.writer_for(
        with_options(path, storage_options), format, frozen, options, inherited=inherited
    )
    with tree_of(state, object_map) as tree, wanted(progress), bar("Saving", "write", tree.size):
        write(tree)


@without_collector
def restore(
    source: PathLike | Source,
    state: Any,
    *,
    strict: bool = True,
    skip: str | re.Pattern[str] | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Status:
    """Fills `state` in place from a checkpoint, or from the latest of a run.

    A wrong shape or dtype raises `MismatchError`, and so does a missing or unused key if `strict`.
    Nothing has been changed then. Keys in which the regular expression `skip` is found keep their
    live values. Immutable values are rebound in the dict, list or object that holds them.

    Unless `strict`, what nothing takes stays pending for children that a `Trackable` gets later, and
    for `Status.run_restore_ops`.
    """
    source = with_options(source, storage_options)
    if not strict:
        with wanted(progress):
            return restore_gradually(source, state, skip, may_match_nothing=False)
    with _opened(source) as stored, wanted(progress):
        plan = _match(stored, state, skip)
        check_root(plan)
        carry_out(Builder(plan, in_place=True), stored, partial(overtake_pending, plan))
    for line in plan.surprises:
        logger.warning("%s", line)
    return Status(plan.tally())


@without_collector
def restore_gradually(
    source: PathLike | Source, state: Any, skip: str | re.Pattern[str] | None, *, may_match_nothing: bool
) -> Status:
    with _opened(source) as stored:
        restoration = Restoration(stored, state, skip)
        restoration.start(may_match_nothing=may_match_nothing)
    return Status(restoration, state)


@without_collector
def load(
    source: PathLike | Source,
    like: Any = None,
    *,
    framework: str = "numpy",
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Any:
    """Returns a checkpoint as a new tree.

    With `like`, which is left unchanged and may be on the meta device, the result has its structure
    and types. Without, it is the tree as saved, with tensors of `framework` ("numpy", "torch", "jax" or
    "tensorflow") in host memory; modules, dataclasses and other classes come back as plain data.
    """
    if framework not in _FRAMEWORKS:
        raise UnsupportedError(f"framework={framework!r} is not supported. Use {first_few(_FRAMEWORKS)}.")
    with _opened(with_options(source, storage_options)) as stored, wanted(progress):
        if like is not None:
            plan = _match(stored, blank_copy(like, active_adapters()), None)
            return carry_out(Builder(plan, in_place=False), stored)
        try:
            importlib.import_module(framework)
        except ImportError as error:
            raise UnsupportedError(f"{framework} is not installed. Use framework='numpy'.") from error
        plan = Plan(Walk(None, active_adapters(), saving=False), stored._tree)
        plan.take_all(Terms(on_host(framework), as_data=True))
        return carry_out(Builder(plan, in_place=False, plain_as=framework), stored)


@without_collector
def warm_start(
    source: PathLike | Source,
    state: Any,
    *,
    assignment_map: AssignmentMap | None = None,
    on_mismatch: str = "error",
    dry_run: bool = False,
    skip: str | re.Pattern[str] | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Status:
    """Fills what matches, casting between float types, and leaves the rest as it was initialised.

    It logs and returns a report with a line for each tensor, and raises `MismatchError` if nothing matches.
    `assignment_map`, a dict or pairs, maps stored keys, or prefixes that end in "/", to those of the state;
    only what it maps is loaded. `on_mismatch` says what another shape means: "error", "skip", or "overlap",
    which copies the common corner. Keys in which `skip` is found are left alone. A `dry_run` changes nothing.
    """
    from tensorkeep.transfer import warm_start as warm  # which most programs never need

    with _opened(with_options(source, storage_options)) as stored, wanted(progress):
        return warm.warm_start(stored, state, assignment_map, on_mismatch, dry_run, skip)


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


@contextmanager
def tree_of(state: Any, object_map: Iterable[Any] = ()) -> Iterator[Tree]:
    """What a save writes. All that can be wrong with a state is raised here, before any file is made."""
    pairs = list(object_map.items() if isinstance(object_map, Mapping) else object_map)
    with ExitStack() as cleanup:
        if isinstance(state, Source):
            if pairs:
                raise TypeError("object_map is for live objects, and a Source has none.")
            tree = state._tree
        else:
            adapters = active_adapters()
            walk = MappedWalk(state, adapters, pairs) if pairs else Walk(state, adapters, saving=True)
            warn_of_pending(walk)
            run_savers(walk.errands.values(), cleanup)
            tree = Tree(walk.root)
        tree.keys  # noqa: B018  # refuses two values with one key
        yield tree


def _frozen_metadata(metadata: Mapping[Any, Any]) -> Any:
    if not isinstance(metadata, Mapping):
        raise TypeError(f"metadata must be a dict, not {type(metadata).__name__}.")
    for name, value in metadata.items():
        try:
            freeze((name, value), active_adapters())
        except CannotStore:
            raise UnsupportedError(
                f"Cannot store the metadata {name!r}: it takes only plain values. "
                "Convert it, or put it in the state."
            ) from None
    return freeze(dict(metadata), active_adapters())


def _match(stored: Source, state: Any, skip: str | re.Pattern[str] | None) -> Plan:
    plan = Plan(Walk(state, active_adapters(), saving=False), stored._tree, skip)
    plan.match_state()
    check_fit(plan, stored._path, strict=True)
    return plan


@contextmanager
def _opened(source: PathLike | Source) -> Iterator[Source]:
    if isinstance(source, Source):
        yield source
    else:
        with open(source) as opened:
            yield opened
