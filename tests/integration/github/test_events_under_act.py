"""Each event type, through the callers that we ship and the reusable workflow."""

import pytest

# `make test` has a pull request under act among the fork tests, and the rest without act.
pytestmark = pytest.mark.slow

LEVELS = {"pull-request": "L0", "approved": ["L0", "L1"], "merged": "L1", "schedule": "L2"}
JOBS = {f"job{n}": {"level": f"L{n}", "run": "true"} for n in range(3)}


def ran(outcome):
    return [job["name"] for job in outcome.result()["jobs"] if job["verdict"] == "passed"]


def merge_queue(project):
    return project.enqueue(project.open({"a": "1"}))


def dispatch(project):
    return project.trigger("workflow_dispatch", {"inputs": {"job": "job[02]"}})


@pytest.mark.parametrize(
    ("workflow", "happens", "context", "jobs"),
    [
        ("pull-request", lambda p: p.open({"a": "1"}).trigger("opened"), "slurm-ci", ["job0"]),
        ("pull-request", lambda p: p.open({"a": "1"}).review(), "slurm-ci", ["job0", "job1"]),
        ("pull-request", merge_queue, "slurm-ci", ["job1"]),
        ("pull-request", lambda p: p.push("main", {"a": "1"}), "slurm-ci", ["job1"]),
        ("nightly", lambda p: p.trigger("schedule"), "nightly (schedule)", ["job2"]),
        ("dispatch", dispatch, "manual (workflow_dispatch)", ["job0", "job2"]),
    ],
    ids=["pull_request", "review", "merge_group", "push", "schedule", "dispatch"],
)
def test_an_event_runs_its_jobs_and_reports_on_its_commit(lab, workflow, happens, context, jobs):
    lab.set_up(JOBS, callers=[f"{workflow}.yml"], levels=LEVELS)
    trigger = happens(lab.project)
    outcome = lab.workflow(trigger)
    assert (outcome.status, ran(outcome)) == (0, jobs)
    pull = lab.project.pulls[1] if trigger.name.startswith("pull_request") else None
    commit = pull.head if pull else trigger.sha
    posted = [(one["sha"], one["context"], one["state"]) for one in lab.github.statuses]
    last = "pending" if trigger.name == "pull_request" else "success"  # L1 awaits an approval.
    assert posted == [(commit, context, "pending"), (commit, context, last)]
    assert {name: run["conclusion"] for name, run in lab.github.checks(commit).items()} == {
        f"{context} / {name}": "success" if name in jobs else "skipped" for name in JOBS
    }
    assert len(lab.github.check_runs) == len(JOBS)
    assert lab.github.count("POST.*comments") == (1 if pull else 0)


def test_a_comment_bypasses_everything_without_a_connection(lab):
    call = "{uses: OWNER/slurm-ci/.github/workflows/slurm-ci.yml@v1}"
    lab.set_up(JOBS, {".github/workflows/comment.yml": f"on: issue_comment\njobs: {{gpu: {call}}}"})
    pull = lab.project.open({"a": "1"})
    outcome = lab.workflow(pull.comment("/skip-ci all", by="maintainer"))
    assert (outcome.status, ran(outcome), lab.touched_cluster) == (0, [], False)
    assert lab.github.state(pull.head) == "success"
    assert "maintainer bypassed every job" in pull.comments[-1]["body"]


def test_a_strangers_approval_goes_through_every_stage_and_changes_nothing(lab):
    lab.set_up(JOBS, callers=["pull-request.yml"], levels=LEVELS)
    outcome = lab.workflow(lab.project.open({"a": "1"}).review(by="stranger"))
    assert (outcome.status, outcome.result()["verdict"]) == (0, "skipped")
    assert (lab.github.count("POST|PATCH"), lab.touched_cluster) == (0, False)
    assert "::error" not in outcome.log
