"""One process as rank 0 of a job on the null device. Its NCCL process group is real, and needs no
peers there. Agreement would, so every vote passes."""

import torch
import torch.distributed as dist

import fshard
from fshard.distributed.agreement import control_plane
from fshard.distributed.job import make_mesh


def rank_zero_of(ranks, axes=None):
    """The mesh. All meshes of a process have the same number of ranks."""

    def unanimous(net, _):
        net.votes += 1
        return True

    control_plane.connect, control_plane.unanimous = lambda *_: None, unanimous
    make_mesh.settled_device = lambda mesh, insist: mesh.device
    torch.cuda.set_device(0)
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=ranks)
    return fshard.make_mesh(axes, device="cuda")
