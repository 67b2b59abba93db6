"""A factor's Python code, with its columns, functions and constants looked up.

patsy's ``EvalFactor`` holds on to the caller's namespace, and does not pickle. So each
name is looked up once, here, and an `Expression` holds only what its code needs.
"""

import ast
import builtins
import copy
import importlib
import sys
import types
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import patsy
import patsy.builtins

from orthoreg.errors import DataError, FormulaError
from orthoreg.formula.diagnose import no_such_column, quoted
from orthoreg.formula.roles import DOTS, MARKERS, brief, parse_python
from orthoreg.formula.transforms import State, Transform, apply
from orthoreg.saved import Foreign, frozen, record, rows

_PATSY = {name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__}
_DEFAULTS = {**_PATSY, "np": np, "pd": pd}
_READS_MISSING = {"fillna", "isna", "isnull", "notna", "notnull", "isnan", "nan_to_num"}
_MAKES_MISSING = {"nan", "NA", "where", "mask", "map", "replace", "to_numeric", "str"}
LAGS = {"shift", "diff", "pct_change", "rolling"}
_POOLS = {"min", "max", "mean", "median", "mode", "quantile", "percentile", "average"}
_POOLS |= {"std", "var", "sum", "rank", "qcut", "factorize", "iloc", "diff", "rolling"}
_TABLES = ("knots", "levels", "bins", "labels", "scores")
_LOGS = ("log", "log1p", "log2", "log10")
_UNSUPPORTED = (ast.Lambda, ast.comprehension, ast.NamedExpr, ast.Await, ast.Yield)
_ABSENT = object()


@dataclass(frozen=True)
class Categorical:
    """What ``C()`` returns."""

    data: Any
    contrast: Any = None
    levels: Any = None


@record("factor")
@dataclass(frozen=True)
class Expression:
    """One factor of a formula."""

    name: str
    variables: tuple[Any, ...]  # the columns that it reads
    # None for a plain column. Column i is `_column{i}`, and stateful call i, counted
    # from the inside out, is `_state{i}`.
    code: str | None = None
    modules: dict[str, str] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)  # constants, or Foreign
    # Per stateful call: its function, and code that gives (args, kwargs).
    calls: tuple[tuple[Transform, str], ...] = ()
    states: tuple[State, ...] = ()  # of the calls learned so far
    words: tuple[str, ...] = ()  # its functions and attributes, and "<" and "[]"
    logarithm: str | None = None  # the numpy logarithm that it ends with
    # False if a row's value depends on other rows, as in x - x.mean().
    rowwise: bool = True
    # The variables that lag() makes, each with its column and number of periods.
    lags: dict[str, tuple[Any, int]] = field(default_factory=dict)

    @property
    def source(self) -> Any:
        """What a message calls it: its column, if it reads just one."""
        return self.variables[0] if len(self.variables) == 1 else self.name

    @property
    def needed(self) -> tuple[Any, ...]:
        """The columns without which it has no value; ``x.fillna(0)`` has none."""
        return self.variables if _READS_MISSING.isdisjoint(self.words) else ()

    @property
    def makes_missing(self) -> bool:
        """A NaN that it gives is meant as a missing value."""
        return not (_READS_MISSING | _MAKES_MISSING | LAGS).isdisjoint(self.words)

    @property
    def lagged(self) -> bool:
        """It gives another row's value, and so is a variable of its own."""
        return "shift" in self.words

    @property
    def pools(self) -> bool:
        """It calls something that usually reads a whole column."""
        return any(word.removeprefix("nan") in _POOLS for word in self.words)

    @property
    def elementwise(self) -> bool:
        """It is made only of parts that are known to work row by row."""
        return not self.objects and all(
            word in _PATSY or word == "<" or isinstance(vars(np).get(word), np.ufunc)
            for word in self.words
        )

    @property
    def needs_numbers(self) -> bool:
        """It orders its columns, or compares them with numbers only."""
        words = set(self.words)
        converts = words & {"str", "astype", "to_numeric", "to_datetime"}
        bare = words <= {"I", "select"} and "'" not in (self.code or "")
        return not self.objects and (bare or ("<" in words and not converts))

    def with_state(self, state: State) -> "Expression":
        """Record the state of the next stateful call."""
        return replace(self, states=(*self.states, state))

    def run(self, code: str, columns: list[pd.Series], clip: bool = False) -> Any:
        """Evaluate `self.code`, or the arguments of the next stateful call."""
        names: dict[str, Any] = {f"_column{i}": x for i, x in enumerate(columns)}
        for i in range(len(self.states)):
            names[f"_state{i}"] = partial(self._transform, i, clip)
        return self._environment.eval(code, inner_namespace=names)

    def _less_rows(self, nobs: int) -> "Expression":
        """Leave out the look-up tables and the transforms' memories that hold rows."""
        objects, calls, states = dict(self.objects), [*self.calls], [*self.states]
        for name, value in objects.items():
            if not isinstance(value, Foreign) and rows.in_object(value, nobs):
                objects[name] = Foreign(value, f"{name} of the formula").left_out()
        for i, (function, arguments) in enumerate(calls[: len(states)]):
            if isinstance(function, Foreign) and rows.in_object(states[i], nobs):
                calls[i], states[i] = (function.left_out(), arguments), {}
        return replace(self, objects=objects, calls=(*calls,), states=(*states,))

    def _transform(self, i: int, clip: bool, /, *args: Any, **kwargs: Any) -> Any:
        try:
            values = apply(self.calls[i][0], self.states[i], clip, *args, **kwargs)
        except DataError as error:
            raise DataError(f"{self.name} {error}") from None
        if args and isinstance(args[0], pd.Series) and np.ndim(values) == 1:
            return pd.Series(values, args[0].index)
        return values

    @cached_property
    def _environment(self) -> patsy.EvalEnvironment:
        names = {name: importlib.import_module(m) for name, m in self.modules.items()}
        for name, value in self.objects.items():
            names[name] = value.value if isinstance(value, Foreign) else value
        ours = {"C": Categorical, "_arguments": _arguments, "_number": _number}
        return patsy.EvalEnvironment([names, ours, _DEFAULTS])


def _arguments(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
    return args, kwargs


def _number(values: Any) -> Any:
    boolean = getattr(getattr(values, "dtype", None), "kind", "") == "b"
    return values * 1.0 if boolean else values


def bind(
    code: str,
    frame: pd.DataFrame,
    env: patsy.EvalEnvironment,
    panel: bool = False,
    centred: bool = False,
) -> Expression:
    """Resolve the names in a factor: columns first, then the caller's, then patsy's.

    If `centred`, a ``cr()``, ``cc()`` or ``te()`` basis leaves out the constant.
    """
    if code.isidentifier():
        if code not in frame.columns:
            raise no_such_column(code, frame, code in env.namespace)
        return Expression(code, (code,))
    tree = parse_python(code).body
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.BitXor | ast.BitOr):
        raise FormulaError(
            f"`{brief(code)}` is Python's bitwise operator. Write a power as I(x**2), "
            "fixed effects as absorb(g), and a logical operation inside I()."
        )
    keywords = getattr(tree, "keywords", [])
    if centred and all(keyword.arg != "constraints" for keyword in keywords):
        keywords.append(ast.keyword("constraints", ast.Constant("center")))
    binder = _Binder(code, frame, env.namespace, panel)
    try:
        tree = binder.visit(tree)
        bound = ast.unparse(tree)
    except RecursionError:
        raise FormulaError(
            f"`{brief(code)}` chains too many operations. Compute it as a column first."
        ) from None
    if not binder.variables:
        raise FormulaError(
            f"`{brief(code)}` uses no column of the data. Name columns without quotes, "
            'or as Q("unit price").'
        )
    if isinstance(tree, ast.Name):
        return Expression(code, tuple(binder.variables), lags=binder.lags)
    return Expression(
        name=code,
        variables=tuple(binder.variables),
        code=bound,
        modules=binder.modules,
        objects=binder.objects,
        calls=tuple(binder.calls),
        words=tuple(sorted(binder.words)),
        logarithm=binder.logarithm(tree),
        lags=binder.lags,
    )


def _is_sum(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub)


class _Binder(ast.NodeTransformer):
    """Rewrites columns and stateful calls, and captures every other name."""

    def __init__(
        self, code: str, frame: pd.DataFrame, scope: Mapping[str, Any], panel: bool
    ) -> None:
        self.code, self.frame, self.scope = brief(code), frame, scope
        self.panel, self.periods = panel, 0  # the lag of the columns being visited
        self.lags: dict[str, tuple[Any, int]] = {}
        self.variables: dict[Any, int] = {}
        self.modules: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        self.calls: list[tuple[Transform, str]] = []
        self.words: set[str] = set()
        self._tables: set[ast.AST] = set()  # names that may be look-up tables

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _UNSUPPORTED):
            raise FormulaError(
                f"`{self.code}` has a lambda, comprehension or assignment, which patsy "
                "does not support. Define a function and call it."
            )
        if isinstance(node, ast.Constant) and node.value is Ellipsis:
            raise FormulaError(f"`{DOTS}` stands alone, and not within `{self.code}`.")
        if isinstance(node, ast.Lt | ast.LtE | ast.Gt | ast.GtE):
            self.words.add("<")
        elif isinstance(node, ast.Subscript | ast.MatMult):
            self.words.add("[]")
        return super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self._tables.update(x.value for x in node.keywords if x.arg in _TABLES)
        if not isinstance(node.func, ast.Name):
            if getattr(node.func, "attr", "") in ("map", "isin", "replace"):
                self._tables.update(node.args)
            function = self._resolve(node.func)
            self.generic_visit(node)
        elif node.func.id == "Q":
            return self._quoted(node)
        elif node.func.id == "lag" and (
            self.panel or not callable(self._lookup("lag"))
        ):
            return self._lag(node)
        else:
            function = self._function(node.func.id)
            node.args = [self.visit(argument) for argument in node.args]
            node.keywords = [self.visit(keyword) for keyword in node.keywords]
        if not hasattr(function, "__patsy_stateful_transform__"):
            return node
        name = next((name for name, f in _PATSY.items() if f is function), None)
        arguments = ast.Call(ast.Name("_arguments"), node.args, node.keywords)
        foreign = Foreign(function, f"transform in {self.code}")
        self.calls.append((name or foreign, ast.unparse(arguments)))
        state = ast.Name(f"_state{len(self.calls) - 1}")
        return ast.Call(state, node.args, node.keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        # numpy adds booleans as a logical or. A sum on the left is a number already.
        if _is_sum(node) and not _is_sum(node.left):
            node.left = ast.Call(ast.Name("_number"), [node.left], [])
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        # np.where makes no missing values, as the method does.
        self.words.add("select" if self._resolve(node) is np.where else node.attr)
        if isinstance(node.value, ast.Name):
            name, base = node.value.id, self._lookup(node.value.id)
            # A column called np does not hide np.log, nor the module time a column.
            if isinstance(base, types.ModuleType) and hasattr(base, node.attr):
                self._capture(name, base)
                return node
            if (dotted := f"{name}.{node.attr}") in self.frame.columns:
                raise FormulaError(f"Python reads {dotted} as an attribute of {name}.")
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        name = node.id
        if name in self.frame.columns:
            return self._column(name)
        if not name.isascii():  # Python normalises names, and pandas does not
            for column in self.frame.columns:
                if unicodedata.normalize("NFKC", str(column)) == name:
                    return self._column(column)
        value = self._lookup(name)
        if value is _ABSENT and name in ("int", "float", "str", "bool"):
            self.words.add("astype")
            return node
        if value is _ABSENT:
            raise no_such_column(name, self.frame)
        sized = isinstance(value, list | tuple) or getattr(value, "shape", ()) != ()
        if node not in self._tables and (
            isinstance(value, pd.Series | pd.DataFrame)
            or (sized and not callable(value) and len(value) == len(self.frame) > 1)
        ):
            raise no_such_column(name, self.frame, True)
        self._capture(name, value)
        return node

    def logarithm(self, tree: ast.AST) -> str | None:
        """Name the numpy logarithm that is the outermost call, if one is."""
        while isinstance(tree, ast.Call) and len(tree.args) == 1 and not tree.keywords:
            if getattr(tree.func, "id", "") != "I":
                function = self._resolve(tree.func)
                return next((n for n in _LOGS if function is getattr(np, n)), None)
            tree = tree.args[0]
        return None

    def _quoted(self, node: ast.Call) -> ast.AST:
        argument = node.args[0] if len(node.args) == 1 and not node.keywords else node
        if not isinstance(name := self._resolve(argument), str | int | float):
            raise FormulaError(
                f'In `{self.code}`, Q() takes one name in quotes: Q("unit price").'
            )
        if name not in self.frame.columns:
            raise no_such_column(name, self.frame)
        return self._column(name)

    def _lag(self, node: ast.Call) -> ast.AST:
        """Rewrite lag(f(x), k) as f(x of k periods earlier)."""
        if not self.panel:
            raise FormulaError(
                f"`{self.code}` needs the units and periods. Pass panel=(unit, time) "
                "with a frame in memory, or compute the lag as a column first."
            )
        given = [*node.args[1:], *(x.value for x in node.keywords if x.arg == "k")]
        k = self._resolve(given[0]) if given else 1
        count = len(node.args) + len(node.keywords)
        if not (isinstance(k, Integral) and node.args and count == 1 + len(given[:1])):
            raise FormulaError(
                f"In `{self.code}`, write lag(x, k) with a whole number k."
            )
        outer, self.words = self.words, set()
        self.periods += int(k)
        inner = self.visit(node.args[0])
        self.periods -= int(k)
        if self.words & (_READS_MISSING | LAGS | _POOLS | {"groupby", "cumsum"}):
            raise FormulaError(
                f"In `{self.code}`, what lag() holds reads other rows or fills gaps. "
                "Compute it as a column first."
            )
        self.words |= outer
        return inner

    def _column(self, name: Any) -> ast.AST:
        if self.periods:
            source, name = name, f"lag({quoted(name)}, {self.periods})"
            self.lags[name] = source, self.periods
        number = self.variables.setdefault(name, len(self.variables))
        return ast.Name(f"_column{number}")

    def _function(self, name: str) -> Any:
        self.words.add(name)
        if name in ("C", "I"):
            return None
        if name in MARKERS and not (name == "offset" and callable(self._lookup(name))):
            raise FormulaError(
                f"{name}() cannot be part of `{self.code}`. Join markers with +, and "
                "put transforms inside them: treat(np.log(price))."
            )
        for value in (self.scope.get(name), _PATSY.get(name)):
            if callable(value):
                self._capture(name, value)
                return value
        if callable(getattr(builtins, name, None)):
            return None
        by_row = isinstance(vars(np).get(name), np.ufunc) or name in ("where", "clip")
        hint = f" Did you mean np.{name}?" if by_row else ""
        if name in ("c", "factor", "i"):
            hint = " Categories are written C(x)."
        elif name in ("poly", "ns", "s"):
            hint = " Curves are written bs(x, df=5), or x + I(x**2)."
        raise FormulaError(f"`{self.code}` calls {name}, which is not defined.{hint}")

    def _lookup(self, name: str) -> Any:
        return self.scope.get(name, _DEFAULTS.get(name, _ABSENT))

    def _resolve(self, node: ast.AST) -> Any:
        """Give a literal, a caller's name or a module's attribute; None for others."""
        if isinstance(node, ast.Attribute):
            base = self._resolve(node.value)
            module = isinstance(base, types.ModuleType)
            return getattr(base, node.attr, None) if module else None
        with suppress(ValueError, TypeError):
            return ast.literal_eval(node)
        return self._lookup(node.id) if isinstance(node, ast.Name) else None

    def _capture(self, name: str, value: Any) -> None:
        if value is _DEFAULTS.get(name, _ABSENT):
            return
        if isinstance(value, types.ModuleType) and value.__name__ in sys.modules:
            self.modules[name] = value.__name__
        elif isinstance(value, int | float | str | list | tuple | dict | np.ndarray):
            self.objects[name] = copy.deepcopy(value)
        else:
            self.objects[name] = Foreign(frozen(value), f"{name} of the formula")
