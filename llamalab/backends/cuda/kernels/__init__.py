"""The code that runs on the GPU.

A kernel is a function that thousands of threads run at once. They come in *blocks*, whose threads can share
memory and wait for each other, and the blocks make up a *grid*. A thread finds its own piece of the work
from `cuda.threadIdx` and `cuda.blockIdx`.

The fast kernels are made by functions marked `@specialised`. A model's sizes are their arguments, and so are
constants to the compiler, which then unrolls the loops and keeps small arrays in registers.
"""
