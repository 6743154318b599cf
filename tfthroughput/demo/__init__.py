"""The demo: the same training, first plain and then converted."""
