"""The command line. `run` names the function that carries a command out."""

from __future__ import annotations

import argparse
import re
from typing import Any, NoReturn

from tensorkeep.formats.runs.retention import Best

_FORMATS = ["tensorkeep", "safetensors", "huggingface", "tensorflow", "torch", "npz"]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See `{self.prog} --help`.")


class _View(argparse.Action):
    """Views are applied in the order in which they are given."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        options.views = [*options.views, (self.dest, values if isinstance(values, list) else [values])]


def parser() -> argparse.ArgumentParser:
    top = _Parser(
        prog="tensorkeep",
        description="Looks into, compares, checks, converts and copies checkpoints of any format. "
        "A path may be an s3://, gs:// or az:// URL.",
        epilog="The exit status is 0 for success, 1 for a difference or damage, and 2 for a wrong call or an "
        "unreadable path.",
    )
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str, run: str, text: str, *paths: str, has_step: bool = True
    ) -> argparse.ArgumentParser:
        each = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        each.set_defaults(run=run)
        for path in paths:
            each.add_argument(path.lower(), metavar=path)
        if has_step:
            each.add_argument(
                "--step", type=_step, help="of a run: a number or `best`; by default the latest"
            )
        each.add_argument("--json", action="store_true", help="report as JSON")
        return each

    command(
        "ls",
        "runs:ls",
        "List the steps of a run, with their metrics and why each is kept.",
        "PATH",
        has_step=False,
    )

    show = command("show", "show:show", "Show the keys with their shapes, dtypes and sizes.", "PATH")
    show.add_argument("--stats", action="store_true", help="add min, max, mean and the count of NaNs")
    show.add_argument("--key", help="print this one value")

    diff = command(
        "diff", "diff:diff", "Show the keys that are added, removed and changed.", "A", "B", has_step=False
    )
    diff.add_argument("--step", type=_step, action="append", help="of each run; or twice, for A and for B")
    diff.add_argument("--atol", type=_tolerance, default=0.0, help="the absolute difference that is allowed")
    diff.add_argument("--rtol", type=_tolerance, default=0.0, help="the same, as a share of B's value")

    command("verify", "runs:verify", "Read and check every byte of a checkpoint, or of a whole run.", "PATH")

    convert = command(
        "convert", "convert:convert", "Write a checkpoint in another format or form.", "SRC", "DST"
    )
    _add_output(convert)
    views = convert.add_argument_group("views, which are applied in the order given")
    convert.set_defaults(views=[])
    view: Any = views.add_argument
    view("--select", action=_View, metavar="PREFIX", help="only what is under it, without it")
    view("--keep", action=_View, metavar="PATTERN", help="only the keys that match")
    view("--drop", action=_View, metavar="PATTERN", help="all but the keys that match")
    view("--rename", action=_View, nargs=2, metavar=("OLD", "NEW"), help="re.sub on each key")
    view("--transpose", action=_View, metavar="PATTERN", help="reverse the axes")
    view("--cast", action=_View, metavar="DTYPE", help="change all floats")
    view(
        "--ema",
        action=_View,
        nargs="*",
        metavar="PREFIX",
        help="use TensorFlow's moving averages, or give AVERAGES WEIGHTS",
    )
    view(
        "--preset",
        action=_View,
        choices=["bert"],
        help="give transformers' names; implies --format huggingface",
    )

    average = command(
        "average", "convert:average", "Write the mean of checkpoints, or of a run's last steps."
    )
    average.add_argument("sources", metavar="SRC", nargs="+")
    average.add_argument("-o", "--output", dest="dst", metavar="DST", required=True)
    average.add_argument("--last", type=_count, metavar="N", help="the run's last N steps, up to --step")
    average.add_argument("--weights", type=float, nargs="+", metavar="W", help="one for each checkpoint")
    _add_output(average)

    text = "Copy a checkpoint or a run between disks and buckets, checking it on the way."
    copy = command("copy", "copy:copy", text, "SRC", "DST", has_step=False)
    copy.add_argument(
        "--step", type=_step, help="only this one of a run, a number or `best`, as a checkpoint"
    )
    copy.add_argument(
        "--overwrite", action="store_true", help="replace what DST has, though it seems to be of another run"
    )
    copy.add_argument("--recheck", action="store_true", help="read in full what DST has already")
    for side in ("src", "dst"):
        copy.add_argument(
            f"--{side}-option",
            type=_option,
            action="append",
            metavar="NAME=VALUE",
            help=f"one of the storage_options for {side.upper()}, such as endpoint or profile",
        )

    text = "Delete what no rule keeps, abandoned and damaged steps, and the remains of killed saves."
    prune = command("prune", "prune:prune", text, "PATH", has_step=False)
    prune.add_argument("--yes", action="store_true", help="delete them; otherwise they are only listed")
    prune.add_argument("--quick", action="store_true", help="look for damage without reading the tensors")
    rule: Any = prune.add_argument_group(
        "rules, in place of those that the run was last saved with"
    ).add_argument
    rule("--keep-last", type=_count, metavar="N")
    rule("--keep-best", type=_best, action="append", metavar="METRIC[:COUNT][:min|max]")
    rule("--keep-every-steps", type=_count, metavar="N")
    rule("--keep-every-hours", type=float, metavar="HOURS")
    return top


def _add_output(command: argparse.ArgumentParser) -> None:
    command.add_argument("--format", choices=_FORMATS, help="by default, DST's suffix decides")
    command.add_argument("--max-shard-bytes", type=_count, metavar="N", help="for huggingface and tensorflow")


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError("it must be a number, or best")
    return text if text == "best" else int(text)


def _best(text: str) -> Best:
    match = re.fullmatch(r"(.*?)(?::(\d+))?(?::(min|max))?", text, re.DOTALL)
    assert match
    return Best(match[1], int(match[2] or 1), match[3] or "min")


def _option(text: str) -> tuple[str, str | float]:
    name, is_given, value = text.partition("=")
    if not is_given:
        raise argparse.ArgumentTypeError("it must be NAME=VALUE")
    return name, float(value) if name == "retry_seconds" and value.isdecimal() else value


def _tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError("it must be 0 or more")
    return float(text)


def _count(text: str) -> int:
    if not text.isdigit() or not int(text):
        raise argparse.ArgumentTypeError("it must be a whole number above 0")
    return int(text)
