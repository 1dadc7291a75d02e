"""The models that `fshard plan` knows, and the training step that it plans for them."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fshard
from fshard.cli import llama
from fshard.cli.train.models import lora_config, quantization_config
from fshard.core.mesh import Mesh
from fshard.interop.hf import hub, quantize
from fshard.interop.hf.compat import library
from fshard.interop.hf.lora import with_adapters
from fshard.interop.hf.parallel.module import from_model
from fshard.plan.analysis.timeline import Machine
from fshard.plan.planner import make_plan
from fshard.plan.report.plan import Plan, as_plan
from fshard.plan.schedule import Schedule
from fshard.plan.trace.capture import record
from fshard.plan.trace.inputs import Arguments
from fshard.sharding import pytree
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import local_tensor
from fshard.utils.errors import FshardError

PRECISIONS = ("fp32", "bf16", "bf16-reduce")
"""`bf16` gathers and computes in bfloat16. `bf16-reduce` also reduces gradients in it."""
_BUILT_IN = llama.Config(vocabulary=4096, width=384, layers=6, heads=6)
_REMEDY = "Give --model a Hugging Face name, a folder with a config.json, or such a file."


class Model(NamedTuple):
    """Its tensors are on the meta device. `loss` takes gathered weights, buffers and tokens."""

    name: str
    params: Tree
    frozen: Tree
    buffers: Tree
    loss: Callable[[Tree, Tree, Tensor], Tensor]
    rule: Any = None
    local: Any = ()


def built_in(*, remat: bool = False) -> Model:
    def loss(params: Tree, buffers: Tree, tokens: Tensor) -> Tensor:
        return llama.loss(_BUILT_IN, params, tokens, tokens.roll(-1, -1), remat=remat)

    return Model("the built-in decoder", llama.shapes(_BUILT_IN), {}, {}, loss)


def hugging_face(
    name: str,
    mesh: Mesh,
    *,
    remat: bool,
    lora: int | None = None,
    narrow: bool = False,
    quantized: str | None = None,
) -> Model:
    """The model, split over the axes "tensor" and "expert" if `mesh` has them.

    As in `fshard train`, the weights that `lora` freezes are stored in bfloat16 if `narrow`.
    """
    module = _weightless(name, torch.bfloat16 if lora and narrow else torch.float32)
    blocks = hub.layer_classes(module) if remat else []
    if remat and not blocks:
        raise FshardError(f"{name} names no blocks to recompute. Use --memory in place of --remat.")
    tensor, expert = (axis if axis in mesh.names else None for axis in ("tensor", "expert"))
    if quantization := quantize.parsed(quantization_config(quantized, module.config), "--quantize"):
        quantize.check_use(name, lora, tensor)
    if lora:
        chosen = quantize.chosen_layers(module, quantization, {})
        module, origins = with_adapters(module, lora_config(lora), seed=0)
        quantize.quantize_layers(module, origins, chosen)
    apply, *trees, rule = from_model(
        module.train(), mesh, tensor_axis=tensor, expert_axis=expert, remat=blocks
    )
    params, frozen, buffers = pytree.map_leaves(
        lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), trees
    )

    def loss(weights: Tree, buffers: Tree, tokens: Tensor) -> Tensor:
        output, _ = apply(weights, buffers, input_ids=tokens, labels=tokens, use_cache=False)
        value: Tensor = output.loss
        return value

    return Model(name, params, frozen, buffers, loss, rule, apply.local)


def _weightless(name: str, dtype: torch.dtype) -> Any:
    is_path = os.path.isabs(name) or name.startswith(".") or name.endswith(".json")
    if is_path and not os.path.exists(name):
        raise FshardError(f"{name} does not exist. {_REMEDY}")
    transformers = library("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        return hub.build(config, transformers.AutoModelForCausalLM, dtype).requires_grad_()
    except Exception as error:  # transformers has no one class for a bad name or config.
        raise FshardError(
            f"Cannot build a causal language model from {name}: {hub.cause(error)} {_REMEDY}"
        ) from error


class Workload:
    """A training step with fp32 shards, clipping and AdamW, which donates its state."""

    def __init__(
        self,
        model: Model,
        mesh: Mesh,
        batch: tuple[int, int],
        precision: str,
        *,
        microbatches: int = 1,
        offload: bool = False,
    ) -> None:
        self.model, self.mesh, self.batch, self.precision = model, mesh, batch, precision
        self._microbatches, self._offload = microbatches, offload
        self._adamw = fshard.optim.adamw()
        params, frozen = (
            fshard.shard(x, mesh, rule=model.rule) for x in (model.params, model.frozen)
        )
        state: Tree = params, self._adamw.init(params), frozen
        self._params, self._moments, self._frozen = fshard.to_host(state) if offload else state

    def state_bytes(self) -> dict[str, int]:
        """What a rank holds between steps."""
        trees = {"parameters": self._params, "frozen": self._frozen, "moments": self._moments}
        leaves = {name: pytree.leaves(tree) for name, tree in trees.items() if tree}
        return {name: sum(local_tensor(x).nbytes for x in xs) for name, xs in leaves.items()}

    def plan(self, schedule: Schedule, machine: tuple[Machine, float] | None = None) -> Plan:
        """As `jit` plans, but for a given machine, and also where nothing fits."""
        tokens = torch.empty(self.batch, dtype=torch.int64, device="meta")
        state = self._params, self._moments, self._frozen, self.model.buffers
        arguments = Arguments((*state, tokens), {})
        program = record(self._step, arguments, arguments.worlds()).program
        donated = [i for i, position in enumerate(arguments.positions) if position in (0, 1)]
        return as_plan(make_plan(program, donated, schedule, machine=machine).summary)

    def _step(self, params: Tree, moments: Tree, frozen: Tree, buffers: Tree, batch: Tensor) -> Any:
        sharded = self.model.loss
        if self.precision == "bf16":
            sharded = fshard.cast(sharded, torch.bfloat16)
        sharded = fshard.fsdp(sharded, local=self.model.local)
        if self.precision == "bf16-reduce":
            sharded = fshard.cast(sharded, torch.bfloat16)
        if self._offload:
            sharded = fshard.offload(sharded)

        def loss(params: Tree, tokens: Tensor) -> Tensor:
            return sharded(params | frozen, buffers, tokens)

        count = self._microbatches
        gradient = fshard.accumulate(loss, count) if count > 1 else fshard.value_and_grad(loss)
        value, grads = gradient(params, batch)
        grads, _ = fshard.optim.clip_by_global_norm(grads, 1.0)
        return *self._adamw.step(params, grads, moments), value
