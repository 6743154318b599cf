"""Runs a source in other processes.

                     tickets                     results
    this process  ------------>  workers  ------------------->  this process
                                                                     |  in turn order
         ^                elements                                   v
         +------------------------------------------------------  leader

The *leader* runs the source: its run is the true one. *Workers* run the same source from the same
snapshot, skip the payload of every turn but their own, and report what they computed with a digest
of the state they computed it from. The leader takes a result only if that state is its own and the
payload left it as the cursor alone would; otherwise it does the turn itself. So a wrong guess by
the rewriter, or state that no reading of the code could show, costs speed and not data.

Arrays travel in shared memory that this process owns. When a turn's result is yielded as it is,
the leader never opens it, and it reaches TensorFlow without a copy.

In this process:  launch, crew, desk, sizing, segments, and the runs (split_run, shard_run,
                  map_run, thread_run).
In the children:  server, child, leader, worker, turns, seeding.
Between them:     messages, parcels.
"""
