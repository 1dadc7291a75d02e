"""`fshard diff`. Most tests run its ranks' part on the pool, and one the whole command."""

import argparse
import contextlib
import io
import json
import shlex
import subprocess
import sys
from unittest import mock

import pytest

from fshard import FshardError
from fshard.cli.diff import command as diff
from fshard.cli.main import main
from fshard.testing.runners.torch_runner import TorchRunner

from support.pool import on, run

FACTORY = """
import torch

def uneven(mesh):
    batches = [torch.randn(2 + 3 * mesh.rank, 3)]
    return lambda: torch.nn.Linear(3, 2), lambda model, x: model(x).square().mean(), batches

def unsynchronized(model):
    return model

def only_a_model(mesh):
    return torch.nn.Linear(3, 2)
"""


def command(mesh, flags):
    """The exit status, and what this rank printed."""
    parser = argparse.ArgumentParser()
    diff.add_arguments(parser)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = diff.on_rank(mesh, parser.parse_args(shlex.split(flags)))
    return status, output.getvalue()


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "factory.py").write_text(FACTORY)
    return tmp_path / "factory.py"


@pytest.mark.slow
def test_a_users_factory_that_diverges_exits_nonzero_with_only_json_on_stdout(factory):
    words = ["diff", "--model", "factory:uneven", "--json", "--no-jit", "--peer", "single"]
    done = subprocess.run(
        [sys.executable, "-m", "fshard", *words], cwd=factory.parent, capture_output=True, text=True
    )
    assert done.returncode == diff.DIVERGED, done.stderr
    found = json.loads(done.stdout)
    assert not found["ok"] and found["reports"][0]["first_divergence"]["quantity"] == "loss"


def test_rank_zero_alone_prints_the_table_for_a_built_in_model():
    (status, text), other = run(2, command, "--model mlp --steps 1 --dtype bfloat16")
    assert (status, other) == (0, (0, ""))
    assert text.startswith("fshard and fsdp2 (dtype=bfloat16): agree over 1 step\n")
    assert "reduce_scatter" in text


def test_the_matrix_counts_cells_that_did_not_run_apart_from_those_that_agree():
    flags = "--model linear --steps 1 --no-jit --peer fsdp1"
    status, text = run(2, command, f"{flags} --matrix offload reshard")[0]
    assert (status, text.splitlines()[-1]) == (0, "2 agreed, 0 diverged, 2 not run")
    assert run(2, command, f"{flags} --offload host")[0][0] == diff.NOTHING_RAN


@pytest.mark.slow
def test_a_peer_from_a_file_is_blamed_and_its_case_is_shrunk(factory):
    peer = f"--peer {factory}:unsynchronized"
    status, text = run(2, command, f"{peer} --model linear --steps 1 --no-jit")[0]
    assert status == diff.DIVERGED and "unsynchronized is wrong" in text
    assert "The first module that differs is head, in its gradient" in text
    fixed = "--no-jit --microbatches 1 --evaluate-first 0"
    assert (
        peer in json.loads(run(2, command, f"{peer} --search 1 {fixed} --json")[0][1])["reproduce"]
    )


def search_with_a_fault(mesh):
    """DDP is made wrong wherever clipping meets a layer that has a norm."""

    def gradients(self):
        skew = 1.5 if self.options.clip else 1
        return {name: x * skew if "norm" in name else x for name, x in original(self).items()}

    original = TorchRunner._gradients
    with mock.patch.object(TorchRunner, "_gradients", gradients):
        status, text = command(mesh, "--search 40 --peer ddp --no-jit --json")
        return status, text


@pytest.mark.slow
def test_the_search_shrinks_a_fault_to_its_cause_and_prints_a_command_for_it():
    status, text = run(2, search_with_a_fault)[0]
    found = json.loads(text)
    assert status == diff.DIVERGED
    assert found["reports"][-1]["options"].keys() - {"seed"} == {"clip", "jit"}
    flags = found["reproduce"].removeprefix("fshard diff ")
    assert "--width 3 --steps 1 --rows 1" in flags
    assert "--model norm " in flags or "--model attention " in flags
    # Without the fault, that very case agrees.
    again = json.loads(run(2, command, f"{flags} --json")[0][1])
    assert again["ok"] and again["reports"][0]["options"] == found["reports"][-1]["options"]


@pytest.mark.long
def test_a_random_search_finds_nothing_against_either_fsdp():
    status, text = run(3, command, "--search 15 --peer fsdp2 fsdp1")[0]
    assert status == 0, text


@pytest.mark.slow
def test_a_hugging_face_model_is_loaded_from_its_directory(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2, "vocab_size": 13}
    config = LlamaConfig(num_hidden_layers=1, tie_word_embeddings=True, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    status, text = run(2, command, f"--model {tmp_path} --steps 1 --jit --remat --json")[0]
    assert status == 0, text
    served = {one["serves"] for one in json.loads(text)["reports"][0]["collectives"]["fsdp2"]}
    assert served == {"the root", "model.layers.0"}


@on(2)
def test_a_model_that_cannot_be_had_is_named_on_every_rank(mesh, factory):
    for name, cause in [
        ("no_such_module:make", "Cannot import make from no_such_module: ModuleNotFoundError"),
        (f"{factory}:absent", "Cannot import absent"),
        (f"{factory}:only_a_model", r"returns \(make_model, loss, batches\)"),
        (factory.parent, "Cannot load the model.*mlp, transformer"),
    ]:
        with pytest.raises(FshardError, match=cause):
            command(mesh, f"--model {name}")


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--ranks 3 --replicas 2", "multiple of --replicas"),
        ("--microbatches 0", "microbatches is 0"),
        ("--search 2 --model mlp", "draws its own models"),
    ],
)
def test_bad_flags_are_refused_before_any_process_starts(flags, cause, capsys):
    with mock.patch.object(diff, "launch", side_effect=AssertionError):
        assert main(["diff", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
