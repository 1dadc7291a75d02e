"""examples/trainer.py, against transformers' own Trainer under DDP."""

import contextlib
import os
from unittest import mock

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file
from torch import nn
from transformers import Trainer, TrainingArguments

import fshard

from support import pool
from support.examples import example
from support.pool import long, on

pytestmark = pytest.mark.slow

SETTINGS = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 0.02,
    "warmup_steps": 1,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "logging_steps": 1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "disable_tqdm": True,
}


@contextlib.contextmanager
def as_launched(mesh):
    """accelerate reads the job from the environment, and keeps what it read in globals."""
    ranks = {"RANK": mesh.rank, "WORLD_SIZE": mesh.size, "LOCAL_WORLD_SIZE": mesh.size}
    with mock.patch.dict(os.environ, {k: str(x) for k, x in ranks.items()}, OMP_NUM_THREADS="1"):
        try:
            yield example("trainer")
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()


def texts(rows):
    """Rows with different numbers of labels, so that a wrong weighting shows."""
    tokens = torch.randint(16, (rows, 8), generator=torch.Generator().manual_seed(rows))
    masked = [row.masked_fill(torch.arange(8) < i % 6, -100) for i, row in enumerate(tokens)]
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, masked, strict=True)]


def llama():
    model = example("trainer").make_model()
    model.model.layers[0].self_attn.attention_dropout = 0.1
    return model


def pretrained():
    """Such a model picks kernels for its device on each change of mode, if `kernels` is there."""
    model = llama()
    return type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())


def lora():
    import peft

    return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules="all-linear"))


class Normed(nn.Module):
    """It has buffers that change, and a loss that the Trainer must divide for accumulation."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = nn.Embedding(16, 5), nn.BatchNorm1d(5), nn.Linear(5, 16)

    def forward(self, input_ids, labels):
        logits = self.head(self.norm(self.embed(input_ids).mT).mT)
        return {"loss": nn.functional.cross_entropy(logits.mT, labels), "logits": logits}


def trained(cls, make, folder, settings, resume=None, **options):
    """The logged numbers, and the weights of the model's file."""
    args = TrainingArguments(str(folder), use_cpu=pool.DEVICE.type == "cpu", **SETTINGS | settings)
    options |= {"train_dataset": texts(18), "eval_dataset": texts(7)}
    trainer = cls(make(), args, compute_metrics=mean_logit, **options)
    trainer.train(resume and str(resume))
    trainer.save_model()
    torch.distributed.all_reduce(torch.zeros(1))  # Rank 0 has written the file.
    names = ["loss", "grad_norm", "learning_rate"]
    names += [] if make is Normed else ["eval_loss", "eval_logit"]  # DDP's ranks differ in these.
    logs = [[log[name] for log in trainer.state.log_history if name in log] for name in names]
    assert all(logs)
    (file,) = folder.glob("*.safetensors")
    return logs, load_file(file)


def mean_logit(prediction):
    return {"logit": prediction.predictions.mean()}


@pytest.mark.parametrize(
    ("make", "settings", "tolerance"),
    [
        (llama, {}, 2e-5),
        (Normed, {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "cosine"}, 2e-5),
        long(lora, {"activation_checkpointing": True}, 2e-5),
        long(llama, {"load_best_model_at_end": True, "greater_is_better": True}, 2e-5),
        long(pretrained, {"label_smoothing_factor": 0.1, "neftune_noise_alpha": 5}, 2e-5),
        long(llama, {"lr_scheduler_type": "reduce_lr_on_plateau"}, 2e-5),
        long(llama, {"bf16": True, "optim": "sgd"}, 2e-3),
    ],
)
@on(2, long(1), long("sockets 3"))
def test_the_trainer_equals_ddp_and_resumes(mesh, make, settings, tolerance, tmp_path):
    # torch.save, which the Trainer's own checkpoints use, fails on a simulated GPU.
    unsaved = {"save_strategy": "no"} if mesh.device.type == "cuda" else {}
    with as_launched(mesh) as module:
        theirs = trained(Trainer, make, tmp_path / "ddp", settings | unsaved)
        ours = trained(module.ShardedTrainer, make, tmp_path / "run", settings, mesh=mesh)
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
        first = tmp_path / "run" / "checkpoint-2"
        again = trained(module.ShardedTrainer, make, tmp_path / "again", settings, first, mesh=mesh)
        torch.testing.assert_close(again, ours, rtol=0, atol=0)


@pytest.mark.long
@on("sim 2")
def test_the_trainer_equals_ddp_on_simulated_gpus(mesh, tmp_path):
    for make in (llama, Normed):
        folder = tmp_path / make.__name__
        test_the_trainer_equals_ddp_and_resumes.body(mesh, make, {}, 2e-5, folder)


@on(2)
def test_the_example_learns_and_refuses_by_name_what_it_cannot_do(mesh, tmp_path):
    def trainer(mesh=mesh, options=(), **settings):
        args = TrainingArguments(str(tmp_path), use_cpu=True, **settings)
        return module.ShardedTrainer(llama(), args, None, texts(4), mesh=mesh, **dict(options))

    with as_launched(mesh) as module:
        assert module.main(mesh, str(tmp_path)) < 1.2  # Guessing gives 2.8.
        with pytest.raises(ValueError, match="auto_find_batch_size"):
            trainer(auto_find_batch_size=True)
        sgd = torch.optim.SGD([torch.zeros(1)])
        with pytest.raises(ValueError, match="optimizers"):
            trainer(options={"optimizers": (sgd, None)})
        with pytest.raises(ValueError, match="processes=False"):
            trainer(fshard.abstract_mesh({"shard": 4}))
        with pytest.raises(fshard.FshardError, match="Adafactor"):
            trainer(optim="adafactor").train()
