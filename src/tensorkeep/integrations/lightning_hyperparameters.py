"""Lightning pickles hyperparameters of any class. We store those that come back as they were."""

from __future__ import annotations

import argparse
import enum
import sys
from typing import Any

from tensorkeep.errors import UnsupportedError, warn
from tensorkeep.source.tree import Branch, edges
from tensorkeep.transfer.capture import tree_of

OF_MODULE, OF_DATA = "hyper_parameters", "datamodule_hyper_parameters"
LEFT_OUT = "left out"

_TYPE_FIELDS = {OF_MODULE: "hparams_type", OF_DATA: "datamodule_hparams_type"}
_WHOLE = ""  # in place of a name, for all of them together

Forms = dict[str, dict[Any, str]]
"""By field and name, what each was before it was made plain."""


def make_plain(checkpoint: dict[str, Any]) -> Forms:
    """Resuming does not need them, so one that would have to be pickled must not cost the checkpoint."""
    forms: Forms = {}
    for field in _TYPE_FIELDS.keys() & checkpoint.keys():
        checkpoint.pop(_TYPE_FIELDS[field], None)
        given, form = _plain(checkpoint[field])
        checkpoint[field], forms[field] = {}, {_WHOLE: form} if form else {}
        for name, value in given.items():
            plain, form = _plain(value)
            if _comes_back(plain):
                checkpoint[field][name] = plain
            else:
                form = LEFT_OUT
                warn(
                    f"The hyperparameter {name!r}, a {type(value).__name__}, is not stored, since nothing is "
                    f"pickled. Leave it out with save_hyperparameters(ignore={name!r})."
                )
            if form:
                forms[field][name] = form
    return forms


def revive(checkpoint: dict[str, Any], forms: Forms) -> None:
    for field, by_name in forms.items():
        values = checkpoint[field]
        for name in by_name.keys() & values.keys():
            values[name] = _revived(values[name], by_name[name])
        if _WHOLE in by_name:
            checkpoint[field] = _revived(values, by_name[_WHOLE])
            checkpoint[_TYPE_FIELDS[field]] = type(checkpoint[field])


def _plain(value: Any) -> tuple[Any, str | None]:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        try:  # it may refer to other parts of a config that it has been taken from
            return omegaconf.OmegaConf.to_container(value, resolve=True), "omegaconf"
        except omegaconf.errors.OmegaConfBaseException:
            return omegaconf.OmegaConf.to_container(value), "omegaconf"
    return (vars(value), "namespace") if type(value) is argparse.Namespace else (value, None)


def _revived(value: Any, form: str) -> Any:
    if form == "namespace":
        return argparse.Namespace(**value)
    omegaconf = sys.modules.get("omegaconf")  # which Lightning imports, if it is installed
    return omegaconf.OmegaConf.create(value) if omegaconf else value


def _comes_back(value: Any) -> bool:
    """A module, a dataclass or an enum can be stored, but would be loaded as plain data."""
    try:
        with tree_of([value]) as tree:
            nodes = [node for _, node in edges(tree.root, "")]
    except UnsupportedError:
        return False
    return not any(isinstance(node, Branch) and "role" in node.notes for node in nodes) and not _has_enum(
        value
    )


def _has_enum(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_enum([*value.items()])
    return (
        any(map(_has_enum, value)) if isinstance(value, list | tuple | set) else isinstance(value, enum.Enum)
    )
