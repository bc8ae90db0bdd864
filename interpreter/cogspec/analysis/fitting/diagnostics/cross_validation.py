"""Cross-validation: the log likelihood of each row under a fit that did not score it."""

from random import Random

import numpy as np

from cogspec.analysis.fitting.diagnostics.dependencies import Dependencies, ResponseDependence
from cogspec.analysis.fitting.objective import Objective
from cogspec.analysis.fitting.optimization.batches import BatchMapper, BatchOptimizer, split_into_chunks
from cogspec.analysis.fitting.optimization.convergence_errors import make_convergence_error
from cogspec.analysis.fitting.optimization.shared_parameters import find_global_maxima
from cogspec.compiler.elaboration.grouped_reductions import elaborate_grouping
from cogspec.compiler.likelihood import Likelihood
from cogspec.compiler.semantics.design_axes import Grouping
from cogspec.errors import DataError, ResourceLimitError, UnsupportedError, UsageError, format_list, suggest_name
from cogspec.ir.axis_mapping import rank_within_groups
from cogspec.ir.types import Array
from cogspec.syntax import ast
from cogspec.syntax.parser import make_source, parse_expression

_MAX_LEVEL_COUNT = 10_000


def check_no_leakage(likelihood: Likelihood, dependencies: Dependencies, folds: int | str | None) -> None:
    """Raise `SpecError` if a held-out response of `likelihood` would reach its own prediction.

    If `folds` is None, one row is held out at a time, with all its responses.
    """
    statement = likelihood.statement
    match dependencies.response_dependence:
        case _ if likelihood.components and folds:
            cause, hint = "it scores several responses", "Fit each response separately"
        case ResponseDependence.REUSED_ESTIMATES:
            groups = dependencies.reused_estimates.values()
            sources = format_list(sorted({f"`{estimate.fit_name}`" for group in groups for estimate in group}))
            cause = f"it reuses estimates from {sources}, which depend on the responses to be held out"
            hint = "Estimate those parameters in this fit, or from other rows"
        case ResponseDependence.OWN_OR_LATER_ROWS:
            cause = "the prediction for a row depends on that row's response, or on a later row's"
            hint = "Read responses only from earlier rows, or from rows that `where` excludes"
        case ResponseDependence.EARLIER_ROWS if isinstance(folds, str) and (
            (column := _group_by_column(likelihood, folds).name) == dependencies.carry_over_column
        ):
            cause = f"the predictions for one `{column}` depend on the responses of others"
            hint = f"Start the learner afresh for each `{column}`"
        case _:
            return
    message = f"`{statement.name}` can't be cross-validated: {cause}"
    raise UnsupportedError(statement.span, message, f"{hint}. `--only` runs the other fits.")


def compute_held_out_loglik(objective: Objective, folds: int | str, seed: int, map_batches: BatchMapper) -> Array:
    """Return the cross-validated log likelihood of each non-empty group of `objective`.

    `folds` is a number of random folds, or the name of a column that has one fold for each level.
    """
    fold_of_row = (
        _assign_by_column(objective, folds) if isinstance(folds, str) else _assign_at_random(objective, folds, seed)
    )
    responses = objective.likelihood.responses[objective.rows]
    total = np.zeros(np.count_nonzero(objective.row_counts))
    for chunk in split_into_chunks(int(fold_of_row.max()) + 1, objective):
        masks = [fold_of_row == index for index in chunk]
        training = BatchOptimizer(objective, [np.where(mask, np.nan, responses) for mask in masks], map_batches)
        testing = BatchOptimizer(objective, [np.where(mask, responses, np.nan) for mask in masks], map_batches)
        problems = training.create_problems()
        maxima = find_global_maxima(training, problems, seed)
        if not maxima.is_found.all():
            error = make_convergence_error(objective, problems, maxima)
            raise error.replace(message=f"with a fold held out, {error.message}")
        total += testing.compute_unpenalized_loglik(problems, maxima.best).reshape(len(chunk), -1).sum(axis=0)
    return total


def _assign_at_random(objective: Objective, fold_count: int, seed: int) -> Array:
    """Return each row's fold. Folds are stratified by group, and depend only on the rows, the groups and `seed`."""
    statement = objective.likelihood.statement
    if (objective.row_counts == 1).any():
        row = objective.rows[(objective.row_counts == 1)[objective.group_of_row].argmax()]
        cause = f"{statement.table.describe_level(int(row))} is the only one"
        raise DataError(statement.span, f"folds need two rows or more to score in each fit, and {cause}")
    order = np.array(Random(int(seed)).sample(range(len(objective.rows)), len(objective.rows)))
    fold_of_row = np.empty_like(order)
    fold_of_row[order] = rank_within_groups(objective.group_of_row[order]) % fold_count
    return fold_of_row


def _assign_by_column(objective: Objective, column: str) -> Array:
    """Return each row's fold, which is the rank of its level of `column` among the levels fitted with it."""
    statement, levels = objective.likelihood.statement, _group_by_column(objective.likelihood, column)
    levels.reject_missing_keys(objective.rows)
    pair_keys = objective.group_of_row * levels.axis.size + levels.groups.codes[objective.rows]
    pairs, pair_of_row = np.unique(pair_keys, return_inverse=True)
    group_of_pair = pairs // levels.axis.size
    level_counts = np.bincount(group_of_pair)
    shared_names = objective.likelihood.shared_names
    own_names = [name for name in objective.parameter_names if name not in shared_names]
    if shared_names:  # the groups are fitted together, so each fold is one level in all of them
        _, fold_of_pair = np.unique(pairs % levels.axis.size, return_inverse=True)
    else:
        fold_of_pair = rank_within_groups(group_of_pair)
    if (level_counts == 1).any() and own_names or shared_names and not fold_of_pair.any():
        group = int((level_counts == 1).argmax())
        location = f" for {statement.grouping.describe_level(group)}" if statement.grouping else ""
        raise DataError(
            statement.span,
            f"`{statement.name}` can't leave out one `{levels.name}`: no other remains to fit{location}",
            "Name a column that varies within each group, or a number of folds. `--only` runs the other fits."
            + f" A new group needs {format_list(own_names)} to be `shared` too." * bool(shared_names and own_names),
        )
    if (fold_count := fold_of_pair.max() + 1) > _MAX_LEVEL_COUNT:
        message = f"`{levels.name}` has {fold_count:,} levels, and the limit is {_MAX_LEVEL_COUNT:,} folds"
        raise ResourceLimitError(statement.span, message, "Give a number of folds instead.")
    return np.asarray(fold_of_pair[pair_of_row])


def _group_by_column(likelihood: Likelihood, column: str) -> Grouping:
    """Group the fitted table by `column`, which may also be written `d.column` or be `filename(d)`."""
    table, span = likelihood.statement.table, likelihood.statement.span
    key: ast.Expression
    if column == f"filename({table.name})":
        key = parse_expression(make_source("<expression>", column))
    else:
        name = column if table.header.find_index(column) is not None else column.removeprefix(f"{table.name}.")
        if (index := table.header.find_index(name)) is None:
            hint = suggest_name(name, table.header) or f"Its columns are {format_list(table.header, 20)}."
            raise UsageError(
                span, f"`folds` is `{column}`, which is neither an integer nor a column of `{table.name}`", hint
            )
        key = ast.Member(span, ast.Name(span, table.name), ast.Name(span, str(table.header.members[index])))
    return elaborate_grouping(likelihood.model.make_frame(), table, [key])
