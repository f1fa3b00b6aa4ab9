"""What the kernels know about the processor: which instructions it has, and how wide its vectors are."""

from numba.core.registry import cpu_target

TARGET = cpu_target.target_context.codegen().magic_tuple()  # (system, processor, features)
_FEATURES = set(TARGET[2].split(","))
IS_ARM = TARGET[0].startswith(("aarch64", "arm64"))
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = {"+avx512f", "+avx512bw"} <= _FEATURES
# Dot products of bytes. LLVM may list no features for Apple's chips, which all have `sdot`.
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES
HAS_SDOT = IS_ARM and ("+dotprod" in _FEATURES or TARGET[1].startswith("apple-m"))
# Zen 2 can multiply one vector of integers in a cycle, but add three.
HAS_ONE_MULTIPLIER = HAS_AVX2 and TARGET[1] == "znver2"
# Without this instruction, LLVM would call a library function that Numba lacks, and the process would die.
CONVERTS_HALVES = IS_ARM or {"+avx", "+f16c"} <= _FEATURES
_HAS_32_REGISTERS = HAS_AVX512 or IS_ARM  # the others have 16

# For quantised weights. Each 32-bit lane of a vector register works on one row of the matrix.
ROWS = 16 if HAS_AVX512 else 8 if HAS_AVX2 else 4
GEMM_VECTORS = 4 if _HAS_32_REGISTERS else 2  # the GEMM's microkernel takes this many vectors of rows

# For floats.
LANES = 16 if HAS_AVX512 else 8  # of an accumulator
# The tokens in a panel. Six vectors of this width, and a few more, must fit in the registers.
PANEL = 64 if HAS_AVX512 else 16 if IS_ARM or "+avx" in _FEATURES else 8
DOT_ROWS = 4 if _HAS_32_REGISTERS else 2  # the rows of weights that are multiplied by four tokens at a time
# Whether floats stream faster by way of the second-level cache. They do on Zen 4, and not on Zen 3 or a Xeon.
# Only AMD has SSE4a.
STREAMS_THROUGH_L2 = HAS_AVX512 and "+sse4a" in _FEATURES
