"""`%load_ext cogspec`, `%%cog` and rich display, in a real kernel."""

import json
import sys

import pytest
from jupyter_client.manager import start_new_kernel

CELL = """\
%%cog model
param w = 0.8
factor label in {"<b>$5</b>", plain}
var C ~ bernoulli(if label = plain then 0.5 else 1)
var E ~ noisy_or(0)
C -> E : w
query effect = P(E)
derive formula = P(E | C) with label = plain
plot effect by label
"""


@pytest.fixture(scope="module")
def execute_cell(tmp_path_factory):
    """Yield a function that runs a cell and returns its status and outputs."""
    directory = tmp_path_factory.mktemp("jupyter")
    (directory / "kernels/own").mkdir(parents=True)
    command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (directory / "kernels/own/kernel.json").write_text(json.dumps({"argv": command, "language": "python"}))
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("JUPYTER_PATH", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
            patch.setenv(variable, str(directory))
        manager, client = start_new_kernel(kernel_name="own", cwd=directory)

    def execute_cell(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=60)
        kinds = ("display_data", "execute_result", "error")
        return reply["content"]["status"], [message["content"] for message in messages if message["msg_type"] in kinds]

    try:
        assert execute_cell("%load_ext cogspec") == ("ok", [])
        yield execute_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_cell_shows_tables_formulas_and_plots(execute_cell):
    status, [table, formula, plot] = execute_cell(CELL)
    assert status == "ok"
    assert ">0.4000<" in table["data"]["text/html"]
    assert "<b>$5</b>" in table["data"]["text/plain"]
    assert "$" not in table["data"]["text/html"]
    assert "$$w$$" in formula["data"]["text/markdown"]
    assert "<svg" in plot["data"]["image/svg+xml"]


def test_cell_magic_assigns_the_spec_to_a_variable(execute_cell):
    execute_cell(CELL)
    assert ">0.2500<" in execute_cell("model.run('effect', w=0.5)")[1][0]["data"]["text/html"]
    assert "<svg" in execute_cell("model.diagram()")[1][0]["data"]["image/svg+xml"]


def test_cell_error_has_a_line_number_and_no_traceback(execute_cell):
    status, [error] = execute_cell("%%cog\nparam w = 0.5\nquery q = ww")
    assert status == "error"
    assert error["traceback"] == [
        "<cell>:3:11: `ww` is not declared",
        "    query q = ww",
        "              ^^",
        "Did you mean `w`?",
    ]
