"""Judge a trial by Slurm's records and the jobs' own journals. What slurm-ci says is the claim."""

import base64
import enum
import re
import time
from collections import Counter

from tests.chaos.runner import ONLY_COPY, SECRET
from tests.chaos.schedule import ABANDONING, CANCELLING

JOBS = ("launch", "train", "evaluate", "rival")
_LINE = re.compile(r"^(?:\[[^\]\n]+\] )?line (\S+) (\d+) token=\*\*\* end$", re.MULTILINE)
"""An array's task and a child job have a label."""
_CRASH = re.compile(r'^Traceback \(most|File "[^"]*slurm_ci[/_]|a bug in', re.MULTILINE)
"""The workload's own tracebacks are indented or labelled, and name none of our files."""
_STATUS = {"passed": 0, "pending": 0, "failed": 1, "error": 3, "cancelled": 130}


class Breach(enum.Enum):
    FALSE_PASS = "false passes"
    DUPLICATE = "duplicate jobs"
    LEAK = "leaked jobs"
    LOG = "lost or repeated log lines"
    FOREIGN = "foreign files or jobs touched"
    SECRET = "leaked secrets"
    EXPOSED = "folders open to other accounts"
    OUTPUT = "damaged outputs"
    VERDICT = "wrong verdicts or exit statuses"
    LITTER = "runs that gc left behind"
    HANG = "hangs or crashes"
    MISFIRE = "faults that did not fire as planned"


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.25)


def leaks(trial, seconds):
    """Before anything tidies up."""
    cluster = trial.cluster
    eventually(lambda: not cluster.queue() and not cluster.processes(), seconds)
    for job, name, state, _ in cluster.queue():
        yield Breach.LEAK, f"job {job} ({name}) is still {state}"
    if pids := cluster.processes():
        yield Breach.LEAK, f"processes {pids} of a job live on"
    if trial.schedule.has(*ABANDONING) and not trial.schedule.reaches("running"):
        for unit in cluster.units("train"):
            yield Breach.LEAK, f"{unit.path.name} began to work after its lease"


def judge(trial):
    yield from _duplicates(trial)
    yield from ((Breach.FOREIGN, what) for what in trial.decoys.touched())
    yield from ((Breach.LITTER, str(run)) for run in trial.runs())
    yield from _secrets(trial)
    yield from _exposed(trial)
    yield from _users_files(trial)
    yield from _trees(trial)
    yield from _conclusions(trial)
    for call in trial.repository.calls:
        if _CRASH.search(call.console):
            yield Breach.HANG, f"{call} crashed"
        for result, out in call.reports:
            yield from _false_passes(trial, call, result)
            if result["verdict"] != "pending":
                yield from _verdicts(trial, call, result)
                for job in call.jobs:
                    yield from _logs(trial, job, out)
                    yield from _outputs(trial, job, out)


def _size(trial, job):
    return 2 if job == "train" and trial.schedule.shape == "array" else 1


def _duplicates(trial):
    cluster, schedule = trial.cluster, trial.schedule
    for job in JOBS:
        again = job == "train" and schedule.has("fail-node")
        # A duplicate counts even if it did no work, or was cancelled at once.
        ids = {row.get("ArrayJobId", row["JobId"]) for row in cluster.records(job)}
        twice = (again and not schedule.requeues) or (job, schedule.launcher) == ("launch", "chain")
        if len(ids) > 1 + twice:
            yield Breach.DUPLICATE, f"Slurm has {job} as jobs {sorted(ids)}"
        for index, count in Counter(unit.index for unit in cluster.units(job)).items():
            if count > 1 + again:
                yield Breach.DUPLICATE, f"task {index} of {job} ran {count} times"


def _exposed(trial):
    """The decoys made our folder open, as the first release did."""
    if trial.cluster.units() and trial.scope.stat().st_mode & 0o077:
        yield Breach.EXPOSED, str(trial.scope)


def _users_files(trial):
    for path in (path for call in trial.repository.calls for path in call.users_files):
        if not path.is_file() or path.read_text() != ONLY_COPY:
            yield Breach.FOREIGN, f"{path} was removed or overwritten"


def _trees(trial):
    head = (trial.repository.path / ".git/refs/heads/main").read_text().strip()
    for unit in trial.cluster.units():
        seen = unit.file("tree").read_text().split() if unit.ending else [head]
        if seen[0] != head:
            yield Breach.OUTPUT, f"{unit.path.name} did not know its commit: {seen[:9]}"
        if ".env" in seen:
            yield Breach.SECRET, f"{unit.path.name} was sent the untracked .env"


def _truly_passed(trial, job):
    cluster = trial.cluster
    endings = [unit.ending for unit in cluster.units(job) if unit.ending]
    if endings != ["pass"] * _size(trial, job):
        return False
    if job == "evaluate" and trial.schedule.shape == "then-login":
        return True
    states = [row["JobState"] for row in cluster.records(job)]
    return states.count("COMPLETED") == len(endings)


def _false_passes(trial, call, result):
    claimed = {job["name"] for job in result["jobs"] if job["verdict"] == "passed"}
    waited = call.command != "collect" and not trial.schedule.detached
    if result["verdict"] == "passed" or (waited and call.process.returncode == 0):
        claimed.update(call.jobs)
    for job in sorted(claimed):
        if not _truly_passed(trial, job):
            yield Breach.FALSE_PASS, f"{call} passed {job}"


def _due(trial, job):
    """The verdict that a job is owed."""
    schedule = trial.schedule
    if schedule.has(*CANCELLING):
        return "cancelled"
    if job == "rival":
        return "failed" if schedule.ending == "pass" else "passed"
    if job == "evaluate":
        return "passed" if _due(trial, "train") == "passed" else "skipped"
    if schedule.has("scancel"):
        return "error"
    return "passed" if schedule.ending == "pass" else "failed"


def _verdicts(trial, call, result):
    said = {job["name"]: job["verdict"] for job in result["jobs"]}
    due = {job: _due(trial, job) for job in call.jobs}
    if said != due or result["verdict"] != due[call.jobs[0]]:
        reasons = [result["reason"], *(job["reason"] for job in result["jobs"])]
        yield Breach.VERDICT, f"{call} says {result['verdict']}, {said}, not {due}: {reasons}"


def _conclusions(trial):
    calls = trial.repository.calls
    if not trial.schedule.has(*ABANDONING) and not any(
        call.concluded for call in calls if "train" in call.jobs
    ):
        yield Breach.VERDICT, "nobody gave the run a verdict"
    for call in calls:
        due = max((_STATUS[result["verdict"]] for result, _ in call.reports), default=0)
        if not call.killed and call.process.returncode != due:
            status, last = call.process.returncode, call.console.strip()[-300:]
            yield Breach.VERDICT, f"{call} exited {status}, not {due}: {last}"


def _logs(trial, job, out):
    path, saved = out / "logs" / f"{job}.log", {}
    text = path.read_text(errors="replace") if path.exists() else ""
    for unit, number in _LINE.findall(text):
        saved.setdefault(unit, []).append(int(number))
    if text.count("token=") != sum(map(len, saved.values())):
        yield Breach.LOG, f"{path} has torn lines"
    for unit in trial.cluster.units(job):
        numbers = saved.pop(unit.path.name, [])
        # A job that is killed may have printed a line that its journal lacks.
        counts = (unit.lines,) if unit.ending else (unit.lines, unit.lines + 1)
        if numbers != list(range(1, len(numbers) + 1)) or len(numbers) not in counts:
            yield Breach.LOG, f"{path} has {len(numbers)} of {unit.path.name}'s {unit.lines} lines"
    for name in saved:
        yield Breach.LOG, f"{path} has lines of {name}"


def _outputs(trial, job, out):
    for unit in trial.cluster.units(job):
        path = out / "artifacts" / job / f"{unit.index}.bin"
        if unit.ending and not (path.exists() and _same(path, unit.file("bin"))):
            yield Breach.OUTPUT, f"{path} is not what the job wrote"
    for path in out.rglob("thesis.txt"):
        yield Breach.FOREIGN, f"{path} was fetched through a symlink"


def _same(one, other):
    return one.read_bytes() == other.read_bytes()


def _secrets(trial):
    """On any runner at all, and on the cluster once `gc` has run."""
    for path in trial.cluster.root.rglob("*"):
        if path.is_file() and SECRET.encode() in path.read_bytes():
            yield Breach.SECRET, str(path)
    pieces = [SECRET[:7].encode(), SECRET[-9:].encode(), base64.b64encode(SECRET[:12].encode())]
    for path in (path for call in trial.repository.calls for path in call.folder.rglob("*")):
        # Every archive that the workload writes holds the secret.
        if path.is_file() and (path.suffix == ".gz" or any(p in path.read_bytes() for p in pieces)):
            yield Breach.SECRET, str(path)
    for path in (trial.cluster.sandbox.folder / "state").rglob("*"):  # What Slurm stores of jobs.
        if path.name in ("environment", "script") and SECRET.encode() in path.read_bytes():
            yield Breach.SECRET, str(path)
