"""`fshard train` against plain PyTorch, under each of its flags, and given bad input."""

import ast
import functools
import re
from pydoc_data.topics import topics
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file

import fshard
from fshard import FshardError
from fshard.cli import llama
from fshard.cli.main import main
from fshard.cli.train import trainer as trainer_module
from fshard.cli.train.data import batches
from fshard.cli.train.models import built_in
from fshard.cli.train.trainer import Trainer
from fshard.core.context import effect
from fshard.sharding import pytree
from fshard.utils.errors import OverBudgetError

from support import pool
from support.pool import slow
from support.train_data import in_order, windows
from support.training import (
    FSHARD,
    ROOT,
    TINY,
    command,
    first_weights,
    on_pool,
    on_rank,
    parse,
    plain_losses,
    rows_of,
)

STEPS = 5
BRIEF = [*TINY, "--steps", STEPS, "--decay-steps", 4]


def plain(skipped=()):
    """The losses and the held-out loss of `BRIEF`, from `torch.optim` in one process."""
    config = llama.Config(256, 16, 1, 2)
    params = first_weights(config)
    leaves = [x.requires_grad_() for x in pytree.leaves(params)]
    training, held_out = windows("\n".join(topics.values()).encode(), 16)
    steps, factors = range(1, STEPS + 1), iter([0.5, 1, 1, 0.55, 0.1])
    losses = plain_losses(
        functools.partial(llama.forward, config, params),
        leaves,
        in_order(training, 6, STEPS),
        [None if step in skipped else 5e-3 * next(factors) for step in steps],
    )
    rows = held_out[torch.arange(24) * len(held_out) // 24]
    return losses, llama.loss(config, params, rows[:, :-1], rows[:, 1:]).item()


PRIVATE = {"fshard.utils.errors.CannotRecordError", "fshard.utils.errors.OverBudgetError"}
"""The command tells these from other errors, and words them in its own flags."""


def test_the_command_uses_only_the_public_names_of_fshard():
    modules = fshard.optim, fshard.tree
    public = {f"{x.__name__}.{name}" for x in (fshard, *modules) for name in x.__all__}
    cli, used = ROOT / "fshard" / "cli", set()
    files = [cli / "llama.py", cli / "arguments.py", *(cli / "train").rglob("*.py")]
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level
            used |= {f"{node.module}.{x.name}" for x in node.names}
        elif isinstance(node, ast.Import):
            used |= {x.name for x in node.names}
        elif isinstance(node, ast.Attribute):
            is_private = re.fullmatch(r"_(?!_|replace)\w+|world|layout|local_tensor", node.attr)
            assert not is_private or ast.unparse(node.value) == "self"
            used.add(re.sub(r"^optim\.", "fshard.optim.", ast.unparse(node)))
    ours = {name for name in used if re.fullmatch(r"fshard\.[\w.]+", name)}
    beyond = {name for name in ours if not re.match(r"fshard\.cli\.(train|llama|arguments)", name)}
    assert beyond - public == PRIVATE and len(beyond) > 30


def test_the_decoder_is_llama():
    config = llama.Config(11, 16, 2, 2)
    params = pytree.map_leaves(lambda x: x * 5 + torch.rand_like(x) / 9, first_weights(config))
    sizes = {"hidden_size": 16, "intermediate_size": config.hidden, "num_hidden_layers": 2}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=11, num_attention_heads=2, rms_norm_eps=1e-5, **sizes)
    )
    order = ("query", "key", "value", "output", "gate", "up", "down", "attention_norm", "mlp_norm")
    inner = [layer[name] for layer in params["layers"] for name in order]
    ours = [params["embed"], *inner, params["norm"], params["head"]]
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours, strict=True)))
    tokens = torch.randint(11, (2, 7))
    torch.testing.assert_close(llama.forward(config, params, tokens), theirs(tokens).logits)


def overflowing_at_first(mesh, *words):
    scaled = functools.partial(fshard.optim.loss_scaled, init_scale=2.0**18)
    with mock.patch.object(fshard.optim, "loss_scaled", scaled):
        return on_rank(mesh, *words)


@pytest.mark.parametrize(
    ("world", "flags", "tolerance"),
    [
        (1, "", 1e-6),
        slow(4, "", 1e-6),  # Six windows do not split evenly.
        (2, "--remat --microbatches 2 --offload host", 1e-6),
        slow(2, "--precision bf16 --offload disk", 1e-3),
        slow(2, "--precision fp16 --microbatches 3", 1e-4),
        slow("sim 2", "--remat --microbatches 2 --offload host", 1e-6),
        slow("sim 2", "--precision bf16 --offload disk", 1e-3),
        slow("sim 1", "", 1e-6),
        slow("sim 4", "", 1e-6),
        slow("sim 2", "--precision fp16 --microbatches 3", 1e-4),
        slow("sim 3", "--precision fp16 --offload host", 1e-4),
        slow(2, "--compile --remat --microbatches 3", 1e-5),
    ],
)
def test_losses_follow_plain_pytorch(world, flags, tolerance, tmp_path):
    words = flags.replace("disk", f"disk --offload-dir {tmp_path / 'shards'}").split()
    result = on_pool(world, tmp_path / "metrics", *BRIEF, *words, body=overflowing_at_first)
    assert result.status == 0
    assert [row["step"] for row in result.rows] == list(range(1, STEPS + 1))
    skipped = [row["step"] for row in result.rows if row["skipped"]]
    assert len(skipped) in ((1, 2, 3) if "fp16" in flags else (0,))
    assert result.output.count("which is halved") == len(skipped)
    if not skipped:  # The first steps have the large norms, so they test clipping too.
        assert any(row["grad_norm"] > 1 for row in result.rows)
    losses, held_out = plain(skipped)
    assert result.losses == pytest.approx(losses, rel=tolerance)
    shown = float(re.search(r"held out +loss (\S+)", result.output)[1])
    assert shown == pytest.approx(held_out, rel=max(tolerance, 2e-5))


@pytest.mark.slow
def test_compiling_changes_no_value_on_two_simulated_gpus(tmp_path):
    def trained(name, *flags):
        words = [*BRIEF, "--precision", "bf16", "--out", tmp_path / name, *flags]
        result = on_pool("sim 2", tmp_path / f"{name}.jsonl", *words)
        assert result.status == 0 and "2 on cuda" in result.output
        assert "no plan" not in result.output
        norms = [row["grad_norm"] for row in result.rows]
        return result.losses, norms, load_file(tmp_path / name / "model.safetensors")

    compiled = trained("compiled", "--compile")
    torch.testing.assert_close(compiled, trained("plain"), rtol=1e-5, atol=1e-6)
    assert compiled[0] == pytest.approx(plain()[0], rel=1e-3)


@pytest.mark.parametrize("flags", ["--microbatches 2", slow(""), slow("--precision fp16")])
@pool.on("sim 2")
def test_a_step_waits_for_the_gpu_once(mesh, flags):
    from support.simulator import streams

    settings = parse(*TINY, "--precision", "bf16", *flags.split())
    model, params, frozen = built_in(settings, mesh)
    trainer, ids = Trainer(model, settings, mesh), torch.arange(96).view(6, 16)
    state, _ = trainer.step(trainer.start(params, frozen), batches.Batch(ids, ids))
    streams.syncs.clear()
    trainer.step(state, batches.Batch(ids, ids))
    assert streams.syncs.total() == 1, streams.syncs


def test_only_a_refusal_of_jit_leads_to_lazy_gathering():
    caller = trainer_module.JitOrLazy(
        fshard.make_mesh(device="cpu"), (said := []).append, budget=False
    )
    assert caller(fshard.jit(lambda x: 1 if x.sum() else 2), torch.ones(2)) == 1 and len(said) == 1
    assert caller(fshard.jit(torch.Tensor.data_ptr), x := torch.ones(2)) == x.data_ptr()
    broken = mock.Mock(**{"plan.side_effect": AssertionError("a fault in a pass")})
    with pytest.raises(AssertionError, match="a fault in a pass"):
        caller(broken)


def plan_of(mesh, *words):
    settings = parse(*TINY, "--layers", 4, "--length", 64, *words)
    model, params, frozen = built_in(settings, mesh)
    trainer = Trainer(model, settings, mesh)
    state = trainer.start(params, frozen)
    batch = batches.Batch(*(torch.zeros(3, 64, dtype=torch.long) for _ in range(2)))
    return trainer.gradient.plan(state.params, batch, {}, torch.ones(()), torch.ones(()), None)


@pytest.mark.slow
@pool.on(2)
def test_the_flags_that_leave_losses_alone_do_change_the_plan(mesh, tmp_path):
    usual = plan_of(mesh)
    assert plan_of(mesh, "--remat").peak_bytes < usual.peak_bytes
    assert plan_of(mesh, "--microbatches", 3).peak_bytes < usual.peak_bytes
    flags = ["--precision", "bf16", "--offload", "disk", "--offload-dir", tmp_path]
    narrow = plan_of(mesh, *flags)
    assert {c.dtype for c in narrow.collectives if c.kind == "all_gather"} == {torch.bfloat16}
    assert narrow.transfers and not usual.transfers


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "flags"),
    [(2, ""), slow("sim 2", "--microbatches 3 --offload host")],
)
def test_the_least_memory_that_a_refusal_names_is_enough(world, flags, tmp_path):
    words = [*BRIEF, *flags.split(), "--memory"]
    refusal = on_pool(world, tmp_path / "metrics", *words, "1KiB").status
    least = int(re.match(r"No plan fits in --memory 1024 .* fits is --memory (\d+)", refusal)[1])
    assert refusal.count("Raise") == 1 and "memory=" not in refusal
    assert refusal.endswith(
        "Raise it, or use --microbatches, --offload, --host-memory or more --ranks."
    )
    result = on_pool(world, tmp_path / "metrics", *words, least)
    assert result.status == 0 and "no plan" not in result.output
    assert result.losses == pytest.approx(plain()[0], rel=1e-6)


@pytest.mark.slow
@pool.on(2)
def test_a_memory_budget_counts_the_moments_and_lowers_the_peak(mesh):
    def plan(*words):
        settings = parse(*TINY, "--length", 128, *words)
        model, params, frozen = built_in(settings, mesh)
        trainer = Trainer(model, settings, mesh)
        batch = batches.Batch(*(torch.zeros(6, 128, dtype=torch.long) for _ in range(2)))
        trainer._call = mock.Mock(side_effect=StopIteration)
        with pytest.raises(StopIteration):
            trainer.step(trainer.start(params, frozen), batch)
        jitted, *args = trainer._call.call_args.args
        return jitted.plan(*args), sum(x.local.nbytes for x in pytree.leaves(params))

    usual, shards = plan()
    tight, _ = plan("--memory", budget := int(0.9 * usual.peak_bytes))
    assert tight.peak_bytes <= budget
    before, after = (float(re.search(r"arguments (\S+) KiB", str(x))[1]) for x in (usual, tight))
    assert after - before == pytest.approx(2 * shards / 1024, abs=0.2)


@pytest.mark.slow
def test_host_memory_lets_a_gradient_fit_in_less():
    mesh, config = fshard.abstract_mesh({"shard": 2}, device="meta"), llama.Config(256, 64, 3, 2)
    params = fshard.shard(llama.shapes(config), mesh)
    tokens, one = (
        torch.empty(1, 16384, dtype=torch.long, device="meta"),
        torch.ones((), device="meta"),
    )

    def plan(*words):
        settings = parse("--width", 64, "--heads", 2, "--precision", "bf16", *words)
        with mock.patch.object(llama, "init"):
            trainer = Trainer(built_in(settings, mesh)[0], settings, mesh)
        return trainer.gradient.plan(params, batches.Batch(tokens, tokens), {}, one, one, None)

    with pytest.raises(OverBudgetError) as refused:
        plan("--memory", 1)
    tight = plan("--memory", refused.value.least - 1, "--host-memory", "1GB")
    assert {x.kind for x in tight.transfers} == {"offload", "reload"}


def masks_on_rank(mesh, *words):
    """The dropout masks that this rank draws, in order."""
    masks = []

    def dropout(x, chance):
        result = real(torch.ones_like(x), chance)
        effect(lambda mask: masks.append(mask.bool().flatten().tolist()), result)
        return x * result

    real, functions = llama.F.dropout, SimpleNamespace(**vars(llama.F) | {"dropout": dropout})
    with mock.patch.object(llama, "F", functions):
        assert on_rank(mesh, *words)[0] == 0
    return masks


@pytest.mark.slow
def test_dropout_masks_differ_by_step_microbatch_and_rank():
    words = [*TINY, "--steps", 2, "--microbatches", 3, "--dropout", 0.5]
    masks = [tuple(mask) for rank in pool.run(2, masks_on_rank, *words) for mask in rank]
    assert len(masks) == len(set(masks)) == 2 * 2 * 3 * 2  # Held-out loss draws none.


@pytest.mark.slow
def test_the_default_command_learns_and_prints_plainly_when_piped(tmp_path):
    metrics = tmp_path / "new" / "metrics.jsonl"
    status, output = command(*FSHARD, "train", "--steps", 40, "--sample", 20, "--metrics", metrics)
    assert status == 0, output
    rows = rows_of(metrics)
    assert len(rows) == 40 and all(row["tokens_per_second"] > 0 for row in rows)
    assert rows[-1]["loss"] < 0.75 * rows[0]["loss"]
    assert "\x1b" not in output and "\r" not in output
    for start in ("ranks     2 on", "step 40 ", "held out ", "memory ", "sample "):
        assert output.count(f"\n{start}") == 1


@pytest.mark.slow
def test_a_missing_file_is_reported_once_with_no_traceback(tmp_path):
    status, output = command(*FSHARD, "train", "--data", tmp_path / "gone.txt")
    assert status == 1
    assert re.fullmatch(r"fshard: Cannot read \S+gone.txt: No such file[^\n]*\n", output)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 3 --microbatches 2", "Pass --batch 4 or more"),
        ("--width 18", "multiple of twice the heads"),
        ("--length 1000000", "a smaller --length"),
        ("--out FILE/run", "Use a writable directory"),
        ("--lora", "Name one with --model"),
        ("--tensor-parallel 2", "Name one with --model"),
        ("--model any", "Leave out --width and --layers and --heads"),
        ("--host-memory 1GB", "only used to fit in --memory"),
        ("--resume", "Name it with --out"),
        ("--offload-dir any", "only used with --offload disk"),
        ("--decay-steps 2", "more than --warmup"),
    ],
)
def test_every_rank_refuses_flags_that_cannot_work(flags, message, tmp_path):
    (tmp_path / "file").touch()
    words = flags.replace("FILE", str(tmp_path / "file")).split()
    assert message in on_pool(2, tmp_path / "metrics", *TINY, *words).status


def test_every_rank_raises_when_the_first_cannot_write_metrics(tmp_path):
    (tmp_path / "file").touch()
    assert "writable file" in on_pool(2, tmp_path / "file" / "metrics", *TINY).status


def test_no_flag_overwrites_the_input(tmp_path):
    (tmp_path / "a.txt").write_text("text")
    with pytest.raises(FshardError, match="would overwrite --data"):
        parse("--data", tmp_path / "a.txt", "--metrics", tmp_path / "." / "a.txt")
    with pytest.raises(FshardError, match="would mix its files"):
        parse("--data", tmp_path, "--out", tmp_path)
    with pytest.raises(FshardError, match="would overwrite --model"):
        parse("--model", tmp_path, "--out", tmp_path)


@pytest.mark.parametrize("flags", ["--steps 0", "--lr nan", "--dropout 1", "--batch 2.5"])
def test_a_number_out_of_range_is_a_usage_error(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["train", *flags.split()])
    assert f"argument {flags.split()[0]}: '{flags.split()[1]}' is not" in capsys.readouterr().err


def with_own_seed(mesh, *words):
    return on_rank(mesh, *words, "--seed", mesh.rank)


def test_hosts_with_different_flags_are_refused(tmp_path):
    result = on_pool(2, tmp_path / "metrics", *TINY, body=with_own_seed)
    assert result.status.startswith("--seed is 0 on rank 0 but 1 on rank 1")


@pool.on(2)
def test_clipping_holds_no_copy_of_the_gradients(mesh):
    def peak(*words):
        settings = parse(*TINY, "--layers", 8, *words)
        model, params, _ = built_in(settings, mesh)
        trainer = Trainer(model, settings, mesh)
        params, moments, _ = trainer.start(params, {})
        grads = fshard.tree.map(torch.zeros_like, params)
        plan = trainer.update.plan(params, grads, moments, torch.ones(()), None)
        return plan.peak_bytes, sum(x.local.nbytes for x in pytree.leaves(grads))

    (clipped, grads), (unclipped, _) = peak(), peak("--clip", 0)
    assert clipped < unclipped + grads / 4


def with_own_data(mesh, folder, *words):
    (folder / str(mesh.rank)).write_text(f"The copy on host {mesh.rank}. " * 9)
    return on_rank(mesh, "--data", folder / str(mesh.rank), *words)


def test_hosts_with_different_data_are_refused(tmp_path):
    result = on_pool(2, tmp_path / "metrics", tmp_path, *TINY, body=with_own_data)
    assert re.match(r"The data's checksum is \w+ on rank 0 but \w+ on rank 1", result.status)
