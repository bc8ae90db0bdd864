"""Times `spec.function` on one point, and a gradient of 400 parameters against the value.

python benchmarks/function.py
"""

import time
import timeit
from collections.abc import Callable
from functools import partial
from importlib.resources import files

import numpy as np

import cogspec

PARAMETER_COUNT = 400
MAX_GRADIENT_RATIO = 5


def make_learner_spec(trial_count: int = 1000) -> str:
    """Return the squared error of a learner whose outcomes depend on one parameter for each of its cues."""
    names = [f"w{index}" for index in range(PARAMETER_COUNT)]
    weights = "\n".join(f"{index}: {name}" for index, name in enumerate(names))
    return "\n".join(
        [
            *(f"param {name} = 0.5" for name in names),
            f"let weight[cue in 0..{PARAMETER_COUNT - 1}] = cases(cue) {{\n{weights}\n}}",
            f"let v[t in 0..{trial_count}] = if t = 0 then 0 else "
            f"v[t - 1] + 0.2 * (logistic(weight[7 * t % {PARAMETER_COUNT}]) - v[t - 1])",
            f"query q = sum((v[t] - t % 3 / 2)^2 for t in 1..{trial_count})",
        ]
    )


def make_chain_spec() -> str:
    """Return a diagnostic query on a causal chain that has one strength for each link."""
    links = [f"param w{index} = 0.99\nX[{index}] -> X[{index + 1}] : w{index}" for index in range(PARAMETER_COUNT)]
    query = f"query q = P(X[0] | X[{PARAMETER_COUNT}])"
    return "\n".join([f"var X[i in 0..{PARAMETER_COUNT}] ~ noisy_or(0.01)", *links, query])


def measure_seconds(call: Callable[[], object]) -> float:
    """Return the CPU time of one `call`, after a warm-up."""
    call()  # builds the IR
    deadline, call_count = time.process_time() + 2, 0
    while time.process_time() < deadline or call_count < 3:
        call()
        call_count += 1
    call_count = max(call_count // 50, 1)
    return min(timeit.repeat(call, timer=time.process_time, number=call_count, repeat=5)) / call_count


def main() -> None:
    predict = cogspec.load(str(files("cogspec.specs") / "testimony.cog")).function("choice")
    seconds = measure_seconds(partial(predict, **dict.fromkeys(predict.parameters, 0.7)))
    print(f"one point of the testimony model: {seconds * 1e3:.3f} ms\n")
    print(f"{'model':<8} {'points':>6} {'value ms':>9} {'gradient ms':>12} {'ratio':>6}")
    ratios = []
    for name, text in (("learner", make_learner_spec()), ("chain", make_chain_spec())):
        function = cogspec.loads(text).function("q")
        for point_count in (1000, 1):  # the large batch comes first, so that both functions are compiled
            draws = np.random.default_rng(0).uniform(0.98, 1, (PARAMETER_COUNT, point_count))
            points = dict(zip(function.parameters, draws, strict=True))
            value, gradient = (measure_seconds(partial(call, **points)) for call in (function, function.gradient))
            ratios.append(gradient / value)
            print(f"{name:<8} {point_count:6,} {value * 1e3:9.2f} {gradient * 1e3:12.2f} {ratios[-1]:6.1f}")
    if max(ratios) >= MAX_GRADIENT_RATIO:
        raise SystemExit(f"a gradient takes at least {MAX_GRADIENT_RATIO} times as long as the value")


if __name__ == "__main__":
    main()
