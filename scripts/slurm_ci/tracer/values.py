"""Work out a condition from a live frame's plain variables, running none of the job's code."""

import operator
import sys
from typing import Any, Dict, Iterable, Optional

from . import syntax
from .syntax import kind

_PLAIN = (bool, int, float, str, type(None))
_OPERATORS = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, items: item in items,
    "NotIn": lambda item, items: item not in items,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mod": operator.mod,
    "FloorDiv": operator.floordiv,
}
_OPTIMIZED = 1
"""Marks the code of a function, whose variables do not live in a dictionary."""


class _UnknownError(Exception):
    pass


def variables(frame: Any, wanted: Iterable[str]) -> Dict[str, Any]:
    code, own = frame.f_code, frame.f_locals
    declared = (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    found = {}
    for name in wanted:
        found[name] = (own if name in declared else frame.f_globals).get(name, ...)
    # Before Python 3.13 the frame keeps this copy, which would keep tensors and files alive.
    only_ours = sys.getrefcount(own) <= 3
    if code.co_flags & _OPTIMIZED and type(own) is dict and only_ours:
        for name in declared:
            own.pop(name, None)
    return found


def truth(test: Any, found: Dict[str, Any]) -> Optional[bool]:
    """None if it cannot be told."""
    if kind(test) == "BoolOp":
        parts = [truth(value, found) for value in test.values]
        decisive = kind(test.op) == "Or"
        return decisive if decisive in parts else None if None in parts else not decisive
    if kind(test) == "UnaryOp" and kind(test.op) == "Not":
        inner = truth(test.operand, found)
        return None if inner is None else not inner
    try:
        return bool(_plain(test, found))
    except (_UnknownError, TypeError, ValueError, ZeroDivisionError):
        return None


def _plain(node: Any, found: Dict[str, Any]) -> Any:
    what = kind(node)
    if what in ("Tuple", "List", "Set"):
        return [_plain(each, found) for each in node.elts]
    if what == "Compare" and len(node.ops) == 1:
        return _apply(node.ops[0], _plain(node.left, found), _plain(node.comparators[0], found))
    if what == "BinOp":
        return _apply(node.op, _plain(node.left, found), _plain(node.right, found))
    value = _object(node, found) if what in ("Name", "Attribute") else syntax.constant(node)
    if type(value) not in _PLAIN:
        raise _UnknownError
    return value


def _apply(sign: Any, left: Any, right: Any) -> Any:
    if kind(sign) not in _OPERATORS:
        raise _UnknownError
    return _OPERATORS[kind(sign)](left, right)


def _object(node: Any, found: Dict[str, Any]) -> Any:
    if kind(node) == "Name":
        return found.get(node.id, ...)
    holder = _object(node.value, found) if kind(node) == "Attribute" else ...
    try:
        return dict.get(object.__getattribute__(holder, "__dict__"), node.attr, ...)
    except AttributeError:
        return ...
