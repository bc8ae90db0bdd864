"""What "Reproduced" means, for new packs and for format-1 packs. The data in `packs/` are simulated."""

import json
import zipfile
from pathlib import Path

import pytest

import cogspec
from cogspec.cli.main import main
from cogspec.reporting.packs.reader import open_pack

FORMAT_1_DIRECTORY = Path(__file__).parent / "packs"

SPEC = """param w = 0.5
param a = 0.5
param b = 0.5
table d { y \n 1 \n 0 \n 0 \n 1 \n 1 }
query tiny = w^100
claim small = w < 1
prove large = w > 0.5
fit f = d.y ~ bernoulli(w)
fit product = d.y ~ bernoulli(a * b)
"""


@pytest.fixture
def pack_path(tmp_path):
    cogspec.loads(SPEC).pack(tmp_path / "new.zip")
    return tmp_path / "new.zip"


@pytest.fixture
def reproduce_edited(tmp_path):
    def reproduce_with_edit(path, result_name, key, transform, row_index=0):
        """Reproduce `path` with `transform` applied to one recorded value. None deletes the key."""
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "edited.zip", "w") as target:
            document = json.loads(source.read("results.json"))
            row = document["results"][result_name][row_index]
            value = row.pop(key, None)
            if transform:
                row[key] = transform(value)
            for name in source.namelist():
                target.writestr(name, json.dumps(document) if name == "results.json" else source.read(name))
        with open_pack(tmp_path / "edited.zip") as pack:
            return pack.reproduce(pack.session, [result_name])

    return reproduce_with_edit


@pytest.mark.parametrize(
    ("name", "key", "transform"),
    [
        ("tiny", "value", lambda value: value * 1.001),
        ("tiny", "value", lambda value: 0.0),
        ("tiny", "value", None),
        ("tiny", "extra", lambda _: None),
        ("small", "holds", lambda _: 1),
        ("large", "counterexample", None),
        ("f", "bic", None),
        ("f", "estimates", lambda _: {}),
        ("f", "estimates", lambda estimates: {"w": estimates["w"] * 1.001}),
    ],
)
def test_relative_change_or_missing_key_is_a_difference(pack_path, reproduce_edited, name, key, transform):
    [difference] = reproduce_edited(pack_path, name, key, transform).differences
    assert difference.startswith(f"{name}: ")


def test_verdict_lists_what_was_not_compared(pack_path, capsys):
    reproduction = cogspec.reproduce(pack_path)
    assert reproduction.ok
    assert all(text in repr(reproduction) for text in ("large: the counterexample", "product: the estimate of a"))
    assert main(["run", str(pack_path), "--only", "tiny"]) == 0
    assert "Not compared:\n  small: it was not run" in capsys.readouterr().out


def test_format_1_pack_without_corrected_results_reproduces():
    reproduction = cogspec.reproduce(FORMAT_1_DIRECTORY / "uncorrected.zip")
    assert reproduction.ok and len(reproduction.results) == 9
    assert not [sentence for sentence in reproduction.corrections if not sentence.startswith("compare")]
    assert "compare: `method`, which format 1 did not record" in reproduction.not_compared


@pytest.mark.parametrize(
    ("pack", "expected_text"),
    [
        ("counts", "linear: n was 3, and is now 300"),
        ("reuse", "reused: free was 0, and is now 3"),
        ("domain", "same: domain was absent"),
        ("optimum", "is now -1032.3199"),  # the maximum over every threshold
        ("nesting", "and is now absent"),
    ],
)
def test_confirmed_correction_is_named_and_reproduces(pack, expected_text, capsys):
    assert main(["run", str(FORMAT_1_DIRECTORY / f"{pack}.zip")]) == 0
    verdict = capsys.readouterr().out.partition("Reproduced, apart from results that were corrected")[2]
    assert expected_text in verdict


@pytest.mark.parametrize(
    ("pack", "name", "key", "transform", "row_index"),
    [
        ("counts", "linear", "n", lambda _: 4, 0),
        ("counts", "linear", "bic", lambda value: value + 1, 0),
        ("counts", "linear", "loglik", lambda value: value - 1, 0),
        ("counts", "linear", "aic", None, 0),
        ("counts", "compare", "bic", lambda value: value + 1, 1),
        ("counts", "compare", "p", lambda value: value / 2, 1),
        ("reuse", "reused", "free", lambda _: 1, 0),
        ("nesting", "compare 2", "chi2", lambda value: value + 1, 1),
        ("optimum", "step", "loglik", lambda value: value - 1, 0),
        ("optimum", "step", "estimates", lambda estimates: estimates | {"a": 0.1}, 0),
        ("uncorrected", "line", "estimates", lambda estimates: estimates | {"a": estimates["a"] + 0.01}, 0),
        ("uncorrected", "tiny", "value", lambda value: 2 * value, 0),
        ("uncorrected", "residual", "value", lambda value: 2 * value, 0),
    ],
)
def test_correction_does_not_mask_other_differences(reproduce_edited, pack, name, key, transform, row_index):
    reproduction = reproduce_edited(FORMAT_1_DIRECTORY / f"{pack}.zip", name, key, transform, row_index)
    assert any(sentence.startswith(name) for sentence in reproduction.differences)
    assert not any("may be the cause" in sentence for sentence in reproduction.differences)


@pytest.mark.parametrize(
    ("pack", "expected_causes"),
    [
        ("numerics", {"is_fair": "`beta`", "growth": "`fixpoint`"}),
        ("labels", {"agreed": "letter case", "unanswered": "is ambiguous"}),
    ],
)
def test_unconfirmable_correction_is_named_as_a_possible_cause(pack, expected_causes):
    reproduction = cogspec.reproduce(FORMAT_1_DIRECTORY / f"{pack}.zip")
    sentences = {sentence.partition(":")[0]: sentence for sentence in reproduction.differences}
    assert sentences.keys() == expected_causes.keys()
    assert all(cause in sentences[name] for name, cause in expected_causes.items())
