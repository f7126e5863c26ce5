"""How peft names an adapter's tensors: in a model with the adapter's name, and in its files without."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

COPIES, ENCODERS = "modules_to_save", "prompt_encoder"
PROMPT = "prompt_embeddings"

_PROMPTS = ("PROMPT_TUNING", "PREFIX_TUNING", "P_TUNING")
METHODS = (
    *("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "FOURIERFT", "LN_TUNING", "TRAINABLE_TOKENS"),
    *_PROMPTS,
)
"""The methods whose files hold just the model's own tensors. Others add, compute or leave out some."""


class Owned(NamedTuple):
    """A tensor of one adapter. `in_file` is `None` if files hold something that is computed from it."""

    adapter: str
    in_file: str | None


def owner_of(name: str, holders: Collection[str], adapters: Collection[str], prefix: str) -> Owned | None:
    """Says whose tensor has this dotted name in a model. It is `None` for one of the base model."""
    steps = name.split(".")
    for at, holder in enumerate(steps[:-1]):
        if holder in holders and (adapter := steps[at + 1]) in adapters:
            rest = steps[at + 2 :]
            if holder == ENCODERS:
                return Owned(adapter, PROMPT if rest == ["embedding", "weight"] else None)
            kept = [] if holder == COPIES else [holder]
            rest = [] if holder == "lora_magnitude_vector" else rest
            return Owned(adapter, prefix + ".".join([*steps[:at], *kept, *rest]))
    return None


def obstacle(config: Mapping[str, Any], names_in_file: Collection[str | None]) -> str | None:
    """Returns why an adapter's files cannot be had by renaming its tensors, or `None` if they can."""
    method = config.get("peft_type")
    if method not in METHODS:
        return f"the files of a {getattr(method, 'value', method)!s:.40} adapter are not known to tensorkeep"
    if None in names_in_file:
        return "an adapter's files hold the output of its prompt encoder, and not that encoder's weights"
    if method == "ADALORA" and config.get("rank_pattern"):
        return "the files of a pruned ADALORA adapter have other shapes than its tensors"
    return None
