"""Fine-tunes LoRA adapters on a frozen, sharded Llama. Needs `pip install 'fshard[hf]'`.

The model is tiny and random, so that nothing is downloaded. It learns to count.
"""

from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

import fshard
from fshard import optim

Tree = Any  # Nested dicts, lists and tuples of sharded tensors.

CONFIG = LlamaConfig(
    vocab_size=16,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=1,
    num_attention_heads=2,
    initializer_range=0.2,
    use_cache=False,
)


def main(mesh: fshard.Mesh) -> list[float]:
    torch.manual_seed(0)
    lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    model = get_peft_model(LlamaForCausalLM(CONFIG), lora)
    apply, adapters, frozen, buffers = fshard.from_module(model)
    adapters, frozen = fshard.shard((adapters, frozen), mesh)
    buffers = fshard.tree.map(lambda x: x.to(mesh.device), buffers)

    def loss(adapters: Tree, frozen: Tree, tokens: Tensor) -> Tensor:
        output, _ = apply(adapters | frozen, buffers, input_ids=tokens, labels=tokens)
        return output.loss

    adamw = optim.adamw(0.02)

    def step(
        adapters: Tree, moments: Tree, frozen: Tree, tokens: Tensor
    ) -> tuple[Tree, Tree, Tensor]:
        # Only the first argument is differentiated: the base has no gradients and no moments.
        value, grads = fshard.value_and_grad(fshard.fsdp(loss))(adapters, frozen, tokens)
        return *adamw.step(adapters, grads, moments), value

    step = fshard.jit(step, donate=(0, 1))
    moments, losses = adamw.init(adapters), []
    torch.manual_seed(1 + mesh.rank)
    for _ in range(30):
        tokens = (torch.randint(16, (8, 1)) + torch.arange(8)) % 16
        adapters, moments, value = step(adapters, moments, frozen, tokens.to(mesh.device))
        losses.append(value.item())
    return losses


if __name__ == "__main__":
    losses, _ = fshard.launch(main, ranks=2)
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f}")
