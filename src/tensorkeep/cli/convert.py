"""`tensorkeep convert` and `tensorkeep average`, which write a new checkpoint from existing ones."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from tensorkeep import api, presets
from tensorkeep.catalog.opening import steps_of, trainer_run
from tensorkeep.catalog.targets import refuse_to_replace
from tensorkeep.catalog.trainer import checkpoint
from tensorkeep.catalog.writing import has_format_suffix
from tensorkeep.cli import output
from tensorkeep.errors import NotFoundError, first_few
from tensorkeep.formats.common.location import Location
from tensorkeep.formats.model_export import adapters_in
from tensorkeep.source.source import Source, stored_in
from tensorkeep.storage import locate_parent
from tensorkeep.tree.nodes import Tree


def convert(options: Namespace) -> None:
    """Applies the views to a checkpoint, and writes the result."""
    with api.open(options.src, step=_step_of(options)) as original:
        _write(_viewed(original, options.views, options), [original], options)


def _viewed(source: Source, views: list[tuple[str, list[Any]]], options: Namespace) -> Source:
    """Returns the source through the command's views. A preset also decides the format."""
    for name, arguments in views:
        if name == "ema" and len(arguments) > 2:
            raise ValueError("--ema takes nothing, or the two prefixes AVERAGES and WEIGHTS.")
        if name == "preset" and not has_format_suffix(options.dst):
            options.format = options.format or "huggingface"
        source = (
            getattr(presets, *arguments)(source) if name == "preset" else getattr(source, name)(*arguments)
        )
    return source


def _step_of(options: Namespace) -> Any:
    """Returns the step to open. `--select` means a Trainer's latest, even if final weights lie beside it."""
    if options.step is None and any(name == "select" for name, _ in options.views):
        run = trainer_run(Location(*locate_parent(options.src)))
        if run and checkpoint.recognises(run.choose(None)):
            return max(run.steps)
    return options.step


def average(options: Namespace) -> None:
    """Writes the mean of several checkpoints, or of a run's last steps."""
    if options.last is not None:
        sources = [api.open(path) for path in _last_steps(options)]
    elif len(options.sources) == 1 and options.step is None and len(steps_of(options.sources[0])) > 1:
        raise ValueError(
            f"{options.sources[0]} is a run. Say with --last N how many of its steps to average."
        )
    else:
        sources = [api.open(path, step=options.step) for path in options.sources]
    # What a view leaves out need not be alike in all. A cast comes last, so that the mean is of exact values.
    casts = [view for view in options.views if view[0] == "cast"]
    parts = [
        _viewed(each, [view for view in options.views if view not in casts], options) for each in sources
    ]
    _write(_viewed(api.average(parts, options.weights), casts, options), sources, options)


def _last_steps(options: Namespace) -> list[str]:
    """Returns the paths of the `--last` steps of a run, up to and including `--step`."""
    if len(options.sources) != 1:
        raise ValueError("--last takes one run.")
    run = options.sources[0]
    with api.open(run, step=options.step) as source:
        steps, opened = steps_of(run), stored_in(source).path
    if options.step is not None:
        # The step may have been given as "best", so its number is found by its path.
        last = next((step for step, path in steps.items() if path == opened), None)
        steps = {step: path for step, path in steps.items() if last is None or step <= last}
    if len(steps) < options.last:
        raise NotFoundError(
            f"--last {options.last} needs as many steps, and {run} has {first_few(list(steps)) or 'none'}. "
            "Ask for fewer."
        )
    return list(steps.values())[-options.last :]


def _write(source: Source, originals: list[Source], options: Namespace) -> None:
    """Saves a source, unless that would replace one of the `originals` that it is made of."""
    if options.files_from is not None and not has_format_suffix(options.dst):
        options.format = options.format or "huggingface"
    if not options.overwrite:
        refuse_to_replace(options.dst, options.format, list(map(stored_in, originals)))
    api.save(
        options.dst,
        source,
        format=options.format,
        max_shard_bytes=options.max_shard_bytes,
        files_from=options.files_from,
    )
    keys, size = _written(stored_in(source).tree, options.format)
    if options.json:
        output.report({"path": options.dst, "keys": keys, "bytes": size})
    else:
        output.say(f"Wrote {options.dst}: {output.counted(keys, 'key')}, {output.size(size)}.")
        if options.format is None and not has_format_suffix(options.dst):
            output.say("It is a folder in tensorkeep's format. For another, give --format or a suffix.")


def _written(tree: Tree, format: str | None) -> tuple[int, int]:
    """Returns the number of keys and bytes that were written. Of a peft model, those are its adapters'."""
    if format == "huggingface" and (adapters := adapters_in(tree)):
        tensors = [tensor for each in adapters.values() for tensor in each.tensors.values()]
        return len(tensors), sum(tensor.nbytes for tensor in tensors)
    return len(tree.keys), tree.size()
