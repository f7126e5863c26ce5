"""Defines the commands and their options. The parsed `run` names the function that carries a command out."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

from tensorkeep.catalog.writing import format_named
from tensorkeep.cli.examples import ending_of
from tensorkeep.formats.registry import written_formats
from tensorkeep.native.manifest import FORMAT
from tensorkeep.util.spellings import Step, bytes_in, count_in, did_you_mean, step_in

_AMBIGUOUS_DTYPES = {"f8": "float8_e4m3fn, float8_e5m2 or float64", "float": "float32 or float64"}
_PATHS = {
    "PATH": "a run's folder, or one checkpoint",
    "A": "a checkpoint or a run",
    "B": "the one to compare it with",
    "SRC": "the checkpoint or run to read",
    "DST": "the file or folder to write",
}


@dataclass
class BestOption:
    """One parsed `--keep-best`."""

    metric: str
    count: int
    mode: str | None  # `None` if it is not given; the run may have recorded it


class _Parser(argparse.ArgumentParser):
    """A parser that raises instead of exiting, so that `main` reports every error alike."""

    def error(self, message: str) -> NoReturn:
        wrong = re.search(r"invalid choice: '(.*?)' \(choose from (.*)\)", message)
        hint = did_you_mean(wrong[1], re.findall(r"[\w-]+", wrong[2])) if wrong else ""
        raise ValueError(f"{message}.{hint} See `{self.prog} --help`.")


class _KeepingExamples(argparse.HelpFormatter):
    """Wraps a help text as usual, except for its examples."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        prose, heading, examples = text.partition("examples:\n")
        return "\n\n".join(filter(None, [super()._fill_text(prose, width, indent), heading + examples]))


class _View(argparse.Action):
    """Collects all views in one list, since they are applied in the order in which they are given."""

    def __call__(self, parser: Any, options: Any, values: Any, flag: str | None = None) -> None:
        options.views = [*options.views, (self.dest, values if isinstance(values, list) else [values])]


def parser() -> argparse.ArgumentParser:
    """Returns the parser of the whole command line."""
    top = _Parser(
        prog="tensorkeep",
        description="Looks into, compares, checks, converts and copies checkpoints of any format. "
        "A path may be an s3://, gs:// or az:// URL.",
        epilog=ending_of(""),
        formatter_class=_KeepingExamples,
    )
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for add in (
        _add_ls,
        _add_show,
        _add_diff,
        _add_verify,
        _add_health,
        _add_report,
        _add_rollback,
        _add_convert,
        _add_average,
        _add_copy,
        _add_prune,
    ):
        add(commands)
    return top


def _add_command(
    commands: Any, name: str, run: str, text: str, *paths: str, has_step: bool = True
) -> argparse.ArgumentParser:
    """Adds a command with its paths, `--step` and `--json`. `run` is "module:function" in this folder."""
    command: argparse.ArgumentParser = commands.add_parser(
        name,
        help=text,
        description=text,
        epilog=ending_of(name),
        formatter_class=_KeepingExamples,
        allow_abbrev=False,
    )
    command.set_defaults(run=run)
    for path in paths:
        command.add_argument(path.lower(), metavar=path, help=_PATHS[path])
    if has_step:
        command.add_argument(
            "--step", type=_step, help="of a run: a number, `best` or `latest`, which is the default"
        )
    command.add_argument("--json", action="store_true", help="report as JSON")
    return command


def _add_ls(commands: Any) -> None:
    text = "List the steps of a run, with their metrics and why each is kept."
    _add_command(commands, "ls", "runs:ls", text, "PATH", has_step=False)


def _add_show(commands: Any) -> None:
    text = "Show the keys with their shapes, dtypes and sizes."
    show = _add_command(commands, "show", "show:show", text, "PATH")
    show.add_argument("--stats", action="store_true", help="add min, max, mean and the count of NaNs")
    show.add_argument("--key", help="print this one value")


def _add_diff(commands: Any) -> None:
    text = "Show the keys that are added, removed and changed."
    diff = _add_command(commands, "diff", "diff:diff", text, "A", "B", has_step=False)
    diff.add_argument("--step", type=_step, action="append", help="of each run; or twice, for A and for B")
    diff.add_argument("--atol", type=_tolerance, default=0.0, help="the absolute difference that is allowed")
    diff.add_argument("--rtol", type=_tolerance, default=0.0, help="the same, as a share of B's value")


def _add_verify(commands: Any) -> None:
    text = "Read and check every byte of a checkpoint, or of a whole run."
    verify = _add_command(commands, "verify", "runs:verify", text, "PATH", has_step=False)
    verify.add_argument("--step", type=_one_step, help="only this one of a run: a number, `best` or `latest`")


def _add_health(commands: Any) -> None:
    text = "Find the first bad step of a run, the keys that went bad first, and the last good step."
    health = _add_command(commands, "health", "health:health", text, has_step=False)
    health.add_argument("paths", metavar="PATH", nargs="+", help="a run, or several checkpoints")


def _add_report(commands: Any) -> None:
    text = "Draw a run's metrics and norms on one self-contained page."
    report = _add_command(commands, "report", "report:report", text, has_step=False)
    report.add_argument("paths", metavar="PATH", nargs="+", help="a run, or several checkpoints")
    report.add_argument(
        "-o", "--output", default="report.html", metavar="FILE", help="by default report.html"
    )


def _add_rollback(commands: Any) -> None:
    text = "Make the next resume go on from an earlier step. Nothing is deleted."
    rollback = _add_command(commands, "rollback", "rollback:rollback", text, has_step=False)
    rollback.add_argument(
        "path", metavar="RUN", help="the folder of a manager, or an output_dir of TrainerMixin"
    )
    where = rollback.add_mutually_exclusive_group(required=True)
    where.add_argument(
        "--to", metavar="STEP", help="a number, also of an abandoned step, `best` or `last-good`"
    )
    where.add_argument("--undo", action="store_true", help="go to where the run was before the last rollback")
    rollback.add_argument("--yes", action="store_true", help="do it; otherwise it only says what it would do")


def _add_convert(commands: Any) -> None:
    text = "Write a checkpoint in another format or form."
    convert = _add_command(commands, "convert", "convert:convert", text, "SRC", "DST")
    _add_output(convert)
    _add_views(convert)


def _add_views(command: argparse.ArgumentParser) -> None:
    command.set_defaults(views=[])
    views = command.add_argument_group("views, which are applied in the order given")
    view = partial(views.add_argument, action=_View)
    view("--select", metavar="PREFIX", help="only what is under it, without it")
    view("--keep", metavar="PATTERN", help="only the keys that match")
    view("--drop", metavar="PATTERN", help="all but the keys that match")
    view("--rename", nargs=2, metavar=("OLD", "NEW"), help="re.sub on each key")
    view("--transpose", metavar="PATTERN", help="reverse the axes")
    view("--cast", type=_dtype, metavar="DTYPE", help="change all floats, as to bf16")
    view(
        "--ema",
        nargs="*",
        metavar="PREFIX",
        help="use the moving averages of TensorFlow or diffusers, or give AVERAGES WEIGHTS",
    )
    view("--preset", choices=["bert"], help="give transformers' names; implies --format huggingface")


def _add_average(commands: Any) -> None:
    text = "Write the mean of checkpoints, or of a run's last steps."
    average = _add_command(commands, "average", "convert:average", text)
    average.add_argument(
        "sources", metavar="SRC", nargs="+", help="several checkpoints, or a run with --last"
    )
    average.add_argument("-o", "--output", dest="dst", metavar="DST", required=True, help=_PATHS["DST"])
    average.add_argument("--last", type=_count, metavar="N", help="the run's last N steps, up to --step")
    average.add_argument("--weights", type=float, nargs="+", metavar="W", help="one for each checkpoint")
    _add_output(average)
    _add_views(average)


def _add_copy(commands: Any) -> None:
    text = "Copy a checkpoint or a run between disks and buckets, checking it on the way."
    copy = _add_command(commands, "copy", "copy:copy", text, "SRC", "DST", has_step=False)
    copy.add_argument(
        "--step", type=_one_step, help="only this one of a run, as a checkpoint: a number, `best` or `latest`"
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


def _add_prune(commands: Any) -> None:
    text = "Delete what no rule keeps, abandoned and damaged steps, and the leftovers of killed saves."
    prune = _add_command(commands, "prune", "prune:prune", text, "PATH", has_step=False)
    prune.add_argument("--yes", action="store_true", help="delete them; otherwise they are only listed")
    prune.add_argument("--quick", action="store_true", help="look for damage without reading the tensors")
    rules = prune.add_argument_group(
        "rules, in place of those that the run was saved with; its best steps stay all the same"
    )
    rules.add_argument("--keep-last", type=_count, metavar="N", help="keep the N highest steps")
    rules.add_argument(
        "--keep-best",
        type=_best,
        action="append",
        metavar="METRIC[:COUNT][:min|max]",
        help="keep the best steps",
    )
    rules.add_argument("--keep-every-steps", type=_count, metavar="N", help="keep the steps that N divides")
    rules.add_argument(
        "--keep-every-hours", type=float, metavar="HOURS", help="keep steps that are this far apart"
    )


def _add_output(command: argparse.ArgumentParser) -> None:
    """Adds the options of a command that writes a checkpoint."""
    formats = [FORMAT, *written_formats()]
    command.add_argument(
        "--format", type=format_named, choices=formats, help="by default, DST's suffix decides"
    )
    command.add_argument(
        "--max-shard-bytes",
        "--max-shard-size",
        type=_size,
        metavar="SIZE",
        help="such as 5GB; for huggingface and tensorflow",
    )
    command.add_argument(
        "--with",
        dest="files_from",
        metavar="FOLDER",
        help="add its tokenizer and other small files; implies --format huggingface",
    )
    command.add_argument(
        "--overwrite",
        action="store_true",
        help="replace DST even if it is SRC, or a step of another tool's run",
    )


def _step(text: str) -> Step:
    try:
        return step_in(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def _one_step(text: str) -> Step | str:
    """Parses the step of a command for which no step means all, and not the latest."""
    return "latest" if (step := _step(text)) is None else step


def _size(text: str) -> int:
    if not (size := bytes_in(text)):
        raise argparse.ArgumentTypeError("it must be a number of bytes above 0, such as 5GB")
    return size


def _dtype(text: str) -> str:
    if text in _AMBIGUOUS_DTYPES:
        raise argparse.ArgumentTypeError(f"{text} is ambiguous: say {_AMBIGUOUS_DTYPES[text]}")
    return text


def _best(text: str) -> BestOption:
    match = re.fullmatch(r"(.*?)(?::(\d+))?(?::(min|max))?", text, re.DOTALL)
    assert match
    return BestOption(match[1], int(match[2] or 1), match[3])


def _option(text: str) -> tuple[str, str | float]:
    """Parses the NAME=VALUE of a storage option."""
    name, is_given, value = text.partition("=")
    if not is_given:
        raise argparse.ArgumentTypeError("it must be NAME=VALUE")
    return name, float(value) if name == "retry_seconds" and value.isdecimal() else value


def _tolerance(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError("it must be 0 or more")
    return float(text)


def _count(text: str) -> int:
    if not (count := count_in(text)):
        raise argparse.ArgumentTypeError("it must be a whole number above 0")
    return count
