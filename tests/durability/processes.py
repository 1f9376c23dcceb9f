"""Children forked from this warm process, which is far cheaper than starting Python again."""

import io
import os
import pickle
import signal
import tempfile
import time
import traceback
import warnings
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

from birchdb.cli.main import execute

PATIENCE_SECONDS = 120
_LIFETIME_SECONDS = 1800


class Child:
    """Calls `work` in a new process."""

    def __init__(self, work, *arguments):
        self._answer = tempfile.TemporaryFile()  # noqa: SIM115
        self._status = None
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self.pid = os.fork()
        if self.pid:
            return
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_LIFETIME_SECONDS)  # A failed test must not leave it running for ever.
            try:
                answer = True, work(*arguments)
            except BaseException:
                answer = False, traceback.format_exc()
            pickle.dump(answer, self._answer)
            self._answer.flush()
        finally:
            os._exit(0)

    def has_ended(self):
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def send(self, number):
        if self._status is None:
            os.kill(self.pid, number)

    def wait(self):
        """The exit code, or minus the signal."""
        try:
            wait_until(self.has_ended)
        except BaseException:
            self.send(signal.SIGKILL)
            raise
        return self._status

    def result(self):
        assert self.wait() == 0, f"the child ended with {self._status}"
        self._answer.seek(0)
        succeeded, value = pickle.load(self._answer)
        assert succeeded, value
        return value


def wait_until(condition, patience=PATIENCE_SECONDS):
    deadline, pause = time.monotonic() + patience, 0.001
    while not condition():
        assert time.monotonic() < deadline, "it hangs"
        time.sleep(pause)
        pause = min(1.2 * pause, 0.02)


def command(*arguments):
    """Run a command line in this process, and return its exit code, output and messages."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = execute([str(argument) for argument in arguments])
    return SimpleNamespace(code=code, out=out.getvalue(), err=err.getvalue())


def require_refusal(result, *words):
    """Exit code 1, and one line that has these words."""
    assert (result.code, result.err.count("\n")) == (1, 1), result
    assert all(word in result.err for word in words), result.err
