"""A root object that numbers its own saves."""

from __future__ import annotations

import operator
import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tensorkeep import api
from tensorkeep.source.source import Source
from tensorkeep.state.status import Status
from tensorkeep.state.trackable import AutoTrackable
from tensorkeep.storage import PathLike, StorageOptions, locate, with_options
from tensorkeep.storage.urls import as_url


class Checkpoint(AutoTrackable):
    """An `AutoTrackable` that stores every child, plain values too. Children may be attached at any time."""

    _tracks_plain_values = True
    _bookkeeping = ("save_counter",)

    save_counter = 0
    """The number of the latest save. It is stored once there has been one."""

    def __init__(self, /, **children: Any) -> None:
        for name, child in children.items():
            if name in ("save", "restore", "track"):
                raise ValueError(f"A child named {name!r} would hide the method of that name. Rename it.")
            setattr(self, name, child)

    def save(self, prefix: PathLike, *, storage_options: StorageOptions = None) -> str:
        """Writes `prefix-1`, `prefix-2` and so on, and returns the path. It never replaces an earlier one."""
        url = as_url(prefix)
        text = url or os.fspath(prefix)
        if not os.path.basename(text) or (url and (not url.key or str(prefix).endswith("/"))):
            raise ValueError(f"The prefix {text!r} needs a name after its folder, as in 'runs/gpt/ckpt'.")
        options = url.options if url and storage_options is None else storage_options
        before = vars(self).get("save_counter")
        number = max(operator.index(self.save_counter), _last_number(text, options)) + 1
        while not (folder := locate(f"{text}-{number}", options)).claim():  # another process was quicker
            number += 1
        vars(self)["save_counter"] = number
        try:
            api.save(folder.path, self, format="tensorkeep")
        except BaseException:
            folder.remove_if_empty()
            del vars(self)["save_counter"]
            if before is not None:
                vars(self)["save_counter"] = before
            raise
        return folder.path if url else f"{text}-{number}"

    def restore(self, source: PathLike | Source, *, storage_options: StorageOptions = None) -> Status:
        """Fills the children that are here, and later ones as they are attached.

        It does not raise when nothing matches yet, so check the status once the program is built.
        """
        return api.restore_gradually(with_options(source, storage_options), self)

    if TYPE_CHECKING:  # any name may be a child

        def __getattr__(self, name: str) -> Any: ...


def _last_number(prefix: str, options: StorageOptions) -> int:
    folder, name = os.path.split(prefix)
    numbered = re.compile(rf"{re.escape(name)}-(\d+)", re.ASCII)
    with suppress(FileNotFoundError, NotADirectoryError):
        matches = filter(None, map(numbered.fullmatch, locate(folder or ".", options).names()))
        return max((int(match[1]) for match in matches), default=0)
    return 0
