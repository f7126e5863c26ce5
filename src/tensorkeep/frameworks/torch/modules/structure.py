"""Finds a module's submodules beneath any wrappers, and tells which of them save or load in their own way."""

import sys
from typing import Any, NamedTuple

from torch.nn import Module
from torch.nn.modules.lazy import LazyModuleMixin

from tensorkeep.frameworks.torch import private
from tensorkeep.util.introspection import supported_options

TORCH_ATTRIBUTES = frozenset(vars(Module()))

# Each wrapper has its Python module, its class, the name of its child, and whether that name shows in
# state_dict().
_WRAPPERS = (
    (*private.COMPILED, True),
    ("torch.nn.parallel", "DistributedDataParallel", "module", True),
    ("torch.nn.parallel", "DataParallel", "module", True),
    (*private.CHECKPOINTED, False),
)

WRAPPER_NAMES = frozenset(child for _, _, child, shows in _WRAPPERS if shows)
"""What wrappers add to the names in a `state_dict()`."""


class Part(NamedTuple):
    """A submodule with torch's two names for it. Each prefix is empty or ends in a dot."""

    module: Module
    attribute_prefix: str  # as in named_modules() and in the metadata
    torch_prefix: str  # as in state_dict()


class Structure:
    """A module's submodules, by prefixes to which wrappers such as DDP and `torch.compile` add nothing.

    Wrappers are told by their type, never by a name: `AveragedModel` has a real child called `module`.
    """

    def __init__(self, root: Module) -> None:
        self.parts: dict[str, Part] = {}
        """The submodules that are not wrappers, by our prefix for each."""
        self.wrappers: list[Module] = []
        self._known = [
            (getattr(sys.modules[origin], name), child, shows)
            for origin, name, child, shows in _WRAPPERS
            if hasattr(sys.modules.get(origin), name)
        ]
        self._wrapper_types = tuple(cls for cls, _, _ in self._known)
        self._our_prefixes: dict[str, str] = {}
        self._survey(root, "", "", "")

    def _survey(self, module: Module, ours: str, attribute: str, torch_prefix: str) -> None:
        """Records a module and all beneath it, given its three prefixes."""
        self._our_prefixes[torch_prefix] = ours
        inner, shows = None, True
        if issubclass(type(module), self._wrapper_types):
            inner, shows = next(known[1:] for known in self._known if isinstance(module, known[0]))
            self.wrappers.append(module)
        else:
            self.parts[ours] = Part(module, attribute, torch_prefix)
        for name, child in private.submodules_of(module).items():
            if child is not None:
                step = name + "."
                is_inner = name == inner
                torch_step = "" if is_inner and not shows else step
                self._survey(
                    child, ours if is_inner else ours + step, attribute + step, torch_prefix + torch_step
                )

    def our_name(self, torch_name: str) -> str:
        """Returns a name from `state_dict()` without what wrappers have added."""
        if not self.wrappers:
            return torch_name
        prefix = _longest_prefix(torch_name, self._our_prefixes)
        return self._our_prefixes[prefix] + torch_name[len(prefix) :]

    def torch_name(self, our_name: str) -> str:
        """Returns the name that `state_dict()` has for one of ours."""
        prefix = _longest_prefix(our_name, self.parts)
        return self.parts[prefix].torch_prefix + our_name[len(prefix) :]

    def wrapping(self, prefix: str) -> list[str]:
        """Returns the names that wrappers put after a submodule's own name in `state_dict()`."""
        parent = self.parts.get(prefix[: prefix.rfind(".", 0, -1) + 1]) if prefix else None
        steps = self.parts[prefix].torch_prefix[len(parent.torch_prefix) if parent else 0 :].split(".")[:-1]
        return steps[1:] if parent else steps

    def versions(self) -> dict[str, Any]:
        """Returns the live version of each submodule, in the form of a state dict's `_metadata`."""
        return {
            part.attribute_prefix[:-1]: {"version": private.version_of(part.module)}
            for part in self.parts.values()
        }

    def modules(self) -> list[Module]:
        """Returns all modules, including the wrappers."""
        return [*self.wrappers, *(part.module for part in self.parts.values())]


def _longest_prefix(name: str, prefixes: dict[str, Any]) -> str:
    while name not in prefixes:
        name = name[: name.rfind(".", 0, -1) + 1]
    return name


_STATE_METHODS = (
    "state_dict",
    "load_state_dict",
    private.SAVE_METHOD,
    private.LOAD_METHOD,
    "get_extra_state",
    "set_extra_state",
)


def overrides(module: Module, *methods: str) -> bool:
    """Says whether the module's class, or the instance itself, replaces any of these methods."""
    cls, own = type(module), vars(module)
    # any() with a generator would double the cost, which is paid for each submodule.
    for name in methods:  # noqa: SIM110
        if getattr(cls, name) is not getattr(Module, name) or name in own:
            return True
    return False


def load_leniently(module: Module, state: Any) -> list[str]:
    """Loads with `strict=False` where the module allows it. Returns the keys that it did not expect."""
    options = supported_options(module.load_state_dict, strict=False)
    return list(getattr(module.load_state_dict(state, **options), "unexpected_keys", ()))


def customises_state_dict(module: Module) -> bool:
    """Says whether a hook or an override decides what the module's `state_dict()` has."""
    return bool(private.hooks_after_save(module)) or overrides(
        module, "state_dict", private.SAVE_METHOD, "get_extra_state"
    )


def migrates(module: Module) -> bool:
    """Says whether a hook or an override can change the stored values before they are loaded."""
    hooks = _count_hooks(private.hooks_before_load(module))
    if isinstance(module, LazyModuleMixin) and private.has_lazy_hook(module):
        hooks -= 1  # A lazy module's own hook only materialises its tensors.
    return hooks > 0 or overrides(module, private.LOAD_METHOD, "load_state_dict")


def is_ordinary(module: Module) -> bool:
    """Says whether the module's state is just its own tensors, so that a load would only fill them."""
    return not (
        _count_hooks(private.hooks_before_load(module))
        or _count_hooks(private.hooks_after_load(module))
        or _count_hooks(private.hooks_before_save(module))
        or private.hooks_after_save(module)
        or overrides(module, *_STATE_METHODS)
    )


def _count_hooks(hooks: dict[int, Any]) -> int:
    """Counts the hooks, except those of FSDP2.

    FSDP2's hooks only put the shards in place, which `state_dict()` has already done.
    """
    if not hooks:
        return 0
    origins = [getattr(getattr(hook, "hook", hook), "__module__", None) or "" for hook in hooks.values()]
    return sum(not origin.startswith(private.FSDP2_PACKAGES) for origin in origins)
