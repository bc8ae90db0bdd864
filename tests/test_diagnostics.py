"""Each tests/diagnostics/NAME.cog is an invalid spec, and NAME.txt is its complete error message.

After adding a spec or rewording a message, run `python tests/test_diagnostics.py` and read the diff.
"""

from contextlib import chdir
from pathlib import Path

import pytest

import cogspec

SPEC_DIRECTORY = Path(__file__).resolve().parent / "diagnostics"
SPEC_PATHS = sorted(SPEC_DIRECTORY.glob("*.cog"))


def get_error_message(spec):
    with chdir(SPEC_DIRECTORY), pytest.raises(cogspec.SpecError) as caught:
        cogspec.loads(spec.read_text("utf-8"), name=spec.name).run_all()
    return f"{caught.value}\n"


@pytest.mark.parametrize("spec", SPEC_PATHS, ids=lambda spec: spec.stem)
def test_invalid_spec_reports_expected_message(spec):
    assert get_error_message(spec) == spec.with_suffix(".txt").read_text("utf-8")


if __name__ == "__main__":
    for spec in SPEC_PATHS:
        spec.with_suffix(".txt").write_text(get_error_message(spec), "utf-8")
