"""Finds the models with peft's adapters in a module, and tells the adapters' tensors from the base's."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from tensorkeep.frameworks.torch.modules.contents import ModuleContents
from tensorkeep.tree import adapter_names
from tensorkeep.tree.adapter_names import Owned
from tensorkeep.util.identity import ByIdentity

_RUNNING_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")

_PUBLISHED_SIZES: ByIdentity[int | None] = ByIdentity()


def models_in(contents: ModuleContents) -> list[PeftModel]:
    """Returns the outermost models that have adapters, whether peft wraps them or has only injected those."""
    if "peft.peft_model" not in sys.modules:
        return []
    wrapper = getattr(sys.modules["peft.peft_model"], "PeftModel", ())
    found: list[PeftModel] = []
    done: tuple[str, ...] = ()
    parts = contents.structure.parts
    wrappers = [prefix for prefix, part in parts.items() if isinstance(part.module, wrapper)]
    for prefix, part in parts.items():
        is_injected = type(vars(part.module).get("peft_config")) is dict and not any(
            each.startswith(prefix) for each in wrappers
        )
        if (is_injected or prefix in wrappers) and not prefix.startswith(done):
            model = PeftModel(contents, prefix, is_wrapper=not is_injected)
            if model.owners and prefix in contents.submodules:  # A merged and unloaded model has none.
                found.append(model)
                done += (prefix,)
    return found


class PeftModel:
    """One live model with adapters. Its names are dotted, and relative to its `prefix` in the module."""

    def __init__(self, contents: ModuleContents, prefix: str, *, is_wrapper: bool) -> None:
        self.prefix = prefix
        cut, parts = len(prefix), contents.structure.parts
        self._modules: dict[str, Any] = {
            name[cut:]: part.module for name, part in parts.items() if name.startswith(prefix)
        }
        self.values = {
            name[cut:]: each for name, each in contents.state_dict.items() if name.startswith(prefix)
        }
        self.adapters: dict[str, Any] = self._modules[""].peft_config
        tuners = sys.modules["peft.tuners.tuners_utils"]
        self.layers = {
            name: each for name, each in self._modules.items() if isinstance(each, tuners.BaseTunerLayer)
        }
        self.holders = {name for layer in self.layers.values() for name in layer.adapter_layer_names}
        self.holders |= {adapter_names.COPIES, adapter_names.ENCODERS}
        # The files always have the names of a PeftModel, which holds a tuner, which holds the base model.
        self._base_prefix = "base_model." if is_wrapper else ""
        is_tuned = isinstance(self._modules.get(self._base_prefix), tuners.BaseTuner)
        self.file_prefix = "" if is_wrapper else "base_model." if is_tuned else "base_model.model."
        self._base_prefix += "model." if is_tuned else ""

    @property
    def base(self) -> Any:
        """The model that is adapted."""
        return self._modules[self._base_prefix]

    @cached_property
    def owners(self) -> dict[str, Owned]:
        """The tensors that belong to an adapter."""
        return {
            name: owned
            for name in self.values
            if (owned := adapter_names.owner_of(name, self.holders, self.adapters, self.file_prefix))
        }

    def tensors_of(self, adapter: str) -> dict[str, str | None]:
        """Returns the name that each of an adapter's tensors has in its file."""
        return {name: owned.in_file for name, owned in self.owners.items() if owned.adapter == adapter}

    def config(self, adapter: str) -> dict[str, Any]:
        """Returns an adapter's config as JSON data."""
        config: dict[str, Any] = json.loads(json.dumps(self.adapters[adapter].to_dict(), default=_as_list))
        return config

    def is_trained(self, name: str) -> bool:
        """Says whether a value is a parameter that gets gradients."""
        return bool(getattr(self.values[name], "requires_grad", False))

    def changed_base(self) -> tuple[list[str], list[str]]:
        """Returns the base model's tensors that differ from the published ones, and those that may."""
        biases = {getattr(config, "bias", "none") for config in self.adapters.values()}
        own_biases = {f"{name}base_layer.bias" for name in self.layers} if biases != {"none"} else ()
        embeddings = tuple(self._embeddings())
        resized = embeddings if embeddings and self._is_resized() else ()
        adapted = tuple(name for name in embeddings if name in self.layers)
        needed, wanted = [], []
        for name in self.values:
            if name in self.owners:
                continue
            is_bias = name in own_biases or ("all" in biases and name.endswith(".bias"))
            # The copy in modules_to_save stands in for its original.
            is_resized = name.startswith(resized) and ".original_module." not in name
            if self.is_trained(name) or is_bias or is_resized:
                needed.append(name)
            elif name.endswith(_RUNNING_STATISTICS) or (name.startswith(adapted) and ".base_layer." in name):
                wanted.append(name)
        return needed, wanted

    def _embeddings(self) -> Iterator[str]:
        """Yields the prefixes of the layers whose size is that of the vocabulary."""
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                layer = getattr(self.base, getter)()
                for name, each in self._modules.items():
                    if each is layer and name.startswith(self._base_prefix):
                        yield name

    def _is_resized(self) -> bool:
        """Says whether the vocabulary has another size than the model was published or built with."""
        config: Any = getattr(self.base, "config", None)
        size = _vocabulary_size(config.to_dict()) if hasattr(config, "to_dict") else None
        published = _PUBLISHED_SIZES.made(self.base, lambda: _published_size(self.base))
        if published is not None:
            return published != size
        # A resize updates the config, but not the size that many inner models have noted.
        return any(vars(each).get("vocab_size", size) != size for each in self._modules.values())


def _published_size(model: Any) -> int | None:
    """Returns the size of the vocabulary by the config that the model came from. It never asks the hub."""
    if source := vars(model).get("name_or_path"):
        with suppress(OSError, ValueError):
            return _vocabulary_size(type(model.config).get_config_dict(source, local_files_only=True)[0])
    return None


def _vocabulary_size(config: dict[str, Any]) -> int | None:
    size: int | None = (config.get("text_config") or config).get("vocab_size")
    return size


def _as_list(value: Any) -> Any:
    """Returns a set or a tensor as a list. A set is sorted, since its order differs between processes."""
    return sorted(value) if isinstance(value, set | frozenset) else value.tolist()
