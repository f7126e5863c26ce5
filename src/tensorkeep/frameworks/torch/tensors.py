"""Dense PyTorch tensors.

On the CPU their memory is reached by address. `Tensor.numpy()` would forbid resizing the storage for
ever after, and torch's own parallel copies hang in a forked child.
"""

from __future__ import annotations

import ctypes
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.nn import Parameter
from torch.nn.parameter import is_lazy

from tensorkeep.frameworks.numpy.arrays import extent_of, gathering, is_broadcast, scattering
from tensorkeep.frameworks.torch import compound, devices, dtensors
from tensorkeep.frameworks.torch.dtypes import stored_dtype, torch_dtype
from tensorkeep.source.dtypes import Array
from tensorkeep.source.entry import Sink, Spec, Tensor
from tensorkeep.state.places import CannotStore, Place, TensorPlace

if TYPE_CHECKING:
    from tensorkeep.state.walk import Walk

_STRIDED = torch.strided


class TorchTensor(TensorPlace):
    __slots__ = ("_flat", "_stream")
    target: torch.Tensor

    def __init__(self, tensor: torch.Tensor, spec: Spec) -> None:
        self.target = tensor
        self.spec = spec
        self._flat = _is_addressable(tensor) and tensor.is_contiguous()
        # Taken here, on the caller's thread, because each thread has a current stream of its own.
        self._stream = None if self._flat or not tensor.is_cuda else torch.cuda.current_stream(tensor.device)

    @property
    def has_values(self) -> bool:
        return not self.target.is_meta

    @property
    def must_agree(self) -> bool:  # type: ignore[override]
        return isinstance(self.target, Parameter)

    def prepare(self, stored: Tensor) -> Sink:
        _note_change(self.target)  # so that autograd refuses a graph that was built on the old values
        return self

    def blank(self, original: Any) -> Any:
        blank = torch.empty_like(original, device=real_device(original))
        blank = torch.Tensor._make_subclass(type(original), blank, original.requires_grad)
        vars(blank).update(vars(original))
        return blank

    def memory(self) -> memoryview | None:
        if not self._flat:
            return None
        return memoryview(_bytes_type(self.spec.nbytes).from_address(self.target.data_ptr())).cast("B")

    def reading(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        if (memory := self.memory()) is not None:
            return nullcontext(memory[start:stop])
        if _is_addressable(self.target):
            return gathering(self._as_array(), self.dtype, start, stop)
        return devices.downloading(self.target, self._stream, start, stop)

    def writing(self, start: int, stop: int) -> AbstractContextManager[memoryview]:
        if _is_addressable(self.target):
            return scattering(self._as_array(), self.dtype, start, stop)
        return devices.uploading(self.target, self._stream, start, stop)

    def extent(self) -> tuple[int, int] | None:
        tensor = self.target
        address = (
            tensor.data_ptr() if self.spec.nbytes and (self._flat or tensor.is_cpu or tensor.is_cuda) else 0
        )
        if self._flat or not address:
            return (address, address + self.spec.nbytes) if address else None
        return extent_of(address, self.shape, self._strides(), self.dtype.itemsize)

    def _strides(self) -> list[int]:
        return [stride * self.dtype.itemsize for stride in self.target.stride()]

    def _as_array(self) -> Array:
        start, stop = self.extent() or (0, 0)
        memory = _bytes_type(stop - start).from_address(start)
        return np.ndarray(self.shape, self.dtype, memory, strides=self._strides())


class _HollowTensor(TorchTensor):
    """On the meta device, or expanded: it needs memory of its own before it can be filled."""

    __slots__ = ()

    def prepare(self, stored: Tensor) -> Sink:
        materialise(self.target)
        TorchTensor.__init__(self, self.target, self.spec)
        return self


class _LazyTensor(TorchTensor):
    """Of a lazy module that has not run: the checkpoint says its shape."""

    __slots__ = ()

    def __init__(self, tensor: Any) -> None:
        self.target = tensor
        self.spec = _spec(tensor.dtype, (), "cpu", False, False)

    def accepts(self, spec: Spec) -> bool:
        return spec.same_elements(self.spec)

    def prepare(self, stored: Tensor) -> Sink:
        lazy: Any = self.target
        with torch.no_grad():
            if lazy.is_meta:
                torch._C._swap_tensor_impl(lazy, self.blank(lazy))
            lazy.materialize(stored.shape)
        TorchTensor.__init__(self, lazy, stored.spec)
        return self

    def blank(self, original: Any) -> Any:
        return type(original)(original.requires_grad, real_device(original), original.dtype)


def describe_tensor(tensor: torch.Tensor, key: str, walk: Walk, as_data: bool = False) -> Place:
    """`as_data` forgets that it is a parameter, as a module's `state_dict()` does."""
    if type(tensor) is not torch.Tensor and type(tensor) is not Parameter:
        if is_lazy(tensor):
            if walk.saving:
                raise CannotStore("its lazy module has no weights yet. Run one forward pass first.")
            return walk.share(id(tensor), _LazyTensor(tensor), key)
        if dtensors.is_dtensor(tensor):
            return dtensors.describe_dtensor(tensor, key, walk, as_data)
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise CannotStore(
                f"a {type(tensor).__name__} keeps its values elsewhere. Convert it to a plain tensor."
            )
    if tensor.layout is not _STRIDED or tensor.is_quantized or tensor.is_nested:
        return compound.describe_compound(tensor, key, walk)
    spec = spec_of(tensor, as_data=as_data)
    device = spec.traits.get("device", "cpu")
    if _is_hollow(tensor):
        if device == "meta" and walk.saving:
            raise CannotStore("it is on the meta device, and has no values. Initialise or restore it first.")
        return walk.share(id(tensor), _HollowTensor(tensor, spec), key)
    address = tensor.data_ptr() if device in ("cpu", "cuda") else None
    if address == 0 and spec.nbytes:
        raise CannotStore("its memory has been freed, as a sharding wrapper does. Gather it first.")
    place = TorchTensor(tensor, spec)
    if not address:
        return walk.share(id(tensor), place, key)
    # Tensors are one if they are the same view of the same memory, as detach() makes them.
    view = None if place._flat else (tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return walk.share((address, tensor.dtype, spec.shape, view), place, key)


def spec_of(tensor: torch.Tensor, *, as_data: bool) -> Spec:
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if as_data:
        return _spec(tensor.dtype, tensor.shape, device, False, False)
    is_parameter = type(tensor) is not torch.Tensor and isinstance(tensor, Parameter)
    return _spec(tensor.dtype, tensor.shape, device, is_parameter, tensor.requires_grad and tensor.is_leaf)


def materialise(tensor: torch.Tensor) -> None:
    """Gives it memory of its own. It stays the same object, so ties and optimizers still refer to it."""
    if dtensors.is_dtensor(tensor):
        dtensors.materialise(tensor)
        return
    real = torch.empty_like(tensor, device=real_device(tensor))
    if tensor.is_meta:
        # Not torch.utils.swap_tensors, which refuses the weak references that an LSTM keeps.
        torch._C._swap_tensor_impl(tensor, real.requires_grad_(tensor.requires_grad))
    else:
        tensor.data = real


def new_tensor(spec: Spec, device: Any, layout_of: torch.Tensor | None = None) -> TensorPlace | None:
    dtype = torch_dtype(spec)
    if dtype is None:
        return None
    if layout_of is None:
        tensor = torch.empty(spec.shape, dtype=dtype, device=device)
    else:
        tensor = torch.empty_like(layout_of, dtype=dtype, device=device)
    learns = bool(spec.traits.get("requires_grad"))
    return TorchTensor(
        Parameter(tensor, learns) if spec.traits.get("parameter") else tensor.requires_grad_(learns), spec
    )


def device_for(spec: Spec, near: Any) -> Any:
    """The sort of device that it was saved from, if there is one; the device of `near` where that suits."""
    saved = spec.traits.get("device", "cpu")
    saved = saved if is_available(saved) else "cpu"
    if isinstance(near, torch.Tensor) and not near.is_meta and saved in ("cpu", near.device.type):
        return near.device
    return saved


def is_available(device_type: str) -> bool:
    return device_type == "cpu" or (
        device_type in ("cuda", "mps", "xpu") and getattr(torch, device_type).is_available()
    )


@lru_cache(maxsize=4096)
def _spec(
    dtype: torch.dtype, shape: tuple[int, ...], device: str, parameter: bool, requires_grad: bool
) -> Spec:
    stored, element = stored_dtype(dtype)
    traits = {
        "framework": "torch",
        "element": element,
        "device": device != "cpu" and device,
        "parameter": parameter,
        "requires_grad": requires_grad,
    }
    return Spec(stored, tuple(shape), {name: trait for name, trait in traits.items() if trait})


@lru_cache(maxsize=4096)
def _bytes_type(size: int) -> Any:
    return ctypes.c_char * size


_note_change = torch.autograd.graph.increment_version


def _is_addressable(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg()


def _is_hollow(tensor: torch.Tensor) -> bool:
    return tensor.is_meta or (not tensor.is_contiguous() and is_broadcast(tensor.shape, tensor.stride()))


def real_device(tensor: torch.Tensor) -> Any:
    if not tensor.is_meta:
        return tensor.device
    default = torch.get_default_device()
    return "cpu" if default.type == "meta" else default
