"""From float32 weights to a small file. Read it in this order:

recipes.py      which type each tensor gets in Q4_0, Q4_K_M and the like
grids.py        the levels that each group of weights is rounded to; files/packing.py lays out the bits
gptq.py         rounding a matrix against its real inputs, so that its errors cancel
calibration.py  one forward pass over a text, which rounds each matrix as it comes to it
"""
