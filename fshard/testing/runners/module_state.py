"""Lets one module stand for the module of each rank in turn."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fshard.interop.nn.state import SCALARS
from fshard.utils import torch_compat

Table = dict[str, Any]


class ModuleState:
    """A copy of a module's buffers, and of its attributes that are tensors or plain values."""

    def __init__(self, module: nn.Module) -> None:
        self._tables = list(_tables(module))
        self._saved = _copied([_entries(table) for table in self._tables])

    def restore(self) -> None:
        for table, saved in zip(self._tables, _copied(self._saved), strict=True):
            for name in _entries(table).keys() - saved.keys():
                del table[name]
            table.update(saved)

    def has_same_values(self, other: "ModuleState") -> bool:
        def same(a: Any, b: Any) -> bool:
            if isinstance(a, Tensor):
                return isinstance(b, Tensor) and a.device == b.device and a.equal(b)
            return not isinstance(b, Tensor) and a == b

        return len(self._saved) == len(other._saved) and all(
            a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
            for a, b in zip(self._saved, other._saved, strict=True)
        )


def _tables(module: nn.Module) -> Iterator[Table]:
    for part in module.modules():
        yield from (vars(part), torch_compat.module_tables(part)[1])


def _entries(table: Table) -> Table:
    ours = torch_compat.module_attributes()
    found = {name: x for name, x in table.items() if isinstance(x, (*SCALARS, Tensor))}
    return {k: x for k, x in found.items() if k not in ours and not isinstance(x, nn.Parameter)}


def _copied(tables: list[Table]) -> list[Table]:
    """Names that share a tensor share its copy."""
    tensors = {id(x): x for table in tables for x in table.values() if isinstance(x, Tensor)}
    copies = {key: x.detach().clone() for key, x in tensors.items()}
    return [{name: copies.get(id(x), x) for name, x in table.items()} for table in tables]
