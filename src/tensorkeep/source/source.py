"""The public face of a stored checkpoint."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tensorkeep.source import views
from tensorkeep.source.views import Pattern, Table
from tensorkeep.tree.entry import Entry
from tensorkeep.tree.nodes import Tree
from tensorkeep.tree.stored import StoredCheckpoint


class Source(Mapping[str, Entry]):
    """A stored checkpoint: a read-only mapping from key to `Entry`, which reads values on demand.

    Get one from `tensorkeep.open`, and give it to any call that takes a path to read. Iteration lists each
    entry once. Lookup also takes aliases, the other paths to a shared object. Several threads may read at
    once. Leaving a `with` block closes it.

    The methods from `select` to `ema` are *views*. Each returns a new source and reads no values, so they can
    be chained, restored from, and saved in any format. A `pattern` is a regular expression that is searched
    in keys and aliases. A view that changes a value does so under all the keys of a tie.

    Example:
        >>> tk.save("checkpoint", {"model": {"w": np.arange(6).reshape(3, 2)}, "step": 7})
        >>> with tk.open("checkpoint") as source:
        ...     print(list(source), source["step"].read())
        ...     print(source["model/w"].shape, source["model/w"][:2].tolist())
        ['model/w', 'step'] 7
        (3, 2) [[0, 1], [2, 3]]
    """

    def __init__(self, stored: StoredCheckpoint) -> None:
        self._stored = stored

    @property
    def format(self) -> str:
        """The name of the format that it is stored in, such as "tensorkeep" or "safetensors"."""
        return self._stored.format

    @property
    def metadata(self) -> dict[Any, Any]:
        """The plain values that were stored beside the state. Views and `save` pass them on."""
        return self._stored.metadata

    @metadata.setter
    def metadata(self, metadata: dict[Any, Any]) -> None:
        self._stored.metadata = metadata

    def __getitem__(self, key: str) -> Entry:
        """Returns the entry at a key or an alias without reading its value, or raises `KeyError`."""
        return self._stored[key]

    def __iter__(self) -> Iterator[str]:
        """Iterates over the keys, with one key for each entry."""
        return iter(self._stored)

    def __len__(self) -> int:
        """Returns the number of entries. One that has several keys counts once."""
        return len(self._stored)

    def select(self, prefix: str) -> Source:
        """Returns a view of the entries under a prefix, with that prefix taken off their keys.

        Args:
            prefix: The leading names of the keys, such as "model/encoder". It is no pattern. A "." matches a
                "/" too.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If nothing is stored under the prefix.

        Example:
            >>> tk.save("checkpoint", {"model": {"w": np.ones(2), "b": np.zeros(2)}, "step": 7})
            >>> list(tk.open("checkpoint").select("model"))
            ['w', 'b']
        """
        return self._view(views.select, prefix)

    def keep(self, pattern: Pattern) -> Source:
        """Returns a view with only the keys that match.

        Args:
            pattern: A regular expression that is searched in each key.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If the pattern matches nothing.

        Example:
            >>> tk.save("checkpoint", {"model": {"w": np.ones(2), "b": np.zeros(2)}, "step": 7})
            >>> list(tk.open("checkpoint").keep("^model/"))
            ['model/w', 'model/b']
        """
        return self._view(views.keep, pattern)

    def drop(self, pattern: Pattern) -> Source:
        """Returns a view without the keys that match.

        A tied entry stays under those of its keys that are left. A list that loses an item becomes a dict, so
        that no later item moves.

        Args:
            pattern: A regular expression that is searched in each key.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If the pattern matches nothing.

        Example:
            >>> tk.save("checkpoint", {"model": {"w": np.ones(2), "b": np.zeros(2)}, "step": 7})
            >>> list(tk.open("checkpoint").drop("/b$"))
            ['model/w', 'step']
        """
        return self._view(views.drop, pattern)

    def rename(self, pattern: Pattern, replacement: str | Callable[[re.Match[str]], str]) -> Source:
        r"""Returns a view in which `re.sub(pattern, replacement, key)` has been applied to each key.

        Args:
            pattern: A regular expression that is searched in each key.
            replacement: A string, which may refer to groups, or a function from a match to a string.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If the pattern matches nothing, a key would be empty, or two entries would get the
                same key.
            ValueError: If the replacement does not suit the pattern.

        Example:
            >>> tk.save("checkpoint", {"layer_0": {"kernel": np.ones(2)}})
            >>> list(tk.open("checkpoint").rename(r"layer_(\d+)/kernel", r"layers/\1/weight"))
            ['layers/0/weight']
        """
        return self._view(views.rename, pattern, replacement)

    def transpose(self, pattern: Pattern, axes: Sequence[int] | None = None) -> Source:
        """Returns a view in which the matching tensors have their axes in another order.

        Args:
            pattern: A regular expression that is searched in the key of each tensor.
            axes: The new order, as for `numpy.transpose`. By default the axes are reversed.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If the pattern matches no tensor, or `axes` does not suit one that it matches.
            UnsupportedError: If it matches a sparse or quantized tensor.

        Example:
            >>> tk.save("checkpoint", {"kernel": np.array([[1, 2, 3]])})
            >>> tk.open("checkpoint").transpose("kernel")["kernel"].read().tolist()
            [[1], [2], [3]]
        """
        return self._view(views.transpose, pattern, axes)

    def cast(self, dtype: Any, pattern: Pattern | None = None) -> Source:
        """Returns a view in which float tensors have another float type. All other entries stay as they are.

        Args:
            dtype: A float type or its name. Short names such as "f16" and "bf16" count bits.
            pattern: A regular expression that is searched in each key. By default all floats are cast.

        Returns:
            A new `Source`.

        Raises:
            ValueError: If `dtype` is not a float type.
            MismatchError: If the pattern matches nothing. Reading raises it too, if a value is beyond the
                range of the new type.

        Example:
            >>> tk.save("checkpoint", {"w": np.ones(2, "float32"), "ids": np.ones(2, "int32")})
            >>> half = tk.open("checkpoint").cast("float16")
            >>> print(half["w"].dtype, half["ids"].dtype)
            float16 int32
        """
        return self._view(views.cast, dtype, pattern)

    def map(
        self,
        pattern: Pattern,
        function: Callable[[Any], Any],
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
    ) -> Source:
        """Returns a view in which each matching tensor is passed through a function when it is read.

        Args:
            pattern: A regular expression that is searched in the key of each tensor.
            function: Takes a whole tensor as a NumPy array, and returns the new one.
            shape: The shape of its results. By default each keeps its old shape.
            dtype: The type of its results. By default each keeps its old type.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If the pattern matches no tensor. Reading raises it too, if a result has another
                shape or type than was declared.
            UnsupportedError: If the pattern matches a sparse or quantized tensor.

        Example:
            >>> tk.save("checkpoint", {"w": np.array([1.0, 2.0, 3.0])})
            >>> view = tk.open("checkpoint").map("w", lambda w: 10 * w[:2], shape=(2,))
            >>> view["w"].read().tolist()
            [10.0, 20.0]
        """
        return self._view(views.map_tensors, pattern, function, shape, dtype)

    def split(
        self,
        pattern: Pattern,
        replacements: Sequence[str],
        axis: int = 0,
        sizes: Sequence[int] | None = None,
        groups: int = 1,
    ) -> Source:
        """Returns a view in which each matching tensor is cut into parts, such as a query, key and value.

        Args:
            pattern: A regular expression that is searched in the key of each tensor.
            replacements: One for each part. It replaces the pattern in the key, as in `rename`.
            axis: The axis to cut along.
            sizes: The whole length of each part along that axis. By default they are equal.
            groups: For interleaved parts, the number of groups along the axis, such as attention heads. Each
                group holds a slice of every part.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If the pattern matches no tensor, a tensor cannot be cut that way, or two entries
                would get the same key.
            UnsupportedError: If the pattern matches a sparse or quantized tensor.

        Example:
            >>> tk.save("checkpoint", {"qkv": np.arange(6)})
            >>> source = tk.open("checkpoint")
            >>> source.split("qkv", ["q", "k", "v"])["k"].read().tolist()
            [2, 3]
            >>> source.split("qkv", ["q", "k", "v"], groups=2)["k"].read().tolist()
            [1, 4]
        """
        return self._view(views.split, pattern, replacements, axis, sizes, groups)

    def fuse(self, patterns: Sequence[Pattern], replacement: str, axis: int = 0, groups: int = 1) -> Source:
        """Returns a view in which several tensors are joined into one. It is the reverse of `split`.

        Args:
            patterns: One regular expression for each part, in the order of joining.
            replacement: Replaces each pattern in the keys. Tensors that so get the same key are joined.
            axis: The axis to join along.
            groups: To interleave the parts, the number of groups along the axis, as for `split`.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If a part is missing or ambiguous, or the parts' shapes or types do not fit.
            UnsupportedError: If a pattern matches a sparse or quantized tensor.

        Example:
            >>> tk.save("checkpoint", {"q": np.array([1, 2]), "k": np.array([3, 4])})
            >>> tk.open("checkpoint").fuse(["^q$", "^k$"], "qk")["qk"].read().tolist()
            [1, 2, 3, 4]
        """
        return self._view(views.fuse, patterns, replacement, axis, groups)

    def ema(self, averages: str | None = None, weights: str | None = None) -> Source:
        """Returns a view in which each weight has the value of its stored moving average.

        Each weight keeps its own float type. One with no average keeps its value, and all other keys stay.

        Args:
            averages: The prefix of the averages, such as "ema/module" for torch's `AveragedModel`. By default
                they are those of the one `AveragedModel`, or of the one `EMAModel` of diffusers. Or else the
                average of `K` is `K/ExponentialMovingAverage`, as in TensorFlow.
            weights: The prefix of the weights, such as "model". By default it is the one model that such an
                object fits, or else the root.

        Returns:
            A new `Source`.

        Raises:
            MismatchError: If no weight has an average, or an average has another shape than its weight. Also
                if an `EMAModel`'s averages, which have no names, could belong to other weights too.
            UnsupportedError: If such a weight is a sparse or quantized tensor.

        Example:
            >>> tk.save("checkpoint", {"model": {"w": np.array([1.0])}, "ema": {"w": np.array([0.5])}})
            >>> tk.open("checkpoint").ema("ema", "model")["model/w"].read().tolist()
            [0.5]
        """
        return self._view(views.ema, averages, weights)

    def _view(self, change: Callable[..., Tree], *arguments: Any) -> Source:
        return Source(self._stored.view(change(Table(self._stored.tree), *arguments)))

    def close(self) -> None:
        """Releases the files, once no view or pending restore needs them. What was read stays valid."""
        self._stored.close()

    def __enter__(self) -> Source:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Source {self._stored.path!r}: {self.format}, {len(self)} entries>"


def stored_in(source: Source) -> StoredCheckpoint:
    """Returns what a `Source` wraps. It is a function so that the public class shows no internals."""
    return source._stored
