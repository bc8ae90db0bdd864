"""Random linear-Gaussian specs, and their answers by dense linear algebra over the vector of all noise terms.

Every discrete variable and every threshold is enumerated. A region that thresholds bound is integrated by Genz's
separation of variables on a tensor grid, which shares nothing with the interpreter's method.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from scipy import special, stats

import cogspec

PARAMETERS = {"p": 0.7, "q": 1.3}
_MAX_THRESHOLDS, _MAX_BRANCHES = 3, 300


class Linear(NamedTuple):
    """`offset` plus the sum of coefficient times variable. A coefficient is a number, a parameter or a `Switch`."""

    offset: object
    terms: tuple


class Switch(NamedTuple):
    condition: object  # the name of a Boolean variable, or a `Linear` that is compared with 0
    if_true: object
    if_false: object


class Query(NamedTuple):
    factors: tuple  # of the target: conditions, or one or two `Linear`s with `is_mean`
    is_mean: bool
    equalities: tuple
    conditions: tuple  # pairs of a condition and its state
    interventions: dict
    counterfactuals: dict


class GaussianSpec(NamedTuple):
    variables: dict  # a normal's mean and standard deviation, or a Boolean's probability and None
    queries: list
    text: str


class SkippedQuery(Exception):
    """The reference does not integrate this query's thresholds accurately, or its evidence is degenerate."""


def generate_gaussian_spec(seed):
    rng, variables = random.Random(seed), {}
    is_centred = rng.random() < 0.25  # so that means lie exactly on thresholds

    def list_names(is_normal):
        return [name for name, (_, sd) in variables.items() if (sd is not None) == is_normal]

    def make_condition(threshold_rate):
        if list_names(True) and (rng.random() < threshold_rate or not list_names(False)):
            return make_linear(rng.choice([1, 1, 2]), 0)
        return rng.choice(list_names(False))

    def make_number(low, high, switch_rate):
        if list_names(False) and rng.random() < switch_rate:
            return Switch(make_condition(0.1), make_number(low, high, 0), make_number(low, high, 0))
        return (
            "p"
            if rng.random() < 0.1
            else "q"
            if high > 1 and rng.random() < 0.1
            else round(rng.uniform(low, high), 2) or 0.5
        )

    def make_linear(term_count, switch_rate):
        names = rng.sample(list_names(True), min(term_count, len(list_names(True))))
        return Linear(
            0.0 if is_centred else make_number(-1, 1, switch_rate),
            tuple((make_number(-1.2, 1.2, switch_rate), x) for x in names),
        )

    size = rng.choice([3, 5, 7, 14])
    for index in range(size):
        if index < size - 2 and len(list_names(False)) < 3 and rng.random() < 0.3:
            probability = make_number(0.1, 0.9, 0)
            if variables and rng.random() < 0.7:
                probability = Switch(make_condition(0.5), probability, make_number(0.1, 0.9, 0))
            variables[f"b{index}"] = probability, None
        else:
            variables[f"x{index}"] = make_linear(rng.randint(0, 3), 0.2), make_number(0.4, 2, 0.2)

    def make_setting():
        name = rng.choice(list(variables))
        return {name: round(rng.uniform(-2, 2), 1) if name[0] == "x" else rng.randint(0, 1)}

    def make_query():
        interventions, counterfactuals = (make_setting() if rng.random() < 0.25 else {} for _ in range(2))
        normals = [name for name in list_names(True) if name not in interventions]
        observed = rng.sample(normals, rng.randint(0, len(normals) // 2))
        equalities = [Linear(round(rng.uniform(-2, 2), 1), ((1, name),)) for name in observed]
        equalities += [make_linear(2, 0.2) for _ in range(rng.random() < 0.3)]
        conditions = tuple((make_condition(0.6), rng.randint(0, 1)) for _ in range(rng.choice([0, 0, 1, 2])))
        is_mean, factor_count = rng.random() < 0.5, rng.choice([1, 1, 2])
        factors = [
            make_linear(rng.choice([1, 2, 12]), 0.1) if is_mean else make_condition(0.6) for _ in range(factor_count)
        ]
        return Query(tuple(factors), is_mean, tuple(equalities), conditions, interventions, counterfactuals)

    queries = [make_query() for _ in range(4)]
    lines = [f"param {name} = {value} in 0..{math.ceil(value)}" for name, value in PARAMETERS.items()]
    for name, (first, sd) in variables.items():
        distribution = f"normal({_to_text(first)}, {_to_text(sd)})" if sd else f"bernoulli({_to_text(first)})"
        lines.append(f"var {name} ~ {distribution}")
    lines += [f"query q{index} = {_format_query(query)}" for index, query in enumerate(queries)]
    return GaussianSpec(variables, queries, "\n".join(lines))


def check_gaussian_spec(spec, counts):
    """Compare each query, and its derivative in the parameter `p`, with the reference."""
    loaded = cogspec.loads(spec.text)
    for index, query in enumerate(spec.queries):
        try:
            expected = compute_answer(spec, query, PARAMETERS)
            below, above = (compute_answer(spec, query, {**PARAMETERS, "p": 0.7 + step}) for step in (-1e-5, 1e-5))
        except SkippedQuery:
            counts["skipped"] += 1
            continue
        counts["queries"] += 1
        np.testing.assert_allclose(loaded.run(f"q{index}").values, expected, 1e-7, 1e-8, err_msg=f"q{index}")
        if above != below:
            slope = loaded.function(f"q{index}").gradient(p=0.7)["p"]
            np.testing.assert_allclose(slope, (above - below) / 2e-5, 1e-4, 1e-5, err_msg=f"slope of q{index}")


def _to_text(item):
    if isinstance(item, Switch):
        return f"(if {_format_condition(item.condition)} then {_to_text(item.if_true)} else {_to_text(item.if_false)})"
    if isinstance(item, Linear):
        return f"({' + '.join([_to_text(item.offset), *(f'{_to_text(c)} * {name}' for c, name in item.terms)])})"
    return str(item)


def _format_condition(condition):
    return f"{_to_text(condition)} > 0" if isinstance(condition, Linear) else condition


def _format_query(query):
    evidence = [
        f"{x.terms[0][1]} = {-x.offset}"
        if x.terms[0][0] == 1 and len(x.terms) == 1 and isinstance(x.offset, float)
        else f"{_to_text(x)} = 0"
        for x in query.equalities
    ]
    evidence += [f"{'' if state else 'not '}{_format_condition(condition)}" for condition, state in query.conditions]
    for operator, settings in (("do", query.interventions), ("had", query.counterfactuals)):
        evidence += [f"{operator}({name} = {value})" for name, value in settings.items()]
    given = f" | {', '.join(evidence)}" if evidence else ""
    if query.is_mean:
        return f"expect({' * '.join(map(_to_text, query.factors))}{given})"
    return f"P({', '.join(map(_format_condition, query.factors))}{given})"


class _Branch:
    """One outcome of every discrete choice. A normal quantity is its coefficients on 1 and on each noise term."""

    def __init__(self, choices, parameters, size):
        self.choices, self.arities, self.parameters = choices, [], parameters
        self.identity, self.weight, self.constraints = np.eye(size + 1), 1.0, {}

    def choose_outcome(self, arity):
        self.arities.append(arity)
        return self.choices[len(self.arities) - 1] if len(self.arities) <= len(self.choices) else 0

    def evaluate_item(self, item, world):
        if isinstance(item, Switch):
            return self.evaluate_item(
                item.if_true if self.test_condition(item.condition, world) else item.if_false, world
            )
        if isinstance(item, Linear):
            addends = [self.evaluate_item(coefficient, world) * world[name] for coefficient, name in item.terms]
            return sum(addends, self.evaluate_item(item.offset, world) * self.identity[0])
        return self.parameters.get(item, item)

    def test_condition(self, condition, world):
        if not isinstance(condition, Linear):
            return world[condition]
        key = tuple(self.evaluate_item(condition, world))
        if key not in self.constraints:
            self.constraints[key] = self.choose_outcome(2)
        return self.constraints[key]


def _run_branch(branch, spec, query):
    """Return the weight of the evidence in `branch` and that with the target, or None if it is excluded."""
    actual, twin = {}, {}
    ancestors = _find_ancestors(spec, query)
    for index, (name, (first, sd)) in enumerate(spec.variables.items(), 1):
        if name not in ancestors:
            continue
        worlds = (actual, query.interventions), (twin, query.interventions | query.counterfactuals)
        if sd:
            for world, settings in worlds:
                noise = branch.evaluate_item(sd, world) * branch.identity[index]
                world[name] = (
                    settings[name] * branch.identity[0]
                    if name in settings
                    else branch.evaluate_item(first, world) + noise
                )
            continue
        # Both worlds compare one uniform draw with their probability.
        limits = [
            settings[name] if name in settings else branch.evaluate_item(first, world) for world, settings in worlds
        ]
        cuts = sorted({0, 1, *limits})
        interval = branch.choose_outcome(len(cuts) - 1)
        branch.weight *= cuts[interval + 1] - cuts[interval]
        actual[name], twin[name] = (int(cuts[interval] < limit) for limit in limits)
    if any(branch.test_condition(condition, actual) != state for condition, state in query.conditions):
        return 0, 0
    equations = np.array([branch.evaluate_item(x, actual) for x in query.equalities]).reshape(-1, len(branch.identity))
    if query.is_mean:
        factors = [branch.evaluate_item(factor, twin) for factor in query.factors]
    else:
        factors = [branch.test_condition(factor, twin) * branch.identity[0] for factor in query.factors]
    constraints = [np.array(key) * (2 * state - 1) for key, state in branch.constraints.items()]
    total, joint = _integrate_noise(equations, constraints, [*factors, branch.identity[0]][:2])
    return branch.weight * total, branch.weight * joint


def _find_ancestors(spec, query):
    def list_names(item):
        if isinstance(item, tuple):
            return [name for part in item for name in list_names(part)]
        return [item, *list_names(spec.variables[item])] if item in spec.variables else []

    return set(list_names((query.factors, query.equalities, query.conditions)))


def _integrate_noise(equations, constraints, factors):
    """Return the density of `equations` at 0 times P(`constraints` > 0), and that with the product of `factors`."""
    matrix = equations[:, 1:]
    covariance = matrix @ matrix.T
    if len(matrix) and np.linalg.eigvalsh(covariance)[0] < 1e-4:
        raise SkippedQuery
    density = stats.multivariate_normal.pdf(equations[:, 0], cov=covariance) if len(matrix) else 1
    gain = np.linalg.solve(covariance, matrix).T
    rows = np.array([*constraints, *factors])
    means, loadings = rows[:, 0] - rows[:, 1:] @ gain @ equations[:, 0], rows[:, 1:] - rows[:, 1:] @ gain @ matrix
    is_fixed = [np.abs(loading).max() < 1e-12 for loading in loadings[:-2]] + [False, False]
    if any(mean < 0 for mean in means[is_fixed]):
        return 0, 0
    if any(abs(mean) < 1e-9 for mean in means[is_fixed]):
        raise SkippedQuery
    means, loadings = means[np.logical_not(is_fixed)], loadings[np.logical_not(is_fixed)]
    count = len(means) - 2
    basis, triangle = np.linalg.qr(loadings[:count].T)
    if (
        count > min(_MAX_THRESHOLDS, len(basis))
        or (abs(np.diag(triangle)) < 0.25 * np.linalg.norm(triangle, axis=0)).any()
    ):
        raise SkippedQuery
    points, weights = _build_region_rule(means[:count], triangle)
    slopes = loadings[count:] @ basis
    values = means[count:] + points @ slopes.T
    residual_covariance = loadings[-2] @ loadings[-1] - slopes[0] @ slopes[1]
    return density * weights.sum(), density * weights @ (values[:, 0] * values[:, 1] + residual_covariance)


def _build_region_rule(means, triangle):
    """Return standard normal points z and weights for the region `means + z @ triangle > 0`, by the tanh-sinh rule."""
    grid = np.arange(-3.2, 3.25, 0.1)
    fractions = special.expit(np.pi * np.sinh(grid))
    fraction_weights = 0.1 * np.pi * np.cosh(grid) * fractions * fractions[::-1]
    points, weights = np.zeros((1, 0)), np.ones(1)
    for index, mean in enumerate(means):
        pivot = triangle[index, index]
        mass = special.ndtr((mean + points @ triangle[:index, index]) / abs(pivot))
        column = -np.sign(pivot) * special.ndtri(np.outer(mass, fractions).clip(1e-300, 1 - 1e-16))
        points = np.column_stack([points.repeat(len(grid), 0), column.ravel()])
        weights = np.outer(weights * mass, fraction_weights).ravel()
    return points, weights


def compute_answer(spec, query, parameters):
    totals, pending, branch_count = np.zeros(2), [()], 0
    while pending and (branch_count := branch_count + 1) <= _MAX_BRANCHES:
        branch = _Branch(choices := pending.pop(), parameters, len(spec.variables))
        totals += _run_branch(branch, spec, query)
        for depth, arity in enumerate(branch.arities[len(choices) :]):
            pending += [(*choices, *[0] * depth, outcome) for outcome in range(1, arity)]
    if pending or totals[0] < 1e-30:
        raise SkippedQuery
    return totals[1] / totals[0]
