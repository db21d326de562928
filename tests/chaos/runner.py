"""The user's repository, and one call of the real command, with a network of its own to break."""

import functools
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

from tests.chaos.cluster import NODES
from tests.chaos.schedule import ABANDONING
from tests.chaos.tap import Tap
from tests.chaos.wire import Wire

NAME = "model"
SECRET = "hf_Zq81n&Vd0chaos/Xk27TmB"
ONLY_COPY = "the only copy"
SHORT_LEASE, LEASE = 8, 45
_LARGE = 5 << 20
"""More than one request carries, in either direction."""


class Repository:
    def __init__(self, folder, cluster, schedule, precious):
        self.path = folder / NAME
        self.calls = []
        self._folder = folder
        self._cluster = cluster
        self._schedule = schedule
        self._precious = precious
        self.path.mkdir()
        for name in ("workload.sbatch", "launcher.sbatch", "train.py"):
            shutil.copy(Path(__file__).with_name(name), self.path)
        size = _LARGE if schedule.reaches("transfer") else 1000
        (self.path / "weights.bin").write_bytes(random.Random(schedule.seed).randbytes(size))
        subprocess.run(["git", "init", "--quiet", "--initial-branch=main", self.path], check=True)
        git = ["git", "-C", self.path, "-c", "user.name=chaos", "-c", "user.email=c@example.org"]
        for words in (["add", "."], ["commit", "-qm", "x"], ["config", "http.extraheader", SECRET]):
            subprocess.run([*git, *words], check=True)
        (self.path / ".env").write_text(f"TOKEN={SECRET}\n")

    def _job(self, ending, held=False, **more):
        env = {
            "JOURNAL": str(self._cluster.journal),
            "PRECIOUS": str(self._precious),
            "ENDING": ending,
            "HELD": "yes" if held else "no",
            "BYTES": _LARGE if self._schedule.reaches("download") else 1000,
        }
        return {"script": "workload.sbatch", "env": env, "secrets": ["TOKEN"], **more}

    def jobs(self):
        schedule = self._schedule
        others = [node for node in self._cluster.sandbox.nodes if node not in NODES]
        sbatch = {"licenses": "turn:1", "exclude": ",".join(others)}
        jobs = {"train": self._job(schedule.ending, held=True, sbatch=sbatch)}
        if schedule.shape == "array":
            sbatch["array"] = "0-1"
        elif schedule.shape != "single":
            where = schedule.shape.removeprefix("then-")
            jobs["evaluate"] = self._job("pass", needs="train", where=where)
        if schedule.has("fail-node") and not schedule.requeues:
            sbatch["no-requeue"] = True
            jobs["train"]["retries"] = 1
        if schedule.launcher:
            self._hand_to_a_child(jobs["train"])
        return jobs

    def _hand_to_a_child(self, job):
        schedule, sbatch = self._schedule, job["sbatch"]
        options = " ".join(f"--{name}={value}" for name, value in sbatch.items())
        job["env"] |= {"LAUNCHER": schedule.launcher, "CHILD_OPTIONS": options}
        job.update(script="launcher.sbatch", sbatch={"exclude": sbatch["exclude"]})
        if any("slurmctld" in fault.kind and fault.stage == "submit" for fault in schedule.faults):
            job["sbatch"]["licenses"] = sbatch["licenses"]  # Its own sbatch would rightly fail.

    def rival_jobs(self):
        """Of a second run. It ends the other way, so that a mix-up would show."""
        return {"rival": self._job("exit" if self._schedule.ending == "pass" else "pass")}

    def call(self, *arguments, hold=lambda *_: False, jobs=None):
        folder = self._folder / f"{len(self.calls) + 1}-{arguments[0]}"
        limits = {
            "lease": f"{SHORT_LEASE if self._schedule.has(*ABANDONING) else LEASE}s",
            "outage": "90s",
            "poll": "2s",
            # So that `gc` removes all that it thinks it may.
            "keep": "0.001s",
            "max-size": "1",
        }
        call = Call(folder, self._cluster.sandbox, hold)
        self.calls.append(call)
        call.start(self.path, arguments, limits, jobs or self.jobs())
        return call


class Call:
    def __init__(self, folder, sandbox, hold):
        folder.mkdir()
        self.folder = folder
        self.out = folder / "results"
        self.users_files = [self.out / name for name in ("logs/mine.log", "artifacts/mine/a.pt")]
        for path in self.users_files:
            path.parent.mkdir(parents=True)
            path.write_text(ONLY_COPY)
        self.killed = False
        self._sandbox = sandbox
        self.wire = Wire((sandbox.host, sandbox.port), functools.partial(hold, self))
        self.tap = Tap(folder / "python", functools.partial(hold, self))

    def start(self, repository, arguments, limits, jobs):
        sandbox, config = self._sandbox, self.folder / "slurm-ci.yml"
        self.command, self.jobs = arguments[0], tuple(jobs)
        cluster = {"host": sandbox.host, "port": self.wire.port, "user": sandbox.user}
        cluster |= {"root": str(sandbox.root), "python": str(self.folder / "python")}
        config.write_text(json.dumps({"cluster": cluster | limits, "jobs": jobs}, indent=1))
        options = ["--config", config, *([] if self.command == "gc" else ["--out", self.out])]
        env = {k: v for k, v in os.environ.items() if not k.startswith(("GITHUB_", "SLURM_"))}
        env |= {
            "SLURM_CI_SSH_KEY": sandbox.private_key,
            "SLURM_CI_KNOWN_HOSTS": sandbox.known_hosts.replace(
                f"]:{sandbox.port} ", f"]:{self.wire.port} "
            ),
            "XDG_CACHE_HOME": str(self.folder / "cache"),
            "TOKEN": SECRET,
        }
        with (self.folder / "console.txt").open("wb") as console:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "slurm_ci", *arguments, *options],
                cwd=repository,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )

    @property
    def console(self):
        return (self.folder / "console.txt").read_text(errors="replace")

    @property
    def reports(self):
        """Each result that it wrote, with its folder."""
        paths = [*self.out.glob("result.json"), *self.out.glob("*/result.json")]
        return [(json.loads(path.read_text()), path.parent) for path in paths]

    @property
    def concluded(self):
        return any(result["verdict"] != "pending" for result, _ in self.reports)

    def __str__(self):
        return self.folder.name
