"""What a sharded program means: differentiable gathers, reductions and collectives."""

from fshard.sharding.autograd import is_inexact, is_traced, is_transformed
from fshard.sharding.collectives import pmean, psum
from fshard.sharding.pytree import Structure, Tree
from fshard.sharding.sharded import Sharded, check_alike, is_array, local_tensor, with_local
