"""Lark's LALR parser, driven token by token, with AST nodes built as their rules are reduced."""

import os
import sys
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import lark
from lark.parsers.lalr_analysis import Reduce

from cogspec.errors import SizeLimitError, Source, Span
from cogspec.syntax import ast_builder
from cogspec.syntax.ast import Statement
from cogspec.syntax.lexer import END, Token

MAX_STACK_DEPTH = 2000  # operators and operands that await reduction

# Lark binds callbacks once per grammar, so they find the running parser here. It is None during lookahead.
_active_parser: ContextVar[Parser | None] = ContextVar("active_parser")


class Parser:
    """One parse of `source` from the grammar rule `start_rule`."""

    def __init__(self, source: Source, start_rule: str) -> None:
        grammar, self._terminals = _load_grammar()
        self._source = source
        self._parser: Any = grammar.parse_interactive(start=start_rule)  # Lark does not annotate it
        self._stack = self._parser.parser_state.value_stack
        # Lark omits punctuation from a rule's children, so spans come from each stack entry's start offset.
        self._start_offsets: list[int] = []
        self._end_offset = 0
        self.parentheses: dict[Span, Span] = {}

    def parse_tokens(self, tokens: Iterable[Token]) -> Any:
        """Return the tree of `tokens`, which end with `END`, or raise `lark.UnexpectedToken`."""
        with _active_parser.set(self):
            for kind, value, start, end in tokens:
                result = self._parser.feed_token(self._terminals[kind])
                if kind == END:
                    break
                self._stack[-1] = value  # replaces the shared token that Lark has shifted
                if len(self._stack) > MAX_STACK_DEPTH:
                    hint = "Name the subexpressions with `let`, or select among many values with `cases`."
                    raise SizeLimitError(Span(self._source, start, end), "this expression is nested too deeply", hint)
                self._start_offsets.append(start)
                self._end_offset = end
        return result

    def accepts_token(self, kind: str) -> bool:
        """Return whether a token of `kind` can come next. LALR may reduce before rejecting, so try a copy."""
        token = self._terminals[kind]
        action, _ = self._parser.choices().get(token.type, (None, None))
        if action is not Reduce:
            return action is not None
        with _active_parser.set(None), suppress(lark.UnexpectedToken):
            self._parser.copy(deepcopy_values=False).feed_token(token)
            return True
        return False

    def get_completed_statements(self) -> list[Statement]:
        """Return the top-level statements that were reduced before a syntax error."""
        return self._stack[0] if self._stack and isinstance(self._stack[0], list) else []

    def build_node(self, build: Callable[..., Any], children: list[Any]) -> Any:
        """Call `build` with the span and `children` of the rule that Lark has just popped from its stack."""
        depth, offsets = len(self._stack), self._start_offsets
        start = offsets[depth] if depth < len(offsets) else self._end_offset
        offsets[depth:] = [start]
        span = Span(self._source, start, self._end_offset)
        node = build(span, *children)
        if build is ast_builder.build_parenthesized:
            self.parentheses[node.span] = span
        return node


class _Terminals(dict[str, lark.Token]):
    """One shared Lark token for each token kind, because creating a token takes longer than shifting it."""

    def __missing__(self, kind: str) -> lark.Token:
        return self.setdefault(kind, lark.Token(kind, ""))


class _Transformer:
    """Maps each rule or alias `name` of the grammar to `ast_builder.build_<name>`."""

    def __getattr__(self, name: str) -> Callable[[list[Any]], Any]:
        build = getattr(ast_builder, f"build_{name}")
        return lambda children: (parser := _active_parser.get()) and parser.build_node(build, children)


@cache
def _load_grammar() -> tuple[lark.Lark, _Terminals]:
    """Return the Lark instance and its tokens."""
    # importlib.resources would take longer to import than the grammar takes to load.
    [directory, *_] = import_module("cogspec.grammar").__path__
    with open(os.path.join(directory, "cog.lark"), encoding="utf-8") as file:
        text = file.read()
    path = _get_cache_path(text)
    # Lark writes its cache in place, so a new one is renamed to keep concurrent processes from mixing theirs.
    working_path = f"{path}.{os.getpid()}" if path and not os.path.exists(path) else path
    grammar = lark.Lark(
        text,
        parser="lalr",
        lexer="basic",
        start=["spec", "formula"],
        transformer=_Transformer(),
        cache=working_path or False,
    )
    if working_path != path:
        with suppress(OSError):
            os.replace(working_path, path)
    return grammar, _Terminals({term.pattern.value: lark.Token(term.name, "") for term in grammar.terminals})


def _get_cache_path(grammar_text: str) -> str:
    """Return a path in the user's cache directory, or "" if there is none.

    Lark's default is a predictable name in the shared temporary directory, which is unsafe to unpickle.
    """
    root = os.environ.get("XDG_CACHE_HOME", "")
    directory = os.path.join(root if os.path.isabs(root) else os.path.expanduser("~/.cache"), "cogspec")
    version = zlib.crc32(f"{grammar_text}{lark.__version__}{sys.version_info[:2]}".encode())
    if os.path.isabs(directory):
        with suppress(OSError):
            os.makedirs(directory, mode=0o700, exist_ok=True)
            return os.path.join(directory, f"grammar-{version:08x}.pickle")
    return ""
