"""Tests of `export`, which parse the BIF output and compare it with the gates' equations."""

import os

import numpy as np
import pytest

import cogspec
from cogspec.cli.main import main
from cogspec.data.network_files import read_network


@pytest.fixture
def export_bif(tmp_path):
    def export_and_read(text, **levels):
        cogspec.loads(text).export(tmp_path / "net.bif", **levels)
        return {node.name: node for node in read_network(tmp_path / "net.bif", None)}

    return export_and_read


def get_probabilities(node, *parents):
    """Return the probabilities of the last state of `node`, with axes in the order of `parents`."""
    assert sorted(node.parents) == sorted(parents)
    return node.table[..., -1].transpose([node.parents.index(parent) for parent in parents])


def test_gate_exports_as_probability_table(export_bif):
    network = export_bif("""
        agency(rate: 0.2, agent: 0.9, patient: 0.1)
        var C ~ bernoulli(0.5)
        var Q ~ bernoulli(0.5)
        var E ~ noisy_or(0.3)
        agent C -> patient E : 0.8
        Q -| E : 0.6
    """)
    c, f, q = np.indices((2, 2, 2))
    expected = (1 - 0.6 * q) * (1 - 0.7 * (1 - 0.8 * c * (1 - 0.9 * f)))
    assert get_probabilities(network["E"], "C", "F_C", "Q") == pytest.approx(expected, abs=1e-15)
    assert network["F_C"].table.tolist() == [0.8, 0.2]


def test_auxiliary_variables_are_marginalized(export_bif):
    network = export_bif("var X[i in 1..9] ~ bernoulli(0.5)\nvar Y ~ bernoulli(count(X[i] for i in 1..9) / 10)")
    assert len(network) == 10
    table = get_probabilities(network["Y"], *(f"X_{i}" for i in range(1, 10)))
    assert table == pytest.approx(np.indices([2] * 9).sum(0) / 10)


def test_noisy_copy_exports_all_states(export_bif):
    network = export_bif("var C ~ uniform({a, b, c})\nvar E ~ noisy_copy(a: 0.2, b: 0.3, c: 0.5)\nC -> E : 0.6")
    assert network["E"].table == pytest.approx(0.6 * np.eye(3) + 0.4 * np.array([0.2, 0.3, 0.5]))


def test_exported_example_preserves_posterior(tmp_path, capsys):
    output_path = tmp_path / "net.bif"
    assert main(["export", "agents_2", "-o", str(output_path), "--at", "role=sender", "--set", "w=0.5"]) == 0
    effect_probability = 1 - 0.67 * (1 - 0.5 * np.array([1, 0.1]))  # without and with the hidden failure
    weights = np.array([0.75, 0.25]) * (1 - effect_probability) ** 2
    answer = cogspec.loads('use "net.bif"', folder=tmp_path).ask("P(E_3 | C, not E_1, not E_2)")
    assert answer.values[-1] == pytest.approx(weights @ effect_probability / weights.sum())


def test_table_row_selects_exported_condition(export_bif):
    text = "factor k in 1..3\ntable d {\n name, k\n low, 1\n high, 3\n}\nvar X ~ bernoulli(k / 10)"
    assert export_bif(text, d="high")["X"].table[1] == pytest.approx(0.3)


def test_names_become_distinct_bif_identifiers(export_bif):
    network = export_bif("""
        var ρ ~ categorical("polar bear": 0.2, "<5": 0.3, ">5": 0.1, "default": 0.4)
        var rho ~ uniform(-1..1)
        var only ~ uniform({x})
    """)
    assert {name: node.states for name, node in network.items()} == {
        "rho_": ("polar_bear", "lt_5", "gt_5", "_default"),
        "rho": ("minus_1", "0", "1"),
        "only": ("x", "never"),
    }
    assert network["only"].table.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("factor k in 1..2\nvar X ~ bernoulli(k / 3)", "`X` depends on `k`(.|\n)*--at k=1"),
        ("factor k in 1..2\nvar X[i in 1..k] ~ bernoulli(0.5)", "structure depends on `k`"),
        ("var w ~ beta(1, 1)", "`w` is continuous"),
        ("var A ~ noisy_or(0.1)\nvar B ~ noisy_or(0.1)\nA -> B : 1\nB -> A : 1", "no cycle"),
        ("var X[i in 1..60] ~ bernoulli(0.5)\nvar E ~ noisy_or(0)\nX -> E : 0.5", "`E` has 60 parents"),
        ("var X ~ bernoulli(0.5)\nvar E ~ additive(0.5)\nX -> E : 0.7", "add up to 1.2"),
        ("query q = 1", "no network"),
    ],
)
def test_unrepresentable_network_is_rejected(tmp_path, text, message):
    with pytest.raises(cogspec.SpecError, match=message):
        cogspec.loads(text).export(tmp_path / "net.bif")
    assert not list(tmp_path.iterdir())


def test_export_does_not_overwrite_input_network(export_bif, tmp_path):
    export_bif("var X ~ bernoulli(0.5)")
    with pytest.raises(cogspec.SpecError, match="a file that the spec reads"):
        cogspec.loads('use "net.bif"', folder=tmp_path).export(tmp_path / "net.bif")


@pytest.mark.parametrize(
    ("name", "signature"), [("a.dot", b"digraph"), ("a.SVG", b"<?xml"), ("a.png", b"\x89PNG"), ("a.pdf", b"%PDF")]
)
def test_image_formats_export_without_warnings(tmp_path, capfd, name, signature):
    assert main(["export", "agents_2", "-o", str(tmp_path / name)]) == 0
    assert (tmp_path / name).read_bytes().startswith(signature)
    assert not capfd.readouterr().err


def test_failed_write_preserves_file_and_removes_temporary(tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "net.bif").write_text("old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(cogspec.SpecError, match="No space left"):
        cogspec.loads("var X ~ bernoulli(0.5)").export(tmp_path / "net.bif")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
