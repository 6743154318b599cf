"""Helpers that every layer uses: machine limits, warnings and the user's own code."""
