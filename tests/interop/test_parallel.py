"""Hugging Face models on a tensor axis and an expert axis, against transformers in one process."""

import functools
import itertools
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import fshard
from fshard.checkpoint.safetensors_io import Stored
from fshard.interop.hf.parallel.module import from_model

from support.oracle import refused
from support.pool import long, on, on_both, run, slow
from support.training import ROOT
from support.versions import OLD_TRANSFORMERS, RECORDABLE_EXPERTS

DECODER = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
ROUTED = {"num_experts_per_tok": 2, "output_router_logits": True, "router_aux_loss_coef": 0.1}
CONFIGS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "pad_token_id": 15},
    "qwen3": {"tie_word_embeddings": True},
    "mixtral": ROUTED | {"num_local_experts": 4},
    "qwen3_moe": ROUTED | {"num_experts": 6, "moe_intermediate_size": 8, "mlp_only_layers": [0]},
    "gpt2": {"head_dim": None},
}
SETUPS = {
    "tensor": ({"shard": 2, "a": 2}, {"tensor_axis": "a"}),
    "tensor first": ({"a": 2, "shard": 2}, {"tensor_axis": "a"}),
    "expert": ({"shard": 2, "b": 2}, {"expert_axis": "b"}),
    "one axis for both": ({"shard": 2, "a": 2}, {"tensor_axis": "a", "expert_axis": "a"}),
    "an axis each": ({"b": 2, "a": 2}, {"tensor_axis": "a", "expert_axis": "b"}),
    "experts on shard": ({"shard": 2, "a": 2}, {"tensor_axis": "a", "expert_axis": "shard"}),
}
ADAMW = {"lr": 0.01, "eps": 1e-4}
CLOSE = {"rtol": 1e-4, "atol": 2e-5, "check_device": False}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for kind, options in CONFIGS.items():
        torch.manual_seed(1)
        sizes = {key: x for key, x in (DECODER | options).items() if x is not None}
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(kind, **sizes))
        for x in model.parameters():
            x.data += torch.randn(x.shape) / 8
        model.save_pretrained(root / kind)
    return root


def load(mesh, folder, setup, **options):
    """The mesh, which of how many batches is this rank's, and what from_pretrained returns."""
    axes, split = SETUPS[setup]
    mesh = fshard.make_mesh(axes, device=mesh.device)
    data = mesh[tuple(axis for axis in axes if axis != split.get("tensor_axis"))]
    changes = RECORDABLE_EXPERTS | options.pop("config", {})
    config = hf.AutoConfig.from_pretrained(folder, **changes)
    return data, *fshard.from_pretrained(
        folder, mesh, train=True, config=config, **split, **options
    )


def tokens(step, number, shape=None):
    shape = shape or (3, 5 + number)
    return torch.randint(23, shape, generator=torch.Generator().manual_seed(10 * step + number))


def plain_steps(model, batches, steps, tokens):
    """Each step's loss, gradients and new weights."""
    weights = {name: x for name, x in model.named_parameters() if x.requires_grad}
    adamw = torch.optim.AdamW(weights.values(), **ADAMW)
    for step in range(steps):
        ids = [tokens(step, number) for number in range(batches)]
        losses = torch.stack([model(x, labels=x).loss for x in ids])
        adamw.zero_grad()
        losses.mean().backward()
        adamw.step()
        yield losses.mean(), {name: x.grad for name, x in weights.items()}, weights


def check_steps(model, loaded, way, steps=3, tokens=tokens):
    data, apply, params, frozen, buffers = loaded
    adamw = fshard.optim.adamw(**ADAMW)

    def loss(params, frozen, ids):
        return apply(params | frozen, buffers, input_ids=ids, labels=ids, use_cache=False)[0].loss

    gradient = fshard.value_and_grad(fshard.fsdp(loss, local=apply.local, lazy=way == "lazy"))

    def update(params, moments, frozen, ids):
        value, grads = gradient(params, frozen, ids)
        return *adamw.step(params, grads, moments), value, grads

    update, moments = fshard.jit(update) if way == "jit" else update, adamw.init(params)
    for step, expected in enumerate(plain_steps(model, data.size, steps, tokens)):
        ids = tokens(step, data.rank).to(data.device)
        params, moments, value, grads = update(params, moments, frozen, ids)
        assert_close([value, *fshard.gather((grads, params))], expected, **CLOSE)
    return params


def reference(folder):
    return hf.AutoModelForCausalLM.from_pretrained(folder).train()


CASES = {
    "llama": ["tensor"],
    "qwen3": ["tensor first"],
    "mixtral": ["expert", "tensor", "experts on shard", "one axis for both"],
    "qwen3_moe": ["an axis each", "expert", "one axis for both"],
}
QUICK = [("llama", "tensor", "eager"), ("mixtral", "one axis for both", "eager")]


def cases():
    """CI runs each set-up in one way, and takes the ways in turn."""
    ways = ("jit", "lazy", "eager")
    setups = [(kind, setup) for kind, setups in CASES.items() for setup in setups]
    for (kind, setup), chosen in zip(setups, itertools.cycle(ways), strict=False):
        for way in ways:
            tier = pytest.param if (kind, setup, way) in QUICK else slow if way == chosen else long
            yield tier(kind, setup, way)


@pytest.mark.parametrize("kind, setup, way", list(cases()))
@on_both("threads 4")
def test_three_steps_match_one_process_and_export(mesh, models, tmp_path, kind, setup, way):
    model, loaded = reference(models / kind), load(mesh, models / kind, setup)
    params = check_steps(model, loaded, way)
    fshard.export_pretrained(tmp_path, params | loaded[-1], like=models / kind)
    assert_close(reference(tmp_path).state_dict(), model.state_dict(), **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["eager", slow("jit"), slow("lazy")])
@pytest.mark.parametrize(
    "kind, setup, options",
    [
        ("llama", "tensor", {"target_modules": "all-linear", "lora_bias": True}),
        slow("llama", "tensor", {"target_modules": ["lm_head"], "modules_to_save": ["down_proj"]}),
        slow("qwen3", "tensor", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        slow("mixtral", "an axis each", {"target_modules": "all-linear"}),
        slow("qwen3_moe", "one axis for both", {"target_modules": "all-linear"}),
    ],
)
@on("threads 4")
def test_adapters_are_split_with_their_layers_under_remat(mesh, models, kind, setup, options, way):
    lora = functools.partial(peft.LoraConfig, r=3, init_lora_weights=False, **options)
    model = reference(models / kind)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, lora())
    check_steps(model, load(mesh, models / kind, setup, lora=lora(), remat=True), way, steps=1)


@pytest.mark.parametrize("setup", ["expert", slow("one axis for both"), slow("an axis each")])
@pytest.mark.parametrize("experts", ["eager", slow("grouped_mm"), slow("batched_mm")])
@on(4)
def test_a_rank_whose_experts_nobody_chose_keeps_in_step(mesh, models, setup, experts):
    if OLD_TRANSFORMERS and (setup, experts) == ("one axis for both", "eager"):
        experts = "grouped_mm"  # In 5.17, eager experts cannot skip a route.
    changes = {"num_experts_per_tok": 1, "output_router_logits": False}
    model = hf.AutoModelForCausalLM.from_pretrained(models / "mixtral", **changes)
    changes["experts_implementation"] = experts
    loaded = load(mesh, models / "mixtral", setup, config=changes)
    check_steps(model, loaded, "eager", steps=1, tokens=lambda *_: torch.full((1, 3), 7))


@on(4)
def test_generation_matches_and_a_rank_reads_only_its_own_experts(mesh, models):
    with mock.patch.object(Stored, "read", autospec=True, side_effect=Stored.read) as read:
        data, apply, params, _, buffers = load(mesh, models / "mixtral", "an axis each")
    assert read.call_count == 2 * 2 * 3  # Layers, experts of this rank, matrices.
    generate = fshard.fsdp(apply.method("generate"), local=apply.local)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_router_logits": False}
    ids = tokens(0, data.rank, (1, 4))
    expected = reference(models / "mixtral").generate(ids, **options)
    assert_close(generate(params, buffers, ids, **options)[0], expected)


@pytest.mark.slow
@on(4)
def test_llama_agrees_with_fsdp2_and_parallelize_module_and_sends_no_more(mesh, tmp_path):
    with mock.patch.object(sys, "path", [str(ROOT), *sys.path]):
        from benchmarks.tensor_parallel import AXES, torch_setup

    def make_model():
        return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER | {"vocab_size": 128}, use_cache=False))

    def ours(model):
        if mesh.rank == 0:
            model.save_pretrained(tmp_path)
        fshard.psum(0, mesh)
        return fshard.from_pretrained(tmp_path, mesh, tensor_axis="tensor", train=True)

    mesh = fshard.make_mesh(AXES, device=mesh.device)
    batches = [tokens(step, mesh["shard"].rank, (4, 32)) for step in range(3)]
    report = fshard.testing.compare(
        make_model,
        lambda model, ids: model(input_ids=ids, labels=ids).loss,
        batches,
        mesh,
        peer=torch_setup,
        ours=ours,
        optimizer="adamw",
        jit=True,
    )
    assert report.ok, report
    sent = {side: sum(x.sent_bytes for x in found) for side, found in report.collectives.items()}
    assert 0 < sent["fshard"] <= 1.05 * sent["torch_setup"], sent


@on(2)
def test_the_loss_of_split_logits_takes_the_options_of_transformers(mesh, models):
    apply, params, _, buffers = fshard.from_pretrained(models / "qwen3", mesh, tensor_axis="shard")
    ids, model = tokens(0, 0), reference(models / "qwen3")
    labels = [tokens(1, rank, ids.shape).masked_fill(ids < 8, -100) for rank in range(2)]

    def loss(call, labels, options):
        output = call(input_ids=ids, labels=labels, **options)
        return output.loss + (output.logits.square().mean() if options else 0)

    def ours(params, *args):
        return loss(lambda **inputs: apply(params, buffers, **inputs)[0], *args)

    gradient = fshard.value_and_grad(fshard.fsdp(ours, local=apply.local))
    for options in ({}, {"num_items_in_batch": 7, "shift_labels": labels[0]}):
        model.zero_grad()
        (expected := sum(loss(model, some, options) for some in labels) / 2).backward()
        grads = {name: x.grad for name, x in model.named_parameters()}
        found = fshard.gather(gradient(params, labels[mesh.rank], options))
        assert_close(found, (expected, grads), **CLOSE)


def save_or_load(mesh, folder, checkpoint, *, split, saving):
    params = (
        load(mesh, folder, "an axis each")[2] if split else fshard.from_pretrained(folder, mesh)[1]
    )
    if saving:
        return fshard.save(checkpoint, fshard.tree.map(torch.neg, params))
    return fshard.gather(fshard.load(checkpoint, params))


@pytest.mark.slow
def test_a_checkpoint_moves_between_split_and_plain_ranks(models, tmp_path):
    folder = models / "qwen3_moe"
    expected = {name: -x for name, x in reference(folder).named_parameters()}
    for name, (first, then) in {"from": (4, 3), "to": (3, 4)}.items():
        run(first, save_or_load, folder, tmp_path / name, split=first == 4, saving=True)
        for found in run(
            then, save_or_load, folder, tmp_path / name, split=then == 4, saving=False
        ):
            assert_close(found, expected, rtol=0, atol=0)


def test_a_config_alone_gives_a_plan_on_an_abstract_mesh():
    mesh = fshard.abstract_mesh({"shard": 8, "tensor": 2})
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))
    apply, params, _, buffers, rule = from_model(model, mesh, tensor_axis="tensor")
    params = fshard.shard(params, mesh, rule=rule)
    assert all(
        x.local.numel() <= -(-x.shape[0] // 2) * x.shape[1:].numel() / 4 for x in params.values()
    )

    def loss(params, buffers, ids):
        return apply(params, buffers, input_ids=ids, labels=ids, use_cache=False)[0].loss

    step = fshard.jit(fshard.grad(fshard.fsdp(loss, local=apply.local)))
    plan = step.plan(params, buffers, torch.empty(2, 6, dtype=torch.long, device="meta"))
    assert sum(x.kind == "all_reduce" for x in plan.collectives) >= 2 * 4  # Four for each layer.


@pytest.mark.parametrize("way", ["eager", "jit"])
@on(2)
def test_ranks_of_the_tensor_axis_must_share_a_batch(mesh, models, way):
    apply, params, _, buffers = fshard.from_pretrained(models / "qwen3", mesh, tensor_axis="shard")
    with refused("local=apply.local"):
        fshard.fsdp(apply)(params, buffers, tokens(0, 0))
    logits = fshard.fsdp(lambda w, ids: apply(w, buffers, ids)[0].logits, local=apply.local)
    logits = fshard.jit(logits) if way == "jit" else logits
    assert_close(logits(params, tokens(0, 0)), reference(models / "qwen3")(tokens(0, 0)).logits)
    with refused('tensor axis "shard"', "different inputs"):
        logits(params, tokens(0, 0).roll(mesh.rank, 0))


@on(2)
def test_adapters_on_a_split_embedding_are_refused(mesh, models):
    lora = peft.LoraConfig(target_modules=["embed_tokens"])
    with refused("peft adapts model.embed_tokens", "modules_to_save"):
        fshard.from_pretrained(models / "qwen3", mesh, tensor_axis="shard", lora=lora)


# In 5.17, DeepSeek's plan does not split attention.
@pytest.mark.parametrize("kind", ["gpt_neox", *["deepseek_v3"] * (not OLD_TRANSFORMERS)])
def test_heads_are_counted_though_a_projection_has_no_one_width(kind):
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=1, num_attention_heads=2)
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    with refused("2 heads", "4 ranks"):
        from_model(model, fshard.abstract_mesh({"tensor": 4}), tensor_axis="tensor")


@pytest.mark.long
@on("sockets 3")
def test_a_model_of_the_hub_has_its_gradients_on_a_tensor_axis(mesh):
    name, ids = "HuggingFaceTB/SmolLM2-135M", tokens(0, 0) * 97
    options = {"dtype": torch.float32, "tensor_axis": "shard"}
    apply, params, _, buffers = fshard.from_pretrained(name, mesh, **options)
    loss = fshard.fsdp(lambda w: apply(w, buffers, ids, labels=ids)[0].loss, local=apply.local)
    value, grads = fshard.value_and_grad(loss)(params)
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    (expected := model(ids, labels=ids).loss).backward()
    assert_close(value, expected, **CLOSE)
    for key, x in model.named_parameters():
        assert (fshard.gather(grads[key]) - x.grad).norm() < 1e-3 * x.grad.norm(), key


@on("sockets 3")
def test_what_cannot_be_split_is_refused_on_every_rank(mesh, models):
    tensor, expert = {"tensor_axis": "shard"}, {"expert_axis": "shard"}
    packed = hf.AutoConfig.from_pretrained(models / "llama")
    packed.base_model_tp_plan = {"layers.*.mlp.up_proj": "packed_colwise"}
    for kind, options, words in [
        ("llama", {"tensor_axis": "tp"}, ["tensor_axis is 'tp'", "no such axis"]),
        ("llama", {"expert_axis": 2}, ["expert_axis is 2", "no such axis"]),
        ("llama", tensor, ["4 heads in model.layers.0.self_attn.q_proj", "3 ranks"]),
        ("mixtral", expert, ["4 experts", "3 ranks"]),
        ("gpt2", tensor, ["GPT2LMHeadModel", "no tp_plan"]),
        ("llama", expert, ["LlamaForCausalLM", "no ep_plan"]),
        ("llama", tensor | {"config": packed}, ['"packed_colwise" for model.layers']),
        ("qwen3_moe", expert if mesh.rank else {}, ["rank 0", "rank 1"]),
    ]:
        with refused(*words):
            fshard.from_pretrained(models / kind, mesh, **options)
