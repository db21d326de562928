"""Where a process stands among the others: who started it, and who had ended before it began.

Shells are not traced, so the order of a script's commands is read from a roll on the shared file
system. A process that an untraced program started signs it, and follows those that have signed
off, except the other tasks of its own launch: that one of them finished early is mere luck.
"""

import contextlib
import json
import os
import re
from os import listdir as _listdir
from os import mkdir as _mkdir
from os import open as _open
from os import rename as _rename
from typing import Any, Dict, Optional

from . import log, paths

PARENT = "SLURM_CI_TRACER_PARENT"
_TASK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK")

_header: Dict[str, Any] = {}
_signed: Optional[str] = None


def begin(folder: str) -> None:
    """Start the trace of a new program."""
    global _signed
    parent = json.loads(os.environ.get(PARENT) or "{}")
    if parent.get("folder") != folder:
        parent = {}
    env = os.environ
    ranks = [env[name] for name in _TASK_VARIABLES if re.fullmatch("[0-9]+", env.get(name, ""))]
    step = [env.get(n, "") for n in ("SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID")]
    launch = ".".join(step) if step[-1] else env.get("PMIX_NAMESPACE", "")
    same_machine = parent.get("machine") == paths.machine()
    replaces = same_machine and parent.get("execs") == os.getpid()
    direct = replaces or (same_machine and parent.get("pid") == os.getppid())
    _header.update(
        node=env.get("SLURMD_NODENAME") or os.uname().nodename,
        machine=paths.machine(),
        rank=int(ranks[0]) if ranks else None,
        parent=parent.get("id"),
        reaper=parent.get("reaper") if replaces else parent.get("id") if direct else None,
        scope=parent.get("scope", "job"),
        launch=re.sub(r"[^\w.-]", "_", launch),
    )
    log.begin(folder, _header)
    log.strand().follow(parent.get("mark"))
    if replaces:
        _signed = parent.get("signed")
    elif not direct:
        task = "-".join(ranks)
        follow_roll(_header["scope"], _header["launch"], task)
        _signed = _sign(f"{_header['launch']}~{task}~{log.trace.id}")
    announce()


def forked(mark: log.Mark) -> None:
    """Start the trace of a forked child."""
    global _signed
    old = log.trace
    old.abandon()
    _signed = None
    _header.update(parent=old.id, reaper=old.id, rank=None, launch="")
    log.begin(old.folder, _header)
    log.strand().follow(mark)
    announce()


def token(scope: str, **more: Any) -> str:
    """What a child started now finds in its environment."""
    return json.dumps(
        dict(
            more,
            folder=log.trace.folder,
            id=log.trace.id,
            pid=log.trace.pid,
            machine=_header["machine"],
            scope=scope,
            mark=log.strand().mark(),
        )
    )


def launch() -> str:
    """Names the `srun` step or the MPI launch that this process is a task of, if that is known."""
    return str(_header["launch"])


def new_scope() -> str:
    return f"{log.trace.id}.{next(log.trace.numbers)}"


def announce(scope: str = "") -> None:
    os.environ[PARENT] = token(scope or log.trace.id)


def replacing() -> str:
    """The token for the program that is about to replace this one."""
    return token(_header["scope"], execs=log.trace.pid, reaper=_header["reaper"], signed=_signed)


def end() -> None:
    global _signed
    if log.trace.pid == os.getpid():
        log.note("exit")
        signed, _signed = _signed, None
        if signed:
            _rename(signed, f"{signed.rpartition('~')[0]}~{log.trace.id}+")


def _sign(name: str) -> str:
    roll = os.path.join(log.trace.folder, "roll-" + _header["scope"])
    with contextlib.suppress(FileExistsError):
        _mkdir(roll)
    path = os.path.join(roll, name)
    os.close(_open(path, os.O_WRONLY | os.O_CREAT, 0o644))
    log.note("signed")
    return path


def follow_roll(scope: str, own_launch: Optional[str] = None, own_task: str = "") -> None:
    """Order what comes next after the processes of `scope` that are over."""
    try:
        names = _listdir(os.path.join(log.trace.folder, "roll-" + scope))
    except FileNotFoundError:
        return
    launches: Dict[str, int] = {}
    sizes: Dict[str, int] = {}
    for name in names:
        launch, task, process = name.split("~")
        if launch == own_launch and task and own_task and task != own_task:
            continue
        if not process.endswith("+"):
            # Running, or killed. If its trace never grows beyond this size, it was killed.
            status = paths.status(os.path.join(log.trace.folder, log.TRACES, process + ".trace"))
            sizes[process] = status.st_size if status else 0
        elif launch and launch != own_launch:
            launches[launch] = launches.get(launch, 0) + 1
        else:
            sizes[process[:-1]] = -1
    if launches or sizes:
        log.strand().emit("follows", scope, launches, sizes)
