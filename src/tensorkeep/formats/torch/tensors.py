"""Rules for the functions with which any release of torch rebuilds a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorkeep.formats.pickles.converter import Converter
from tensorkeep.formats.pickles.inert import (
    PERSISTENT,
    Global,
    Instance,
    Unfamiliar,
    count,
    expect,
    name_of,
    pairs_of,
)
from tensorkeep.formats.torch import constants
from tensorkeep.formats.torch.constants import constant, dtype_named, lengths_in, stored_dtype
from tensorkeep.formats.torch.storages import Storage, Storages, Traits, View, spec_of, storage_for
from tensorkeep.storage.open_files import Damage
from tensorkeep.tree import roles
from tensorkeep.tree.dtypes import bytes_of
from tensorkeep.tree.entry import Buffer, Tensor, Value
from tensorkeep.tree.nodes import Branch, Node


class TensorConverter(Converter):
    """A converter that has the file's storages, which is all that the rules for tensors need."""

    def __init__(self, stored_size: int, storages: Storages) -> None:
        super().__init__(stored_size)
        self.storages = storages


Changes = dict[str, Any]
"""Traits that an outer call sets, whatever the tensor inside it has."""

Rule = Callable[[TensorConverter, Instance, Changes], Node]


def rebuild(converter: TensorConverter, call: Any, changes: Changes | None = None) -> Node:
    """Converts a pickled tensor of any kind, or raises `Unfamiliar` for any other object."""
    if type(call) is not Instance or call.name not in RULES:
        raise Unfamiliar
    return RULES[call.name](converter, call, changes or {})


def _inner(converter: TensorConverter, call: Any, changes: Changes) -> Node:
    """Converts a tensor that another call wraps, within the limit on depth."""
    node: Node = converter.deeper(lambda call: rebuild(converter, call, changes), call)
    return node


def _storage(reference: Any) -> Storage:
    storage = storage_for(reference.args[0]) if name_of(reference) == PERSISTENT.name else None
    if storage is None:
        raise Unfamiliar
    return storage


def _view(storage: Storage, dtype: str, offset: Any, shape: Any, strides: Any, bits: Any = None) -> View:
    """Returns the checked view for a tensor's pickled arguments. `bits` are its flags `conj` and `neg`."""
    shape, strides = lengths_in(shape), lengths_in(strides)
    if len(shape) != len(strides):
        raise Damage("a tensor has an impossible shape")
    if 1 in shape:  # An axis of length 1 may have any stride, which must not make equal views differ.
        strides = tuple(stride * (length > 1) for length, stride in zip(shape, strides, strict=True))
    view = View(storage.key, dtype, storage.start + count(offset), shape, strides)
    if bits is None:
        return view
    flags = {expect(name, str) for name, is_set in pairs_of(expect(bits, Instance)) if is_set}
    if flags - {"conj", "neg"}:  # An unknown flag might change the values.
        raise Unfamiliar
    return view._replace(is_conjugated="conj" in flags, is_negated="neg" in flags)


def _dense(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    """Converts an ordinary tensor.

    The arguments of version 1 end with the strides. Version 2 adds `requires_grad`, hooks and bits, and
    version 3 a dtype.
    """
    reference, offset, shape, strides, *more = call.args or call.state or ()
    storage = _storage(reference)
    dtype = dtype_named(more.pop(2)) if call.name.endswith("_v3") else storage.dtype
    view = _view(storage, dtype, offset, shape, strides, more[2] if len(more) > 2 else None)
    traits = Traits(storage.device, bool(more) and more[0] is True)
    return converter.storages.tensor(view, traits._replace(**changes) if changes else traits)


def _of_tensor_class(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    """Converts a `FloatTensor` or the like, which early releases pickled with a view as its state."""
    if call.args or type(call.state) is not tuple or len(call.state) != 4:
        raise Unfamiliar
    return _dense(converter, call, changes)


def _whole_storage(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    """Converts a storage that was saved by itself to a tensor of one axis."""
    storage = _storage(call)
    (persistent_id,) = call.args
    is_view = type(persistent_id) is tuple and len(persistent_id) > 5 and persistent_id[5] is not None
    length = persistent_id[5][2] if is_view else storage.length
    return converter.storages.tensor(
        _view(storage, storage.dtype, 0, (length,), (1,)), Traits(storage.device)
    )


def _parameter(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    if len(call.args) > 1:
        data, requires_grad = call.args[:2]
    elif type(call.state) is tuple and len(call.state) == 5:  # This is a Variable, as before torch 0.4.
        data, _, _, requires_grad, _ = call.state
    elif len(call.args) == 1 and type(call.state) is tuple and len(call.state) == 3:  # So is this.
        data, requires_grad = call.args[0], call.state[0]
    else:
        raise Unfamiliar
    own = {"parameter": not call.name.endswith("Variable"), "requires_grad": requires_grad is True}
    return _inner(converter, data, own | changes)


def _of_subclass(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    """Converts an instance of a subclass of `Tensor`, which loses its class."""
    function, cls, args, attributes = call.args
    # A wrapper's values are in its attributes.
    if name_of(function) == "torch._utils:_rebuild_wrapper_subclass":
        wrapper = Instance(expect(cls, Global))
        wrapper.state = attributes
        node = converter.node(wrapper)
        if isinstance(node, Branch) and node.role is None:
            _, dtype, shape, *_ = expect(args, tuple)
            outer = {"shape": list(lengths_in(shape)), "dtype": f"torch.{dtype_named(dtype)}"}
            node.notes |= {"role": roles.TORCH_SUBCLASS, "outer": outer}
        return node
    return _inner(converter, Instance(expect(function, Global), expect(args, tuple)), changes)


def _moved(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    """Converts a tensor of a device without storages, which was pickled as a CPU tensor or a NumPy array."""
    data, dtype, device, requires_grad = call.args
    device = expect(device, str)[:100].partition(":")[0]
    changes = {"device": device, "requires_grad": requires_grad is True, **changes}
    if call.name.endswith("_cpu_tensor"):
        return _inner(converter, data, changes)
    array = converter.node(data)
    if not isinstance(array, Buffer) or array.dtype.kind not in "biufc":
        raise Unfamiliar
    spec = spec_of(dtype_named(dtype), array.shape, Traits()._replace(**changes))
    if "element" in spec.traits:
        raise Unfamiliar
    converter.spend(spec.nbytes)
    return Buffer(spec, bytes_of(array.read().astype(spec.dtype)))  # A bfloat16 tensor is pickled as float32.


def _dtype_and_shape(dtype: str, shape: tuple[int, ...]) -> dict[str, Node]:
    return {"dtype": Value(constant(f"torch.{dtype}")), "shape": Value(shape)}


def _meta(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    """Converts a meta tensor to a dict. It has no values, so it must not pass for a tensor."""
    parts = {"device": Value("meta"), **_dtype_and_shape(dtype_named(call.args[0]), lengths_in(call.args[1]))}
    return Branch("dict", parts, {"class": "torch:Tensor"})


def _part(converter: TensorConverter, call: Any) -> Tensor:
    """Converts a dense tensor that is part of a sparse or a quantized one."""
    part = _inner(converter, call, {"requires_grad": False})
    if not isinstance(part, Tensor):
        raise Unfamiliar
    return part


def _sparse(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    layout, data = converter.hashable(call.args[0]), expect(call.args[1], tuple)
    names = constants.SPARSE_INDICES.get(getattr(layout, "name", ""))
    if names is None:
        raise Unfamiliar
    values, shape, *is_coalesced = data[len(names) :]
    tensors = {name: _part(converter, part) for name, part in zip(names, data, strict=False)}
    tensors["values"] = values = _part(converter, values)
    dtype = values.spec.traits.get("element") or values.dtype.name
    parts = {"layout": Value(layout), **_dtype_and_shape(dtype, lengths_in(shape)), **tensors}
    if "indices" in parts:
        parts["coalesced"] = Value(bool(is_coalesced) and is_coalesced[0] is True)
    return Branch("dict", parts, {"role": roles.TORCH_SPARSE, "class": "torch:Tensor"})


def _quantized(converter: TensorConverter, call: Instance, changes: Changes) -> Node:
    reference, offset, shape, strides, (scheme, *factors), *_ = call.args
    storage = _storage(reference)
    if storage.dtype not in constants.QUANTIZED:
        raise Unfamiliar
    view = _view(storage, constants.QUANTIZED[storage.dtype], offset, shape, strides)
    parts = _dtype_and_shape(storage.dtype, view.shape)
    if storage.dtype in constants.VALUES_PER_BYTE:
        view = _packed(view, constants.VALUES_PER_BYTE[storage.dtype])
    parts["integers"] = converter.storages.tensor(view, Traits(storage.device))
    if name_of(scheme).startswith("torch:per_tensor_"):
        scale, zero_point = factors
        parts |= {"scale": Value(expect(scale, float)), "zero_point": Value(expect(zero_point, int))}
    else:
        scales, zero_points, axis = factors
        parts["scales"] = _factors(converter, scales)
        parts["zero_points"] = _factors(converter, zero_points)
        parts["axis"] = Value(count(axis))
    return Branch("dict", parts, {"role": roles.TORCH_QUANTIZED, "class": "torch:Tensor"})


def _packed(view: View, values_per_byte: int) -> View:
    """Returns the flat run of bytes for values that share bytes, which is the only way to give them."""
    in_c_order = tuple(math.prod(view.shape[axis + 1 :]) * (n > 1) for axis, n in enumerate(view.shape))
    if view.offset or view.strides != in_c_order:
        raise Unfamiliar
    return view._replace(shape=(-(-math.prod(view.shape) // values_per_byte),), strides=(1,))


def _factors(converter: TensorConverter, factors: Any) -> Tensor:
    """Converts the scales or the zero points of a tensor that is quantized by channel."""
    if type(factors) is not list:
        return _part(converter, factors)
    numbers = converter.plain(factors)  # They were a list before torch 1.5.
    dtype = "int64" if all(type(number) is int for number in numbers) else "float64"
    array = np.array(numbers, stored_dtype(dtype)[0])
    return Buffer(spec_of(dtype, array.shape, Traits()), bytes_of(array))


_TENSOR_CLASSES = [
    f"{module}:{cls.replace('Storage', 'Tensor')}"
    for module in ("torch", "torch.cuda")
    for cls in constants.STORAGE_CLASSES.values()
]

RULES: dict[str, Rule] = {
    PERSISTENT.name: _whole_storage,
    **{f"torch._utils:_rebuild_tensor{version}": _dense for version in ("", "_v2", "_v3")},
    **dict.fromkeys(_TENSOR_CLASSES, _of_tensor_class),
    "torch._utils:_rebuild_parameter": _parameter,
    "torch._utils:_rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter:Parameter": _parameter,
    "torch.autograd.variable:Variable": _parameter,
    "torch.tensor:_rebuild_from_type": _of_subclass,
    "torch._tensor:_rebuild_from_type": _of_subclass,
    "torch._tensor:_rebuild_from_type_v2": _of_subclass,
    "torch._utils:_rebuild_device_tensor_from_cpu_tensor": _moved,
    "torch._utils:_rebuild_device_tensor_from_numpy": _moved,
    "torch._utils:_rebuild_xla_tensor": _moved,
    "torch._utils:_rebuild_mlc_tensor": _moved,
    "torch._utils:_rebuild_meta_tensor_no_storage": _meta,
    "torch._utils:_rebuild_sparse_tensor": _sparse,
    "torch._utils:_rebuild_sparse_csr_tensor": _sparse,
    "torch._utils:_rebuild_qtensor": _quantized,
}
