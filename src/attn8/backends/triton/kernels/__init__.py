"""The Triton kernels. Scores are in units of log2, as in the C++ core."""
