"""Keeps the results of work that is the same in every epoch, such as decoding and resizing.

In the training process:

    option      checks the `reuse` argument
    session     the store's files, warnings
    liveness    which variables are read after a statement
    read_paths  what a statement reads
    chains      statements that could be skipped together, and where they could be cut
    transforms  splits a list of transforms after its fixed steps
    emit        rewrites one function with the calls that `runtime` answers
    instrument  does so for all that a source can reach
    program     what the rewritten code refers to

In each child process:

    runtime     answers instrumented code
    attempt     one look-up
    recording   on a miss, follows the steps and stores their result
    site        where to cut, and what to admit
    step_keys   the key after each step
    keys        digests all that a step can read
    effects     notices draws, effects and reads of files while they run
    purity      the library calls that are known to have none
    files       tells whether a file has changed
    values      results to bytes and back
    store       the shared SQLite file
    counters    hits and misses, for the training process to read

`site` only guesses. Wrong data could come from `liveness`, `read_paths`, `keys`, `effects`,
`purity`, `files` or `values`, so each of those refuses what it does not know.
"""
