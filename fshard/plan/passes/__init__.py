"""The rewrites that turn a recording into a schedule. `pipeline` lists them in order.

A pass is a function from a `Program` to a `Program`. Its docstring shows a small program before
and after, with only the operations that matter, and a test checks that example. In most, the
program is `sin(sin(x @ a) @ b)` or its gradient, so each `sin` is a layer's forward and each `cos`
its backward. `all_gather(a)` is a collective on the weight `a` that still blocks, and
`all_gather.start(a)` and `all_gather.wait(a)` are its two halves once it has been split.
"""
