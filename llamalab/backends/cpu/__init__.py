"""The Numba backend: the operations of reference.py, compiled, on vectors and threads.

Read it in this order:

    kernels.py     the small operations, as plain loops; rows.py has their inner ones
    decoders.py    one block decoder for each weight format; sinks.py takes what they find
    matmul.py      one token (bound by memory), a few, and many (bound by arithmetic); with tiles.py
    caches.py      how a row finds its cache
    attention.py   fused attention for one token; panel_attention.py has it for many
    experts.py     a router's choices
    deltanet.py    a recurrent state
    scores.py      from logits to the log-probabilities of a text
    scale_search.py  the scales of weights that are being quantised
    lowering.py    which kernels, with which arguments, carry out each recorded call; with jobs.py
    replay.py      those jobs as a table; pool.py has the threads that walk through it
    backend.py     record once, replay for every token
    compiling.py   from a Python function to an address that can be called
    simd.py        vectors, written as LLVM IR; with memory.py and conversions.py
    hardware.py    the widths that suit this processor
"""
