"""The names that pickles of an earlier release hold, so that `torch.load` still opens them."""

import sys
from typing import Any

from fshard.core import layout, mesh
from fshard.plan.analysis import memory, summary
from fshard.plan.report import plan
from fshard.sharding import sharded

_MODULES = {"core.sharded": sharded, "plan.plan": plan, "plan.memory": memory}
_MODULES |= {"plan.report.summary": summary}
_FIELDS = {"splits": "placements", "tail": "global_tail", "rest": "offload", "origin": "tree_id"}
_FIELDS |= {"job": "world", "whole": "parent"}


def _set_state(self: object, state: dict[str, Any]) -> None:
    vars(self).update({_FIELDS.get(name, name): x for name, x in state.items() if name != "key"})


sys.modules.update({f"fshard.{name}": module for name, module in _MODULES.items()})
vars(layout)["Rest"] = layout.OffloadTarget
vars(plan).update(Collective=summary.Collective, Step=summary.Step)
layout.Layout.__setstate__ = mesh.Mesh.__setstate__ = _set_state  # type: ignore[attr-defined]
