"""A digest of the code of a class or function, which identifies a plug-in better than its version does."""

from __future__ import annotations

import ast
import hashlib
import inspect
import sys
import textwrap
from typing import Any

VALUE_TYPES = (str, bytes, int, float)


def compute_source_digest(target: Any) -> str | None:
    """Return None if the source is not available, as for a class in a notebook.

    The digest ignores comments, docstrings and formatting. It covers the classes, functions and upper-case constants
    that `target` names, recursively within its top-level package.
    """
    package, pending = target.__module__.partition(".")[0], [target]
    tokens: list[tuple[str, list[Any]]] = []
    for definition in pending:  # grows during the loop
        try:
            nodes = list(ast.walk(_parse_definition(definition)))
        except (OSError, TypeError, SyntaxError):
            if definition is target:
                return None
            continue
        namespace = getattr(sys.modules.get(definition.__module__), "__dict__", {})
        for node in nodes:
            fields = [value for _, value in ast.iter_fields(node) if isinstance(value, VALUE_TYPES)]
            value = _resolve_name(node, namespace)
            if isinstance(node, ast.Name) and node.id.isupper() and _is_literal(value):
                fields.append(value)
            tokens.append((type(node).__name__, fields))
            is_definition = inspect.isclass(value) or inspect.isfunction(value)
            if is_definition and str(value.__module__).partition(".")[0] == package and value not in pending:
                pending.append(value)
    return hashlib.sha256(repr(tokens).encode()).hexdigest()[:16]


def _parse_definition(definition: Any) -> ast.AST:
    tree = ast.parse(textwrap.dedent(inspect.getsource(definition)))
    if not tree.body or getattr(tree.body[0], "name", None) != definition.__name__:
        raise OSError(f"The module's file has no definition of {definition.__name__}")  # as after `exec`
    for node in ast.walk(tree):
        if isinstance(node, (ast.ClassDef, ast.FunctionDef)) and ast.get_docstring(node) is not None:
            del node.body[0]
    return tree


def _resolve_name(node: ast.AST, namespace: dict[str, Any]) -> Any:
    """Return the value of a global name, or of an attribute of an imported module."""
    if isinstance(node, ast.Attribute):
        owner = _resolve_name(node.value, namespace)
        return vars(owner).get(node.attr) if inspect.ismodule(owner) else None
    return namespace.get(node.id) if isinstance(node, ast.Name) else None


def _is_literal(value: Any) -> bool:
    return all(map(_is_literal, value)) if isinstance(value, tuple) else isinstance(value, VALUE_TYPES)
