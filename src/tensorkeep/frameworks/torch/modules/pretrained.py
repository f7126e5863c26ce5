"""Notes the configs of the models of transformers, diffusers and peft, so that an export can write them."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from tensorkeep.frameworks.torch import private
from tensorkeep.frameworks.torch.modules import peft_models
from tensorkeep.frameworks.torch.modules.contents import ModuleContents
from tensorkeep.frameworks.torch.modules.peft_models import PeftModel
from tensorkeep.source import shadows
from tensorkeep.tree import pretrained
from tensorkeep.tree.pretrained import Record, as_text

_BASES = (
    (pretrained.TRANSFORMERS, "transformers.modeling_utils", "PreTrainedModel"),
    (pretrained.DIFFUSERS, "diffusers.models.modeling_utils", "ModelMixin"),
    (pretrained.OWN, "huggingface_hub.hub_mixin", "ModelHubMixin"),
)


def note_models(contents: ModuleContents) -> None:
    """Gives the branch of each outermost model in a module its record. No fault in that fails a save."""
    adapted = peft_models.models_in(contents)
    for model in adapted:
        _note(contents, model.prefix, pretrained.PEFT, _of_adapters, model)
    bases = {getattr(sys.modules.get(origin), name, None): library for library, origin, name in _BASES}
    known = tuple(filter(None, bases))
    done = tuple(model.prefix for model in adapted)
    for prefix, part in contents.structure.parts.items() if known else ():
        if isinstance(part.module, known) and not prefix.startswith(done) and prefix in contents.submodules:
            library = next(bases[base] for base in known if isinstance(part.module, base))
            _note(contents, prefix, library, _DESCRIBERS[library], part.module)
            done += (prefix,)


def _note(
    contents: ModuleContents, prefix: str, library: str, describe: Callable[[Any], Record], model: Any
) -> None:
    try:
        record = describe(model)
    except Exception as error:  # A config may hold anything. Only an export needs it, and that reports this.
        record = Record(library, failure=type(error).__name__)
    contents.submodules[prefix].notes[pretrained.NOTE] = record.as_note()


def _of_transformers(model: Any) -> Record:
    config = json.loads(model.config.to_json_string())
    config.pop("transformers_weights", None)  # It names the file that the model was loaded from.
    config["architectures"] = [_class_name(model)]
    config["torch_dtype" if "torch_dtype" in config else "dtype"] = str(model.dtype).removeprefix("torch.")
    configs = {pretrained.CONFIG: as_text(config)}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        generation = json.loads(model.generation_config.to_json_string())
        generation.pop("compile_config", None)  # As in save_pretrained: it belongs to one machine.
        configs[pretrained.GENERATION_CONFIG] = as_text(generation)
    # Before transformers 5 nothing says which name of a tie is loaded, so both are written.
    find_ties = getattr(model, "get_expanded_tied_weights_keys", None)
    tied = dict(find_ties(all_submodels=True)) if find_ties else {}
    prefix = f"{model.base_model_prefix}." if model.base_model_prefix else ""
    return Record(pretrained.TRANSFORMERS, configs, prefix=prefix, tied=tied)


def _of_diffusers(model: Any) -> Record:
    config = json.loads(model.to_json_string()) | {"_class_name": _class_name(model)}
    config.pop(private.DIFFUSERS_ORIGIN, None)
    return Record(pretrained.DIFFUSERS, {pretrained.CONFIG: as_text(config)})


_DESCRIBERS: dict[str, Callable[[Any], Record]] = {
    pretrained.TRANSFORMERS: _of_transformers,
    pretrained.DIFFUSERS: _of_diffusers,
    pretrained.OWN: lambda model: Record(pretrained.OWN),
}


def _of_adapters(model: PeftModel) -> Record:
    base, configs = model.base, {}
    for name in model.adapters:
        config = model.config(name) | {"inference_mode": True}
        if not config.get("base_model_name_or_path"):
            config["base_model_name_or_path"] = vars(base).get("name_or_path") or None
        if config.get("task_type") is None:  # Without a task, AutoPeftModel goes by the base model's class.
            library = _own_class(base).__module__
            config["auto_mapping"] = {"base_model_class": _class_name(base), "parent_library": library}
        configs[name] = as_text(config)
    needed, wanted = model.changed_base()
    return Record(
        pretrained.PEFT,
        configs,
        prefix=model.file_prefix,
        holders=sorted(model.holders),
        counts={name: len(model.tensors_of(name)) for name in model.adapters},
        needed=needed,
        wanted=wanted,
    )


def _own_class(model: Module) -> type:
    """Returns the model's class, and not the subclass that FSDP2 has given it."""
    return next(cls for cls in type(model).__mro__ if not cls.__module__.startswith("torch.distributed."))


def _class_name(model: Module) -> str:
    return _own_class(model).__name__


def note_untrained(contents: ModuleContents) -> None:
    """Notes the buffers and frozen parameters, by which `ema()` pairs a list of averages with its weights."""
    if not any(name in sys.modules for name in ("diffusers.training_utils", "torch_ema")):
        return
    for prefix, submodule in contents.submodules.items():
        if part := contents.structure.parts.get(prefix):
            own = private.parameters_of(part.module)
            frozen = [name for name, each in own.items() if each is not None and not each.requires_grad]
            buffers = [
                name for name in submodule.children if name not in own and prefix + name in contents.places
            ]
            notes = {shadows.FROZEN: frozen, shadows.BUFFERS: buffers}
            submodule.notes |= {note: names for note, names in notes.items() if names}
