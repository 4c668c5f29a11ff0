"""Reads a script without running it, to see how it has to be started."""

import ast
import os
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path

from abreast import callsite
from abreast.launch.adapters import LOCAL_RANK_OPTIONS
from abreast.launch.programs import Script

# Variables that torch, NumPy or their libraries read once, when they are loaded.
_READ_AT_IMPORT = re.compile(
    r"(OMP|GOMP|KMP|MKL|OPENBLAS|GOTO|BLIS|VECLIB|NPY|NUMPY|ATEN|DNNL|ONEDNN|TORCH[A-Z]*|PYTORCH|TRITON|SYMPY|TQDM|"
    r"GLOG|LD|TMPDIR)(_|$)"
)
_CHANGE_THE_INTERPRETER = ("gevent", "eventlet", "dotenv")
_MOST_FILES = 200


def needs_fresh_interpreter(script: Script) -> bool:
    """Whether what it does before it imports torch would come too late in a forked worker."""
    for node in _before_torch(_main_file(script), [script.folder, *sys.path[1:]], set()):
        if any(name.partition(".")[0] in _CHANGE_THE_INTERPRETER for name in _imported(node)):
            return True
        if any(name is None or _READ_AT_IMPORT.match(name) for name in _variables_set(node)):
            return True
    return False


def hides_a_loaded_module(script: Script) -> bool:
    """Whether it has, say, a profile.py of its own, where a forked worker would get the one that torch loaded."""
    try:
        entries = list(os.scandir(script.folder))
    except OSError:
        return False
    for entry in entries:
        name, dot, suffix = entry.name.partition(".")
        loaded = getattr(sys.modules.get(name), "__file__", None)
        if not loaded or name == "__main__" or loaded.startswith(entry.path) or _is_main(script, entry.path):
            continue
        if dot + suffix in all_suffixes() or os.path.isfile(os.path.join(entry.path, "__init__.py")):
            return True
    return False


def imports_abreast(script: Script) -> bool:
    names = (name for node in ast.walk(_parse(_main_file(script))) for name in _imported(node))
    return any(name.partition(".")[0] == "abreast" for name in names)


def local_rank_option(script: Script) -> str | None:
    """The spelling that it looks for in its arguments by hand, or with click. argparse is served as it parses."""
    tree, found = _parse(_main_file(script)), []
    for node in ast.walk(tree):
        declared = node.args if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "add_argument" else []
        if any(_constant(argument) in LOCAL_RANK_OPTIONS for argument in declared):
            return None
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            found += [option for option in LOCAL_RANK_OPTIONS if node.value in (option, option + "=")]
    reads_by_hand = re.search(r"\bargv\b|\boption\b|\bOption\b|\badd_option\b", ast.dump(tree))
    given = any(argument.startswith(LOCAL_RANK_OPTIONS) for argument in script.arguments)
    return found[0] if found and reads_by_hand and not given else None


def _is_main(script: Script, path: str) -> bool:
    return not script.is_module and os.path.realpath(script.target) == path


def _main_file(script: Script) -> list[str]:
    """With the packages around a module, which run first."""
    if script.is_module:
        path = [script.folder, *sys.path[1:]]
        return _files_of(f"{script.target}.__main__", path)
    return [os.path.join(script.target, "__main__.py") if os.path.isdir(script.target) else script.target]


def _files_of(module: str, path: list[str]) -> list[str]:
    files = []
    for part in module.split("."):
        try:
            spec = PathFinder.find_spec(part, path)
        except (ImportError, KeyError, ValueError):
            break
        if spec is None:
            break
        if spec.origin and spec.origin.endswith(".py"):
            files.append(spec.origin)
        if not (path := list(spec.submodule_search_locations or [])):
            break
    return files


def _parse(files: list[str]) -> ast.Module:
    body: list[ast.stmt] = []
    for file in files:
        try:
            with warnings.catch_warnings(action="ignore"):
                body += ast.parse(Path(file).read_bytes()).body
        except (OSError, SyntaxError, ValueError, RecursionError, MemoryError):
            continue  # The worker will say what is wrong with it.
    return ast.Module(body, [])


def _before_torch(files: list[str], path: list[str], seen: set[str]) -> Iterator[ast.AST]:
    """Its nodes and those of the user's modules that it imports, up to an `import torch` that is sure to run."""
    for file in files:
        if file in seen or len(seen) > _MOST_FILES:
            continue
        seen.add(file)
        for statement in _parse([file]).body:
            if "torch" in seen or any(name.partition(".")[0] == "torch" for name in _imported(statement)):
                seen.add("torch")
                return
            for node in ast.walk(statement):
                yield node
                where = [os.path.dirname(file)] if getattr(node, "level", 0) else path
                for name in _imported(node):
                    own = [found for found in _files_of(name, where) if callsite.is_users(found)]
                    yield from _before_torch(own, path, seen)
                    if node is not statement:  # Within a function or a condition, it may never run.
                        seen.discard("torch")


def _imported(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [".".join(filter(None, [node.module, alias.name])) for alias in node.names]
    return []


def _variables_set(node: ast.AST) -> list[str | None]:
    """None stands for a name that is computed."""
    if isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load) and _is_environ(node.value):
        return [_constant(node.slice)]
    if isinstance(node, ast.AugAssign) and _is_environ(node.target):
        return [None]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        method, on_environ = node.func.attr, _is_environ(node.func.value)
        if method == "putenv" or (on_environ and method in ("setdefault", "pop")):
            return [_constant(node.args[0]) if node.args else None]
        if on_environ and method == "update":
            keys = [key for given in node.args for key in (given.keys if isinstance(given, ast.Dict) else [None])]
            return [*map(_constant, keys), *(keyword.arg for keyword in node.keywords)]
    return []


def _is_environ(node: ast.AST) -> bool:
    return "environ" in (getattr(node, "attr", None), getattr(node, "id", None))


def _constant(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None
