"""Whole runs on the sandbox, with a `storage` section."""

import json
import sys

import pytest

from tests.support.project import Project
from tests.support.s3 import KEYS, ROLE

SECRET = "hf_never-in-the-store"
FILL = 'head -c 3000000 /dev/zero > "$SLURM_CI_OUTPUT/model.pt"; echo ok > "$SLURM_CI_OUTPUT/a.txt"'

# Stands where `aws ssm start-session` would: it connects only if the store accepts its keys.
PROXY = """
import os, select, socket, sys, boto3
boto3.client("s3", endpoint_url=sys.argv[3]).list_buckets()
link = socket.create_connection((sys.argv[1], int(sys.argv[2]))).detach()
while True:
    for source in select.select([0, link], [], [])[0]:
        data = os.read(source, 65536) or sys.exit()
        os.write(link if source == 0 else 1, data)
"""


@pytest.fixture
def project(tmp_path, sandbox):
    return Project(tmp_path, sandbox)


def test_a_run_stores_its_results_but_no_secret(project, s3):
    leak = f'{FILL}; echo "$HF_TOKEN" | tee -a "$SLURM_CI_OUTPUT"/*; exit 1'
    jobs = {"gpt": {"run": f"{FILL}; env"}, "leaky": {"run": leak, "secrets": ["HF_TOKEN"]}}
    ran = project.run(jobs, storage=s3.config | {"large": "1M"}, env=KEYS | {"HF_TOKEN": SECRET})
    assert (ran.status, ran.verdicts) == (1, {"gpt": "passed", "leaky": "failed"})
    assert s3.read("/artifacts/gpt/model.pt") == bytes(3_000_000)
    assert s3.read("/artifacts/leaky/a.txt") == b"ok\n" + b"*" * len(SECRET) + b"\n"
    assert "artifacts/leaky/model.pt is withheld" in ran.output
    assert [path.name for path in (ran.out / "artifacts/gpt").iterdir()] == ["a.txt"]
    assert json.loads(s3.read("/result.json")) == ran.result
    assert b"artifacts/gpt/model.pt" in s3.read("/jobs/gpt.html")
    assert ran.result["url"] in ran.output.replace("\n", "")
    stored = b"".join(map(s3.read, s3.objects()))
    assert SECRET.encode() not in stored and KEYS["AWS_SECRET_ACCESS_KEY"].encode() not in stored
    assert "Amz-" not in ran.output and s3.unfinished() == []


def test_a_broken_store_costs_only_the_links(project, s3):
    storage = s3.config | {"url": "s3://no-such-bucket", "large": "1M"}
    ran = project.run({"gpt": {"run": FILL}}, storage=storage, env=KEYS)
    assert (ran.status, ran.result["url"]) == (0, None)
    assert (ran.out / "artifacts/gpt/model.pt").stat().st_size == 3_000_000
    assert "only on the runner" in ran.output and "only on" in (ran.out / "summary.md").read_text()


def test_the_role_serves_the_proxy_without_storage_and_never_a_job(project, minio):
    project.write({"proxy.py": PROXY})
    proxy = f"{sys.executable} {project.path}/proxy.py %h %p {minio.endpoint}"
    env = {"SLURM_CI_AWS_ROLE": ROLE, "SLURM_CI_AWS_REGION": "us-east-1"}
    env |= minio.id_token | {"AWS_ENDPOINT_URL_STS": minio.endpoint}
    jobs = {where: {"where": where, "run": "env"} for where in ("login", "runner")}
    ran = project.run(jobs, cluster={"proxy-command": proxy}, env=env)
    assert ran.status == 0
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "ACTIONS_ID_TOKEN"):
        assert name not in ran.log("login") + ran.log("runner")
