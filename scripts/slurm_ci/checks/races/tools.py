"""Accesses that compilers, launchers and libraries safely make for their own ends."""

import re
from functools import lru_cache

from slurm_ci.checks.races.model import Access, Kind, Stack

_TOOLS = re.compile(
    r"/(triton|numba|cupy|coverage|_pytest|pip|setuptools|pkg_resources"
    r"|deepspeed/ops|matplotlib/(font_manager|__init__|texmanager)"
    r"|jax/_src/(compilation_cache|lru_cache)"
    r"|torch/(_inductor|_dynamo|_functorch|distributed/(elastic|nn)|utils/(cpp_extension|file_baton)))"
    r"(/|\.py$)"
)
# These climb to the first folder that exists, so one that appears meanwhile changes nothing.
_HARMLESS_LOOKS = {("torch/distributed/checkpoint/filesystem.py", "validate_checkpoint_id")}
_NEAR = 5


@lru_cache(maxsize=4096)
def _is_tool(stack: Stack) -> bool:
    nearest = next((frame for frame in stack.frames if frame.kind != "plumbing"), None)
    if nearest is None:
        return False
    if nearest.kind != "library":
        return "/site/_slurm_ci_probe/" in nearest.file
    return _TOOLS.match(nearest.file.rpartition("-packages")[2]) is not None


@lru_cache(maxsize=4096)
def _is_import(stack: Stack) -> bool:
    near = stack.frames[:-1][:_NEAR]
    only_libraries = all(frame.kind != "other" for frame in near[:1])
    return only_libraries and any(f.function == "<module>" and f.kind == "library" for f in near)


def is_tools(access: Access) -> bool:
    """Only outside the folders that `watch` names: there, everything counts."""
    looks = access.kind in (Kind.CHECK, Kind.LIST)
    return access.implied and (_is_tool(access.stack) or (looks and _is_import(access.stack)))


def is_harmless(stack: Stack) -> bool:
    return any(
        (frame.file.rpartition("-packages/")[2], frame.function) in _HARMLESS_LOOKS
        for frame in stack.frames[:2]
    )
