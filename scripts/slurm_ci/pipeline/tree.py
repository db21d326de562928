"""The working tree as it will be sent: every file that git does not ignore, by its content."""

import hashlib
import os
import stat
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from slurm_ci.agent.code import CHUNK, digest_of
from slurm_ci.errors import ConfigError
from slurm_ci.pipeline import results_folder

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")


@dataclass(frozen=True, slots=True)
class Entry:
    path: str
    mode: int
    digest: str


@dataclass(frozen=True)
class Tree:
    root: Path
    entries: Sequence[Entry]

    def digests(self) -> dict[str, str]:
        """Of each file's content and kind. A checkout's umask must not change a cache key."""
        return {e.path: f"{e.digest}:{e.mode & (0o170000 | stat.S_IXUSR):o}" for e in self.entries}

    def read(self, entry: Entry) -> Iterator[bytes]:
        return _content(f"{self.root}/{entry.path}", entry.mode)


def scan(root: Path, out: Path) -> Tree:
    """Of the results folder `out`, only our own files are left out."""
    inside = os.path.relpath(out.resolve(), root.resolve())
    own = os.path.normpath(f"{inside}/{results_folder.OWN}") + "/"
    results = {os.path.normpath(f"{inside}/{name}") for name in results_folder.written(out)}
    pointers: list[str] = []
    entries = [
        _entry(root, path, mode, pointers)
        for path, mode in _files(root, "")
        if not path.startswith(own) and path not in results
    ]
    _refuse_pointers(root, pointers)
    return Tree(root, entries)


def _git(folder: Path, *arguments: str, given: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    # A hook's GIT_DIR or GIT_INDEX_FILE would point a submodule's listing at its parent.
    env = {k: v for k, v in os.environ.items() if k not in ("GIT_DIR", "GIT_INDEX_FILE")}
    argv = ["git", "-c", "core.fsmonitor=false", *arguments]
    try:
        return subprocess.run(argv, cwd=folder, env=env, input=given, capture_output=True)
    except FileNotFoundError:
        raise ConfigError("git is not installed; slurm-ci asks it which files to send") from None


def _listed(folder: Path) -> list[str]:
    answer = _git(folder, *_LIST)
    if not answer.stdout and (answer.returncode == 0 or not (folder / ".git").exists()):
        # Not a repository, or ignored by one: its own .gitignore files still count.
        with tempfile.TemporaryDirectory() as empty:
            _git(folder, "init", "--quiet", "--bare", empty)
            answer = _git(folder, f"--git-dir={empty}", "--work-tree=.", *_LIST)
    if answer.returncode:
        raise ConfigError(f"git cannot list {folder}: {os.fsdecode(answer.stderr).strip()}")
    return sorted({name.rstrip("/") for name in os.fsdecode(answer.stdout).split("\0") if name})


def _files(root: Path, prefix: str) -> Iterator[tuple[str, int]]:
    links: tuple[str, ...] = ()
    real_folders = {""}
    for name in _listed(root / prefix):
        path = prefix + name
        folder = os.path.dirname(path)
        # The index may still list files under a folder that has since become a symlink.
        if folder not in real_folders and path.startswith(links):
            continue
        real_folders.add(folder)
        try:
            mode = os.lstat(f"{root}/{path}").st_mode
        except (FileNotFoundError, NotADirectoryError):  # Deleted, but not yet staged.
            continue
        if stat.S_ISLNK(mode) and os.path.isdir(f"{root}/{path}"):
            links += (path + "/",)
        if stat.S_ISREG(mode) or stat.S_ISLNK(mode):
            yield path, mode & ~0o7000
        elif stat.S_ISDIR(mode) and (root / path / ".git").exists():
            yield from _files(root, path + "/")
        elif stat.S_ISDIR(mode) and not any((root / path).iterdir()):
            raise ConfigError(
                f"the submodule {path} is empty; run `git submodule update --init --recursive`"
            )


def _content(path: str, mode: int) -> Iterator[bytes]:
    try:
        if stat.S_ISLNK(mode):
            yield os.fsencode(os.readlink(path))
            return
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        try:
            while chunk := os.read(descriptor, CHUNK):
                yield chunk
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; let git ignore it") from None


def _entry(root: Path, path: str, mode: int, pointers: list[str]) -> Entry:
    hashed = hashlib.sha256()
    for chunk in _content(f"{root}/{path}", mode):
        hashed.update(chunk)
        if len(chunk) < 1024 and chunk.startswith(_LFS_POINTER):
            pointers.append(path)
    return Entry(path, mode, digest_of(hashed))


def _refuse_pointers(root: Path, pointers: Sequence[str]) -> None:
    for path in pointers[:50]:
        file = root / path
        if _git(file.parent, "check-attr", "filter", "--", file.name).stdout.endswith(b": lfs\n"):
            raise ConfigError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")
