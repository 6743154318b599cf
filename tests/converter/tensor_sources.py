"""A module that imports TensorFlow without starting it, so that its workers can be forked."""

import tensorflow as tf


def ragged_and_sparse(size):
    words = tf.ragged.constant([[["a"] * size, []], [["b"]]])
    cube = tf.SparseTensor([[0, 0, size - 1]], [1.5], [2, 3, size])
    return {"numbers": tf.ragged.constant([[1] * size, [2]]), "words": words}, cube
