import json
import re
import subprocess
from dataclasses import dataclass

import pytest
import yaml

from tests.support.act import Act, act, caller, ssh_secrets  # noqa: F401
from tests.support.github_api import TOKEN, GitHubStandIn
from tests.support.github_project import Project, github, project  # noqa: F401
from tests.support.sandbox import cluster_config, credentials

CONFIG = ".github/slurm-ci.yml"


@dataclass
class Lab:
    """A repository on the stand-in GitHub that tests on the sandbox."""

    project: Project
    github: GitHubStandIn
    act: Act
    sandbox: object

    def config(self, jobs, **settings):
        cluster = cluster_config(self.sandbox, self.project.folder / "root")
        return {CONFIG: json.dumps({"cluster": cluster, "jobs": jobs} | settings)}

    def set_up(self, jobs, files=None, callers=(), **settings):
        workflows = {f".github/workflows/{name}": caller(name) for name in callers}
        self.project.commit("main", self.config(jobs, **settings) | workflows | (files or {}))

    @property
    def touched_cluster(self):
        return (self.project.folder / "root").exists()

    def cli(self, trigger, *arguments, workspace=None, **env):
        """One command as a workflow's step would run it, with `outputs` and `summary` read back."""
        workspace = workspace or self.project.workspace(trigger)
        files = {name: workspace.with_suffix(f".{name}") for name in ("OUTPUT", "STEP_SUMMARY")}
        for path in files.values():
            path.write_text("")
        env = self.project.env(trigger, self.github) | credentials(self.sandbox) | env
        env |= {f"GITHUB_{name}": str(path) for name, path in files.items()}
        done = subprocess.run(
            ["slurm-ci", *arguments],
            cwd=workspace,
            env=env | {"HOME": str(self.project.folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        print(done.stdout)
        outputs = re.findall(r"^(\S+)<<(\w+)\n(.*?)\n\2$", files["OUTPUT"].read_text(), re.M | re.S)
        done.outputs = {name: value for name, _, value in outputs}
        done.summary, done.workspace = files["STEP_SUMMARY"].read_text(), workspace
        return done

    def workflow(self, trigger, secrets=None, failed=None, **more):
        """act starts no job after a called workflow that failed, where GitHub does.

        So `failed` names a file, its job and that job's outputs, to stand in as a plain failure.
        """
        self.act.repository = self.project.workspace(trigger)
        if failed:
            name, job, outputs = failed
            path = self.act.repository / ".github/workflows" / name
            workflow = yaml.load(path.read_text(), yaml.BaseLoader)
            steps = [{"run": "exit 1"}]
            workflow["jobs"][job] = {"runs-on": "ubuntu-latest", "outputs": outputs, "steps": steps}
            path.write_text(json.dumps(workflow))
        env = {
            "GITHUB_API_URL": self.github.url,
            "GITHUB_REPOSITORY": self.project.name,
            "GITHUB_REF": trigger.ref,
            "SHA_REF": trigger.sha,
            "GITHUB_RUN_ID": self.act.repository.name.rpartition("-")[2],
        } | more
        secrets = {"GITHUB_TOKEN": TOKEN} | ssh_secrets(self.sandbox) | (secrets or {})
        return self.act.run(trigger.name, trigger.payload, secrets, env)


@pytest.fixture
def lab(project, github, act, sandbox):  # noqa: F811
    return Lab(project, github, act, sandbox)
