"""`#SBATCH --container-image` under real pyxis, with an image that has no Python and no bash."""

import os
import signal
import subprocess

import pytest

from tests.support.containers import Workshop, needs_pyxis, pyxis_sandbox
from tests.support.project import Project
from tests.support.sandbox import queued, wait_for

pytestmark = needs_pyxis


@pytest.fixture(scope="module")
def image(engines, tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("image"), os.environ | engines.env, "enroot")
    shop.write({"Dockerfile": f"FROM {engines.base}\nRUN echo built >/built\n"})
    return shop.build()["path"]


@pytest.fixture
def project(engines, new_sandbox, tmp_path):
    made = Project(tmp_path, pyxis_sandbox(new_sandbox, engines))
    made.cluster["setup"] = engines.setup
    return made


def script(*options, body):
    return "\n".join(["#!/bin/sh", *(f"#SBATCH {option}" for option in options), body, ""])


def test_the_script_runs_inside_as_a_batch_script_and_gets_its_verdict(project, image):
    inside, saved = f"--container-image {image}", project.folder / "saved.sqsh"
    report = (
        "echo $(cat /built /work/input.txt) $PWD $SLURM_NTASKS ${SLURM_STEP_ID-batch} $CONTESTED\n"
        'printf %s "$TOKEN" | wc -l >"$SLURM_CI_OUTPUT/lines"; echo kept >/kept'
    )
    options = ["--container-mounts=./:/work", "--container-workdir=/work", "--container-writable"]
    project.write(
        {
            "input.txt": "tokens",
            "good.sh": script(
                inside, "-N2 -n4", *options, f"--container-save={saved}", body=report
            ),
            "bad.sh": script(inside, body="test -e /built -a -e input.txt && exit 3"),
            "absent.sh": script("--container-image=/no/such.sqsh", body="true"),
        }
    )
    ranks = {"container-image": image, "nodes": 2, "no-container-mount-home": True}
    jobs = {
        "good": {"script": "good.sh", "env": {"CONTESTED": "job"}, "secrets": "TOKEN"},
        "bad": {"script": "bad.sh"},
        "absent": {"script": "absent.sh"},
        "ranks": {"run": "echo $RANK $(cat /built input.txt)", "launcher": "srun", "sbatch": ranks},
    }
    ran = project.run(jobs, env={"TOKEN": "first-line-83b1\nsecond-line-83b1\n"})
    assert ran.verdicts == {
        "good": "passed",
        "bad": "failed",
        "absent": "failed",
        "ranks": "passed",
    }
    assert "built tokens /work 4 batch job\n" in ran.log("good")
    assert (ran.out / "artifacts/good/lines").read_text().strip() == "2"
    assert subprocess.check_output(["unsquashfs", "-cat", saved, "kept"]) == b"kept\n"
    assert ran.jobs["bad"]["exit_code"] == 3
    assert "/no/such.sqsh" in ran.log("absent")
    assert sorted(ran.log("ranks").splitlines()) == ["0 built tokens", "1 built tokens"]


def test_it_gets_a_batch_scripts_signals_and_ends_with_the_run(project, image):
    body = "trap 'echo warned' USR1; echo up; while :; do sleep 600 & wait; done"
    project.write({"job.sh": script(f"--container-image={image}", body=body)})
    started = project.configure({"job": {"script": "job.sh"}}).start("run")
    started.wait_for("| up")
    project.sandbox.run("scancel", "--signal=USR2", "1")  # For steps only. It would be fatal.
    project.sandbox.run("scancel", "--batch", "--signal=USR1", "1")
    started.wait_for("| warned")
    started.process.send_signal(signal.SIGINT)
    assert started.finish().verdicts == {"job": "cancelled"}
    wait_for(lambda: not queued(project.sandbox))


def test_a_child_job_runs_inside_its_image_too(project, image):
    project.write({"child.sh": script(f"--container-image={image}", body="cat /built; exit 3")})
    ran = project.run({"job": {"run": "sbatch child.sh"}})
    assert ran.verdicts == {"job": "failed"}
    assert "built" in ran.log("job")
    assert "exit code 3" in ran.jobs["job"]["reason"]
