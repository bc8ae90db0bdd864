"""The `run` command, which runs a spec or a pack once, or a spec after each change."""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from cogspec.cli.commands.base import Command, ExitStatus, add_format_option, print_error, print_results
from cogspec.cli.commands.examples import resolve_spec_path
from cogspec.cli.commands.fit import add_fit_options, configure_spec
from cogspec.data.file_io import read_text
from cogspec.errors import SpecError, UsageError, replace_control_characters
from cogspec.results import Result
from cogspec.spec import Spec
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse
lazy from cogspec.cli.commands.ir_dump import dump_ir
lazy from cogspec.cli.commands.watch import WatchedFiles
lazy from cogspec.reporting.packs.manifest import get_recorded_options
lazy from cogspec.reporting.packs.reader import open_pack
lazy from cogspec.reporting.plotting.chart_builder import make_statement_plot


class _RunCommand(Command):
    """Handles packs and `--watch` before a spec is opened, since a watched spec may fail to load."""

    def execute(self, options: Namespace, get_spec: Callable[[], Spec]) -> ExitStatus:
        file = getattr(options, "file", "")  # The REPL passes no file.
        is_pack = file.lower().endswith(".zip")
        if options.watch and (is_pack or not file):
            raise UsageError(None, "only a spec's file can be watched", "Run `cogspec run FILE.cog --watch`.")
        if options.dump_ir and options.format != "table":
            raise UsageError(None, f"`--dump-ir` prints text, and cannot be combined with `--format {options.format}`")
        if options.watch:
            _watch_spec(resolve_spec_path(file), options)
        return _run_pack(Path(file), options) if is_pack else super().execute(options, get_spec)


def _add_run_options(parser: ArgumentParser) -> None:
    parser.add_argument("--only", action="append", metavar="NAME", help="run only this statement; may be repeated")
    add_format_option(parser)
    parser.add_argument("--watch", action="store_true", help="run again whenever the spec or its data is saved")
    parser.add_argument("--dump-ir", action="store_true", help="print the IR after each pass, instead of the results")
    add_fit_options(parser)


def _run_spec(options: Namespace) -> ExitStatus:
    spec = configure_spec(options)
    if options.dump_ir:
        for index, stage in enumerate(dump_ir(spec.session, options.only)):
            print("\n" * bool(index) + stage)
        return ExitStatus.OK
    return _print_results_and_plots(spec, spec.run_all(options.only), options)


def _print_results_and_plots(spec: Spec, results: dict[str, Result], options: Namespace) -> ExitStatus:
    """Print `results` and, in the `table` format, the plots of `spec`."""
    status = print_results(list(results.values()), options.format)
    for node in spec.statements if options.format == "table" else ():
        if not isinstance(node, ast.Plot):
            continue
        subject = node.subject.text
        if subject in results or not (options.only or subject in spec.outputs):
            plot = make_statement_plot(spec.session, node, results)
            print()
            plot.show()
    return status


def _run_pack(path: Path, options: Namespace) -> ExitStatus:
    with open_pack(path) as pack:
        options.spec = Spec.from_session(pack.session).at(**dict(options.set))
        if options.dump_ir:
            return _run_spec(options)
        spec = configure_spec(options)
        recorded_options = get_recorded_options(pack.session.options)
        is_comparable = not options.set and get_recorded_options(spec.options) == recorded_options
        reproduction = pack.reproduce(spec.session, options.only) if is_comparable else None
        status = _print_results_and_plots(
            spec, reproduction.results if reproduction else spec.run_all(options.only), options
        )
    stream = sys.stdout if options.format == "table" else sys.stderr
    print(end="\n" * (stream is sys.stdout))
    if reproduction is None:
        print("Not compared with the pack's results, as this run has other settings.", file=stream)
        return status
    print(reproduction, file=stream)
    return status if reproduction.ok else ExitStatus.FAILED


def _watch_spec(path: Path, options: Namespace) -> NoReturn:
    while True:
        files = WatchedFiles(path.parent, path)
        if sys.stdout.isatty():
            print(end="\x1b[H\x1b[2J", flush=True)  # clears the screen
        try:
            statements = parse(make_source(str(path), read_text(path, None)))
            options.spec = Spec(statements, files, {}).at(**dict(options.set))
            _run_spec(options)
        except SpecError as error:
            print_error(error)
        sys.stdout.flush()
        print(
            replace_control_characters(f"Ran {path} at {time.strftime('%X')}. Watching; Ctrl-C stops."), file=sys.stderr
        )
        files.wait_for_change()


RUN = _RunCommand("print the results of a spec, or check those of a pack", _add_run_options, _run_spec)
