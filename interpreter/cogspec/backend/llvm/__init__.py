"""Native code through LLVM, vectorized across parameter points."""
