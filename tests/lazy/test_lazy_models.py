"""Models that `jit` cannot record, trained lazily for three steps beside one process."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import fshard

from support.oracle import close, refused
from support.pool import long, on, on_both, slow_except

SIZE = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZE |= {"num_attention_heads": 2, "vocab_size": 32}
DECODER = SIZE | {"num_key_value_heads": 1, "initializer_range": 0.2, "use_cache": False}
SMALL_BUCKETS = fshard.Schedule(bucket_bytes=4096)


def tokens(*shape):
    ids = torch.randint(3, 26, shape)
    return {"input_ids": ids, "labels": ids}


def qwen_vl():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {
        "out_hidden_size": 16,
        "patch_size": 2,
        "window_size": 8,
        "fullatt_block_indexes": [1],
    }
    marks = {"image_token_id": 30, "video_token_id": 31, "vision_start_token_id": 29}
    config = hf.Qwen2_5_VLConfig(
        text_config=DECODER | {"rope_parameters": rope}, vision_config=vision, **marks
    )

    def batch(rank, step):
        text = tokens(1, 9)
        if rank:
            return text
        text["input_ids"][0, 1:6] = torch.tensor([29, 30, 30, 30, 30])
        image = {"pixel_values": torch.randn(16, 24), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        return text | image | {"mm_token_type_ids": (text["input_ids"] == 30).int()}

    return hf.Qwen2_5_VLForConditionalGeneration(config), batch


def detr():
    sizes = {"d_model": 16, "num_queries": 4, "num_labels": 3} | {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
    }
    trunk = hf.ResNetConfig(
        embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], layer_type="basic"
    )

    def batch(rank, step):
        boxes = 0.2 + 0.3 * torch.rand(1 + rank, 4)
        labels = [{"class_labels": torch.randint(3, (1 + rank,)), "boxes": boxes}]
        return {"pixel_values": torch.randn(1, 3, 16, 16), "labels": labels}

    return hf.DetrForObjectDetection(hf.DetrConfig(backbone_config=trunk, **sizes)), batch


def wav2vec2():
    front = {"conv_dim": (8, 8), "conv_kernel": (4, 3), "conv_stride": (2, 2)}
    front |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    noise = {
        "layerdrop": 0.5,
        "mask_time_prob": 0.3,
        "mask_time_length": 2,
        "mask_time_min_masks": 1,
    }
    config = hf.Wav2Vec2Config(**SIZE | {"num_hidden_layers": 4}, **front, **noise)
    model = hf.Wav2Vec2ForCTC(config)
    return model, lambda *_: {"input_values": torch.randn(2, 80), "labels": tokens(2, 3)["labels"]}


def mixtral():
    config = hf.MixtralConfig(**DECODER, num_local_experts=8, experts_implementation="eager")
    return hf.MixtralForCausalLM(config), lambda *_: tokens(1, 3)


def dynamic_rope():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    config = hf.LlamaConfig(**DECODER, max_position_embeddings=8, rope_parameters=rope)
    lengths = [[24, 12, 7], [7, 20, 7], [12, 24, 16]]
    return hf.LlamaForCausalLM(config), lambda rank, step: tokens(1, lengths[rank][step])


def adapted():
    import peft

    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    model = peft.get_peft_model(hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER)), config)
    return model, lambda *_: {"input_ids": tokens(2, 6)["input_ids"]}


def own_loss(model, batch):
    return model(**batch).loss


def dpo_loss(model, batch):
    def margin():
        logits = model(**batch).logits[:, :-1].transpose(1, 2)
        chosen, rejected = -F.cross_entropy(
            logits, batch["input_ids"][:, 1:], reduction="none"
        ).sum(1)
        return chosen - rejected

    with torch.no_grad(), model.disable_adapter():
        reference = margin()
    return -F.logsigmoid(margin() - reference)


CASES = {
    make.__name__: (make, own_loss) for make in (qwen_vl, detr, wav2vec2, mixtral, dynamic_rope)
}
CASES["dpo"] = adapted, dpo_loss


def seeded(rank, step):
    np.random.seed(10 * step + rank)
    torch.manual_seed(10 * step + rank)


def in_one_process(model, loss, batch, ranks):
    """Each rank has its own copy of the model, for the state that it keeps."""
    copies, losses = [copy.deepcopy(model) for _ in range(ranks)], []
    for step in range(3):
        values = []
        for rank, one in enumerate(copies):
            seeded(rank, step)
            values.append(loss(one, batch(rank, step)))
        (value := sum(values) / ranks).backward()
        losses.append(value.detach())
        with torch.no_grad():
            for twins in zip(*(one.parameters() for one in copies), strict=True):
                total = sum(x.grad for x in twins if x.grad is not None)
                for x in twins:
                    x -= 0.01 * total
                    x.grad = None
    return losses, {name: x.detach() for name, x in copies[0].named_parameters() if x.requires_grad}


@pytest.mark.parametrize("case", slow_except(CASES, "mixtral", "dynamic_rope"))
@on(2, long("sockets 3"))
def test_three_steps_follow_one_process(mesh, case):
    (make, loss), sgd = CASES[case], fshard.optim.sgd(0.01)
    model, batch = make()
    expected = in_one_process(model.train(), loss, batch, mesh.size)
    apply, params, frozen, buffers = fshard.from_module(model)
    start, (params, frozen) = params, fshard.shard((params, frozen), mesh)

    def objective(params, frozen, buffers, batch):
        return apply.method(loss)(params | frozen, buffers, batch)

    gradient = fshard.value_and_grad(fshard.fsdp(objective, lazy=SMALL_BUCKETS), has_aux=True)
    moments, losses = sgd.init(params), []
    for step in range(3):
        seeded(mesh.rank, step)
        (value, changed), grads = gradient(params, frozen, buffers, batch(mesh.rank, step))
        (params, moments), buffers = sgd.step(params, grads, moments), buffers | changed
        losses.append(value)
    close((losses, params), expected, 2e-5)
    assert max((x - start[name]).abs().max() for name, x in expected[1].items()) > 1e-3

    args = params, frozen, buffers, batch(0, 0)
    if case == "dpo":
        close(fshard.jit(gradient)(*args)[1], fshard.gather(gradient(*args)[1]), 1e-5)
    else:
        with refused("lazy=True"):
            fshard.jit(gradient)(*args)


@on_both(2)
def test_ranks_generate_two_and_sixty_tokens(mesh):
    config = hf.LlamaConfig(**DECODER | {"use_cache": True}, tie_word_embeddings=True)
    model, count = hf.LlamaForCausalLM(config).to(mesh.device).eval(), [2, 60][mesh.rank]
    apply, params, _, buffers = fshard.from_module(model)
    prompt = tokens(2, 1, 4)["input_ids"][mesh.rank].to(mesh.device)
    options = {"min_new_tokens": count, "max_new_tokens": count, "output_logits": True}
    options |= {"return_dict_in_generate": True}
    generate = fshard.fsdp(apply.method("generate"), lazy=SMALL_BUCKETS)
    found, _ = generate(fshard.shard(params, mesh), buffers, prompt, **options)
    expected = model.generate(prompt, **options)
    assert len(found.logits) == count
    close((found.sequences, found.logits), (expected.sequences, expected.logits), 1e-5)
