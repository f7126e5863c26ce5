"""Stores a log's bytes: whole files anywhere, and event files on a disk. `uploads` has those in a bucket."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import closing, suppress

from tensorkeep.formats.common.export import single_file
from tensorkeep.formats.common.location import Location
from tensorkeep.run.log.event_file import next_name, opening_record, time_of_resume_after
from tensorkeep.storage import FileWriter, Folder


def write_whole(folder: Folder, name: str, data: bytes) -> None:
    """Writes a file atomically and durably, over any of that name."""

    def write() -> None:
        with single_file(Location(folder, name), len(data)) as output:
            output.write(data)

    folder.persistently(write)


class EventWriter(ABC):
    """Writes one event file at a time. One thread at a time may call it, and any number may call `flush`."""

    gives_way = True
    """Whether it moves to a new file once another log has purged for a resume.

    Files are read one after another, so a trainer's resume would purge even what an evaluator adds to an
    older file afterwards. So the evaluator moves. A trainer that has been superseded stays, to be purged.
    """

    @abstractmethod
    def append(self, records: bytes, *, resumed: bool = False) -> None:
        """Adds records to the open file, or starts one. `resumed` names that one as a resume's."""

    @abstractmethod
    def flush(self) -> None:
        """Makes all records so far durable."""

    @abstractmethod
    def close(self) -> None:
        """Flushes and ends the open file, if there is one."""


class DiskWriter(EventWriter):
    """Hands each record to the operating system at once."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._file: FileWriter | None = None
        self._name = ""

    def append(self, records: bytes, *, resumed: bool = False) -> None:
        if self._file and self.gives_way and time_of_resume_after(self._folder, self._name) is not None:
            self.close()
        if not self._file:
            name = next_name(self._folder, resumed=resumed)
            self._file, self._name = self._folder.create(name, 0), name
            records = opening_record() + records
        try:
            self._file.write([memoryview(records)])
        except BaseException:
            with suppress(OSError):
                self.close()  # Nothing that is written after half a record can be read.
            raise

    def flush(self) -> None:
        if self._name:
            # The open file's own sync would end it.
            with closing(self._folder.open(self._name)) as file:
                file.flush()
            self._folder.sync()

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with closing(file):
                file.finish()
            self._folder.sync()
