"""Names, encodes and reads TensorBoard's event files, which are series of records with checksums."""

from __future__ import annotations

import os
import re
import struct
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from typing import Any

from google.protobuf.message import DecodeError

from tensorkeep.errors import NotFoundError
from tensorkeep.formats.tensorflow.wire import crc32c, mask
from tensorkeep.run.log.messages import Event
from tensorkeep.storage import FileReader, Folder

FILE_VERSION = "brain.Event:2"

_RESUMED = ".resumed"
_STAMP = re.compile(r"events\.out\.tfevents\.(\d{10})(?:\.(\d{9})\.tensorkeep)?")
_PART = re.compile(r"\.part-\d{8}$")
_SECOND = 10**9
_HEADER = struct.Struct("<8s4s")  # the length, and its checksum
_CHECKSUM_BYTES = 4


def records_of(events: Iterable[Any]) -> bytes:
    """Stamps the events with the time, and returns them as records."""
    now, records = time.time(), []
    for event in events:
        event.time = now
        data = event.SerializeToString()
        length = len(data).to_bytes(8, "little")
        records += [length, _checksum(length), data, _checksum(data)]
    return b"".join(records)


def opening_record() -> bytes:
    """Returns the record with which every file begins."""
    return records_of([Event(file_version=FILE_VERSION)])


def next_name(folder: Folder, *, resumed: bool = False) -> str:
    """Returns a name that readers take after all those that the folder holds now.

    `resumed` marks it as that of the file that purges for a resume.
    """
    # Readers go by name, so this one must come last even if another machine's clock was ahead.
    latest = max(map(_time_in, folder.names()), default=0)
    seconds, nanoseconds = divmod(max(time.time_ns(), latest + 1), _SECOND)
    name = f"events.out.tfevents.{seconds:010}.{nanoseconds:09}.tensorkeep-{os.urandom(4).hex()}"
    return name + _RESUMED if resumed else name


def part_name(name: str, number: int) -> str:
    """Returns the name of a part of an event file in a bucket. The first, number 0, has the file's own."""
    return f"{name}.part-{number:08}" if number else name


def whole_name(part: str) -> str:
    """Returns the name of the event file that a part belongs to."""
    return _PART.sub("", part)


def time_of_resume_after(folder: Folder, name: str) -> int | None:
    """Returns when the first later file that purges for a resume began, in nanoseconds, if there is one."""
    later = [each for each in folder.names() if each > name and each.endswith(_RESUMED)]
    return min(map(_time_in, later), default=None)


def event_file_names(folder: Folder) -> list[str]:
    """Returns the names of the folder's event files, whoever wrote them."""
    return [name for name in folder.names() if "tfevents" in name]


def read_events(folder: Folder, name: str) -> Iterator[Any]:
    """Yields a file's events. Like TensorBoard, it stops at the first record that is damaged or cut short."""
    offset = 0
    with suppress(FileNotFoundError, EOFError, DecodeError):
        while True:
            # A live log may replace an object with a longer one, in which the reading goes on.
            with suppress(NotFoundError), closing(folder.open(name)) as file:
                while (data := _record_at(file, offset)) is not None:
                    yield Event.FromString(data)
                    offset += _HEADER.size + len(data) + _CHECKSUM_BYTES
                return


def _record_at(file: FileReader, offset: int) -> bytes | None:
    """Returns a record's data, or `None` if it is damaged."""
    length, checksum = _HEADER.unpack(file.read(offset, _HEADER.size))
    size = int.from_bytes(length, "little") + _CHECKSUM_BYTES
    if checksum != _checksum(length) or offset + _HEADER.size + size > file.size:
        return None
    body = bytes(file.read(offset + _HEADER.size, size))
    data, checksum = body[:-_CHECKSUM_BYTES], body[-_CHECKSUM_BYTES:]
    return data if checksum == _checksum(data) else None


def _time_in(name: str) -> int:
    """Returns the latest time that a name may stand for, in nanoseconds, or 0 if it has none."""
    stamp = _STAMP.match(name)
    return int(stamp[1]) * _SECOND + int(stamp[2] or _SECOND - 1) if stamp else 0


def _checksum(data: bytes) -> bytes:
    return mask(crc32c(data)).to_bytes(_CHECKSUM_BYTES, "little")
