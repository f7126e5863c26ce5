"""`RunLog`, the log's public class. Its parts are imported on first use, since they import protobuf."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.storage import PathLike, StorageOptions, locate, locate_parent, with_options
from tensorkeep.storage.urls import as_url
from tensorkeep.util.arguments import whole_number

if TYPE_CHECKING:
    from tensorkeep.run.log.stream import EventStream


class RunLog:
    """Writes TensorBoard events and files of results. It needs neither TensorBoard nor TensorFlow.

    As a listener of a `CheckpointManager` it also logs each save, and purges the steps that a resume undoes.
    Any thread may call it. In a distributed job, log from one rank. Leaving a `with` block closes it.

    On a disk, what a call has logged survives the death of the process. In a bucket, a thread uploads it
    within 30 seconds, and so does each save, `flush`, `close` and the end of the program. If that thread's
    upload fails, the events are kept and tried again, and the next call that logs one raises the error.

    Args:
        directory: A path, which is created, or a URL. It may be the run's own.
        storage_options: Credentials and settings for a URL.

    Raises:
        OSError: If the folder cannot be made, or the bucket cannot be listed.

    Example:
        >>> with tk.RunLog("run") as log, tk.CheckpointManager("run", listeners=[log]) as manager:
        ...     log.add_summary({"loss": 0.31}, step=100)
        ...     manager.save(100, {"w": np.zeros(2)})
    """

    def __init__(self, directory: PathLike, *, storage_options: StorageOptions = None) -> None:
        self._folder = locate(directory, storage_options)
        url = as_url(self._folder.path)
        self._storage_options = url.options if url else storage_options
        if url:
            with suppress(FileNotFoundError):
                self._folder.names()  # A wrong bucket or key is reported now, and not by the first summary.
        self._folder.make()
        self._lock = threading.Lock()
        self._stream: EventStream | None = None
        self._closed = False

    def __enter__(self) -> RunLog:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    @property
    def directory(self) -> Path | str:
        """The log's folder. In a bucket it is a URL that remembers its `storage_options`."""
        return self._folder.address

    def add_summary(self, values: Mapping[str, Any], step: int) -> None:
        """Logs values for TensorBoard. If one is refused, none is logged.

        A number or a 0-d tensor is a scalar, and a str is text. A PIL image is an image, and so is a uint8
        array of shape `(H, W)` or `(H, W, C)` with 1, 3 or 4 channels. Any other array or list of numbers is
        a histogram.

        Args:
            values: A dict from tag to value. The keys of nested dicts are joined with `/`.
            step: The training step that they belong to.

        Raises:
            UnsupportedError: If a value is of none of those kinds.
            ValueError: If a tag is empty or occurs twice, or the log is closed.

        Example:
            >>> with tk.RunLog("run") as log:
            ...     log.add_summary({"train": {"loss": 0.31}, "weights": np.linspace(-1, 1, 100)}, step=100)
        """
        self.add_summaries([values], step)

    def add_summaries(self, list_of_values: Iterable[Mapping[str, Any]], step: int) -> None:
        """Logs several dicts as `add_summary` does. If one value is refused, none of them is logged.

        Args:
            list_of_values: Dicts from tag to value.
            step: The training step that they all belong to.

        Raises:
            TypeError: If it is given one dict in place of a list.
            UnsupportedError: If a value cannot be logged.
            ValueError: If a tag is empty or occurs twice in one dict, or the log is closed.

        Example:
            >>> with tk.RunLog("run") as log:
            ...     log.add_summaries([{"loss": 0.31}, {"note": "warm-up is over"}], step=100)
        """
        from tensorkeep.run.log.summaries import points_of

        if isinstance(list_of_values, Mapping):
            raise TypeError("add_summaries takes a list of dicts. For one dict, call add_summary.")
        step = whole_number("step", step, least=0)
        summaries = [points_of(values) for values in list_of_values]
        with self._events() as events:
            events.add_summaries(summaries, step)

    def add_graph(self, model: Any, example: Any) -> None:
        """Records a model's graph for TensorBoard.

        A torch module is run once in evaluation mode. Its mode, its buffers and the global random generators
        are left as they were.

        Args:
            model: A torch module or a `tf.function`.
            example: Its argument, or a tuple of several. For a torch module it may also be a dict whose keys
                all name parameters of `forward`.

        Raises:
            UnsupportedError: If `model` is neither of the two.
            ValueError: If the log is closed.

        Example:
            >>> import torch
            >>> with tk.RunLog("run") as log:
            ...     log.add_graph(torch.nn.Linear(4, 2), torch.zeros(1, 4))
        """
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
        precision: int | None = None,
        pickle: bool = False,
        path: PathLike | None = None,
    ) -> Path | str:
        """Writes evaluation results to `eval/{data_type}-{step:06}.json`, atomically and durably.

        Args:
            values: Numbers, strings, arrays and tensors, in any lists, dicts and dataclasses. In JSON, NaN
                and the infinities become `null`.
            data_type: A name for the data, such as "dev".
            step: The training step that was evaluated.
            precision: How many significant digits to round floats to. By default they are exact.
            pickle: Writes a gzipped pickle of the values as they are, with the suffix `.pklz`.
            path: Another path or URL to write instead.

        Returns:
            The path of the file. In a bucket, that is a URL.

        Raises:
            UnsupportedError: If a value cannot be written, or `path` is a folder.
            ValueError: If `data_type` is empty or has a path separator.

        Example:
            >>> with tk.RunLog("run") as log:
            ...     path = log.dump_eval({"accuracy": 0.91234}, "dev", step=100, precision=3)
            >>> path.name, path.read_text().strip()
            ('dev-000100.json', '{"accuracy": 0.912}')
        """
        from tensorkeep.run.log.dumps import as_json, as_pickle

        usual = self._folder.child("eval").child(_file_name(data_type, step, "pklz" if pickle else "json"))
        precision = None if precision is None else whole_number("precision", precision, least=1)
        data = as_pickle(values) if pickle else as_json(values, "values", precision)
        return _commit(data, usual.path if path is None else self._with_options(path))

    def dump_answer(
        self, answers: Any, data_type: str, step: int, *, path: PathLike | None = None
    ) -> Path | str:
        """Writes a model's answers to `answer/{data_type}-{step:06}.json`, atomically and durably.

        Args:
            answers: Whatever `dump_eval` can write as JSON. Floats are exact.
            data_type: A name for the data, such as "test".
            step: The training step that gave the answers.
            path: Another path or URL to write instead.

        Returns:
            The path of the file. In a bucket, that is a URL.

        Raises:
            UnsupportedError: If a value cannot be written, or `path` is a folder.
            ValueError: If `data_type` is empty or has a path separator.

        Example:
            >>> with tk.RunLog("run") as log:
            ...     path = log.dump_answer({"q1": np.array([3, 7])}, "test", step=100)
            >>> path.name, path.read_text().strip()
            ('test-000100.json', '{"q1": [3, 7]}')
        """
        from tensorkeep.run.log.dumps import as_json

        usual = self._folder.child("answer").child(_file_name(data_type, step, "json"))
        return _commit(as_json(answers, "answers"), usual.path if path is None else self._with_options(path))

    def after_restore(self, step: int) -> None:
        """Tells the log that the run has resumed. A manager calls this on its listeners in `resume`.

        Once the run saves or logs a later step, every earlier point after `step` is purged, whoever logged
        it.

        Args:
            step: The step that the run has resumed from.

        Raises:
            ValueError: If the log is closed.

        Example:
            >>> with tk.RunLog("run") as log:
            ...     log.after_restore(100)
            ...     log.add_summary({"loss": 0.29}, step=101)
        """
        step = whole_number("step", step, least=0)
        with self._events() as events:
            events.resume(step)

    def flush(self) -> None:
        """Returns when all that has been logged is durable, on the disk or in the bucket.

        Raises:
            OSError: If it cannot be stored. In a bucket the events are kept, for another try.

        Example:
            >>> with tk.RunLog("run") as log:
            ...     log.add_summary({"loss": 0.31}, step=100)
            ...     log.flush()
        """
        if self._stream:  # It takes no lock, so that other threads can log meanwhile.
            self._stream.flush()

    def close(self) -> None:
        """Makes the events durable, and refuses any further ones. It may be called again.

        Raises:
            OSError: If they cannot be stored. In a bucket, closing again makes another try.
        """
        with self._lock:
            self._closed = True
            if self._stream:
                self._stream.close()

    def _record_save(self, step: int, size: int, stall: float, duration: float) -> None:
        """Logs the size and times of a save. A manager calls this, and recognises a log by it."""
        from tensorkeep.run.log.history import SAVE_TAGS
        from tensorkeep.run.log.summaries import points_of

        points = points_of(dict(zip(SAVE_TAGS, (size, stall, duration), strict=True)))
        # A save in flight may outlast the log, and must not fail for that.
        with self._events(even_if_closed=True) as events:
            events.add_save(points, step)
            if self._closed:
                events.close()
        if self._folder.is_remote:  # Else a kill would leave a gap in the curves, before the resumed step.
            self.flush()

    def _with_options(self, path: PathLike) -> PathLike:
        """Gives the log's options to a URL that has none, unless they are for another kind of store."""
        url, own = as_url(path), as_url(self._folder.path)
        if url is None or url.options or (own and own.scheme != url.scheme):
            return path
        return with_options(path, self._storage_options)

    @contextmanager
    def _events(self, *, even_if_closed: bool = False) -> Iterator[EventStream]:
        """Gives the block the event stream, under the lock."""
        from tensorkeep.run.log.stream import EventStream

        with self._lock:
            if self._closed and not even_if_closed:
                raise ValueError(f"The log in {self._folder} is closed. Make a new RunLog to go on.")
            self._stream = self._stream or EventStream(self._folder)
            yield self._stream


def _file_name(data_type: str, step: int, extension: str) -> str:
    if not isinstance(data_type, str):
        raise TypeError(f"data_type must be a str such as 'dev', not {data_type!r}.")
    if not data_type or any(character in data_type for character in "/\\\0"):
        raise ValueError(
            f"data_type must be a name without a path separator, not {data_type!r}. "
            "To write elsewhere, give path=."
        )
    return f"{data_type}-{whole_number('step', step, least=0):06}.{extension}"


def _commit(data: bytes, path: PathLike) -> Path | str:
    """Writes a file atomically and durably, and returns its path."""
    from tensorkeep.run.log.writer import write_whole

    folder, name = locate_parent(path)
    target = folder.child(name)
    if target.exists():
        raise UnsupportedError(f"Cannot write {target}: it is a folder. Give the path of a file.")
    write_whole(folder, name, data)
    return target.address
