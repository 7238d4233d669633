"""Kernels that only a CPU uses."""
