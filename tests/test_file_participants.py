"""With one file for each participant, the file identifies the participant. All data are simulated."""

import zipfile

import pytest

import cogspec


@pytest.fixture
def load(tmp_path):
    for name, mean in (("alice", 1), ("bruno", 3)):
        rows = [f"1,{mean + offset},{block}" for offset, block in ((0.1, "A"), (0.1, "A"), (-0.1, "B"), (-0.1, "B"))]
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,y,block", *rows]))

    def load_spec(source, **options):
        return cogspec.loads(f'table d = "*.csv"\nparam m = 0 in -9..9\n{source}', folder=tmp_path, **options)

    return load_spec


def test_pooled_learner_is_reported_to_carry_over_between_files(load):
    spec = load("let guess = m * position(d)\nfit f = d.y ~ normal(guess, 1)\nfit g = d.y ~ normal(m, 1)")
    assert "Add `filename(d)` to `by`" in " ".join(spec.run("f").notes)
    assert not spec.run("g").notes


def test_error_bars_cluster_by_file_and_a_pack_holds_pseudonyms(load, tmp_path):
    spec = load("fit f = d.y ~ normal(m * d.x, 1)\nplot f by x")
    spec.pack(tmp_path / "p.zip")
    with zipfile.ZipFile(tmp_path / "p.zip") as archive:
        assert b"alice" not in archive.read("spec/d.csv")
        archive.extractall(tmp_path / "packed")
    [path] = (tmp_path / "packed/spec").glob("*.cog")
    for plotted in (spec, cogspec.load(path)):
        axes = plotted.plot("f", "x").figure().axes[0]
        [[(_, low), (_, high)]] = axes.containers[-1].lines[2][0].get_segments()
        assert (low, high) == pytest.approx((1, 3))  # the mean is 2, and s/√n of the means 1 and 3 is 1


def test_simulate_keeps_the_file_names_of_a_parent_table(load):
    source = "table t = d where d.block = A\nfit f = t.y ~ normal(m, 1) by filename(d)"
    rows = load(source).simulate("f").rows
    assert [row["at"]["filename(d)"] for row in rows] == ["alice", "alice", "bruno", "bruno"]
    rows = load(source).simulate("f", participants=3).rows
    frame = {name: [row["at"][name] for row in rows] for name in rows[0]["at"]}
    assert len(load(source, tables={"d": frame}).run("f").rows) == 3
