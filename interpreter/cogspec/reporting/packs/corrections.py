"""Attributes differences from a format-1 pack to the corrections that were made after that format.

A correction is confirmed only if the recorded value is recomputed by the method that it replaced. Where that
method is no longer available, the correction is named as a possible cause and the difference stands.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import numpy as np

from cogspec.compiler.elaboration.declarations import get_design_factor
from cogspec.compiler.lookup import find_declarations
from cogspec.compiler.semantics.cell_matching import find_colliding_keys
from cogspec.compiler.semantics.design_axes import Table
from cogspec.compiler.semantics.scopes import Binding
from cogspec.reporting.packs.result_diff import ABSENT, Comparison, Difference, are_values_close
from cogspec.results import Row
from cogspec.session import Session
from cogspec.syntax import ast
from cogspec.syntax.traversal import find_all_names
lazy from cogspec.analysis.fitting.comparison.model_comparison import compute_chi_square_tail

_TEST_KEYS = ("chi2", "df", "p")
_CRITERIA_KEYS = ("loglik", "n", "free", "aic", "bic")
_FORMAT_1_KEYS = frozenset(
    {"at", "state", "value", "formula", "latex", "holds", "verdict", "counterexample", "estimates"}
    | {"at_bound", "unidentified", "intervals", "held_out", *_CRITERIA_KEYS, *_TEST_KEYS}
)
_DOMAIN_KEYS = frozenset({"domain", "domain_latex"})
_RECOMPUTATION_TOLERANCE = 1e-9

_REINTERPRETED_CELL = re.compile(r"0\d+|\d+,\d+|\[.*\]")  # a padded identifier, or a list

_OPTIMUM = "the optimizer now reaches an optimum at least as high as the recorded one"
_TRIAL_COUNT = "n and BIC now count binomial trials, not rows"
_REUSED_ESTIMATES = "estimates reused through `with` now count as free"
_DOMAIN = "`derive` now states the conditions under which a formula holds"
_RATIO_TEST = "nesting is now checked, and p is bootstrapped where chi-square does not apply"


def is_unrecorded(difference: Difference) -> bool:
    """Return whether `difference` is in a key that format 1 did not have."""
    return difference.recorded is ABSENT and difference.key not in _FORMAT_1_KEYS | _DOMAIN_KEYS


class Corrections:
    """The corrections that apply to `session`, whose format-1 results are `recorded`."""

    def __init__(self, session: Session, recorded: Mapping[str, list[Row]]) -> None:
        self._session, self._recorded = session, recorded
        self._confirm_fit = cache(self._find_fit_corrections)

    def confirm_correction(self, comparison: Comparison, difference: Difference) -> str | None:
        """Return the correction that demonstrably caused `difference`, if there is one."""
        if difference.key in _DOMAIN_KEYS and difference.recorded is ABSENT:
            return _DOMAIN
        try:
            if comparison.result.kind == "fit":
                return self._confirm_fit(comparison.result.name)[difference.row_index].get(difference.key)
            if comparison.result.kind == "compare":
                return self._confirm_comparison(comparison, difference)
        except LookupError, TypeError, ValueError, OverflowError:  # the recorded rows are malformed
            pass
        return None

    def suggest_causes(self, comparison: Comparison, differences: Sequence[Difference]) -> Iterator[str]:
        """Yield each correction that the result is subject to, and that could have caused `differences`."""
        result, keys = comparison.result, {difference.key for difference in differences}
        roots = [row["at"]["fit"] for row in result.rows] if result.kind == "compare" else [result.name]
        names = self._find_dependencies(roots)
        if "beta" in names:
            yield "the quadrature of `beta` variables"
        if "fixpoint" in names:
            yield "the convergence test of `fixpoint`"
        if self._has_reinterpreted_cells(names):
            yield "how missing cells, letter case, padded identifiers and non-data rows are read"
        if keys <= {"intervals", "held_out", "unidentified"} and all(
            difference.recorded is not ABSENT for difference in differences
        ):
            yield "the search that profile intervals, held-out fits and identification use"
        if keys <= set(_TEST_KEYS) and all(difference.recorded is ABSENT for difference in differences):
            yield "the check for nested fits"
        for name in sorted(names - set(roots)):
            if self._session.outputs.get(name) == "fit" and self._has_new_optimum(name):
                yield f"the optimum of `{name}`, whose estimates it uses"

    def _has_new_optimum(self, name: str) -> bool:
        try:
            return any("estimates" in corrections for corrections in self._confirm_fit(name))
        except LookupError, TypeError, ValueError, OverflowError:
            return False

    def _find_fit_corrections(self, name: str) -> list[dict[str, str]]:
        """Map each corrected key to its correction, for each row of the fit `name`."""
        recorded_rows, result = self._recorded[name], self._session.run_statement(name)
        with self._session.use_fits(name) as fits:
            fit = fits.get_fitted_model(name)
            points = np.array(
                [[row["estimates"][key] for key in fit.objective.parameter_names] for row in recorded_rows], float
            )
            if points.shape[0] != len(result.rows):
                raise ValueError("the number of groups differs")
            logliks = fit.optimizer.compute_loglik(fit.problems, points).tolist()
        row_counts = fit.objective.row_counts[fit.problems.groups].tolist()
        row_corrections = []
        for recorded, current, loglik, row_count in zip(recorded_rows, result.rows, logliks, row_counts, strict=True):
            corrections = {}
            if (
                _is_recomputed(recorded["loglik"], loglik)
                and (current["loglik"] >= loglik or are_values_close(loglik, current["loglik"]))
                and not all(
                    are_values_close(recorded["estimates"][key], value) for key, value in current["estimates"].items()
                )
            ):
                keys = ("loglik", "estimates", "at_bound", "unidentified")
                corrections = dict.fromkeys([key for key in keys if key in recorded], _OPTIMUM)
            if recorded["n"] == row_count != current["n"]:
                corrections["n"] = _TRIAL_COUNT
            if recorded["free"] == len(fit.objective.parameter_names) != current["free"]:
                corrections["free"] = _REUSED_ESTIMATES
            inputs = [
                key
                for key in ("n", "free", "loglik")
                if not are_values_close(recorded[key], current[key], _RECOMPUTATION_TOLERANCE)
            ]
            if causes := [corrections[key] for key in inputs if key in corrections]:
                for key, penalty in (("aic", 2), ("bic", math.log(recorded["n"]))):
                    if _is_recomputed(recorded[key], penalty * recorded["free"] - 2 * recorded["loglik"]):
                        corrections[key] = causes[0]
            row_corrections.append(corrections)
        return row_corrections

    def _confirm_comparison(self, comparison: Comparison, difference: Difference) -> str | None:
        """Confirm `difference` by recomputing it from the recorded rows of the compared fits."""
        key, index = difference.key, difference.row_index
        first_name, name = (comparison.result.rows[row_index]["at"]["fit"] for row_index in (0, index))

        def get_total(fit_name: str, total_key: str) -> float:
            return math.fsum(row[total_key] for row in self._recorded[fit_name])

        def find_cause(fit_name: str, corrected_key: str) -> str | None:
            return next(filter(None, (row.get(corrected_key) for row in self._confirm_fit(fit_name))), None)

        if key in _CRITERIA_KEYS:
            return find_cause(name, key) if _is_recomputed(difference.recorded, get_total(name, key)) else None
        if key not in _TEST_KEYS:
            return None
        free_change, loglik_change = (
            get_total(first_name, total_key) - get_total(name, total_key) for total_key in ("free", "loglik")
        )
        df, chi2 = round(abs(free_change)), max(2 * loglik_change * math.copysign(1, free_change), 0.0)
        if not 0 < df <= comparison.result.rows[0]["free"] + comparison.result.rows[index]["free"]:
            return None
        if not _is_recomputed(
            difference.recorded, {"chi2": chi2, "df": df, "p": compute_chi_square_tail(chi2, df)}[key]
        ):
            return None
        if comparison.result.rows[index].get("method") != "chi-square":
            return _RATIO_TEST
        causes = (find_cause(fit, total_key) for fit in (first_name, name) for total_key in ("loglik", "free"))
        return next(filter(None, causes), None)

    def _find_dependencies(self, roots: Sequence[str]) -> set[str]:
        """Return a superset of the names that `roots` read, directly or indirectly, in any module."""
        readers: dict[str, list[ast.Statement]] = {}
        for scope in self._session.model.module_scopes:
            for guarded in scope.statements:
                if isinstance(guarded.node, ast.Edge):
                    for name in find_all_names(guarded.node.effect):
                        readers.setdefault(name.text, []).append(guarded.node)
            for name_text, binding in (*scope.names.items(), *scope.functions.items()):
                assert isinstance(binding, Binding)
                statements = [
                    guarded.node for guarded in binding.statements if isinstance(guarded.node, ast.Declaration)
                ]
                readers.setdefault(name_text, []).extend(statements)
        names, pending = set(), list(roots)
        while pending:
            if (name_text := pending.pop()) not in names:
                names.add(name_text)
                for statement in readers.get(name_text, ()):
                    pending += [name.text for name in find_all_names(statement)]
                    pending += ["fixpoint"] * ("fixpoint" in statement.span.text)
        return names

    def _has_reinterpreted_cells(self, names: set[str]) -> bool:
        """Return whether a table among `names` has a row or a read cell that format 1 took differently."""
        for binding in find_declarations(self._session.model, ast.Table).values():
            table = get_design_factor(self._session.model.make_frame(), binding) if binding.name in names else None
            if isinstance(table, Table):
                if any(segment.skipped for segment in table.data.segments):
                    return True
                for index in table.data.usage.column_indices:
                    texts = set(map(str.strip, table.data.get_row_texts(index)))
                    if (
                        None in table.data.parse_column(index).column[0]
                        or find_colliding_keys(texts)
                        or any(map(_REINTERPRETED_CELL.fullmatch, texts))
                    ):
                        return True
        return False


def _is_recomputed(recorded: object, recomputed: float) -> bool:
    return isinstance(recorded, int | float) and math.isclose(recorded, recomputed, rel_tol=_RECOMPUTATION_TOLERANCE)
