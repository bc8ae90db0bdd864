"""Tests of writing packs and of running intact, edited or corrupt ones. COGSPEC_FUZZ sets the number of mutants."""

import json
import os
import random
import shutil
import unicodedata
import zipfile
from pathlib import Path

import pandas
import pytest

import cogspec
from cogspec.cli.main import main

MUTANT_COUNT = int(os.environ.get("COGSPEC_FUZZ", 300))
VERSION_1 = Path(__file__).parent / "packs" / "version_1.zip"
MANIFEST = "cogspec-pack.json"

FILES = {
    "study/models/m.cog": '# A comment\nuse "parts/coin.cog"\ntable d = "../data/d.csv"\n'
    "query q = P(X) * d.n\nfit f = d.y ~ binomial(d.n, w)\n",
    "study/models/parts/coin.cog": 'param w = 0.25\ntable e = "e.csv"\nvar X ~ bernoulli(w * mean(e.x over e))\n',
    "study/models/parts/e.csv": "x\n1\n",
    "study/data/d.csv": "n,y\n4,1\n6,2\n",
    "study/data/private.csv": "name\nsomeone\n",
}


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    return lambda *arguments: (main(arguments), *capsys.readouterr())


@pytest.fixture
def contents(run_cli):
    assert run_cli("pack", "study/models/m.cog", "-o", "p.zip")[0] == 0
    with zipfile.ZipFile("p.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def rewrite_archive(contents, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("p.zip", "w", method) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


def test_pack_lists_entries_and_reproduces_without_original_files(run_cli):
    status, stdout, _ = run_cli(
        "pack", "study/models/m.cog", "-o", "p.zip", "--set", "w=0.5", "--seed", "3", "--intervals"
    )
    with zipfile.ZipFile("p.zip") as archive:
        names = archive.namelist()
    assert status == 0 and all(name in stdout for name in names) and "Check that you may share" in stdout
    assert set(names) == {MANIFEST, "results.json"} | {
        name.replace("study", "spec").replace("models", "folder") for name in FILES if "private" not in name
    }
    shutil.rmtree("study")
    status, stdout, _ = run_cli("run", "p.zip")
    assert status == 0 and "Reproduced" in stdout
    status, stdout, stderr = run_cli("run", "p.zip", "--format", "json")
    results = json.loads(stdout)["results"]
    assert [row["value"] for row in results["q"]] == [2, 3] and "intervals" in results["f"][0]
    assert "Reproduced" in stderr


def test_extracted_pack_runs_and_keeps_comments(contents):
    shutil.unpack_archive("p.zip", "elsewhere")
    assert contents["spec/folder/m.cog"].startswith(b"# A comment")
    assert cogspec.load("elsewhere/spec/folder/m.cog").run("q").values.tolist() == [1, 1.5]


def test_absolute_path_is_packed_without_directories(run_cli, tmp_path):
    spec = cogspec.loads(f'table d = "{(tmp_path / "study/data/d.csv").as_posix()}"\nquery q = d.n')
    assert "elsewhere/1/d.csv" in spec.pack("p.zip")
    shutil.rmtree("study")
    assert cogspec.reproduce("p.zip").results["q"].values.tolist() == [4, 6]


def test_pack_redacts_parent_directory_names(run_cli):
    Path("study/alice/pilot").mkdir(parents=True)
    Path("study/alice/pilot/m.cog").write_text('table d = "../../data/d.csv"\nquery q = d.n')
    run_cli("pack", "study/alice/pilot/m.cog", "-o", "p.zip")
    with zipfile.ZipFile("p.zip") as archive:
        archive_bytes = b"".join(name.encode() + archive.read(name) for name in archive.namelist())
        archive.extractall("opened")
    assert not any(name in archive_bytes for name in (b"study", b"alice", b"pilot"))
    assert cogspec.load("opened/spec/folder/folder/m.cog").run("q").values.tolist() == [4, 6]


def test_recorded_results_match_packed_files(run_cli):
    spec = cogspec.load("study/models/m.cog")
    spec.run_all()
    Path("study/data/d.csv").write_text("n,y\n8,1\n")
    spec.pack("p.zip")
    assert cogspec.reproduce("p.zip").ok


def test_format_1_pack_reproduces():
    reproduction = cogspec.reproduce(VERSION_1)
    assert reproduction.ok
    assert reproduction.results["f"].rows[0]["estimates"]["w"] == pytest.approx(0.3, abs=1e-5)


def test_changed_data_do_not_reproduce(run_cli, contents):
    rewrite_archive(contents | {"spec/data/d.csv": b"n,y\n4,1\n8,2\n"})
    status, stdout, _ = run_cli("run", "p.zip")
    assert status == 1
    assert "NOT reproduced" in stdout and "f: loglik was" in stdout and "(1 of 2 rows differ)" in stdout


@pytest.mark.parametrize(("value", "ok"), [(1.5 + 1e-10, True), (1.5001, False), (None, False), ("1.5", False)])
def test_comparison_tolerates_only_rounding_error(contents, value, ok):
    document = json.loads(contents["results.json"])
    document["results"]["q"][1]["value"] = value
    rewrite_archive(contents | {"results.json": json.dumps(document)})
    assert cogspec.reproduce("p.zip").ok == ok


def test_run_with_overrides_skips_comparison(run_cli, contents):
    status, stdout, _ = run_cli("run", "p.zip", "--set", "w=1")
    assert status == 0 and "Not compared" in stdout and "Reproduced" not in stdout


@pytest.mark.parametrize("path", ["study/data/private.csv", "../../study/data/private.csv", "ABSOLUTE"])
def test_pack_cannot_read_external_files(run_cli, contents, path):
    path = path.replace("ABSOLUTE", Path("study/data/private.csv").resolve().as_posix())
    rewrite_archive(contents | {"spec/folder/m.cog": f'table d = "{path}"\nquery q = d.name'})
    status, stdout, stderr = run_cli("run", "p.zip")
    assert status == 2 and "someone" not in stdout
    assert stderr.startswith("p.zip/spec/folder/m.cog:1:11:") and "is not in the pack" in stderr


def test_extraction_ignores_absolute_entry_paths(contents, tmp_path):
    name = (tmp_path / "escaped.csv").as_posix()
    manifest = contents[MANIFEST].replace(b'"spec/data/d.csv"', json.dumps(name).encode())
    rewrite_archive(contents | {MANIFEST: manifest, name: contents["spec/data/d.csv"]})
    assert cogspec.reproduce("p.zip").ok
    assert not os.path.exists(name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({MANIFEST: b'{"format": 3}'}, "has format 3"),
        ({MANIFEST: b'{"format": 1}'}, "damaged"),
        ({MANIFEST: b"[" * 100_000}, "damaged"),
        ({"results.json": b'{"results": {"q": 1}}'}, "damaged"),
        ({f"extra/{n}": b"" for n in range(1000)}, "limits are 1,000 files"),
    ],
    ids=["later", "bare", "deep", "results", "many"],
)
def test_malformed_pack_reports_error(run_cli, contents, changes, message):
    rewrite_archive(contents | changes)
    status, _, stderr = run_cli("run", "p.zip")
    assert status == 2 and message in stderr


def test_oversized_uncompressed_pack_is_rejected(contents):
    with zipfile.ZipFile("p.zip", "a") as archive:
        archive.writestr("large.csv", b"")
        archive.getinfo("large.csv").file_size = 300_000_000
    with pytest.raises(cogspec.SpecError, match="300 MB, and the limits are"):
        cogspec.reproduce("p.zip")


def test_pack_rejects_data_frame_tables(run_cli):
    spec = cogspec.load("study/models/m.cog", tables={"d": pandas.DataFrame({"n": [2], "y": [1]})})
    with pytest.raises(cogspec.SpecError, match="`d` came from Python"):
        spec.pack("p.zip")


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset = rng.randrange(len(content) + 1)
        size = rng.choice([1, 1, 1, 4, 40])
        content[offset : offset + size] = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), b""])
    return bytes(content)


def mutate_json(document, rng):
    """Return `document` with one value, at a random depth, replaced by a value of a random type."""
    if isinstance(document, dict | list) and document and rng.random() < 0.85:
        key = rng.choice(list(document) if isinstance(document, dict) else range(len(document)))
        document[key] = mutate_json(document[key], rng)
        return document
    return rng.choice(
        [None, True, -1, 10**400, 0.5, float("nan"), "", "\ud800", "results.json", [], [[1]], {}, {"": {}}]
    )


def test_fuzzed_pack_neither_crashes_nor_reproduces_wrong_results(run_cli):
    rng = random.Random(0)
    Path("m.cog").write_text('param w = 0.2\ntable d = "study/data/d.csv"\nquery q = w * d.n')
    cogspec.load("m.cog").at(w=0.5).pack("p.zip")
    original = Path("p.zip").read_bytes()
    with zipfile.ZipFile("p.zip") as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    rejected_count = 0
    for _ in range(MUTANT_COUNT):
        if (selector := rng.random()) < 0.5:
            Path("p.zip").write_bytes(mutate_bytes(original, rng))
        elif selector < 0.7:
            name = rng.choice(list(contents))
            rewrite_archive(contents | {name: mutate_bytes(contents[name], rng)})
        else:
            name = rng.choice([MANIFEST, "results.json"])
            rewrite_archive(contents | {name: json.dumps(mutate_json(json.loads(contents[name]), rng))})
        try:
            reproduction = cogspec.reproduce("p.zip")
        except cogspec.SpecError as error:
            rejected_count += bool(str(error).encode())
        else:
            assert repr(reproduction).encode()
            assert not reproduction.ok or reproduction.results["q"].values.tolist() == [2, 3]
    assert rejected_count > MUTANT_COUNT / 2


@pytest.mark.parametrize(
    "rename_entry",
    [
        lambda name: f"unzipped/{name}",
        lambda name: name.replace("/", "\\"),
        lambda name: unicodedata.normalize("NFD", name),
    ],
    ids=["in a directory", "backslashes", "decomposed accents"],
)
def test_rearchived_pack_reproduces(run_cli, rename_entry):
    Path("données.cog").write_text("query q = 1\n")
    assert run_cli("pack", "données.cog", "-o", "p.zip")[0] == 0
    with zipfile.ZipFile("p.zip") as archive:
        contents = {rename_entry(name): archive.read(name) for name in archive.namelist()}
    rewrite_archive(contents)
    assert cogspec.reproduce("p.zip").ok
