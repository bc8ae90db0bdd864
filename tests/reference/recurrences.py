"""Random specs of recurrences. Each is also a Python program of memoized functions, which is the reference."""

import math
import random
from collections import namedtuple
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

PARAMETERS = {"a": 0.3137, "b": 0.6219}
LEVELS = (1, 2, 3)
Environment = namedtuple("Environment", "a b k rows")  # `rows` has the cells x and cue of each row of the table

_PRELUDE = """
factor k in {1, 2, 3}
let x[t in 1..size(d)] = rows(d)[t].x
let cue[t in 1..size(d)] = rows(d)[t].cue
def blend(old, new, rate) = old + rate * (new - old)
def posterior(prior, rate) {
  var H ~ bernoulli(0.1 + 0.8 * prior)
  var D ~ bernoulli(if H then 0.1 + 0.8 * rate else 0.3)
  return P(H | D)
}
def smooth(start, rate) {
  let u[s in 0..4] = if s = 0 then start else (u[s - 1] + rate) / 2
  return u[4]
}
when k = 1 { let gain = a }
when k > 1 { let gain = b / k }
"""
# Each template maps values in [0, 1] to a value in [0, 1]. The second form is Python, where it differs.
_TEMPLATES = [
    ("({0} * {1})", None),
    ("(1 - {0})", None),
    ("(({0} + {1}) / 2)", None),
    ("({0} / (1 + {1}))", None),
    ("({0})^2", "({0})**2"),
    ("((0.1 + 0.9 * {0})^{1})", "((0.1 + 0.9 * {0})**{1})"),
    ("exp(-{0})", None),
    ("log(1 + {0})", None),
    ("sqrt(0.1 + 0.9 * {0})", None),
    ("logistic({0} - {1})", None),
    ("abs({0} - 0.4371)", None),
    ("max({0}, 0.2713)", None),
    ("min({0}, 0.7129)", None),
    ("blend({0}, {1}, {2})", None),
    ("blend({0}, {1}, {2})", None),
    ("posterior({0}, {1})", None),
    ("smooth({0}, {1})", None),
    ("(if {0} > 0.4517 then {1} else {2})", "({1} if {0} > 0.4517 else {2})"),
    ("(if t % 3 = 1 then {0} else {1})", "({0} if t % 3 == 1 else {1})"),
    ("(if k = 2 then {0} else {1})", "({0} if env.k == 2 else {1})"),
    ("mean({0} * j / 3 for j in 1..3)", "({0} * 2 / 3)"),
    ("cases(t % 3) {{\n0: {0}\n1: a\nelse: {1}\n}}", "({0} if t % 3 == 0 else env.a if t % 3 == 1 else {1})"),
    ("fixpoint(z = 0, (z + {0}) / 3)", "({0} / 2)"),
]
_FAULTS = [
    ("({0} / (t - 3)^2)", "({0} / (t - 3)**2)"),
    ("sqrt({0} - 0.1731)", None),
    ('(if {0} > 0.7177 then error("too large") else 0.5)', "(require(not {0} > 0.7177) and 0.5)"),
    ("({0} * x[t + 2])", "({0} * x(env, t + 2))"),
]


class Term(NamedTuple):
    text: str
    python: str


class Plate(NamedTuple):
    name: str
    kind: str  # "real", "integer" or "label"
    first_time: int
    width: int  # the size of the second index, or 0 without one
    is_time_last: bool


@dataclass
class RecurrenceSpec:
    seed: int
    declarations: str
    query: Term
    program: str
    rows: tuple  # of subject, x, cue and y
    prediction: Term  # for the row `t` of the table

    @property
    def text(self):
        return f"{self.declarations}\nquery q = {self.query.text}\n"

    @cached_property
    def _namespace(self):
        exec(self.program, namespace := dict(_FUNCTIONS))
        return namespace

    def compute_value(self, term, rows, t=None, k=1, **point):
        """Return `term` for a table of `rows`, at time `t`, level `k` and the parameters `point`, or NaN."""
        env = Environment(**PARAMETERS | point, k=k, rows=tuple(row[1:3] for row in rows))
        try:
            return eval(term.python, self._namespace | {"env": env, "t": t})
        except ValueError, ZeroDivisionError:
            return math.nan


def generate_recurrence_spec(seed):
    return _RecurrenceGenerator(seed).make_spec()


class _RecurrenceGenerator:
    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        rng = self.rng
        self.is_backward = rng.random() < 0.25
        self.max_lag = rng.choice([1, 1, 1, 2, 3])
        self.fault = rng.choice([*_FAULTS, "missing"]) if rng.random() < 0.2 else None
        width = rng.choice([1, 2, 3, 3, 17])
        self.plates = [
            Plate(f"v{index}", kind, rng.choice([0, 0, 1]), rng.choice([0, width]), rng.random() < 0.3)
            for index, kind in enumerate(["real", *rng.choices(["real", "integer", "label"], [8, 1, 1], k=2)])
        ][: rng.choice([1, 1, 2, 3])]

    def make_spec(self):
        rng = self.rng
        rows = [
            [subject, rng.randint(1, 99) / 100, rng.randint(1, 3), rng.randint(1, 99) / 100]
            for subject in range(rng.randint(1, 3))
            for _ in range(rng.choice([4, 5, 7, 18] if subject == 0 else [4, 6]))
        ]
        if self.fault == "missing":
            rng.choice(rows)[1] = None
        table = "\n".join(", ".join("NA" if cell is None else str(cell) for cell in row) for row in rows)
        definitions = [self.make_definition(plate) for plate in self.plates]
        declarations = [
            *(f"param {name} = {value}" for name, value in PARAMETERS.items()),
            f"table d {{\nsubject, x, cue, y\n{table}\n}}{_PRELUDE}set moods = {{calm, wary}}",
            *(definition.text for definition in definitions),
        ]
        query, extra_declarations = self.make_query()
        prediction = self.make_read(self.plates[0], Term("position(d)", "t"), Term("1", "1"))
        program = "\n".join(definition.python for definition in definitions)
        text = "\n".join([*declarations, *extra_declarations])
        return RecurrenceSpec(self.seed, text, query, program, tuple(map(tuple, rows)), prediction)

    def make_query(self):
        """Return the query, and the declarations that it needs."""
        times = [Term("size(d)", "len(env.rows)"), Term("1", "1"), Term("3", "3"), Term("k + 1", "env.k + 1")]
        first, second = (
            self.make_read(plate, self.rng.choice(times), Term("1", "1"))
            for plate in (self.plates[0], self.rng.choice(self.plates))
        )
        each = self.make_read(self.plates[0], Term("t", "t"), Term("1", "1"))
        template = self.rng.choice(
            [
                ("{0}", None),
                ("{0} + {1}", None),
                ("mean({2} for t in 1..size(d))", "sum({2} for t in range(1, len(env.rows) + 1)) / len(env.rows)"),
                ("({0} with a = 0.2113) + {1}", "(lambda env: {0})(env._replace(a=0.2113)) + {1}"),
                ("({0} with a = b, k = 2) * {1}", "(lambda env: {0})(env._replace(a=env.b, k=2)) * {1}"),
                ("mean({0} over k)", "sum((lambda env: {0})(env._replace(k=k)) for k in (1, 2, 3)) / 3"),
                ("P(Y[2] and not Y[4])", "(lambda t: {2})(2) * (1 - (lambda t: {2})(4))"),
            ]
        )
        variables = [f"var Y[t in 1..size(d)] ~ bernoulli({each.text})"] * template[0].startswith("P(")
        return _fill_template(template, first, second, each), variables

    def make_definition(self, plate):
        boundary = ("t > size(d) - {0}", "t > len(env.rows) - {0}") if self.is_backward else ("t <= {0}", None)
        is_initial = _fill_template(boundary, Term(*[str(self.max_lag)] * 2))
        previous = self.make_lagged_read(plate, plate, is_raw=True)
        step = self.make_term(plate, self.rng.choice([1, 2, 2, 3]))
        if plate.kind == "integer":
            initial = Term("1", "1")
            body = _fill_template(("min({0} + ({1} > 0.4517), 3)", None), previous, step)
        elif plate.kind == "label":
            initial = Term("calm", "'calm'")
            body = _fill_template(
                ("(if {1} > 0.4517 then wary else {0})", "('wary' if {1} > 0.4517 else {0})"), previous, step
            )
        else:
            initial, rate = self.make_input(plate, reads_table=False), self.make_input(plate)
            body = _fill_template(("blend({0}, {1}, 0.1 + 0.8 * {2})", None), previous, step, rate)
        binders = [f"t in {plate.first_time}..size(d)", *[f"c in 1..{plate.width}"] * bool(plate.width)]
        binders = ", ".join(binders[:: -1 if plate.is_time_last else 1])
        return Term(
            f"let {plate.name}[{binders}] = if {is_initial.text} then {initial.text} else {body.text}",
            f"@cache\ndef {plate.name}(env, t, c=1):\n"
            f"    require({plate.first_time} <= t <= len(env.rows))\n"
            f"    return {initial.python} if {is_initial.python} else {body.python}",
        )

    def make_term(self, owner, depth):
        """Return a value in [0, 1] for the body of the plate `owner`."""
        rng = self.rng
        if depth == 0:
            is_read = rng.random() < 0.55
            return self.make_lagged_read(owner, rng.choice(self.plates)) if is_read else self.make_input(owner)
        template = rng.choice(_TEMPLATES)
        if isinstance(self.fault, tuple) and rng.random() < 0.5:
            template, self.fault = self.fault, None  # one fault for each spec, so that its location is unambiguous
        arity = sum(f"{{{index}}}" in template[0] for index in range(3))
        return _fill_template(template, *(self.make_term(owner, rng.randrange(depth)) for _ in range(arity)))

    def make_input(self, owner, reads_table=True):
        options = [("a", "env.a"), ("b", "env.b")] * 3 + [("0.25", "0.25"), ("(1 / k)", "(1 / env.k)")]
        options += [("gain", "(env.a if env.k == 1 else env.b / env.k)"), ("(1 / (t + 1))", "(1 / (t + 1))")]
        options += [("(1 / c)", "(1 / c)")] * bool(owner.width)
        options += [("x[max(t, 1)]", "x(env, max(t, 1))")] * 4 * reads_table
        return Term(*self.rng.choice(options))

    def make_lagged_read(self, owner, plate, is_raw=False):
        rng = self.rng
        lag = rng.randint(0 if self.plates.index(plate) < self.plates.index(owner) else 1, self.max_lag)
        time = f"t {'+' if self.is_backward else '-'} {lag}"
        if not self.is_backward and rng.random() < 0.03:
            time = "1"  # not a fixed lag, so the recurrence is unrolled
        columns = [("1", "1"), (f"min(k, {plate.width})", f"min(env.k, {plate.width})")]
        columns += [(f"min(cue[max(t, 1)], {plate.width})", f"min(cue(env, max(t, 1)), {plate.width})")]
        columns += [("c", "c")] * 6 * bool(owner.width) + [(f"1 + (c + t) % {plate.width}",) * 2] * bool(owner.width)
        if plate.width and not is_raw and rng.random() < 0.3:
            read = self.make_read(plate, Term(time, time), Term("i", "i"))
            summary = rng.choice(["sum", "prod"])
            return Term(
                f"({summary}({read.text} for i in 1..{plate.width}) / {plate.width})",
                f"({summary}({read.python} for i in range(1, {plate.width + 1})) / {plate.width})",
            )
        return self.make_read(plate, Term(time, time), Term(*rng.choice(columns)), is_raw)

    def make_read(self, plate, time, column, is_raw=False):
        """Return an element of `plate`. Unless `is_raw`, an integer or a label is converted to a value in [0, 1]."""
        indices = [time, column][: 1 + bool(plate.width)]
        subscript = ", ".join(index.text for index in indices[:: -1 if plate.is_time_last else 1])
        read = Term(f"{plate.name}[{subscript}]", f"{plate.name}(env, {', '.join(index.python for index in indices)})")
        if is_raw or plate.kind == "real":
            return read
        if plate.kind == "label":
            return _fill_template(("(if {0} = calm then 0.2 else 0.7)", "(0.2 if {0} == 'calm' else 0.7)"), read)
        return _fill_template(self.rng.choice([("({0} / 3)", None), ("x[{0}]", "x(env, {0})")]), read)


def _fill_template(template, *terms):
    text, python = template
    return Term(text.format(*(term.text for term in terms)), (python or text).format(*(term.python for term in terms)))


def _require_true(condition):
    if not condition:
        raise ValueError
    return True


def _read_cell(env, row, column):
    _require_true(1 <= row <= len(env.rows) and env.rows[row - 1][column] is not None)
    return env.rows[row - 1][column]


def _compute_posterior(prior, rate):
    joint = (0.1 + 0.8 * prior) * (0.1 + 0.8 * rate)
    return joint / (joint + (0.9 - 0.8 * prior) * 0.3)


_FUNCTIONS = {
    **{name: getattr(math, name) for name in ("exp", "log", "sqrt", "prod")},
    "cache": cache,
    "require": _require_true,
    "x": lambda env, row: _read_cell(env, row, 0),
    "cue": lambda env, row: _read_cell(env, row, 1),
    "logistic": lambda x: 1 / (1 + math.exp(-x)),
    "blend": lambda old, new, rate: old + rate * (new - old),
    "posterior": _compute_posterior,
    "smooth": lambda start, rate: rate + (start - rate) / 16,
}
