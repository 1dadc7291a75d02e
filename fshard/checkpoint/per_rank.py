"""State that each rank keeps for itself, under a key such as "rank3"."""

import base64
import re

import torch
from torch import Tensor

from fshard.checkpoint.metadata import Named, describe
from fshard.core.mesh import Mesh
from fshard.distributed.agreement.consistency import all_gather_json, on_any_rank
from fshard.distributed.agreement.failure import all_or_none
from fshard.sharding.sharded import Sharded
from fshard.utils.errors import FshardError, dtype_name, leaf
from fshard.utils.tensors import raw

_KEY = re.compile(r"(?:^|\.)rank_?([0-9]+)(?=\.|$)")


def owner(path: str) -> int | None:
    found = _KEY.search(path)
    return int(found[1]) if found else None


def is_used(named: Named, mesh: Mesh) -> bool:
    """Whether every rank's tree has its own key, and no other rank's."""
    only_ours = {owner(path) for path, _ in named} - {None} == {mesh.rank}
    return mesh.size > 1 and not on_any_rank(mesh, "whether keys name ranks", not only_ours)


def pooled(named: Named, mesh: Mesh) -> Named:
    """`named`, with the leaves of all ranks' own keys."""
    if not is_used(named, mesh):
        return named
    with all_or_none(mesh, "packing each rank's state"):
        describe(own := [(path, x) for path, x in named if owner(path) is not None])
        packed = [(path, _packed(path, x)) for path, x in own]
    everyones = [(path, _unpacked(x)) for some in all_gather_json(mesh, packed) for path, x in some]
    return [*((path, x) for path, x in named if owner(path) is None), *everyones]


def _packed(path: str, x: object) -> object:
    if isinstance(x, Sharded):
        raise FshardError(
            f"{leaf(path)} is Sharded, so it is no one rank's. Move it to another key."
        )
    if isinstance(x, Tensor):
        return [dtype_name(x.dtype), list(x.shape), base64.b64encode(raw(x)).decode()]
    return x


def _unpacked(x: object) -> object:
    if not isinstance(x, list):
        return x
    tensor = torch.empty(x[1], dtype=getattr(torch, x[0]), device="cpu")
    raw(tensor)[:] = base64.b64decode(x[2])
    return tensor
