"""A watched loop that never ends, for a test to kill."""

import itertools
import sys
import time

from tfthroughput import watch

if __name__ == "__main__":
    for _ in watch(itertools.count(), log_dir=sys.argv[1], verbose=0):
        time.sleep(0.01)
