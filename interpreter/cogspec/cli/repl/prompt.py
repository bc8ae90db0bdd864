"""The REPL's line editor, with history, highlighting, completion and multi-line entries."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import has_focus
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.lexers import PygmentsLexer
from prompt_toolkit.styles import Style

from cogspec.cli.repl.completion import find_completions
from cogspec.cli.repl.multiline import needs_continuation
from cogspec.cli.repl.workspace import Workspace
from cogspec.syntax.pygments_lexer import CogLexer

# ANSI colours follow the terminal's theme, and match those of `:list`.
_STYLE = {
    "prompt": "bold",
    "pygments.keyword": "ansibrightblue",
    "pygments.name.function": "ansibrightgreen",
    "pygments.literal.number": "ansibrightblue",
    "pygments.literal.string": "ansiyellow",
    "pygments.comment": "ansibrightblack",
}


class Prompt:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        key_bindings = KeyBindings()
        key_bindings.add("enter", filter=has_focus("DEFAULT_BUFFER"))(_handle_enter)
        self._session = PromptSession[str](
            [("class:prompt", "cog> ")],
            multiline=True,
            prompt_continuation="...> ",
            key_bindings=key_bindings,
            history=_open_history(),
            completer=_Completer(workspace),
            complete_while_typing=False,
            lexer=PygmentsLexer(CogLexer),
            style=Style.from_dict(_STYLE),
            include_default_pygments_style=False,
        )

    def read_entry(self) -> str:
        """Read one entry. Ctrl-C discards the input, and Ctrl-D raises `EOFError`."""
        pending_count = len(self._workspace.current.pending)
        with suppress(KeyboardInterrupt):
            return self._session.prompt(rprompt=f"{pending_count} waiting" if pending_count else "")
        return ""


def _open_history() -> History:
    """Open the history file. A new file has mode 0600, since entries may contain participant data."""
    path = Path.home() / ".cogspec_history"
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))
    except OSError:
        return InMemoryHistory()
    return FileHistory(path)


def _handle_enter(event: KeyPressEvent) -> None:
    """Submit or continue the entry. Two empty lines submit it even if a bracket is open."""
    buffer = event.current_buffer
    if buffer.complete_state and buffer.complete_state.current_completion:
        buffer.complete_state = None
    elif needs_continuation(buffer.text) and not buffer.text.replace(" ", "").endswith("\n\n"):
        buffer.newline()
    else:
        buffer.validate_and_handle()


class _Completer(Completer):
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        prefix, candidates = find_completions(self._workspace.current.spec, document.current_line_before_cursor)
        return (Completion(candidate, -len(prefix)) for candidate in candidates)
