"""Dropout along a tensor axis is equal on replicas and independent on blocks, however seeded."""

import itertools

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import fshard

from support.oracle import close
from support.pool import on

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
RATES = {"attention_dropout": 0.5, "residual_dropout": 0.2, "embedding_dropout": 0.2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("starcoder2")
    hf.Starcoder2ForCausalLM(hf.Starcoder2Config(**SIZES, **RATES)).save_pretrained(path)
    return path


def loaded(mesh, folder, **options):
    config = hf.AutoConfig.from_pretrained(folder, attn_implementation="eager")
    apply, params, frozen, buffers = fshard.from_pretrained(
        folder, mesh, config=config, train=True, tensor_axis="shard", **options
    )
    ids = (torch.arange(64, device=mesh.device) % 32).view(4, 16)
    return apply, params, frozen, buffers, {"input_ids": ids, "labels": ids, "use_cache": False}


def agreement(a, b):
    return (a == b).float().mean().item()


@pytest.mark.slow
@on(2, "sim 2")
def test_hidden_states_are_equal_and_heads_drop_independently(mesh, folder):
    apply, params, _, buffers, batch = loaded(mesh, folder)

    def f(params):
        output, _ = apply(params, buffers, **batch, output_attentions=True)
        dropped = torch.stack(output.attentions) == 0
        return output.logits, dropped[..., 8:, :8]

    plain = fshard.fsdp(f, local=apply.local)
    ways, results = [plain, fshard.jit(plain), fshard.fsdp(f, local=apply.local, lazy=True)], []
    for way, seed in itertools.product(ways, (0, mesh.rank)):
        torch.manual_seed(seed)
        results.append(way(params))
        logits, masks = (fshard.all_gather(x[None], mesh) for x in results[-1])
        assert torch.equal(*logits)
        # Between ranks, between layers and between calls. Each compares 512 draws or more.
        for pair in (masks, masks[0], (results[-1][1], way(params)[1])):
            assert 0.42 < agreement(*pair) < 0.58
    close(results[2:], 2 * results[:2], 1e-5)


@pytest.mark.slow
@on(2)
def test_adapters_drop_by_their_inputs_and_recomputation_repeats_it(mesh, folder):
    lora = peft.LoraConfig(
        r=2, target_modules="all-linear", lora_dropout=0.5, init_lora_weights=False
    )
    apply, params, frozen, buffers, batch = loaded(mesh, folder, lora=lora)

    def masks(model):
        found = {}
        for name, part in model.named_modules():
            if isinstance(part, nn.Dropout):
                part.register_forward_hook(lambda _, x, y, name=name: found.update({name: y == 0}))
        model(**batch)
        return found

    torch.manual_seed(mesh.rank)
    found = fshard.fsdp(apply.method(masks), local=apply.local)(params | frozen, buffers)[0]
    assert len(found) == 12
    for name, mask in found.items():
        is_split = "o_proj" in name or "c_proj" in name
        same = agreement(*fshard.all_gather(mask[None], mesh))
        assert same < 0.7 if is_split else same == 1, name

    def gradient(apply, mode):
        loss = fshard.fsdp(lambda p, q: apply(p | q, buffers, **batch)[0].loss, local=apply.local)
        torch.manual_seed(mesh.rank)
        return fshard.gather(mode(fshard.grad(loss))(params, frozen))

    expected = gradient(apply, lambda f: f)
    recomputing = loaded(mesh, folder, lora=lora, remat=True)[0]
    for mode in (lambda f: f, fshard.jit):
        close(gradient(recomputing, mode), expected, 1e-5)
