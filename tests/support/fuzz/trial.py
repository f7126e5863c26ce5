"""Reads damaged files, and notices whatever must not happen then. It takes over its process, on Linux."""

import codecs
import importlib
import logging
import os
import pkgutil
import resource
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

import tensorkeep as tk
from tensorkeep import formats
from tensorkeep.util import threads

MOST_SECONDS = 10  # of the CPU's time, so that a busy machine makes no finding
MOST_BYTES = 1 << 30  # a few copies of the largest expansion that the limits allow a small file

_ENCODINGS = ["ascii", "cp437", "cp1252", "raw-unicode-escape", "unicode-escape", "utf-8-sig"]
_ENCODINGS += [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_PATH_EVENTS = {"open", "os.listdir", "os.scandir"}
_CODE_EVENTS = ("import", "exec", "pickle.find_class", "os.system", "os.exec", "ctypes.dl", "socket.")


class Breach(BaseException):
    """No `Exception`, so that no reader can take it for damage."""


class Trial:
    def __init__(self, folder, cases):
        self._folder = Path(folder).resolve()
        self._present = None
        self._is_watching = False
        warnings.simplefilter("ignore")
        logging.disable()
        threads.Job.start = lambda job: None  # so whoever waits does the work, where the timer can reach it
        # Whatever is imported on first use is imported now. After that, an import is a finding.
        for module in pkgutil.walk_packages(formats.__path__, "tensorkeep.formats."):
            importlib.import_module(module.name)
        for name in (
            "ml_dtypes",
            "unicodedata",
            "tensorkeep.catalog.trainer.run",
            "tensorkeep.catalog.trainer.checkpoint",
        ):
            importlib.import_module(name)
        for encoding in _ENCODINGS:
            codecs.lookup(encoding)
        for case in cases:
            self._lay_out(case.files(case.sample))
            refusals = case.read(self._folder / case.path) or ()
            assert all(isinstance(error, tk.UnsupportedError) for error in refusals), refusals
        sys.addaudithook(self._audit)
        signal.signal(signal.SIGPROF, self._time_out)
        in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_DATA, (in_use + MOST_BYTES, resource.RLIM_INFINITY))

    def finding(self, case, data):
        """What went wrong and where, and its traceback. `None` if the files were read or refused."""
        self._lay_out(case.files(data))
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        self._is_watching = True
        try:
            try:
                case.read(self._folder / case.path)
            finally:
                self._is_watching = False
                signal.setitimer(signal.ITIMER_PROF, 0)
        except tk.CheckpointError:
            pass
        except (Exception, Breach) as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = ([each for each in frames if each.filename.startswith(tk.__path__[0])] or frames)[-1]
            return f"{type(error).__name__}-{Path(last.filename).stem}-{last.name}", traceback.format_exc(-12)
        return None

    def _lay_out(self, files):
        if self._present is None or files.keys() != self._present.keys():
            shutil.rmtree(self._folder, ignore_errors=True)
            self._present = {}
            for parent in {(self._folder / name).parent for name in files}:
                parent.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            if self._present.get(name) != content:
                (self._folder / name).write_bytes(content)
        self._present = files

    def _audit(self, event, arguments):
        """Raises before the deed is done."""
        if not self._is_watching:
            return
        if event.startswith(_CODE_EVENTS):
            raise Breach(f"{event} of {arguments[0]!r}")
        if event in _PATH_EVENTS and not isinstance(arguments[0], int):
            path = os.path.abspath(arguments[0])
            if not f"{path}/".startswith(f"{self._folder}/"):
                raise Breach(f"{event} of {path!r}, which is outside the folder")

    def _time_out(self, number, frame):
        raise Breach(f"it took over {MOST_SECONDS} seconds")
