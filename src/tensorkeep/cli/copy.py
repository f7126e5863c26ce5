"""`tensorkeep copy`, which copies a checkpoint or a run as it is."""

from __future__ import annotations

import sys
from argparse import Namespace

from tensorkeep.catalog import copying
from tensorkeep.catalog.opening import latest_step
from tensorkeep.cli import DAMAGED, output
from tensorkeep.storage import with_options


def copy(options: Namespace) -> int:
    """Copies, prints a line as each checkpoint is done, and returns the exit status."""
    path = with_options(options.src, dict(options.src_option or ()))
    target = with_options(options.dst, dict(options.dst_option or ()))
    step = latest_step(path) if options.step == "latest" else options.step
    outcomes = []
    for each in copying.copy(path, target, step=step, overwrite=options.overwrite, recheck=options.recheck):
        outcomes.append(each)
        if not options.json:
            output.say(f"{each.path}: {each.result}" + (f", {output.size(each.size)}" if each.size else ""))
            sys.stdout.flush()
        if each.damage:
            output.complain(each.damage)
    if options.json:
        output.report([each._asdict() for each in outcomes])
    return DAMAGED if any(each.damage for each in outcomes) else 0
