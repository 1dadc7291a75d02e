"""Row tiles: what works row by row runs on a few rows at a time, so wide tensors never exist whole.

A language model's logits have a row for each token and a column for each word. They are the largest
tensors of a step, yet each row is made, used and differentiated alone. So is the inside of an MLP.

    z = h @ w.T                          for tile in tiles:
    loss = f(z).sum()                        z = h[tile] @ w.T
    dz = f_backward(z)             =>        each[tile] = f(z)
    dh = dz @ w                              dz = f_backward(z)
    dw = dz.T @ h                            dh[tile] = dz @ w;  dw += dz.T @ h[tile]

No loss is named. The modules are the steps:

1. `rules` say, for one operator, which dims of its tensors are the rows, and which tensors are read
   whole or summed over tiles. An operator with no rule is never tiled.
2. `rewrites` and `writes` put `nll_loss`, `x /= t` and the like in terms of operators with rules.
3. `region` grows from a product through the makers and readers of each wide value. It gives up if
   one is needed whole, as when it is returned.
4. `stages` cut a region into loops. What needs all rows, such as DPO's sum over a sequence or a
   collective, runs between two loops, and the second computes the wide values again.
5. `loop` is the operation that the program gets. `body` writes what it runs for one of its `tiles`,
   and `in_place` lets that reuse its memory.

`tile_rows` is the pass, and decides what is worth a loop. Ranks' batches differ, so one may tile
where another does not. Hence no collective runs in a loop, changes its turn or is dropped. Random
draws stay outside too, whole, so that results differ from eager mode's by rounding alone.
"""
