"""The parts of `benchmark` and `compare`. They reach each task through the protocols of `nnattn.engine`."""
