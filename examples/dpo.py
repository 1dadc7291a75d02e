"""Direct preference optimization of LoRA adapters. Needs `pip install 'fshard[hf]'`.

The reference policy is the same sharded base with its adapters off, so it costs no memory. The
model is tiny and random, so that nothing is downloaded. It learns to prefer counting up.
"""

import tempfile
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import fshard
from fshard import optim

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.

VOCABULARY, PROMPT, BETA, RATE = 16, 2, 0.5, 0.02
LORA = LoraConfig(r=4, target_modules="all-linear")


def save_tiny_model(folder: str) -> None:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def pairs(step: int, rank: int) -> Tensor:
    """Eight chosen sequences, then eight rejected ones. Each pair shares a prompt."""
    generator = torch.Generator().manual_seed(1000 * step + rank)
    first = torch.randint(VOCABULARY, (8, 1), generator=generator)
    offsets = torch.tensor([[0, 1, 2, 3, 4], [0, 1, 0, -1, -2]])
    return torch.cat([first + row for row in offsets]) % VOCABULARY


def log_probability(model: nn.Module, tokens: Tensor) -> Tensor:
    """The log-probability of each sequence's answer, given its prompt."""
    logits = model(input_ids=tokens, use_cache=False).logits[:, PROMPT - 1 : -1]
    return logits.log_softmax(-1).gather(-1, tokens[:, PROMPT:, None]).sum((1, 2))


def dpo_loss(model: Any, tokens: Tensor) -> Tensor:
    with torch.no_grad(), model.disable_adapter():
        reference = log_probability(model, tokens)
    chosen, rejected = (log_probability(model, tokens) - reference).chunk(2)
    return -F.logsigmoid(BETA * (chosen - rejected)).mean()


def main(mesh: fshard.Mesh, name: str, steps: int = 20) -> list[float]:
    apply, adapters, frozen, buffers = fshard.from_pretrained(name, mesh, lora=LORA, train=True)
    adamw = optim.adamw(RATE)

    def loss(adapters: Tree, frozen: Tree, tokens: Tensor) -> Tensor:
        return apply.method(dpo_loss)(adapters | frozen, buffers, tokens)[0]

    def step(
        adapters: Tree, moments: Tree, frozen: Tree, tokens: Tensor
    ) -> tuple[Tree, Tree, Tensor]:
        value, grads = fshard.value_and_grad(fshard.fsdp(loss))(adapters, frozen, tokens)
        return *adamw.step(adapters, grads, moments), value

    step, moments, losses = fshard.jit(step, donate=(0, 1)), adamw.init(adapters), []
    for number in range(steps):
        tokens = pairs(number, mesh.rank).to(mesh.device)
        adapters, moments, value = step(adapters, moments, frozen, tokens)
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        losses, _ = fshard.launch(main, folder, ranks=2)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
