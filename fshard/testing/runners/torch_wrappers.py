"""FSDP2, FSDP1 and DDP. Each is imported when it is used, since that takes seconds."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fshard.core.mesh import Mesh
from fshard.sharding.pytree import Tree
from fshard.testing.comm_log import ROOT, CommLog
from fshard.testing.models import Loss, Objective, blocks_of
from fshard.testing.options import Options
from fshard.testing.runners.torch_base import Named, TorchRunner, device_mesh, full_tensor
from fshard.utils import torch_compat


class Wrapper(TorchRunner):
    """A peer that the options set up."""

    def __init__(self, model: nn.Module, loss: Loss, mesh: Mesh, options: Options) -> None:
        self.loss, self.mesh, self.options = loss, mesh, options
        blocks = blocks_of(model, options)
        if options.compile:
            torch.compiler.reset()  # Earlier peers would count towards its limit of recompiles.
        for block in blocks.values() if options.remat or options.compile else ():
            forward: Any = block.forward
            if options.remat:
                forward = functools.partial(checkpoint, forward, use_reentrant=False)
            if options.compile:
                forward = torch.compile(forward, fullgraph=True, options={"fallback_random": True})
            vars(block)["forward"] = forward
        tap = CommLog(mesh, {ROOT: model} | blocks)
        wrapped = self.wrap(model, list(blocks.values()))
        optimizer = options.torch_optimizer(wrapped.parameters())
        super().__init__(wrapped, optimizer, tap, loss, mesh, options)

    @staticmethod
    @abc.abstractmethod
    def obstacle(mesh: Mesh, options: Options) -> str | None:
        """Why this peer cannot run these options here."""

    @abc.abstractmethod
    def wrap(self, model: nn.Module, blocks: list[nn.Module]) -> Any: ...

    def reduce_dtype(self, model: nn.Module) -> torch.dtype | None:
        if self.options.narrow_reduce or self.options.dtype is None:
            return self.options.dtype
        return next(x.dtype for x in model.parameters() if x.requires_grad)


class Fsdp2(Wrapper):
    @staticmethod
    def obstacle(mesh: Mesh, options: Options) -> str | None:
        return "FSDP2 has no offload to disk." if options.offload == "disk" else None

    def wrap(self, model: nn.Module, blocks: list[Any]) -> Any:
        from torch.distributed import fsdp

        options, reduce_dtype = self.options, self.reduce_dtype(model)
        offload = fsdp.OffloadPolicy()
        if options.offload:
            offload = fsdp.CPUOffloadPolicy(pin_memory=self.mesh.device.type == "cuda")
        for unit in (*blocks, model):
            fsdp.fully_shard(
                unit,
                mesh=device_mesh(self.mesh),
                reshard_after_forward=options.reshard,
                mp_policy=fsdp.MixedPrecisionPolicy(
                    options.dtype, reduce_dtype, cast_forward_inputs=unit is model
                ),
                offload_policy=offload,
            )
        # FSDP2 is one unit ahead by itself. A unit told to prefetch itself prefetches nothing.
        units: list[Any] = [model, *blocks]
        for i, unit in enumerate(units if options.prefetch != 1 else ()):
            unit.set_modules_to_forward_prefetch(units[i + 1 :][: options.prefetch])
            earlier = (blocks[: i - 1] if i else blocks)[::-1]
            unit.set_modules_to_backward_prefetch(earlier[: options.prefetch] or [unit])
        return model

    @contextlib.contextmanager
    def without_sync(self) -> Iterator[None]:
        self.model.set_requires_gradient_sync(False)
        yield
        self.model.set_requires_gradient_sync(True)

    def gradients(self) -> Named:
        return self.full(_gradients(self.model))

    def state(self) -> tuple[Named, Named]:
        params = self.full(dict(self.model.named_parameters()))
        return params, self.copies(self.model.named_buffers())

    def clip(self, max_norm: float) -> Tensor:
        norm: Tensor = full_tensor(super().clip(max_norm))
        return norm


class Fsdp1(Wrapper):
    @staticmethod
    def obstacle(mesh: Mesh, options: Options) -> str | None:
        if options.offload == "disk":
            return "FSDP1 has no offload to disk."
        if options.offload and mesh.device.type == "cpu":
            return "FSDP1's offload pins memory, which needs a GPU."
        return "FSDP1 prefetches one unit at most." if options.prefetch > 1 else None

    def wrap(self, model: nn.Module, blocks: list[nn.Module]) -> Any:
        from torch.distributed import fsdp
        from torch.distributed.fsdp.wrap import CustomPolicy

        options, grid, kinds = self.options, device_mesh(self.mesh), fsdp.ShardingStrategy
        groups = grid.get_group("shard")
        strategy = kinds.FULL_SHARD if options.reshard else kinds.SHARD_GRAD_OP
        if grid.ndim == 2:
            groups = groups, grid.get_group("replicate")
            strategy = (
                kinds.HYBRID_SHARD if options.reshard else torch_compat.hybrid_without_reshard
            )
        return fsdp.FullyShardedDataParallel(
            model,
            process_group=groups,
            sharding_strategy=strategy,
            cpu_offload=fsdp.CPUOffload(offload_params=bool(options.offload)),
            auto_wrap_policy=CustomPolicy(lambda module: module in blocks),
            backward_prefetch=fsdp.BackwardPrefetch.BACKWARD_PRE if options.prefetch else None,
            forward_prefetch=bool(options.prefetch),
            mixed_precision=fsdp.MixedPrecision(options.dtype, self.reduce_dtype(model)),
            device_id=self.mesh.device,
            use_orig_params=True,
        )

    def without_sync(self) -> Any:
        return self.model.no_sync()

    def gradients(self) -> Named:
        with self.model.summon_full_params(self.model, writeback=False, with_grads=True):
            return self.copies(_gradients(self.model))

    def state(self) -> tuple[Named, Named]:
        with self.model.summon_full_params(self.model, writeback=False):
            params, buffers = self.model.named_parameters(), self.model.named_buffers()
            return self.copies(params), self.copies(buffers)

    def clip(self, max_norm: float) -> Tensor:
        norm: Tensor = self.model.clip_grad_norm_(max_norm)
        return norm


class Ddp(Wrapper):
    @staticmethod
    def obstacle(mesh: Mesh, options: Options) -> str | None:
        if options.dtype is not None:
            return "DDP has no public setting for the dtype of its parameters."
        return "DDP has no offload." if options.offload else None

    def wrap(self, model: nn.Module, blocks: list[nn.Module]) -> Any:
        self._inner = model
        wrapper: Any = nn.parallel.DistributedDataParallel
        # Buffers stay per rank, as on every other side. torch 2.13 renames the switch.
        renamed = "forward_sync_buffers" in inspect.signature(wrapper).parameters
        switch = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        return wrapper(Objective(model, self.loss), find_unused_parameters=True, **switch)

    def plain_model(self) -> Any:
        return self._inner

    def value(self, batch: Tree) -> Tensor:
        value: Tensor = self.model(batch)
        return value

    def without_sync(self) -> Any:
        return self.model.no_sync()

    def gradients(self) -> Named:
        return self.copies(_gradients(self._inner))

    def state(self) -> tuple[Named, Named]:
        return self.copies(self._inner.named_parameters()), self.copies(self._inner.named_buffers())


def _gradients(model: nn.Module) -> Named:
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


WRAPPERS: dict[str, type[Wrapper]] = {"fsdp2": Fsdp2, "fsdp1": Fsdp1, "ddp": Ddp}
PEERS = (*WRAPPERS, "single")
