"""Importing this switches off the state graph's checks, in the script and in every worker."""

from tests.converter.hidden_sources import Indexed
from tfthroughput._speculate import guarded, inspection
from tfthroughput._state import memos

inspection.Inspection._digests = lambda self: {}
guarded.Guard._fingerprints = lambda self, sees_handles: {}
memos.MemoCopy.check = lambda self: 0
memos.stateful_name = lambda: None
memos.set_up_calls = tuple


class Unchecked(Indexed):
    pass
