"""Copies a source with the state that it can reach, and fingerprints that state."""
