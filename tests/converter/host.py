"""One host of two: writes the samples that it gets in two passes, with and without a context."""

import json
import sys
from pathlib import Path

import tensorflow as tf

from tests.converter.forms import Slices
from tfthroughput import to_tf_dataset


def share(context):
    return to_tf_dataset(Slices(augment=True), seed=1, workers=1, input_context=context)


def samples(data):
    parts = [strategy.experimental_local_results(rows)[0] for rows, _ in data]
    return [int(row[0]) for part in parts for row in part]


strategy = tf.distribute.MultiWorkerMirroredStrategy()
datasets = [
    strategy.distribute_datasets_from_function(share),
    strategy.experimental_distribute_dataset(share(None)),
]
passes = [samples(data) for data in datasets for _ in range(2)]
Path(sys.argv[1], f"{strategy.cluster_resolver.task_id}.json").write_text(json.dumps(passes))
strategy.reduce("SUM", strategy.run(lambda: tf.ones(())), axis=None)  # Leave together.
