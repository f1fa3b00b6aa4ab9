"""The lessons' exercises. `lesson07.py` has lesson 07's, in `EXERCISES`."""
