"""The `%%cog` cell magic, which `%load_ext cogspec` adds to IPython and Jupyter."""

from typing import Any

lazy from IPython.display import display

from cogspec.errors import SpecError, UsageError
from cogspec.spec import loads
from cogspec.syntax import ast
lazy from cogspec.reporting.plotting.chart_builder import make_statement_plot


class CellError(SpecError):
    """An error in a cell. IPython prints it without a traceback, and does not run the following cells."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


def register(shell: Any) -> None:
    def run_cell_magic(line: str, cell: str) -> None:
        """Run the cell as a spec. `%%cog NAME` also assigns the `Spec` to the variable `NAME`."""
        try:
            _run_cell(shell, line.strip(), cell)
        except SpecError as error:
            cell_error = CellError(error.span, error.message, error.mend)
            cell_error.diagnostics = error.diagnostics
            raise cell_error from None

    shell.register_magic_function(run_cell_magic, "cell", "cog")


def _run_cell(shell: Any, name: str, cell: str) -> None:
    if name and not name.isidentifier():
        raise UsageError(None, f"`{name}` can't be a Python variable", "Write `%%cog`, or `%%cog model`.")
    spec = loads(f"\n{cell}", name="<cell>")  # The newline makes line numbers match the notebook's.
    results = spec.run_all()
    if name:
        shell.user_ns[name] = spec
    display(*results.values())  # type: ignore[no-untyped-call]
    for statement in spec.statements:
        if isinstance(statement, ast.Plot):
            display(make_statement_plot(spec.session, statement))  # type: ignore[no-untyped-call]
