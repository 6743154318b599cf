"""Python steps for pipelines, in a module that workers can import without TensorFlow."""

import os

import numpy as np

DESCRIBED = ["string", "float32", "int64"]


def describe(number, text):
    kinds = f"{type(number).__name__} {type(text).__name__} é"
    return kinds, np.arange(number % 3, dtype="float32"), np.int64(os.getpid())


def halve_tensor(tensor):
    return float(tensor.numpy()) / 2


def fail_at(number, failing):
    if number == failing:
        raise FileNotFoundError("cat.jpg")
    return number


def samples(count, name):
    for n in range(count):
        yield {"x": [n / 3, n], "name": name * n}, [n]


class Counter:
    def __init__(self):
        self.calls = 0

    def __call__(self, number):
        self.calls += 1
        return number * self.calls
