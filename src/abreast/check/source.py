"""Reads the user's source for what cannot be observed, and for the lines that findings quote."""

import ast
import linecache
import re
from collections.abc import Iterator
from functools import lru_cache

from abreast.check.records import Site
from abreast.launch import sources

_BOUNDING = {"zip", "islice", "cycle", "range", "takewhile"}


def code_at(site: Site) -> str:
    return linecache.getline(*site).strip() if site else ""


@lru_cache(maxsize=64)
def tree_of(file: str) -> ast.Module:
    return sources.parse([file])


def _around(site: Site) -> Iterator[ast.AST]:
    """The nodes that span its line, outermost first."""
    for node in ast.walk(tree_of(site[0])) if site else ():
        if site and getattr(node, "lineno", site[1] + 1) <= site[1] <= (getattr(node, "end_lineno", None) or 0):
            yield node


@lru_cache(maxsize=256)
def loop_runs_to_its_end(site: Site) -> bool:
    """Whether a `for` at that line takes all that its iterable gives, and hands none of it on."""
    loops = [node for node in _around(site) if isinstance(node, ast.For)]
    if not site or not loops or site[1] >= loops[-1].body[0].lineno:
        return False
    called = [
        ast.unparse(node.func).rpartition(".")[2] for node in ast.walk(loops[-1].iter) if isinstance(node, ast.Call)
    ]
    leaves = any(isinstance(node, ast.Break | ast.Return | ast.Yield) for node in ast.walk(loops[-1]))
    return not leaves and not _BOUNDING.intersection(called)


def statement_at(site: Site) -> str:
    """All of it, where it spans several lines."""
    statements = [node for node in _around(site) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    return ast.unparse(statements[-1]) if statements else code_at(site)


def line_of_the_loss(backward: Site) -> Site:
    """The last line before the backward call that computes a name in it with a call."""
    scopes = [node for node in _around(backward) if isinstance(node, ast.FunctionDef | ast.For | ast.While)]
    statements = [node for node in _around(backward) if isinstance(node, ast.Expr)]
    if not backward or not scopes or not statements:
        return backward
    names = {node.id for node in ast.walk(statements[-1]) if isinstance(node, ast.Name)}
    lines = [
        node.lineno
        for node in ast.walk(scopes[-1])
        if isinstance(node, ast.Assign)
        and node.lineno < backward[1]
        and any(isinstance(part, ast.Name) and part.id in names for part in ast.walk(node.targets[0]))
        and any(isinstance(part, ast.Call) for part in ast.walk(node.value))
    ]
    return backward[0], max(lines, default=backward[1])


def lines_that_unfreeze(near: Site) -> list[Site]:
    """Those in that file which can make a tensor trainable."""
    lines = [
        node.lineno
        for node in (ast.walk(tree_of(near[0])) if near else ())
        if isinstance(node, ast.Assign | ast.Expr)
        and re.search(r"requires_grad(_\(| = |=)(?!False)", ast.unparse(node))
    ]
    return [(near[0], line) for line in sorted(lines)] if near and lines else [None]


def gives_local_rank(sampler: Site) -> bool:
    calls = [node for node in _around(sampler) if isinstance(node, ast.Call) and "Sampler" in ast.unparse(node.func)]
    given = [
        *(one.value for call in calls for one in call.keywords if one.arg == "rank"),
        *(a for c in calls for a in c.args[2:3]),
    ]
    return any("local_rank" in ast.unparse(value).lower() for value in given)


def line_that_skips(loop: Site) -> Site:
    """The test before its first `continue`."""
    loops = [node for node in _around(loop) if isinstance(node, ast.For)]
    tests = [node for node in (ast.walk(loops[-1]) if loops else ()) if isinstance(node, ast.If)]
    lines = [test.lineno for test in tests if any(isinstance(node, ast.Continue) for node in test.body)]
    return (loop[0], min(lines)) if loop and lines else loop


def line_of_the_update(backward: Site) -> Site:
    """With no optimizer: the first line after the backward call, in its loop, that subtracts in place."""
    loops = [node for node in _around(backward) if isinstance(node, ast.For | ast.While | ast.FunctionDef)]
    statements = [node for node in (ast.walk(loops[-1]) if loops else ()) if isinstance(node, ast.AugAssign | ast.Expr)]
    lines = [node.lineno for node in statements if re.search(r" -= |\.(sub|add)_\(", ast.unparse(node))]
    return backward and (backward[0], min((line for line in lines if line > backward[1]), default=backward[1]))
