"""Reading and building DICOM's nested sequences."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydicom import Dataset


def iterate_items(dataset: "Dataset", *path: str) -> Iterator["Dataset"]:
    """Yield the items at the end of a `path` of nested sequences. An absent sequence has no items."""
    if not path:
        yield dataset
        return
    for item in dataset.get(path[0]) or ():
        yield from iterate_items(item, *path[1:])


def collect_values(dataset: "Dataset", *path: str) -> set[str]:
    """Return the non-empty values of the last keyword of `path`, in the sequences that the others name."""
    return {str(value) for item in iterate_items(dataset, *path[:-1]) if (value := item.get(path[-1]))}


def format_text(value: str | Sequence[str] | None) -> str:
    """Return an element's value as one string. pydicom splits it at each backslash."""
    return (value if isinstance(value, str) else "\\".join(value or ())).strip()


def build_item(**values: Any) -> "Dataset":
    from pydicom import Dataset

    item = Dataset()
    for keyword, value in values.items():
        setattr(item, keyword, value)
    return item
