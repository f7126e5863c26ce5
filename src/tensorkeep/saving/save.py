"""The one save. `tensorkeep.save`, the manager and the integrations all come through here."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkeep.distributed import Call
from tensorkeep.saving.capture import captured
from tensorkeep.saving.destinations import Destination
from tensorkeep.saving.payload import Payload, Snapshot
from tensorkeep.util.progress import bar

if TYPE_CHECKING:  # Importing it registers handlers for the exit, which a blocking save does not need.
    from tensorkeep.saving.background import Background
    from tensorkeep.saving.overlap import Overlap


def save(
    state: Any,
    destination: Destination,
    call: Call,
    *,
    object_map: Iterable[Any] = (),
    background: Background | None = None,
    overlap: Overlap | None = None,
) -> None:
    """Saves `state` together with the other ranks of `call`, and ends that call.

    With `background`, it returns once the tensors are copied, and steps 5 to 7 run on a thread. With
    `overlap` too, it does not wait for the copies of an optimizer's tensors.
    """
    capturing = captured(
        state, object_map, call.size, is_staged=bool(background) and not destination.needs_tree
    )
    # An error on one rank is raised on all of them.
    with call.guarded(), destination, capturing as capture:  # 1. Capture a tree.
        destination.inspect(capture.tree)
        payload = destination.assign(capture, call)  # 2. Assign its bytes to ranks.
        payload = destination.link(payload, call)  # 3. Link what has not changed.
        if background is None:
            _store(lambda _: payload, destination, call)
            return
        as_tree = destination.needs_tree
        copy = Snapshot(payload, background.stage, overlap, as_tree=as_tree)  # 4. Stage the rest.
    background.start(partial(_store, copy.payload, destination, call), str(destination))


def _store(ready: Callable[[Call], Payload], destination: Destination, call: Call) -> None:
    with call, destination:
        payload = ready(call)
        with bar("Saving", "write", payload.size):
            destination.write(payload, call)  # 5. Write the files, and 6. commit them.
            destination.clean_up(call)  # 7. Clean up.
