"""Checks that running a turn somewhere else changed nothing that lasts.

state    walks everything that a turn can reach, and digests it
large    makes that cheap for big arrays, lists and tables
outside  keeps replicas of a cursor from touching the world twice
"""
