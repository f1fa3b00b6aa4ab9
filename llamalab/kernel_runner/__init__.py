"""Run a learner's kernel on the GPU or, where there is none, in Numba's simulator.

It runs in a process of its own, for two reasons. The simulator can only be chosen before Numba is imported.
And one stray write on a GPU makes every later CUDA call of that process fail, the model's included.
"""
