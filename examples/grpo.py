"""Reinforcement learning in the style of GRPO. Needs `pip install 'fshard[hf]'`.

Each rank samples a group of answers to its own prompt, from the weights that are being trained.
Generation uses lazy gathering, so no rank holds the whole model, and each rank stops when its own
answers end. The model is tiny and random, so that nothing is downloaded. It learns to repeat the
token WANTED.
"""

import tempfile
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import fshard
from fshard import optim

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.

VOCABULARY, END, WANTED, GROUP, RATE = 8, 2, 5, 16, 0.01
SAMPLING = {"do_sample": True, "top_k": 0, "max_new_tokens": 4, "pad_token_id": END}


def save_tiny_model(folder: str) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, eos_token_id=END, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def reward(answers: Tensor) -> Tensor:
    return (answers == WANTED).sum(1) / SAMPLING["max_new_tokens"]


def grpo_loss(logits: Tensor, answers: Tensor, rewards: Tensor) -> Tensor:
    """Each group is used for one step, so the probability ratio is 1 and needs no clipping."""
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    ends = answers == END
    spoken = ends.cumsum(1) <= ends.long()  # Up to and including the first END.
    log_probabilities = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
    return -(advantages * (log_probabilities * spoken).sum(1) / spoken.sum(1)).mean()


def main(mesh: fshard.Mesh, name: str, steps: int = 20) -> list[float]:
    apply, params, _, buffers = fshard.from_pretrained(name, mesh)
    generate = fshard.fsdp(apply.method("generate"), lazy=True)

    def loss(params: Tree, prompts: Tensor, answers: Tensor, rewards: Tensor) -> Tensor:
        tokens = torch.cat([prompts, answers[:, :-1]], 1)
        output, _ = apply(params, buffers, input_ids=tokens, use_cache=False)
        return grpo_loss(output.logits[:, prompts.shape[1] - 1 :], answers, rewards)

    adamw, gradient = optim.adamw(RATE), fshard.grad(fshard.fsdp(loss, lazy=True))
    moments, update, means = adamw.init(params), fshard.jit(adamw.step, donate=(0, 2)), []
    torch.manual_seed(1 + mesh.rank)
    for _ in range(steps):
        prompts = torch.randint(3, VOCABULARY, (1, 3)).repeat(GROUP, 1).to(mesh.device)
        mask = torch.ones_like(prompts)
        with torch.no_grad():
            tokens, _ = generate(params, buffers, prompts, attention_mask=mask, **SAMPLING)
        answers = tokens[:, prompts.shape[1] :]
        rewards = reward(answers)
        params, moments = update(params, gradient(params, prompts, answers, rewards), moments)
        means.append(fshard.pmean(rewards.mean(), mesh).item())
    return means


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        rewards, _ = fshard.launch(main, folder, ranks=2)
    print(f"reward {rewards[0]:.2f} -> {rewards[-1]:.2f}")
