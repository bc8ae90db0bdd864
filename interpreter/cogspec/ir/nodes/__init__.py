"""The node types, each with its rules for axes, evaluation, range, derivative and NaN tracing."""
