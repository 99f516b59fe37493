"""The `loadstone` command: finding a subcommand, and telling its errors."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import click

from loadstone import LoadstoneError, __version__, _kernels
from loadstone._cli.output import complain
from loadstone._errors import io_error
from loadstone._secrets import hide_secrets, public

# Each is a module here with a `command`, imported only when it is run or listed.
COMMANDS = (
    "ls",
    "show",
    "stats",
    "history",
    "convert",
    "merge",
    "diff",
    "match",
    "verify",
    "scan",
    "fetch",
)
_ARGUMENTS = "loadstone.arguments"


@contextlib.contextmanager
def _without_secrets(arguments: list[str]) -> Iterator[None]:
    """click quotes an argument that it cannot place, which may be a URL with a password."""
    try:
        yield
    except click.UsageError as error:
        if not any(":/" in argument for argument in arguments):
            raise
        message = error.format_message()
        for argument in filter(lambda argument: ":/" in argument, arguments):
            message = message.replace(argument, public(argument))
        raise click.UsageError(hide_secrets(message), error.ctx) from None


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"{__package__}.{cmd_name}").command
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS] = list(args)
        with _without_secrets(args.copy()):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings(), _without_secrets(ctx.meta[_ARGUMENTS]):
            warnings.showwarning = lambda message, *_, **__: complain(str(message), "warning")
            try:
                return super().invoke(ctx)
            except LoadstoneError as error:
                complain(str(error))
                ctx.exit(2)
            except BrokenPipeError:
                ctx.exit(141)  # as if ended by SIGPIPE; click's 1 would mean a difference
            except OSError as error:
                complain(str(io_error(error.filename or "standard output", "use it", error)))
                ctx.exit(2)
            except MemoryError:
                complain("there is not enough memory. Free some, or select a part.")
                ctx.exit(2)
            except KeyboardInterrupt:
                complain("interrupted.")
                ctx.exit(130)


def _kernels_line() -> str:
    if _kernels.enabled():
        return f"kernels: native ({_kernels.in_use()})"
    if len(_kernels.available()) > 1:
        return "kernels: NumPy, as LOADSTONE_KERNELS asks"
    return "kernels: NumPy, which is slower. Reinstall with a C compiler to build the native ones."


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(
    __version__, prog_name="loadstone", message=f"%(prog)s, version %(version)s\n{_kernels_line()}"
)
def cli() -> None:
    """Look inside model checkpoints and convert them, with no framework and no code run."""


def main() -> None:
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell
            setattr(sys, name, io.StringIO())
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    if threading.current_thread() is threading.main_thread():  # so that partial files are removed
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Products use one BLAS thread each. The others would only spin beside ours as they start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    try:
        cli(prog_name="loadstone")
    finally:
        gc.freeze()  # or the interpreter searches every object as it exits
        try:
            sys.stdout.flush()
        except OSError:  # already told; Python would try again at exit, and change the status
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
