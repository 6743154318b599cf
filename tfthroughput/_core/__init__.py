"""The types that the loader and the monitor share."""
