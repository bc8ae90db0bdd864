"""Tests the matching of letter case, zero-padded identifiers and missing cells. Expected values are row counts."""

import pytest

import cogspec

TRIALS = """
param p = 0.5
factor answer in {yes, no}
table d {
  subject, answer, check, again, y
  08, Yes, passed, YES, 1
  08, no, failed, No, 0
  09, yes, NA, no, 1
  10, YES, Passed, NA, 0
}
table people {
  id, group
  8, old
  9, NA
  10, Old
}
table visits {
  people
  08
  09
  10
}
"""


def evaluate_query(text, expression):
    return cogspec.loads(f"{text}\nquery q = {expression}").run("q").values.tolist()


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("d.answer = yes", 3),
        ('d.answer = "YES"', 3),
        ("d.answer != yes", 1),
        ("d.answer in {yes}", 3),
        ("d.answer not in {yes}", 1),
        ("answer = yes", 3),
        ("cases(d.answer) {\nyes: true\nno: false\n}", 3),
        ("d.again != missing and d.answer = d.again", 2),
        ("d.subject = 9", 1),
        ('d.subject = "09"', 1),
        ("d.subject != 9", 3),
        ("d.subject = 7", 0),
        ("d.subject = position(d) + 6", 3),
        ("d.subject in 1..9", 3),
        ("d.subject in {8, 10}", 3),
        ('d.subject in {"09", "10"}', 2),
        ("d.check != missing and d.check != failed", 2),
        ("d.check = missing or d.check != failed", 3),
        ("d.check in {passed, missing}", 3),
        ("cases(d.check) {\npassed: false\nfailed: false\nmissing: true\n}", 1),
    ],
)
def test_condition_has_the_same_value_inside_and_outside_where(condition, expected):
    assert evaluate_query(TRIALS, f"count({condition} over d)") == [expected]
    assert evaluate_query(TRIALS, f"count(true over d where {condition})") == [expected]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("count(true over d by d.answer)", [3, 1]),
        ("size({row.answer for row in d})", [2]),
        ("size({d.answer, d.again})", [1, 1, 2, 1]),
        ("count(row.answer = yes for row in d)", [3]),
        ("d.y with d = 9", [1]),
        ('people.id with people = "09"', [9]),
        ("count(true over d where d.check = passed)", [2]),
        ("count(true over d where d.check in {passed, failed})", [3]),
        ("count(true over d where d.check = passed or d.y = 1)", [3]),
        ("count(true over d where d.answer = d.again)", [2]),
        ("count(true over visits where people.group = old)", [2]),
        ("count(true over visits where people.group = old and visits.people != 8)", [1]),
        ("mean(d.y over d where d.answer = no) with answer = no", [0]),
        ("mean(d.y over d, answer) with answer = no", [0.5]),
    ],
)
def test_grouping_sets_and_joins_follow_the_matching_rule(expression, expected):
    assert evaluate_query(TRIALS, expression) == expected


@pytest.mark.parametrize(
    "expression",
    [
        "count(d.check = passed over d)",
        "count(d.check in {passed} over d)",
        "count(true over d where d.check != failed)",
        "count(true over d where not d.check = failed)",
        "count(true over d where d.check not in {failed})",
        "count(true over d where (d.check = failed) = false)",
        "count(true over d where if d.check = failed then false else true)",
        "count(true over d by d.check)",
    ],
)
def test_undecided_missing_cell_is_an_error_at_its_row(expression):
    with pytest.raises(cogspec.SpecError, match="`check` of `d` is missing") as caught:
        evaluate_query(TRIALS, expression)
    assert caught.value.span.line == 8


def test_fit_uses_every_spelling_of_a_response():
    spec = cogspec.loads(TRIALS + "fit f = (d.answer = yes) ~ bernoulli(p) where d.subject != 9")
    [row] = spec.run("f").rows
    assert (row["n"], row["estimates"]["p"]) == pytest.approx((3, 2 / 3), abs=1e-5)


@pytest.mark.parametrize("setting", ["mean(d.y over d) with answer = no", "count(true over visits) with people = 8"])
def test_with_does_not_silently_ignore_the_rows_that_set_a_factor(setting):
    with pytest.raises(cogspec.SpecError, match="set it to other values"):
        evaluate_query(TRIALS, setting)


def make_table(*cells):
    return "table d {\nx\n" + "\n".join(cells) + "\n}\n"


def test_spellings_that_the_spec_lists_together_stay_distinct():
    table = make_table("AA", "Aa", "Aa", "aa")
    assert evaluate_query(table + "factor x in {AA, Aa, aa}", "count(d.x = Aa over d)") == [2]
    assert evaluate_query(table + "set genotypes = {AA, aa}", "count(true over d by d.x)") == [1, 2, 1]
    assert evaluate_query(table, "cases(d.x) {\nAA: 2\nAa: 1\naa: 0\n}") == [2, 1, 1, 0]
    sequences = make_table("1", "01", "001", "0", "00") + 'set distinct = {"1", "01"}'
    assert evaluate_query(sequences, "count(true over d by d.x)") == [1] * 5
    assert evaluate_query(sequences, 'd.x = "01"') == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("cells", [("9", "09"), ("1.1", "1.10")])
@pytest.mark.parametrize(
    "expression", ["count(true over d by d.x)", "d.x != FIRST", "d.x in {FIRST}", "size({r.x for r in d})"]
)
def test_identifiers_that_are_equal_only_as_numbers_are_an_error(cells, expression):
    with pytest.raises(cogspec.SpecError, match=f"`{cells[0]}` and `{cells[1]}`") as caught:
        evaluate_query(make_table(*cells, "2"), expression.replace("FIRST", cells[0]))
    assert caught.value.span.line == 4


def test_measurements_may_have_trailing_zeros_and_rounding_error():
    assert evaluate_query(make_table("1.5", "1.50", "3"), "sum(d.x over d where d.x != 3)") == [3]
    table = make_table("0.3", "0.30000000000000004", "1", "1.0")
    assert evaluate_query(table, "count(true over d by d.x)") == [2, 2]


def test_long_identifiers_are_compared_exactly():
    assert evaluate_query(make_table("123456789012345", "123456789012346"), "d.x = 123456789012345") == [1, 0]
