"""An example spec with one or two mutated tokens gives results, or an error with a span."""

import pytest
from reference.mutants import CONSTRUCT_PATHS, EXAMPLE_PATHS, TOKEN_CLASSES, mutate_spec, run_mutant

from cogspec.compiler.builtins import BUILTINS


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("path", EXAMPLE_PATHS + CONSTRUCT_PATHS, ids=lambda path: path.stem)
@pytest.mark.parametrize("seed", range(3))
def test_mutant_is_evaluated_or_rejected(path, seed):
    text = mutate_spec(path.read_text(encoding="utf-8"), seed)
    print(text)  # shown on failure
    assert run_mutant(text, path.parent) in ("evaluated", "rejected")


@pytest.mark.parametrize("path", CONSTRUCT_PATHS, ids=lambda path: path.stem)
def test_unmutated_constructs_are_evaluated(path):
    assert run_mutant(path.read_text(encoding="utf-8"), path.parent) == "evaluated"


def test_every_builtin_can_replace_a_token():
    assert set(BUILTINS) <= {word for token_class in TOKEN_CLASSES for word in token_class}
