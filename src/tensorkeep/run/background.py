"""One piece of work in the background, whose failure is never silent."""

import logging
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable

from tensorkeep.threads import Job

logger = logging.getLogger("tensorkeep")


class Background:
    def __init__(self) -> None:
        self._job: Job | None = None
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()
        self.failures: list[BaseException] = []
        """What has failed and not been raised. The training loop looks at it on every step."""
        weakref.finalize(self, _report, self.failures, self._pid)

    def start(self, work: Callable[[], object], what: str) -> None:
        """Call `wait` first."""

        def run() -> None:
            self._thread = threading.current_thread()
            time.sleep(0)  # a new thread holds the interpreter; the caller should have it back first
            try:
                work()
            except BaseException as error:
                logger.error("%s failed: %r", what, error)  # now, since the next call may be hours away
                self.failures.append(error)

        self._job = Job(run, "tensorkeep-save")
        self._job.start()

    @property
    def is_at_work(self) -> bool:
        return self._job is not None and not self._job.is_done

    def wait(self) -> None:
        """Waits for the work in flight, and raises its error once."""
        if self._pid != os.getpid():  # a forked child has neither the thread nor the duty
            self._pid, self._job = os.getpid(), None
            self.failures.clear()
        if self._thread is threading.current_thread() and self._thread is not threading.main_thread():
            return  # a listener, which is called when the save is durable
        if self._job is not None:
            self._job.wait()
        if self.failures:
            raise self.failures.pop()


def _report(failures: list[BaseException], pid: int) -> None:
    for error in failures if pid == os.getpid() else ():
        print("tensorkeep: a background save failed, and nobody waited for it:", file=sys.stderr)
        traceback.print_exception(error)
