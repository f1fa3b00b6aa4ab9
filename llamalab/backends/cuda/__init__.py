"""The model on an NVIDIA GPU, in Numba CUDA kernels of our own. A good order to read them in:

ladder.py        one matrix times one vector, three ways, each faster than the last
kernels/         plain.py has every operation, simply. The fast ones are matvec.py and attention.py for
                 one token, matmul.py and flash.py for many, and sampling.py
hardware.py      the GPU instructions that Numba lacks, each beside its meaning in plain Python
memory.py        arrays and weights on the card
fusion.py        from the recorded forward pass to a few fused calls
launches.py      from a call to kernels and their grids
program.py       all the launches as one CUDA graph
backend.py       what the model sees
device.py        the driver; compiler.py feeds it, and simulator.py stands in for both

Importing this package loads none of them: availability.py first finds out whether they can work.
"""
