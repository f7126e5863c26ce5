"""The `tensorkeep` command. It imports no framework."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from tensorkeep.cli.arguments import parser
from tensorkeep.cli.output import complain
from tensorkeep.errors import CheckpointError, CorruptError
from tensorkeep.util import progress

DIFFERS = DAMAGED = 1
WRONG_CALL = 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, by default the process's own, and returns the exit status."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings(), progress.wanted(sys.stderr.isatty()):
            warnings.showwarning = lambda message, *rest, **more: complain(f"warning: {message}")
            options = parser().parse_args(arguments)
            module, function = options.run.split(":")
            command: Any = getattr(importlib.import_module(f"tensorkeep.cli.{module}"), function)
            status = int(command(options) or 0)
            sys.stdout.flush()
            return status
    # The reader has gone, as with `| head`. Python's own flush at exit must not fail again.
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (CheckpointError, OSError, ValueError, TypeError) as error:
        complain(str(error))
        return DAMAGED if isinstance(error, CorruptError) else WRONG_CALL
    except MemoryError:
        complain("There is not enough memory for this checkpoint. Free some, or use a larger machine.")
        return WRONG_CALL
    except KeyboardInterrupt:
        return _INTERRUPTED
