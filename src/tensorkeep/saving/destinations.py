"""Where a save goes. A destination links, writes, commits and cleans up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkeep.catalog.writing import exporter_for
from tensorkeep.distributed import Call
from tensorkeep.native.writer import write_checkpoint
from tensorkeep.saving.capture import Capture
from tensorkeep.saving.payload import Payload, assigned
from tensorkeep.storage import Folder, PathLike, locate
from tensorkeep.tree.nodes import Tree


class Destination:
    """The base class. A manager's is `StepDestination`, in `run/step_destination.py`.

    As a context manager, it calls `abandon` after an error.
    """

    needs_tree = False
    """Whether it writes the payload's `tree`."""

    def inspect(self, tree: Tree) -> None:
        """Sees the captured state before anything is copied or written, and may refuse it."""

    def assign(self, capture: Capture, call: Call) -> Payload:
        """Returns what this rank is to write."""
        return assigned(capture, call)

    def link(self, payload: Payload, call: Call) -> Payload:
        """Takes over the files that earlier checkpoints have of unchanged tensors. Returns what is left."""
        return payload

    def write(self, payload: Payload, call: Call) -> None:
        """Writes this rank's files, and returns once the checkpoint is durable."""
        raise NotImplementedError

    def clean_up(self, call: Call) -> None:
        """Removes what the new checkpoint has made needless, beyond the one that it has replaced."""

    def abandon(self) -> None:
        """Removes what `link` has made, unless it has been committed."""

    def __enter__(self) -> None: ...

    def __exit__(self, failure: object, *rest: object) -> None:
        if failure:
            self.abandon()


class NativeCheckpoint(Destination):
    """One checkpoint in our own format. Its commit also removes the files of dead saves in its folder."""

    def __init__(self, folder: Folder, metadata: dict[Any, Any]) -> None:
        self._folder, self._metadata = folder, metadata

    def write(self, payload: Payload, call: Call) -> None:
        write_checkpoint(self._folder, payload.writes(), self._metadata, call)

    def __str__(self) -> str:
        return str(self._folder)


class Export(Destination):
    """A checkpoint in another program's format, which a lone rank writes."""

    needs_tree = True

    def __init__(self, export: Callable[[Tree], object], folder: Folder) -> None:
        self._export, self._folder = export, folder

    def __str__(self) -> str:
        return str(self._folder)

    def write(self, payload: Payload, call: Call) -> None:
        assert payload.tree is not None
        self._export(payload.tree)


def destination_for(
    path: PathLike,
    format: str | None,
    metadata: dict[Any, Any],
    options: dict[str, Any],
    *,
    inherited: bool,
    ranks: int,
) -> Destination:
    """Checks the arguments of `tensorkeep.save`, and returns where it writes. See `exporter_for`."""
    export = exporter_for(path, format, metadata, options, inherited=inherited, ranks=ranks)
    return Export(export, locate(path)) if export else NativeCheckpoint(locate(path), metadata)
