"""Splits a generator's loop into a cursor, a payload and a tail.

    text       finds the source of a code object, and compiles a new body in its place
    normalise  brings that source to a few statement forms
    calls      names the library calls that are cheap, costly or stateful
    effects    says what a statement reads, writes and costs
    flow       says which statement depends on which
    slicing    finds the statements that a set of statements needs
    split      picks the payload
    emit       writes the split function

Nothing here has to be right for the data to be right. The split function does what the original
does, and a worker's result is used only after `_speculate` has checked it. A bad guess costs
speed. The exception is `flow`, which must not miss a local variable that a block reads or leaves.
"""
