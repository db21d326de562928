"""What is sent to the cluster in place of an install, and the few lines that start it."""

import functools
import io
import shlex
import zipfile
from pathlib import Path

_PACKAGE = Path(__file__).parent.parent
_PYTHONS = ("/usr/bin/python3", "python3", "/usr/libexec/platform-python")

READY = b"slurm-ci agent ready\n"

# The agent imports from memory, so it writes nothing before it has checked `root`.
_LOADER = """\
import io, os, sys, zipfile
from importlib.machinery import ModuleSpec
os.write(1, b"\\n" + {ready!r})
kit = b""
while len(kit) < {size}:
    kit += os.read(0, {size} - len(kit)) or sys.exit(1)
archive = zipfile.ZipFile(io.BytesIO(kit))
class Finder:
    def find_spec(self, name, path=None, target=None):
        for end in ("/__init__.py", ".py"):
            file = name.replace(".", "/") + end
            if name.startswith("slurm_ci") and file in archive.NameToInfo:
                return ModuleSpec(name, self, origin=file, is_package=end != ".py")
    def create_module(self, spec):
        return None
    def exec_module(self, module):
        module.__file__ = module.__spec__.origin
        exec(compile(archive.read(module.__file__), module.__file__, "exec"), module.__dict__)
sys.meta_path.append(Finder())
from slurm_ci.agent.server import Server
Server(kit).serve()
"""


@functools.cache
def kit() -> bytes:
    """A zip of the cluster-side code. Run as a script, it is a job's supervisor."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.writestr("__main__.py", "from slurm_ci.agent.supervisor.main import main\nmain()\n")
        archive.writestr("slurm_ci/__init__.py", "")
        for part in ("agent", "probe", "tracer"):
            for path in sorted((_PACKAGE / part).rglob("*")):
                if path.is_file() and "__pycache__" not in path.parts:
                    archive.write(path, str(path.relative_to(_PACKAGE.parent)))
    return buffer.getvalue()


def starter(python: str | None) -> bytes:
    """Input for /bin/sh. The login shell only ever sees that name, so it may be tcsh or fish."""
    loader = shlex.quote(_LOADER.format(ready=READY, size=len(kit())))
    candidates = shlex.join([python] if python else _PYTHONS)
    return (
        f'for p in {candidates}; do command -v "$p" >/dev/null && exec "$p" -I -S -c {loader}; '
        'done; echo "found no Python" >&2; exit 127\n'
    ).encode()
