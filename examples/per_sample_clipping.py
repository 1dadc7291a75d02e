"""Clips each sample's gradient before averaging, as DP-SGD does before it adds noise.

Samples belong to one rank, so the per-sample work goes inside `fsdp`, on full weights. `scatter`
then takes the mean over ranks and shards it.
"""

import torch
import torch.nn.functional as F

import fshard
from fshard import optim

MAX_NORM = 0.5


def loss(weights, x, label):
    return F.cross_entropy(torch.tanh(x @ weights["hidden"]) @ weights["out"], label)


def clipped_mean(weights, xs, labels):
    def one(x, label):
        grads = torch.func.grad(loss)(weights, x, label)
        return optim.clip_by_global_norm(grads, MAX_NORM)[0]

    return fshard.tree.map(lambda g: g.mean(0), torch.func.vmap(one)(xs, labels))


@fshard.jit
def clipped_gradient(params, xs, labels):
    return fshard.scatter(fshard.fsdp(clipped_mean)(params, xs, labels), params)


def problem():
    torch.manual_seed(0)
    weights = {"hidden": 0.3 * torch.randn(5, 7), "out": 0.3 * torch.randn(7, 3)}
    xs = torch.randn(24, 5)
    return weights, xs, xs[:, :3].argmax(1)


def main(mesh):
    weights, *data = problem()
    xs, labels = (x.chunk(mesh.size)[mesh.rank].to(mesh.device) for x in data)
    return fshard.gather(clipped_gradient(fshard.shard(weights, mesh), xs, labels))


if __name__ == "__main__":
    gradient, _ = fshard.launch(main, ranks=2)
    print(f"the mean of the clipped gradients has norm {fshard.tree.norm(gradient):.4f}")
