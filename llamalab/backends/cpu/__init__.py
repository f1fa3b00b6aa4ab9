"""The Numba backend: the operations of reference.py, compiled, on vectors and threads.

Read it in this order:

    kernels.py     the small operations, as plain loops
    decoders.py    one block decoder for each weight format
    matmul.py      one token (bound by memory), and many tokens (bound by arithmetic)
    attention.py   the same two cases for attention
    lowering.py    which kernel, with which arguments, carries out each recorded call
    replay.py      the threads that walk through those jobs
    backend.py     record once, replay for every token
    compiling.py   from a Python function to an address that can be called
    simd.py        all that touches the hardware
"""
