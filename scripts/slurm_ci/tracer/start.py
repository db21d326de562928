"""Switch the tracer on in this process."""

import json
import os

from . import (
    accesses,
    collectives,
    entries,
    files,
    formats,
    lineage,
    log,
    looks,
    mpi,
    objects,
    paths,
    pipes,
    processes,
    threads,
)
from .patching import safely

_PARTS = (files, looks, entries, threads, processes, pipes, formats, objects, collectives, mpi)


def start(folder: str) -> None:
    if hasattr(log, "trace"):  # A traced job runs `slurm-ci race`: the inner one has this process.
        return
    settings = json.loads(paths.content(os.path.join(folder, log.SETTINGS)).decode())
    accesses.watch = paths.Watch(folder, settings)
    lineage.begin(folder)
    for part in _PARTS:
        safely(part.install)
