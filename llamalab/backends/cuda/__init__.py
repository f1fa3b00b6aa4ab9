"""The model on an NVIDIA GPU, in Numba CUDA kernels of our own. A good order to read them in:

ladder.py        one matrix times one vector, three ways, each faster than the last
kernels/         plain.py has the operations, simply. The fast ones are matvec.py (GEMV) for one token,
                 skinny.py and attention.py for a few, matmul.py (GEMM) and flash.py for many, and sampling.py
                 and scores.py for the logits. formats.py dequantises each weight type, halves.py rounds
                 numbers for the tensor cores, and tensor_cores.py multiplies them
hardware.py      the GPU instructions that Numba lacks, each beside its meaning in plain Python
memory.py        arrays and weights on the card; planes.py lays out a matrix
launches.py      from an operation to kernels and their grids; stepper.py runs them one at a time
fusion.py        from the recorded forward pass to a few fused calls, whose kernels fused_launches.py chooses
tuning.py        the sizes of blocks and tiles
program.py       the launches as CUDA graphs; padding.py lets them serve steps of many sizes
backend.py       what the model sees; with picker.py and scorer.py
device.py        the driver; compiler.py feeds it, and simulator.py stands in for both

Importing this package loads none of them: availability.py first finds out whether they can work.
"""
