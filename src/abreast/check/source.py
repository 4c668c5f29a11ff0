"""Reads the user's source for what cannot be observed, and for the lines that findings quote."""

import ast
import linecache
import re
from functools import lru_cache
from typing import TypeVar

from abreast.check.records import Site
from abreast.launch.worker import sources

Node = TypeVar("Node", bound=ast.stmt | ast.expr)

_RANK_NAMES = re.compile(r"rank|main_?process|is_main|master|global_zero|\bgpu\b", re.IGNORECASE)
_BOUNDING_CALLS = {"zip", "islice", "cycle", "range", "takewhile"}


def code_at(site: Site) -> str:
    return linecache.getline(*site).strip() if site else ""


@lru_cache(maxsize=64)
def tree_of(file: str) -> ast.Module:
    return sources.parse([file])


def _around(site: Site, *types: type[Node]) -> list[Node]:
    """Return the nodes of those types that span a line, outermost first."""
    if site is None:
        return []
    nodes = [node for node in ast.walk(tree_of(site[0])) if isinstance(node, types)]
    return [node for node in nodes if node.lineno <= site[1] <= (node.end_lineno or 0)]


@lru_cache(maxsize=256)
def loop_runs_to_its_end(site: Site) -> bool:
    """Return whether a `for` at that line takes all that its iterable gives, and yields none of it."""
    loops = _around(site, ast.For)
    if not site or not loops or site[1] >= loops[-1].body[0].lineno:
        return False
    calls = [node for node in ast.walk(loops[-1].iter) if isinstance(node, ast.Call)]
    leaves = any(isinstance(node, ast.Break | ast.Return | ast.Yield) for node in ast.walk(loops[-1]))
    return not leaves and _BOUNDING_CALLS.isdisjoint(ast.unparse(call.func).rpartition(".")[2] for call in calls)


def statement_at(site: Site) -> str:
    """Return the whole statement at a line, also where it spans several."""
    statements = [node for node in _around(site, ast.stmt) if not hasattr(node, "body")]
    return ast.unparse(statements[-1]) if statements else code_at(site)


def gives_local_rank(sampler: Site) -> bool:
    calls = [node for node in _around(sampler, ast.Call) if "Sampler" in ast.unparse(node.func)]
    by_keyword = [keyword.value for call in calls for keyword in call.keywords if keyword.arg == "rank"]
    by_position = [call.args[2] for call in calls if len(call.args) > 2]
    return any("local_rank" in ast.unparse(argument).lower() for argument in by_keyword + by_position)


def depends_on_the_rank(site: Site) -> bool:
    return any(_RANK_NAMES.search(ast.unparse(node.test)) for node in _around(site, ast.If))


def _walks_a_set(node: ast.AST) -> bool:
    """Return whether it makes a value that depends on the hashes of strings."""
    if isinstance(node, ast.BinOp):
        return ".keys()" in ast.unparse(node.left)
    name = getattr(node.func, "id", "") if isinstance(node, ast.Call) else ""
    return isinstance(node, ast.Set | ast.SetComp) or name in ("set", "frozenset", "hash")


def unsorted_sets(file: str) -> list[tuple[str, int]]:
    """Return the lines with a set or a hash, other than one that is at once sorted, counted or searched."""
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree_of(file)):
        if isinstance(node, ast.Compare) or (
            isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("sorted", "len")
        ):
            harmless.update(ast.walk(node))
    found = (node for node in ast.walk(tree_of(file)) if isinstance(node, ast.expr) and node not in harmless)
    return sorted((file, node.lineno) for node in found if _walks_a_set(node))


def discards_its_result(site: Site) -> bool:
    """Return whether the line is nothing but a call, such as `model(x)`."""
    calls = [node.value for node in _around(site, ast.Expr) if isinstance(node.value, ast.Call)]
    inner = [
        node for call in calls for argument in call.args for node in ast.walk(argument) if isinstance(node, ast.Call)
    ]
    return bool(calls) and isinstance(calls[0].func, ast.Name) and not inner


def mentions(near: Site, pattern: str) -> bool:
    return bool(near and re.search(pattern, "".join(linecache.getlines(near[0]))))


def lines_like(near: Site, pattern: str) -> list[tuple[str, int]]:
    """Return the simple statements that match, in the file of `near`."""
    nodes = ast.walk(tree_of(near[0])) if near else ()
    simple = [node for node in nodes if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr)]
    return sorted((near[0], node.lineno) for node in simple if near and re.search(pattern, ast.unparse(node)))


def next_line_like(site: Site, pattern: str) -> Site:
    """Return the next match within the same loop or function, or else the line itself."""
    scopes = _around(site, ast.For, ast.While, ast.FunctionDef)
    end = (scopes[-1].end_lineno or 0) if scopes else 0
    return next((line for line in lines_like(site, pattern) if site and site[1] < line[1] <= end), site)


def line_of_the_update(backward: Site) -> Site:
    """Find the update of a script that has no optimizer."""
    return next_line_like(backward, r" -= |\.(sub|add)_\(")


def line_of_the_loss(backward: Site) -> Site:
    """Return the last line before the backward call that assigns the result of a call to a name that it uses."""
    scopes = _around(backward, ast.For, ast.While, ast.FunctionDef)
    statements = _around(backward, ast.Expr)
    if not backward or not scopes or not statements:
        return backward
    lines = [
        node.lineno
        for node in ast.walk(scopes[-1])
        if isinstance(node, ast.Assign)
        and node.lineno < backward[1]
        and _names(node.targets[0]) & _names(statements[-1]) - _names(node.value)
        and any(isinstance(part, ast.Call) for part in ast.walk(node.value))
    ]
    return backward[0], max(lines, default=backward[1])


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def condition_of_jump(site: Site, jump: type[ast.Continue | ast.Break]) -> Site:
    """Return the line of the first `if` with such a jump, searching the loops around `site` from the innermost."""
    for loop in reversed(_around(site, ast.For, ast.While)):
        tests = [node for node in ast.walk(loop) if isinstance(node, ast.If)]
        if site and (lines := [test.lineno for test in tests if any(isinstance(node, jump) for node in test.body)]):
            return site[0], min(lines)
    return None
