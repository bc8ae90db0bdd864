"""The read-evaluate-print loop, at a terminal or from a pipe."""

import io
import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress

from cogspec.cli.commands.base import ExitStatus, Terminated, print_error, print_results
from cogspec.cli.commands.examples import resolve_spec_path
from cogspec.cli.repl.meta_commands import QuitRequested, print_notes, run_meta_command
from cogspec.cli.repl.multiline import split_entries
from cogspec.cli.repl.workspace import Workspace
from cogspec.errors import SpecError
from cogspec.syntax.parser import make_source, parse_entry
lazy from cogspec.cli.repl.prompt import Prompt


def run_repl(file: str | None) -> ExitStatus:
    workspace = Workspace()
    if file is not None:
        workspace.load_file(resolve_spec_path(file))
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    return _run_interactive(workspace) if is_interactive else _run_script(workspace)


def _run_interactive(workspace: Workspace) -> ExitStatus:
    prompt = Prompt(workspace)
    print_notes("cogspec. Enter a statement or an expression. Tab completes; :help explains.")
    was_warned = False
    while True:
        try:
            for entry in _split_pasted_text(prompt.read_entry()):
                _run_entry(entry, workspace)
            was_warned = False
        except KeyboardInterrupt:
            workspace.discard_caches()
            print_notes("\nInterrupted. The model is unchanged.")
        except EOFError, QuitRequested:
            if was_warned or not workspace.has_unsaved_changes:
                return ExitStatus.OK
            print_notes("There are unsaved changes. `:save FILE` keeps them; quit again to discard them.")
            was_warned = True


def _run_script(workspace: Workspace) -> ExitStatus:
    """Run the entries on standard input without prompts, and return the highest exit status."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace")
    status = ExitStatus.OK
    with suppress(QuitRequested):
        for entry in split_entries(sys.stdin):
            status = max(status, _run_entry(entry, workspace))
    for statement in workspace.current.pending:
        print_error(statement.error)
        status = ExitStatus.ERROR
    return status


def _split_pasted_text(text: str) -> Iterable[str]:
    """Split pasted `text` into entries. If it consists only of statements, it is one entry."""
    try:
        parse_entry(make_source("<repl>", text))
    except SpecError:
        return split_entries(text.split("\n"))
    return [text]


def _run_entry(entry: str, workspace: Workspace) -> ExitStatus:
    try:
        if entry.lstrip().startswith(":"):
            return run_meta_command(entry.strip()[1:], workspace)
        results, notes, plots = workspace.evaluate_entry(entry)
        print_notes(*notes)
        status = print_results(results) if results else ExitStatus.OK
        for plot in plots:
            plot.show()
        return status
    except QuitRequested, BrokenPipeError, Terminated:
        raise
    except SystemExit:  # argparse has printed help
        return ExitStatus.OK
    except (SpecError, OSError) as error:
        print_error(error)
    except Exception:  # An internal error must not discard the user's model.
        traceback.print_exc()
        print("This is a bug in cogspec. The model is unchanged.", file=sys.stderr)
    finally:
        sys.stdout.flush()  # A process at the other end of a pipe may be blocked on this output.
    return ExitStatus.ERROR
