"""Classes and functions that another process cannot import: lambdas, locals, a notebook's.

cloudpickle alone would send a worker's copy of such a class back with every batch, and overwrite
the original's methods or fail `isinstance`. So a class is known by its id in the main process.
"""

from __future__ import annotations

import ast
import functools
import inspect
import os
import sys
import weakref
from typing import Any

import cloudpickle

_Key = tuple[int, str]

_keys: weakref.WeakKeyDictionary[type, _Key] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[_Key, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakKeyDictionary[type, bytes | None] = weakref.WeakKeyDictionary()


def key_of(kind: type) -> _Key:
    """The name by which all processes know a class that travels by value."""
    if kind not in _keys:
        remember((id(kind), kind.__name__), kind)
    return _keys[kind]


def remember(key: _Key, kind: type) -> None:
    _keys[kind] = key
    _classes[key] = kind


def reduce_definition(definition: Any) -> Any:
    """How to pickle a class or function inside a task or result: by name, if it has one."""
    if not isinstance(definition, type):
        if _has_name(definition):
            return NotImplemented
        return cloudpickle.loads, (cloudpickle.dumps(definition),)
    if definition not in _keys and (definition.__module__ == "builtins" or _has_name(definition)):
        return NotImplemented
    if definition not in _copies:
        try:
            _copies[definition] = cloudpickle.dumps(definition)
        except Exception:  # the copy is only needed if the receiver lacks the original
            _copies[definition] = None
    return _resolve, (key_of(definition), _copies[definition])


def _main_is_rerun() -> bool:
    """Whether multiprocessing can run the main module again in a fresh process."""
    main = sys.modules["__main__"]
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return bool(name.rpartition(".")[2] != "__main__")
    path = getattr(main, "__file__", None) or ""
    return os.path.isfile(path) and os.path.splitext(os.path.basename(path))[0] != "ipython"


def found_in_main(definition: Any) -> bool:
    """Whether a fresh worker will define this itself, as it runs the main module again."""
    return (
        definition.__module__ == "__main__"
        and _has_name(definition)
        and _main_is_rerun()
        and definition.__qualname__.partition(".")[0] not in _guarded_names(sys.modules["__main__"])
    )


@functools.cache
def _guarded_names(main: Any) -> frozenset[str]:
    """The names bound under `if __name__ == "__main__":`, which workers skip."""
    try:
        statements = ast.parse(inspect.getsource(main)).body
    except (OSError, SyntaxError, TypeError):
        return frozenset()
    names = set()
    for statement in statements:
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test):
            for node in ast.walk(statement):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    names.add(node.name)
                elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    names.add(node.id)
    return frozenset(names)


def _has_name(definition: Any) -> bool:
    found: Any = sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def _resolve(key: _Key, copy: bytes | None) -> type:
    kind = _classes.get(key) or _find(key)
    if kind is None:
        if copy is None:
            raise TypeError(f"class {key[1]} exists only in the sender; define it in a module")
        kind = cloudpickle.loads(copy)
    remember(key, kind)
    return kind


def _find(key: _Key) -> type | None:
    """Search all classes for this id and name. A fork's classes keep their parent's ids."""
    seen, stack = set(), [object]
    while stack:
        for kind in type.__subclasses__(stack.pop()):
            if id(kind) == key[0] and kind.__name__ == key[1]:
                return kind
            if id(kind) not in seen:
                seen.add(id(kind))
                stack.append(kind)
    return None
