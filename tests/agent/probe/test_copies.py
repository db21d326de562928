"""Did the job run the commit's code, or another version of it?"""

import json
import re

import pytest

from tests.support.probed import Probed, write

TRAIN = "import mypkg\nfrom helpers import greet\nprint(greet(), mypkg.VALUE, 'of this commit')\n"
TREE = {
    "train.py": TRAIN,
    "helpers.py": "def greet():\n    return 'hello there'\n",
    "utils.py": "def split_batches(rows):\n    return rows[::2]\n",
    "mypkg/__init__.py": "VALUE = 2\n",
    "src/laid/__init__.py": "",
    "src/laid/core.py": "RATE = 2\n",
    "tools/single.py": "def measure():\n    return 2\n",
    "datasets/__init__.py": "from . import corpus\n",
    "datasets/corpus.py": "",
    "launch.sh": "#!/bin/bash\necho launching the new way\n",
}
ELSEWHERE = {
    "checkout/train.py": TRAIN.replace("this commit", "last week"),
    "checkout/helpers.py": TREE["helpers.py"],
    "checkout/mypkg/__init__.py": "VALUE = 2\n",
    "checkout/launch.sh": "#!/bin/bash\necho launching the old way\n",
    "lone/train.py": "print(1)\n",
    "same/train.py": TRAIN,
    "same/helpers.py": TREE["helpers.py"],
    "same/mypkg/__init__.py": "VALUE = 2\n",
    "env/site-packages/mypkg/__init__.py": "VALUE = 1\n",
    "env/site-packages/laid/__init__.py": "",
    "env/site-packages/laid/core.py": "RATE = 1\n",
    "env/site-packages/single.py": "def measure():\n    return 1\n",
    "env/site-packages/datasets/__init__.py": "from . import arrow, builder\n",
    "env/site-packages/datasets/arrow.py": "",
    "env/site-packages/datasets/builder.py": "",
    "other/tool.py": "import utils\n",
    "other/utils.py": "def format_table(rows):\n    return str(rows)\n",
    "bare/utils.py": "NAME = 'theirs'\n",
    "project/train.py": "import network\nprint('another project')\n",
    "project/network.py": "",
}
INSTALLED = "export PYTHONPATH={x}/env/site-packages\n"
STALE = {
    "cd {x}/checkout\npython train.py": ("checkout/train.py", "train.py"),
    "python {x}/checkout/train.py": ("checkout/train.py", "train.py"),
    "cd {x}/lone && python train.py": ("lone/train.py", "train.py"),
    "BASE={x}\ncd $BASE/checkout\npython train.py": ("checkout/train.py", "train.py"),
    "BASE={x}\npython $BASE/checkout/train.py": ("checkout/train.py", "train.py"),
    "cd {x}/checkout\npython -m train": ("checkout/train.py", "train.py"),
    "cd {x}/checkout\nbash launch.sh": ("checkout/launch.sh", "launch.sh"),
    "cp -r {x}/checkout w\ncd w\npython train.py": ("train.py", "train.py"),
    "ln -sfn {x}/checkout link\npushd $PWD/link\npython -m train": ("train.py", "train.py"),
    "P=$(which python)\nPYTHONPATH={x}/env/site-packages $P -c 'import single'": (
        "single",
        "tools",
    ),
    "python -m zipfile -c old.zip {x}/env/site-packages/laid\n"
    "PYTHONPATH=old.zip python -c 'import laid.core'": ("laid/core.py", "src/laid/core.py"),
    "source {x}/checkout/launch.sh": ("checkout/launch.sh", "launch.sh"),
    INSTALLED + "python -c 'import laid.core'": ("laid/core.py", "src/laid/core.py"),
    INSTALLED + "python -c 'import single'": ("single.py", "tools/single.py"),
    INSTALLED + "cd tools\npython -c 'import mypkg, os; os._exit(0)'": ("mypkg/", "mypkg/"),
    "PYTHONPATH={x}/env/site-packages python -c 'import laid.core'": ("core.py", "src/laid/"),
}
FINE = [
    "python train.py",
    "cd {x}/same\npython train.py",
    "python {x}/other/tool.py",
    "cd tools\nPYTHONPATH={x}/bare python -c 'import utils'",
    "python {x}/project/train.py",
    INSTALLED + "python train.py",
    INSTALLED + "cd tools\npython -c 'import datasets'",
    "cp -r . {x}/copy\ncd {x}/copy\npython train.py\n./launch.sh",
    "echo 'print(2)' >>train.py\npython train.py",
]


@pytest.fixture
def job(tmp_path):
    write(tmp_path / "x", ELSEWHERE)
    return Probed(tmp_path, TREE)


def stale(job, script, shell="bash", **settings):
    job.env["SLURM_SUBMIT_DIR"] = str(job.tree)
    done = job.run(script.replace("{x}", str(job.folder / "x")), shell, **settings)
    assert done.returncode == 0, done.stderr
    return done.evidence.get("stale")


@pytest.mark.parametrize("script", list(STALE))
def test_another_version_is_named_with_both_paths_and_its_patch_mends_it(job, script):
    reason = stale(job, script)
    used, own = STALE[script]
    assert re.search(f"{job.folder}/\\S*{used}.* this commit's {own}", reason)
    find, replace = re.search(r'find: (".*"), replace: (".*")}', reason).groups()
    script = script.replace("{x}", str(job.folder / "x"))
    assert json.loads(find) in script
    assert stale(job, script.replace(json.loads(find), json.loads(replace))) is None


def test_it_is_seen_under_dash_too(job):
    assert stale(job, INSTALLED + "python -c 'import laid.core'", "dash")


@pytest.mark.parametrize("script", FINE)
def test_an_identical_copy_or_a_likeness_of_names_is_fine(job, script):
    assert stale(job, script) is None


def test_external_names_a_folder_or_a_package(job):
    script = INSTALLED + "python -c 'import laid.core'"
    assert stale(job, script, external=["laid"]) is None
    assert stale(job, script, external=[str(job.folder / "x/env")]) is None
    assert stale(job, script, external=["lai", str(job.folder / "x/en")])
