"""Runs a module as two hosts of a cluster.

TensorFlow's servers may listen on every address, so the hosts get a network of their own.
"""

import json
import shutil
import socket
import struct
import subprocess
import sys

import pytest

from tests.monitor.helpers import finish, start

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def on_two_hosts(module, *arguments, **environment):
    alone = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        pytest.skip("needs a network namespace")
    finish(start(__name__, module, *arguments, under=alone, **environment))


if __name__ == "__main__":
    import fcntl  # Windows has none, and skips these tests.

    with socket.socket() as control:  # A new namespace's loopback is down.
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    cluster = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1)]
    finish(*(start(*sys.argv[1:], TF_CONFIG=json.dumps(c)) for c in configs), timeout_s=260)
