"""All that the kernels know about the processor. Their code is the same for every one."""

from numba.core.registry import cpu_target

TARGET = cpu_target.target_context.codegen().magic_tuple()  # (system, processor, features)
_FEATURES = set(TARGET[2].split(","))
_HAS_AVX512 = "+avx512f" in _FEATURES
_IS_ARM = TARGET[0].startswith(("aarch64", "arm64"))
# Without this instruction, LLVM would call a library function that Numba lacks, and the process would die.
CONVERTS_HALVES = _IS_ARM or {"+avx", "+f16c"} <= _FEATURES
# x86 multiplies int16 and adds neighbours in one instruction, so at twice the rate of floats. Arm does not.
MULTIPLIES_PAIRS = not _IS_ARM
LANES = 16 if _HAS_AVX512 else 8  # of a running sum
# The tokens in a panel: six vectors of this width, and a few more, must fit in the registers.
PANEL = 64 if _HAS_AVX512 else 16 if _IS_ARM or "+avx" in _FEATURES else 8
# The rows of weights that meet four tokens at a time. Their sums, too, must fit in the registers.
DOT_ROWS = 4 if _HAS_AVX512 or _IS_ARM else 2
# Whether plain floats stream faster by way of the second-level cache. They do on Zen 4, and not on Zen 3 or
# a Xeon. Only AMD has SSE4a.
STREAMS_THROUGH_L2 = _HAS_AVX512 and "+sse4a" in _FEATURES
