"""Run real sbatch scripts with stand-ins for their programs, and count the wrong verdicts.

    python -m tests.corpus FOLDER

Each script under FOLDER runs in bubblewrap, with no network and an empty root. Text and file tools
are real, so housekeeping fails as it does on a cluster. Any other program is a stand-in that
succeeds. A last run makes the launchers fail, to count the failures that are found.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from slurm_ci.agent.supervisor.probing import Probe
from tests.support.probed import Probed, write

REAL = """awk basename bash cat chmod cp cut date dirname du env expr find grep head hostname id ln
ls mkdir mktemp mv printenv readlink realpath rm sed seq sh sort tail tee touch tr uname uniq wc
which whoami xargs"""
LAUNCHERS = ("srun", "python", "python3", "torchrun", "deepspeed", "accelerate", "mpirun")
STAND_IN = "#!/bin/sh\necho 1\n"
FAILING = "#!/bin/sh\necho 1\n: >/tmp/crashed\nexit 1\n"
SLURM = {"SLURM_JOB_ID": "7", "SLURM_JOBID": "7", "SLURM_NNODES": "2", "SLURM_JOB_NUM_NODES": "2"}
SLURM |= {"SLURM_JOB_NODELIST": "n[1-2]", "SLURM_NTASKS": "2", "SLURM_ARRAY_TASK_ID": "1"}
MISSING = re.compile(
    r"line \d+: (?:(cd|pushd): )?([^\s:]+): (command not found|No such file|unbound variable)"
)


class Trial:
    def __init__(self, text):
        self.text = text
        self.env = dict(SLURM, USER="user")
        self.programs = {"sleep": "#!/bin/sh\n", **dict.fromkeys(LAUNCHERS, STAND_IN)}
        self.files, self.folders = set(), set()

    def run(self, watched):
        with tempfile.TemporaryDirectory() as temporary:
            root = Path(temporary, "root")
            job = Probed(Path(temporary, "job"))
            (job.folder / "bin/python").unlink()
            write(job.folder / "bin", self.programs)
            for name in REAL.split():
                (job.folder / "bin" / name).symlink_to(shutil.which(name, path="/usr/bin:/bin"))
            self._make_missing(root, job)
            write(job.tree.parent, {"job/script": self.text})
            env = {**job.env, **self.env, "PATH": f"{job.folder}/bin", "HOME": "/home/user"}
            tree = job.attempt.tree
            spec = {"where": "runner", "submit_folder": tree, "workdir": tree}
            main = {"path": job.attempt.script, "name": "script", "added_lines": 0}
            probe = Probe(job.attempt, spec, main, "1")
            env |= probe.load(env) if watched else {}
            argv = ["bwrap", "--unshare-all", "--die-with-parent", "--bind", root, "/"]
            for folder in ("/usr/bin", "/usr/lib", "/bin", "/lib", "/lib64", "/etc/alternatives"):
                argv += ["--ro-bind", folder, folder]
            argv += ["--dev", "/dev", "--proc", "/proc", "--bind", job.folder, job.folder]
            argv += ["--chdir", tree, "/bin/bash", job.attempt.script]
            argv[0] = shutil.which("bwrap")
            done = subprocess.run(
                argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20
            )
            done.failure = probe.summary(env).get("failure")
            done.said = sorted(_steady(done.stdout + done.stderr, temporary).splitlines())
            written = [p for top in (root, job.tree) for p in top.rglob("*") if p.is_file()]
            logs = [done.stdout, done.stderr, *(p.read_text(errors="replace") for p in written)]
            done.logs = "\n".join(logs).replace(tree + "/", "")
            done.crashed = (root / "tmp/crashed").exists()
            return done

    def _make_missing(self, root, job):
        (root / "tmp").mkdir(parents=True)
        for name in sorted(self.folders | self.files):
            bases = [root] if name.startswith("/") else [job.tree, *self._cds(root, job)]
            for path in (Path(base, name.lstrip("/")).resolve() for base in bases):
                try:
                    if not path.is_relative_to(root.parent):
                        continue
                    if name in self.folders:
                        path.mkdir(parents=True, exist_ok=True)
                    else:
                        write(path.parent, {path.name: STAND_IN})
                except OSError:  # One script's folder is another line's file.
                    continue

    def _cds(self, root, job):
        return [
            Path(root if name[0] == "/" else job.tree, name.lstrip("/")) for name in self.folders
        ]

    def settle(self):
        """Give the script all that it misses. Returns its last plain run."""
        for _ in range(25):
            done, before = self.run(watched=False), repr(vars(self))
            for cd, name, problem in MISSING.findall(done.logs):
                if problem == "unbound variable":
                    self.env[name] = "1"
                elif problem == "command not found":
                    self.programs[name] = STAND_IN
                else:
                    (self.folders if cd else self.files).add(name)
            if repr(vars(self)) == before:
                break
        return done


def _steady(text, folder):
    """Less what changes from run to run, and our variables where a script prints all."""
    text = re.sub(r"(?m)^(SLURM_CI_\w+|BASH_ENV|PYTHONPATH)=.*\n", "", text)
    return re.sub(r"\d+", "0", re.sub(r"tmp\.\w+", "tmp", text.replace(folder, "")))


def main(folder):
    counts = Counter()
    for path in sorted(Path(folder).rglob("*")):
        text = path.read_text(errors="replace") if path.is_file() else ""
        if not re.match(r"#!.*bash", text) or "\n#SBATCH" not in text:
            continue
        counts["scripts"] += 1
        trial = Trial(text.replace("\r\n", "\n"))
        try:
            plain = trial.settle()
        except subprocess.TimeoutExpired:
            counts["never end with stand-ins"] += 1
            continue
        watched = trial.run(watched=True)
        if (watched.returncode, watched.said) != (plain.returncode, plain.said):
            counts["print or end differently when watched"] += 1
            print("differs:", path, sorted(set(watched.said) ^ set(plain.said))[:3])
        if plain.returncode:
            continue
        counts["exit 0"] += 1
        if watched.failure:
            counts["exit 0, and are red"] += 1
            print("red:", path, watched.failure)
        trial.programs |= dict.fromkeys(LAUNCHERS, FAILING)
        broken = trial.run(watched=True)
        if broken.returncode == 0 and broken.crashed:
            counts["exit 0 over a crash"] += 1
            counts["exit 0 over a crash, and are red"] += bool(broken.failure)
            if not broken.failure:
                print("green:", path)
    for what, count in counts.items():
        print(f"{count:5} {what}")


if __name__ == "__main__":
    main(sys.argv[1])
