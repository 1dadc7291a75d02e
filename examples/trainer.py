"""transformers' `Trainer` on sharded weights. Needs `pip install 'fshard[hf]'`.

Copy `ShardedMixin`, and put it before `Trainer`, or a subclass, among your trainer's bases. The
Trainer keeps its loop, data, losses, schedulers, callbacks and logs. Only the weights, their
gradients and the optimizer's state become fshard's.

This is an example and not API, because it overrides private methods of `Trainer`, which change
between releases. It is tested with transformers 5.27.

The model here is tiny and random, so that nothing is downloaded. It learns to count.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import optree
import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import fshard
from fshard import optim

UNSUPPORTED = [
    *("fp16", "fp16_full_eval", "bf16_full_eval", "deepspeed", "fsdp", "parallelism_config"),
    *("torch_compile", "auto_find_batch_size", "push_to_hub", "save_on_each_node"),
]


def drop_weights(model: nn.Module) -> None:
    """Unlike `model.to("meta")`, this keeps the buffers, and keeps tied weights tied."""
    for module in model.modules():
        if getattr(module, "use_kernels", False):
            module.use_kernels = False  # Else train() looks for the hub's kernels for "meta".
    blanks = {x: nn.Parameter(x.to("meta"), x.requires_grad) for x in model.parameters()}
    for path, weight in list(model.named_parameters(remove_duplicate=False)):
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, blanks[weight])


class ShardedOptimizer(torch.optim.Optimizer):
    """Looks like torch's optimizers to the Trainer and its schedulers, and updates the shards."""

    def __init__(self, trainer: "ShardedMixin") -> None:
        cls, settings = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(
            trainer.args, trainer.model
        )
        super().__init__([torch.zeros(())], {"lr": settings.get("lr", trainer.args.learning_rate)})
        self.trainer, self.rate = trainer, torch.zeros((), dtype=torch.float64)
        decayed = set(trainer.get_decay_parameter_names(trainer.model))
        groups = {
            name: optim.from_torch(cls, **settings | {"lr": self.rate, "weight_decay": decay})
            for name, decay in [("decay", trainer.args.weight_decay), ("no decay", 0.0)]
        }
        both = optim.partition(groups, lambda path, _: "decay" if path in decayed else "no decay")
        self.moments, self.update = both.init(trainer.params), fshard.jit(both.step, donate=(0, 2))

    def step(self, closure: None = None) -> None:
        self.rate.fill_(self.param_groups[0]["lr"])
        grads = self.trainer.gradients()
        self.trainer.params = optree.tree_map(Tensor.detach, self.trainer.params)
        params, self.moments = self.update(self.trainer.params, grads, self.moments)
        self.trainer.set_params(params)


class ShardedMixin:
    """Takes the arguments of the trainer that follows it, and this rank's `mesh`.

    `self.model` is left without weights. It has them only within `compute_loss` and
    `prediction_step`, where each is gathered when it is used.
    """

    def __init__(self, *args: Any, mesh: fshard.Mesh, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mesh = mesh
        self._check_settings()
        _, params, frozen, buffers = fshard.from_module(self.model)
        params, self.frozen = fshard.shard((params, frozen), mesh)
        self.set_params(params)
        self.buffers = fshard.tree.map(lambda x: x.to(mesh.device), buffers)
        drop_weights(self.model)
        # This adds autocast if `bf16` is set, and no DDP.
        self.accelerator.prepare_model(self.model, device_placement=False, evaluation_mode=True)
        # These are wrapped and not overridden, so that a subclass's own versions get weights too.
        self.compute_loss = self._with_weights(self.compute_loss)
        self.prediction_step = self._with_weights(self.prediction_step)

    def _check_settings(self) -> None:
        if self.args.world_size != self.mesh.size or self.args.n_gpu > 1:
            raise ValueError(
                f"The mesh has {self.mesh.size} ranks, but the Trainer sees "
                f"{self.args.world_size} processes and {self.args.n_gpu} GPUs in this one. Each "
                "rank needs a process of its own, so launch(processes=False) cannot serve, and at "
                "most one GPU. On CPUs, set use_cpu=True."
            )
        given = {name: getattr(self.args, name, None) for name in UNSUPPORTED}
        given |= {"model_init": self.model_init, "optimizers": self.optimizer}
        if names := [name for name, value in given.items() if value]:
            raise ValueError(f"ShardedMixin does not support {', '.join(names)}. Leave that out.")

    def _with_weights(self, method: Callable[..., Any]) -> Callable[..., Any]:
        weightless = self.model

        def call(_: nn.Module, *args: Any, **kwargs: Any) -> Any:
            def on_module(module: nn.Module) -> Any:
                self.model = module  # Subclasses use it, for example to switch adapters off.
                try:
                    return method(module, *args, **kwargs)
                finally:
                    self.model = weightless

            if self.model is not weightless:  # prediction_step calls compute_loss.
                return method(self.model, *args, **kwargs)
            # The Trainer changes the model as it goes: its mode, its hooks and its config.
            apply, *_ = fshard.from_module(weightless)
            gathering = fshard.fsdp(apply.method(on_module), lazy=True)
            result, changed = gathering(self.params | self.frozen, self.buffers)
            self.buffers |= changed
            return result

        return call

    # The model and its gradients.

    def set_params(self, params: dict[str, fshard.Sharded]) -> None:
        """Has the Trainer's backward() add up gradients in the `.grad` of each shard."""
        self.params = optree.tree_map(lambda x: x.detach().requires_grad_(), params)

    def gradients(self) -> dict[str, fshard.Sharded]:
        return optree.tree_map(
            lambda x: torch.zeros_like(x) if x.grad is None else x.grad, self.params
        )

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Only the shards go there."""

    def _wrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        return nn.ModuleList([self.model])  # The Trainer adds no DDP to a model that is wrapped.

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        if self.optimizer is None:
            self.optimizer = self.sharded_optimizer = ShardedOptimizer(self)
        return self.optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        grads = self.gradients()
        norm = fshard.tree.norm(grads)
        for shard in optree.tree_leaves(grads):
            shard.mul_((self.args.max_grad_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        return fshard.tree.norm(self.gradients()) if grad_norm is None else grad_norm

    @torch.no_grad()
    def _share_buffers(self) -> dict[str, Tensor]:
        """As in DDP, rank 0's buffers are the model's."""
        own = {name: self.buffers[name][None] for name, _ in self.model.named_buffers()}
        first = {name: x[0].clone() for name, x in fshard.all_gather(own, self.mesh).items()}
        self.buffers |= first
        return first

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        self._share_buffers()
        return super().evaluation_loop(*args, **kwargs)

    # Saving and resuming. A checkpoint has the usual model files, and fshard's beside them.

    @torch.no_grad()
    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Every rank must call this. Rank 0 collects the model in its host's memory."""
        buffers, full = self._share_buffers(), {}
        held = self.params | self.frozen | buffers
        for name, x in [*self.model.named_parameters(), *self.model.named_buffers()]:
            gathered = fshard.gather(held[name])
            full[x] = gathered.cpu() if self.args.should_save else None
        tensors = {name: full[x] for name, x in self.model.state_dict(keep_vars=True).items()}
        self._save(output_dir, tensors)
        if _internal_call:
            fshard.save(os.path.join(output_dir, "weights"), (self.params, buffers))
        fshard.psum(0, self.mesh)  # No rank goes on before the files are there.

    def _load_from_checkpoint(self, folder: str, model: nn.Module | None = None) -> None:
        like = self.params, self._share_buffers()
        params, buffers = fshard.load(os.path.join(folder, "weights"), like)
        self.set_params(params)
        self.buffers |= buffers

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(self.state.best_model_checkpoint)

    def _save_optimizer_and_scheduler(self, folder: str) -> None:
        state = {
            "moments": self.sharded_optimizer.moments,
            "rate": self.optimizer.param_groups[0]["lr"],
            "scheduler": self.lr_scheduler.state_dict(),
        }
        fshard.save(os.path.join(folder, "optimizer"), state)

    def _load_optimizer_and_scheduler(self, folder: str) -> None:
        like = {"moments": self.sharded_optimizer.moments, "rate": None, "scheduler": None}
        state = fshard.load(os.path.join(folder, "optimizer"), like)
        self.sharded_optimizer.moments = state["moments"]
        self.optimizer.param_groups[0]["lr"] = state["rate"]
        self.lr_scheduler.load_state_dict(state["scheduler"])


class ShardedTrainer(ShardedMixin, Trainer):
    pass


def make_model() -> LlamaForCausalLM:
    torch.manual_seed(0)  # Every rank builds the same weights.
    config = LlamaConfig(
        vocab_size=16,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return LlamaForCausalLM(config)


def make_data(rows: int) -> list[dict[str, Tensor]]:
    counts = [(start + torch.arange(8)) % 16 for start in range(rows)]
    return [{"input_ids": tokens, "labels": tokens} for tokens in counts]


def main(mesh: fshard.Mesh, folder: str) -> float:
    args = TrainingArguments(
        folder,
        use_cpu=mesh.device.type == "cpu",
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=0.03,
        num_train_epochs=4,
        save_steps=10,
        disable_tqdm=True,
    )
    trainer = ShardedTrainer(
        make_model(), args, train_dataset=make_data(64), eval_dataset=make_data(16), mesh=mesh
    )
    trainer.train()  # Or trainer.train(resume_from_checkpoint=True).
    trainer.save_model()
    return trainer.evaluate()["eval_loss"]


if __name__ == "__main__":
    loss, _ = fshard.launch(main, sys.argv[1] if sys.argv[1:] else "trainer-run", ranks=2)
    print(f"held-out loss {loss:.3f}")
