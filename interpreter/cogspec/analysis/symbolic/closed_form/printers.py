"""SymPy's text and LaTeX printers, extended to print conditionals and the names of parameters."""

import re
import unicodedata
from typing import Any

import sympy
from sympy.printing.latex import LatexPrinter, greek_letters_set, latex_escape, tex_greek_dictionary
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.str import StrPrinter

from cogspec.analysis.symbolic.closed_form.to_sympy import CONDITIONAL, INDICATOR, NORMAL_CDF


def format_text(tree: sympy.Basic) -> str:
    """Return `tree` in Python's syntax."""
    return _TextPrinter({"order": "none"}).format_operand(tree)


def format_latex(tree: sympy.Basic) -> str:
    return str(_LatexPrinter({"order": "none", "mul_symbol": r" \, "}).doprint(tree))


class _TextPrinter(StrPrinter):  # type: ignore[misc]
    """Prints Python's operators where SymPy would print `Piecewise`, `Eq`, `Mod` or `&`."""

    def format_operand(self, tree: Any) -> str:
        """Return `tree` without enclosing parentheses."""
        if tree.func == CONDITIONAL:
            test, then, otherwise = tree.args
            return f"{self._print(then)} if {self._print(test)} else {self.format_operand(otherwise)}"
        if tree.func == sympy.Mod:
            return " % ".join(self.parenthesize(operand, PRECEDENCE["Mul"]) for operand in tree.args)
        return str(self._print(tree.args[0] if tree.func == INDICATOR else tree))

    def _print_Function(self, tree: Any) -> str:
        if tree.func in (CONDITIONAL, INDICATOR, sympy.Mod):
            return f"({self.format_operand(tree)})"
        return f"{tree.func.__name__.lower()}({', '.join(map(self.format_operand, tree.args))})"

    _print_LatticeOp = _print_Function  # `Min` and `Max`

    def _print_Relational(self, tree: Any) -> str:
        return f"{self._print(tree.lhs)} {tree.rel_op} {self._print(tree.rhs)}"

    def _print_And(self, tree: Any) -> str:
        return " and ".join(f"({self._print(x)})" if x.func == sympy.Or else self._print(x) for x in tree.args)

    def _print_Or(self, tree: Any) -> str:
        return " or ".join(map(self._print, tree.args))

    def _print_Not(self, tree: Any) -> str:
        return f"not ({self._print(tree.args[0])})"


class _LatexPrinter(LatexPrinter):  # type: ignore[misc]
    def _print_Function(self, tree: Any, exp: str | None = None) -> str:
        if tree.func == CONDITIONAL:
            test, then, otherwise = map(self._print, tree.args)
            rows = rf"{then} & \text{{if }} {test} \\ {otherwise} & \text{{otherwise}}"
            text = rf"\begin{{cases}} {rows} \end{{cases}}"
            text = rf"\left({text}\right)" if self._print_level > 1 else text
        elif tree.func == INDICATOR:
            text = rf"\left[{self._print(tree.args[0])}\right]"  # Iverson bracket
        elif tree.func == NORMAL_CDF:
            text = rf"\Phi\left({self._print(tree.args[0])}\right)"
        else:
            return str(super()._print_Function(tree, exp))
        return f"{text}^{{{exp}}}" if exp else text

    _print_ExpBase = _print_Function  # `e^{x}` would be ambiguous with a parameter named `e`

    def _print_Not(self, tree: Any) -> str:
        return rf"\neg \left({self._print(tree.args[0])}\right)"

    def _print_Symbol(self, symbol: Any) -> str:
        """Print `w_cause` and `w1` with subscripts. SymPy would pass LaTeX commands in a name through."""
        name = symbol.name
        if parts := re.fullmatch(r"([^\W_]+)_(\w+)", name) or re.fullmatch(r"([^\W\d_]+)([0-9]+)", name):
            return f"{_format_word(parts[1])}_{{{_format_word(parts[2])}}}"
        return _format_word(name)


def _format_word(word: str) -> str:
    name = word
    if len(word) == 1 and (letter := re.fullmatch(r"GREEK \w+ LETTER (\w+)", unicodedata.name(word, ""))):
        name = letter[1].replace("LAMDA", "LAMBDA")  # Unicode's spelling
        name = name.capitalize() if word.isupper() else name.lower()
    if name in greek_letters_set and name != "omicron" or tex_greek_dictionary.get(name) == "\\" + name:
        return "\\" + name
    if re.fullmatch("[A-Za-z]|[0-9]+", word):
        return word
    if re.fullmatch("[A-Za-z0-9]+", word):
        return rf"\mathit{{{word}}}"
    escaped = "".join(latex_escape(character) + "{}" * (character in "\\^~") for character in word)
    return rf"\textit{{{escaped}}}"
