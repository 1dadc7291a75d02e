"""FSDP2, FSDP1 and DDP. Each is imported when it is used, since that takes seconds."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fshard.core import Mesh
from fshard.distributed import agree
from fshard.sharding import Tree
from fshard.testing.models import Objective
from fshard.testing.options import Options
from fshard.testing.runners.torch_base import Named, TorchRunner, device_mesh
from fshard.utils import leaf, torch_compat


class Fsdp2(TorchRunner):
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
        return self._full(_gradients(self.model))

    def state(self) -> tuple[Named, Named]:
        params = self._full(dict(self.model.named_parameters()))
        return params, self.copies(self.model.named_buffers())

    def clip(self, max_norm: float) -> Tensor:
        norm: Tensor = _full(super().clip(max_norm))
        return norm

    def _full(self, named: Named) -> Named:
        fingerprints = [(leaf(name), f"held as {type(x).__name__}") for name, x in named.items()]
        agree(self.mesh, fingerprints, "The peer's ranks have parted ways.")
        with torch.no_grad():
            return self.copies((name, _full(x)) for name, x in named.items())


class Fsdp1(TorchRunner):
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


class Ddp(TorchRunner):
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
        wrapped = wrapper(Objective(model, self.loss), find_unused_parameters=True, **switch)
        wrapped.register_comm_hook(self.mesh.size, _average)
        return wrapped

    def value(self, batch: Tree) -> Tensor:
        value: Tensor = self.model(batch)
        return value

    def without_sync(self) -> Any:
        return self.model.no_sync()

    def gradients(self) -> Named:
        return self.copies(_gradients(self._inner))

    def state(self) -> tuple[Named, Named]:
        return self.copies(self._inner.named_parameters()), self.copies(self._inner.named_buffers())


def _average(ranks: int, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:  # type: ignore[name-defined]
    """DDP's own reduction, made from Python so that it can be listed."""
    work: Any = dist.all_reduce(bucket.buffer().div_(ranks), async_op=True)
    future: torch.futures.Future[Tensor] = work.get_future().then(lambda done: done.value()[0])
    return future


def _gradients(model: nn.Module) -> Named:
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


def _full(x: Any) -> Any:
    return x.full_tensor() if hasattr(x, "full_tensor") else x


WRAPPERS: dict[str, type[TorchRunner]] = {"fsdp2": Fsdp2, "fsdp1": Fsdp1, "ddp": Ddp}
PEERS = (*WRAPPERS, "single")
