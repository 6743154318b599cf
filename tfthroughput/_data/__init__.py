"""The pipeline, from the user's source to NumPy batches: its stages, its epochs and `Loader`."""
