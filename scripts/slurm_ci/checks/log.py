"""Lines that a job's log must have, and lines that it must not."""

from collections.abc import Mapping

from slurm_ci.config.log import Log
from slurm_ci.result import CheckResult, Finding, Verdict


def check(settings: Log, found: Mapping[str, str]) -> CheckResult:
    """`found` has the first line that each pattern matched."""
    problems = [
        f"`{p}` is forbidden, and matches: {found[p]}" for p in settings.forbid if p in found
    ]
    problems += [f"no line matches `{p}`" for p in settings.expect if p not in found]
    return CheckResult(
        name="log",
        verdict=Verdict.FAILED if problems else Verdict.PASSED,
        reason="; ".join(problems),
        findings=tuple(Finding(message=problem) for problem in problems),
    )
