"""The scalar IR, in which every array is unrolled to one node for each element."""
