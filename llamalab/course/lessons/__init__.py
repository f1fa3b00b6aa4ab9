"""`lesson07.py` has lesson 07's `EXERCISES`, and the `TITLE` that grading knows it by."""
