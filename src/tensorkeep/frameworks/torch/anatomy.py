"""What a module is made of: its submodules under their own names, and which of them load in their own way."""

import inspect
import sys
from typing import Any, NamedTuple

from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

# Where the class is, its child's name, and whether that name shows in state_dict().
_WRAPPERS = (
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod", True),
    ("torch.nn.parallel", "DistributedDataParallel", "module", True),
    ("torch.nn.parallel", "DataParallel", "module", True),
    (
        "torch.distributed.algorithms._checkpoint.checkpoint_wrapper",
        "ActivationWrapper",
        "_checkpoint_wrapped_module",
        False,
    ),
)


class Part(NamedTuple):
    """A submodule. Each prefix is empty or ends in a dot."""

    module: Module
    attribute_prefix: str  # as in named_modules() and in the metadata
    torch_prefix: str  # as in state_dict()


class Anatomy:
    """Wrappers are told by type, never by name: AveragedModel has a real child called `module`."""

    def __init__(self, root: Module) -> None:
        self.parts: dict[str, Part] = {}
        """By our prefix, to which wrappers add nothing."""
        self.wrappers: list[Module] = []
        self._known = [
            (getattr(sys.modules[home], name), child, shows)
            for home, name, child, shows in _WRAPPERS
            if hasattr(sys.modules.get(home), name)
        ]
        self._wrapper_types = tuple(cls for cls, _, _ in self._known)
        self._our_prefixes: dict[str, str] = {}
        self._survey(root, "", "", "")

    def _survey(self, module: Module, ours: str, attribute: str, torch_prefix: str) -> None:
        self._our_prefixes[torch_prefix] = ours
        inner, shows = None, True
        if issubclass(type(module), self._wrapper_types):
            inner, shows = next(known[1:] for known in self._known if isinstance(module, known[0]))
            self.wrappers.append(module)
        else:
            self.parts[ours] = Part(module, attribute, torch_prefix)
        for name, child in module._modules.items():
            if child is not None:
                step = name + "."
                is_inner = name == inner
                torch_step = "" if is_inner and not shows else step
                self._survey(
                    child, ours if is_inner else ours + step, attribute + step, torch_prefix + torch_step
                )

    def our_name(self, torch_name: str) -> str:
        if not self.wrappers:
            return torch_name
        prefix = _longest_prefix(torch_name, self._our_prefixes)
        return self._our_prefixes[prefix] + torch_name[len(prefix) :]

    def torch_name(self, our_name: str) -> str:
        prefix = _longest_prefix(our_name, self.parts)
        return self.parts[prefix].torch_prefix + our_name[len(prefix) :]

    def wrapping(self, prefix: str) -> list[str]:
        """The names that wrappers put after a submodule's own, in state_dict()."""
        parent = self.parts.get(prefix[: prefix.rfind(".", 0, -1) + 1]) if prefix else None
        steps = self.parts[prefix].torch_prefix[len(parent.torch_prefix) if parent else 0 :].split(".")[:-1]
        return steps[1:] if parent else steps

    def modules(self) -> list[Module]:
        return [*self.wrappers, *(part.module for part in self.parts.values())]


def _longest_prefix(name: str, prefixes: dict[str, Any]) -> str:
    while name not in prefixes:
        name = name[: name.rfind(".", 0, -1) + 1]
    return name


_STATE_METHODS = (
    "state_dict",
    "load_state_dict",
    "_save_to_state_dict",
    "_load_from_state_dict",
    "get_extra_state",
    "set_extra_state",
)


def overrides(module: Module, *methods: str) -> bool:
    cls, own = type(module), vars(module)
    for name in methods:  # noqa: SIM110  # a generator would double the cost, for each submodule
        if getattr(cls, name) is not getattr(Module, name) or name in own:
            return True
    return False


def takes_keyword(method: Any, name: str) -> bool:
    parameters = inspect.signature(method).parameters.values()
    return any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters)


def migrates(module: Module) -> bool:
    """Whether code of its own sees the stored values before they are copied in, and may change them."""
    hooks = _count(module._load_state_dict_pre_hooks)
    if isinstance(module, LazyModuleMixin) and hasattr(module, "_load_hook"):
        hooks -= 1  # which only materialises
    return hooks > 0 or overrides(module, "_load_from_state_dict", "load_state_dict")


def is_ordinary(module: Module) -> bool:
    """Whether its state is just its own tensors, so that filling them is all that a load would do."""
    return not (
        _count(module._load_state_dict_pre_hooks)
        or _count(module._load_state_dict_post_hooks)
        or _count(module._state_dict_pre_hooks)
        or module._state_dict_hooks
        or overrides(module, *_STATE_METHODS)
    )


def _count(hooks: dict[int, Any]) -> int:
    """Without those of FSDP2. They only put the shards in place, which `state_dict()` has already done."""
    if not hooks:
        return 0
    homes = [getattr(getattr(hook, "hook", hook), "__module__", None) or "" for hook in hooks.values()]
    return sum(not home.startswith("torch.distributed.fsdp._fully_shard") for home in homes)
