"""The entry point: signals, exit codes, and one message for each failure."""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from birchdb.cli.commands import app
from birchdb.cli.terminal import complain
from birchdb.errors import BirchDBError


class _Terminated(KeyboardInterrupt):
    """SIGTERM unwinds as Ctrl-C does, so that the open transaction rolls back."""


def _terminate(number: int, frame: object) -> NoReturn:
    raise _Terminated


def execute(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    import typer

    command = typer.main.get_command(app)
    try:
        with command.make_context("birchdb", list(arguments) or ["--help"]) as context:
            command.invoke(context)
        sys.stdout.flush()
    except typer.Exit as ending:
        return ending.exit_code
    except typer.TyperException as error:
        complain(f"{error.format_message()} (see --help)")
        return 2
    except BrokenPipeError:  # The reader, such as `head`, has all that it wants.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (BirchDBError, OSError) as error:
        complain(str(error))
        return 1
    except MemoryError:
        complain("out of memory; what was committed is kept")
        return 1
    except KeyboardInterrupt as interruption:
        complain("stopped; what was committed is kept, and the same command carries on from there")
        return 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    return 0


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    sys.exit(execute(sys.argv[1:]))
