"""What each process was seen to do, which tells what another would have done in its place."""

from collections import defaultdict
from functools import cache

from slurm_ci.checks.races.model import Access, Frame, Kind, Node, Process, Run, Stack
from slurm_ci.checks.races.outcomes import Act, Outcome
from slurm_ci.tracer.scopes import EVERY, MAIN, OTHERS

_Site = tuple[Frame, ...]
_NEAR = 2


def _site(stack: Stack) -> _Site:
    """The nearest lines: further out, two ranks may come to one look by different ways."""
    return tuple(frame for frame in stack.frames if frame.kind != "plumbing")[:_NEAR]


class Habits:
    """Also sets each look's `rechecked`."""

    def __init__(self, run: Run) -> None:
        self._site = cache(_site)
        self._acts = cache(self._find_acts)
        self._lines = cache(self._find_lines)
        self._asked: set[tuple[Process, _Site]] = set()
        self._missed: dict[tuple[Process, Node], list[Access]] = defaultdict(list)
        self._rechecked: set[tuple[Node, _Site]] = set()
        self._first_of_two: set[tuple[Process, Node, _Site]] = set()
        for process in run.processes.values():
            self._study(process)
        for access in run.accesses() if self._rechecked else ():
            if access.kind in (Kind.CHECK, Kind.LIST):
                access.rechecked = (access.node, self._site(access.stack)) in self._rechecked

    def _study(self, process: Process) -> None:
        misses: dict[Node, dict[_Site, Access]] = defaultdict(dict)
        under_lock: set[Node] = set()
        for access in process.accesses:
            node = access.node
            if not access.locked and under_lock:
                under_lock = set()
            if access.kind in (Kind.CHECK, Kind.LIST):
                site = self._site(access.stack)
                self._asked.add((process, site))
                if access.missing or access.kind is Kind.LIST:
                    misses[node][site] = access
                if access.locked:
                    under_lock.update((node, node.parent or node))
            elif access.kind in (Kind.WRITE, Kind.REPLACE, Kind.MKDIR):
                if access.locked and under_lock:
                    for each in (node, node.parent or node):
                        if each in under_lock or node in under_lock:
                            self._rechecked.update((each, site) for site in misses.get(each, ()))
                if node in misses:
                    looks = [look for look in misses[node].values() if look.missing]
                    self._missed[process, node] += looks
                    own = [look for look in looks if look.strand is access.strand]
                    # A thread's lock leaves no event, but its second look does.
                    self._first_of_two.update(
                        (process, node, self._site(a.stack)) for a in own[:-1]
                    )

    def acts(self, look: Access) -> list[Act]:
        """What depends on the look, in the process that made it."""
        return self._acts(look.outcome, look.strand.process) if look.outcome else []

    def _find_acts(self, outcome: Outcome, process: Process) -> list[Act]:
        by_rank = (EVERY, OTHERS if process.rank else MAIN)
        return [
            act
            for act in outcome.acts
            if act.ranks in by_rank
            or any(act.first <= line <= act.last for line in self._lines(process)[act.file])
        ]

    @staticmethod
    def _find_lines(process: Process) -> dict[str, set[int]]:
        lines: dict[str, set[int]] = defaultdict(set)
        for stack in {access.stack for access in process.accesses if not access.outcome}:
            for frame in stack.frames:
                lines[frame.file].add(frame.line)
        return lines

    def looks_alike(self, process: Process, look: Access) -> bool:
        return (process, self._site(look.stack)) in self._asked

    def looks_twice(self, look: Access) -> bool:
        return (look.strand.process, look.node, self._site(look.stack)) in self._first_of_two

    def would_fetch(self, write: Access, look: Access) -> bool:
        """Did the writer miss the file from the same line, and write it as any rank would?"""
        misses = self._missed.get((write.strand.process, look.node), ())
        same = any(self._site(miss.stack) == self._site(look.stack) for miss in misses)
        inner = set(write.stack.frames).difference(look.stack.frames)
        return same and not any(frame.conditions for frame in inner)
