"""Runs under a `tf.distribute` strategy, and saves the reports for `test_distribute`."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks import monitor_workloads as w
from tests.monitor.helpers import fit
from tfthroughput import ThroughputMonitor, watch

# `benchmarks/monitor_timed.py` asks for slow sources, and judges the verdicts.
SLOW_S = float(os.environ.get("SLOW_SOURCE_S", "0.01"))


def unsharded(dataset):
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def custom_loop(strategy, source_s, log_dir):
    with strategy.scope():
        weight = tf.Variable(1.0)
    nap = w.Sleep(0.025)

    def replica_step(x, y):
        local = tf.reduce_mean(nap.call(x))
        return weight * tf.distribute.get_replica_context().all_reduce("MEAN", local)

    step = tf.function(lambda batch: strategy.run(replica_step, batch))
    data = strategy.distribute_datasets_from_function(lambda _: w.dataset(source_s).take(18))
    for batch in watch(data, log_dir=log_dir, verbose=0):
        step(batch)


def mirrored(folder):
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for per_call in (1, 2) if w.LEGACY else (1,):  # Keras 3 cannot mirror grouped steps.
        with strategy.scope():
            model = w.sleeping_model(0.02, steps_per_execution=per_call)
        fit(model, unsharded(w.dataset(SLOW_S)), 10 if w.LEGACY else 18).save(
            folder / f"starved-{per_call}"
        )
    x = np.ones((32 * 23 + 1, 8), "float32")  # The last batch leaves a replica empty.
    fit(model, x, y=x[:, :1]).save(folder / "healthy")
    if not w.LEGACY:
        custom_loop(strategy, SLOW_S, folder / "watch")


def multi_worker(folder):
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    index = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
    source_s = SLOW_S * index
    if not w.LEGACY:
        custom_loop(strategy, source_s, folder / "watch")
    with strategy.scope():
        model = w.sleeping_model(0.025)
    data = strategy.distribute_datasets_from_function(lambda _: w.dataset(source_s).take(99))
    if w.LEGACY:
        fit(model, data, 12, monitor=ThroughputMonitor(log_dir=folder / "fit", verbose=0))
        return
    try:
        model.fit(unsharded(w.dataset(0)), steps_per_epoch=2, verbose=0)
        outcome = "works"
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
    (folder / f"plain-fit-{index}.txt").write_text(outcome)
    while len(list(folder.glob("plain-fit-*"))) < 2:
        time.sleep(0.1)
    os._exit(0)  # After that error, TensorFlow does not let the interpreter end.


if __name__ == "__main__":
    {"mirrored": mirrored, "multi-worker": multi_worker}[sys.argv[1]](Path(sys.argv[2]))
