"""upload-artifact refuses a whole folder for one name that Windows could not store.

Like action.py, this keeps to Python 3.6 and the standard library.
"""

import os
import re
import shutil
import tempfile
from pathlib import Path
from urllib.parse import quote

# The last range is how Python holds the bytes of a name that is not UTF-8.
REFUSED = re.compile('[":<>|*?\r\n\udc80-\udcff]')


def uploadable(results: Path, spare: Path) -> Path:
    """`results`, or a copy of it below `spare` in which those characters are percent-encoded."""
    names = (name for _, folders, files in os.walk(str(results)) for name in folders + files)
    if not any(map(REFUSED.search, names)):
        return results
    copy = Path(tempfile.mkdtemp(prefix="artifact-", dir=str(spare)))
    _copy(results, copy)
    return copy


def _copy(source: Path, target: Path) -> None:
    # Names that need no change go first, and so keep theirs.
    for path in sorted(source.iterdir(), key=lambda path: bool(REFUSED.search(path.name))):
        new = target / _free_name(path.name, target)
        if path.is_symlink():
            new.symlink_to(os.path.realpath(str(path)))
        elif path.is_dir():
            new.mkdir()
            _copy(path, new)
        elif path.stat().st_dev == target.stat().st_dev and path.stat().st_uid == os.getuid():
            os.link(str(path), str(new))
        else:
            shutil.copy(str(path), str(new))


def _free_name(name: str, folder: Path) -> str:
    encoded = REFUSED.sub(lambda found: quote(os.fsencode(found.group()), safe=""), name)
    candidate, number = encoded, 1
    while len(os.fsencode(candidate)) > 255 or os.path.lexists(str(folder / candidate)):
        number += 1
        # The end of a name has its extension.
        tail = os.fsencode(encoded)[-240:].decode(errors="ignore")
        candidate = f"{number}-{tail}"
    return candidate
