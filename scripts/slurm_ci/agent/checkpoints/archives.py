"""The zip archives that torch.save writes."""

import io
import os
import zipfile
import zlib
from typing import IO, Any, List, Sequence

from slurm_ci.agent.checkpoints import pickles
from slurm_ci.agent.checkpoints.damage import Damage

MAGIC = b"PK\x03\x04"
SUFFIXES = (".pt", ".pth", ".ckpt", ".pth.tar")
_LEGACY = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
_BLOCK = 1 << 20
_FAULTS = (zipfile.BadZipFile, EOFError, ValueError, RuntimeError, OverflowError, zlib.error)


class Slice(io.RawIOBase):
    """Part of an open file, as a file of its own."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        at = offset + (0, self._at, self._length)[whence]
        if at < 0:
            raise OSError("a position before the start")
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        left = max(self._length - self._at, 0)
        self._file.seek(self._start + self._at)
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def check(file: Any, name: str, deep: bool) -> None:
    """The archive opens and, if `deep`, every checksum in it holds."""
    try:
        with zipfile.ZipFile(file) as archive:
            # torch can be told to skip checksums, and then writes zeros.
            for entry in (entry for entry in archive.infolist() if deep and entry.CRC):
                with archive.open(entry) as member:
                    while member.read(_BLOCK):
                        pass
    except _FAULTS as error:
        if "not a zip file" in str(error):
            raise Damage(f"{name} is cut short: its table of contents is missing") from None
        raise Damage(f"{name} is damaged: {error or 'it ends too early'}") from None


def check_file(folder: str, name: str, deep: bool) -> None:
    with open(os.path.join(folder, name), "rb") as file:
        head = file.read(32)
        if not head:
            raise Damage(f"{name} is empty")
        if _LEGACY in head:
            raise Damage(f"{name} is in torch's old format, which cannot be checked; save a zip")
        if not head.startswith(MAGIC[: len(head)]):
            raise Damage(f"{name} does not start as a file from torch.save does")
        check(file, name, deep)


def contents(folder: str, name: str) -> Any:
    """The structure of what was saved in an archive that has passed `check_file`."""
    try:
        with zipfile.ZipFile(os.path.join(folder, name)) as archive:
            for entry in archive.infolist():
                if entry.filename.endswith("/data.pkl") and entry.file_size <= pickles.LARGEST:
                    return pickles.load(archive.read(entry), name)
    except _FAULTS as error:
        raise Damage(f"{name} is damaged: {error}") from None
    return None


def storages(folder: str, name: str, keys: Sequence[Any], size: int) -> List[bytes]:
    """The bytes of those storages, named by their keys in `contents`, that have this size."""
    wanted = {f"data/{key}" for key in keys}
    try:
        with zipfile.ZipFile(os.path.join(folder, name)) as archive:
            small = (entry for entry in archive.infolist() if entry.file_size == size)
            return [archive.read(e) for e in small if e.filename.partition("/")[2] in wanted]
    except _FAULTS as error:
        raise Damage(f"{name} is damaged: {error}") from None
