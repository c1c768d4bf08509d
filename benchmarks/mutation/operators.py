"""Find the small changes that can be made to a source file, and make one."""

from __future__ import annotations

import ast
import copy
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass

MARKER = "_mutant_reached"
"""The builtin that mutated code calls when it runs. It returns None."""

_SWAPPED: dict[type, type] = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Add,
    ast.Div: ast.Mult,
    ast.FloorDiv: ast.Mult,
    ast.Mod: ast.FloorDiv,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.LtE,
    ast.LtE: ast.Lt,
    ast.Gt: ast.GtE,
    ast.GtE: ast.Gt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
}
_PAIRS = (("min", "max"), ("minimum", "maximum"), ("argmin", "argmax"), ("any", "all"), ("sin", "cos"))
_OPPOSITE = {name: other for pair in _PAIRS for name, other in (pair, pair[::-1])}
_LOGGING = re.compile(r"(logger|logging|warnings)\.")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True, kw_only=True)
class Edit:
    """A replacement for one expression or statement. Lines count from 1, and columns are UTF-8 offsets from 0."""

    operator: str
    line: int
    column: int
    end_line: int
    end_column: int
    old: str
    new: str
    statement: bool
    function: str
    """The qualified name of the outermost function around the edit."""

    @property
    def id(self) -> str:
        return f"{self.line}:{self.column}-{self.end_line}:{self.end_column}:{self.operator}"

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.old} {self.new}".encode()).hexdigest()[:8]

    def applied_to(self, source: str) -> str:
        """Return the source with this edit and a call to `MARKER`. Every other line keeps its number."""
        lines = source.encode().splitlines(keepends=True)
        before = b"".join(lines[: self.line - 1]) + lines[self.line - 1][: self.column]
        after = lines[self.end_line - 1][self.end_column :] + b"".join(lines[self.end_line :])
        call = f"{MARKER}(" + "\n" * (self.end_line - self.line) + ")"
        text = f"{call}; {self.new}" if self.statement else f"({call} or ({self.new}))"
        return before.decode() + text + after.decode()


def edits(source: str, lines: set[int]) -> list[Edit]:
    """Return every edit that starts on one of `lines`, inside a function."""
    return [
        Edit(
            operator=operator,
            line=node.lineno,
            column=node.col_offset,
            end_line=node.end_lineno or node.lineno,
            end_column=node.end_col_offset or 0,
            old=ast.unparse(node),
            new=ast.unparse(new),
            statement=isinstance(node, ast.stmt),
            function=name,
        )
        for name, function in _functions(ast.parse(source), "")
        for parent in _mutable(function)
        for operator, node, new in _changes(parent, lines)
    ]


def _functions(scope: ast.AST, prefix: str) -> Iterator[tuple[str, ast.AST]]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, _FUNCTIONS):
            yield prefix + node.name, node
        elif isinstance(node, ast.ClassDef):
            yield from _functions(node, f"{prefix}{node.name}.")
        elif isinstance(node, ast.stmt | ast.ExceptHandler):
            yield from _functions(node, prefix)


def _mutable(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under `node`, except annotations and code that only checks or reports."""
    reports = isinstance(node, ast.Expr) and _LOGGING.match(ast.unparse(node))
    if reports or isinstance(node, ast.Assert | ast.Raise | ast.JoinedStr | ast.pattern):
        return
    if isinstance(node, ast.If) and not node.orelse and all(isinstance(line, ast.Raise) for line in node.body):
        return
    yield node
    annotation = getattr(node, "annotation", None)
    for child in node.body if isinstance(node, _FUNCTIONS) else ast.iter_child_nodes(node):
        if child is not annotation:
            yield from _mutable(child)


def _changes(node: ast.AST, lines: set[int]) -> Iterator[tuple[str, ast.expr | ast.stmt, ast.AST]]:
    """Yield the operator, the node to replace and its replacement."""
    if isinstance(node, ast.If | ast.IfExp) and node.test.lineno in lines:
        yield "negate", node.test, ast.UnaryOp(ast.Not(), node.test)
    if not isinstance(node, ast.expr | ast.stmt) or node.lineno not in lines:
        return
    if _deletable(node):
        yield "delete", node, ast.Pass()
    match node:
        case ast.BinOp(op=op) | ast.AugAssign(op=op) if type(op) in _SWAPPED:
            yield "arithmetic", node, _with(node, op=_SWAPPED[type(op)]())
        case ast.BoolOp(op=op):
            yield "logic", node, _with(node, op=_SWAPPED[type(op)]())
        case ast.Compare(ops=[op, *others]) if type(op) in _SWAPPED:
            yield "comparison", node, _with(node, ops=[_SWAPPED[type(op)](), *others])
        case ast.UnaryOp(op=ast.USub() | ast.Invert(), operand=operand):
            yield "sign", node, operand
        case ast.Constant(value=bool(value)):
            yield "constant", node, ast.Constant(not value)
        case ast.Constant(value=int(value) | float(value)):
            yield "constant", node, ast.Constant(value + 1)
        case ast.Call(func=ast.Name(id=name)) if name in _OPPOSITE:
            yield "opposite", node, _with(node, func=ast.Name(_OPPOSITE[name]))
        case ast.Call(func=ast.Attribute(attr=name) as method) if name in _OPPOSITE:
            yield "opposite", node, _with(node, func=_with(method, attr=_OPPOSITE[name]))


def _deletable(node: ast.AST) -> bool:
    """Return whether the statement can be left out without leaving a local name undefined."""
    match node:
        case ast.Expr(value=ast.Call()):
            return not ast.unparse(node).startswith("super()")
        case ast.Assign(targets=targets, value=value):
            stored = (name for target in targets for name in ast.walk(target) if isinstance(name, ast.Name))
            read = {name.id for name in ast.walk(value) if isinstance(name, ast.Name)}
            return all(name.id in read for name in stored if isinstance(name.ctx, ast.Store))
    return isinstance(node, ast.AugAssign | ast.Break | ast.Continue | ast.Delete)


def _with(node: ast.AST, **fields: object) -> ast.AST:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed
