"""Lesson 22, Calibrated quantisation: AWQ's scaling, one step of GPTQ, and an MXFP4 block."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab.course.exercise import Description, Exercise, Function
from llamalab.course.lessons.borrowing import refuse_borrowed
from llamalab.course.lessons.refusals import as_an_array
from llamalab.course.simulations import gptq_step


def scale_and_round(
    weights: np.ndarray, inputs: np.ndarray, alpha: float, quantise: "Function"
) -> np.ndarray:
    sizes = np.sqrt(np.mean(inputs**2, axis=0))  # (channels,)
    factors = sizes**alpha
    return quantise(weights * factors) / factors


def _round_rows(weights: np.ndarray, steps: int) -> np.ndarray:
    """Each row's largest weight sets its scale."""
    scales = np.abs(weights).max(axis=1, keepdims=True) / steps
    return np.round(weights / scales) * scales


def _round_matrix(weights: np.ndarray) -> np.ndarray:
    """One scale for the whole matrix, so rounding it row by row gives another result."""
    scale = np.abs(weights).max() / 7
    return np.round(weights / scale) * scale


def _scaling_cases() -> Iterator[tuple[np.ndarray, np.ndarray, float, Function]]:
    yield np.array([[7.0, 0.3]]), np.array([[1.0, 16.0], [-1.0, 16.0]]), 0.5, np.round
    # Epsilons of all the usual sizes give the same wrong result here, so one hint serves them all.
    yield np.array([[1e8, 0.0]]), np.array([[1e-18, 1.0]]), 0.5, np.round
    random = np.random.default_rng(0)
    settings = [((3, 5), 7, 0.5, 7), ((4, 4), 4, 0.25, 3), ((2, 32), 9, 1.0, 7), ((3, 64), 5, 0.0, 3)]
    for shape, tokens, alpha, steps in settings:
        inputs = random.normal(size=(tokens, shape[1])) * np.geomspace(0.02, 20, shape[1])
        yield random.normal(size=shape), inputs, alpha, partial(_round_rows, steps=steps)
    yield random.normal(size=(3, 4)), random.normal(size=(5, 4)), 0.5, _round_matrix
    # Fixed levels show a mistake that multiplies every factor alike, which a scale would hide.
    yield random.normal(size=(2, 3)), random.normal(size=(8, 3)), 0.5, np.round
    yield np.array([[73.0, 0.3]]), np.array([[5e-5, 1.0]]), 0.25, np.round  # a tiny channel
    yield np.array([[7.3e9, 0.3]]), np.array([[1e-9, 1.0]]), 1.0, np.round  # for an epsilon in the division
    # Converting these weights to float32 makes no copy, so an answer might change them in place.
    yield np.array([[7, 0.3]], "f4"), np.array([[1, 16]], "f4"), 0.5, np.round


def _scaling_slipped(
    slip: str, weights: np.ndarray, inputs: np.ndarray, alpha: float, quantise: Function
) -> np.ndarray:
    squares = inputs**2
    wrong_sizes = {
        "no root": squares.mean(axis=0),
        "no mean": np.sqrt(squares.sum(axis=0)),
        "wrong count": np.sqrt(squares.sum(axis=0) / inputs.shape[1]),
        "one size": np.sqrt(squares.mean()),
        "mean magnitude": np.abs(inputs).mean(axis=0),
        "largest": np.abs(inputs).max(axis=0),
        "of weights": np.sqrt(np.mean(weights**2, axis=0)),
        "deviation": inputs.std(axis=0),
        "each token": np.sqrt(squares.mean(axis=1)),
        "epsilon": np.sqrt(squares.mean(axis=0)) + 1e-8,
        "normalised": np.sqrt(squares.mean(axis=0) / squares.mean(axis=0).max()),
    }
    sizes = wrong_sizes.get(slip, np.sqrt(squares.mean(axis=0)))
    wrong_factors = {
        "no alpha": sizes,
        "swapped": alpha**sizes,
        "product": sizes * alpha,
        "root": np.sqrt(sizes),
        "upside down": sizes**-alpha,
    }
    factors = wrong_factors.get(slip, sizes**alpha)
    if slip == "not divided":
        return quantise(weights * factors)
    if slip == "rounded twice":
        return quantise(quantise(weights * factors) / factors)
    if slip == "rounded first":
        return quantise(quantise(weights) * factors) / factors
    if slip == "flat rows":
        return np.array([quantise(row) for row in weights * factors]) / factors
    if slip == "row by row":
        return np.vstack([quantise(row[None]) for row in weights * factors]) / factors
    if slip == "whole numbers":
        return np.round(weights * factors) / factors
    return quantise(weights * factors) / factors


SCALE_AND_ROUND = Exercise(
    solution=scale_and_round,
    starter='''
def scale_and_round(weights, inputs, alpha, quantise):
    """weights: (rows, channels); inputs: (tokens, channels) -> (rows, channels)."""
    raise NotImplementedError
''',
    hints=[
        "You need one factor for each channel, so take the mean over the tokens: `axis=0`.",
        "The sizes are `np.sqrt(np.mean(inputs**2, axis=0))`, and the factors are `sizes**alpha`.",
        "Multiply the weights by the factors, call `quantise` on that, and divide by the factors.",
    ],
    cases=_scaling_cases,
    observe=as_an_array,
    mistakes={
        **{
            partial(_scaling_slipped, slip): hint
            for slip, hint in {
                "epsilon": "Do not add an epsilon or clip anything. A factor may be far below 1. "
                "The numbers below are extreme on purpose, so that even a tiny epsilon shows.",
                "not divided": "The columns are still enlarged. Divide by the factors after rounding.",
                "upside down": "You shrink the columns with large inputs. Multiply first, and divide last.",
                "rounded twice": "You round again after dividing. Call `quantise` only once.",
                "rounded first": "You round before multiplying too. Call `quantise` only once.",
                "no alpha": "Your power is wrong. Raise the sizes to the power `alpha`.",
                "swapped": "You raise `alpha` to the power of the sizes. The factors are `sizes**alpha`.",
                "product": "You multiply the sizes by `alpha`. The factors are `sizes**alpha`.",
                "of weights": "You take the sizes from `weights`. Take them from `inputs`.",
                "root": "Your power is always 0.5. Use `alpha`.",
                "no root": "Your sizes are mean squares. Take their square root.",
                "no mean": "Take the mean of the squares: divide their sum by the number of tokens.",
                "wrong count": "You divide by the number of channels. Divide by the number of tokens.",
                "one size": "You use one size for all the channels. Take one for each, with `axis=0`.",
                "mean magnitude": "Your sizes are means of absolute values. Use the root mean square.",
                "largest": "Your sizes are each channel's largest input. Use the root mean square.",
                "deviation": "`std` subtracts the mean, so a large constant input would count as small. "
                "Use the root mean square.",
                "each token": "You take a size for each token. Take one for each channel, with `axis=0`.",
                "normalised": "You divide the sizes by the largest one. That is harmless for Q4_0, but "
                "`quantise` may have fixed levels. Use the sizes as they are.",
                "row by row": "You round one row at a time. Give `quantise` the whole matrix.",
                "flat rows": "You pass single rows to `quantise`. Give it the whole matrix.",
                "whole numbers": "You round to whole numbers. Call `quantise`, which may use other levels.",
            }.items()
        },
        lambda weights, inputs, alpha, quantise: quantise(weights): (
            "This is plain rounding. Multiply by the factors before you call `quantise`."
        ),
        lambda weights, inputs, alpha, quantise: weights.copy(): (
            "The weights come back unrounded. Call `quantise` on the whole matrix, before you divide."
        ),
    },
)


def _step_cases() -> Iterator[tuple[np.ndarray, int, np.ndarray, np.ndarray]]:
    yield np.array([[2.0, 0.4, 1.0, 3.0]]), 1, np.array([0.0]), np.array([0.5, -1.0])
    random = np.random.default_rng(0)
    for shape, column in [
        ((3, 6), 0),
        ((3, 6), 2),
        ((2, 5), 3),
        ((4, 3), 2),
    ]:  # the last has nothing after it
        weights = random.normal(size=shape)
        rounded = np.round(weights[:, column] / 0.3) * 0.3
        yield weights, column, rounded, random.normal(size=shape[1] - column - 1)
    # The first row's weight is already on a level, so only the second row has an error.
    yield np.array([[1.0, 2.0], [0.25, 3.0]]), 0, np.array([1.0, 0.0]), np.array([0.5])
    yield np.array([[10.5, 20.0]]), 0, np.array([10.0]), np.array([2.0])  # a weight may be beyond -8 to 7
    yield np.array([[30.0, 2.0]]), 0, np.array([7.0]), np.array([0.5])  # clipping makes a large error
    yield np.array([[0.4, 1, 2, 3]]), 0, np.array([0.0]), np.array([0.5, 0, 0.5])  # a zero, and a repeat
    yield np.array([[0.4, 1.0]]), 0, np.array([0.0]), np.array([0.0])  # unrelated channels
    yield np.array([[0.4, 0.0]]), 0, np.array([0.0]), np.array([0.5])  # a weight of 0 moves too
    yield np.array([[1.0, 2.0]]), 0, np.array([1.0]), np.array([0.5])  # no error, but still a copy
    yield np.array([[0.25, 1]], "f4"), 0, np.array([0], "f4"), np.array([0.5], "f4")  # likewise in float32


def _as_a_copy(function: Function, weights: np.ndarray, *others: Any) -> Any:
    answer = as_an_array(function, weights, *others)
    return Description("`weights` itself, and not a copy") if answer is weights else answer


def _step_slipped(
    slip: str, weights: np.ndarray, column: int, rounded: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    if slip == "whole numbers":
        rounded = np.round(weights[:, column])
    errors = weights[:, column] - rounded
    wrong_errors = {
        "sign": -errors,
        "own error": weights[:, column] - np.round(weights[:, column]),
        "no error": 0 * errors,
        "absolute": np.abs(errors),
        "first error": np.full_like(errors, errors[0]),
        "one error": np.full_like(errors, errors.mean()),
    }
    changes = np.outer(wrong_errors.get(slip, errors), coefficients)
    if slip == "no outer product":
        changes = errors * coefficients
    if slip == "next only":
        changes[:, 1:] = 0
    result = weights.copy()
    if slip != "not rounded":
        result[:, column] = rounded
    if slip == "replaced":
        result[:, column + 1 :] = 0
    result[:, column + 1 :] += changes
    if slip == "float16":
        return result.astype(np.float16)
    return result[:, column + 1 :] if slip == "later only" else result


GPTQ_STEP = Exercise(
    solution=gptq_step,
    starter='''
def gptq_step(weights, column, rounded, coefficients):
    """weights: (rows, channels); rounded: (rows,); coefficients: one for each later
    column -> a new array shaped like weights."""
    raise NotImplementedError
''',
    hints=[
        "The errors are `weights[:, column] - rounded`, one for each row. Compute them first.",
        "Each row's error times each coefficient is `np.outer(errors, coefficients)`.",
        "In a copy, put `rounded` in the column, and add that product to `[:, column + 1 :]`.",
    ],
    cases=_step_cases,
    observe=_as_a_copy,
    mistakes={
        partial(_step_slipped, slip): hint
        for slip, hint in {
            "sign": "The sign is reversed, which doubles the damage. The error is the old weight minus the "
            "rounded one, and it is added.",
            "no error": "The later columns did not move. Compute the errors before you overwrite the column.",
            "own error": "You find the error with `np.round`. Use `rounded`, which may have other levels.",
            "absolute": "Keep each error's sign: a weight that was rounded up needs the opposite correction.",
            "first error": "You use the first row's error for every row. Each row has its own.",
            "one error": "You use one error for all the rows. Each row has its own error.",
            "no outer product": "You need every row's error times every coefficient. Use `np.outer`.",
            "next only": "Only the next column moved. Every later column must be adjusted.",
            "replaced": "You replace the later weights with their corrections. Add the corrections to them.",
            "not rounded": "The later columns are right, but the column itself must now hold `rounded`.",
            "whole numbers": "You round the column yourself. Use `rounded`, which may have other levels.",
            "float16": "The result has lost precision. Keep the number type of `weights`.",
            "later only": "You return only the later columns. Return the whole matrix.",
        }.items()
    },
)


def decode_mxfp4(block: bytes) -> np.ndarray:
    scale = 2.0 ** (block[0] - 127)
    packed = np.frombuffer(block[1:], np.uint8).astype(int)
    codes = np.concatenate([packed & 15, packed >> 4])
    sign, exponent, mantissa = codes >> 3, (codes >> 1) & 3, codes & 1
    normal = 2.0 ** (exponent - 1) * (1 + mantissa / 2)
    subnormal = mantissa / 2
    return scale * (-1.0) ** sign * np.where(exponent == 0, subnormal, normal)


def _block_cases() -> Iterator[tuple[bytes]]:
    yield (bytes([126, 0xB5] + [0] * 15),)
    every_code = [16 * (15 - code) + code for code in range(16)]
    yield (bytes([127, *every_code]),)
    random = np.random.default_rng(0)
    for exponent in (120, 131, 90, 170, 0):  # 90 is beyond F16, and 170 is beyond a 32-bit integer
        yield (bytes([exponent, *random.integers(256, size=16).tolist()]),)
    yield (bytes([127] + [0x20] * 16),)  # as text, these bytes would be spaces
    yield (bytes([126] * 17),)  # a byte of codes may equal the scale's byte
    yield (bytes([126] + [0] * 15 + [0xB5]),)  # the codes may begin with zeros


class _InHexadecimal(bytes):
    """So that a failed check shows a block as the lesson writes it."""

    def __repr__(self) -> str:
        return f"bytes.fromhex({self.hex(' ')!r})"


def _own_decoding(function: Function, block: bytes) -> object:
    weights = function(bytes(block))
    refuse_borrowed(function, "dequantize")
    return weights


def _block_slipped(slip: str, block: bytes) -> np.ndarray:
    packed = np.frombuffer(block[1:], np.uint8).astype(int)
    low, high = packed & 15, packed >> 4
    wrong_orders = {"neighbours": np.stack([low, high], axis=1).ravel(), "high first": np.append(high, low)}
    codes = wrong_orders.get(slip, np.append(low, high))

    positive = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    if slip == "no subnormals":
        positive[:2] = 0.5, 0.75
    if slip == "flushed":
        positive[1] = 0
    if slip == "no bias":
        positive[2:] *= 2
    wrong_levels = {
        "integers": np.arange(16) - 8,
        "no sign": np.append(positive, positive),
        "wrapped sign": np.append(positive, 255 * positive),
        "reversed sign": np.append(-positive, positive),
        "unmasked": np.append(positive, -16 * np.append([0.5, 0.75], positive[2:])),
        "mirrored": np.append(positive, -positive[::-1]),
    }
    levels = wrong_levels.get(slip, np.append(positive, -positive))

    if slip == "integer power":
        return 2 ** np.int64(block[0] - 127) * levels[codes]

    wrong_scales = {
        "no scale": 1,
        "the example's": 0.5,
        "wrapped": 2.0 ** ((block[0] - 127) % 256),
        "signed byte": 2.0 ** (int.from_bytes(block[:1], "little", signed=True) - 127),
        "raw exponent": 2.0 ** block[0],
        "halved": 2.0 ** (block[0] - 128),
        "doubled": 2.0 ** (block[0] - 126),
    }
    return wrong_scales.get(slip, 2.0 ** (block[0] - 127)) * levels[codes]


DECODE_MXFP4 = Exercise(
    solution=decode_mxfp4,
    starter='''
def decode_mxfp4(block):
    """17 bytes -> (32,) weights."""
    raise NotImplementedError
''',
    hints=[
        "`np.frombuffer(block[1:], np.uint8).astype(int)` gives the 16 bytes as ordinary integers. "
        "Their low four bits are the first 16 codes.",
        "The sign is `code >> 3`, the exponent is `(code >> 1) & 3`, and the mantissa is `code & 1`.",
        "`np.where(exponent == 0, ...)` picks the formula. Then multiply by `2.0 ** (block[0] - 127)`.",
    ],
    cases=lambda: [(_InHexadecimal(block),) for (block,) in _block_cases()],
    observe=_own_decoding,
    atol=0,
    mistakes={
        partial(_block_slipped, slip): hint
        for slip, hint in {
            "neighbours": "A byte's two codes are not neighbours. `block[1]` holds weights 0 and 16.",
            "high first": "The halves are swapped. The low four bits give the first 16 weights.",
            "no subnormals": "An exponent of 0 has its own formula, `mantissa / 2`.",
            "flushed": "An exponent of 0 does not always mean zero. The value is `mantissa / 2`.",
            "no bias": "The levels from 1 up are twice the right size. Use the power `exponent - 1`.",
            "integers": "You read the codes as Q4_0's, `code - 8`. Here each code is a small float.",
            "no sign": "No weight comes out negative. The top bit of each code is its sign.",
            "wrapped sign": "Your sign is 255 where it should be -1, because a `uint8` cannot go below 0. "
            "Convert the codes with `.astype(int)`.",
            "reversed sign": "Every sign is reversed. A sign bit of 1 means negative.",
            "unmasked": "The sign bit gets into your exponent. Keep only two bits: `(code >> 1) & 3`.",
            "mirrored": "The negative levels are in the wrong order. Code 8 + n is minus code n.",
            "no scale": "The codes are right. Now multiply them by the block's scale.",
            "the example's": "Your scale is always 0.5. Work it out from the block's first byte.",
            "wrapped": "The scale is huge, because a `uint8` cannot go below 0. Convert the byte with `int`.",
            "integer power": "A power can be negative here, so it needs a float. Write `2.0 ** power`.",
            "signed byte": "You read the first byte as signed. It runs from 0 to 255: use `block[0]`.",
            "raw exponent": "The scale is huge. Subtract 127 from the first byte.",
            "halved": "Every weight is half its size. Subtract 127 from the first byte, not 128.",
            "doubled": "Every weight is twice its size. Subtract 127 from the first byte, not 126.",
        }.items()
    },
)

EXERCISES = [SCALE_AND_ROUND, GPTQ_STEP, DECODE_MXFP4]
