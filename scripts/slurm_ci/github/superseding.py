"""Which open runs a new one replaces."""

from collections.abc import Iterable, Mapping
from typing import Any

from slurm_ci.github import event
from slurm_ci.github.api import dig, text

Run = Mapping[str, Any]
"""An entry of the cluster's list of runs."""


def order(env: Mapping[str, str]) -> str:
    """GitHub's number for what caused this run. A re-run keeps it; off GitHub it is empty."""
    if event.on_github(env) and env["GITHUB_EVENT_NAME"] == "workflow_run":
        earlier = dig(event.payload(env), "workflow_run")
        # Such runs start as the workflows before them end, which is not the order of the pushes.
        if text(earlier, "event") == "push" and dig(earlier, "id"):
            return str(dig(earlier, "id"))
    return env.get("GITHUB_RUN_ID", "")


def superseded(own: Run, runs: Iterable[Run]) -> list[Run]:
    """The older runs of the same name, for the same pull request or branch."""
    return [
        run
        for run in runs
        if (run["name"], run["group"]) == (own["name"], own["group"])
        and not (run["closed"] or run["stop"])
        and _is_older(run, own)
    ]


def _is_older(run: Run, own: Run) -> bool:
    # GitHub's order counts first: a re-run of an old push must not end a newer one's run.
    if run["order"].isdigit() and own["order"].isdigit() and run["order"] != own["order"]:
        return int(run["order"]) < int(own["order"])
    return bool(run["created"] < own["created"])
