"""What the user sees besides results: errors, remarks and progress."""

import codecs
import io
import logging
import os
import re
import signal
import sys
from functools import partial
from typing import Any

import click

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_KEYWORD = re.compile(r"(?<= )([a-z_]+)=('[^']*'|\w+)?(?=[ ,;:.]|$)")
# What a shell reports for a program that the signal ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141
_USER_ERRORS = (ValueError, TypeError, OSError, ImportError, MemoryError, OverflowError, NotImplementedError)


def printable(text: str) -> str:
    return _CONTROL.sub(lambda char: ascii(char[0])[1:-1], text)


def ignore_signals_after_commit() -> None:
    """Let the command end as the success that it now is, whatever signal comes."""
    if signal.getsignal(signal.SIGTERM) is signal.default_int_handler:  # It runs as a program of its own.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)


def show(text: str, *, err: bool = False) -> None:
    """Print text as text, whatever control codes a name holds and whatever the terminal can encode."""
    encoding = (sys.stderr if err else sys.stdout).encoding or "utf-8"
    click.echo(printable(text).encode(encoding, "backslashreplace").decode(encoding), err=err)


class LogHandler(logging.Handler):
    """Prints log records on standard error. Those that only ``-v`` shows start with the module that made them."""

    def emit(self, record: logging.LogRecord) -> None:
        source = f"{record.name.removeprefix('fastpart.')}: " if record.levelno < logging.WARNING else ""
        show(source + record.getMessage(), err=True)


def set_up_logging(ctx: click.Context, _option: click.Parameter | None, verbose: bool) -> None:
    """Show warnings, or with ``verbose`` all of fastpart's log, until the command ends."""
    logger = logging.getLogger("fastpart")
    root = ctx.find_root()
    if not any(isinstance(handler, LogHandler) for handler in logger.handlers):
        handler = LogHandler()
        logger.addHandler(handler)
        root.call_on_close(partial(logger.removeHandler, handler))
    if verbose:
        root.call_on_close(partial(logger.setLevel, logger.level))
        logger.setLevel(logging.DEBUG)


class _EscapingOutput(io.RawIOBase):
    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        sys.stdout.buffer.write(printable(self._decoder.decode(bytes(data))).encode())
        return len(data)


def binary_output() -> Any:
    """Return standard output for UTF-8 bytes. A file or a program gets them as they are, and a terminal no control codes."""
    return _EscapingOutput() if sys.stdout.isatty() else sys.stdout.buffer


class Commands(click.Group):
    """Ends each failure that the user can mend with one message and no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # Otherwise Python's last flush complains.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_PIPE_CLOSED)
        except KeyboardInterrupt:
            show("Interrupted.", err=True)
            ctx.exit(_INTERRUPTED)
        except _USER_ERRORS as error:
            show(f"Error: {_format_error(error, self.commands[str(ctx.invoked_subcommand)])}", err=True)
            ctx.exit(1)


def _format_error(error: Exception, command: click.Command) -> str:
    """The library spells options as Python does; say them as this command takes them."""
    import shlex

    from fastpart.errors import AmbiguousKeyError

    if isinstance(error, AmbiguousKeyError):
        flag = "--by" if error.is_key else "--type"
        choices = "".join(f"\n  {flag} {shlex.quote(f'{error.column}:{choice}')}" for choice in error.choices)
        return f"{error.finding}. Say which type it has in the other system:{choices}"
    text = (
        str(error)
        .replace("build the partitioner with unplaced=-1", "use --keep-unplaced")
        .replace("sort_by=[]", "--unsorted")
        .replace("num_buckets=", "-n")
    )
    options = {option.name: option for option in command.params if isinstance(option, click.Option)}

    def respell(match: re.Match[str]) -> str:
        name, value = match[1], (match[2] or "").strip("'").replace("\\\\", "\\")
        if name == "types":
            return f"{'--type' if 'typed' in options else '--by'} COL:{value or 'TYPE'}"
        if (option := options.get(name)) is None:
            return match[0]
        flag = option.secondary_opts[0] if value == "False" else option.opts[-1]
        return f"{flag} {shlex.quote(value)}" if value and not option.is_flag else flag

    return _KEYWORD.sub(respell, text) or type(error).__name__
