"""`checks.golden`: a job's metrics against the golden file in its repository."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from slurm_ci.checks.evidence import Evidence
from slurm_ci.checks.golden import curves, files
from slurm_ci.checks.golden.compare import Comparison, compare, listing
from slurm_ci.checks.golden.files import GoldenFile
from slurm_ci.checks.golden.limits import kind_of
from slurm_ci.checks.golden.update import build
from slurm_ci.checks.metrics import sources
from slurm_ci.checks.metrics.names import is_learning_rate
from slurm_ci.checks.metrics.options import Options
from slurm_ci.checks.metrics.series import Run, Unreadable
from slurm_ci.config.golden import Golden, Kind, Metrics, Rule
from slurm_ci.result import CheckResult, Finding, Verdict

NAME = "golden"


@dataclass(frozen=True)
class Candidate:
    """The golden file that this run would make, and where in the repository it belongs."""

    path: str
    text: str


@dataclass(frozen=True)
class Outcome:
    result: CheckResult
    candidate: Candidate | None = None


@dataclass(frozen=True)
class Hopeless:
    reason: str
    done: float
    """The fraction of the golden steps that the job has run."""
    result: CheckResult


def compare_all(settings: Metrics, golden: GoldenFile, run: Run, name: str) -> list[Comparison]:
    """Raises Unreadable unless there is something to compare. `name` is the golden file's."""
    rules = settings.metrics or dict.fromkeys(golden.metrics, Rule())
    if not rules:
        raise Unreadable(f"{name} holds no metric, so there is nothing to compare")
    for metric in rules:
        if metric not in golden.metrics:
            raise Unreadable(f"{name} has no {metric!r}, but {listing(metric, golden.metrics)}")
    exact = bool(settings.deterministic)
    comparisons = [compare(m, rule, golden.metrics[m], run, exact) for m, rule in rules.items()]
    # A wrong learning rate explains a wrong loss, so it is named first.
    return sorted(
        curves.in_order(comparisons), key=lambda c: not (c.wrong and is_learning_rate(c.metric))
    )


def with_curve_rule(settings: Metrics, golden: GoldenFile, default: Rule) -> Metrics:
    """`settings` with the tolerance of `default` for each curve that names none of its own."""
    tolerance = default.model_dump(exclude_none=True)
    rules = dict(settings.metrics or dict.fromkeys(golden.metrics, Rule()))
    for name, rule in rules.items():
        is_curve = kind_of(name, rule, golden.metrics.get(name)) is Kind.CURVE
        if is_curve and (rule.exact, rule.rtol, rule.atol) == (None, None, None):
            rules[name] = rule.model_copy(update=tolerance)
    return settings.model_copy(update={"metrics": rules})


def check(
    settings: Golden, evidence: Evidence, *, update: bool = False, repeats: Sequence[Evidence] = ()
) -> Outcome:
    """With `update`, judge against the candidate: only a leak or a diverged run fails."""
    paths = _paths(settings, evidence)
    try:
        run = sources.of_job(evidence, settings.source, Options.of(settings))
        again = [sources.of_job(each, settings.source, Options.of(settings)) for each in repeats]
    except Unreadable as error:
        return Outcome(_failed([str(error)]))
    path, golden, problem = paths[0], GoldenFile(), ""
    try:
        path, golden = _load(paths, evidence)
    except Unreadable as error:
        problem = str(error)
    fresh, refusal = _fresh(settings, evidence, [run, *again], golden)
    candidate = Candidate(paths[0], fresh.text()) if fresh else None
    if update:
        path, golden, problem = paths[0], fresh or golden, refusal
    advice = refusal or (
        f"to accept this run, rerun with --update-golden, or copy golden/{evidence.job}.json "
        f"from its results to {paths[0]}"
    )
    try:
        if problem:
            raise Unreadable(problem)
        comparisons = compare_all(settings, golden, run, path)
    except Unreadable as error:
        return Outcome(_failed([str(error)], "" if update else advice), candidate)
    acceptable = all(comparison.acceptable for comparison in comparisons) and not refusal
    return Outcome(_result(comparisons, path, advice if acceptable else ""), candidate)


def hopeless(settings: Golden, evidence: Evidence) -> Hopeless | None:
    """Why a job that is still running can no longer pass, if that is so."""
    try:
        path, golden = _load(_paths(settings, evidence), evidence)
        run = sources.of_job(evidence, settings.source, Options.of(settings, unfinished=True))
        comparisons = compare_all(settings, golden, run, path)
    except Unreadable:
        # A file may be half written, and a job with no golden file should finish and make one.
        # What is still unreadable at the end is reported by `check`.
        return None
    for comparison in comparisons:
        comparison.lacking.clear()
        # Until every rank has logged, their mean is not the one that the golden file holds.
        series = run.get(comparison.metric)
        if series is None or series.ranks < golden.metrics[comparison.metric].ranks:
            comparison.wrong.clear()
    lost = next((comparison for comparison in comparisons if comparison.wrong), None)
    if lost is None:
        return None
    reached = max(lost.actual)
    done = sum(step <= reached for step in lost.expected) / len(lost.expected)
    advice = "if the change is intended, rerun with --update-golden" if lost.acceptable else ""
    result = _result(comparisons, path, advice)
    return Hopeless(result.reason, done, result)


def _paths(settings: Golden, evidence: Evidence) -> list[str]:
    def slug(text: str, otherwise: str) -> str:
        return "-".join(re.findall(r"[a-z0-9]+", text.lower())) or otherwise

    gpu, cluster = slug(evidence.gpu, "cpu"), slug(evidence.cluster, "cluster")
    return [file.replace("{gpu}", gpu).replace("{cluster}", cluster) for file in settings.file]


def _load(paths: Sequence[str], evidence: Evidence) -> tuple[str, GoldenFile]:
    for path in paths:
        if local := evidence.repository_file(path):
            return path, files.load(local, path)
    raise Unreadable(f"there is no golden file {' or '.join(paths)}")


def _fresh(
    settings: Golden, evidence: Evidence, runs: Sequence[Run], previous: GoldenFile
) -> tuple[GoldenFile | None, str]:
    """The golden file that this run makes, or why it makes none."""
    try:
        return build([(f"job {evidence.job}", run) for run in runs], settings.metrics, previous), ""
    except Unreadable as error:
        return None, str(error)


def _failed(problems: Sequence[str], advice: str = "", file: str | None = None) -> CheckResult:
    findings = [Finding(message=problem, file=file) for problem in problems]
    return CheckResult(
        name=NAME,
        verdict=Verdict.FAILED,
        reason=problems[0],
        findings=(*findings, *([Finding(message=advice, file=file)] if advice else [])),
    )


def _result(comparisons: Sequence[Comparison], path: str, advice: str) -> CheckResult:
    data = {"curves": [curves.curve(c) for c in comparisons[: curves.MOST_CURVES]]}
    if problems := [problem for comparison in comparisons for problem in comparison.problems]:
        return _failed(problems, advice, path).model_copy(update={"data": data})
    names = ", ".join(comparison.metric for comparison in comparisons[:4])
    more = f" and {len(comparisons) - 4} more" if len(comparisons) > 4 else ""
    reason = f"as in {path}: {names}{more}"
    return CheckResult(name=NAME, verdict=Verdict.PASSED, reason=reason, data=data)
