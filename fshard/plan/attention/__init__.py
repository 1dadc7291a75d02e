"""Masked attention that never builds its mask, and skips what the mask hides.

A mask has an entry for every query and key, so it outgrows all else in a long sequence, and flash
attention refuses it. Yet most masks say little: each query sees one range of keys.

    same = documents[:, None, :, None] == documents[:, None, None, :]
    mask = same & torch.ones(6, 6, dtype=torch.bool).tril()

1. When recording, `trace/masks` cuts the mask's operators at their per-token vectors. What remains
   is a `formula`: here `(a == b) & (j <= i)`. Nothing reads the mask now, so it is never built.
2. `ranges` finds each query's keys from the vectors, in n log n steps. That happens once in each
   call, or when planning if the vectors are constants.

       documents  7 7 7 7 2 2
       low        0 0 0 0 4 4
       high       1 2 3 4 5 6

3. `layout` groups the queries. These are two causal sequences, [0, 4) and [4, 6), which need no
   mask: one call of variable-length flash attention on a GPU, and a call each on the CPU.
4. `operators` runs those calls with `kernels`, forward and backward.

Any other mask runs in blocks: a few hundred queries against the keys that they can see, with the
formula evaluated on just that rectangle. This is right for every formula, so steps 2 and 3 only
have to be cautious. A range may be too wide, so long as it is not called exact.
"""
