"""Pickles a tree with only the opcodes and names that `torch.load(weights_only=True)` accepts."""

from __future__ import annotations

import math
import pickle as op
import struct
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common import flat, limits
from tensorkeep.formats.torch import constants, state_dicts
from tensorkeep.tree import roles
from tensorkeep.tree.entry import Spec, Tensor, Value
from tensorkeep.tree.nodes import Branch, Node, join, root_key
from tensorkeep.tree.values import Symbol

_MAPPINGS = {"ordered_dict": "OrderedDict", "counter": "Counter"}


class _CannotHold(Exception):
    """Says what a plain value or a tensor is. The pickler adds its key."""


def _name(module: str, name: str) -> bytes:
    """Returns the opcodes that name a class or a function."""
    return op.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return b"".join((op.MARK, *items, op.TUPLE)) if items else op.EMPTY_TUPLE


def _call(module: str, name: str, *args: bytes) -> bytes:
    return _name(module, name) + _tuple(*args) + op.REDUCE


def _list(items: Iterable[bytes]) -> bytes:
    return b"".join((op.EMPTY_LIST, op.MARK, *items, op.APPENDS))


_NO_HOOKS = _call("collections", "OrderedDict")


def _plain(value: Any) -> bytes:
    """Returns the opcodes for a plain value, or raises `_CannotHold`."""
    kind = type(value)
    if kind is str:
        data: bytes = value.encode(errors="surrogatepass")
        if len(data) >= 2**32:
            raise _CannotHold("a string of 4 GB or more")
        return op.BINUNICODE + struct.pack("<I", len(data)) + data
    if kind is int:
        return _integer(value)
    if kind is float:
        return op.BINFLOAT + struct.pack(">d", value)
    if value is None or kind is bool:
        return {None: op.NONE, True: op.NEWTRUE, False: op.NEWFALSE}[value]
    if kind is tuple:
        return _tuple(*map(_plain, value))
    if kind is list:
        return _list(map(_plain, value))
    if kind is dict:
        pairs = (_plain(name) + _plain(item) for name, item in value.items())
        return b"".join((op.EMPTY_DICT, op.MARK, *pairs, op.SETITEMS))
    if kind is set:
        if len(set(map(_as_loaded, value))) < len(value):
            raise _CannotHold("a set of members that differ only in their class")
        return _call("builtins", "set", _list(sorted(map(_plain, value))))
    if kind is bytes:
        return _call("_codecs", "encode", _plain(value.decode("latin-1")), _plain("latin1"))
    if kind is complex:
        return _call("builtins", "complex", _plain(value.real), _plain(value.imag))
    if kind is Symbol:
        return _symbol(value)
    raise _CannotHold(f"a {kind.__module__.partition('.')[0]}.{kind.__name__} with weights_only=True")


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return op.BININT1 + bytes([value])
    size = value.bit_length() // 8 + 1
    if size > 255:
        raise _CannotHold("an integer of over 2,039 bits with weights_only=True")
    if size <= 4:
        return op.BININT + struct.pack("<i", value)
    return op.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True)


def _symbol(symbol: Symbol) -> bytes:
    if symbol.class_name == constants.SIZE:
        return _call("torch", "Size", _plain(symbol.plain))
    if symbol.class_name == constants.DEVICE:
        return _call("torch", "device", _plain(symbol.name))
    if symbol.class_name != constants.CONSTANT:  # An enum's member or a named tuple loses its class.
        return _plain(symbol.plain)
    if symbol.name in constants.LAYOUTS:
        return _call("torch.serialization", "_get_layout", _plain(symbol.name))
    name = symbol.name.removeprefix("torch.")
    if name not in constants.DTYPES and name not in constants.QSCHEMES:
        raise _CannotHold(symbol.name)
    return _name("torch", name)


def _as_loaded(name: Any) -> Any:
    """Returns what a key will be equal to, once it has lost its class."""
    if type(name) is Symbol and name.class_name not in (constants.CONSTANT, constants.DEVICE):
        return _as_loaded(name.plain)
    return tuple(map(_as_loaded, name)) if type(name) is tuple else name


@lru_cache(maxsize=4096)
def _dtype_of(spec: Spec) -> str:
    """Returns torch's name for the dtype of a dense tensor, or raises `_CannotHold`."""
    element = spec.traits.get("element")
    name: str = element or spec.dtype.name
    is_dense = name in constants.DTYPES and name not in constants.QUANTIZED
    if not is_dense or constants.stored_dtype(name) != (spec.dtype, element):
        raise _CannotHold(f"a tensor of {spec}")
    return name


@lru_cache(maxsize=4096)
def _geometry(shape: tuple[int, ...]) -> bytes:
    """Returns the opcodes for the offset, shape and strides of a tensor in C order."""
    strides = tuple(math.prod(filter(None, shape[axis + 1 :])) for axis in range(len(shape)))
    return _plain(0) + _plain(shape) + _plain(strides)


class Pickler:
    """The pickle of a tree, in `data`. The storage with the key "3" is `storages[3]`.

    The constructor raises `UnsupportedError` for anything that the format cannot hold.
    """

    def __init__(self, root: Node) -> None:
        self.storages: list[Tensor] = []
        self._memo: dict[Node, bytes] = {}
        self.data = op.PROTO + b"\x02" + self._node(root, root_key(root), 0) + op.STOP

    def _node(self, node: Node, key: str, depth: int) -> bytes:
        """Returns the opcodes for a node.

        Calls must come in the order of their results in the pickle, since later ones refer to earlier.
        """
        if node in self._memo:
            return op.LONG_BINGET + self._memo[node]
        try:
            if isinstance(node, Branch):
                if depth >= limits.NESTING:
                    raise _CannotHold(f"what is nested over {limits.NESTING} deep")
                return self._branch(node, key, depth + 1)
            if isinstance(node, Tensor):
                return self._dense(node) + self._remember(node)
            if not isinstance(node, Value):
                raise UnsupportedError(
                    f"Cannot save {key!r}: it is neither a tensor nor a plain value. Leave it out, or use "
                    "tensorkeep's own format."
                )
            is_mutable = type(node.value) in (list, set)
            return _plain(node.value) + (self._remember(node) if is_mutable else b"")
        except _CannotHold as what:
            raise flat.cannot_hold(constants.FORMAT, key, str(what)) from None

    def _remember(self, node: Node) -> bytes:
        """Returns the opcode that puts a node in the memo, so that later paths to it stay tied."""
        return op.LONG_BINPUT + self._memo.setdefault(node, struct.pack("<I", len(self._memo)))

    def _branch(self, branch: Branch, key: str, depth: int) -> bytes:
        role = branch.role
        if branch.notes.get("bare"):
            return self._node(branch.children["state"], key, depth)
        if role in (roles.TORCH_SPARSE, roles.TORCH_QUANTIZED):
            rebuilt = (
                self._sparse(branch, key) if role == roles.TORCH_SPARSE else self._quantized(branch, key)
            )
            return rebuilt + self._remember(branch)
        if role == roles.TORCH_SUBCLASS and "outer" not in branch.notes:
            raise _CannotHold("a tensor subclass, which only its own code can pickle")
        if branch.kind in ("deque", "defaultdict"):
            raise _CannotHold(f"a {branch.kind} with weights_only=True")
        if branch.kind in ("list", "tuple"):
            start = op.EMPTY_LIST + self._remember(branch) if branch.kind == "list" else b""
            items = [self._node(child, join(key, name), depth) for name, child in branch.children.items()]
            if branch.kind == "tuple":
                return _tuple(*items) + self._remember(branch)
            return b"".join((start, op.MARK, *items, op.APPENDS))
        if role == roles.MODULE:
            return self._mapping(branch, state_dicts.of_module(branch, key), key, depth)
        if role == roles.OPTIMIZER:
            return self._mapping(branch, state_dicts.of_optimizer(branch, key), key, depth)
        return self._mapping(branch, branch, key, depth)

    def _mapping(self, branch: Branch, contents: Branch, key: str, depth: int) -> bytes:
        """Returns the opcodes for a dict that has the children of `contents`, and stands for `branch`."""
        if len(set(map(_as_loaded, contents.children))) < len(contents.children):
            raise _CannotHold("keys that differ only in their class")
        cls = _MAPPINGS.get(contents.kind)
        parts = [_call("collections", cls) if cls else op.EMPTY_DICT, self._remember(branch), op.MARK]
        for name, child in contents.children.items():
            parts += _plain(name), self._node(child, join(key, name), depth)
        parts.append(op.SETITEMS)
        if cls == "OrderedDict" and "module_metadata" in contents.notes:
            versions = contents.notes["module_metadata"]
            pairs = b"".join(_plain(name) + _plain(version) for name, version in versions.items())
            table = _call("collections", cls) + op.MARK + pairs + op.SETITEMS
            parts += op.EMPTY_DICT, _plain("_metadata"), table, op.SETITEM, op.BUILD
        return b"".join(parts)

    def _storage(self, tensor: Tensor, dtype: str) -> bytes:
        """Adds a storage for a tensor's bytes, and returns the opcodes that refer to it."""
        cls = constants.STORAGE_CLASSES.get(dtype)
        length = tensor.nbytes // tensor.dtype.itemsize if cls else tensor.nbytes
        kind = _name("torch", cls) if cls else _name("torch.storage", "UntypedStorage")
        key = str(len(self.storages))
        self.storages.append(tensor)
        return _tuple(_plain("storage"), kind, _plain(key), _plain("cpu"), _plain(length)) + op.BINPERSID

    def _dense(self, tensor: Tensor) -> bytes:
        dtype, traits = _dtype_of(tensor.spec), tensor.spec.traits
        requires_grad = _plain(bool(traits.get("requires_grad")))
        own_grad = op.NEWFALSE if traits.get("parameter") else requires_grad
        args = (self._storage(tensor, dtype), _geometry(tensor.shape), own_grad, _NO_HOOKS)
        if dtype in constants.STORAGE_CLASSES:
            data = _call("torch._utils", "_rebuild_tensor_v2", *args)
        else:
            data = _call("torch._utils", "_rebuild_tensor_v3", *args, _name("torch", dtype))
        if traits.get("parameter"):
            return _call("torch._utils", "_rebuild_parameter", data, requires_grad, _NO_HOOKS)
        return data

    def _parts(self, branch: Branch, key: str, *names: str) -> list[bytes]:
        return [self._node(branch.children[name], join(key, name), 0) for name in names]

    def _sparse(self, branch: Branch, key: str) -> bytes:
        parts: Any = branch.children
        layout = parts["layout"].value
        data = self._parts(branch, key, *constants.SPARSE_INDICES[layout.name], "values")
        data.append(_call("torch", "Size", _plain(parts["shape"].value)))
        if "coalesced" in parts:
            data += self._parts(branch, key, "coalesced")
        return _call("torch._utils", "_rebuild_sparse_tensor", _plain(layout), _tuple(*data))

    def _quantized(self, branch: Branch, key: str) -> bytes:
        parts: Any = branch.children
        dtype = parts["dtype"].value.name.removeprefix("torch.")
        view = self._storage(parts["integers"], dtype) + _geometry(parts["shape"].value)
        if "scale" in parts:
            scheme, factors = "per_tensor_affine", self._parts(branch, key, "scale", "zero_point")
        else:
            scheme, factors = "per_channel_affine", self._parts(branch, key, "scales", "zero_points", "axis")
        quantizer = _tuple(_name("torch", scheme), *factors)
        return _call("torch._utils", "_rebuild_qtensor", view, quantizer, op.NEWFALSE, _NO_HOOKS)
