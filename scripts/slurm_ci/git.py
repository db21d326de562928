"""Runs git in the checkout."""

import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from slurm_ci.errors import ServiceError

TIMEOUT = 900


class GitFailed(ServiceError):
    """git is missing, or exited with an error."""


@dataclass(frozen=True)
class Git:
    folder: Path
    env: Mapping[str, str]

    def run(self, *arguments: str) -> str:
        return self.output(*arguments).decode(errors="replace").removesuffix("\n")

    def output(self, *arguments: str, given: bytes = b"") -> bytes:
        try:
            done = subprocess.run(
                ["git", "-c", "core.hooksPath=/dev/null", "-c", "core.fsmonitor=false", *arguments],
                cwd=self.folder,
                env={**self.env, "GIT_TERMINAL_PROMPT": "0"},
                input=given,
                capture_output=True,
                timeout=TIMEOUT,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise GitFailed(f"git {arguments[0]} failed: {error}") from None
        if done.returncode:
            said = " ".join(done.stderr.decode(errors="replace").split())
            raise GitFailed(f"git {arguments[0]} failed: {said[-500:]}")
        return done.stdout

    def ask(self, *arguments: str) -> str | None:
        """For questions that a shallow clone or a plain folder may have no answer to."""
        try:
            return self.run(*arguments)
        except GitFailed:
            return None

    @property
    def shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") != "false"

    def has(self, commit: str) -> bool:
        return self.ask("cat-file", "-e", f"{commit}^{{commit}}") is not None
