"""Interrupts a call at a chosen line of kvfold's, or with a real signal at a chosen time."""

import signal
import sys
import traceback
from pathlib import Path
from unittest import mock

import kvfold

PACKAGE = str(Path(kvfold.__file__).parent)


def at_line(call, number=None):
    """Raises KeyboardInterrupt before kvfold's line of that number. Returns the interrupt, and the lines that ran."""
    lines = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(lines) - 1 == number:
                raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt as error:
        return error, lines
    finally:
        sys.settrace(before)
    return None, lines


def every_point(lines):
    """The first and the last time that each line runs."""
    return sorted(
        {*{x: n for n, x in enumerate(lines)}.values(), *{x: n for n, x in list(enumerate(lines))[::-1]}.values()}
    )


def after(call, seconds):
    """Whether a signal arrived during the call, and the interrupt if the caller saw it."""
    fired = []

    def interrupt(*_):
        fired.append(True)
        raise KeyboardInterrupt

    def dropped(unraisable):
        # Python drops what a finaliser raises, and after a torch.compile() every module has one. Only ours count.
        files = [frame.filename for frame in traceback.extract_tb(unraisable.exc_traceback)]
        if unraisable.exc_type is KeyboardInterrupt and not any(file.startswith(PACKAGE) for file in files):
            fired.clear()
        else:
            report(unraisable)

    report, before = sys.unraisablehook, signal.signal(signal.SIGALRM, interrupt)
    with mock.patch("sys.unraisablehook", dropped):
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds)
                call()
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
                signal.signal(signal.SIGALRM, before)
        except KeyboardInterrupt as error:
            signal.signal(signal.SIGALRM, before)
            return True, error
    return bool(fired), None
