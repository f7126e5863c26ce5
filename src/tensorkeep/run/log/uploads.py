"""Writes event files to a bucket, where nothing can be appended to.

An event file becomes a series of objects, its *parts*, which sort together, so that readers meet the same
records in the same order as on a disk. The last part is uploaded again as it grows, but only a few times. So
both the bytes sent and the objects, which every listing of the run must go through, stay few. Nothing is
merged or deleted, so that a copy of the prefix never holds a record twice.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import deque
from typing import NamedTuple

from tensorkeep.run.log.event_file import next_name, opening_record, part_name, time_of_resume_after
from tensorkeep.run.log.writer import EventWriter, write_whole
from tensorkeep.storage import Folder, forks

logger = logging.getLogger("tensorkeep")

FLUSH_SECONDS = 30.0
PART_BYTES = 4 << 20
UPLOADS_PER_PART = 32
MOST_WAITING_BYTES = 32 << 20
_SLOW_SECONDS = 5
_POLL_SECONDS = 0.1


class _Batch(NamedTuple):
    """The records of one call, which no part's end may separate."""

    records: bytes
    logged_at: int  # by `time.time_ns`


class _Parts:
    """The objects of one event file."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.name = name
        self._folder = folder
        self._number = self._uploads = 0
        self._data = bytearray()
        self._is_sent = True

    @property
    def is_full(self) -> bool:
        return len(self._data) >= PART_BYTES

    def add(self, records: bytes) -> None:
        self._is_sent = False
        self._data += records if self._data else opening_record() + records

    def send(self) -> None:
        """Uploads the last part if it has grown. After a failure, call this again before adding more."""
        if self._is_sent:
            return
        # A request that has failed or timed out may still land, and must not replace a longer part then.
        # So such a part is not added to.
        uploads, self._uploads, started = self._uploads + 1, UPLOADS_PER_PART, time.monotonic()
        write_whole(self._folder, part_name(self.name, self._number), bytes(self._data))
        if uploads >= UPLOADS_PER_PART or self.is_full or time.monotonic() - started > _SLOW_SECONDS:
            self._number, self._data, uploads = self._number + 1, bytearray(), 0
        self._uploads, self._is_sent = uploads, True


class BucketWriter(EventWriter):
    """Holds records back, and uploads them from a thread that lives only while some are waiting.

    After a failed upload they are kept and tried again, and the next `append` raises the error.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._pid = os.getpid()
        self._uploading = threading.Lock()  # It guards the parts, and is held during requests.
        self._parts: _Parts | None = None
        self._lock = threading.Lock()  # It guards all below, and is never held during a request.
        self._waiting: deque[_Batch] = deque()
        self._waiting_bytes = 0
        self._due: float | None = None  # by `time.monotonic`
        self._has_thread = False
        self._failure: Exception | None = None

    def append(self, records: bytes, *, resumed: bool = False) -> None:
        forks.enter(self._folder.path)
        if self._parts is None:
            with self._uploading:
                # The first records go at once. Other logs must see this file, to purge it or to give way.
                parts = _Parts(self._folder, next_name(self._folder, resumed=resumed))
                parts.add(records)
                parts.send()
                self._parts = parts
            return
        with self._lock:
            failure, self._failure = self._failure, None
        if failure:
            raise failure
        if self._waiting_bytes >= MOST_WAITING_BYTES:
            self.flush()
        with self._lock:
            self._waiting.append(_Batch(records, time.time_ns()))
            self._waiting_bytes += len(records)
        if not self._schedule(0 if self._waiting_bytes >= PART_BYTES else FLUSH_SECONDS):
            self.flush()

    def flush(self) -> None:
        forks.enter(self._folder.path)
        with self._uploading:
            self._upload()

    def close(self) -> None:
        if self._pid != os.getpid():  # A forked child's copy of the records is its parent's to upload.
            return
        with self._uploading:
            try:
                self._upload()
            finally:
                self._due = None  # The caller learns of a failure, so nothing goes on behind its back.
            self._parts = None

    def _upload(self) -> None:
        """Uploads the records that are waiting now. Call it with `_uploading` held."""
        with self._lock:
            self._due, count = None, len(self._waiting)
        try:
            if self._parts:
                self._parts.send()
                self._send_batches(self._parts, count)
        except BaseException:
            self._schedule(FLUSH_SECONDS)
            raise
        self._failure = None

    def _send_batches(self, parts: _Parts, count: int) -> None:
        """Uploads the first `count` batches. Those logged since another log's resume go to a new file."""
        resumed_at = time_of_resume_after(self._folder, parts.name) if count and self.gives_way else None
        if resumed_at is not None and resumed_at > time.time_ns():
            resumed_at = 0  # That machine's clock is ahead. A stale point is better than a purged new one.
        for _ in range(count):
            batch = self._waiting[0]
            if resumed_at is not None and batch.logged_at >= resumed_at:
                parts.send()
                parts = self._parts = _Parts(self._folder, next_name(self._folder))
                resumed_at = None
            parts.add(batch.records)
            with self._lock:
                self._waiting_bytes -= len(self._waiting.popleft().records)
            if parts.is_full:
                parts.send()
        parts.send()

    def _schedule(self, seconds: float) -> bool:
        """Has the thread upload within that time. Returns false if no thread can do so."""
        if not threading.main_thread().is_alive():  # The interpreter may no longer wait for a thread.
            return False
        with self._lock:
            due = time.monotonic() + seconds
            self._due = due if self._due is None else min(due, self._due)
            if not self._has_thread:
                try:
                    threading.Thread(
                        target=self._upload_when_due, name="tensorkeep-log", daemon=False
                    ).start()
                except RuntimeError:
                    return False
                self._has_thread = True
        return True

    def _upload_when_due(self) -> None:
        while self._wait_until_due():
            with self._uploading:
                try:
                    if self._due is not None:
                        self._upload()
                except Exception as error:
                    # It is logged at once, because no call may follow that could raise it.
                    logger.error("Uploading the log's events to %s failed: %r", self._folder, error)
                    self._failure = error

    def _wait_until_due(self) -> bool:
        """Waits until an upload is due or the program ends. Returns false if there is nothing to upload."""
        while True:
            with self._lock:
                due = self._due
                if due is None:
                    self._has_thread = False
                    return False
            # The interpreter waits for this thread before it runs the handlers of `atexit`, so we must look.
            if time.monotonic() >= due or not threading.main_thread().is_alive():
                return True
            time.sleep(_POLL_SECONDS)
