"""Telling whether code has changed."""

import ast
from functools import cache

from common.messages import digest


@cache
def code_digest(source: str) -> str:
    """Of some Python code. Its comments, docstrings and layout leave it alone."""
    try:
        return digest(repr(_meaning(ast.parse(source))))[:12]
    except SyntaxError:
        return digest(source)[:12]


def _meaning(node: object) -> object:
    """A syntax tree as plain lists. Without its empty fields, it is the same in every Python."""
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.AST):
        fields = [(name, _meaning(value)) for name, value in ast.iter_fields(node)]
        return type(node).__name__, [field for field in fields if field[1] not in (None, [])]
    if isinstance(node, list):
        return [_meaning(item) for item in node if not _is_docstring(item)]
    return node


def _is_docstring(node: object) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
