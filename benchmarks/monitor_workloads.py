"""Models and sources for the monitor's benchmarks and tests.

A layer that sleeps stands in for an accelerator: it takes time and no CPU. The backend is chosen
as usual, by KERAS_BACKEND or TF_USE_LEGACY_KERAS=1.
"""

import os
import time
import warnings

import numpy as np

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
warnings.filterwarnings("ignore", "`shuffle=True` was passed|Your input ran out of data")

LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") == "1"
if LEGACY:
    import tf_keras as keras
else:
    import keras

BACKEND = keras.config.backend() if keras.__version__.startswith("3.") else "tensorflow"
LABEL = f"{'tf_keras' if LEGACY else 'Keras'} {keras.__version__} on {BACKEND}"
X, Y = np.ones((32, 8), "float32"), np.ones((32, 1), "float32")


class Sleep(keras.layers.Layer):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def _nap(self, _):
        time.sleep(self.seconds)
        return np.float32(0)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        if BACKEND == "torch":
            return x + self._nap(x)
        if BACKEND == "jax":
            import jax

            result = jax.ShapeDtypeStruct((), np.float32)
            return x + jax.pure_callback(self._nap, result, jax.lax.stop_gradient(x))
        import tensorflow as tf

        zero = tf.numpy_function(self._nap, [tf.stop_gradient(x)], tf.float32)
        return x + tf.ensure_shape(zero, ())


def model_of(*layers, shape=(8,), **options):
    model = keras.Sequential([keras.Input(shape), *layers, keras.layers.Dense(1)])
    options.setdefault("jit_compile", BACKEND == "jax")
    model.compile(keras.optimizers.SGD(1e-4), "mse", **options)
    return model


def sleeping_model(seconds, **options):
    return model_of(Sleep(seconds), **options)


def dense_model(width=1024, **options):
    """Real work, for XLA, which cannot call Python, and for JAX to run ahead of Python."""
    return model_of(*(keras.layers.Dense(width, "tanh") for _ in range(4)), **options)


def spin(seconds):
    """Pure Python, holding the GIL, for this much CPU time."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(500))


def generator(seconds, work=time.sleep):
    while True:
        work(seconds)
        yield X, Y


class Indexed(keras.utils.Sequence):
    def __init__(self, seconds, length, work=time.sleep, **options):
        super().__init__(**options)
        self.seconds, self.length, self.work = seconds, length, work

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.work(self.seconds)
        return X, Y


def dataset(seconds):
    import tensorflow as tf

    def load(x, y):
        zero = tf.numpy_function(lambda: np.float32(time.sleep(seconds) or 0), [], tf.float32)
        return x + tf.ensure_shape(zero, ()), y

    return tf.data.Dataset.from_tensors((X, Y)).repeat().map(load).prefetch(2)


class Stopwatch(keras.callbacks.Callback):
    """The mean step from step `skip` to the last, without making Keras wait for the device."""

    def __init__(self, skip=8):
        super().__init__()
        self.skip, self.marks = skip, []

    def on_train_batch_begin(self, batch, logs=None):
        if batch >= self.skip:
            self.marks.append((batch, time.perf_counter()))

    on_test_batch_begin = on_predict_batch_begin = on_train_batch_begin

    @property
    def step_s(self):
        (first, began), (last, ended) = self.marks[0], self.marks[-1]
        return (ended - began) / (last - first)
