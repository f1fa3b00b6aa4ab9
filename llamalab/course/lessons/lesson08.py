"""Lesson 08, Stretching RoPE: Llama 3.1's three bands, and reading its settings back from a GGUF tensor."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from llamalab import rope
from llamalab.course.exercise import Exercise

WHOLE_FACTOR = "You rounded the factor. It need not be a whole number."


def llama3_bands(
    frequencies: np.ndarray, factor: float, low: float, high: float, original: int
) -> np.ndarray:
    turns = original * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)  # 1 if kept, 0 if slowed
    return kept * frequencies + (1 - kept) * frequencies / factor


def _band_cases() -> Iterator[tuple[np.ndarray, float, float, float, int]]:
    yield 2 * np.pi / np.array([10, 50, 200]), 8, 1, 4, 100
    yield rope.frequencies(64, 500_000), 32, 1, 4, 8192
    yield rope.frequencies(128, 10_000), 4, 2, 16, 4096
    yield 2 * np.pi / np.array([32, 128]), 8, 1, 4, 128  # exactly `high` turns, and exactly `low`
    yield 2 * np.pi / np.array([10, 50, 200]), 2.5, 1.5, 4.5, 100  # the settings need not be whole


def _banded(
    share: Callable[..., np.ndarray], blend: Callable[..., np.ndarray] | None = None
) -> Callable[..., np.ndarray]:
    """An answer with its own idea of the share that is kept, or of how to blend by it."""

    def answer(frequencies: np.ndarray, factor: float, low: float, high: float, original: int) -> np.ndarray:
        kept = share(original * frequencies / (2 * np.pi), low, high)
        return frequencies * (blend(kept, factor) if blend else kept + (1 - kept) / factor)

    return answer


def _share(turns: np.ndarray, low: float, high: float) -> np.ndarray:
    return np.clip((turns - low) / (high - low), 0, 1)


LLAMA3_BANDS = Exercise(
    solution=llama3_bands,
    starter='''
def llama3_bands(frequencies, factor, low, high, original):
    """Return the new frequencies, of shape (pairs,) like the old ones.

    `low` and `high` are numbers of turns, and `original` is the trained length.
    """
    raise NotImplementedError
''',
    hints=[
        "First count each pair's turns: `original` divided by its wavelength, `2 * np.pi / frequencies`.",
        "No `if` is needed. Clip `kept` to between 0 and 1, and the blend gives all three bands.",
    ],
    cases=_band_cases,
    mistakes={
        _banded(lambda turns, low, high: 1 - _share(turns, low, high)): (
            "You slowed the fast pairs and kept the slow ones. A pair with many turns should be kept."
        ),
        _banded(lambda turns, low, high: (turns - low) / (high - low)): (
            "You also blended the pairs outside the middle band. Clip `kept` to between 0 and 1."
        ),
        _banded(lambda turns, low, high: _share(2 * np.pi * turns, low, high)): (
            "You counted radians, not turns. One turn is 2π radians."
        ),
        _banded(lambda turns, low, high: _share(2 * turns, low, high)): (
            "You counted half turns. One turn is 2π radians, not π."
        ),
        lambda frequencies, factor, *rest: llama3_bands(frequencies, int(factor), *rest): WHOLE_FACTOR,
        _banded(lambda turns, low, high: _share(turns, 1, 4)): (
            "You used Llama's 1 and 4. Use the `low` and `high` that you are given."
        ),
        _banded(lambda turns, low, high: 1.0 * (turns > low)): (
            "You left the middle band unchanged. Between `low` and `high` turns, blend the two frequencies."
        ),
        _banded(
            lambda turns, low, high: np.where(
                (low < turns) & (turns < high), 1 - _share(turns, low, high), turns >= high
            )
        ): ("The outer bands are right, but the blend is reversed. `kept` multiplies the old frequency."),
        _banded(_share, lambda kept, factor: 1 / (kept + (1 - kept) * factor)): (
            "You blended the divisors (or the wavelengths). Llama blends the frequencies."
        ),
        _banded(_share, lambda kept, factor: kept + (1 - kept) * factor): (
            "You multiplied by `factor`, which speeds a pair up. Divide by it."
        ),
        lambda frequencies, *rest: frequencies / llama3_bands(frequencies, *rest): (
            "These are the divisors. Return the new frequencies."
        ),
    },
    atol=0,  # the slowest frequencies are tiny, and they are the ones that matter
)


def recover_scaling(divisors: np.ndarray, frequencies: np.ndarray) -> tuple[float, float]:
    factor = divisors.max()  # the slowed pairs are divided by the whole factor
    is_blended = (divisors > 1) & (divisors < factor)
    pair = np.flatnonzero(is_blended)[0]  # any blended pair will do
    # Solve 1 / divisor = kept + (1 - kept) / factor for kept.
    kept = (factor / divisors[pair] - 1) / (factor - 1)
    turns = 1 + kept * (4 - 1)
    wavelength = 2 * np.pi / frequencies[pair]
    return float(factor), float(round(turns * wavelength))


def _tensor_cases() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    yield np.array([1, 2.4, 8]), 2 * np.pi / np.array([10, 50, 200])
    for size, theta, factor, original in [
        (128, 5e5, 8, 8192),
        (64, 5e5, 32, 8192),
        (96, 1e4, 6, 2048),
        (64, 1e4, 4, 16384),  # blended far from the middle of the head
        (64, 1e4, 2.25, 4096),  # the factor need not be whole
    ]:
        divisors = rope.Llama3(factor, 1, 4, original).divisors(size, theta)
        yield divisors.astype(np.float32), rope.frequencies(size, theta)


def _from_middle(length: Callable[..., float]) -> Callable[..., tuple[Any, float]]:
    """An answer with the right factor, and its own way from a blended pair to the original length."""

    def answer(divisors: np.ndarray, frequencies: np.ndarray) -> tuple[Any, float]:
        factor = divisors.max()
        pair = np.argmax(divisors > 1)
        return factor, length(divisors[pair], factor, 2 * np.pi / frequencies[pair])

    return answer


RECOVER_SCALING = Exercise(
    solution=recover_scaling,
    starter='''
def recover_scaling(divisors, frequencies):
    """Return (factor, original), given that low is 1 and high is 4.

    divisors: (pairs,), the tensor from the file
    frequencies: (pairs,), before scaling
    """
    raise NotImplementedError
''',
    hints=[
        "The slowed pairs are divided by the whole factor, so the factor is the largest divisor.",
        "Take one pair whose divisor lies strictly between 1 and the factor. For that pair, "
        "`1 / divisor = kept + (1 - kept) / factor`. Solve for `kept`.",
        "Then `turns = 1 + 3 * kept`, and the original length is `turns` times that pair's wavelength.",
    ],
    cases=_tensor_cases,
    mistakes={
        lambda d, f: d.max(): "That is the factor. Return the original length too: `(factor, original)`.",
        lambda d, f: recover_scaling(d, f)[::-1]: (
            "The numbers are right, but their order is wrong. Return `(factor, original)`."
        ),
        lambda d, f: (1 / d.max(), recover_scaling(d, f)[1]): (
            "You inverted the factor. The tensor holds divisors, so its largest value is the factor itself."
        ),
        lambda d, f: (d.max(), 2 * np.pi / f[np.argmax(d)]): (
            "The first slowed pair gives only an upper limit for the length. Use a blended pair."
        ),
        lambda d, f: (d.max(), recover_scaling(d, f)[1] / (2 * np.pi)): (
            "The length is 2π times too small. A wavelength is 2π / frequency."
        ),
        lambda d, f: (d.max(), recover_scaling(d, f)[1] - 1): (
            "The length is one too small. `int` cuts 99.999 down to 99: use `round`."
        ),
        lambda d, f: (int(d.max()), recover_scaling(d, f)[1]): WHOLE_FACTOR,
        _from_middle(lambda d, factor, wavelength: wavelength * (1 + 3 * (factor - d) / (factor - 1))): (
            "You assumed that the divisors were blended, but the frequencies were. Start from `1 / divisor`."
        ),
    },
    rtol=1e-3,
)

EXERCISES = [LLAMA3_BANDS, RECOVER_SCALING]
