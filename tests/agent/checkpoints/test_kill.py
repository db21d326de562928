import os

import pytest

from slurm_ci.agent.checkpoints import kill
from tests.support.checkpoints import archive, distributed, write

PIECE = archive()[:50]


def save(step):
    """A distributed checkpoint, as two changes: the data, then the metadata."""
    files = {f"step-{step}/{name}": data for name, data in distributed().items()}
    last = f"step-{step}/.metadata"
    return [{name: data for name, data in files.items() if name != last}, {last: files[last]}]


class Job:
    """Takes the place of the stop event, and makes one change each time the watcher waits."""

    def __init__(self, folder, changes, monkeypatch):
        self.folder, self.changes, self.clock = folder, list(changes), 0.0
        self.over, self.writes = False, 0
        monkeypatch.setattr(kill, "time", self)

    def monotonic(self):
        return self.clock

    def is_set(self):
        return self.over

    def wait(self, seconds):
        self.over = not self.changes
        self._change()

    def hold(self, confirmed):
        """A change that is marked as racing is made before the job has been frozen."""
        if self.changes[:1] == ["racing"]:
            del self.changes[0]
            self._change()
        return confirmed()

    def _change(self):
        change = self.changes.pop(0) if self.changes else {}
        if change == "pause":
            self.clock += kill.STILL
        elif isinstance(change, str):
            (self.folder / change).mkdir()
        elif isinstance(change, tuple):
            os.rename(*(str(self.folder / name) for name in change))
        else:
            write(self.folder, change)
            self.writes += 1
            for name in change:
                os.utime(str(self.folder / name), (self.writes, self.writes))


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(mode, *changes):
        folder = tmp_path / "ckpt"
        job = Job(folder, changes, monkeypatch)
        fired = kill.wait(mode, str(folder), job, job.hold)
        return kill.record(mode, str(folder), fired)

    return run


def test_after_save_waits_for_every_file_of_the_save(run):
    changes = [{"5/model.pt": archive()}, {"5/optim.pt": PIECE}, "pause", {"5/optim.pt": archive()}]
    left = run("after-save", *changes, "pause", {"6/model.pt": archive()})
    assert (left["whole"], left["unfinished"]) == (["5/model.pt", "5/optim.pt"], [])


def test_after_save_fires_in_a_job_that_is_never_still(run):
    left = run("after-save", *save(1), *save(2), *save(3))
    assert (left["fired"], left["whole"]) == ("step-2", ["step-1", "step-2"])


@pytest.mark.parametrize("begun", ["step-3", save(3)[0]])
def test_after_save_lets_the_job_go_on_if_the_next_save_began_before_it_froze(run, begun):
    left = run("after-save", *save(1), *save(2), "racing", begun, *save(3), *save(4))
    assert (left["fired"], left["unfinished"]) == ("step-3", [])


@pytest.mark.parametrize("name", ["step-{step}/{part}.pt", "{part}-{step}.pt", "{part}.pt"])
def test_after_save_does_not_fire_between_two_files_of_a_save(run, tmp_path, name):
    changes = [
        {name.format(step=step, part=part): archive(step)}
        for step in (1, 2, 3)
        for part in ("model", "optimizer")
    ]
    run("after-save", *changes)
    last = tmp_path / "ckpt" / name.format(step=2, part="optimizer")
    assert last.stat().st_mtime == 4 == max(p.stat().st_mtime for p in tmp_path.rglob("*.pt"))


def test_a_folder_that_is_made_long_before_its_save_is_no_save(run):
    assert run("after-save", *save(1), "step-2", "pause", {})["fired"] == "step-1"


def test_during_save_waits_for_the_first_file_of_a_new_folder(run):
    assert run("during-save", *save(1), "pause", "step-2", {})["fired"] is None


def test_a_pause_between_two_files_of_a_later_save_is_not_its_end(run):
    first = {"step-1/model.pt": archive("long" * 99), "step-1/optim.pt": archive()}
    second = [{"step-2/model.pt": archive()}, "pause", {}, {"step-2/optim.pt": archive()}]
    left = run("after-save", first, *second)
    assert (left["fired"], left["unfinished"]) == ("step-2/optim.pt", [])


def test_during_save_waits_for_another_if_a_save_ended_before_the_job_froze(run):
    left = run("during-save", *save(1), save(2)[0], "racing", save(2)[1], *save(3))
    assert (left["fired"], left["mid_save"]) == ("step-3", True)


def test_during_save_lets_the_first_save_finish(run):
    left = run(
        "during-save",
        *save(1),
        {"step-1/extra.pt": PIECE},
        {"step-1/extra.pt": PIECE * 2},
        {"step-1/extra.pt": archive()},
        *save(2),
    )
    assert (left["fired"], left["mid_save"]) == ("step-2", True)
    assert left["unfinished"] == ["step-2: .metadata is missing: the save did not finish"]


def test_another_ranks_file_is_not_a_later_save(run):
    changes = [{"rank0.pt": archive()}, {"rank1.pt": PIECE}, {"rank1.pt": archive()}]
    assert run("during-save", *changes)["fired"] is None


def test_saving_over_the_only_checkpoint_leaves_nothing(run):
    left = run("during-save", {"model.pt": archive()}, {"model.pt": PIECE})
    assert (left["fired"], left["mid_save"], left["whole"]) == ("model.pt", True, [])


def test_a_save_under_a_temporary_name_is_in_progress_until_it_is_renamed(run):
    changes = [{"tmp-1/model.pt": archive()}, "pause", ("tmp-1", "1"), "pause"]
    left = run("during-save", *changes, {"tmp-2/model.pt": archive()})
    assert (left["fired"], left["mid_save"], left["whole"]) == ("tmp-2", True, ["1/model.pt"])


def test_logs_beside_the_checkpoints_are_no_save(run):
    logs = [{"tmp/train.log": "x" * size} for size in (1, 2)]
    assert run("during-save", *save(1), "pause", *logs)["fired"] is None


@pytest.mark.parametrize("mode", ["after-save", "during-save"])
def test_it_never_fires_without_a_whole_checkpoint(run, mode):
    assert run(mode, save(1)[0], "pause", save(2)[0], "pause")["fired"] is None


def test_a_save_that_finished_before_the_kill_landed_is_not_mid_save(tmp_path):
    for change in save(1) + save(2):
        write(tmp_path, change)
    assert not kill.record("during-save", str(tmp_path), str(tmp_path / "step-2"))["mid_save"]
