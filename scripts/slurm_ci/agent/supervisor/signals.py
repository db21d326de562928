"""Pass each signal on to the script exactly once.

Slurm may signal the batch process alone, or every process of the job: that depends on the site's
process tracker, and on the signal. A witness, which is an idle child of ours, tells which it was.
"""

import contextlib
import os
import select
import signal
import time
from typing import Any, List, Optional

from slurm_ci.agent.supervisor import processes

_NAMES = "HUP INT QUIT USR1 USR2 ALRM TERM URG XCPU VTALRM PROF WINCH PWR"
FORWARDED = [getattr(signal, "SIG" + name) for name in _NAMES.split()]
_WITNESS_SECONDS = 0.3
"""How long after us the witness may get a signal that is sent to each process in turn."""


class Signals:
    """Make it before any thread."""

    def __init__(self) -> None:
        self.received: List[int] = []
        self._pending: List[int] = []
        self._witnessed: List[int] = []
        self._wake, waker = _pipe()
        self._reports, reporter = _pipe()
        lifeline, self._lifeline = os.pipe()
        signal.set_wakeup_fd(waker)
        for number in (*FORWARDED, signal.SIGCHLD):
            signal.signal(number, self._note)
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
        self._witness = os.fork()
        if not self._witness:
            try:
                os.close(self._lifeline)
                signal.set_wakeup_fd(reporter)
                signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
                os.read(lifeline, 1)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        os.close(lifeline)

    def _note(self, number: int, _: Any) -> None:
        if number != signal.SIGCHLD:
            self.received.append(int(number))
            self._pending.append(number)

    @property
    def terminated(self) -> bool:
        return signal.SIGTERM in self.received

    def sleep(self, seconds: float) -> None:
        """Until a signal comes, or a child ends."""
        if not self._pending and select.select([self._wake], [], [], seconds)[0]:
            os.read(self._wake, 4096)

    def forward(self, script: Optional[int]) -> None:
        while self._pending:
            number = self._pending.pop(0)
            if script and not self._reached_everyone(number):
                processes.send([script], number)

    def _reached_everyone(self, number: int) -> bool:
        deadline = time.monotonic() + _WITNESS_SECONDS
        while number not in self._witnessed:
            if select.select([self._reports], [], [], max(0, deadline - time.monotonic()))[0]:
                self._witnessed += os.read(self._reports, 4096)
            elif not self._witness_is_behind():
                return False
            else:
                time.sleep(0.01)
        self._witnessed.remove(number)
        return True

    def _witness_is_behind(self) -> bool:
        """On a busy node, it may have had no turn to run yet."""
        state = processes.read(self._witness, "stat").rpartition(b")")[2].split()[:1]
        return state == [b"R"]

    def dismiss_witness(self) -> None:
        if self._witness:
            os.close(self._lifeline)
            with contextlib.suppress(ChildProcessError, ProcessLookupError):
                if os.waitpid(self._witness, os.WNOHANG) == (0, 0):
                    os.kill(self._witness, signal.SIGKILL)
                    os.waitpid(self._witness, 0)
            self._witness = 0


def _pipe() -> "tuple[int, int]":
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    return reader, writer
