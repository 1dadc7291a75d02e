"""What a sharded program means: differentiable gathers, reductions and collectives."""

from fshard.sharding.autograd import is_inexact, is_traced, is_transformed
from fshard.sharding.pytree import Tree
from fshard.sharding.sharded import Sharded, is_array, local_tensor, with_local
