"""With no `watch`: find what changed, while traced processes ran, in the job's own folders.

Another job may be writing in any other shared folder, so a change there says nothing.
"""

import json
import os
from typing import Dict, Iterator, List, Sequence, Set, Tuple

from . import paths


def changed(traces: str, own: Sequence[str], workdir: str) -> Iterator[Tuple[str, List[int]]]:
    """Each file's path, and its inode, size and time. `own` are folders made for this job."""
    trees, folders = set(own), set()
    times: List[int] = []
    for name in os.listdir(traces):
        if name.endswith(".trace"):
            for kind, path in _changes(os.path.join(traces, name), times):
                if kind == "mkdir":
                    trees.add(path)
                elif paths.inside(path, workdir):
                    folders.add(os.path.dirname(path))
    first, last = min(times, default=0), max(times, default=0)
    for folder, names in _listings(trees, folders).items():
        for path in (os.path.join(folder, name) for name in names):
            status = paths.status(path)
            if status and first <= status.st_ctime_ns <= last and first <= status.st_mtime_ns:
                yield path, [status.st_ino, status.st_size, status.st_mtime_ns]


def _changes(trace: str, times: List[int]) -> Iterator[Tuple[str, str]]:
    with open(trace, "rb") as file:
        for number, line in enumerate(file):
            if not line.endswith(b"\n"):
                break
            if number == 0:
                times += [json.loads(line.decode())["began"], os.fstat(file.fileno()).st_mtime_ns]
            elif b'"new":true' in line and b',"access",' in line:
                _, _, kind, identity, _, facts = json.loads(line.decode())
                yield kind, facts.get("path") or identity[identity.find("/") :]


def _listings(trees: Set[str], folders: Set[str]) -> Dict[str, List[str]]:
    found: Dict[str, List[str]] = {}
    for root in sorted(trees):
        if root not in found:
            found.update((parent, names) for parent, _, names in os.walk(root))
    for folder in folders.difference(found):
        found[folder] = next(os.walk(folder), ("", [], []))[2]
    return found
