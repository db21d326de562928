"""What each run does of `gc`'s work, beside its own. Nothing here can fail the run.

The run waits only a moment for it: the agent finishes what it has begun once the runner has left.
"""

from concurrent.futures import Future, wait
from typing import Any

from slurm_ci.pipeline.context import Audience
from slurm_ci.pipeline.station import Station, cannot_remove
from slurm_ci.pipeline.threads import background

_REAP_SECONDS = 2.0
_TRIM_SECONDS = 1.0


class Tidier:
    def __init__(self, audience: Audience) -> None:
        self._audience = audience
        self._reaps: list[Future[Any]] = []
        self._trims: list[Future[Any]] = []

    def reap(self, station: Station) -> None:
        """Cancel the jobs of abandoned runs, and remove their secrets."""
        self._reaps.append(background(station.link.call, "housekeeping.reap"))

    def trim(self, station: Station) -> None:
        """Apply `keep` and `max-size`. At the run's end, this spares all that the run used."""
        cluster = station.site.cluster
        limits = {"keep": cluster.keep, "cap": cluster.max_size, "since": station.began}
        self._trims.append(background(station.link.call, "housekeeping.trim", **limits))

    def make_room(self, station: Station) -> None:
        """On a full root, neither can wait for its usual turn."""
        self.reap(station)
        self.trim(station)

    def finish(self) -> None:
        calls = [*self._reaps, *self._trims]
        wait(calls, _TRIM_SECONDS)
        wait(self._reaps, _REAP_SECONDS - _TRIM_SECONDS)
        self._reaps, self._trims = [], []
        for call in (call for call in calls if call.done()):
            if error := call.exception():
                self._audience.warning(f"could not clear up after earlier runs: {error}")
            else:
                self._tell(call.result())

    def _tell(self, done: dict[str, Any]) -> None:
        for job, run_id in done["orphans"]:
            self._audience.note(f"Cancelled job {job}, an orphan of run {run_id}.")
        for run_id in done["closed"]:
            self._audience.note(f"Removed the secrets and the logs of abandoned run {run_id}.")
        if done["queue_error"]:
            self._audience.warning(f"could not look for orphaned jobs: {done['queue_error']}")
        if done["stuck"]:
            self._audience.warning(cannot_remove(done["stuck"]))
