"""`tensorkeep report`, which draws a run on one page."""

from __future__ import annotations

import importlib.util
import os
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress

from tensorkeep.catalog.health.series import series_of
from tensorkeep.cli import output
from tensorkeep.cli.health import verdict_on
from tensorkeep.cli.page.findings import findings_on
from tensorkeep.cli.page.markup import OPENING
from tensorkeep.errors import UnsupportedError
from tensorkeep.formats import registry
from tensorkeep.formats.common.export import single_file
from tensorkeep.formats.common.location import Location
from tensorkeep.steps.folder import is_step_name
from tensorkeep.storage import locate_parent, owners


def report(options: Namespace) -> None:
    """Writes the page, and prints the verdict. A bad step is no failure of this command."""
    if importlib.util.find_spec("matplotlib") is None:
        raise UnsupportedError(
            "A report needs the package matplotlib. Install it with `pip install 'tensorkeep[report]'`, "
            "or use `tensorkeep health`, which does without."
        )
    from tensorkeep.cli.page.document import page_of

    at = _place_for_page(options.output, options.paths)
    series = series_of(options.paths)
    with single_file(at) as file:  # It is opened first, since the reading may take hours.
        found = findings_on(options.paths, series)
        file.write(page_of(found).encode())
    if options.json:
        bad, good = found.health.first_bad, found.health.last_good
        steps = {"first_bad_step": bad.step if bad else None, "last_good_step": good.step if good else None}
        output.report({"path": str(at), **steps, "keys": found.first_bad_keys})
    else:
        for line in (*verdict_on(found.health), f"Wrote {options.output}."):
            output.say(line)


def _place_for_page(path: str, sources: Sequence[str]) -> Location:
    """Returns where the page goes. Raises if it would harm a checkpoint there, or a bucket refuses it."""
    at = Location(*locate_parent(path))
    if problem := "it names a folder" if path.endswith(("/", os.sep)) else _objection_to(at, sources):
        raise UnsupportedError(
            f"Cannot write the report to {path}: {problem}. Give -o another name, such as report.html."
        )
    if at.parent.is_remote:  # A small upload makes no request until it ends.
        at.parent.touch(name := owners.temporary_name())
        with suppress(OSError):
            at.parent.remove(name)
    return at


def _objection_to(at: Location, sources: Sequence[str]) -> str | None:
    if at.names is not None:
        return "it is a folder"
    if not at.parent.is_remote and os.path.exists(str(at)) and not os.path.isfile(str(at)):
        return "it is no regular file"
    if is_step_name(os.path.basename(at.parent.path)):
        return "it is in the folder of a step"
    if at.starts_with(OPENING.encode()):
        return None
    if at.name.lower().endswith((".png", ".jpg", ".jpeg", ".svg", ".pdf")):
        return "it is written only as HTML"
    if at.name.lower().endswith((".html", ".htm")):
        return "it is a checkpoint" if at.head and registry.reader_for(at) else None
    if at.head is not None:
        return "that file exists and is no report, so it may be part of a checkpoint"
    folders = tuple(str(Location(*locate_parent(each))) + end for each in sources for end in ("/", os.sep))
    return "it could be taken for a file of the checkpoint" if str(at).startswith(folders) else None
