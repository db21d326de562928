"""Run a second repository's workflows under act, with this checkout as OWNER/slurm-ci@v1."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from slurm_ci.sandbox import network

REPOSITORY = Path(__file__).resolve().parents[2]
SHIPPED = ("action.yml", ".github/workflows/slurm-ci.yml", "actions", "requirements", "scripts")

# Stand-ins for the actions that need a service. Codecov's refuses the token `refused`, and
# upload-artifact the names that the real one does.
STAND_INS = {
    "actions/upload-artifact": (
        ("name", "path", "retention-days", "include-hidden-files", "if-no-files-found"),
        """[ -e "$path" ] || exit 0
        if (cd "$path"; find . -name $'*[":<>|*?\\r\\n]*') | grep .; then exit 1; fi
        cp -r "$path" "$ARTIFACTS/$name"
        """,
    ),
    "codecov/codecov-action": (
        ("files", "disable_search", "plugins", "flags", "token", "fail_ci_if_error"),
        'test "$token" != refused && mkdir "$ARTIFACTS/codecov" && cd "$ARTIFACTS/codecov"'
        ' && cp "$files" . && echo "$flags" > flags || exit 1',
    ),
    "actions/cache": (("path", "key", "restore-keys"), 'echo "cache: $key"'),
}


@dataclass(frozen=True)
class Outcome:
    status: int
    log: str
    seconds: float
    artifacts: Path
    """One folder per uploaded artifact."""

    def result(self, artifact="*"):
        [path] = self.artifacts.glob(f"{artifact}/result.json")
        return json.loads(path.read_text())


class Act:
    def __init__(self, folder):
        assert network.loopback_only(), "act belongs in tests/integration, which has no network"
        self.folder = folder
        self.repository = folder / "repository"
        self.repository.mkdir()
        self._runs = 0
        self.git("init", "--initial-branch=main")
        self.git("remote", "add", "origin", "https://github.com/lab/model")

    def git(self, *arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.org")
        argv = ["git", *identity, "-C", self.repository, *arguments]
        return subprocess.check_output(argv, text=True).strip()

    def commit(self, files):
        """Commit `files`, a map of path to text or to data for YAML; return the commit."""
        for name, content in files.items():
            path = self.repository / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content if isinstance(content, str) else json.dumps(content))
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Change")
        return self.git("rev-parse", "HEAD")

    def run(self, event="push", payload=None, secrets=None, env=None, options=(), install=False):
        """Without `install` the actions use the tests' Python, which saves installing again."""
        self._runs += 1
        work = self.folder / f"run-{self._runs}"
        for part in ("artifacts", "home"):
            (work / part).mkdir(parents=True)
        (work / "event.json").write_text(json.dumps(payload or {}))
        (work / "secrets.yml").write_text(json.dumps({"GITHUB_TOKEN": "", **(secrets or {})}))
        variables = {
            "ARTIFACTS": work / "artifacts",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": REPOSITORY / ".tools/wheels",
            "GITHUB_API_URL": "http://127.0.0.1:9",
            **(env or {}),
        }
        argv = [
            *("act", event, "--platform=ubuntu-latest=-self-hosted", "--no-cache-server"),
            *("--container-daemon-socket=-", "--artifact-server-addr=127.0.0.1"),
            *(f"--eventpath={work}/event.json", f"--secret-file={work}/secrets.yml"),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *(f"--local-repository={name}={path}" for name, path in _stage(work, install).items()),
            *options,
        ]
        # act's steps inherit its environment.
        clean = {"PATH": os.environ["PATH"], "ACT_DISABLE_VERSION_CHECK": "1"}
        began = time.monotonic()
        done = subprocess.run(
            argv,
            cwd=self.repository,
            env=clean | {"HOME": str(work / "home"), "LANG": "C.UTF-8"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        log = re.sub(r".*(LocalRepositoryCache|(Run|Success -) (Pre|Post) ).*\n", "", done.stdout)
        print(log)
        return Outcome(done.returncode, log, time.monotonic() - began, work / "artifacts")


@pytest.fixture
def act(tmp_path_factory):
    return Act(tmp_path_factory.mktemp("act"))


def caller(name):
    """The text of one of the callers that we ship."""
    return (REPOSITORY / "workflows" / name).read_text()


def ssh_secrets(sandbox):
    """The repository secrets that the callers name."""
    return {"SLURM_SSH_KEY": sandbox.private_key, "SLURM_KNOWN_HOSTS": sandbox.known_hosts}


def _stage(work, install):
    """Each `uses:` and the folder that serves it."""
    ours = work / "slurm-ci"
    for name in SHIPPED:
        (ours / name).parent.mkdir(parents=True, exist_ok=True)
        if (REPOSITORY / name).is_dir():
            shutil.copytree(
                REPOSITORY / name, ours / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        else:
            shutil.copy(REPOSITORY / name, ours / name)
    workflow = ours / ".github/workflows/slurm-ci.yml"
    # act does not know `$/`.
    text = re.sub(r"uses: \$/(\S+)", r"uses: OWNER/slurm-ci/\1@v1", workflow.read_text())
    workflow.write_text(text)
    text += (ours / "action.yml").read_text()
    if not install:
        launcher = ours / "scripts/action.py"
        source, count = re.subn(r"str\(install\(.*\)\)", repr(sys.executable), launcher.read_text())
        assert count == 1
        launcher.write_text(source)
    served = {"OWNER/slurm-ci@v1": ours}
    for action, (inputs, script) in STAND_INS.items():
        variables = {name: f"${{{{ inputs.{name} }}}}" for name in inputs if "-" not in name}
        definition = {
            "name": action,
            "inputs": {name: {"description": name} for name in inputs},
            "runs": {
                "using": "composite",
                "steps": [{"shell": "bash", "env": variables, "run": script}],
            },
        }
        (work / action).mkdir(parents=True)
        (work / action / "action.yml").write_text(json.dumps(definition))
        served[re.search(rf"{action}@\w+", text)[0]] = work / action
    return served
