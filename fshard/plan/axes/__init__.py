"""Safe axes: refusing a step that mixes up what is equal, split or a partial sum along an axis.

The problem. With `local=`, a function gets blocks of its weights and combines their results by
hand. Shapes agree whether it does that rightly or not, so this trains on, with half of each sum:

    y = (x @ w["up"].T).relu() @ w["down"]  # No psum.

JAX gives each value a type that says where it varies. That needs one program for all ranks. Ours
record different programs, since `mesh.rank` is a Python integer.

The method. `scan` reads each rank's recording once for each axis, and gives every value a `Fact`.
That has its causes: the inputs, generators, operators and Python constants that reach it with no
collective over the axis. Values with equal causes are equal. It also says which dim is split
(`dims`), and whether it is a partial sum:

    x                  causes: argument 1
    w["up"]            a block, split on dim 0
    x @ w["up"].T      split on dim 1; claim: x is equal on all ranks
    ... @ w["down"]    the split dim is summed over, so this is a partial sum
    psum(...)          no causes; the claims so far fall due

A claim travels with the values that are made from it, and falls due only where ranks combine them.
So the stages of a pipeline may have different inputs, and `varying` can waive a claim afterwards.
`check` has the ranks compare their claims on a plan's first call. Later calls compare only
checksums of the few inputs that those name.

The catch. To refuse a right program is as bad as to miss a wrong one, so the scan claims nothing
where it loses track: of a split dim in an operator that it does not know, or of a block that meets
what another rank has sent. docs/parallelism.md lists what that lets through.
"""
