"""Stores a Lightning checkpoint's hyperparameters without pickle, where they can come back as they were.

Each is stored as plain data. Its *form*, in the checkpoint's metadata, says what it was: a word, or a dict
with the `kind`, the `class` and the forms of the `parts`.
"""

from __future__ import annotations

import argparse
import dataclasses
import enum
import sys
import types
from typing import Any

from tensorkeep.errors import MismatchError, UnsupportedError, first_few, warn
from tensorkeep.integrations import lightning_classes as classes
from tensorkeep.saving.capture import captured
from tensorkeep.tree.nodes import Branch, edges

OF_MODULE, OF_DATA = "hyper_parameters", "datamodule_hyper_parameters"
LEFT_OUT = "left out"

_TYPE_FIELDS = {OF_MODULE: "hparams_type", OF_DATA: "datamodule_hparams_type"}
_WHOLE = ""  # in place of a name, for all of them together
_SEQUENCES: dict[str, Any] = {cls.__name__: cls for cls in (list, tuple, set, frozenset)}

Forms = dict[str, dict[Any, Any]]
"""By field and name, what a hyperparameter was before it was made plain, or that it was left out."""


def make_plain(checkpoint: dict[str, Any]) -> Forms:
    """Replaces the checkpoint's hyperparameters with plain ones, and returns what `revive` needs.

    One that would need pickle is left out with a warning. Resuming does not need it, so it must not cost the
    checkpoint.
    """
    forms: Forms = {}
    for field in _TYPE_FIELDS.keys() & checkpoint.keys():
        checkpoint.pop(_TYPE_FIELDS[field], None)
        given, form = _unwrapped(checkpoint[field])
        checkpoint[field] = {}
        forms[field] = {_WHOLE: form} if form else {}
        for name, value in given.items():
            try:
                plain, form = _plain(value)
            except (UnsupportedError, RecursionError):  # The latter is for a config that holds itself.
                plain, form = None, LEFT_OUT
            if form != LEFT_OUT and round_trips(plain):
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
    """Turns a loaded checkpoint's hyperparameters back into what they were.

    One whose class the program lacks is left out, as `check_available` tells whoever needs it.
    """
    for field, by_name in forms.items():
        values = checkpoint[field]
        for name in by_name.keys() & values.keys():
            if _obstacle(by_name[name]):
                del values[name]
            else:
                values[name] = _revived(values[name], by_name[name])
        if _WHOLE in by_name:
            checkpoint[field] = _revived(values, by_name[_WHOLE])
            checkpoint[_TYPE_FIELDS[field]] = type(checkpoint[field])


def check_available(forms: dict[Any, Any], path: object) -> None:
    """Raises unless all these hyperparameters can come back. None may silently take its default."""
    if lacking := sorted(name for name in forms if forms[name] == LEFT_OUT):
        raise MismatchError(
            f"{path} lacks the hyperparameters {first_few(lacking)}, which could not be stored without "
            "pickle. Pass them as keyword arguments."
        )
    for name, form in forms.items():
        if obstacle := _obstacle(form):
            raise MismatchError(
                f"The hyperparameter {name!r} of {path} cannot be made: {obstacle}, or pass {name}= yourself."
            )


def _unwrapped(value: Any) -> tuple[Any, Any]:
    """Returns a namespace or an OmegaConf config as a container, with its form. Others have no form."""
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and omegaconf.OmegaConf.is_config(value):
        # It may refer to other parts of a config that it has been taken from, so it is resolved if possible.
        try:
            return omegaconf.OmegaConf.to_container(value, resolve=True), "omegaconf"
        except omegaconf.errors.OmegaConfBaseException:
            return omegaconf.OmegaConf.to_container(value), "omegaconf"
    return (vars(value), "namespace") if type(value) is argparse.Namespace else (value, None)


def _plain(value: Any) -> tuple[Any, Any]:
    """Returns a value as plain data, and its form, which is `None` if it was plain already."""
    cls = type(value)
    if isinstance(value, enum.Enum):
        member = value.value if isinstance(value, enum.Flag) else value.name
        return member, {"kind": "enum", "class": classes.name_of(cls), "member": member}
    if classes.is_plain_dataclass(cls):
        fields = {
            each.name: getattr(value, each.name)
            for each in dataclasses.fields(value)
            if hasattr(value, each.name)
        }
        plain, form = _plain(fields | getattr(value, "__dict__", {}))
        parts = form["parts"] if form else {}
        return plain, {
            "kind": "dataclass",
            "class": classes.name_of(cls),
            "fields": [*fields],
            "parts": parts,
        }
    inner, wrapper = _unwrapped(value)
    if wrapper:
        plain, form = _plain(inner)
        return plain, {"kind": wrapper, "of": form} if form else wrapper
    if cls in _SEQUENCES.values():
        items = [_plain(each) for each in value]
        parts = {number: form for number, (_, form) in enumerate(items) if form}
        return (
            ([each for each, _ in items], {"kind": cls.__name__, "parts": parts}) if parts else (value, None)
        )
    if isinstance(value, dict):
        pairs = [(_plain(key), _plain(each)) for key, each in value.items()]
        if any(isinstance(key, dict | list) for (key, _), _ in pairs):
            raise UnsupportedError("A key is no plain value.")
        keys = {key: form for (key, form), _ in pairs if form}
        parts = {key: form for (key, _), (_, form) in pairs if form}
        plain = {key: each for (key, _), (each, _) in pairs}
        if len(plain) < len(value):
            raise UnsupportedError("Two keys have one name.")
        return (plain, {"kind": "dict", "keys": keys, "parts": parts}) if keys or parts else (value, None)
    return value, None


def _obstacle(form: Any) -> str | None:
    """Returns why a value of that form cannot be made, and what to do, or `None` if it can."""
    if not isinstance(form, dict):
        return None
    if name := form.get("class"):
        cls = classes.find(name)
        if cls is None or isinstance(cls, enum.EnumMeta) != (form["kind"] == "enum"):
            return f"the program has no {form['kind']} {name}. Import it first"
        if form["kind"] == "enum":
            return (
                None
                if _member(cls, form["member"]) is not None
                else f"{name} has no {form['member']}. Add it"
            )
        fields = {each.name: each for each in dataclasses.fields(cls)}
        if gone := [each for each in form["fields"] if each not in fields]:
            return f"{name} no longer has the fields {first_few(gone)}. Add them"
        new = [each for each in fields.values() if each.name not in form["fields"] and each.init]
        if new := [each for each in new if each.default is each.default_factory]:  # Both are MISSING.
            return f"{name} has the new field {new[0].name!r}. Give it a default"
    inner = [form.get("of"), *form.get("parts", {}).values(), *form.get("keys", {}).values()]
    return next(filter(None, map(_obstacle, inner)), None)


def _member(cls: Any, stored: Any) -> Any:
    if isinstance(stored, str):
        return cls.__members__.get(stored)
    try:
        return cls(stored) if issubclass(cls, enum.Flag) else None
    except ValueError:
        return None


def _revived(value: Any, form: Any) -> Any:
    if not form:
        return value
    kind, form = (form, {}) if isinstance(form, str) else (form["kind"], form)
    parts = form.get("parts", {})
    if kind == "enum":
        return _member(classes.find(form["class"]), form["member"])
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](_revived(each, parts.get(number)) for number, each in enumerate(value))
    if kind in ("dict", "dataclass"):
        keys = form.get("keys", {})
        values = {_revived(key, keys.get(key)): _revived(each, parts.get(key)) for key, each in value.items()}
        return values if kind == "dict" else _instance(classes.find(form["class"]), values)
    value = _revived(value, form.get("of"))
    if kind == "namespace":
        return argparse.Namespace(**value)
    omegaconf = sys.modules.get("omegaconf")  # Lightning has imported it, if it is installed.
    return omegaconf.OmegaConf.create(value) if omegaconf else value


def _instance(cls: Any, values: dict[str, Any]) -> Any:
    """Makes a dataclass without its `__post_init__`, whose work is in the stored values already."""
    made: Any = object.__new__(cls)
    for field in dataclasses.fields(cls):
        if field.name not in values and field.default is not field.default_factory:
            values[field.name] = field.default_factory() if callable(field.default_factory) else field.default
    for name, value in values.items():
        if isinstance(slot := getattr(cls, name, None), types.MemberDescriptorType):
            slot.__set__(made, value)
        elif hasattr(made, "__dict__"):
            vars(made)[name] = value  # No setter runs because a file names it.
    return made


def round_trips(value: Any, *, as_data: bool = False) -> bool:
    """Says whether the value would be loaded as it was saved, or with `as_data` whether it can be stored.

    A module, a dataclass or an enum can be stored, but would be loaded as plain data.
    """
    try:
        with captured([value]) as (tree, _):
            nodes = [node for _, node in edges(tree.root, "")]
    except UnsupportedError:
        return False
    has_objects = any(isinstance(node, Branch) and "role" in node.notes for node in nodes)
    return as_data or (not has_objects and not _has_enum(value))


def _has_enum(value: Any) -> bool:
    if isinstance(value, dict):
        return _has_enum([*value.items()])
    if isinstance(value, list | tuple | set):
        return any(map(_has_enum, value))
    return isinstance(value, enum.Enum)
