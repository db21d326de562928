"""Long columns of numbers, kept in a temporary file so that memory does not grow with a log."""

import bisect
import itertools
import os
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar, overload

Number = TypeVar("Number", int, float)

LONG = 4096
"""How many numbers a column holds in memory, and so the size of a block in the file."""
_BLOCK_BYTES = 8 * LONG


class _File:
    """Numbered blocks. A block is used again once its column is gone."""

    def __init__(self) -> None:
        self._descriptor, path = tempfile.mkstemp(prefix="slurm-ci-")
        os.unlink(path)
        self._numbers = itertools.count()
        self.free: list[int] = []

    def write(self, data: bytes) -> int:
        try:
            block = self.free.pop()
        except IndexError:
            block = next(self._numbers)
        if os.pwrite(self._descriptor, data, block * _BLOCK_BYTES) < len(data):
            raise OSError(0, f"no space is left in {tempfile.gettempdir()}")
        return block

    def read(self, block: int) -> bytes:
        return os.pread(self._descriptor, _BLOCK_BYTES, block * _BLOCK_BYTES)


_file = cache(_File)


class Column(Sequence[Number]):
    """A list that only grows. `code` is array's: "q" for whole numbers, "d" for floats."""

    def __init__(self, code: str, numbers: Iterable[Number] = ()) -> None:
        self._tail: array[Any] = array(code)
        self._file = _file()
        self._blocks: list[int] = []
        weakref.finalize(self, self._file.free.extend, self._blocks)
        self.extend(numbers)

    def append(self, number: Number) -> None:
        self._tail.append(number)
        if len(self._tail) >= LONG:
            self._store()

    def extend(self, numbers: Iterable[Number]) -> None:
        if isinstance(numbers, list):
            self._tail.fromlist(numbers)
            self._store()
            return
        rest = iter(numbers)
        while part := list(itertools.islice(rest, LONG)):
            self.extend(part)

    def _store(self) -> None:
        while len(self._tail) >= LONG:
            self._blocks.append(self._file.write(self._tail[:LONG].tobytes()))
            del self._tail[:LONG]

    def _block(self, index: int) -> "array[Any]":
        if index == len(self._blocks):
            return self._tail
        return array(self._tail.typecode, self._file.read(self._blocks[index]))

    def __len__(self) -> int:
        return len(self._blocks) * LONG + len(self._tail)

    def __iter__(self) -> Iterator[Number]:
        return itertools.chain.from_iterable(self.blocks())

    def blocks(self) -> Iterator[Sequence[Number]]:
        return map(self._block, range(len(self._blocks) + 1))

    @overload
    def __getitem__(self, index: int) -> Number: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Number]: ...

    def __getitem__(self, index: int | slice) -> Number | Sequence[Number]:
        places = range(len(self))[index]
        if isinstance(places, int):
            number: Number = self._block(places // LONG)[places % LONG]
            return number
        if places.step < 0:
            raise ValueError("a column is read forwards")
        part: Column[Number] = Column(self._tail.typecode)
        while places:
            block, start = divmod(places[0], LONG)
            within = bisect.bisect_left(places, (block + 1) * LONG)
            part.extend(self._block(block)[start :: places.step][:within].tolist())
            places = places[within:]
        return part

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and all(a == b for a, b in zip(self, other, strict=True))


def blocks(numbers: list[Number] | Column[Number]) -> Iterable[Sequence[Number]]:
    """Parts that are quick to index."""
    return numbers.blocks() if isinstance(numbers, Column) else [numbers]
