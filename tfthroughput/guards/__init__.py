"""Checks that running a turn somewhere else changed nothing that lasts.

state    walks everything that a turn can reach, and digests it
code     says where functions and classes lead
kinds    recognises the objects that need special care
large    makes that cheap for big arrays, lists and tables
outside  keeps replicas of a cursor from touching the world twice
"""
