"""What must hold between the YAML files, the launcher, the CLI and the locks."""

import re
import tomllib
from pathlib import Path

import pytest
import typer
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import action
from slurm_ci.cli.app import build_app

REPOSITORY = Path(action.__file__).parent.parent
ACTIONS = [REPOSITORY / "action.yml", *sorted(REPOSITORY.glob("actions/*/action.yml"))]
WORKFLOW = yaml.safe_load((REPOSITORY / ".github/workflows/slurm-ci.yml").read_text())
PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())


@pytest.mark.parametrize("path", ACTIONS, ids=lambda path: path.parent.name)
def test_an_action_passes_every_input_through_env_and_execs(path):
    definition = yaml.safe_load(path.read_text())
    first = definition["runs"]["steps"][0]
    launcher = re.fullmatch(r'exec python3 -I "\$GITHUB_ACTION_PATH/(\S+)" \w+', first["run"])[1]
    assert (path.parent / launcher).resolve() == Path(action.__file__)
    names = definition.get("inputs", {}).keys() - {"upload", "retention-days", "artifact"}
    assert first.get("env", {}) == {
        action.PREFIX + name.upper().replace("-", "_"): f"${{{{ inputs.{name} }}}}"
        for name in names
    }
    options = {name for names in (action.STAGES | action.WHOLE).values() for name in names}
    assert names <= {"command", *options, *action.VARIABLES}


@pytest.mark.parametrize(("command", "options"), (action.STAGES | action.WHOLE).items())
def test_the_cli_takes_what_the_actions_pass(command, options):
    parameters = typer.main.get_command(build_app()).commands[command].params
    flags = {flag for parameter in parameters for flag in parameter.opts}
    assert {f"--{name}" for name in options if name != "run-id"} <= flags


def test_the_reusable_workflow_leaves_permissions_to_its_caller():
    assert "permissions" not in WORKFLOW
    assert "permissions" not in WORKFLOW["jobs"]["run"]


def test_the_reusable_workflow_keeps_other_programs_away_from_a_forks_files():
    for step in WORKFLOW["jobs"]["run"]["steps"]:
        if not re.fullmatch(r"\$/actions/[\w-]+|actions/[\w-]+@\w{40}", step.get("uses", "")):
            assert re.search("PRIVILEGED_EVENT == 'false'|steps.coverage.outputs.found", step["if"])


@pytest.mark.parametrize("name", ["report", "cleanup", "upload", "post"])
def test_a_cancel_does_not_kill_what_follows_a_run(name):
    definition = yaml.safe_load((REPOSITORY / f"actions/{name}/action.yml").read_text())
    assert all(step["if"].startswith("always()") for step in definition["runs"]["steps"])


def test_the_default_timeout_leaves_a_hosted_runner_time_to_report():
    assert WORKFLOW[True]["workflow_call"]["inputs"]["timeout-minutes"]["default"] + 5 < 360


def test_the_actions_for_enterprise_server_name_no_other_action():
    naming = {path for path in ACTIONS if "uses:" in path.read_text()}
    assert naming == {REPOSITORY / "action.yml", REPOSITORY / "actions/upload/action.yml"}


@pytest.mark.parametrize("lock", ["runtime", "dev"])
def test_a_lock_has_hashes_names_no_host_and_fits_the_project(lock):
    text = (REPOSITORY / f"requirements/{lock}.txt").read_text()
    assert not re.search(r"://|^-", text, re.MULTILINE)
    pins = re.findall(r"^(\w\S*)==(\S+).*\n +--hash=sha256:", text, re.MULTILINE)
    assert len(pins) == len(re.findall(r"^\w", text, re.MULTILINE))
    wanted = PROJECT["project"]["dependencies"] + PROJECT["dependency-groups"].get(lock, [])
    for requirement in map(Requirement, wanted):
        assert dict(pins)[canonicalize_name(requirement.name)] in requirement.specifier


def test_pre_commit_has_the_declared_actionlint():
    [requirement] = PROJECT["dependency-groups"]["actionlint"]
    assert f"[{requirement}]" in (REPOSITORY / ".pre-commit-config.yaml").read_text()
