"""`tensorkeep ls` and `tensorkeep verify`, which take whole runs."""

from __future__ import annotations

import os
import warnings
from argparse import Namespace
from datetime import datetime
from typing import Any

from tensorkeep.catalog.checking import Checked, verify_path
from tensorkeep.catalog.listing import Listed, is_vacated, listing
from tensorkeep.catalog.opening import latest_step, steps_of
from tensorkeep.cli import DAMAGED, output
from tensorkeep.errors import warn
from tensorkeep.steps.folder import list_run, step_folders
from tensorkeep.storage import locate


def ls(options: Namespace) -> int:
    """Prints a row for each step, and returns the exit status."""
    listed = listing(options.path)
    if options.json:
        output.report([each._asdict() for each in listed])
    else:
        rows = [["step", "time", "size", "added", "state", "kept for", "metrics", "path"], *map(_row, listed)]
        if not output.fits(
            rows
        ):  # The user knows the run's path, and the metrics matter more than the names.
            rows = [[*row[:-1], os.path.basename(row[-1])] for row in rows]
            rows = rows if output.fits(rows) else [row[:-1] for row in rows]
        output.table(rows, right=[0, 2, 3], shrinking=[5, 6, 3, 1, 2])
    return DAMAGED if any(each.state == "damaged" for each in listed) else 0


def _row(each: Listed) -> list[str]:
    return [
        "-" if each.step is None else str(each.step),
        "-" if each.time is None else f"{datetime.fromtimestamp(each.time):%Y-%m-%d %H:%M:%S}",
        "-" if each.size is None else output.size(each.size),
        "-" if each.added is None else output.size(each.added),
        each.state,
        ", ".join(each.kept) or "-",
        output.metrics(each.metrics),
        each.path,
    ]


def verify(options: Namespace) -> int:
    """Reads every byte, prints the state of each checkpoint, and returns the exit status."""
    step = latest_step(options.path) if options.step == "latest" else options.step
    with warnings.catch_warnings():
        # The report says this of each checkpoint, so the warning would only repeat it.
        warnings.filterwarnings("ignore", "(?s).*its values were not checked")
        results = list(map(_result, verify_path(options.path, step)))
    if options.step is None:
        _warn_of_other_steps(options.path)
    damaged = [each for each in results if each["damage"]]
    if options.json:
        output.report({"ok": not damaged, "checkpoints": results})
    else:
        for each in results:
            _print_result(each)
    if damaged:
        more = f" {len(damaged) - 1} more of the run's checkpoints are damaged." if damaged[1:] else ""
        output.complain(f"{' '.join(damaged[0]['damage']):.1000}{more}")
    return DAMAGED if damaged else 0


def _print_result(result: dict[str, Any]) -> None:
    if result["damage"]:
        state = "damaged"
    else:
        state = "ok" if result["checksummed"] else "ok, but it has no checksums"
    output.say(f"{result['path']}: {state}")
    for line in result["damage"]:
        output.say(f"  {line}")


def _warn_of_other_steps(path: str) -> None:
    """Warns if a run has abandoned or unfinished steps, since those are not verified."""
    if not steps_of(path):
        return
    run = list_run(locate(path))
    vacated = sum(is_vacated(run.folder.child(name)) for name in run.unfinished)
    if (others := len(step_folders(run.folder, run.names)) - len(run.steps) - vacated) > 0:
        warn(f"{output.counted(others, 'abandoned or unfinished step')} of {path} left out. See `ls`.")


def _result(checked: Checked) -> dict[str, Any]:
    """Returns the record that `--json` prints for one checkpoint."""
    if checked.error:
        return {"path": checked.path, "damage": [line.strip() for line in str(checked.error).splitlines()]}
    return {"path": checked.path, "damage": [], "checksummed": checked.has_checksums}
