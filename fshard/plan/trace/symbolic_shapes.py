"""Sizes that a recording does not fix: those marked `dynamic`, and those that depend on data."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fshard.utils import torch_compat
from fshard.utils.errors import USE_LAZY, FshardError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_estimates: "weakref.WeakKeyDictionary[Any, dict[Any, int]]" = weakref.WeakKeyDictionary()


def new_size(env: Any, value: int, name: str) -> Any:
    """A symbolic size, of 2 or more, that is `value` while recording."""
    source = torch_compat.ConstantSource(name)
    symbol = env.create_symbol(value, source, torch_compat.DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=value, source=source)


def hint(size: Any) -> int:
    """A size as recorded. One that depends on data counts as its estimate or bound, if any."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    if size.node.hint is not None:
        return int(size.node.hint)
    env = size.node.shape_env
    upper = env.bound_sympy(size.node.expr.subs(_estimates.get(env, {}))).upper
    return int(upper) if upper < 2**62 else 0


def same_shape(one: Sequence[Any], other: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every dynamic size."""
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(torch_compat.statically_true(a == b) for a, b in pairs)


def estimate(size: Any, like: Any) -> None:
    """Has a size that depends on data count as `like` in a plan's figures."""
    if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
        _estimates.setdefault(size.node.shape_env, {})[size.node.expr] = hint(like)


def formula(expression: Any) -> tuple[Callable[..., Any], list[Any]]:
    """A Python function that evaluates a sympy expression, and the symbols that it takes."""
    symbols = sorted(expression.free_symbols, key=str)
    body = torch_compat.PythonPrinter().doprint(expression)
    return _evaluate(f"lambda {', '.join(map(str, symbols))}: {body}"), symbols


def guard(env: Any, sizes: Sequence[Any]) -> Callable[[Sequence[int]], bool]:
    """A test of whether other values of `sizes` would have given the same recording."""
    code = env.produce_guards_expression(sizes, ignore_static=False) if sizes else None
    holds = _evaluate(f"lambda L: {code or True}")
    return lambda values: bool(holds({f"t{i}": value for i, value in enumerate(values)}))


def require(holds: bool, assumption: str) -> None:
    """Checks, as a plan runs, what its recording assumed of a size that depends on data."""
    if not holds:
        raise FshardError(
            f"The recording assumed {assumption} of sizes that depend on data, and this call's "
            f"data breaks that. If the data is right, use a mask of fixed size. {USE_LAZY}"
        )


@functools.lru_cache(maxsize=4096)
def _evaluate(source: str) -> Any:
    return eval(source, dict(torch_compat.SYMPY_INTERP))
