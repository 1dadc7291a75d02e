import runpy
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fshard

from support.examples import FOLDER, example
from support.oracle import recordings
from support.pool import on_both, slow_except

EXAMPLES = sorted({x.stem for x in Path(FOLDER).glob("*.py")} - {"fit", "trainer"})
"""The first is no program. The second needs `torch.distributed`, as transformers' Trainer does."""


def as_a_script(name, monkeypatch, folder, **options):
    """Runs an example as `python` does, but with `options` for `launch`. Gives its results."""
    results, real = [], fshard.launch

    def launch(main, *args, **theirs):
        results.extend(real(getattr(example(name), main.__name__), *args, **theirs | options))
        return results

    with monkeypatch.context() as patch:
        folder.mkdir()
        patch.chdir(folder)
        patch.syspath_prepend(FOLDER)
        patch.setattr(sys, "argv", [name])
        patch.setattr(fshard, "launch", launch)
        runpy.run_path(f"{FOLDER}/{name}.py", run_name="__main__")
    return results


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_runs_in_one_process_and_records_once(name, monkeypatch, tmp_path, capsys):
    with recordings() as counts:
        assert len(as_a_script(name, monkeypatch, tmp_path / "run", processes=False)) > 1
    # In the ring, ranks learn from their first recordings which adjoints the others need. The
    # training loop's last batch has another size.
    assert max(counts.values()) == (2 if name in ("ring_attention", "training_loop") else 1)
    assert (printed := capsys.readouterr().out) and "nan" not in printed


@pytest.mark.slow
def test_the_trainer_example_says_that_it_needs_processes(monkeypatch, tmp_path):
    with pytest.raises(ValueError, match="needs a process of its own"):
        as_a_script("trainer", monkeypatch, tmp_path / "run", processes=False)


@pytest.mark.long
@pytest.mark.parametrize("name", EXAMPLES)
def test_each_example_gives_in_one_process_what_it_gives_in_many(name, monkeypatch, tmp_path):
    one, many = (
        as_a_script(name, monkeypatch, tmp_path / str(x), processes=x) for x in (False, True)
    )
    if name == "schedule_pass":  # Its results come with their plans.
        one, many = ([grads for pairs in x for _, grads in pairs] for x in (one, many))
    assert_close(one, many, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "name", slow_except(["functional_loop", "int8_weights", "lora", "maml"], "functional_loop")
)
@on_both(2)
def test_training_examples_learn(mesh, name):
    losses = example(name).main(mesh)
    assert sum(losses[-5:]) < 0.5 * sum(losses[:5])


@on_both("sockets 3")
def test_per_sample_clipping_equals_a_loop_over_samples(mesh):
    module = example("per_sample_clipping")
    weights, xs, labels = module.problem()
    leaves = [x.requires_grad_() for x in weights.values()]
    expected, norms = {name: torch.zeros_like(x) for name, x in weights.items()}, []
    for x, label in zip(xs, labels, strict=True):
        module.loss(weights, x, label).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(leaves, module.MAX_NORM))
        for name, weight in weights.items():
            expected[name] += weight.grad / len(xs)
            weight.grad = None
    assert max(norms) > module.MAX_NORM
    assert_close(module.main(mesh), expected, check_device=False)


@pytest.mark.slow
@on_both("sockets 3")
def test_power_iteration_finds_the_dense_hessians_eigenvalue(mesh):
    module = example("hessian_eigenvalue")
    weights, x, y = module.problem()

    def flat_loss(flat):
        return module.loss({"hidden": flat[:35].view(5, 7), "out": flat[35:, None]}, x, y)

    flat = torch.cat([weights["hidden"].flatten(), weights["out"].flatten()])
    eigenvalues = torch.linalg.eigvalsh(torch.autograd.functional.hessian(flat_loss, flat))
    assert module.main(mesh) == pytest.approx(max(eigenvalues.tolist(), key=abs), rel=1e-3)


@on_both(2)
def test_the_schedule_pass_starts_gathers_earlier_and_changes_no_gradient(mesh):
    def most_in_flight(plan):
        gathers = [c for c in plan.collectives if c.kind == "all_gather"]
        return max(sum(c.start <= at.start < c.wait for c in gathers) for at in gathers)

    (before, expected), (after, got) = example("schedule_pass").main(mesh)
    assert (most_in_flight(before), most_in_flight(after)) == (1, 3)
    assert after.peak_bytes > before.peak_bytes
    assert_close(got, expected, rtol=0, atol=0)
