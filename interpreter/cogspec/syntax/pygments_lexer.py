"""A Pygments lexer for .cog files, used by the REPL and the report, and registered as a plugin."""

from collections.abc import Iterable

from pygments.lexer import RegexLexer, bygroups, default
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Text, Whitespace

from cogspec.syntax.lexer import KEYWORDS, STATEMENT_WORDS, WORD

_CONSTANTS = {"true", "false", "missing"}
_SPACE = r"[^\S\n]"
_STATEMENT_LOOKAHEAD = rf"(?={_SPACE}*[\w\"({{]|{_SPACE}+-(?![>|])|{_SPACE}*$)"  # unlike `plot -> X`


def _build_alternation(words: Iterable[str]) -> str:
    return rf"(?:{'|'.join(sorted(words))})\b"


class CogLexer(RegexLexer):
    """Most keywords are contextual, so `model` in `d.model` or `P(model)` is a name."""

    name = "cogspec"
    aliases = ["cog", "cogspec"]
    filenames = ["*.cog"]
    mimetypes = ["text/x-cog"]

    tokens = {
        # The state at the start of a statement
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (
                rf"(table)({_SPACE}+)({WORD})({_SPACE}*)(\{{)",
                bygroups(Keyword.Declaration, Whitespace, Name, Whitespace, Punctuation),  # type: ignore[no-untyped-call]
                "rows",
            ),
            (
                _build_alternation({*STATEMENT_WORDS, "return"}) + _STATEMENT_LOOKAHEAD,
                Keyword.Declaration,
                "line",
            ),
            default("line"),
        ],
        "line": [
            (r"\n", Whitespace, "#pop"),
            (r"\{", Punctuation, "#pop"),
            (rf"{_SPACE}+", Whitespace),
            (r"#.*", Comment.Single),
            (r'"[^"\n]*"?', String.Double),
            (r"\.\.", Operator),
            (r"(?:[0-9]+(?:\.[0-9]+)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?", Number),
            (rf"(\.)({WORD})", bygroups(Punctuation, Name.Attribute)),  # type: ignore[no-untyped-call]
            (_build_alternation(_CONSTANTS), Keyword.Constant),
            (_build_alternation(KEYWORDS - _CONSTANTS), Keyword),
            (rf"(?:cases|fixpoint|agent)(?={_SPACE}*\()", Keyword),
            (rf"(?:agent|patient)(?={_SPACE}+\w)", Keyword),
            (rf"(?<=\s)(?:with|over|where|by|shared|given|as)(?={_SPACE}+[\w\"(]|{_SPACE}*$)", Keyword),
            (rf"{WORD}(?=\()", Name.Function),
            (WORD, Name),
            (r"-[>|]|[=!<>]=|[-+*/%^=<>~|]", Operator),
            (r"[()\[\]},:.]", Punctuation),
            (r".", Text),
        ],
        "rows": [
            (r"\}", Punctuation, "#pop"),
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (r",", Punctuation),
            (r'"(?:[^"\n]|"")*"', String.Double),
            (r"[^}#,\n]+", Text),
        ],
    }
