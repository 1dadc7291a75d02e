"""Where each recorded operation came from: the user's line, and the `nn.Module`s around it.

In forward, both are on Python's stack. In backward the stack shows only the call of `grad`, which
says nothing about which layer is slow or large. But autograd numbers its nodes as forward makes
them, so an operation in backward takes the origin that was noted under its node's number.
"""

import itertools
import sys
import traceback
from typing import NamedTuple

import torch
from torch import nn

from fshard.utils import torch_compat
from fshard.utils.errors import is_user_file, user_frame

_CALL = nn.Module.__call__.__code__
_ENGINE = torch.autograd.graph.__file__


class Origin(NamedTuple):
    line: str = ""
    modules: tuple[str, ...] = ()
    """Outermost first, as in `("Llama", "Llama.layers", "Llama.layers.0")`."""


class Origins:
    """One recording's."""

    def __init__(self) -> None:
        self._of_nodes: dict[int, Origin] = {}
        self._names: dict[int, tuple[str, ...]] = {}
        self._alive: list[nn.Module] = []  # Keeps the ids above from being reused.

    def current(self) -> Origin:
        node = torch_compat.running_node_number()
        origin = self._on_the_stack(in_backward=node is not None)
        if node is not None:
            # A custom backward, or a checkpoint that runs again, has frames of its own.
            forward = self._of_nodes.get(node, Origin())
            line = origin.line or forward.line or user_frame()
            origin = Origin(line, origin.modules or forward.modules)
        # Autograd makes an operator's node just before the operator reaches the tracer.
        self._of_nodes.setdefault(torch_compat.next_node_number() - 1, origin)
        return origin

    def _on_the_stack(self, *, in_backward: bool) -> Origin:
        line, running = "", list[nn.Module]()
        for frame, number in traceback.walk_stack(sys._getframe()):
            code = frame.f_code
            if in_backward and code.co_filename == _ENGINE:
                break
            if not line and is_user_file(code.co_filename):
                line = f"{code.co_filename}:{number}"
            if code is _CALL:
                running.append(frame.f_locals["self"])
                if line and id(running[0]) in self._names:
                    break
        for module in reversed(running):
            self._name_parts(module)
        return Origin(line, self._names[id(running[0])] if running else ())

    def _name_parts(self, root: nn.Module) -> None:
        if id(root) in self._names:
            return
        for path, part in root.named_modules(prefix=type(root).__name__):
            self._names.setdefault(id(part), tuple(itertools.accumulate(path.split("."), _dotted)))
            self._alive.append(part)


def _dotted(parent: str, name: str) -> str:
    return f"{parent}.{name}"
