"""Turns whatever was passed into a source that can be started again, here or in another process."""
