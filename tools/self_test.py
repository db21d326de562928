"""The last job of the self-test workflow: compare what GitHub shows with what its two calls did.

It shares no code with slurm-ci, and needs only the runner's Python.
"""

import io
import json
import os
import sys
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.error import URLError
from urllib.request import Request, urlopen

# For each call: its verdict, its status, and each job's conclusion.
CALLS = {
    "green": ("passed", "success", {"passes": "success", "fails": "skipped"}),
    "red": ("failed", "failure", {"passes": "success", "fails": "failure"}),
}
Comparison = tuple[str, object, object]
"""What was looked at, what is there, and what should be."""


def download(path: str) -> bytes:
    env = os.environ
    request = Request(f"{env['GITHUB_API_URL']}/repos/{env['GITHUB_REPOSITORY']}/{path}")
    # An artifact redirects to a store, which must not get the token.
    request.add_unredirected_header("Authorization", f"Bearer {env['GITHUB_TOKEN']}")
    with urlopen(request, timeout=60) as answer:
        return bytes(answer.read())


def listed(path: str, key: str, name: str) -> dict[str, Any]:
    entries = json.loads(download(f"{path}?per_page=100"))[key]
    return {entry[name]: entry for entry in sorted(entries, key=lambda entry: entry["id"])}


def compare(call: str) -> Iterator[Comparison]:
    verdict, state, conclusions = CALLS[call]
    commit, run = (
        f"commits/{os.environ['GITHUB_SHA']}",
        f"actions/runs/{os.environ['GITHUB_RUN_ID']}",
    )
    title = f"self-test-{call} (workflow_dispatch)"
    yield "the output `verdict`", os.environ[f"{call.upper()}_VERDICT"], verdict

    status = listed(f"{commit}/status", "statuses", "context").get(title, {})
    yield "the commit status", status.get("state"), state
    yield "the status links to this run", f"/{run}#" in status.get("target_url", ""), True

    check_runs = listed(f"{commit}/check-runs", "check_runs", "name")
    for job, conclusion in conclusions.items():
        check_run = check_runs.get(f"{title} / {job}", {})
        summary = check_run.get("output", {}).get("summary") or ""
        yield f"the check run of `{job}`", check_run.get("conclusion"), conclusion
        yield f"the check run of `{job}` links to this run", f"/{run})" in summary, True

    artifacts = listed(f"{run}/artifacts", "artifacts", "name")
    ours = [entry for name, entry in artifacts.items() if name.startswith(f"self-test-{call}-")]
    yield "there is an artifact", bool(ours), True
    if ours:
        archive = zipfile.ZipFile(io.BytesIO(download(f"actions/artifacts/{ours[-1]['id']}/zip")))
        files = {name: archive.read(name) for name in archive.namelist()}
        yield "its verdict", json.loads(files.get("result.json", "{}")).get("verdict"), verdict
        yield "it has the job's output", "artifacts/passes/12%3A30.log" in files, True
        failed = b"failing on purpose" in files.get("logs/fails.log", b"")
        yield "it has the log of `fails`", failed, verdict == "failed"


def main() -> int:
    wrong = 0
    for call in CALLS:
        for what, found, expected in compare(call):
            if found == expected:
                print(f"ok: {call}: {what}")
            else:
                print(f"::error::{call}: {what}: found {found!r}, expected {expected!r}")
                wrong += 1
    return 1 if wrong else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except URLError as error:
        sys.exit(f"::error::cannot ask GitHub's API: {error}")
