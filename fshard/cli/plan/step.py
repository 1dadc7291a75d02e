"""The models that `fshard plan` knows, and the training step that it plans for them."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fshard
from fshard.cli import llama
from fshard.core.mesh import Mesh
from fshard.interop.hf import compat
from fshard.interop.hf.compat import library
from fshard.interop.hf.parallel.module import from_model
from fshard.plan.analysis.summary import summarize
from fshard.plan.analysis.timeline import Machine
from fshard.plan.budget.search import Search
from fshard.plan.ir.graph import Program, Value
from fshard.plan.passes.pipeline import run_passes
from fshard.plan.report.plan import Plan, as_plan
from fshard.plan.schedule import Schedule
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import local_tensor
from fshard.utils.errors import FshardError

# The models that `fshard plan` knows, as meta tensors and a loss.


_BUILT_IN = llama.Config(vocabulary=4096, width=384, layers=6, heads=6)
_REMEDY = "Give --model a Hugging Face name, a folder with a config.json, or such a file."


class Model(NamedTuple):
    name: str
    params: Tree
    buffers: Tree
    loss: Callable[[Tree, Tree, Tensor], Tensor]
    """Takes gathered parameters, buffers and tokens."""
    rule: Any = None
    local: Any = ()


def load(name: str | None, mesh: Mesh, *, remat: bool) -> Model:
    """The model, split over the axes "tensor" and "expert" if `mesh` has them."""
    if name is not None:
        return _hugging_face(name, mesh, remat)
    if mesh.names & {"tensor", "expert"}:
        raise FshardError(
            f"--tensor-parallel and --expert-parallel follow a model's own plan. {_REMEDY}"
        )
    return built_in(_BUILT_IN, remat=remat)


def built_in(config: llama.Config, *, remat: bool = False) -> Model:
    def loss(params: Tree, buffers: Tree, tokens: Tensor) -> Tensor:
        return llama.loss(config, params, tokens, tokens.roll(-1, -1), remat=remat)

    return Model("the built-in decoder", llama.shapes(config), {}, loss)


def _hugging_face(name: str, mesh: Mesh, remat: bool) -> Model:
    module = _weightless(name).train().requires_grad_()
    listed = (compat.of(module, "block_names") or ()) if remat else ()
    blocks = {type(part) for part in module.modules() if type(part).__name__ in listed}
    if remat and not blocks:
        raise FshardError(f"{name} names no blocks to recompute. Use --memory in place of --remat.")
    tensor, expert = (axis if axis in mesh.names else None for axis in ("tensor", "expert"))
    apply, params, _, buffers, rule = from_model(
        module, mesh, tensor_axis=tensor, expert_axis=expert, remat=blocks
    )

    def loss(params: Tree, buffers: Tree, tokens: Tensor) -> Tensor:
        output, _ = apply(params, buffers, input_ids=tokens, labels=tokens, use_cache=False)
        value: Tensor = output.loss
        return value

    return Model(name, params, buffers, loss, rule, apply.local)


def _weightless(name: str) -> Any:
    is_path = os.path.isabs(name) or name.startswith(".") or name.endswith(".json")
    if is_path and not os.path.exists(name):
        raise FshardError(f"{name} does not exist. {_REMEDY}")
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):
            return transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:  # transformers has no one class for a bad name or config.
        cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
        raise FshardError(
            f"Cannot build a causal language model from {name}: {cause}. {_REMEDY}"
        ) from error


# The training step that `fshard plan` plans: fp32 shards, clipping, AdamW, all donated.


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
            return as_plan(summarize(run_passes(program, schedule, donated)))
        search = Search(program, schedule, donated, machine=machine)
        return as_plan((search.fastest if search.fits else search.smallest).summary)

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
