"""The output formats. A writer is imported only when its format is chosen."""

import io
import sys
from collections.abc import Sequence

from cogspec.output.result_data import ResultData
lazy from cogspec.output import csv_writer, json_writer, latex_writer, terminal

FORMATS = ("table", "json", "csv", "latex")


def write_results(results: Sequence[ResultData], format_name: str) -> None:
    """Print `results` on standard output. When it is redirected, every format except `table` is UTF-8."""
    if format_name != "table" and isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    match format_name:
        case "table":
            terminal.write_tables(results, sys.stdout)
        case "json":
            json_writer.write_json(results, sys.stdout)
        case "csv":
            csv_writer.write_csv(results, sys.stdout)
        case "latex":
            latex_writer.write_latex(results, sys.stdout)
