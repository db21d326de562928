"""A user's repository, and the real `slurm-ci` command run inside it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support.sandbox import cluster_config, credentials, wait_for

CONFIG = ".github/slurm-ci.yml"


@dataclass
class Ran:
    status: int
    output: str
    out: Path

    @property
    def result(self):
        return json.loads((self.out / "result.json").read_text())

    @property
    def jobs(self):
        return {job["name"]: job for job in self.result["jobs"]}

    @property
    def verdicts(self):
        return {name: job["verdict"] for name, job in self.jobs.items()}

    def log(self, job):
        return (self.out / "logs" / f"{job}.log").read_text(errors="replace")


class Started:
    """A command that is still running."""

    def __init__(self, process, console, out):
        self.process, self._console, self.out = process, console, out

    @property
    def output(self):
        return self._console.read_text(errors="replace")

    def wait_for(self, text, timeout=120):
        wait_for(lambda: text in self.output or self.process.poll() is not None, timeout=timeout)
        assert text in self.output, self.output

    def finish(self, timeout=300):
        try:
            status = self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            raise AssertionError(f"still running after {timeout} s:\n{self.output}") from None
        assert "Traceback (most recent call last):\n  File" not in self.output, self.output
        print(self.output[-20000:])
        return Ran(status, self.output, self.out)


class Project:
    """`folder` gets the repository, the cluster's `root` and the runner's cache side by side."""

    def __init__(self, folder, sandbox=None, name="model"):
        self.folder = Path(folder)
        self.path = self.folder / name
        self.root = self.folder / "root"
        if sandbox and sandbox.root.is_symlink():  # A production-like one, which caches only that.
            self.root = sandbox.root / f"{self.folder.parent.name}-{self.folder.name}"
        self.sandbox = sandbox
        self.cluster = cluster_config(sandbox, self.root) if sandbox else None
        self.env = {**os.environ, "XDG_CACHE_HOME": str(self.folder / "cache")}
        self.env |= credentials(sandbox) if sandbox else {}
        self._calls = 0
        self.path.mkdir(parents=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments, cwd=None):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
        argv = ["git", *identity, "-c", "protocol.file.allow=always", *map(str, arguments)]
        return subprocess.check_output(argv, cwd=cwd or self.path, text=True).strip()

    def write(self, files):
        for name, content in files.items():
            path = self.path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def configure(self, jobs, cluster=None, **top):
        """`cluster` adds to the sandbox's section, and a None in it removes a key."""
        section = {
            k: v for k, v in ((self.cluster or {}) | (cluster or {})).items() if v is not None
        }
        config = ({"cluster": section} if section else {}) | top | {"jobs": jobs}
        return self.write({CONFIG: yaml.safe_dump(config, sort_keys=False)})

    def start(self, *arguments, env=None, out="slurm-ci-results"):
        """`out` only says where to find the results: pass --out yourself."""
        self._calls += 1
        console = self.folder / f"console-{self.path.name}-{self._calls}.txt"
        with console.open("wb") as file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "slurm_ci", *map(str, arguments)],
                cwd=self.path,
                env={k: v for k, v in (self.env | (env or {})).items() if v is not None},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )
        return Started(process, console, self.path / out)

    def call(self, *arguments, **options):
        return self.start(*arguments, **options).finish()

    def run(self, jobs=None, *arguments, env=None, **top):
        if jobs is not None:
            self.configure(jobs, **top)
        return self.call("run", *arguments, env=env)

    def runs(self):
        """The folders of the runs that are on the cluster."""
        return sorted(self.root.glob("*/runs/*"))

    def agents(self):
        """An agent holds its run's driver lock, which names its process."""
        locks = self.root.glob("*/runs/*/driver/[0-9]*")
        return [json.loads(text)["pid"] for text in (lock.read_text() for lock in locks) if text]

    def wrap(self, command, body):
        """Put a shell script in front of a Slurm command; `$REAL` is the real one."""
        path = self.sandbox.wrappers / command
        lines = [f"REAL={self.sandbox.bin / command}", f"NOTES={self.folder}", body]
        path.write_text("\n".join(["#!/bin/bash", *lines, 'exec "$REAL" "$@"', ""]))
        path.chmod(0o755)
