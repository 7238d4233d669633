"""Parsing the `KEY=VALUE` texts of `--set` and `--models`. `--help` imports this, so it must stay light."""

import json
from collections.abc import Iterable
from typing import Any

from nnattn_core.errors import InputError


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        parts = [part.strip() for part in text.strip("[]").split(",")]
        return text if parts == [text] else list(map(_parse_value, parts))


def parse_assignments(pairs: Iterable[str], prefix: str) -> dict[str, Any]:
    """`prefix` is what precedes a pair on the command line."""
    settings: dict[str, Any] = {}
    for pair in pairs:
        key, separator, text = (part.strip() for part in pair.partition("="))
        if not separator:
            raise InputError(f"{prefix}{pair}", "has no '='", f"write {prefix}KEY=VALUE")
        is_text = key == "patient_pattern" or (key == "structures" and not text.startswith(("[", "{")))
        value = text if is_text else _parse_value(text)
        if settings.setdefault(key, value) != value:
            remedy = f"give it once; write a list as {prefix}{key}=A,B"
            raise InputError(f"{prefix}{key}", f"is given twice, as {settings[key]} and as {value}", remedy)
    return settings
