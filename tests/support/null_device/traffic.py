"""The bytes that kernels read and write in device memory, apart from products and attention.

Each operand is read once and each result written once, with no cache between kernels.
"""

import re
from collections import Counter
from unittest import mock

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LEFT_OUT = re.compile(r"mm_?$|attention|^convolution")
_IDLE = re.compile(r"^(new_)?empty|^_unsafe_view|^unsafe_split|^record_|^set_|^resize_|^is_")
_OVERWRITING = re.compile(r"(copy|fill|zero)_$")
_SHAPED_LIKE = re.compile(r"_like$|^new_|^nll_loss_backward")
_LOOKUPS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
_SPARSE_WRITES = re.compile(r"^(scatter|index)\w*_$")


def nbytes(*trees):
    """An expanded dim is read once."""
    tensors = (x for x in tree_leaves(trees) if isinstance(x, torch.Tensor) and x.is_cuda)
    return sum(x[tuple(slice(None if step else 1) for step in x.stride())].nbytes for x in tensors)


def moved(op, args, kwargs, result):
    name = op.overloadpacket.__name__
    if op.is_view or op.namespace in ("c10d", "profiler") or _IDLE.search(name):
        return 0
    if _LEFT_OUT.search(name):
        return 0
    if name in _LOOKUPS:
        return 2 * nbytes(result)
    if _SHAPED_LIKE.search(name):
        return nbytes(result)
    if _SPARSE_WRITES.search(name):
        return 3 * nbytes(args[1:])
    if name == "all_gather_copy_in":  # FSDP2 passes the whole buffer, and fills its own part.
        return 2 * nbytes(args[0])
    if name == "_fused_adamw_":  # Its schema says that it writes the gradients too.
        return nbytes(args) + nbytes(args[0], args[2:5])
    if _OVERWRITING.search(name) or "out" in kwargs:
        return nbytes(args, kwargs)
    pairs = zip(op._schema.arguments, args, strict=False)
    written = [x for arg, x in pairs if arg.alias_info and arg.alias_info.is_write]
    return nbytes(args, kwargs) + nbytes(written or result)


class Traffic(TorchDispatchMode):
    """Within it, `by_kernel` counts the bytes of each operator and each of Inductor's kernels."""

    ignore_compile_internals = classmethod(lambda _: True)

    def __enter__(self):
        self.by_kernel, launch = Counter(), CachingAutotuner.run

        def counted(kernel, *args, **kwargs):
            pairs = zip(kernel.fn.arg_names, args, strict=False)
            twice = [x for name, x in pairs if name.startswith("in_out")]
            self.by_kernel[kernel.fn.__name__] += nbytes(args, twice)
            return launch(kernel, *args, **kwargs)

        self._patch = mock.patch.object(CachingAutotuner, "run", counted)
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._patch.stop()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not {torch.Tensor, torch.nn.Parameter}.issuperset(types):
            return NotImplemented  # A subclass runs plain operators, which come back here.
        result = op(*args, **kwargs or {})
        self.by_kernel[op.overloadpacket.__name__] += moved(op, args, kwargs or {}, result)
        return result
