"""What runs inside a job's own processes, to record what failed and which code ran.

`install` copies these files into a folder of the job's. Each then runs on its own, on whatever
Python or bash the job uses, and must never change what the job does.
"""
