"""Errors that the user can correct."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Iterator, NamedTuple, Sequence


class Problem(NamedTuple):
    where: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}\n  Remedy: {self.remedy}"


class InputError(Exception):
    """One or more problems, each with its file, cause and remedy. The command line exits with status 2."""

    def __init__(self, where: object, cause: str, remedy: str, *other_problems: Problem) -> None:
        super().__init__(str(where), cause, remedy, *other_problems)
        self.problems = [Problem(str(where), cause, remedy), *other_problems]

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class Problems:
    """Collects problems, so that the user sees all of them in one run."""

    def __init__(self) -> None:
        self.items: list[Problem] = []

    def add(self, where: object, cause: str, remedy: str) -> None:
        self.items.append(Problem(str(where), cause, remedy))

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.items += error.problems

    def raise_any(self) -> None:
        if self.items:
            first, *other_problems = dict.fromkeys(self.items)
            raise InputError(*first, *other_problems)


def format_truncated_list(items: Sequence[object], limit: int = 5) -> str:
    """Join the first `limit` items for a message, and count the others."""
    text = ", ".join(map(str, items[:limit]))
    return text if len(items) <= limit else f"{text} and {len(items) - limit} more"
