"""Tests of the Python interface. Expected values are derived analytically."""

import inspect
import typing
from pathlib import Path

import pandas
import pytest

import cogspec

LINK = """
param w = 0.8
param b = 0.1
var C ~ bernoulli(0.5)
var E ~ noisy_or(b)
C -> E : w
factor cause in {true, false}
query effect = P(E | C = cause)
claim raises = P(E | C) > P(E)
"""
TWO_SIGNS = """
param p = 0.2
var Ill ~ bernoulli(p)
var Sign[i in 1..2] ~ bernoulli(if Ill then 0.9 else 0.3)
def belief(seen) = P(Ill | seen)
"""


def index_values(result, *keys):
    return {tuple(record.get(key) for key in keys): record["value"] for record in result.records()}


def test_result_converts_to_rows_array_frame_and_text():
    result = cogspec.loads(LINK).run("effect", w=0.5)
    assert result.rows[0] == {"at": {"cause": True}, "value": pytest.approx(0.55)}
    assert result.values == pytest.approx([0.55, 0.1])
    assert result.to_pandas().to_dict("list") == {"cause": [True, False], "value": pytest.approx([0.55, 0.1])}
    assert str(result).split()[-4:] == ["true", "0.5500", "false", "0.1000"]


def test_parameter_overrides_apply_to_one_call():
    spec = cogspec.loads(LINK)
    assert not spec.run("raises", w=0).ok
    assert spec.run_all()["raises"].ok


def test_data_frame_replaces_table_file():
    spec = cogspec.loads('table d = "absent.csv"', tables={"d": pandas.DataFrame({"value": [1, 2]})})
    assert spec.ask("d.value * 2").records() == [{"at.value": 1, "value": 2}, {"at.value": 2, "value": 4}]


def test_unknown_result_name_raises_spec_error():
    with pytest.raises(cogspec.SpecError, match="Did you mean `effect`"):
        cogspec.loads(LINK).run("efect")


def test_manual_documents_every_public_method():
    manual = (Path(__file__).resolve().parent.parent / "docs/python.md").read_text("utf-8")
    internal_names = {"from_session", "locate_errors", "statements", "files", "options", "model"}
    public = {name for name in vars(cogspec.Spec) if not name.startswith("_")} - internal_names
    assert {name for name in public if f"spec.{name}" not in manual} == set()


def test_beliefs_cover_plates_instances_states_and_means():
    spec = cogspec.loads("""
        var rate ~ beta(1, 1)
        var Hit[i in 1..2] ~ bernoulli(rate)
        model die(sides) { var face ~ uniform(1..sides) }
        die dice[n in 1..2](n + 1)
    """)
    assert index_values(spec.beliefs("Hit[1], dice[2].face > 1"), "variable", "state") == pytest.approx(
        {
            ("rate", "mean"): 2 / 3,
            ("Hit[1]", None): 1,
            ("Hit[2]", None): 2 / 3,
            ("dice[1].face", 1): 0.5,
            ("dice[1].face", 2): 0.5,
            ("dice[2].face", 1): 0,
            ("dice[2].face", 2): 0.5,
            ("dice[2].face", 3): 0.5,
        }
    )


def test_beliefs_include_hidden_failures_and_follow_conditions():
    spec = cogspec.loads("""
        factor k in 1..2
        agency(rate: 0.5, agent: 1, patient: 0)
        var C ~ bernoulli(0.5)
        var E ~ noisy_or(0)
        when k = 1 { agent C -> patient E : 0.5 }
        when k = 2 { patient C -> agent E : 0.5 \n var Extra ~ bernoulli(0.3) }
    """)
    marginals = index_values(spec.beliefs("C, not E"), "variable", "k")
    assert [marginals["F_C", 1], marginals["F_C", 2], marginals["Extra", 2]] == pytest.approx([2 / 3, 0.5, 0.3])
    assert ("Extra", 1) not in marginals
    assert index_values(spec.beliefs("C, not E with k = 1"), "variable")["F_C",] == pytest.approx(2 / 3)


@pytest.mark.parametrize("query", ["P(Ill | Sign[1], not Sign[2])", "belief(Sign[1] and not Sign[2])"])
def test_why_removes_each_observation_and_perturbs_each_parameter(query):
    result = cogspec.loads(TWO_SIGNS).why(query)
    assert index_values(result, "change") == pytest.approx(
        {
            ("without not Sign[2]",): 0.18 / (0.18 + 0.24),
            ("without Sign[1]",): 0.02 / (0.02 + 0.56),
            ("p = 0.3",): 0.027 / (0.027 + 0.147),
        }
    )
    assert result.rows[0]["shift"] == pytest.approx(0.18 / 0.42 - 0.018 / 0.186)


def test_why_reports_condition_with_largest_shift():
    rows = {row["at"]["change"]: row for row in cogspec.loads(LINK).why("effect").rows}
    assert (rows["b = 0.2"]["at"]["cause"], rows["b = 0.2"]["shift"]) == (False, pytest.approx(0.1))
    assert (rows["w = 0.9"]["at"]["cause"], rows["w = 0.9"]["shift"]) == (True, pytest.approx(0.09))


@pytest.mark.parametrize("kind", [cogspec.Spec, cogspec.Function, cogspec.Result, cogspec.SpecError])
def test_public_type_hints_resolve(kind):
    methods = [method for name, method in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"]
    assert methods
    for method in methods:
        assert "return" in typing.get_type_hints(method)
