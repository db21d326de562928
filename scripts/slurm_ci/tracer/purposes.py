"""Write down, once for each call stack, what depends on a look that is made from it.

The note is `["outcome", number, acts, filter]`. An act is a file, a first and a last line, the
ranks that reach those lines, and what they do.
"""

from typing import Any, List

from . import log, stacks
from .outcomes import Flow, Look
from .scopes import EVERY
from .stacks import Raw

_MOST_CALLERS = 8


def plumbing_call(raw: Raw) -> str:
    """The function that the job called, if a library such as fsspec makes the look for it."""
    name = ""
    for code, _ in raw:
        if stacks.kind(code.co_filename) != "plumbing":
            break
        name = code.co_name
    return name


def explain(stack: int, raw: Raw, callee: str, lists: bool, raises: bool) -> int:
    """The number of the note, or 0 for a look that only waits."""
    if stacks.waits(stack):
        return 0
    number = log.trace.outcomes.get((stack, callee))
    if number is None:
        number = next(log.trace.numbers)
        log.note("outcome", number, *_follow(raw, callee, lists, raises))
        log.trace.outcomes[stack, callee] = number
    return number


def _follow(raw: Raw, callee: str, lists: bool, raises: bool) -> List[Any]:
    """Follow the answer outwards, for as long as each function returns it."""
    acts: List[List[Any]] = []
    memos: List[List[Any]] = []
    filters: List[Any] = ["and"]
    ranks, callers = EVERY, 0
    for code, line in raw:
        kind, file = stacks.kind(code.co_filename), stacks.file_of(code)
        if kind == "plumbing":
            callee = code.co_name
        if kind == "plumbing" or (code.co_name.startswith("<") and code.co_name != "<module>"):
            continue
        function = stacks.source(file).function(line or 0)
        if function is None or not function.body:
            break
        flow = Flow(function, Look(line or 0, callee, lists, raises))
        found = sorted(flow.acts)
        if flow.choice and not found and not flow.returns and kind == "other":
            found = [flow.choice]  # Ranks that pick different files disagree, if only in print.
        callers += 1
        if flow.returns and callers == _MOST_CALLERS:
            found.append((line, line, EVERY, ""))
        acts += [[file, a, b, who if ranks == EVERY else ranks, what] for a, b, who, what in found]
        # What a getter has cached is of no account if its caller takes the main rank's value.
        memos = [] if flow.broadcasts else memos + [[file, *memo] for memo in sorted(flow.memos)]
        if flow.filters:
            filters.append(["or", *flow.filters])
        if not flow.returns or callers == _MOST_CALLERS:
            break
        if ranks == EVERY and len(flow.returns) == 1:
            [ranks] = flow.returns
        callee, raises = code.co_name, False
    return [acts + memos, filters]
