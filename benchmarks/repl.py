"""Output formats, as cases for run.py. As a script, it measures REPL latency in a pseudo-terminal."""

import os
import random
import statistics
import sys
import tempfile
import time

from case import Case, Job


def make_wide_table_job(row_count: int, format_name: str) -> Job:
    """Return a query that is joined to `row_count` rows and 20 columns of simulated data."""
    rng = random.Random(0)
    lines = [",".join(f"column{n}" for n in range(20))]
    lines += [",".join(str(rng.randrange(100)) for _ in range(20)) for _ in range(row_count)]
    spec = 'param w = 0.5\ntable d = "d.csv"\nquery q = w * d.column3\n'
    return Job(spec, {"d.csv": "\n".join(lines)}, ("run", "--format", format_name))


def make_output_case(format_name: str) -> Case:
    return Case(
        f"print {format_name}",
        lambda: make_wide_table_job(100, format_name),
        lambda: make_wide_table_job(20_000, format_name),
    )


CASES = [make_output_case(format_name) for format_name in ("table", "json", "csv", "latex")]


def measure_latencies(name: str, queries: list[str]) -> tuple[float, list[float]]:
    """Return the seconds from process start to the prompt, and from entering each of `queries` to the next prompt."""
    import pexpect

    ready = "\x1b[?2004h"  # the line editor turns on bracketed paste when it starts to read
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"HOME": home, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        environment.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))  # reuses the cached parse table
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        times = []
        start = time.perf_counter()
        process = pexpect.spawn(sys.executable, ["-m", "cogspec", name], env=environment, encoding="utf-8", cwd=home)
        process.delaybeforesend = None
        for query in [*queries, ":quit"]:
            process.expect_exact(ready)
            process.expect_exact("cog>")
            times.append(time.perf_counter() - start)
            process.send(query)
            time.sleep(0.05)
            start = time.perf_counter()
            process.send("\r")
        process.close()
    return times[0], times[1:]


def main() -> None:
    import cogspec
    from cogspec.cli.commands.examples import list_shipped_specs

    print(f"{'spec':24}{'prompt':>8}{'median query':>14}{'slowest':>9}   (ms; first runs, best of 3)")
    for name, path in list_shipped_specs().items():
        queries = [output for output, kind in cogspec.load(path).outputs.items() if kind == "query"]
        prompt_times, query_times = zip(*(measure_latencies(name, queries) for _ in range(3)), strict=True)
        best = [1000 * min(samples) for samples in zip(*query_times, strict=True)] or [0]
        print(f"{name:24}{1000 * min(prompt_times):8.0f}{statistics.median(best):14.0f}{max(best):9.0f}")


if __name__ == "__main__":
    main()
