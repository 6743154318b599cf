"""Starts two hosts on loopback. Run it in a new network namespace, whose loopback is down."""

import fcntl
import json
import socket
import struct
import sys

from tests.monitor.helpers import finish, start

SIOCSIFFLAGS, IFF_UP = 0x8914, 1

if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    cluster = {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}
    configs = [{"cluster": cluster, "task": {"type": "worker", "index": n}} for n in (0, 1)]
    command = ("tests.monitor.distributed_runs", "multi-worker", sys.argv[1])
    finish(*(start(*command, TF_CONFIG=json.dumps(config)) for config in configs), timeout_s=120)
