import os
import random
import re
from pathlib import Path

import pytest

from action_artifact import uploadable


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def write(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(number))
    return folder


def test_ordinary_names_are_uploaded_in_place(tmp_path):
    results = write(tmp_path / "out", ["logs/é 100%.log", ".slurm-ci/handle.json"])
    assert uploadable(results, tmp_path) == results
    assert uploadable(Path("missing"), tmp_path) == Path("missing")


def test_refused_characters_are_encoded_in_a_copy(tmp_path):
    names = ["a:b/12:30.log", "***.json", "x%3F", "x?", os.fsdecode(b"caf\xe9")]
    results = write(tmp_path / "out", names)
    assert contents(uploadable(results, tmp_path)) == {
        "a%3Ab/12%3A30.log": "0",
        "%2A%2A%2A.json": "1",
        "x%3F": "2",
        "2-x%3F": "3",
        "caf%E9": "4",
    }
    assert sorted(contents(results)) == sorted(names)


@pytest.mark.parametrize("seed", range(5))
def test_no_file_is_lost_and_no_name_refused(tmp_path, seed):
    chance = random.Random(seed)
    letters = ['"', ":", "<", ">", "|", "*", "?", "\r", "\n", "%3A", "é", "2-"]
    names = {"".join(chance.choices(letters, k=chance.choice([1, 2, 80]))) for _ in range(200)}
    results = write(tmp_path / "out", [*names, ":" * 255, "?" + ":" * 254])
    uploaded = contents(uploadable(results, tmp_path))
    assert sorted(uploaded.values()) == sorted(contents(results).values())
    assert not re.search(r'[":<>|*?\r\n]', "".join(uploaded))
