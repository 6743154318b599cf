"""Starting and ending worker processes on Windows, which has no fork and no process groups."""

import ctypes
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from tfthroughput._util.log import logger

assert sys.platform == "win32"  # This also has a type checker skip the module elsewhere.

_EXTENDED_LIMIT_INFORMATION, _KILL_ON_JOB_CLOSE = 9, 0x2000


class _JobLimits(ctypes.Structure):
    """`JOBOBJECT_EXTENDED_LIMIT_INFORMATION` of a 64-bit process. Only the flags are set."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("rest", ctypes.c_uint64 * 15),
    )


def start_python(
    arguments: Sequence[str], environment: Mapping[str, str], channel: socket.socket
) -> "subprocess.Popen[bytes]":
    """Starts this Python, and sends it a copy of `channel` on its standard input.

    A socket is shared with one process id. In a virtual environment `sys.executable` is a launcher
    that runs the real interpreter as another process, so the launcher's work is done here.
    """
    interpreter = getattr(sys, "_base_executable", sys.executable)
    if interpreter != sys.executable:
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    program = subprocess.Popen(
        [interpreter, *arguments],
        env=environment,
        stdin=subprocess.PIPE,
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,  # Ctrl-C then does not reach it.
    )
    assert program.stdin
    try:
        with program.stdin:
            program.stdin.write(channel.share(program.pid))
    except OSError:
        program.kill()
        program.wait()
        raise
    return program


def end_children_with_this_process() -> None:
    """Joins a job that ends its members when its one handle, this process's, is closed."""
    kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    kernel.CreateJobObjectW.restype = kernel.GetCurrentProcess.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    limits = _JobLimits(flags=_KILL_ON_JOB_CLOSE)
    is_limited = job and kernel.SetInformationJobObject(
        job, _EXTENDED_LIMIT_INFORMATION, ctypes.byref(limits), ctypes.sizeof(limits)
    )
    process = ctypes.c_void_p(kernel.GetCurrentProcess())
    if not is_limited or not kernel.AssignProcessToJobObject(job, process):
        logger.debug("Could not join a job: %s", ctypes.WinError(ctypes.get_last_error()))
