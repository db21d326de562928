"""The workload's Python. It raises if its two arguments are the same."""

import sys

if sys.argv[1] == sys.argv[2]:
    raise RuntimeError("the loss is not finite")
