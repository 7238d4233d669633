"""The command line: thin wrappers around the functions of `nnattn`."""

from importlib import import_module

from nnattn.cli.common import app as app

for _group in ("training", "prediction", "evaluation"):  # in the order of --help
    import_module(f"nnattn.cli.{_group}")
