"""Small file systems that really fill up, and faults in the agent's view of them."""

import contextlib
import errno
import itertools
import os
import subprocess
import sys

NOBODY = 65534

# `cluster.python` names this. It becomes the agent, with a hook on Python's file operations.
_FAULTY_PYTHON = """\
#!{python} -IS
import os, sys, time
def hook(event, args):
    if event not in ("open", "os.listdir", "os.scandir", "os.rename", "os.mkdir"):
        return
    if str(args[0]).startswith({root!r}):
        try:
            fault = os.readlink({switch!r})
        except FileNotFoundError:
            return
        while fault == "hang":
            time.sleep(1)
        raise OSError(int(fault), os.strerror(int(fault)), args[0])
sys.addaudithook(hook)
exec(sys.argv[-1])
"""


@contextlib.contextmanager
def tmpfs(folder, options):
    """Integration tests have a mount namespace of their own."""
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder, what):
    """Use up all "blocks", or all "inodes". Returns the folder to remove afterwards."""
    filler = folder / "filler"
    filler.mkdir(exist_ok=True)
    try:
        for number in itertools.count(len(os.listdir(filler))):
            with (filler / str(number)).open("wb", buffering=0) as file:
                while what == "blocks":
                    file.write(bytes(65536))
    except OSError as error:
        assert error.errno == errno.ENOSPC
    return filler


def as_nobody(*argv):
    return subprocess.run(argv, user=NOBODY, group=NOBODY, extra_groups=[], capture_output=True)


class FaultyAgent:
    """While a fault is on, the agent's operations under `root` fail with that errno, or "hang"."""

    def __init__(self, project):
        self._switch = project.folder / "fault"
        python = project.folder / "faulty-python"
        names = {"root": str(project.root), "switch": str(self._switch)}
        python.write_text(_FAULTY_PYTHON.format(python=sys.executable, **names))
        python.chmod(0o755)
        project.cluster["python"] = str(python)

    def begin(self, fault):
        self._switch.symlink_to(str(fault))

    def end(self):
        self._switch.unlink()
