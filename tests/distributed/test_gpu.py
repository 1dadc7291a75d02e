"""The CUDA path on two ranks: on real GPUs under `make test-gpu`, and simulated in `make test`."""

import functools

import optree
import pytest
import torch
import transformers as hf

import fshard
from fshard import optim
from fshard.cli import llama
from fshard.distributed import groups

from support.attention_calls import AttentionCalls
from support.oracle import MODES, autograd, batches, close, layer, mlp, mlp_loss, over, randn
from support.pool import on, slow
from support.samples import COLLECTIVES, noisy_block, stacked
from support.training import SHORT, TINY, on_pool, save_tiny_llama

WORLDS = pytest.param("gpu 2", marks=pytest.mark.gpu), "sim 2"
on_gpus = on(*WORLDS)


def on_cpu(tree):
    return optree.tree_map(torch.Tensor.cpu, tree)


@pytest.mark.parametrize("offload", ["nothing", "all", "params", "moments", "disk"])
@on_gpus
def test_training_follows_one_process_on_the_cpu(mesh, offload, tmp_path):
    params, xs, adamw = mlp(), batches(mesh), optim.adamw(0.01)
    leaves = optree.tree_map(lambda w: w.cpu().requires_grad_(), params)
    theirs = torch.optim.AdamW(optree.tree_leaves(leaves), 0.01)
    for _ in range(3):
        theirs.zero_grad()
        over(mlp_loss, on_cpu(xs))(leaves).backward()
        theirs.step()

    def step(p, moments, x):
        return adamw.step(p, fshard.grad(fshard.offload(fshard.fsdp(mlp_loss)))(p, x), moments)

    away = (lambda t: fshard.to_disk(t, tmp_path)) if offload == "disk" else fshard.to_host
    for mode in MODES:
        p = fshard.shard(params, mesh)
        moments = adamw.init(p) if offload in ("nothing", "params") else adamw.init(away(p))
        p = p if offload in ("nothing", "moments") else away(p)
        state, run = (p, moments), mode(step, donate=(0, 1))
        for _ in range(3):
            state = run(*state, xs[mesh.rank])
        part = state[0]["layers"][0]["w"].local
        assert part.is_cuda == (offload in ("nothing", "moments"))
        assert part.is_cuda or part.is_pinned() == (offload != "disk")
        close(state[0], optree.tree_map(torch.detach, leaves), 1e-6)


@on_gpus
def test_a_planned_step_never_waits_for_the_device(mesh):
    p, x = fshard.shard(mlp(), mesh), batches(mesh)[mesh.rank]
    adamw = optim.adamw(optim.warmup_cosine(0.1, 1, 5))

    def step(p, moments):
        value, grads = fshard.value_and_grad(fshard.fsdp(mlp_loss))(p, x)
        return *adamw.step(p, optim.clip_by_global_norm(grads, 1.0)[0], moments), value

    step = fshard.jit(step, donate=(0, 1))
    p, moments, first = step(p, adamw.init(p))
    torch.cuda.set_sync_debug_mode("error" if over_nccl() else "default")
    try:
        *_, second = step(p, moments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(first, autograd(over(mlp_loss, batches(mesh)), mlp())[0])
    assert second != first


def over_nccl():
    """Gloo copies a GPU's tensors through the host, and cannot send them point to point."""
    return groups.BACKENDS["cuda"] == "nccl"


@on_gpus
def test_collectives_and_recomputed_dropout(mesh):
    xs = batches(mesh)
    x, p = xs[mesh.rank], fshard.shard(mlp(), mesh)
    for name, (ours, reference) in COLLECTIVES.items():
        if over_nccl() or name not in ("all_to_all", "ppermute"):
            close(ours(x, mesh), reference(on_cpu(xs), mesh.rank))
    for dtype in (torch.bfloat16, torch.complex64, torch.uint16):
        three = torch.full((4,), 3).to(dtype)
        assert fshard.psum_scatter(three, mesh).tolist() == [6, 6]
        assert fshard.psum(three, mesh).tolist() == [6] * 4
    results = []
    for mode in MODES:
        for block in (noisy_block, fshard.remat(noisy_block)):
            torch.manual_seed(mesh.rank)
            results.append(fshard.gather(mode(fshard.grad(fshard.fsdp(stacked(block))))(p, x)))
    close(results, results[:1] * 4)


@on_gpus
def test_ranks_may_hold_their_operands_with_different_strides(mesh):
    x = randn(6, 5, seed=0).to(mesh.device)
    x = x.t().contiguous().t() if mesh.rank else x
    close(fshard.psum_scatter(x, mesh), 2 * x.chunk(2)[mesh.rank])


def by_backward(loss):
    def gradient(p, x):
        with torch.inference_mode(False), torch.enable_grad():  # This turns the threads on.
            p = optree.tree_map(lambda w: w.detach().requires_grad_(), p)
            loss(p, x).backward()
        return optree.tree_map(lambda w: w.grad, p)

    return gradient


@pytest.mark.parametrize("gradient", [fshard.grad, torch.func.grad, by_backward])
@on_gpus
def test_backward_is_right_with_the_devices_thread_turned_on(mesh, gradient):
    params, xs = mlp(), batches(mesh)
    expected = autograd(over(mlp_loss, on_cpu(xs)), on_cpu(params))[1]
    p = fshard.shard(params, mesh)
    with torch.autograd.set_multithreading_enabled(True):
        for mode in MODES:
            for place in (p, fshard.to_host(p)):
                loss = fshard.offload(fshard.fsdp(mlp_loss))
                close(mode(gradient(loss))(place, xs[mesh.rank]), expected)


@pytest.mark.parametrize("name", ["manual_seed", "manual_seed_all"])
@on_gpus
def test_seeding_the_gpu_under_jit_is_repeated_on_every_call(mesh, name):
    def draw(x):
        before = torch.rand_like(x)
        getattr(torch.cuda, name)(7)
        return before, torch.rand_like(x)

    x, results = randn(5, seed=0), []
    for mode in MODES:
        torch.manual_seed(1)
        f = mode(draw)
        results.append([f(x), f(x), torch.rand_like(x)])
    close(*results, 0)
    unseen = functools.partial(torch.cuda.manual_seed, 3)
    with pytest.raises(fshard.FshardError, match="state of torch's generator"):
        fshard.jit(lambda x: (unseen(), torch.rand_like(x)))(x)


@pytest.mark.slow
@on_gpus
def test_a_hugging_face_model_gets_plain_pytorchs_attention_kernel_unless_it_is_padded(mesh):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
    config = hf.LlamaConfig(vocab_size=64, num_attention_heads=4, num_key_value_heads=2, **sizes)
    model = hf.LlamaForCausalLM(config).to(mesh.device, torch.bfloat16)
    apply, params, _, buffers = fshard.from_module(model)
    params, ids = fshard.shard(params, mesh), torch.randint(64, (2, 32)).to(mesh.device)
    loss = fshard.fsdp(lambda p, batch: apply(p, buffers, **batch, use_cache=False)[0].loss)
    step, ones = fshard.jit(fshard.value_and_grad(loss)), torch.ones_like(ids)
    for mask in (None, ones, ones.index_fill(1, torch.arange(20, 32, device=mesh.device), 0)):
        batch = {"input_ids": ids, "labels": ids, "attention_mask": mask}
        step(params, batch)
        with AttentionCalls() as ours:
            value, grads = step(params, batch)
        model.zero_grad()
        with AttentionCalls() as theirs:
            (expected := model(**batch, use_cache=False).loss).backward()
        if mask is None or mask is ones:
            assert ours.calls == theirs.calls
            assert [call[1:] for call in ours.calls] == [(False, True, 2)] * 4
        else:  # The real tokens are causal sequences, and the padding sees all of them.
            assert [call.causal for call in ours.calls] == [True, False] * 4
            assert all(call.kernel.startswith("_flash_attention") for call in ours.calls)
        close(value, expected.detach(), 1e-2)
        for name, grad in fshard.gather(grads).items():
            true = model.get_parameter(name).grad.float()
            assert (grad - true).norm() < 0.03 * true.norm(), name


@on(WORLDS[0], slow("sim 2"))
def test_compiling_changes_no_gradient(mesh):
    def loss(params, x, wrap=fshard.remat):
        for p in params["layers"]:
            x = x + wrap(layer)(p, x).square()
        return (params["gain"] * x).mean()

    params, xs = mlp(width=16, dtype=torch.float32), batches(mesh, width=16, dtype=torch.float32)
    step = fshard.jit(fshard.value_and_grad(fshard.fsdp(loss)), compile=True)
    plain = over(functools.partial(loss, wrap=lambda f: f), on_cpu(xs))
    p = fshard.shard(params, mesh)
    close(step(p, xs[mesh.rank]), autograd(plain, on_cpu(params)), 1e-4)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(p, xs[mesh.rank])
    assert any("Compiled" in event.name for event in profile.events())


@on_gpus
def test_peak_bytes_is_what_the_allocator_holds(mesh):
    config, adamw = llama.Config(2048, 256, layers=2, heads=4), optim.adamw()
    loss = fshard.fsdp(fshard.cast(functools.partial(llama.loss, config), torch.bfloat16))

    def train(params, moments, tokens):
        return adamw.step(params, fshard.grad(loss)(params, tokens, tokens), moments)

    step, tokens = fshard.jit(train, donate=(0, 1)), torch.randint(2048, (2, 128)).to(mesh.device)
    params = llama.init(config, mesh)
    state = step(params, adamw.init(params), tokens)  # cuBLAS makes its workspace.
    arguments = sum(x.nbytes for x in optree.tree_leaves((state, tokens)))
    planned, others = (
        step.plan(*state, tokens).peak_bytes,
        torch.cuda.memory_allocated() - arguments,
    )
    torch.cuda.reset_peak_memory_stats()
    step(*state, tokens)
    measured = torch.cuda.max_memory_allocated() - others
    assert measured == pytest.approx(planned, rel=0.1 if over_nccl() else 0.5), (measured, planned)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["built in", "pretrained"])
@pytest.mark.parametrize("world", WORLDS)
def test_fshard_train_has_the_losses_of_the_cpu(world, model, tmp_path):
    chosen = TINY if model == "built in" else [*SHORT, "--model", save_tiny_llama(tmp_path / "in")]
    words = [*chosen, "--steps", 4, "--lr", 0.01, "--precision=bf16", "--remat", "--offload=host"]
    cpu = on_pool(2, tmp_path / "cpu", *words)
    gpu = on_pool(world, tmp_path / "gpu", *words, "--out", tmp_path / "out", "--sample", 2)
    assert (cpu.status, gpu.status) == (0, 0) and "2 on cuda" in gpu.output
    assert gpu.losses == pytest.approx(cpu.losses, rel=5e-3)
    assert cpu.losses[-1] < 0.97 * cpu.losses[0]
    assert (tmp_path / "out" / "model.safetensors").exists()
