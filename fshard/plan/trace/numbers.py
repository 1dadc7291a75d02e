"""Refuses a number from `.item()` that leaves the recording, as a symbol, for a log or a list."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.overrides import patched
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.utils import CannotRecordError, is_user_file, reachable, torch_compat


@contextlib.contextmanager
def refusing_logged_numbers(f: Callable[..., Any], graph: GraphBuilder) -> Iterator[None]:
    """The context in which to record `f`."""
    items, printed = graph.items, list[str]()

    def origin(x: Any) -> str | None:
        """The line of the `.item()` that `x` was computed from, if there is one."""
        symbols = (
            torch_compat.raw_expression(x).free_symbols if x.node.shape_env is graph.env else ()
        )
        return next((items[symbol] for symbol in symbols if symbol in items), None)

    def noting(real: Callable[[Any], str]) -> Callable[[Any], str]:
        def text(x: Any) -> str:
            caller = sys._getframe(2).f_code.co_filename
            if is_user_file(caller) and not graph.paused and (line := origin(x)):
                printed.append(line)
            return real(x)

        return text

    with patched((kind, "__repr__", noting(kind.__repr__)) for kind in SYMBOLIC):
        yield
    stored = filter(None, map(origin, reachable(f, SYMBOLIC) if items else ()))
    for line in (*printed, *stored):
        raise CannotRecordError(
            f"{line}: under jit, `.item()` gives a symbol and not a number, and the function "
            "prints or stores it. Return it, or log it on every call with fshard.debug."
        )
