"""The public interface, and the whole pipeline in one place.

text ─parse→ AST ─elaborate→ IR ─infer→ IR without random variables ─execute→ arrays ─label→ results

`Spec.ask` takes one expression through every stage. `session.py` does the same for many statements at once.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any

from cogspec.analysis.fitting.options import Options
from cogspec.analysis.queries import evaluate
from cogspec.compiler.lookup import require_known_name
from cogspec.compiler.model import Model
from cogspec.compiler.semantics.source_loader import SourceLoader
from cogspec.data.file_io import read_text
from cogspec.errors import Span, UnsupportedError
from cogspec.results import Result
from cogspec.session import Parameter, Session
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse, parse_expression
lazy from cogspec.analysis.fitting.fit_simulation import simulate_responses
lazy from cogspec.analysis.fitting.optimal_design import rank_conditions
lazy from cogspec.analysis.fitting.recovery.method import RecoveryMethod
lazy from cogspec.analysis.fitting.recovery.study import run_recovery
lazy from cogspec.analysis.fitting.simulation import tabulate_simulation
lazy from cogspec.analysis.posteriors.draws import Draws
lazy from cogspec.analysis.posteriors.predictive import simulate_posterior
lazy from cogspec.analysis.posteriors.recovery import PosteriorRecovery
lazy from cogspec.analysis.queries.compiled_function import Function
lazy from cogspec.reporting.column_usage import elaborate_outputs, isolate_usage
lazy from cogspec.reporting.diagrams.diagram import Diagram, make_diagram
lazy from cogspec.reporting.diagrams.export import export_network
lazy from cogspec.reporting.explain.marginals import compute_marginals
lazy from cogspec.reporting.explain.sensitivity import compute_sensitivity
lazy from cogspec.reporting.explain.table_summary import describe_tables
lazy from cogspec.reporting.input_files import list_input_paths
lazy from cogspec.reporting.packs import reader
lazy from cogspec.reporting.packs.reproduction import Reproduction
lazy from cogspec.reporting.packs.writer import write_pack
lazy from cogspec.reporting.plotting.chart_builder import build_chart, build_sweep_chart
lazy from cogspec.reporting.plotting.plot import Plot
lazy from cogspec.reporting.plotting.recovery_chart import build_confusion_chart, build_recovery_chart
lazy from cogspec.reporting.report import Report, build_report

__all__ = ["Function", "Parameter", "Spec", "load", "loads", "reproduce"]


def load(path: str | PathLike[str], *, tables: Mapping[str, Any] | None = None) -> Spec:
    """Load the spec file at `path`. `tables` maps table names to pandas or polars frames that replace their rows."""
    path = Path(path)
    return loads(read_text(path, None), name=str(path), folder=path.parent, tables=tables)


def loads(
    text: str, *, name: str = "<spec>", folder: str | PathLike[str] = ".", tables: Mapping[str, Any] | None = None
) -> Spec:
    """Load the spec in `text`. Errors call it `name`, and its paths are relative to the directory `folder`."""
    return Spec.from_session(Session.load_statements(parse(make_source(name, text)), Path(folder), tables))


def reproduce(path: str | PathLike[str]) -> Reproduction:
    """Run the pack at `path`, and compare the results with the recorded ones."""
    return reader.reproduce_pack(Path(path))


class Spec:
    """An immutable model with its output statements. `at` and `using` return modified copies."""

    def __init__(
        self,
        statements: Sequence[ast.Statement],
        files: SourceLoader,
        values: Mapping[str, float],
        options: Options | None = None,
    ) -> None:
        self.session = Session(statements, files, values, options)

    @classmethod
    def from_session(cls, session: Session) -> Spec:
        spec = cls.__new__(cls)
        spec.session = session
        return spec

    @property
    def statements(self) -> tuple[ast.Statement, ...]:
        return self.session.statements

    @property
    def files(self) -> SourceLoader:
        return self.session.files

    @property
    def options(self) -> Options:
        return self.session.options

    @property
    def model(self) -> Model:
        return self.session.model

    @property
    def parameters(self) -> dict[str, Parameter]:
        """The value and bounds of each parameter, by name."""
        return dict(self.session.parameters)

    @property
    def outputs(self) -> dict[str, str]:
        """The name and kind of each output statement, in source order."""
        return dict(self.session.outputs)

    def at(self, /, **values: float | str) -> Spec:
        """Return a copy in which `values` override parameters. A value may be a string, such as "1/3"."""
        return self._with_session(self.session.with_values(values))

    def using(self, **options: Any) -> Spec:
        """Return a copy with other `intervals`, `folds`, `draws`, `seed`, `jobs`, `scheduler` or `progress`."""
        return self._with_session(self.session.with_options(options))

    def run(self, name: str, /, **values: float | str) -> Result:
        """Return the result of the statement `name`, at the parameter `values`."""
        return self.session.with_values(values).run_statement(name)

    def run_all(self, only: Iterable[str] | None = None, /, **values: float | str) -> dict[str, Result]:
        """Return the results of the statements in `only`, by default of all, at the parameter `values`."""
        return self.session.with_values(values).run_statements([only] if isinstance(only, str) else only)

    def ask(self, text: str, /, **values: float | str) -> Result:
        """Evaluate the expression `text` at the parameter `values`."""
        session = self.session.with_values(values)
        tree = parse_expression(make_source("<expression>", text))
        with session.locate_errors(tree.span):
            output = session.elaborate_expression(tree)  # IR, in which each `P` is a deferred query
            return evaluate.run_query(text, output)  # infers, schedules and executes, and labels the rows

    def function(self, name: str) -> Function:
        """Compile the query or expression `name` for batches of parameter values."""
        return self.session.compile_function(name)

    def beliefs(self, evidence: str = "") -> Result:
        """Return every variable's posterior given `evidence`, written as after the bar in `P(... | ...)`."""
        return compute_marginals(self.session, evidence)

    def why(self, query: str) -> Result:
        """Return the sensitivity of `query`, a name or an expression, to each observation and each parameter."""
        return compute_sensitivity(self.session, query)

    def describe(self) -> dict[str, Result]:
        """Return how each table and matrix file was read, by name, with a row for each column."""
        with self.locate_errors(None):
            return describe_tables(self.model)

    def predictions(self, fit: str) -> Result:
        """Return each row that `fit` scores, with its `observed` response and the `predicted` one."""
        return self.session.compute_predictions(fit)

    def draws(self, posterior: str) -> Draws:
        """Return the draws of `posterior` as arrays by parameter name. Its `to_arviz` converts them."""
        require_known_name(posterior, [name for name, kind in self.outputs.items() if kind == "posterior"], "posterior")
        with self.session.use_fits(posterior):
            return Draws(self.session.posteriors.get_posterior(posterior))

    def simulate(self, fit: str, participants: int | None = None, *, all_columns: bool = False) -> Result:
        """Return the table of `fit` with responses sampled from the model. `all_columns` keeps unread columns."""
        session = self.session if all_columns else isolate_usage(self.session)
        with session.use_fits(fit) as fits:
            if session.outputs[fit] == "posterior":
                simulation = simulate_posterior(session.posteriors, fit, participants)
            else:
                simulation = simulate_responses(fits, fit, participants)  # before `elaborate_outputs` sets placeholders
            if not all_columns:
                elaborate_outputs(session)
            return tabulate_simulation(simulation, all_columns)

    def recover(
        self, fit: str, *rivals: str, times: int | None = None, source: str = "bounds", estimates: bool = False
    ) -> dict[str, Result]:
        """Simulate and refit `fit` `times` times: `recovery`, with `rivals` `confusion`, and on request `estimates`.

        `source` is where the true parameters come from: "bounds", "priors" or "estimates".
        """
        with self.session.use_fits(fit, *rivals) as fits:
            names = [fit, *rivals]
            has_posterior = any(self.outputs[name] == "posterior" for name in names)
            method = PosteriorRecovery(self.session.posteriors, names) if has_posterior else RecoveryMethod(fits)
            return run_recovery(method, names, times, source, estimates)

    def plot_recovery(self, result: Result) -> Plot:
        """Plot a `result` of `recover`: `estimates` as recovered against true values, or `confusion` as a matrix."""
        build_chart = build_confusion_chart if result.kind == "confusion" else build_recovery_chart
        return Plot(build_chart(result), list_input_paths(self.session))

    def design(self, fit: str, rival: str) -> Result:
        """Rank the conditions by the information that one response gives to discriminate `fit` from `rival`."""
        with self.session.use_fits(fit, rival) as fits:
            for name in (name for name in (fit, rival) if self.outputs[name] == "posterior"):
                message = f"`design` compares predictions at point estimates, and `{name}` is a posterior"
                raise UnsupportedError(None, message, f"Declare `fit NAME = {name}`, and name that.")
            return rank_conditions(fits, fit, rival)

    def plot(self, name: str, *by: str, predictive: bool = False) -> Plot:
        """Plot the query or fit `name` against the factors `by`, by default those of its `plot` statement.

        `predictive` draws a fit's model from simulations at its estimates, with a 95% band.
        """
        return Plot(build_chart(self.session, name, by, predictive), list_input_paths(self.session))

    def sweep(self, query: str, parameter: str, between: tuple[float, float] | None = None) -> Plot:
        """Plot `query`, a name or an expression, against `parameter` over the range `between`."""
        return Plot(build_sweep_chart(self.session, query, parameter, between), list_input_paths(self.session))

    def diagram(self, /, **levels: str | float) -> Diagram:
        """Return the network diagram, for all conditions or with factors fixed at `levels`."""
        return make_diagram(self.session, levels)

    def export(self, path: str | PathLike[str], /, **levels: str | float) -> None:
        """Write the network, with factors fixed at `levels`, to a .bif, .dot, .svg, .png or .pdf `path`."""
        export_network(self.session, Path(path), levels)

    def report(self, *, all_columns: bool = False, include: Iterable[str | PathLike[str]] = ()) -> Report:
        """Return a self-contained HTML report. `all_columns` and `include` are as for `pack`."""
        return build_report(self.session, all_columns, include)

    def pack(
        self, path: str | PathLike[str], *, all_columns: bool = False, include: Iterable[str | PathLike[str]] = ()
    ) -> dict[str, int]:
        """Write a zip of the spec, its data and its results to `path`, and return the size of each entry.

        `all_columns` keeps the columns that the spec does not read. `include` lists files or directories
        that may be embedded although they are hidden, or outside the spec's directory and the current one.
        """
        return write_pack(self.session, Path(path), all_columns, include)

    def locate_errors(self, span: Span | None) -> AbstractContextManager[None]:
        """Return a context for evaluating the statement at `span`, to which library errors are relocated."""
        return self.session.locate_errors(span)

    def _with_session(self, session: Session) -> Spec:
        return self if session is self.session else Spec.from_session(session)
