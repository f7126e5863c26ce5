"""Knows which files of a model's folder `from_pretrained` reads, so that it never overlooks an export."""

from __future__ import annotations

import json
import re
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from tensorkeep.errors import UnsupportedError
from tensorkeep.formats.common.location import Location
from tensorkeep.tree import pretrained as notes
from tensorkeep.tree.pretrained import ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, Record

TRANSFORMERS, DIFFUSERS, ADAPTER = "model", "diffusion_pytorch_model", "adapter_model"
_ADAPTER_FILES = (f"{ADAPTER}.safetensors", f"{ADAPTER}.bin")

_MOST_CONFIG_BYTES = 16 << 20
_WEIGHTS = re.compile(
    rf"(?P<stem>{TRANSFORMERS}|pytorch_model|{DIFFUSERS})(?:\.(?P<variant>\w+))?"
    r"(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)"
)


def stem_in(folder: Location, new_config: dict[str, Any] | None = None) -> str:
    """Returns how the names of the weights in a folder begin, which depends on the library.

    `new_config` is the one that the export writes. Raises `UnsupportedError` if `from_pretrained` would
    load other weights in place of those.
    """
    names = folder.names or []
    config = config_in(folder)
    weights = [match for match in map(_WEIGHTS.fullmatch, names) if match]
    if "model_index.json" in names and not config:
        raise _passed_over(folder, "the pipeline's subfolders", "Save into that of the model, such as 'unet'")
    adapters = [name for name in names if name in _ADAPTER_FILES]
    if adapters and ADAPTER_CONFIG in names:
        advice = (
            "Save a peft model there, or an adapter to that very file, and a whole model to another folder"
        )
        raise _passed_over(folder, repr(adapters[0]), advice)
    own = (new_config or config).get("transformers_weights")
    if own and own != f"{TRANSFORMERS}.safetensors.index.json":
        advice = "Remove 'transformers_weights' from config.json, or choose another folder"
        raise _passed_over(folder, f"{own!r:.200}", advice)
    if weights and all(match["variant"] for match in weights):
        advice = "Save to that very file, remove it, or choose another folder"
        raise _passed_over(folder, f"the variant {weights[0].string!r}", advice)
    if new_config:
        return DIFFUSERS if "_diffusers_version" in new_config else TRANSFORMERS
    is_diffusers = "_diffusers_version" in config or any(match["stem"] == DIFFUSERS for match in weights)
    return DIFFUSERS if is_diffusers else TRANSFORMERS


def check_file(at: Location) -> None:
    """Raises if shards would be loaded in place of a file. Unlike transformers, diffusers prefers them."""
    if at.name == f"{DIFFUSERS}.safetensors" and at.parent.has(index := f"{at.name}.index.json"):
        raise _passed_over(at, f"the shards of {index!r}", "Save to its folder, with format='huggingface'")


def check_adapter_folder(folder: Location) -> None:
    """Raises if a whole model is in the way. It may be the adapter's base or an older, merged export."""
    names = folder.names or []
    if ADAPTER_CONFIG not in names and (whole := next(filter(_WEIGHTS.fullmatch, names), None)):
        raise _passed_over(folder, f"{whole!r} beneath the adapter", "Give the adapter a folder of its own")


def is_adapter(at: Location) -> bool:
    """Says whether this is the file of an adapter's weights, with its config beside it."""
    return at.name in _ADAPTER_FILES and at.head is not None and at.parent.has(ADAPTER_CONFIG)


def notes_for(weights: Location, *, is_alone: bool) -> dict[str, Any]:
    """Returns the notes that remember the configs beside a file of weights, or beside an index.

    `is_alone` says that this file was opened, and not its folder.
    """
    if is_adapter(weights):
        name = weights.parent.name  # peft names the folder after any adapter but the default one.
        text = _compact(weights.beside(ADAPTER_CONFIG))
        # The weights can be read without it, so only what needs the config reports its damage.
        found = Record(notes.PEFT, {name: text}) if text else Record(notes.PEFT, failure="CorruptError")
        return {notes.NOTE: replace(found, is_read=True).as_note()}
    if is_alone or not _WEIGHTS.fullmatch(weights.name.removesuffix(".index.json")):
        return {}
    texts = {name: _compact(weights.beside(name)) for name in (CONFIG, GENERATION_CONFIG)}
    config = parsed(texts[CONFIG])
    if not config.keys() & {"model_type", "_diffusers_version"}:
        return {}
    library = notes.DIFFUSERS if "_diffusers_version" in config else notes.TRANSFORMERS
    configs = {name: text for name, text in texts.items() if text}
    return {notes.NOTE: Record(library, configs, is_read=True).as_note()}


def config_in(folder: Location) -> dict[str, Any]:
    """Returns the folder's `config.json`, or an empty dict if that cannot be read."""
    return parsed(_text_of(folder.inside(CONFIG))) if CONFIG in (folder.names or ()) else {}


def has_contents(at: Location, data: bytes) -> bool:
    """Says whether a config is there already, though perhaps in another layout."""
    return bool(old := parsed(_text_of(at))) and old == parsed(data)


def parsed(text: bytes | str) -> dict[str, Any]:
    """Returns a JSON object, or an empty dict for anything else."""
    with suppress(ValueError, RecursionError):
        config = json.loads(text)
        return config if isinstance(config, dict) else {}
    return {}


def _compact(at: Location) -> str:
    """Returns a config as a record holds it, or nothing if it is missing or cannot be read."""
    with suppress(RecursionError):
        return notes.as_text(config) if (config := parsed(_text_of(at))) else ""
    return ""


def _text_of(at: Location) -> bytes:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), closing(at.open()) as file:
        return bytes(file.read(0, min(file.size, _MOST_CONFIG_BYTES)))
    return b""


def _passed_over(at: Location, older: str, advice: str) -> UnsupportedError:
    return UnsupportedError(f"Cannot save to {at}: from_pretrained would go on loading {older}. {advice}.")
