"""Refuses to print the result of `.item()`, which is a symbol while a function is recorded."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from fshard.plan.trace.graph_builder import GraphBuilder
from fshard.plan.trace.overrides import patched
from fshard.plan.trace.symbolic_shapes import SYMBOLIC
from fshard.utils import CannotRecordError, is_user_file, torch_compat


@contextlib.contextmanager
def refusing_printed_symbols(graph: GraphBuilder) -> Iterator[None]:
    """It raises at the end, since `logging` would swallow the error."""
    lines: list[str] = []

    def noting(real: Callable[[Any], str]) -> Callable[[Any], str]:
        def text(x: Any) -> str:
            caller = sys._getframe(2).f_code.co_filename
            if is_user_file(caller) and not graph.paused and x.node.shape_env is graph.env:
                symbols = torch_compat.raw_expression(x).free_symbols
                lines.extend(graph.items[symbol] for symbol in symbols & graph.items.keys())
            return real(x)

        return text

    with patched((kind, "__repr__", noting(kind.__repr__)) for kind in SYMBOLIC):
        yield
    if lines:
        raise CannotRecordError(
            f"{lines[0]}: under jit, `.item()` gives a symbol and not a number, and the function "
            "makes text of it. Return it, or log it on every call with fshard.debug."
        )
