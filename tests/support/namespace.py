"""Run a command where only loopback exists, and where all that it starts ends with it.

python tests/support/namespace.py COMMAND...
"""

import ctypes
import fcntl
import os
import signal
import socket
import struct
import sys
from pathlib import Path

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 1 << 17, 1 << 28, 1 << 29, 1 << 30
MS_NOSUID_NODEV_NOEXEC, MS_BIND, MS_REC, MS_PRIVATE = 14, 1 << 12, 1 << 14, 1 << 18
MS_SHARED = 1 << 20
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1
PR_SET_PDEATHSIG = 1

libc = ctypes.CDLL(None, use_errno=True)


def isolated(*argv, binds=None):
    """The command that runs `argv` in there; `binds` maps a path to what appears in its place."""
    options = [f"--bind={target}={source}" for target, source in (binds or {}).items()]
    return [sys.executable, "-I", "-S", __file__, *options, *map(str, argv)]


def _check(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _unshare():
    user, group = os.getuid(), os.getgid()
    _check(libc.unshare(CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | (CLONE_NEWUSER if user else 0)))
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    _check(libc.mount(None, b"/", None, MS_REC | MS_PRIVATE, None))
    # As under systemd: a sandbox's nodes, in namespaces of their own, see what is mounted later.
    _check(libc.mount(None, b"/", None, MS_REC | MS_SHARED, None))
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        # getaddrinfo refuses IPv4 on a machine whose only address is 127.0.0.1.
        second = struct.pack("16sH2x4s16x", b"lo:1", socket.AF_INET, socket.inet_aton("127.0.0.2"))
        fcntl.ioctl(handle, SIOCSIFADDR, second)


def _continue_in_child():
    """Return in a child. The parent passes signals on, reaps, and exits with the child's status."""
    child = os.fork()
    if not child:
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to the child as well.
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    while True:
        pid, status = os.wait()
        if pid == child:
            code = os.waitstatus_to_exitcode(status)
            os._exit(code if code >= 0 else 128 - code)


def main(argv):
    try:
        _unshare()
    except OSError as error:
        sys.exit(
            f"cannot make a network namespace: {error}. A container needs --privileged; Ubuntu "
            "needs `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`."
        )
    while argv[0].startswith("--bind="):
        _, target, source = os.fsencode(argv.pop(0)).split(b"=", 2)
        _check(libc.mount(source, target, None, MS_BIND | MS_REC, None))
    _continue_in_child()
    _check(libc.mount(b"proc", b"/proc", b"proc", MS_NOSUID_NODEV_NOEXEC, None))
    _continue_in_child()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execvp(argv[0], argv)


if __name__ == "__main__":
    main(sys.argv[1:])
