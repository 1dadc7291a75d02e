"""examples/training_loop.py, against plain PyTorch in one process and against an unbroken run."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import fshard

from support.examples import example
from support.oracle import close
from support.pool import long, on_both, slow

EPOCHS = 2


def in_one_process(loop, rows, ranks, device):
    """Batch norm sees one rank's rows at a time, as under DDP."""
    model = loop.make_model().to(device)
    adamw = torch.optim.AdamW(model.parameters(), loop.LEARNING_RATE)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(loop.EMA_DECAY)).eval()
    ema.update_parameters(model)
    x, y = (column.to(device) for column in loop.make_data(rows, seed=1).tensors)
    held_x, held_y = (column.to(device) for column in loop.make_data(21, seed=2).tensors)
    steps, history = 0, []
    for epoch in range(EPOCHS):
        order = torch.randperm(rows, generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(loop.BATCH):
            norm, statistics = model[1], 0
            before = {name: value.clone() for name, value in norm.state_dict().items()}
            for rank, share in enumerate(batch.tensor_split(ranks)):
                if len(share):
                    norm.load_state_dict(before)
                    torch.manual_seed(steps * ranks + rank)
                    weight = len(share) / len(batch)
                    (F.cross_entropy(model(x[share]), y[share]) * weight).backward()
                    statistics += torch.stack([norm.running_mean, norm.running_var]) * weight
            norm.running_mean, norm.running_var = statistics
            adamw.step()
            adamw.zero_grad()
            ema.update_parameters(model)
            steps += 1
        history.append(F.cross_entropy(ema(held_x), held_y).item())
    trees = model.named_parameters(), ema.module.named_parameters(), model.named_buffers()
    return [{name: value.detach() for name, value in tree} for tree in trees], history


def finished(loop, mesh, folder, rows):
    """The last state that a run saves, and its history."""
    with mock.patch.object(fshard, "save", wraps=fshard.save) as save:
        history = loop.main(mesh, folder, EPOCHS, rows)
    return save.call_args.args[1]["state"], history


@pytest.mark.parametrize("rows", [33, long(39)], ids=["a rank with no rows", "uneven"])
@on_both(2, slow("sockets 3"))
def test_the_loop_equals_plain_pytorch(mesh, rows, tmp_path):
    loop = example("training_loop")
    state, history = finished(loop, mesh, tmp_path, rows)
    trees, expected = in_one_process(loop, rows, mesh.size, mesh.device)
    close([state.params, state.ema, state.buffers], trees, 2e-5)
    assert history == pytest.approx(expected, abs=1e-5)
    assert history[1] < min(history[0], 0.69)  # Guessing gives 0.693.


@pytest.mark.slow
@on_both(2)
def test_a_run_that_is_stopped_after_every_save_ends_with_the_same_bits(mesh, tmp_path):
    def save_and_stop(folder, tree, save=fshard.save):
        save(folder, tree)
        stops.append(tree["steps"])
        if len(tree["history"]) < EPOCHS:
            raise InterruptedError

    loop, stops = example("training_loop"), []
    state, history = finished(loop, mesh, tmp_path / "unbroken", 49)
    with mock.patch.object(fshard, "save", save_and_stop):
        for _ in range(3):
            with pytest.raises(InterruptedError):
                loop.main(mesh, tmp_path / "broken", EPOCHS, 49)
    resumed, resumed_history = finished(loop, mesh, tmp_path / "broken", 49)
    assert stops == [3, 4, 6] and resumed_history == history
    close(resumed, fshard.gather(state), 0)
