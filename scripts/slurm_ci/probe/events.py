"""Write one process's record into the job's folder of events. It costs no import."""

import os

CALLER = "SLURM_CI_CALLER"
"""The shell commands that led to this process, outermost first, each after a `|`."""


def name(events: str, kind: str) -> str:
    unique = f"{os.uname().nodename}-{os.getpid()}-{os.urandom(4).hex()}"
    return f"{events}/{unique}.{kind}"


def write(path: str, record: "dict[str, object]") -> None:
    """Append it. Evidence is no reason to fail: the job may have no right to write here."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            os.write(descriptor, ascii(record).encode() + b"\n")
        finally:
            os.close(descriptor)
    except OSError:
        return


def read_proc(pid: int, name: str) -> str:
    try:
        descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.fsdecode(b"".join(iter(lambda: os.read(descriptor, 1 << 16), b"")))
        finally:
            os.close(descriptor)
    except OSError:
        return ""


def ancestors(count: int) -> "list[list[str]]":
    """The command lines of this process's parent, its parent, and so on."""
    found: list[list[str]] = []
    pid = os.getppid()
    while pid > 1 and len(found) < count:
        found.append(read_proc(pid, "cmdline").split("\0")[:-1])
        fields = read_proc(pid, "stat").rpartition(")")[2].split()
        pid = int(fields[1]) if fields else 0
    return found


def folder() -> str:
    try:
        return os.getcwd()
    except OSError:  # It has been removed.
        return "/"


def origin() -> "dict[str, object]":
    """Who started this process, and how."""
    return {
        "argv": read_proc(os.getpid(), "cmdline").split("\0")[:-1],
        "caller": os.environ.get(CALLER, ""),
        "parents": ancestors(4),
        "cwd": folder(),
        "pid": os.getpid(),
    }
