"""`llamalab grade`: run a learner's notebook in a sandbox, and judge its answers outside it.

`grades.py` reads a notebook and gives it a grade. `unattended.py` starts a process for it within the limits,
in the sandbox of `sandbox.py`. `runner.py` is the program in there, and `examiner.py` talks to it from
outside. It sends in cells and test cases (`trials.py`), and gets back only data (`messages.py`).
"""
