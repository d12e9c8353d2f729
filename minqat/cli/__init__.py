"""The `minqat` command. Results go to standard output, and progress and warnings to standard error."""

import errno
import io
import logging
import os
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from minqat import __version__
from minqat.cli.compress import compress
from minqat.cli.console import LogToConsole, say, show
from minqat.cli.export import export
from minqat.cli.forecast import demo, evaluate, predict, report, train
from minqat.cli.inspect import inspect
from minqat.cli.oracle import check, vectors
from minqat.cli.quantize import quantize
from minqat.core.errors import MinqatError

app = typer.Typer(
    help="Quantization-aware training in NumPy and Numba.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS: list[Callable[..., None]] = [
    compress,
    demo,
    train,
    predict,
    evaluate,
    export,
    quantize,
    inspect,
    report,
    vectors,
    check,
]
for command in COMMANDS:
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        show(f"minqat {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    log = logging.getLogger("minqat")
    log.handlers, log.level = [LogToConsole()], logging.INFO
    if isinstance(sys.stdout, io.TextIOWrapper):  # a console that is not UTF-8 shows an escape, as standard error does
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="minqat")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG) or error.filename:
            raise
        say(f"Error: Cannot write the output: {error.strerror}.")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would try again as it ends
        raise SystemExit(2) from None
    except MinqatError as error:
        say(f"Error: {error}")
        raise SystemExit(2) from None
    except MemoryError as error:
        say(f"Error: Out of memory. {error}")
        raise SystemExit(2) from None
