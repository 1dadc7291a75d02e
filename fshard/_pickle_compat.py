"""The modules that pickles of an earlier release name, so that `torch.load` still opens them."""

import sys

from fshard.plan.analysis import memory
from fshard.plan.report import plan
from fshard.sharding import sharded

sys.modules.update(
    {"fshard.core.sharded": sharded, "fshard.plan.plan": plan, "fshard.plan.memory": memory}
)
