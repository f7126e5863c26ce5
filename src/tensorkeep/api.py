"""The functions of the public interface. Each checks its arguments, and calls a pipeline or the catalog."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from tensorkeep.catalog import checking
from tensorkeep.catalog.opening import open_stored, path_of_step
from tensorkeep.catalog.writing import format_named
from tensorkeep.contract.places import Choice
from tensorkeep.distributed import Call
from tensorkeep.errors import UnsupportedError, first_few
from tensorkeep.frameworks import process_group_for
from tensorkeep.objects.settings import checked_choice
from tensorkeep.restoring.deferred.start import restore_deferred
from tensorkeep.restoring.policies import AsData, IntoCopy, Strict
from tensorkeep.restoring.restore import restore as run_restore
from tensorkeep.restoring.status import Status
from tensorkeep.saving import in_flight
from tensorkeep.saving.capture import frozen_metadata
from tensorkeep.saving.destinations import destination_for
from tensorkeep.saving.save import save as run_save
from tensorkeep.source.source import Source, stored_in
from tensorkeep.storage import PathLike, StorageOptions, locate, with_options
from tensorkeep.tree.stored import StoredCheckpoint
from tensorkeep.util.arguments import positive_number
from tensorkeep.util.collector import without_collector
from tensorkeep.util.progress import wanted

if TYPE_CHECKING:
    from tensorkeep.saving.background import Background
    from tensorkeep.source.assignment import AssignmentMap

_FRAMEWORKS = ("numpy", "torch", "jax", "tensorflow")


@without_collector
def save(
    path: PathLike,
    state: Any,
    *,
    format: str | None = None,
    metadata: Mapping[Any, Any] | None = None,
    object_map: Iterable[tuple[Any, Any]] = (),
    background: bool = False,
    distributed: Any = False,
    timeout: float | None = None,
    max_shard_bytes: int | str | None = None,
    files_from: PathLike | None = None,
    object_graph: bool | None = None,
    state_file: bool | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> in_flight.BackgroundSave | None:
    """Stores a state, and returns when it is durable.

    An earlier checkpoint at `path` is replaced in one step: after any crash, one of the two is whole.

    Args:
        path: A path or a URL. In our own format, a checkpoint is a folder.
        state: A tree of containers, tensors, modules, optimizers and plain values. A `Source` is streamed,
            which converts it.
        format: "tensorkeep", "safetensors", "huggingface", "tensorflow", "torch" or "npz". By default, a
            suffix that names a format decides, and anything else is "tensorkeep".
        metadata: A dict of plain values, which `open(path).metadata` returns. By default, a `Source` keeps
            its own.
        object_map: Pairs `(live, copy)`. The keys come from `live`, which is in the state, and the values
            from `copy`.
        background: Copies the state and returns, and a thread writes the copy. A later save or read of the
            same path waits for it. A `Source` is still written before the call returns.
        distributed: `True` or a torch process group makes the call collective. Every rank must make it, and
            an error on one is raised on all.
        timeout: The seconds that a rank waits for another, by default 1,800.
        max_shard_bytes: For "huggingface" and "tensorflow", the size at which a new file is begun, in
            bytes or like "5GB".
        files_from: For "huggingface", a model's folder whose tokenizer and other small files are added.
        object_graph: For "tensorflow", chooses an object-based checkpoint or a name-based one.
        state_file: For "tensorflow", also writes the file that `tf.train.latest_checkpoint` reads.
        storage_options: Credentials and settings for a URL.
        progress: Shows a bar on standard error.

    Returns:
        With `background`, an object whose `wait()` returns when the checkpoint is durable, or raises the
        save's error. If nobody waits for a failure, a later `save` raises it, or the process exits with 1.

    Raises:
        UnsupportedError: A value cannot be stored, or `path` holds something that is no checkpoint.
        MismatchError: The ranks' states do not make one whole.
        OSError: The storage has failed. An earlier checkpoint at `path` is not lost by that.

    Example:
        >>> tk.save("ckpt", {"w": np.ones(3), "step": 7}, metadata={"note": "first"})
        >>> tk.save("weights.safetensors", {"w": np.ones(3)})
        >>> saving = tk.save("ckpt", {"w": np.zeros(3)}, background=True)
        >>> saving.wait()
    """
    call = _call("save()", distributed, timeout)
    # A source is the same on every rank, so rank 0 writes it alone.
    is_written_alone = isinstance(state, Source)
    with call.guarded():
        path = _settled(path, storage_options)
        if format and format_named(format) == "tensorflow":  # All prefixes in a folder have one state file.
            in_flight.wait_for(os.path.dirname(locate(path).path))
        in_flight.raise_unclaimed()
        inherited = metadata is None and isinstance(state, Source)
        destination = destination_for(
            path,
            format,
            frozen_metadata(state.metadata if inherited else {} if metadata is None else metadata),
            {
                "max_shard_bytes": max_shard_bytes,
                "files_from": files_from,
                "object_graph": object_graph,
                "state_file": state_file,
            },
            inherited=inherited,
            ranks=1 if is_written_alone else call.size,
        )

    def run(thread: Background | None) -> None:
        if is_written_alone:
            with call:
                call.on_rank_zero(lambda: run_save(state, destination, Call(), object_map=object_map))
        else:
            run_save(state, destination, call, object_map=object_map, background=thread)

    with wanted(progress):
        if background:
            return in_flight.start(path, run)
        run(None)
    return None


@without_collector
def restore(
    source: PathLike | Source,
    state: Any,
    *,
    step: int | str | None = None,
    strict: bool = True,
    skip: str | re.Pattern[str] | None = None,
    settings: Choice = None,
    distributed: Any = False,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Status:
    """Fills a state in place from a checkpoint.

    Tensors keep their memory and their devices. Immutable values are rebound in the dict, list or object
    that holds them. The whole state is checked against the checkpoint before any of it is changed.

    Args:
        source: A checkpoint of any format: its path or URL, or a `Source`. A run gives its latest step.
        state: What to fill. A key is the path to a value, such as "model/layers/0/weight".
        step: In a run, a step's number, or "best". By default it is the latest.
        strict: If false, missing and unused keys are no error. The unused values stay pending, for children
            that a `Trackable` gets later and for `Status.run_restore_ops`.
        skip: A regular expression, such as "^model/head/". Keys in which it is found keep their live values.
        settings: Which side wins, "saved" or "live", if this program sets a hyperparameter, a scheduler's
            argument or the trainable parameters otherwise than the one that saved. By default that raises.
        distributed: `True` or a torch process group makes the call collective. Every rank must make it, and
            an error on one is raised on all.
        timeout: The seconds that a rank waits for another, by default 1,800.
        storage_options: Credentials and settings for a URL.
        progress: Shows a bar on standard error.

    Returns:
        A `Status`, which lists the keys that were restored, missing and unused.

    Raises:
        NotFoundError: There is no checkpoint at `source`.
        MismatchError: A shape, a dtype or a setting differs, or, if `strict`, a key is missing or unused.
            Nothing has been changed.
        CorruptError: A file is damaged. The message says if the state is already partly overwritten.
        UnsupportedError: The format cannot be read, or the state itself is immutable.

    Example:
        >>> tk.save("ckpt", {"w": np.ones(2), "step": 7})
        >>> state = {"w": np.zeros(2), "step": 0}
        >>> tk.restore("ckpt", state).restored
        ['w', 'step']
        >>> state["w"].tolist(), state["step"]
        ([1.0, 1.0], 7)
    """
    checkpoint, settings = path_or_stored(source, storage_options, step), checked_choice(settings)
    call = _call_if("restore()", distributed, timeout)
    with wanted(progress):
        if strict:
            return run_restore(checkpoint, Strict(state, skip, settings), call)
        return restore_deferred(checkpoint, state, skip, settings, call)


@without_collector
def load(
    source: PathLike | Source,
    like: Any = None,
    *,
    step: int | str | None = None,
    framework: str = "numpy",
    settings: Choice = None,
    distributed: Any = False,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Any:
    """Returns a checkpoint as a new tree.

    Args:
        source: A checkpoint of any format: its path or URL, or a `Source`. A run gives its latest step.
        like: A template, whose structure, classes and devices the result gets. It is left unchanged, and may
            be abstract or on the meta device. Without it, the result is the tree as it was saved, with
            modules, dataclasses and other objects as plain data.
        step: In a run, a step's number, or "best". By default it is the latest.
        framework: Without `like`, the kind of the tensors: "numpy", "torch", "jax" or "tensorflow". They are
            in host memory.
        settings: With `like`, which side wins where a setting differs, as for `restore`.
        distributed: `True` or a torch process group makes the call collective. Every rank must make it, and
            an error on one is raised on all.
        timeout: The seconds that a rank waits for another, by default 1,800.
        storage_options: Credentials and settings for a URL.
        progress: Shows a bar on standard error.

    Returns:
        The new tree, which does not depend on the files.

    Raises:
        NotFoundError: There is no checkpoint at `source`.
        MismatchError: The checkpoint does not fit `like`, by the rules of a strict `restore`.
        CorruptError: A file is damaged.
        UnsupportedError: The format cannot be read, the framework is missing, or `like` cannot be copied.

    Example:
        >>> tk.save("ckpt", {"w": np.ones(2), "step": 7})
        >>> tk.load("ckpt")["w"].tolist()
        [1.0, 1.0]
        >>> tk.load("ckpt", like={"w": np.zeros(2), "step": 0})["step"]
        7
    """
    if framework not in _FRAMEWORKS:
        raise UnsupportedError(f"framework={framework!r} is not supported. Use {first_few(_FRAMEWORKS)}.")
    checkpoint, settings = path_or_stored(source, storage_options, step), checked_choice(settings)
    policy = AsData(framework) if like is None else IntoCopy(like, None, settings)
    with wanted(progress):
        return run_restore(checkpoint, policy, _call_if("load()", distributed, timeout))


@without_collector
def warm_start(
    source: PathLike | Source,
    state: Any,
    *,
    step: int | str | None = None,
    assignment_map: AssignmentMap | None = None,
    on_mismatch: str = "error",
    dry_run: bool = False,
    skip: str | re.Pattern[str] | None = None,
    distributed: Any = False,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    progress: bool = False,
) -> Status:
    """Fills the part of a state that a checkpoint has values for, and leaves the rest as it was initialised.

    Use it to start a new run from pretrained weights. It casts between float types, and logs its report.

    Args:
        source: A checkpoint of any format: its path or URL, or a `Source`, such as a view with other keys.
        state: What to fill.
        step: In a run, a step's number, or "best". By default it is the latest.
        assignment_map: A dict or pairs that map stored keys, or prefixes that end in "/", to those of the
            state. If it is given, only what it maps is loaded.
        on_mismatch: What to do with a tensor of another shape: "error", "skip", or "overlap", which copies
            the corner that both have.
        dry_run: Reports what would be loaded, and changes nothing.
        skip: A regular expression. Keys in which it is found keep their live values.
        distributed: `True` or a torch process group makes the call collective. Every rank must make it, and
            an error on one is raised on all.
        timeout: The seconds that a rank waits for another, by default 1,800.
        storage_options: Credentials and settings for a URL.
        progress: Shows a bar on standard error.

    Returns:
        A `Status`, which prints with a line for each tensor.

    Raises:
        MismatchError: Nothing matches, a shape differs, or a layer is stored under other names. Nothing has
            been changed.
        NotFoundError: There is no checkpoint at `source`.
        CorruptError: A file is damaged.

    Example:
        >>> tk.save("pretrained", {"body": np.ones(2, "float16")})
        >>> model = {"body": np.zeros(2, "float32"), "head": np.zeros(5, "float32")}
        >>> status = tk.warm_start("pretrained", model)
        >>> status.restored, status.missing
        (['body'], ['head'])
    """
    from tensorkeep.restoring.warm.start import WarmStart  # Most programs never need it.

    checkpoint = path_or_stored(source, storage_options, step)
    policy = WarmStart(state, skip, assignment_map, on_mismatch, dry_run=dry_run)
    with wanted(progress):
        return run_restore(checkpoint, policy, _call_if("warm_start()", distributed, timeout))


@without_collector
def average(
    sources: Iterable[PathLike | Source],
    weights: Sequence[float] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Source:
    """Returns the mean of several checkpoints, which is computed as it is read.

    Float tensors are summed in float64. All other values come from the last source.

    Args:
        sources: A list of paths, URLs or `Source` objects.
        weights: One number for each source, which are divided by their sum. By default they are equal.
        storage_options: Credentials and settings for a URL.

    Returns:
        A `Source`, to pass to `save`, `restore` or `load`.

    Raises:
        MismatchError: A float tensor is missing from a source, or has another shape there.
        ValueError: The weights do not suit the sources.

    Example:
        >>> tk.save("a", {"w": np.zeros(2)})
        >>> tk.save("b", {"w": np.ones(2)})
        >>> tk.load(tk.average(["a", "b"]))["w"].tolist()
        [0.5, 0.5]
    """
    from tensorkeep.source.averaging import averaged, checked_weights

    if isinstance(sources, str | os.PathLike | Source):
        raise TypeError("average() takes a list of sources.")
    given = [path_or_stored(each, storage_options) for each in sources]
    shares = checked_weights(weights, len(given))
    with ExitStack() as stack:
        opened = [
            each if isinstance(each, StoredCheckpoint) else stack.enter_context(open_stored(each))
            for each in given
        ]
        return Source(opened[-1].view(averaged(opened, shares), opened[:-1]))


@without_collector
def open(path: PathLike, *, step: int | str | None = None, storage_options: StorageOptions = None) -> Source:
    """Opens a checkpoint of any format, without reading its tensors or running any code from it.

    Args:
        path: The path or URL of a checkpoint, or of a run.
        step: In a run, a step's number, or "best" by the run's `keep_best`. By default it is the latest.
        storage_options: Credentials and settings for a URL.

    Returns:
        A `Source`, which maps each key to an `Entry`. Close it, or use it in a `with` block.

    Raises:
        NotFoundError: There is no checkpoint at that path or step.
        CorruptError: Its manifest or header is damaged.
        UnsupportedError: It is in a format that cannot be read.

    Example:
        >>> tk.save("ckpt", {"model": {"w": np.ones((4, 2))}, "step": 7})
        >>> with tk.open("ckpt") as source:
        ...     list(source), source["model/w"].shape
        (['model/w', 'step'], (4, 2))
    """
    return Source(open_stored(_settled(path, storage_options), step))


def verify(
    path: PathLike | Source, *, storage_options: StorageOptions = None, progress: bool = False
) -> None:
    """Reads every byte of a checkpoint, or of each step of a run, and checks it.

    It warns if the format has no checksums, since a flipped bit would then go unseen.

    Args:
        path: The path or URL of a checkpoint or a run, or a `Source`.
        storage_options: Credentials and settings for a URL.
        progress: Shows a bar on standard error.

    Raises:
        CorruptError: Something is damaged. The message names each such file and key.
        NotFoundError: There is no checkpoint at `path`.

    Example:
        >>> tk.save("ckpt", {"w": np.ones(2)})
        >>> tk.verify("ckpt")
    """
    with wanted(progress):
        if isinstance(path, Source):
            checking.check_values(stored_in(path))
        else:
            checking.verify_all(_settled(path, storage_options))


def path_or_stored(
    source: PathLike | Source, options: StorageOptions, step: int | str | None = None
) -> PathLike | StoredCheckpoint:
    """Returns a `source` argument as the restore pipeline takes it."""
    located = with_options(source, options)
    if isinstance(located, Source):
        if step is not None:
            raise ValueError(
                "step is for the path of a run, and a Source is one checkpoint. Pass it to open()."
            )
        return stored_in(located)
    return path_of_step(_settled(located, None), step)


def _settled(path: PathLike, options: StorageOptions) -> PathLike:
    """Returns the path with its options, once no background save of this process is writing to it."""
    path = with_options(path, options)
    in_flight.wait_for(path)
    return path


def _call(label: str, distributed: Any, timeout: float | None) -> Call:
    seconds = None if timeout is None else positive_number("timeout", timeout)
    return process_group_for(distributed).call(label, seconds)


def _call_if(label: str, distributed: Any, timeout: float | None) -> Call | None:
    """Returns `None` without `distributed`, which a restore must be able to tell from a job of one rank."""
    call = _call(label, distributed, timeout)
    return call if distributed else None
