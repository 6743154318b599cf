"""Runs a source in parallel, and checks each result before it is used.

                          tasks                     results
    training process  ------------>  workers  ------------------>  training process
         ^                                                               |  in order
         |                        elements                               v
         +-----------------------------------------------------------  leader

The *leader* runs the source: its run is the true one. *Workers* run the same source from the same
snapshot, skip the payload of every loop iteration but their own, and report what they computed with
fingerprints of the state that they computed it from. The leader takes a result only if that state
is its own and the payload left it as the cursor alone would; otherwise it runs the iteration
itself. So a wrong guess by the rewriter, or state that no reading of the code could show, costs
speed and not data. A result that is yielded as it is never passes through the leader.

Shards and `map_fn` need no leader: their tasks are valid as long as they change no shared state.
"""
