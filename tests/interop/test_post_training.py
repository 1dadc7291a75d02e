"""The DPO and GRPO examples, against the same training in plain PyTorch in one process."""

import runpy
import types

import peft
import pytest
import torch
import transformers as hf

from support.pool import run, slow
from support.training import ROOT

RANKS = 2
WORLDS = [RANKS, slow(f"sim {RANKS}")]


def example(name):
    return types.SimpleNamespace(**runpy.run_path(ROOT / "examples" / f"{name}.py"))


def trained(mesh, name, folder, steps):
    return example(name).main(mesh, folder, steps)


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
def test_dpo_has_the_losses_of_peft_with_a_separate_reference_model(tmp_path, world):
    dpo = example("dpo")
    dpo.save_tiny_model(tmp_path)
    policy, reference = (hf.LlamaForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    torch.manual_seed(0)
    policy = peft.get_peft_model(policy, dpo.LORA)
    adamw, expected = torch.optim.AdamW(policy.parameters(), dpo.RATE), []

    def score(model, row):
        labels = row.masked_fill(torch.arange(len(row)) < dpo.PROMPT, -100)
        return -model(input_ids=row[None], labels=labels[None]).loss * (len(row) - dpo.PROMPT)

    for step in range(6):
        rows = torch.cat([dpo.pairs(step, rank) for rank in range(RANKS)])
        gains = torch.stack([score(policy, row) - score(reference, row).detach() for row in rows])
        chosen, rejected = gains.view(RANKS, 2, -1).unbind(1)
        (loss := -(dpo.BETA * (chosen - rejected)).sigmoid().log().mean()).backward()
        adamw.step()
        adamw.zero_grad()
        expected.append(loss.item())
    assert run(world, trained, "dpo", tmp_path, 6)[0] == pytest.approx(expected, abs=1e-4)
    assert expected[-1] < 0.5 * expected[0]


def plain_grpo(grpo, folder, steps):
    """Each rank's draws come from a generator state of its own."""
    model, means = hf.LlamaForCausalLM.from_pretrained(folder), []
    adamw = torch.optim.AdamW(model.parameters(), grpo.RATE)
    states = [torch.manual_seed(1 + rank).get_state() for rank in range(RANKS)]
    for _ in range(steps):
        means.append(0)
        for rank, state in enumerate(states):
            torch.set_rng_state(state)
            prompts = torch.randint(3, grpo.VOCABULARY, (1, 3)).repeat(grpo.GROUP, 1)
            rows = model.generate(prompts, attention_mask=torch.ones_like(prompts), **grpo.SAMPLING)
            states[rank], rewards = torch.get_rng_state(), grpo.reward(rows[:, 3:])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            for row, advantage in zip(rows.tolist(), advantages, strict=True):
                row = row[: [*row, grpo.END].index(grpo.END) + 1]
                loss = model(torch.tensor([row]), labels=torch.tensor([[-100] * 3 + row[3:]])).loss
                (advantage * loss / (RANKS * grpo.GROUP)).backward()
            means[-1] += rewards.mean().item() / RANKS
        adamw.step()
        adamw.zero_grad()
    return means


@pytest.mark.slow
@pytest.mark.parametrize("world", WORLDS)
def test_grpo_samples_and_learns_as_one_process_does(tmp_path, world):
    grpo = example("grpo")
    grpo.save_tiny_model(tmp_path)
    rewards = run(world, trained, "grpo", tmp_path, 10)[0]
    assert rewards[-1] > 2 * rewards[0]
    if world == RANKS:  # A GPU draws other numbers.
        assert rewards == pytest.approx(plain_grpo(grpo, tmp_path, 10))
