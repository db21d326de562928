"""Each fault, as a context: it strikes on entry and heals on exit.

Each asserts that it hit something. `trial` is the trial, and `call` the command that it hits.
"""

import contextlib
import functools
import os
import shutil
import signal
import threading

from tests.chaos.cluster import NODES
from tests.support import disks
from tests.support.sandbox import alive, wait_for


@contextlib.contextmanager
def cut(trial, call):
    trial.expect_redial(call)
    assert call.wire.cut(), "there was no connection to cut"
    yield


@contextlib.contextmanager
def outage(trial, call):
    call.wire.refusing = True
    with cut(trial, call):
        yield
    call.wire.refusing = False


@contextlib.contextmanager
def black_hole(trial, call):
    trial.expect_redial(call)
    assert call.wire.silence(), "there was no connection to silence"
    yield


def _kill_agents(call):
    agents = [pid for pid in call.tap.agents if alive(pid)]
    for pid in agents:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(alive, agents)))
    assert agents, "there was no agent to kill"


@contextlib.contextmanager
def kill_agent(trial, call):
    trial.expect_redial(call)
    _kill_agents(call)
    yield


@contextlib.contextmanager
def kill_runner(trial, call):
    call.killed = True
    call.process.kill()
    assert call.process.wait() == -signal.SIGKILL, "the runner had already ended"
    yield


@contextlib.contextmanager
def vanish(trial, call):
    """The runner goes without a word, and the login node kills what it left there."""
    call.wire.silence()
    with kill_runner(trial, call):
        _kill_agents(call)
        yield


@contextlib.contextmanager
def cancel(number, trial, call):
    assert call.process.poll() is None, "the runner had already ended"
    call.process.send_signal(number)
    yield


@contextlib.contextmanager
def lose_sbatch_reply(trial, call):
    assert trial.cluster.queue(), "sbatch made no job"
    lose = trial.cluster.gates / "lose"
    lose.mkdir()
    yield
    wait_for(lambda: not lose.exists())


@contextlib.contextmanager
def stop_daemons(names, trial, call):
    sandbox = trial.cluster.sandbox
    for name in names:
        assert sandbox.pid(name), f"{name} was not running"
        sandbox.stop_daemon(name)
    yield
    for name in names:
        sandbox.start_daemon(name)


@contextlib.contextmanager
def freeze_slurmctld(trial, call):
    """Requests time out, and are still carried out once it wakes."""
    pid = trial.cluster.sandbox.pid("slurmctld")
    os.kill(pid, signal.SIGSTOP)
    yield
    os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def fail_node(trial, call):
    cluster = trial.cluster
    [(_, _, _, node)] = cluster.queue()
    cluster.slurm("scontrol", "update", f"nodename={node}", "state=down", "reason=chaos")
    _await_end(cluster)
    yield


@contextlib.contextmanager
def scancel(trial, call):
    cluster = trial.cluster
    assert cluster.queue(), "there was no job to cancel"
    cluster.slurm("scancel", "--name=train", "--partition=main")
    _await_end(cluster)
    yield


@contextlib.contextmanager
def full_root(trial, call):
    filler = disks.fill(trial.cluster.root, "blocks")
    yield
    shutil.rmtree(filler)


@contextlib.contextmanager
def purge_markers(trial, call):
    """As a scratch purge does, which goes by each file's age."""
    markers = [run / ".slurm-ci" for run in trial.runs() if (run / ".slurm-ci").exists()]
    assert markers, "there was no marker to purge"
    for marker in markers:
        marker.unlink()
    yield


def _await_end(cluster):
    doomed = cluster.processes()
    wait_for(lambda: not any(map(alive, doomed)))


@contextlib.contextmanager
def beside(command, at, trial, call):
    """Another command has got as far as `at`, so the two race from there."""
    arrived = threading.Event()

    def hold(_, moment, release):
        if moment == at:
            arrived.set()
        return False

    jobs = trial.repository.rival_jobs() if command == "run" else None
    other = trial.repository.call(command, hold=hold, jobs=jobs)
    wait_for(lambda: arrived.is_set() or other.process.poll() is not None, timeout=120)
    assert arrived.is_set(), f"{other} ended early"
    yield
    trial.finish(other)


STRIKES = {
    "cut": cut,
    "outage": outage,
    "black-hole": black_hole,
    "kill-agent": kill_agent,
    "orphan-sbatch": kill_agent,
    "kill-runner": kill_runner,
    "vanish": vanish,
    "vanish-then-gc": vanish,
    "vanish-then-run": vanish,
    "full-root": full_root,
    "purge-markers": purge_markers,
    "sigint": functools.partial(cancel, signal.SIGINT),
    "sigterm": functools.partial(cancel, signal.SIGTERM),
    "lose-sbatch-reply": lose_sbatch_reply,
    "stop-slurmctld": functools.partial(stop_daemons, ["slurmctld"]),
    "stop-slurmdbd": functools.partial(stop_daemons, ["slurmdbd"]),
    "stop-slurmd": functools.partial(stop_daemons, [f"slurmd-{node}" for node in NODES]),
    "freeze-slurmctld": freeze_slurmctld,
    "fail-node": fail_node,
    "scancel": scancel,
    "gc": functools.partial(beside, "gc", "before housekeeping.gc"),
    "second-run": functools.partial(beside, "run", "before code.missing"),
}
