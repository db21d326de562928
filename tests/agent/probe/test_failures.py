"""Scripts that exit 0, under real bash and dash: which of them hid a failure?"""

import pytest

from tests.support.probed import Probed

MONITOR = "python monitor.py & pid=$!\nuntil [ -e up ]; do sleep 0.05; done\n"
FILES = {
    "inner.sh": "#!/bin/bash\npython boom.py\necho inner\n",
    "last.sh": "#!/bin/bash\necho inner\npython boom.py\n",
    "piped.sh": "#!/bin/bash\n./program | tee log\n",
    "lib.sh": "train() {\n  ./program\n  echo trained\n}\n",
    "caught.py": "import sys\ntry:\n    sys.exit(2)\nexcept SystemExit:\n    pass\n",
    "tries.py": "import os, sys\nok = os.path.exists('tried')\nopen('tried', 'w')\n"
    "sys.exit(not ok)\n",
    "many.py": "while True:\n    print('line')\n",
    "calls.py": "import subprocess\nassert subprocess.call(['python', 'boom.py'])\n"
    "assert subprocess.call(['bash', 'last.sh'])\n",
    "hard.py": "import os\nos._exit(0)\n",
    "polite.py": "import signal, sys, time\nsignal.signal(15, lambda *_: sys.exit(1))\n"
    "open('up', 'w').close()\ntime.sleep(60)\n",
}

# Each script, and what the reason must say.
PYTHON_FAILS = {
    "python boom.py\necho END": "`python boom.py` (job.sh, line 2) failed with exit code 1 (Val",
    "echo a\npython boom.py >log 2>&1; echo END": "line 3",
    "python segv.py\necho END": "`python segv.py` (job.sh, line 2) was killed",
    "python exit3.py\necho END": "exit code 3",
    "set -e; python boom.py 2>&1 | tee log": "`python boom.py 2>&1`",
    "python exit3.py | tee log\necho END": "exit code 3",
    "python boom.py & python boom.py & wait": "python boom.py",
    "python ok.py & python exit3.py &\nwait\necho END": "python exit3.py",
    "python segv.py &\nwait": "python segv.py",
    "python segv.py 2>&1 | tee log &\nwait": "python segv.py",
    "python boom.py & pid=$!\nwait $pid\necho END": "python boom.py",
    "cd . && python boom.py && echo ok\necho END": "python boom.py",
    "python \\\n  boom.py \\\n  --lr 1\necho END": "`python boom.py --lr 1` (job.sh, line 2)",
    "for i in 1 2; do python boom.py; done\necho END": "python boom.py",
    "for i in 1 2 3; do python boom.py && break; done\necho END": "",
    "if true; then\n  python boom.py\nfi\necho END": "line 3",
    "f() {\n  python boom.py\n  echo done\n}\nf || exit 1": "line 3",
    "f() { python boom.py | tee log; }\nf\necho END": "python boom.py",
    "main() { python boom.py; }\nmain 2>&1 | tee log": "python boom.py",
    "(python boom.py)\necho END": "python boom.py",
    "(cd . && python boom.py) | tee log": "python boom.py",
    "{ python boom.py; echo x; } >log": "python boom.py",
    "python boom.py | tee log || exit 1": "python boom.py",
    "if python boom.py | tee log; then echo ok; else exit 1; fi": "python boom.py",
    "python boom.py | tee log\necho $?": "python boom.py",
    'CMD="python boom.py"\n$CMD\necho END': "`$CMD`",
    'CMD="python boom.py"\neval "$CMD | tee log"\necho END': "eval",
    "x=$(python boom.py)\necho END": "python boom.py",
    "A=1 timeout 60 python boom.py\necho END": "python boom.py",
    "bash inner.sh": "(inner.sh, line 2)",
    "bash -c 'python boom.py; echo x'": "python boom.py",
    "sh -c 'python boom.py; echo x'": "python boom.py",
    "python boom.py || true\npython exit3.py\necho END": "line 3",
    "export PYTHONPATH=/nowhere\npython boom.py | cat": "python boom.py",
    "trap 'echo bye' EXIT\npython boom.py | tee log": "python boom.py",
    "python boom.py\nexit 0": "python boom.py",
    MONITOR + "python boom.py &\nwait $!\nkill $pid": "python boom.py",
}
OTHERS_FAIL = {
    "./program\ndate": "`./program` (job.sh, line 2) failed with exit code 1",
    "no-such-program --flag\ndate": "`no-such-program --flag` (job.sh, line 2) was not found",
    "./program | tee log": "./program",
    "./program 2>&1 | grep -v noise | tee log\ndate": "./program",
    "./program | while read -r line; do echo $line; done\ndate": "./program",
    "./program > >(tee log)\ndate": "./program",
    "./program & sleep 0 & wait": "./program",
    "trap 'echo usr1' USR1\n./program &\nwait": "./program",
    "./program & a=$!; true & b=$!\nwait $a $b": "./program",
    "( ./program ) & ( true ) &\nwait": "./program",
    "./program &\nwhile kill -0 $! 2>/dev/null; do sleep 0.05; done": "./program",
    "( cd . && ./program )\ndate": "./program",
    "if [ -d . ]; then ( ./program ); fi\ndate": "./program",
    "./program\n( echo next )\ndate": "./program",
    "{ ./program; } 2>&1 | tee log": "./program",
    "f() { ./program; }\nf | tee log": "./program",
    "f() {\n ./program | tee log\n}\nf\ndate": "./program",
    "f() { ./program || return 1; }\nf\ndate": "./program",
    "( ./program || exit 1; echo ok )\ndate": "./program",
    "source lib.sh\ntrain": "(lib.sh, line 2)",
    "./last.sh\ndate": "last.sh",
    "./piped.sh": "(piped.sh, line 2)",
    "bash -c './program | tee log'": "./program",
    "find . -name boom.py -exec python {} \\;": "ValueError",
    "( cd /nowhere || exit 1; python ok.py ) | tee log": "`( cd /nowhere",
    "a=1\nb=2\n( ./program )\nc=3\nd=4": "./program",
    "a=1\necho a | ./program | read x\nb=2\nc=3": "./program",
    "PYTHONPATH=a ./program\ndate": "./program",
    "bash <<EOF\necho a\npython boom.py\necho b\nEOF": "(a here-document, line 2)",
    "t=$(mktemp)\nprintf './program\\ndate\\n' >$t\nbash $t\nrm $t": "`./program`",
    "for i in $(seq 300); do mkdir . 2>&-; done\n./program\ndate": "./program",
    "mkdir . && python ok.py\necho END": "`mkdir .`",
    "{ python ok.py; } >nowhere/log\necho END": "line 2",
    "date\nwhile read -r x; do\n python ok.py\ndone <nothing\necho END": "line 3",
    'retry() { for i in 1 2; do "$@" && return; done; }\nretry ./program\ndate': "line 2",
    "timeout 0.2 python monitor.py &\nwait": "exit code 124",
    "cd /nowhere && python ok.py\necho END": "`cd /nowhere`",
    "python missing.py\necho END": "exit code 2",
    "timeout 0.2 python monitor.py\necho END": "exit code 124",
    'run() { "$@"; }\nrun ./program\ndate': "line 2",
    "set -x\ntrap 'echo err' ERR\n./program\ndate": "./program",
    "trap 'echo debug' DEBUG\npython boom.py\ndate": "python boom.py",
    "set -e\nf() { ./program; echo on; }\nif f; then date; fi": "./program",
    "IFS=\n./program | cat": "./program",
    "eval './program'\ndate": "eval",
    "./program || ./program\ndate": "./program",
}
HEALTHY = [
    "python ok.py\necho END",
    "python -c 'import nothing' || echo installing\npython ok.py",
    "python boom.py || true",
    "python boom.py | tee log || true",
    "python boom.py ||\n  echo failed\ndate",
    "if python boom.py; then echo a; fi\ndate",
    "if ! python boom.py; then echo a; fi\ndate",
    "if false; then :; elif python boom.py; then :; fi\ndate",
    "if python boom.py | grep -q x; then echo a; fi\ndate",
    "! python boom.py\ndate",
    "until python tries.py; do echo again; done",
    "while python boom.py; do :; done\ndate",
    "for i in 1 2 3; do python tries.py && break; done\ndate",
    "python boom.py && echo a || echo b\ndate",
    "python -c 'import nothing' && HAVE=1\ndate",
    "python boom.py\nrc=$?\ndate",
    'python boom.py; echo "status $?"',
    "python boom.py\nif [ $? -ne 0 ]; then echo failed; fi",
    "python boom.py\ncase $? in 1) echo one ;; esac",
    "check() { [ $? = 0 ] || echo failed; }\npython boom.py\ncheck",
    "f() { python boom.py; }\nf || echo failed",
    "f() { python boom.py; }\nf\nrc=$?",
    "f() { python boom.py; echo x; }\nf || true",
    "if true; then python boom.py; fi\nrc=$?",
    "(python boom.py) || echo failed",
    "{ python boom.py; } || echo failed",
    "x=$(python boom.py) || x=default",
    "x=$(python boom.py || echo default)",
    'echo "version: $(python boom.py)"',
    "bash last.sh || echo failed",
    "bash inner.sh || true",
    "sh -c 'python boom.py || true'",
    "python boom.py & pid=$!\nwait $pid || echo failed",
    "python caught.py\npython hard.py\npython calls.py\ndate",
    "mkdir .\ngrep nothing ok.py\nyes | head -1\nnvidia-smi\nls nothing\nrm nothing\ndate",
    "module load cuda\nconda activate x\nsource nothing\ncd nowhere\npython ok.py",
    "which nothing\ndiff ok.py boom.py\n/bin/false\ntar xf nothing\npkill -x nothing\ndate",
    "nvcc --version\npython -m pip show nothing\ndate",
    "version=$(python -c 'import nothing' 2>/dev/null)\ndate",
    "python many.py | head -1\ndate",
    "[ -e nothing ] && python boom.py\ndate",
    "grep nothing ok.py\npython ok.py | cat",
    "grep nothing ok.py\npython ok.py $(false)\ndate",
    "python ok.py\n(grep nothing ok.py)\ndate",
    "python ok.py\n(false) | cat\ndate",
    "python ok.py | grep nothing\ndate",
    "f() { python ok.py; false; }\nfalse\nf | cat\nf\ndate",
    "false\npython ok.py | while read -r x; do echo $x; done\ndate",
    "false\npython ok.py &\nwait",
    "( [ -e nothing ] && ./program )\ndate",
    "M=mkdir\n$M .\ndate",
    "trap 'grep nothing ok.py; true' EXIT\npython ok.py",
    MONITOR + "kill $pid\nwait $pid\ndate",
    MONITOR + "kill -9 $pid\nwait\ndate",
    MONITOR + "trap 'kill $pid; wait' EXIT",
    MONITOR.replace("monitor", "polite") + "python ok.py\nkill $pid\nwait",
    MONITOR.replace("monitor.py", "monitor.py >/dev/null 2>&1")
    + "( sleep 3; kill $pid ) >&- 2>&- &",
]
HEALTHY_IN_BASH = [
    "python boom.py | tee log\nrc=${PIPESTATUS[0]}",
    "set -o pipefail\npython boom.py | tee log || echo failed",
    "set -o pipefail\nif python boom.py | tee log; then :; fi",
    'run() { "$@"; }\nrun mkdir .\ndate',
    "( set -e; ./program; echo not reached )\nrc=$?",
    'retry() { for i in 1 2; do "$@" && return 0; done; return 1; }\nretry python tries.py',
    "timeout -s INT 1 python monitor.py &\nwhile kill -0 $! 2>&-; do sleep 0.1; done",
    MONITOR.replace(" &", " | tee log &") + "pkill -P $$\nsleep 0.5",
    "python ok.py | grep nothing | cat &\npython ok.py | tee /nowhere/log &\nwait",
    "false\n{ python ok.py; } >log\nfalse\nif false; then\n./program\nfi >log\ndate",
    MONITOR.replace(" &", " | tee log &") + "kill %1\nwait",
    "! python ok.py\nwhile read -r x; do ./program; done </dev/null\ndate",
    "bash <<'EOF'\npython boom.py || true\ndate\nEOF",
    "./program &\nwait -n || echo failed",
    "CMD='python boom.py || true'\neval \"$CMD\"\ndate",
    'eval "$(echo false)"\ndate',
    "exec > >(cat)\npython ok.py &\nwait $!\ndate",
    "trap 'echo debug' DEBUG\npython boom.py || true",
    MONITOR + "kill %1\nwait\ndate",
    MONITOR + "kill $(jobs -p)\nwait\ndate",
    MONITOR + "pkill -P $$ python\nwait\ndate",
]


def failure(tmp_path, script, shell):
    done = Probed(tmp_path, FILES).run(script, shell)
    assert done.returncode == 0, done.stderr
    return done.evidence.get("failure")


@pytest.mark.parametrize("script", [*PYTHON_FAILS, *OTHERS_FAIL])
def test_a_failure_that_bash_hides_is_named_with_its_line(tmp_path, script):
    assert {**PYTHON_FAILS, **OTHERS_FAIL}[script] in failure(tmp_path, script, "bash")


@pytest.mark.parametrize("script", [s for s in PYTHON_FAILS if "&& break" not in s])
def test_a_python_failure_that_dash_hides_is_named_too(tmp_path, script):
    assert PYTHON_FAILS[script] in failure(tmp_path, script, "dash")


@pytest.mark.parametrize("script", HEALTHY + HEALTHY_IN_BASH)
def test_a_failure_that_bash_deals_with_or_expects_is_none(tmp_path, script):
    assert failure(tmp_path, script, "bash") is None


@pytest.mark.parametrize("script", HEALTHY)
def test_a_failure_that_dash_deals_with_or_expects_is_none(tmp_path, script):
    assert failure(tmp_path, script, "dash") is None


def test_a_training_script_whose_failure_is_let_pass_passes_with_a_warning(tmp_path):
    evidence = Probed(tmp_path).run('python boom.py\necho "exit code $?"').evidence
    assert evidence["failure"] is None
    assert "`python boom.py` (job.sh, line 2) failed" in evidence["warnings"][0]
