"""The process around a command: its start, its signals and its end."""

import atexit
import gc
import io
import os
import signal
import sys
import time
from types import FrameType, TracebackType
from typing import NoReturn


class Stopped(BaseException):
    """A signal asked the process to end. Raised in the main thread, so that everything cleans up on the way out."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class _Signals:
    """Raises `Stopped` once. An impatient second Ctrl-C would cut the cleaning up short, so it counts only later."""

    PATIENCE = 5.0

    def __init__(self) -> None:
        self._number, self._time = 0, -self.PATIENCE

    def listen(self) -> None:
        for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"):
            # What the parent ignores, as `nohup` does, stays ignored.
            if (number := getattr(signal, name, None)) and signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)
        report = sys.unraisablehook
        sys.unraisablehook = lambda lost: None if lost.exc_type is Stopped else report(lost)

    def raise_if_stopped(self) -> None:
        """Python drops an exception that is raised in a finalizer or a C callback, and compiling runs many."""
        if self._number:
            raise Stopped(self._number)

    def _stop(self, number: int, frame: FrameType | None) -> None:
        if time.monotonic() - self._time >= self.PATIENCE:
            self._number, self._time = number, time.monotonic()
            raise Stopped(number)


signals = _Signals()


def main() -> NoReturn:
    # Imports and plans make many objects and no garbage: the default would search them hundreds of times.
    gc.set_threshold(200_000)
    if "--run" not in sys.argv:  # which runs torch, on all cores
        # Work is spread over our own threads. BLAS would start a pool as well, which spins beside them.
        os.environ.update(OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1", VECLIB_MAXIMUM_THREADS="1")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    sys.excepthook = _report_bug
    signals.listen()
    try:
        from qconvert.cli.commands import qconvert

        # On Windows click would expand variables and wildcards in every argument, a system prompt included.
        qconvert.main(prog_name="qconvert", windows_expand_args=False)
    except Stopped as stop:
        _leave(128 + stop.number)
    except SystemExit as end:
        _leave(end.code if isinstance(end.code, int) else 0)


def _report_bug(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Python would exit with 1, which means that `verify` found a fault."""
    from qconvert.cli import console

    console.show_bug(error)
    _leave(2)


def _leave(status: int) -> NoReturn:
    """Exit at once. Taking numba's and LLVM's objects apart one by one would cost as long as a small conversion."""
    try:
        atexit._run_exitfuncs()  # libraries remove their semaphores and temporary files there
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(status)
