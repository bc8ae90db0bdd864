"""The `Command` type and shared helpers. Each command is both `cogspec NAME` and the REPL's `:NAME`."""

import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple
lazy import shutil
lazy import textwrap

from cogspec.errors import replace_control_characters
from cogspec.output.formats import FORMATS, write_results
from cogspec.results import Result
from cogspec.spec import Spec


class ExitStatus(IntEnum):
    OK = 0
    FAILED = 1  # A claim, a proof or a reproduction failed.
    ERROR = 2
    INTERRUPTED = 130  # 128 + SIGINT
    PIPE_CLOSED = 141  # 128 + SIGPIPE


class Terminated(SystemExit):
    """Raised by SIGTERM, so that unwinding stops worker processes and removes temporary files."""

    def __init__(self, status: int) -> None:
        super().__init__(status)
        self.status = status


class Command(NamedTuple):
    summary: str
    add_specific_options: Callable[[ArgumentParser], None]
    action: Callable[[Namespace], ExitStatus]
    reads_spec: bool = True  # If true, it accepts --set, and `action` reads `options.spec`.
    needs_output: bool = False  # If true, `-o` is optional in the REPL.
    open_file: Callable[[str], Spec] | None = None  # for a command whose FILE need not be a spec

    def add_options(self, parser: ArgumentParser) -> None:
        if self.reads_spec:
            add_assignment_option(
                parser, "--set", "NAME=VALUE", "w=0.5", "give a parameter another value, as in w=0.5 or w=1/3"
            )
        self.add_specific_options(parser)

    def execute(self, options: Namespace, get_spec: Callable[[], Spec]) -> ExitStatus:
        if self.reads_spec:
            options.spec = get_spec().at(**dict(options.set)) if options.set else get_spec()
        return self.action(options)


def print_results(results: Sequence[Result], format_name: str = "table") -> ExitStatus:
    write_results(results, format_name)
    return ExitStatus.OK if all(result.ok for result in results) else ExitStatus.FAILED


def print_error(error: Exception) -> None:
    """Print `error` on standard error. Lines wrap at words on a terminal, and are unwrapped elsewhere."""
    lines = str(error).split("\n")
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [
            line if line.startswith(" ") else wrapper.fill(line) for line in lines
        ]  # Source excerpts are indented.
    print(*lines, sep="\n", file=sys.stderr)


def print_written_paths(*paths: Path) -> ExitStatus:
    for path in paths:
        print(replace_control_characters(f"Wrote {path}"))
    return ExitStatus.OK


def add_format_option(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, default="table", help="the output format (default: table)")


def add_assignment_option(parser: ArgumentParser, flag: str, metavar: str, example: str, description: str) -> None:
    """Add the repeatable option `flag`, whose arguments are pairs separated by `=`."""

    def parse_assignment(text: str) -> tuple[str, str]:
        name, _, value = map(str.strip, text.partition("="))
        if not name or not value:
            raise ArgumentTypeError(f"expected {metavar}, as in {example}, but got {text!r}")
        return name, value

    parser.add_argument(
        flag,
        action="append",
        default=[],
        type=parse_assignment,
        metavar=metavar,
        help=f"{description}; may be repeated",
    )
