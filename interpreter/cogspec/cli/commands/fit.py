"""The commands and options for fits."""

import os
import sys
from argparse import ArgumentParser, Namespace
from contextlib import redirect_stdout
from pathlib import Path

from cogspec.analysis.fitting.options import Options
from cogspec.cli.commands.base import Command, ExitStatus, add_format_option, print_results, print_written_paths
from cogspec.errors import UsageError, replace_control_characters
from cogspec.spec import Spec
lazy from cogspec.data.atomic_write import get_output_format
lazy from cogspec.reporting.plotting.plot import FORMATS, save_plots

_MAX_DEFAULT_RECOVERY_JOBS = 4  # each can take 300 MB


def add_fit_options(parser: ArgumentParser) -> None:
    """Add the options of every command that runs the fits of a spec."""
    parser.add_argument(
        "--intervals", action="store_const", const=True, help="add 95%% profile-likelihood intervals to fits"
    )
    parser.add_argument(
        "--folds",
        type=_parse_folds,
        metavar="K|COLUMN",
        help="cross-validate fits, with K random folds or one for each level of COLUMN",
    )
    parser.add_argument(
        "--draws", type=int, metavar="N", help="take at least N draws of each posterior (default: 4000)"
    )
    _add_search_options(parser)


def add_all_columns_option(parser: ArgumentParser) -> None:
    parser.add_argument("--all-columns", action="store_true", help="keep the columns that the spec does not read")


def configure_spec(options: Namespace) -> Spec:
    spec: Spec = options.spec
    overrides = {name: value for name in Options._fields if (value := vars(options).get(name)) is not None}
    return spec.using(progress=sys.stderr.isatty(), **overrides)


def _parse_folds(text: str) -> int | str:
    try:
        return int(text)
    except ValueError:
        return text


def _add_seed_option(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, metavar="N", help="the random seed (default: 0)")


def _add_search_options(parser: ArgumentParser) -> None:
    _add_seed_option(parser)
    parser.add_argument("--jobs", type=int, metavar="N", help="distribute long fits over N processes")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="distribute them over the workers of a Dask cluster")


def _add_simulate_options(parser: ArgumentParser) -> None:
    parser.add_argument("fit", metavar="FIT", help="a fit or a posterior")
    parser.add_argument("--participants", type=int, metavar="N", help="repeat the design for N participants")
    add_all_columns_option(parser)
    _add_seed_option(parser)


def _run_simulate(options: Namespace) -> ExitStatus:
    result = configure_spec(options).simulate(options.fit, options.participants, all_columns=options.all_columns)
    for note in result.notes:  # CSV has no field for them
        print(replace_control_characters(note), file=sys.stderr)
    return print_results([result], "csv")


def _add_recover_options(parser: ArgumentParser) -> None:
    parser.add_argument("fits", nargs="+", metavar="FIT")
    parser.add_argument(
        "--times", type=int, metavar="N", help="simulations of each fit (default: 100, or 20 with `by`)"
    )
    parser.add_argument(
        "--from",
        dest="source",
        default="bounds",
        metavar="SOURCE",
        help="take the true parameters from `bounds` (uniformly; the default), `priors` or the fit's `estimates`",
    )
    parser.add_argument("--estimates", action="store_true", help="print only each true value and the recovered one")
    parser.add_argument(
        "--plot", nargs="?", const="", metavar="OUT", help="plot recovered against true values, or save that as OUT"
    )
    add_format_option(parser)
    _add_search_options(parser)


def _run_recover(options: Namespace) -> ExitStatus:
    if options.jobs is None and options.scheduler is None:
        options.jobs = min(os.process_cpu_count() or 1, _MAX_DEFAULT_RECOVERY_JOBS)
    spec, has_plot = configure_spec(options), options.plot is not None
    if options.plot:
        get_output_format(Path(options.plot), FORMATS)  # fails before the long work
    elif has_plot and options.format != "table":
        raise UsageError(None, f"a plot can't be printed as {options.format}", "Name a file: `--plot recovery.svg`.")
    results = spec.recover(
        *options.fits, times=options.times, source=options.source, estimates=options.estimates or has_plot
    )
    shown = [result for name, result in results.items() if (name == "estimates") == options.estimates]
    status = print_results(shown, options.format)
    if options.plot:
        plots = [spec.plot_recovery(results[name]) for name in ("estimates", "confusion") if name in results]
        paths = save_plots(plots, Path(options.plot), plots[0].input_paths)
        with redirect_stdout(sys.stderr):  # standard output may hold JSON or CSV
            print_written_paths(*paths)
    elif has_plot:
        print()
        spec.plot_recovery(results["estimates"]).show()
    return status


def _add_design_options(parser: ArgumentParser) -> None:
    parser.add_argument("fits", nargs=2, metavar="FIT")
    add_format_option(parser)
    _add_search_options(parser)


def _run_design(options: Namespace) -> ExitStatus:
    return print_results([configure_spec(options).design(*options.fits)], options.format)


FIT_COMMANDS = {
    "simulate": Command(
        "print a fit's table, with responses drawn from the model", _add_simulate_options, _run_simulate
    ),
    "recover": Command("check parameter recovery and model recovery by simulation", _add_recover_options, _run_recover),
    "design": Command(
        "rank conditions by how well they discriminate between two fits", _add_design_options, _run_design
    ),
}
