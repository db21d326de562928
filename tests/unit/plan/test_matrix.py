"""Matrices against a plain reading of GitHub's rules, and what an image's build inherits."""

import itertools
import random

import pytest
import yaml

from slurm_ci.config import load
from slurm_ci.errors import ConfigError
from slurm_ci.plan import build, images, matrix


def config(**top):
    return load.from_text(yaml.safe_dump({"cluster": {"root": "/a"}} | top), "ci.yml")


def cells(spec):
    place = config(jobs={"g": {"run": "x", "matrix": spec}}).top.at("jobs", "g", "matrix")
    return [cell for cell, _ in matrix.cells(place)]


@pytest.mark.parametrize("seed", range(30))
def test_exclude_and_include_pick_the_cells_that_match(seed):
    dice = random.Random(seed)
    axes = {key: list("wxyz"[: dice.randint(3, 4)]) for key in "ABC"}
    exclude = [
        {key: dice.sample(axes[key], dice.randint(1, 2)) for key in dice.sample("ABC", 2)}
        for _ in range(2)
    ]
    chosen = dice.choice(axes["A"])
    every = [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]
    kept = [c for c in every if not any(all(c[k] in e[k] for k in e) for e in exclude)]
    extra = {"A": chosen, "D": "new"}
    expected = [cell | extra if cell["A"] == chosen else cell for cell in kept]
    if expected == kept:
        expected.append(extra)
    assert cells(axes | {"exclude": exclude, "include": [extra]}) == expected


def test_ten_thousand_cells_are_refused_unless_excludes_leave_a_thousand():
    axes = {"A": list(range(1000)), "B": list(range(10))}
    assert len(cells(axes | {"exclude": [{"A": n} for n in range(100, 1000)]})) == 1000
    with pytest.raises(ConfigError, match="limit of 1,000 jobs"):
        cells(axes | {"exclude": [{"A": n, "B": 0} for n in range(1000)]})


def test_a_build_goes_to_the_cluster_and_the_reservation_of_the_defaults(tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM scratch\n")
    where = {"clusters": "west", "reservation": "ci", "partition": "gpu"}
    settings = config(
        defaults={"sbatch": where | {"nodes": 8}},
        images={"main": {"dockerfile": "Dockerfile", "where": "slurm"}},
        jobs={"g": {"run": "x", "image": "main"}},
    )
    assert images.with_builds(settings, build.tasks(settings, tmp_path))[0].job.sbatch == where
