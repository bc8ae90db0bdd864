"""A declarative language for models of human causal, inductive and social reasoning."""

# The imports are lazy so that the command can install its signal handlers before numpy is imported.
lazy from cogspec.analysis.queries.compiled_function import Function
lazy from cogspec.errors import SpecError
lazy from cogspec.notebook import register
lazy from cogspec.results import Result
lazy from cogspec.spec import Spec, load, loads, reproduce

__all__ = ["Function", "Result", "Spec", "SpecError", "load", "loads", "reproduce"]


def load_ipython_extension(shell: object) -> None:
    """`%load_ext cogspec` calls this."""
    register(shell)
