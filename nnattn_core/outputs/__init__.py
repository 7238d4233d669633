"""Output directories: which files nnattn wrote, and may therefore replace."""

from nnattn_core.outputs.directory import OutputDirectory, exclude_outputs, require_outside_runs

__all__ = ["OutputDirectory", "exclude_outputs", "require_outside_runs"]
