"""The requests to one bucket. Each is repeated until it succeeds, or fails for a reason that will last."""

from __future__ import annotations

import ctypes
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from tensorkeep.errors import UnsupportedError
from tensorkeep.storage import forks
from tensorkeep.storage.bucket.faults import Changed, Fault, Unavailable, fault_of
from tensorkeep.storage.bucket.settings import VARIABLES, Settings
from tensorkeep.storage.urls import Url
from tensorkeep.threads import pause

logger = logging.getLogger("tensorkeep")

FIRST_CONTACT_SECONDS = 15  # an endpoint that has never answered is more likely wrong than down
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 10.0
_QUIET_SECONDS = 5  # of a fault, before it is logged
_WINDING_UP_SECONDS = 2
_STAMP = "tensorkeepupload"  # Azure allows no punctuation here

_Result = TypeVar("_Result")


class Found(NamedTuple):
    size: int
    time: float
    e_tag: str | None
    stamp: str | None  # tells one upload from every other, and stays with a copy
    data: memoryview


class Patience:
    """Spaces the attempts at one thing."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._since: float | None = None
        self._pause = _FIRST_PAUSE

    def wait(self, cause: str, seconds: float) -> bool:
        """Pauses, unless that many seconds have passed since the first failure."""
        self._since = self._since or time.monotonic()
        waited = time.monotonic() - self._since
        if waited >= seconds:
            return False
        level = logging.WARNING if waited > _QUIET_SECONDS else logging.DEBUG
        logger.log(level, "%s: %s. Trying again for up to %.0f s.", self._url, cause, seconds - waited)
        jitter = 0.5 + os.urandom(1)[0] / 512  # not from `random`: a save must not change the run
        pause(min(self._pause * jitter, seconds - waited))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        return True


class Client:
    def __init__(self, url: Url) -> None:
        self._settings = Settings(url.scheme, url.bucket, url.options)
        self.store = _for_ever(self._settings.store(for_parts=False))
        self._has_answered = self._has_bucket = False
        self._winding_up_until = 0.0

    @cached_property
    def store_for_parts(self) -> Any:
        return _for_ever(self._settings.store(for_parts=True))

    @property
    def retry_seconds(self) -> float:
        # The clearing up after an outage should not wait it out again, request by request.
        return 0 if time.monotonic() < self._winding_up_until else self._settings.retry_seconds

    def attempt(self, url: Url, request: Callable[[], _Result]) -> _Result | Fault:
        forks.enter(url)
        try:
            result = request()
        except BaseException as error:
            if (fault := fault_of(error)) is None:
                raise
            self._has_answered |= fault.was_answered
            return fault
        self._has_answered = self._has_bucket = True
        self._winding_up_until = 0
        return result

    def call(
        self, url: Url, request: Callable[[], _Result], has_landed: Callable[[], bool] | None = None
    ) -> Any:
        """`has_landed` is asked after each failure, since only the reply may have been lost."""
        patience, is_confirmed = Patience(url), False
        while isinstance(fault := self.attempt(url, request), Fault):
            if has_landed and fault.kind not in ("refused", "no bucket") and has_landed():
                return None
            if fault.kind == "absent" and not is_confirmed and (fault.is_vague or not self._has_bucket):
                self.has_any(url)  # which waits for the server, or raises if it is the bucket that is absent
                if is_confirmed := fault.is_vague:
                    continue
            if fault.kind == "no bucket" and fault.is_vague and self._has_bucket:
                fault = fault._replace(kind="passing")
            if fault.kind != "passing":
                raise fault.error(url)
            seconds = self.retry_seconds
            if not self._has_answered:
                seconds = min(seconds, FIRST_CONTACT_SECONDS)
            if not patience.wait(fault.cause, seconds):
                if seconds and self._has_answered:
                    self._winding_up_until = time.monotonic() + _WINDING_UP_SECONDS
                raise fault.error(url)
        return fault

    def get(self, url: Url, *, patiently: bool = True, **options: Any) -> Found:
        """Raises `Changed` if `if_match` does not hold, or if the `range` lies beyond the end."""

        def request() -> Found:
            reply = self.store.get(url.key, options=options)
            meta, stamp, (start, stop) = reply.meta, reply.attributes.get(_STAMP), reply.range
            data = memoryview(b"" if options.get("head") else reply.bytes())
            if len(data) != stop - start and not options.get("head"):
                raise ConnectionError
            return Found(meta["size"], meta["last_modified"].timestamp(), meta["e_tag"], stamp, data)

        found: Found | Fault = self.call(url, request) if patiently else self.attempt(url, request)
        if isinstance(found, Fault):
            raise Unavailable(found.cause)
        return found

    def head(self, url: Url) -> Found | None:
        with suppress(FileNotFoundError):
            return self.get(url, head=True) if url.key else None
        return None

    def bears(self, url: Url, stamp: str | None) -> bool:
        return stamp is not None and (found := self.head(url)) is not None and found.stamp == stamp

    def put(self, url: Url, data: bytes, mode: str = "overwrite") -> None:
        stamp, attributes = new_stamp()
        self.call(
            url,
            lambda: self.store.put(url.key, data, attributes=attributes, mode=mode, use_multipart=False),
            lambda: self.bears(url, stamp),
        )

    def put_if_absent(self, url: Url) -> bool:
        with suppress(Changed):
            self.put(url, b"", "create")
            return True
        return False

    def copy(self, url: Url, target: Url, stamp: str | None) -> None:
        self.call(url, lambda: self.store.copy(url.key, target.key), lambda: self.bears(target, stamp))

    def delete(self, url: Url) -> None:
        with suppress(FileNotFoundError):
            self.call(url, lambda: self.store.delete(url.key))

    def entries(self, url: Url) -> list[str]:
        """The names of the objects and prefixes right under it. An empty name is the folder's own marker."""
        listed = self.call(url, lambda: self.store.list_with_delimiter(url.key or None))
        keys = [*listed["common_prefixes"], *(each["path"] for each in listed["objects"])]
        return list(dict.fromkeys(key[len(url.key) :].strip("/") for key in keys))

    def has_any(self, url: Url) -> bool:
        return bool(self.call(url, lambda: next(self.store.list(url.key or None, chunk_size=1), None)))


def new_stamp() -> tuple[str, dict[str, str]]:
    """A stamp, and the attributes that give it to an object."""
    stamp = os.urandom(8).hex()
    return stamp, {_STAMP: stamp}


def _for_ever(store: _Result) -> _Result:
    """A forked child that freed a store, be it only at its exit, would touch its parent's connections."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(store))
    return store


_CLIENTS: list[tuple[tuple[str, str, Mapping[str, Any], dict[str, str]], Client]] = []
_FINDING = threading.RLock()


def client_for(url: Url) -> Client:
    """The same one for the same settings, so that connections and credentials are used again."""
    if not _CLIENTS and not find_spec("obstore"):
        raise UnsupportedError(
            f"{url.scheme}:// URLs need the package obstore. Install it: pip install 'tensorkeep[cloud]'."
        )
    forks.enter(url)
    variables = {name: os.environ[name] for name in os.environ if name.startswith(VARIABLES)}
    wanted = (url.scheme, url.bucket, url.options, variables)
    with _FINDING:
        client = next((client for settings, client in _CLIENTS if settings == wanted), None)
        if client is None:
            _CLIENTS.append((wanted, client := Client(url)))
        return client
