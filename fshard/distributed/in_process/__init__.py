"""All ranks in the calling process, for `launch(..., processes=False)`.

A process for each rank costs seconds and hundreds of MiB, and no debugger reaches into it. Here a
rank is a thread instead. Threads that ran freely would race for torch's global state, and give
other results each time. So exactly one runs, until it must wait, and then the next rank that can
go on has its turn (`turns`). With two ranks, `psum` goes like this:

    rank 0   states the collective, waits ............ sends, waits ......... adds, goes on
    rank 1                          states it, waits ............... sends, adds, goes on

Only the wires differ from a real job's: links and process groups leave their messages in a
dictionary (`mail`). Agreement, plans and the failure protocol are the usual code.

Time passes only when no thread can run: the earliest timeout then expires at once. So a deadlock
takes no time to become an error, and a rank that stands at a breakpoint is never late.

The catch is all that a process has just one of, such as torch's generator, or a model that the
function closes over. `own_state` keeps a value of each for every rank, and puts it in place when
that rank's turn begins. And a rank that blocks outside fshard keeps the turn, so no other runs.
"""
