"""The cluster of one trial, seen and steered without slurm-ci."""

import time
from dataclasses import dataclass
from pathlib import Path

from slurm_ci.errors import ClusterError
from tests.support.sandbox import completed, wait_for

FOREIGN = "theirs"
"""The partition of other people's jobs. It tells them from ours, whose names they share."""
_LICENCES = 8
SLURM_CONF = f"""\
MessageTimeout=5
Licenses=turn:{_LICENCES}
PartitionName={FOREIGN} Nodes=n4 State=UP
"""
NODES = ("n1", "n2", "n3")
"""Where our jobs run, so that a node's failure spares the others'."""

# The agent's first call of sbatch can be held before or after the real one, or lose its reply.
_SBATCH = """\
#!/bin/sh
[ -z "$SLURM_CI_JOB" ] || exec "{real}" "$@"
gate() {{
    rmdir "{gates}/$1" 2>/dev/null || return 0
    : > "{gates}/reached"
    until [ -e "{gates}/released" ]; do sleep 0.1; done
}}
gate before
said=$("{real}" "$@"); code=$?
gate after
if rmdir "{gates}/lose" 2>/dev/null; then
    echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2
    exit 1
fi
echo "$said"; exit $code
"""


@dataclass(frozen=True)
class Unit:
    """One run of the workload's script, according to its own journal."""

    path: Path

    @property
    def job(self):
        return self.path.name.split(".")[0]

    @property
    def index(self):
        return self.path.name.split(".")[1]

    def file(self, kind):
        return self.path.with_name(f"{self.path.name}.{kind}")

    @property
    def lines(self):
        return len(self.file("lines").read_text().split()) if self.file("lines").exists() else 0

    @property
    def ending(self):
        return self.file("ended").read_text().strip() if self.file("ended").exists() else None


class Cluster:
    def __init__(self, sandbox, folder):
        self.sandbox = sandbox
        self.root = sandbox.root
        self.journal = folder / "journal"
        self.gates = folder / "gates"
        self.journal.mkdir()
        self.gates.mkdir()
        wrapper = sandbox.wrappers / "sbatch"
        wrapper.write_text(_SBATCH.format(gates=self.gates, real=sandbox.bin / "sbatch"))
        wrapper.chmod(0o755)
        self._blocker = None

    def slurm(self, *argv):
        """Patiently: the controller may be waking up."""
        deadline = time.monotonic() + 60
        while True:
            try:
                return self.sandbox.run(*argv)
            except ClusterError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.5)

    def block_queue(self):
        """Someone else's job takes the licences that ours need. That outlasts a restart."""
        argv = ["sbatch", "--parsable", f"--partition={FOREIGN}", f"--licenses=turn:{_LICENCES}"]
        self._blocker = self.slurm(*argv, "--output=/dev/null", "--wrap=sleep 3000").strip()
        running = ["squeue", "--noheader", "--states=RUNNING", f"--jobs={self._blocker}"]
        wait_for(lambda: self.slurm(*running))

    def let_jobs_start(self):
        blocker, self._blocker = self._blocker, None
        if blocker:
            self.slurm("scancel", blocker)

    def let_jobs_end(self):
        (self.journal / "go").touch()

    def queue(self, states=None):
        """Our jobs, as (id, name, state, node). The ended ones only with `states="all"`."""
        argv = ["squeue", "--noheader", "--array", "--format=%A|%j|%T|%N|%P"]
        rows = self.slurm(*argv, *([f"--states={states}"] if states else [])).splitlines()
        return [tuple(row.split("|")[:4]) for row in rows if not row.endswith(FOREIGN)]

    def records(self, job):
        """Slurm's record of each time that a job of this name ended."""
        rows = completed(self.sandbox)
        return [row for row in rows if row["Name"] == job and row["Partition"] != FOREIGN]

    def units(self, job=None):
        found = [Unit(path.with_suffix("")) for path in sorted(self.journal.glob("*.started"))]
        return [unit for unit in found if job in (None, unit.job)]

    def processes(self):
        """The workload's processes, wherever they run."""
        wanted, found = f"JOURNAL={self.journal}".encode(), []
        for path in Path("/proc").glob("[0-9]*/environ"):
            try:
                if wanted in path.read_bytes().split(b"\0"):
                    found.append(int(path.parent.name))
            except OSError:  # It has just ended.
                continue
        return found
