"""All uses of the private names of PyTorch, and of torchmetrics, peft, accelerate and torchao.

`tests/frameworks/torch/test_private_names.py` tries each one. It also tries the few that are used by layers
that may not import torch:

- `run/loader.py`: a `DataLoader`'s `_iterator`, and `_iterator_finished` in the state of torchdata's loader.
- `run/loading/parts.py`: that loader's `_initial_iter_for_state_dict`.
- `run/workers.py`: the function `_worker_loop`, and the module `torch.utils.data._utils.signal_handling`.
- `objects/containers.py` and `state/build.py`: a state dict's `_metadata`.

The private names in `formats/` belong to the files of `torch.save`, and not to the installed torch.

What is read for every tensor or module is an `attrgetter`, which costs less than a Python function.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim.swa_utils import SWALR
from torch.utils import _python_dispatch, _pytree

_Hooks = dict[int, Any]

# Tensors

TorchDispatchMode = _python_dispatch.TorchDispatchMode

writes_to: Callable[[Any], int] = attrgetter("_version")
"""Returns how often a tensor has been changed in place."""
storage_id: Callable[[Any], int] = attrgetter("_cdata")
"""Returns a number that identifies an untyped storage, even an empty one."""
shard_of: Callable[[Any], Any] = attrgetter("_local_tensor")
"""Returns a DTensor's own local tensor, where `to_local()` may give a view of it."""


def leaves_of(nest: Any) -> list[Any]:
    """Returns all that a nest of containers holds."""
    return _pytree.tree_leaves(nest)


def swap_contents(one: torch.Tensor, other: torch.Tensor) -> None:
    """Exchanges the memory, device and shape of two tensors. Each stays the same Python object."""
    torch._C._swap_tensor_impl(one, other)


def as_subclass(cls: Any, tensor: torch.Tensor, requires_grad: bool) -> Any:
    """Returns a leaf of that class with the tensor's memory, without calling the class's constructor."""
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def empty_wrapper(like: torch.Tensor, device: Any, cls: Any = None) -> Any:
    """Returns a tensor subclass without memory or attributes. It is of the class of `like`, by default."""
    options: Any = {"dtype": like.dtype, "device": device, "requires_grad": like.requires_grad}
    return torch.Tensor._make_wrapper_subclass(cls or type(like), like.shape, like.stride(), **options)


def unmark_parameter(subclass: Any) -> None:
    """Makes a tensor subclass that counts as a parameter an ordinary tensor of its class."""
    vars(subclass).pop("_is_param", None)
    subclass.requires_grad = False


def is_pending(tensor: Any) -> bool:
    """Says whether the tensor wraps the result of a collective, which its `wait()` gives."""
    return type(tensor).__name__ == "AsyncCollectiveTensor"


def uncoalesced_parts(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """Returns the indices and the values of a sparse COO tensor, duplicates included."""
    return {"indices": tensor._indices(), "values": tensor._values()}


def empty_quantized(shape: Sequence[int], **options: Any) -> torch.Tensor:
    """Allocates a quantized tensor, with one `scale` or with `scales` along an axis."""
    if "scale" in options:
        return torch._empty_affine_quantized(shape, **options)
    return torch._empty_per_channel_affine_quantized(shape, **options)


# Distributed jobs


def set_shard(dtensor: Any, shard: torch.Tensor) -> None:
    """Replaces a DTensor's local tensor."""
    dtensor._local_tensor = shard


def dtensor_like(template: Any, shard: torch.Tensor) -> Any:
    """Returns a DTensor around the shard, in the shard's dtype and otherwise laid out as `template` is."""
    spec = template._spec
    if shard.dtype != template.dtype:
        spec = type(spec)(spec.mesh, spec.placements, spec.tensor_meta._replace(dtype=shard.dtype))
    return type(template)(shard, spec, requires_grad=False)


def store_of(group: Any) -> Any:
    """Returns the key-value store of a process group."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def is_flattened(parameter: Any) -> bool:
    """Says whether FSDP1 has made the parameter a part of a flat one."""
    return bool(vars(parameter).get("_fsdp_flattened"))


FSDP2_PACKAGES = ("torch.distributed.fsdp._fully_shard", "torch.distributed._composable.fsdp")
"""The packages in which FSDP2 defines its hooks. The second is that of torch 2.5."""


def offloaded_parameters(module: Any) -> list[Parameter]:
    """Returns the parameters that `fully_shard` manages for this module under a `CPUOffloadPolicy`."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    managed = (each for group in groups if group for each in group.fsdp_params)
    return [each.sharded_param for each in managed if each.offload_to_cpu]


def overlaps_with_ddp(zero: Any) -> bool:
    """Says whether a ZeRO optimizer was made with `overlap_with_ddp=True`."""
    return bool(zero._overlap_with_ddp)


def is_consolidated(zero: Any) -> bool:
    """Says whether `consolidate_state_dict()` has gathered a ZeRO optimizer's state on this rank."""
    return bool(zero._all_state_dicts)


def expose_local_settings(zero: Any) -> None:
    """Copies the hyperparameters of a ZeRO optimizer's inner optimizer to its own groups."""
    zero._sync_param_groups(zero.optim.param_groups, zero.param_groups)


# Modules

SAVE_METHOD = "_save_to_state_dict"
LOAD_METHOD = "_load_from_state_dict"
EXTRA_STATE = "_extra_state"
"""The key in a state dict of what `get_extra_state()` gives."""
PACKED_WEIGHTS = "_packed_params"
"""The key in a state dict of a quantized module's weights."""

COMPILED = ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod")
"""The Python module and the class of `torch.compile`'s wrapper, and the name of its child."""
CHECKPOINTED = (
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
    "ActivationWrapper",
    "_checkpoint_wrapped_module",
)
"""The same for the wrappers that recompute or offload activations."""

# Each of these returns the module's own dict. The first three also have the names that are set to `None`.
parameters_of: Callable[[Module], dict[str, Parameter | None]] = attrgetter("_parameters")
buffers_of: Callable[[Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")
submodules_of: Callable[[Module], dict[str, Module | None]] = attrgetter("_modules")
hooks_before_save: Callable[[Module], _Hooks] = attrgetter("_state_dict_pre_hooks")
hooks_after_save: Callable[[Module], _Hooks] = attrgetter("_state_dict_hooks")
hooks_before_load: Callable[[Module], _Hooks] = attrgetter("_load_state_dict_pre_hooks")
hooks_after_load: Callable[[Module], _Hooks] = attrgetter("_load_state_dict_post_hooks")

version_of: Callable[[Module], int] = attrgetter("_version")
"""Returns the version of the form in which a module gives its state."""


def tensors_of(module: Module) -> tuple[tuple[str, torch.Tensor | None], ...]:
    """Returns the module's own parameters and then its buffers, each with its name."""
    return (*module._parameters.items(), *module._buffers.items())


def unsaved_buffers(module: Module) -> Collection[str]:
    """Returns the names of the buffers that were registered with `persistent=False`."""
    return getattr(module, "_non_persistent_buffers_set", ())


def has_lazy_hook(module: Module) -> bool:
    """Says whether a lazy module still has the load hook that materialises its tensors."""
    return hasattr(module, "_load_hook")


def uncompiled(module: Module) -> Module:
    """Returns the module that `torch.compile` has wrapped, or else the module itself."""
    return getattr(module, COMPILED[2], module)


def metadata_of(state_dict: Mapping[str, Any]) -> Any:
    """Returns the submodules' versions that a state dict carries, or `None`."""
    return getattr(state_dict, "_metadata", None)


def set_metadata(state_dict: Any, metadata: Mapping[str, Any]) -> None:
    """Gives an `OrderedDict` the versions that `load_state_dict` passes to the submodules."""
    state_dict._metadata = metadata


# Optimizers and schedulers

SCHEDULER_PARTS = "_schedulers"
"""The attribute, and the key in the state, of the schedulers in a sequence or a chain."""
LAST_RATES = "_last_lr"
SCHEDULER_BOOKKEEPING = {
    "_get_lr_called_within_step",
    "_is_initial",
    "_step_count",
    LAST_RATES,
    SCHEDULER_PARTS,
}
"""The attributes of a scheduler that are not derived from its arguments."""
SCHEDULER_NOVELTIES = {"_anneal_func_type", "_scale_fn_custom", "_scale_fn_ref", "_anneal_strategy"}
"""The attributes of schedulers that only some releases have, beside those for bookkeeping."""
ANNEAL_KINDS = ("_anneal_func_type", "_anneal_strategy")
"""The attributes in which `OneCycleLR` and `SWALR` say "cos" or "linear"."""
ANNEAL_STRATEGY = "_anneal_strategy"
"""The attribute in which the `SWALR` of newer releases names its function."""


def anneal_functions() -> dict[str, Any]:
    """Returns the functions of `SWALR`, by the names that its constructor takes."""
    return {"cos": SWALR._cosine_anneal, "linear": SWALR._linear_anneal}


def takes_load_hooks(optimizer: Any) -> bool:
    """Says whether the optimizer has load hooks of its own to add to, which a wrapper has not."""
    return "_optimizer_load_state_dict_pre_hooks" in vars(optimizer)


def takes_step_hooks(optimizer: Any) -> bool:
    """Says whether the optimizer has step hooks of its own to add to, which a wrapper has not."""
    return "_optimizer_step_post_hooks" in vars(optimizer)


def has_load_hooks(optimizer: Any) -> bool:
    """Says whether a hook runs before or after the optimizer's `load_state_dict`."""
    return bool(
        optimizer._optimizer_load_state_dict_pre_hooks or optimizer._optimizer_load_state_dict_post_hooks
    )


# diffusers

DIFFUSERS_ORIGIN = "_name_or_path"
"""The member of a model's config that has the path which it was loaded from."""


# torchao

SUBCLASS_CACHES = ("_precomputed_scale",)
"""The inner tensors that a subclass has only at times, and works out again from the others."""


def makes_low_bit_moments(optimizer: Any) -> bool:
    """Says whether the optimizer is one of torchao's, or made from one, for which `low_bit_moment` works."""
    return hasattr(type(optimizer), "_new_buffer") and hasattr(type(optimizer), "_subclass_zeros")


def low_bit_moment(
    optimizer: Any, parameter: torch.Tensor, is_signed: bool, even_if_small: bool = False
) -> Any:
    """Returns the moment with which the optimizer would start. It is plain unless its blocks fit."""
    if even_if_small and parameter.numel() and not parameter.numel() % optimizer.block_size:
        return optimizer._subclass_zeros(parameter, is_signed, optimizer.block_size)
    return optimizer._new_buffer(parameter, is_signed)


# torchmetrics, peft and accelerate

METRIC_COUNTERS = ("_update_count", "_num_vals_seen")
"""The attributes in which a metric counts its updates. The second is that of a running one."""
METRIC_CACHES = ("_cache", "_computed", "_defaults", "_forward_cache")
"""The attributes of a metric that may hold tensors, but are not its state."""
LORA_CACHES = "_caches"
"""The attribute in which a merged layer of peft keeps what it needs to unmerge."""


def metric_defaults(metric: Module) -> dict[str, Any]:
    """Returns the value with which each of a metric's states starts, by its name."""
    defaults: dict[str, Any] = vars(metric)["_defaults"]
    return defaults


def clear_metric_result(metric: Module) -> None:
    """Makes the metric's next `compute()` work from its states."""
    vars(metric)["_computed"] = None


def optimizers_of(accelerator: Any) -> Sequence[Any]:
    """Returns the optimizers that an `Accelerator` has prepared. One that failed to start has none."""
    return getattr(accelerator, "_optimizers", ())


def mark_accumulating(optimizer: Any) -> None:
    """Tells accelerate's optimizer that it is in the middle of an update."""
    optimizer.gradient_state._set_sync_gradients(False)
