"""Tests of the content of `report`, and of its rendering in a browser."""

import json
import os
import re
import shutil
import subprocess
import sys
from html import unescape
from html.parser import HTMLParser

import pytest

import cogspec
from cogspec.cli.main import main

MARKUP = "<script>document.title='x'</script><img src=x>"
SPEC = f"""# Title {MARKUP}
param w = 0.5
param s_agent = 0.25
factor f in {{"{MARKUP}", plain}}
var C[i in {{"<i>"}}] ~ bernoulli(w)
query q = if f = plain then w else s_agent
derive formula = if w < s_agent then q / (1 + w) else 0
claim wrong = q > 1
plot q by f
"""


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def html():
    return cogspec.loads(SPEC).at(w=0.75).using(seed=7).report().html


def test_report_includes_source_results_versions_and_seed(html):
    page = Page(html)
    assert SPEC.strip() in page.text
    for expected in ("0.7500", "0.2500", "FAILS", "numpy 2.", "the seed 7", "the source's values: w"):
        assert expected in page.text
    assert page.tags.count("img") == 2 and page.tags.count("math") == 2 and "mfrac" in page.tags


def test_report_is_self_contained_and_escapes_user_text(html):
    page = Page(html)
    assert not {"script", "link", "iframe", "i"} & set(page.tags)
    assert all(link.startswith(("#", "data:image/svg+xml")) for link in page.links)
    assert f"Title {MARKUP}" in page.text


def test_mathml_preserves_names_and_operators():
    html = cogspec.loads("param a_b_c = 0.5\nderive f = a_b_c < 0.3").report().html
    math = Page(re.search("<math.*</math>", html)[0])
    assert "ab_c<" in math.text


def test_report_plot_falls_back_to_text_without_matplotlib(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "█" in cogspec.loads(SPEC).report().html
    with pytest.raises(cogspec.SpecError, match="pip install matplotlib"):
        cogspec.loads(SPEC).plot("q").save(tmp_path / "q.svg")


def test_oversized_diagram_is_replaced_by_note():
    text = "".join(f"var X{n} ~ bernoulli(0.5)\n" for n in range(301))
    assert "There is no diagram, as the diagram has 301 nodes" in cogspec.loads(text).report().html


def test_report_omits_directory_names_and_preserves_spec_file(tmp_path, capsys):
    spec = tmp_path / "m.cog"
    spec.write_text("query q = 1")
    assert main(["report", str(spec), "-o", str(spec)]) == 2
    assert main(["report", str(spec), "-o", str(tmp_path / "m.html")]) == 0
    assert spec.read_text() == "query q = 1"
    assert tmp_path.name not in (tmp_path / "m.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_browser_renders_images_and_formulas(html, tmp_path):
    """The report's content security policy blocks scripts, so a parent page measures it in an iframe."""
    (tmp_path / "report.html").write_text(html, encoding="utf-8")
    (tmp_path / "probe.html").write_text("""<iframe src="report.html" width=900 height=600></iframe><script>
        onload = () => {
          const page = frames[0].document;
          const parts = [...page.querySelector("mfrac").children];
          const [above, below] = parts.map(part => part.getBoundingClientRect());
          document.body.textContent = JSON.stringify({
            title: page.title,
            widths: [...page.images].map(image => image.naturalWidth),
            stacked: above.height > 0 && above.bottom <= below.top,
            overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
          });
        }</script>""")
    flags = "--headless --dump-dom --allow-file-access-from-files --disable-gpu --disable-quic --no-first-run"
    flags += " --disable-background-networking --disable-component-update --disable-sync"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    process = subprocess.run([*command, (tmp_path / "probe.html").as_uri()], capture_output=True, text=True, timeout=90)
    measurements = json.loads(unescape(re.search(r"<body>(.*)</body>", process.stdout, re.DOTALL)[1]))
    assert measurements["title"] == f"Title {MARKUP}"
    assert len(measurements["widths"]) == 2 and min(measurements["widths"]) > 50
    assert measurements["stacked"] and not measurements["overflows"]
