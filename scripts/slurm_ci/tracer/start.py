"""Switch the tracer on in this process."""

import json
import os
from typing import Any

from . import (
    accesses,
    collectives,
    entries,
    files,
    formats,
    lineage,
    log,
    looks,
    objects,
    paths,
    pipes,
    processes,
    threads,
)
from .patching import safely, when_imported

_PARTS = (files, looks, entries, threads, processes, pipes, formats, objects, collectives)


def start(folder: str) -> None:
    if hasattr(log, "trace"):  # A traced job runs `slurm-ci race`: the inner one has this process.
        return
    settings = json.loads(paths.content(os.path.join(folder, log.SETTINGS)).decode())
    accesses.watch = paths.Watch(folder, settings)
    lineage.begin(folder)
    for part in _PARTS:
        safely(part.install)
    when_imported("mpi4py.MPI", _patch_mpi)


def _patch_mpi(module: Any) -> None:
    from . import mpi

    mpi.patch(module)
