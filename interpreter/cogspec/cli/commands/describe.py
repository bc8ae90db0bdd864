"""The `describe` command."""

from argparse import Namespace
from pathlib import Path

import cogspec
from cogspec.cli.commands.base import Command, ExitStatus, add_format_option, print_results
from cogspec.cli.commands.examples import open_spec
from cogspec.data.file_io import get_format_suffix
from cogspec.spec import Spec

_DATA_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".xlsx", ".xlsm", ".xls", ".ods"}


def _open_spec_or_data(name: str) -> Spec:
    """Open the spec `name` or, if `name` is a data file or a pattern, a spec that declares it as `data`."""
    if get_format_suffix(Path(name)) in _DATA_SUFFIXES and '"' not in name:
        return cogspec.loads(f'table data = "{name}"')
    return open_spec(name)


def _run_describe(options: Namespace) -> ExitStatus:
    return print_results(list(options.spec.describe().values()), options.format)


DESCRIBE = Command(
    "show how each table was read: its files, rows and columns",
    add_format_option,
    _run_describe,
    open_file=_open_spec_or_data,
)
