"""Collectives on an accelerator order host code only once the host has waited for the device."""

import itertools
import types
from typing import Any, Dict, List, Tuple

from . import groups, log
from .groups import Pending
from .patching import Args, Keywords, after, safely

HOST_DEVICES = ("cpu",)
_READS = ("item", "tolist", "cpu", "to", "__bool__", "__int__", "__float__", "__index__")

_MOST_KEPT = 4096

_unfinished: Dict[str, List[Tuple[int, int, Pending]]] = {}
"""For each strand, the collectives that it has left to the device: a rising number, the strand's
count of events by then, and the collective."""
_numbers = itertools.count(1)
_patched: Dict[str, bool] = {}


def defers(process_group: Any, tensor: Any) -> bool:
    """Gloo stops the host until its result is there, wherever the tensor lives."""
    device = getattr(tensor, "device", None)
    return device is not None and device.type not in HOST_DEVICES and not is_gloo(process_group)


def is_gloo(process_group: Any) -> bool:
    return bool(process_group.name() == "gloo")


def complete(pending: Pending, torch: Any) -> None:
    """The job has waited for a collective."""
    if not pending.deferred:
        groups.arrived(pending)
        return
    if not _patched:
        _patched["torch"] = True
        _patch(torch)
    strand = log.strand()
    left = _unfinished.setdefault(strand.name, [])
    left.append((next(_numbers), strand.count, pending))
    if len(left) > 2 * _MOST_KEPT:
        _unfinished[strand.name] = left[-_MOST_KEPT:]


def synchronized(*_: Any) -> None:
    """This thread has waited for the device, and so for the collectives that it knows were issued.

    That another thread had issued one by now is luck.
    """
    strand = log.strand()
    latest: Dict[str, Pending] = {}
    for name, left in list(_unfinished.items()):
        known, done = strand.knows(name), strand.synchronized.get(name, 0)
        for number, count, pending in reversed(left):
            if number <= done:
                break
            if count <= known:
                strand.synchronized[name] = max(number, strand.synchronized.get(name, 0))
                # A later collective of one kind among all the members stands for the earlier ones.
                series = pending.key if pending.signals == 1 else pending.key.rpartition(" ")[0]
                latest.setdefault(f"{name} {series}", pending)
    for pending in list(latest.values())[::-1]:
        groups.arrived(pending)


class _Method:
    """Stands for a method of Tensor and equals it, as tables of `__torch_function__` require."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__ = original

    def __get__(self, tensor: Any, owner: Any = None) -> Any:
        return self if tensor is None else types.MethodType(self, tensor)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        result = self.__wrapped__(*args, **keywords)
        if _unfinished:
            safely(_read, result, args, keywords)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: Any) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


def _read(result: Any, args: Args, keywords: Keywords) -> None:
    on_host = getattr(getattr(result, "device", None), "type", "cpu") == "cpu"
    if on_host and args[0].device.type not in HOST_DEVICES and not keywords.get("non_blocking"):
        synchronized()


def _patch(torch: Any) -> None:
    for name in _READS:
        setattr(torch.Tensor, name, _Method(getattr(torch.Tensor, name)))
    # torch.save copies storages, not tensors.
    after(getattr(torch, "UntypedStorage", None), "cpu", _read)


def patch_streams(torch: Any) -> None:
    """Patched from the start, because `from torch.cuda import synchronize` keeps what it gets."""
    for owner in (
        torch.cuda,
        torch.cuda.Stream,
        torch.cuda.Event,
        getattr(torch, "accelerator", None),
    ):
        after(owner, "synchronize", synchronized)
