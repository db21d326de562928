"""Point `vN`, which callers follow, at the release `vN.M.P` that is checked out.

python tools/release.py TAG
"""

import re
import subprocess
import sys
import tomllib
from pathlib import Path


def number(tag: str) -> tuple[int, ...]:
    match = re.fullmatch(r"v(\d+)\.(\d+)\.(\d+)", tag)
    return tuple(map(int, match.groups())) if match else ()


def main(tag: str) -> None:
    version = tomllib.loads(Path("pyproject.toml").read_text())["project"]["version"]
    if tag != f"v{version}" or not number(tag):
        sys.exit(f"error: {tag} is not the release in pyproject.toml, which says {version}")
    major = tag.partition(".")[0]
    listing = ["git", "ls-remote", "--tags", "--refs", "origin", f"{major}.*"]
    tags = re.findall(r"refs/tags/(\S+)", subprocess.check_output(listing, text=True))
    newest = max([tag, *tags], key=number)
    if newest != tag:
        print(f"{major} stays where it is: {newest} is newer than {tag}.")
        return
    if subprocess.call(["git", "push", "--force", "origin", f"HEAD:refs/tags/{major}"]):
        sys.exit(
            f"error: cannot move {major}. GITHUB_TOKEN may not when workflows have changed: add "
            "the secret RELEASE_TOKEN, a token that may write contents and workflows, and run this "
            f"job again. Or move it yourself: git push --force origin {tag}^{{}}:refs/tags/{major}"
        )


if __name__ == "__main__":
    main(sys.argv[1])
