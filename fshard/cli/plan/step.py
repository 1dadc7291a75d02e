"""The training step that `fshard plan` plans: fp32 shards, clipping, AdamW, all donated."""

from typing import Any

import torch
from torch import Tensor

import fshard
from fshard.cli.plan.models import Model
from fshard.core import Mesh
from fshard.plan.budget.search import Search
from fshard.plan.ir.graph import Program, Value
from fshard.plan.passes.pipeline import run_passes
from fshard.plan.report.plan import Plan, summarize
from fshard.plan.report.timeline import Machine
from fshard.plan.schedule import Schedule
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments
from fshard.sharding import Tree, local_tensor, pytree

PRECISIONS = ("fp32", "bf16", "bf16-reduce")
"""`bf16` gathers and computes in bfloat16. `bf16-reduce` also reduces gradients in it."""


class Workload:
    """Plans as `jit` does, but for a given machine, and also where nothing fits."""

    def __init__(self, model: Model, mesh: Mesh, batch: tuple[int, int], precision: str) -> None:
        self.model, self.mesh, self.batch, self.precision = model, mesh, batch, precision
        self.parameters = sum(x.numel() for x in pytree.leaves(model.params))
        self._adamw = fshard.optim.adamw()
        self._params = fshard.shard(model.params, mesh, rule=model.rule)
        self._moments = self._adamw.init(self._params)

    def resident_bytes(self) -> dict[str, int]:
        trees = {"parameters": self._params, "moments": self._moments}
        return {k: sum(local_tensor(x).nbytes for x in pytree.leaves(v)) for k, v in trees.items()}

    def plan(self, schedule: Schedule, machine: tuple[Machine, float] | None = None) -> Plan:
        program, donated = self._record()
        if schedule.memory is None:
            return summarize(run_passes(program, schedule, donated))
        search = Search(program, schedule, donated, machine=machine)
        return (search.fastest if search.fits else search.smallest).plan

    def _record(self) -> tuple[Program, set[Value]]:
        loss = self.model.loss
        if self.precision == "bf16":
            loss = fshard.cast(loss, torch.bfloat16)
        loss = fshard.fsdp(loss, local=self.model.local)
        if self.precision == "bf16-reduce":
            loss = fshard.cast(loss, torch.bfloat16)

        def step(params: Tree, moments: Tree, buffers: Tree, tokens: Tensor) -> Any:
            value, grads = fshard.value_and_grad(loss)(params, buffers, tokens)
            grads, _ = fshard.optim.clip_by_global_norm(grads, 1.0)
            return *self._adamw.step(params, grads, moments), value

        tokens = torch.empty(self.batch, dtype=torch.int64, device="meta")
        arguments = Arguments((self._params, self._moments, self.model.buffers, tokens), {})
        program = record(step, arguments, arguments.worlds()).program
        places = zip(program.inputs, arguments.positions, strict=False)
        return program, {value for value, position in places if position in (0, 1)}
