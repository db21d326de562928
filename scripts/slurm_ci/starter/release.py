"""Which repository and version on GitHub a caller's `uses:` should name."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from urllib.parse import unquote, urlsplit

from slurm_ci.errors import ConfigError
from slurm_ci.git import Git

_REPOSITORY = r"[A-Za-z0-9-]+/[A-Za-z0-9._-]+?"
_REF = r"[A-Za-z0-9][A-Za-z0-9._/-]*"
_REMOTE = re.compile(rf"(?:(?:https?|ssh|git)://[^/]+/|[^/:]+:)({_REPOSITORY})(?:\.git)?/?")
_ARCHIVE = re.compile(
    rf"https://[^/]+/({_REPOSITORY})/archive/(?:refs/(?:heads|tags)/)?({_REF})\.(?:zip|tar\.gz)"
)


@dataclass(frozen=True)
class Release:
    repository: str = "OWNER/slurm-ci"
    ref: str = "v1"
    caution: str = ""
    """What the user must do before GitHub can find it."""

    @property
    def known(self) -> bool:
        return self.repository != Release.repository


_GUESSED = "Push the tag v1 to that repository, or replace @v1 with one of its commits."


def named(text: str, env: Mapping[str, str]) -> Release:
    found = re.fullmatch(rf"(?:https://github\.com/)?({_REPOSITORY})(?:\.git)?(?:@({_REF}))?", text)
    if not found:
        raise ConfigError(f"--from: {text!r} is no repository; write it as OWNER/slurm-ci@v1")
    if found[2]:
        return Release(found[1], found[2])
    ours = installed(env)
    same = ours.repository.lower() == found[1].lower()
    return ours if same else Release(found[1], caution=_GUESSED)


def installed(env: Mapping[str, str]) -> Release:
    """Installers record where a package came from, unless that was an index."""
    try:
        record = metadata.distribution("slurm-ci").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        record = None
    return recorded(record or "{}", env)


def recorded(direct_url: str, env: Mapping[str, str]) -> Release:
    record = json.loads(direct_url)
    url, vcs = record.get("url", ""), record.get("vcs_info", {})
    if url.startswith("file:"):
        clone = Git(Path(unquote(urlsplit(url).path)), env)
        return _of_a_clone(clone, vcs.get("commit_id", "HEAD"))
    if archive := _ARCHIVE.fullmatch(url):
        return Release(archive[1], archive[2])
    if not (vcs and (remote := _REMOTE.fullmatch(url))):
        return Release(caution=_GUESSED)
    asked, commit = vcs.get("requested_revision", ""), vcs["commit_id"]
    ref = re.sub(r"^refs/(heads|tags)/", "", asked)
    # `uses:` takes a branch, a tag or a whole commit id, and nothing else that git does.
    usable = re.fullmatch(_REF, ref) and not (commit.startswith(ref) or ref.startswith("refs/"))
    return Release(remote[1], ref if usable and ref != "HEAD" else commit)


def _of_a_clone(git: Git, revision: str) -> Release:
    commit = git.ask("rev-parse", "--verify", revision)
    # A copy without a history of its own may lie inside another repository.
    if not commit or git.ask("rev-parse", "--show-prefix"):
        return Release(caution=_GUESSED)
    remote = _REMOTE.fullmatch(git.ask("config", "--get", "remote.origin.url") or "")
    release = Release(remote[1] if remote else Release.repository, commit)
    if git.ask("for-each-ref", "--contains", commit, "refs/remotes/origin"):
        return release
    return replace(release, caution=f"Push the commit {commit[:7]} of {git.folder} to GitHub.")
