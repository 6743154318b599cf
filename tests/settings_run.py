"""Tries settings on the Keras that the environment selects, and checks that nothing has changed."""

import os
import sys

import numpy as np

if "KERAS_BACKEND" in os.environ and os.environ["KERAS_BACKEND"] != "tensorflow":
    sys.modules["tensorflow"] = None  # As where it is not installed.

from benchmarks import monitor_workloads as w
from tfthroughput import try_settings
from tfthroughput._trials import search

search._LONGEST_WINDOW_S, search._ROUNDS = 0.001, 0


def new_model():
    if w.BACKEND != "torch":
        return w.model_of()
    import torch

    return w.model_of(
        w.keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8), output_shape=(None, 8))
    )


def state_of(model):
    buffers = model.buffers() if w.BACKEND == "torch" else ()
    return [*model.get_weights(), *(buffer.cpu().numpy() for buffer in buffers)]


def torch_streams():
    """Returns the state of the CPU's generator, and of each card's."""
    if w.BACKEND != "torch":
        return []
    import torch

    cards = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    return [state.numpy() for state in (torch.get_rng_state(), *cards)]


arrays = w.keras.ops.convert_to_tensor if w.BACKEND != "tensorflow" else np.asarray
for data, batch_size in ((w.Indexed(0, 2), None), ((arrays(w.X), arrays(w.Y)), 16)):
    tried, plain = new_model(), new_model()
    plain.set_weights(tried.get_weights())
    streams = torch_streams()
    table = try_settings(tried, data, batch_size=batch_size, budget_s=3600)
    np.testing.assert_equal(torch_streams(), streams)
    assert [row.setting for row in table.rows if "failed" in row.note] == []
    assert table.rows[1].setting.startswith("mixed" if w.BACKEND == "torch" else "steps_per_exec")
    assert table.rows[1].gain > 0
    for model in (tried, plain):
        model.fit(w.X, w.Y, batch_size=8, shuffle=False, verbose=0)
    np.testing.assert_equal(state_of(tried), state_of(plain))
    assert int(tried.optimizer.iterations.numpy()) == 4
