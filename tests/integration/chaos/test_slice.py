"""A few of `make chaos`'s schedules, and the proof that its oracles can fail."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.chaos.campaign import play
from tests.chaos.mutations import MUTATIONS, copy_package
from tests.chaos.schedule import (
    ABANDONING,
    CARELESS,
    LAUNCHERS,
    MOMENTS,
    PAIRS,
    Fault,
    Schedule,
    draw,
)

SOUND = {
    "lost log": Schedule(0, (Fault("cut", "running", "after watch.news", through=True),), "step"),
    "collectors": Schedule(
        0, (Fault("kill-agent", "download", "after outputs.read"),), detached=True, accounting=True
    ),
    "careless child": Schedule(
        0, (Fault("cut", "running", "after watch.news"),), "tee", launcher="chain", site=True
    ),
    "abandoned child": Schedule(
        0, (Fault("vanish", "running", "after watch.news"),), launcher="wrap", site=True
    ),
    "tag": Schedule(0, (Fault("lose-sbatch-reply", "submit", "after sbatch"),)),
    "lease": Schedule(0, (Fault("vanish", "running", "after watch.news"),)),
    "marker": Schedule(0, (Fault("gc", "transfer", "after code.publish", late=True),)),
}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """All at once, because they mostly sleep."""
    folder = tmp_path_factory.mktemp("chaos")
    sound = copy_package(folder / "package")
    with ThreadPoolExecutor(len(SOUND) + len(MUTATIONS)) as pool:
        futures = {}
        for name in MUTATIONS:
            mutant = copy_package(folder / f"package-{name}", without=name)
            futures["without", name] = pool.submit(play, SOUND[name], mutant, folder / name)
        for number, name in enumerate(SOUND):
            futures[name] = pool.submit(play, SOUND[name], sound, folder / str(number))
        yield futures


def test_the_promises_hold_and_each_defence_is_needed(trials):
    played = {key: future.result() for key, future in trials.items()}
    for name in SOUND:
        assert not played[name].breaches, str(played[name])
        assert played[name].lines, name
    for name, mutation in MUTATIONS.items():
        assert mutation.is_caught_by(played["without", name].breaches), str(played["without", name])


def test_the_full_run_reaches_every_fault_at_every_stage_that_it_suits():
    schedules = [draw(seed) for seed in range(200)]
    assert schedules == [draw(seed) for seed in range(200)]
    faults = [fault for schedule in schedules for fault in schedule.faults]
    assert {(fault.kind, fault.stage) for fault in faults} == set(PAIRS)
    assert {fault.moment for fault in faults} == {m for some in MOMENTS.values() for m in some}
    assert {s.launcher for s in schedules} == {"", *LAUNCHERS}
    assert {s.ending for s in schedules} > set(CARELESS)
    kinds = {(s.accounting, s.detached, s.ending == "pass") for s in schedules}
    assert len(kinds) == 8
    assert not any(s.detached and s.has(*ABANDONING) for s in schedules)
