"""From a source's elements to a `tf.data.Dataset`. Only `graph` imports TensorFlow."""
