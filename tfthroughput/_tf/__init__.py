"""Puts a `Loader` behind `tf.data`."""
