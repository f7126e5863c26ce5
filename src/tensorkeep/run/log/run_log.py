"""The log's front door. Its parts are imported on first use, since they bring protobuf and more along."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkeep.arguments import whole_number
from tensorkeep.errors import UnsupportedError
from tensorkeep.storage import PathLike, locate, locate_parent
from tensorkeep.storage.urls import as_url

if TYPE_CHECKING:
    from tensorkeep.run.log.stream import EventStream


class RunLog:
    """Writes TensorBoard events and files of results into `directory`, which may be the run's own folder.

    As a listener of a `CheckpointManager` it also logs each save, and purges the steps that a resume undoes.
    Any thread may call it. What a call has logged survives the death of the process.
    """

    def __init__(self, directory: PathLike) -> None:
        self._folder = locate(_on_disk(directory))
        self._folder.make()
        self._lock = threading.Lock()
        self._stream: EventStream | None = None
        self._closed = False

    def __enter__(self) -> RunLog:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def add_summary(self, values: Mapping[str, Any], step: int) -> None:
        """Logs a dict from tag to value, or nothing of it if a value is refused.

        A number is a scalar, a str is text, a PIL image or a uint8 array of pixels is an image, and any other
        array or list of numbers is a histogram. The keys of nested dicts are joined with `/`.
        """
        self.add_summaries([values], step)

    def add_summaries(self, list_of_values: Iterable[Mapping[str, Any]], step: int) -> None:
        """Logs each dict as `add_summary` does, or none of them."""
        from tensorkeep.run.log.summaries import points_of

        if isinstance(list_of_values, Mapping):
            raise TypeError("add_summaries takes a list of dicts. For one dict, call add_summary.")
        step = whole_number("step", step, least=0)
        summaries = [points_of(values) for values in list_of_values]
        with self._events() as events:
            events.add_summaries(summaries, step)

    def add_graph(self, model: Any, example: Any) -> None:
        """Records a torch module or a `tf.function`. `example` is its argument, or a tuple of several."""
        from tensorkeep.run.log.graph import graph_of

        graph = graph_of(model, example)
        with self._events() as events:
            events.add_graph(graph)

    def dump_eval(
        self,
        values: Any,
        data_type: str,
        step: int,
        *,
        precision: int = 2,
        pickle: bool = False,
        path: PathLike | None = None,
    ) -> Path:
        """Writes `eval/{data_type}-{step:06}.json` atomically, with floats of `precision` significant digits.

        With `pickle`, it is a compressed `.pklz` of the values as they are.
        """
        from tensorkeep.run.log.dumps import as_json, as_pickle

        usual = Path(self._folder.path, "eval", _file_name(data_type, step, "pklz" if pickle else "json"))
        precision = whole_number("precision", precision, least=1)
        data = as_pickle(values) if pickle else as_json(values, "values", precision)
        return _commit(data, usual if path is None else path)

    def dump_answer(self, answers: Any, data_type: str, step: int, *, path: PathLike | None = None) -> Path:
        """Writes `answer/{data_type}-{step:06}.json` atomically, at full precision."""
        from tensorkeep.run.log.dumps import as_json

        usual = Path(self._folder.path, "answer", _file_name(data_type, step, "json"))
        return _commit(as_json(answers, "answers"), usual if path is None else path)

    def after_restore(self, step: int) -> None:
        """Purges every point after `step`, whoever logged it, once this log goes on. `resume` calls it."""
        step = whole_number("step", step, least=0)
        with self._events() as events:
            events.resume(step)

    def close(self) -> None:
        """Makes the events durable. Closing again does nothing."""
        with self._lock:
            self._closed = True
            if self._stream:
                self._stream.close()

    def _record_save(self, step: int, size: int, stall: float, duration: float) -> None:
        from tensorkeep.run.log.history import SAVE_TAGS
        from tensorkeep.run.log.summaries import points_of

        points = points_of(dict(zip(SAVE_TAGS, (size, stall, duration), strict=True)))
        # A save in flight may outlast the log, and must not fail for that.
        with self._events(even_if_closed=True) as events:
            events.add_save(points, step)
            if self._closed:
                events.close()

    @contextmanager
    def _events(self, *, even_if_closed: bool = False) -> Iterator[EventStream]:
        from tensorkeep.run.log.stream import EventStream

        with self._lock:
            if self._closed and not even_if_closed:
                raise ValueError(f"The log in {self._folder} is closed. Make a new RunLog to go on.")
            self._stream = self._stream or EventStream(self._folder)
            yield self._stream


def _on_disk(path: PathLike) -> PathLike:
    if url := as_url(path):
        raise UnsupportedError(
            f"A RunLog cannot write to {url}: it appends to its files, and an object store cannot. Give it a "
            "folder on a disk; its manager may still save to the bucket."
        )
    return path


def _file_name(data_type: str, step: int, extension: str) -> str:
    if not isinstance(data_type, str):
        raise TypeError(f"data_type must be a str such as 'dev', not {data_type!r}.")
    if not data_type or any(character in data_type for character in "/\\\0"):
        raise ValueError(
            f"data_type must be a name without a path separator, not {data_type!r}. "
            "To write elsewhere, give path=."
        )
    return f"{data_type}-{whole_number('step', step, least=0):06}.{extension}"


def _commit(data: bytes, path: PathLike) -> Path:
    from tensorkeep.formats.kit.export import Export

    folder, name = locate_parent(_on_disk(path))
    target = Path(folder.path, name)
    if target.is_dir():
        raise UnsupportedError(f"Cannot write {target}: it is a folder. Give the path of a file.")
    with Export(folder) as export:
        export.commit_bytes(data, name)
    return target
