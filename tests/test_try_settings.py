"""`try_settings` on real models. Its accuracy is measured in `benchmarks/try_settings.py`."""

import contextlib
import importlib.util
import random
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.monitor.helpers import finish, start
from tfthroughput import to_tf_dataset, try_settings
from tfthroughput._trials import search, trial
from tfthroughput._trials.feeds import read_feed

X = np.random.default_rng(0).random((256, 4), "float32")
Y = X[:, :1]
AMPLE_S = 3600


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(search, "_LONGEST_WINDOW_S", 0.001)
    monkeypatch.setattr(search, "_ROUNDS", 0)


def new_model(*layers):
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
    model.compile("adam", "mse", metrics=["mae"], jit_compile=False)
    return model


def seeded_run(between):
    """Everything that two short fits leave behind, with `between` called between them."""
    keras.utils.set_random_seed(1)
    model = new_model(
        keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.3)
    )
    data = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(256).batch(32)
    history = model.fit(data, verbose=0)
    result = between(model, data)
    assert model.history is history
    metrics = [float(value) for value in model.get_metrics_result().values()]
    draws = [random.random(), np.random.rand(), float(tf.random.uniform(()))]
    model.fit(data, verbose=0)
    variables = [v.numpy().tobytes() for v in (*model.weights, *model.optimizer.variables)]
    settings = [model.steps_per_execution, model.jit_compile, model.layers[0].dtype_policy.name]
    return result, (metrics, draws, variables, settings, keras.config.dtype_policy().name)


@pytest.fixture
def unseeded_afterwards():
    yield
    tf.random.set_seed(None)


def test_training_goes_on_as_if_nothing_had_been_tried(unseeded_afterwards, capsys):
    table, tried = seeded_run(lambda model, data: try_settings(model, data, budget_s=AMPLE_S))
    assert tried == seeded_run(lambda *_: None)[1]
    rows = {row.setting.partition("=")[0]: row for row in table.rows if row.gain}
    changes = {name: rows[name].changes_arithmetic for name in rows.keys() - {"the gains together"}}
    assert changes == {
        "as it is": False,
        "steps_per_execution": False,
        "jit_compile": False,
        "mixed_bfloat16": True,
        "batch_size": True,
    }
    assert "rough" in rows["jit_compile"].note  # It has been timed only twice.
    assert str(table) in capsys.readouterr().out
    exec(rows["jit_compile"].code, {"model": (model := new_model())})
    assert model.jit_compile is True
    assert np.isfinite(model.train_on_batch(X, Y)).all()


def test_a_generator_that_a_layer_names_is_put_back():
    class Noise(keras.layers.Layer):
        def call(self, x):
            return x + draws.normal(())

    draws = tf.random.Generator.from_seed(1)
    model = new_model(Noise())
    before = draws.state.numpy()
    try_settings(model, (X, Y), budget_s=1e-9, verbose=0)
    np.testing.assert_array_equal(draws.state.numpy(), before)


def test_the_variables_of_a_loss_a_method_and_a_helper_are_put_back():
    class Centred(keras.losses.Loss):
        def __init__(self):
            super().__init__()
            self.centre = tf.Variable(0.0)

        def call(self, y, predicted):
            return tf.square(y - predicted + self.centre.assign_add(0.001))

    class Helper:
        def __init__(self):
            self.counts = [tf.Variable(0)]

    class Model(keras.Sequential):
        def compute_loss(self, *args, **kwargs):
            steps.assign_add(1), self.helper.counts[0].assign_add(1)
            return super().compute_loss(*args, **kwargs)

    class Warming(keras.optimizers.schedules.LearningRateSchedule):  # It has no `get_config`.
        def __call__(self, step):
            return 1e-6 * tf.cast(step, "float32")

    steps, model = tf.Variable(0), Model([keras.Input((4,)), keras.layers.Dense(1)])
    model.helper = Helper()
    model.compile(keras.optimizers.SGD(Warming()), loss := Centred(), jit_compile=False)
    assert try_settings(model, (X, Y), budget_s=1e-9, verbose=0).rows[0].gain == 1
    assert [float(v) for v in (steps, loss.centre, model.helper.counts[0])] == [0, 0, 0]
    assert isinstance(model.optimizer._learning_rate, Warming)


def test_an_optimizer_in_a_dict_is_refused():
    class Model(keras.Sequential):
        def train_step(self, data):
            raise AssertionError("It is not to be trained.")

    model = Model([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.others = {"critic": keras.optimizers.Adam()}
    with pytest.raises(ValueError, match="Give each an attribute of the model"):
        try_settings(model, (X, Y), verbose=0)


class Partly(keras.Model):
    """Counts as built before its layers are."""

    def __init__(self, only_in_training):
        super().__init__()
        self.head = keras.layers.Dense(1, kernel_initializer="ones")
        self.extra = keras.layers.Dense(4, name="extra")
        self.only_in_training, self.built = only_in_training, True

    def call(self, x, training=False):
        return self.head(self.extra(x) if training and self.only_in_training else x)


def test_layers_that_are_built_late_keep_their_first_weights():
    model = Partly(only_in_training=False)
    model.compile("sgd", "mse", jit_compile=False)
    rows = try_settings(model, (X, Y), budget_s=AMPLE_S, verbose=0).rows
    assert [row.setting for row in rows if "failed" in row.note] == []
    assert model.head.get_weights()[0].tolist() == [[1]] * 4
    assert np.isfinite(model.train_on_batch(X, Y))


def test_a_layer_that_only_training_builds_is_refused_until_one_step_is_done():
    model = Partly(only_in_training=True)
    model.compile("sgd", "mse", jit_compile=False)
    with pytest.raises(ValueError, match=r"`extra` is not built.*Train for one step first"):
        try_settings(model, (X, Y), budget_s=1e-9, verbose=0)
    model.fit(X, Y, steps_per_epoch=1, verbose=0)
    weights = model.get_weights()
    assert try_settings(model, (X, Y), budget_s=1e-9, verbose=0).rows[0].gain == 1
    np.testing.assert_equal(model.get_weights(), weights)


def test_a_stateful_rnn_keeps_its_states():
    rnn = keras.layers.SimpleRNN(2, stateful=True)
    model = keras.Sequential([keras.Input(batch_shape=(32, 4, 1)), rnn, keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False)
    model.fit(X[..., None], Y, verbose=0)
    before = rnn.states[0].numpy()
    try_settings(model, (X[..., None], Y), budget_s=1e-9, verbose=0)
    np.testing.assert_array_equal(rnn.states[0].numpy(), before)


@pytest.mark.parametrize("per_call", [1, 4])
def test_a_step_has_its_share_of_the_time_between_the_users_epochs(per_call, monkeypatch):
    class Timed(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            clock.now += per_call

        def on_epoch_begin(self, epoch, logs=None):
            clock.now += 32

    class Model(keras.Sequential):
        def fit(self, *args, callbacks, **kwargs):
            return super().fit(*args, callbacks=[*callbacks, Timed()], **kwargs)

    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(trial, "time", clock)
    model = Model([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", jit_compile=False, steps_per_execution=per_call)
    timed = trial.Trial(model, read_feed((X, Y), 4), trial.Settings(), {})
    timed.run(60)
    assert timed.step_s == [1 + 32 / 64]


class Fussy(keras.layers.Layer):
    """Cannot be compiled by XLA, and has room for 64 samples."""

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        def check(values):
            if len(values) > 64:
                raise MemoryError
            return np.float32(0)

        zero = tf.numpy_function(check, [tf.cast(tf.stop_gradient(x), "float32")], tf.float32)
        return x + tf.cast(tf.ensure_shape(zero, ()), x.dtype)


def test_a_setting_that_fails_is_a_row_that_says_so(monkeypatch):
    monkeypatch.setattr(search.machine, "free_memory_bytes", lambda: 2**50)
    model = new_model(Fussy())
    weights = model.get_weights()
    rows = {
        row.setting: row for row in try_settings(model, (X, Y), budget_s=AMPLE_S, verbose=0).rows
    }
    assert rows["jit_compile=True"].note.startswith("failed: ")
    assert (rows["batch_size=128"].gain, rows["batch_size=128"].note) == (None, "ran out of memory")
    assert rows["batch_size=64"].gain > 0
    np.testing.assert_equal(model.get_weights(), weights)
    assert not model.optimizer.built


def test_what_there_is_no_time_for_is_a_row_that_says_so():
    first, *others = (table := try_settings(new_model(), (X, Y), budget_s=0.001, verbose=0)).rows
    assert (first.gain, table.code) == (1, "")
    assert {row.note for row in others} == {"not tried: the budget ran out"}


class TwoOptimizers(keras.Model):
    def __init__(self, interrupts):
        super().__init__()
        self.inner, self.seen = new_model(), tf.Variable(0)
        self.own_optimizer, self.interrupts = keras.optimizers.SGD(), interrupts

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.inner(data[0]) ** 2)
        self.own_optimizer.apply(tape.gradient(loss, self.inner.weights), self.inner.weights)
        self.seen.assign_add(1)
        if self.interrupts:
            raise KeyboardInterrupt
        return {"loss": loss}


@pytest.mark.parametrize("interrupts", [False, True])
def test_a_model_with_a_step_of_its_own_is_put_back_even_after_ctrl_c(interrupts):
    model = TwoOptimizers(interrupts)
    model.compile(run_eagerly=interrupts)
    weights, optimizer = model.inner.get_weights(), model.own_optimizer
    with pytest.raises(KeyboardInterrupt) if interrupts else contextlib.nullcontext():
        try_settings(model, (X, Y), budget_s=0.001, verbose=0)
    np.testing.assert_equal(model.inner.get_weights(), weights)
    assert (model.own_optimizer, int(optimizer.iterations), int(model.seen)) == (optimizer, 0, 0)


def test_reading_leaves_the_data_where_it_was():
    class Counting(keras.utils.PyDataset):
        position = 0

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.position += 1
            return X[:8], Y[:8]

    def batches(rows):
        while rows:
            yield X[rows.pop(0) :][:8], Y[:8]

    indexed, generator = Counting(), batches([0, 8, 16])
    converted = to_tf_dataset(batches([0, 8, 16]), workers=0)
    assert [read_feed(one, None).batch_size for one in (indexed, generator, converted)] == [8] * 3
    assert indexed.position == 0
    for data in (generator, converted):
        np.testing.assert_array_equal(next(iter(data))[0], X[:8])
    with pytest.raises(ValueError, match="would lose a batch"):
        try_settings(new_model(), generator, verbose=0)
    np.testing.assert_array_equal(next(generator)[0], X[8:16])


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        ("photos/", {}, "must be a tuple"),
        ((X, Y[:9]), {}, "as many samples"),
        ((X[:0], Y[:0]), {}, "has no batches"),
        (tf.data.Dataset.range(9), {}, r"batch\(\) missing"),
        (tf.data.Dataset.range(9).batch(3), {"batch_size": 3}, "is for arrays"),
        ((X, Y), {"budget_s": 0}, "positive number of seconds"),
        ((X, Y), {"batch_size": 0.5}, "positive integer"),
    ],
)
def test_bad_input_is_refused_with_its_remedy(data, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        try_settings(new_model(), data, verbose=0, **options)


def test_a_model_must_be_compiled():
    with pytest.raises(ValueError, match=r"Call model\.compile"):
        try_settings(keras.Sequential([keras.layers.Dense(1)]), (X, Y))


@pytest.mark.parametrize(
    ("package", "environment"),
    [
        ("jax", {"KERAS_BACKEND": "jax"}),
        ("torch", {"KERAS_BACKEND": "torch"}),
        ("tf_keras", {"TF_USE_LEGACY_KERAS": "1"}),
    ],
)
def test_other_kinds_of_keras(package, environment):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    finish(start("tests.settings_run", **environment))
