"""Writes the manual's reference from the docstrings and the command's help. A test checks that it is current.

The pages are kept in the repository, so that they can be read without building the site.
"""

import argparse
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

import tensorkeep
import tensorkeep.integrations
from tensorkeep.cli.arguments import parser

FOLDER = Path(__file__).resolve().parent.parent / "docs" / "reference"
GROUPS = {
    "Saving and restoring": "save restore load warm_start verify Status",
    "Runs": "CheckpointManager Best ResumableLoader RandomState follow report_metrics RunLog "
    "testing.assert_resumes",
    "Reading checkpoints": "open Source Entry average presets.bert",
    "Many processes": "Shard PerRank",
    "Integrations": "integrations.TrainerMixin integrations.LightningCheckpointIO integrations.KerasCallback",
    "Your own objects": "register_type register_saver PythonState Trackable AutoTrackable Checkpoint "
    "split_dependency legacy_names",
    "Errors": "CheckpointError NotFoundError CorruptError MismatchError UnsupportedError",
}
_WITHOUT_CONSTRUCTOR = ("Entry", "Source", "Status", "TrainerMixin")
_GENERATED = "<!-- Written by scripts/reference.py. Edit the source, and run that script. -->"
_API_INTRODUCTION = """# Python reference

This page lists every public name, as `help()` shows it. A program that uses these keeps working in later
releases. All else is private, and so are the constructors of what calls return.

The examples assume `import numpy as np` and `import tensorkeep as tk`. A `path` is a string, a `PathLike` or
[a URL](../recipes/buckets.md), and a `source` is a path or a [`Source`](#source). An `OSError` from the disk
passes through any call."""


def _anchor(name: str) -> str:
    return re.sub(r"[^\w-]", "", name.lower())


def _line(text: str) -> str:
    return " ".join(text.split())


def _signature(name: str, value: Any) -> str:
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    spelled = str(inspect.Signature(parameters)).replace("<built-in function time>", "time.time")
    return f"`{name}{spelled}`"


def _sections(value: Any) -> Iterator[str]:
    """Yields the paragraphs of a docstring as Markdown."""
    text = inspect.cleandoc(value.__doc__).replace("\nExample:\n", "\nExamples:\n")
    for section in griffe.Docstring(text).parse("google", warnings=False, returns_named_value=False):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in ("parameters", "attributes"):
            yield "**Arguments**" if kind == "parameters" else "**Attributes**"
            yield "\n".join(f"- `{each.name}`: {_line(each.description)}" for each in section.value)
        elif kind == "raises":
            yield "**Raises**"
            yield "\n".join(f"- `{each.annotation}`: {_line(each.description)}" for each in section.value)
        elif kind in ("returns", "yields"):
            items = (
                f"{each.annotation}: " * bool(each.annotation) + each.description for each in section.value
            )
            yield f"**{kind.title()}:** {_line(' '.join(items))}"
        elif kind == "examples":
            yield from (f"```pycon\n{text}\n```" if ">>> " in text else text for _, text in section.value)
        else:
            raise ValueError(f"The docstring of {value} has a section of the unknown kind {kind}.")


def _entry(name: str) -> Iterator[str]:
    value: Any = tensorkeep
    for part in name.split("."):
        value = getattr(value, part)
    yield f"### {name}"
    if value.__name__ not in _WITHOUT_CONSTRUCTOR and not name.endswith("Error"):
        yield _signature(name, value)
    yield from _sections(value)
    # An integration's methods are for its framework to call.
    for member, inner in vars(value).items() if inspect.isclass(value) and "." not in name else ():
        if not member.startswith("_") and (inspect.isfunction(inner) or isinstance(inner, property)):
            yield f"#### {name}.{member}"
            if inspect.isfunction(inner):
                yield _signature(member, inner)
            yield from _sections(inner)


def api() -> str:
    """Returns the page of the Python names."""
    parts = [_GENERATED, _API_INTRODUCTION]
    rows = ["| For | Names |", "|---|---|"]
    for title, names in GROUPS.items():
        rows.append(f"| {title} | {', '.join(f'[`{name}`](#{_anchor(name)})' for name in names.split())} |")
    parts.append("\n".join(rows))
    for title, names in GROUPS.items():
        parts.append(f"## {title}")
        parts += [paragraph for name in names.split() for paragraph in _entry(name)]
    return "\n\n".join(parts) + "\n"


def _help_of(command: argparse.ArgumentParser) -> Iterator[str]:
    result, _, examples = (command.epilog or "").partition("examples:\n")
    yield command.description or ""
    yield f"```sh\n{inspect.cleandoc(chr(10) + examples)}\n```"
    yield result.strip()


def _argument(action: argparse.Action) -> str:
    choices = "|".join(action.choices) if action.choices else action.dest.upper()
    value = " ".join(action.metavar) if isinstance(action.metavar, tuple) else action.metavar or choices
    value = "" if action.nargs == 0 else value + "…" * (action.nargs in ("+", "*"))
    return f"- `{_line(', '.join(action.option_strings) + ' ' + value)}`: {action.help}"


def commands() -> str:
    """Returns the page of the commands."""
    top = parser()
    parts = [_GENERATED, "# Command reference", *_help_of(top)]
    parts.append(
        "This page has what each `--help` prints. [The command](../guide/command.md) shows their output."
    )
    (chooser,) = (each for each in top._actions if isinstance(each, argparse._SubParsersAction))
    for name, command in chooser.choices.items():
        actions = sorted(command._actions[1:], key=lambda each: bool(each.option_strings))
        parts += [f"## {name}", *_help_of(command), "\n".join(map(_argument, actions))]
    return "\n\n".join(parts) + "\n"


PAGES = {"api.md": api, "commands.md": commands}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (FOLDER / page).write_text(make(), "utf-8")
