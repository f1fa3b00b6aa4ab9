"""Lesson 22: its solutions and its own functions against something independent, and other answers."""

import ast
import math
import re

import gguf
import ml_dtypes
import numpy as np
import pytest

from llamalab import exercises
from llamalab.course.lessons.lesson22 import decode_mxfp4, gptq_step, scale_and_round
from tools.record_release import sources
from tools.run_lessons import NOTEBOOKS

TYPES = gguf.GGMLQuantizationType


@pytest.fixture(scope="module")
def lesson():
    """The functions that the notebook defines, with none of its experiments run."""
    names = {"np": np, "step": gptq_step}
    for cell in sources(NOTEBOOKS / "22-calibrated-quantisation.ipynb", "code"):
        functions = [node for node in ast.parse(cell).body if isinstance(node, ast.FunctionDef)]
        exec(compile(ast.Module(functions, []), "lesson 22", "exec"), names)
        exec("\n".join(re.findall(r"^fp\d_levels = .*", cell, re.MULTILINE)), names)
    return names


def correlated(random, tokens, channels):
    mixing = np.eye(channels) + random.normal(size=(channels, 6)) @ random.normal(size=(6, channels))
    return (random.normal(size=(tokens, channels)) @ mixing * random.lognormal(size=channels)).astype("f4")


def test_scaling_the_weights_back_is_the_same_as_shrinking_the_inputs():
    random = np.random.default_rng(0)
    weights, inputs = random.normal(size=(5, 8)), correlated(random, 20, 8).astype(float)
    factors = np.diag((np.linalg.norm(inputs, axis=0) / math.sqrt(20)) ** 0.3)
    wanted = inputs @ np.linalg.inv(factors) @ np.round(weights @ factors).T
    np.testing.assert_allclose(inputs @ scale_and_round(weights, inputs, 0.3, np.round).T, wanted)


def test_a_step_leaves_the_least_output_error_that_the_later_columns_allow(lesson):
    random = np.random.default_rng(0)
    weights, inputs = random.normal(size=(3, 7)), correlated(random, 40, 7).astype(float)
    table = lesson["coefficient_table"](inputs, damping=0)
    for column in range(6):
        rounded, later = np.round(weights[:, column]), slice(column + 1, None)
        wanted_output = inputs[:, column:] @ weights[:, column:].T - np.outer(inputs[:, column], rounded)
        best = np.linalg.lstsq(inputs[:, later], wanted_output, rcond=None)[0].T
        stepped = gptq_step(weights, column, rounded, table[column])
        np.testing.assert_allclose(stepped, np.column_stack([weights[:, :column], rounded, best]), atol=1e-6)


def test_the_lessons_gptq_is_the_papers_algorithm(lesson):
    """After each column, the paper updates the later ones by a row of the inverse Hessian."""
    random = np.random.default_rng(0)
    weights, inputs = random.normal(size=(48, 96)).astype("f4"), correlated(random, 2000, 96)
    hessian, scales = inputs.T.astype(float) @ inputs, lesson["plain_scales"](weights)
    energy = hessian.diagonal()
    inverse = np.linalg.inv(hessian + 0.2 * np.diag(energy))
    wanted = weights.astype(float)
    for k in np.argsort(-energy):
        rounded = scales[:, k] * np.rint(wanted[:, k] / scales[:, k]).clip(-8, 7)
        wanted -= np.outer((wanted[:, k] - rounded) / inverse[k, k], inverse[k])
        inverse -= np.outer(inverse[:, k], inverse[k]) / inverse[k, k]
    ours = lesson["gptq"](weights, inputs)
    assert np.isclose(ours, wanted, atol=1e-4).all(axis=1).sum() >= 47  # one near tie changes a row's rest
    uncorrected = lesson["output_error"](lesson["round_plainly"](weights), weights, inputs)
    assert lesson["output_error"](ours, weights, inputs) < 0.7 * uncorrected


def test_the_decoder_agrees_with_gguf_and_with_ml_dtypes():
    for block in np.random.default_rng(0).integers(250, size=(50, 17), dtype=np.uint8):
        decoded = decode_mxfp4(block.tobytes())
        np.testing.assert_array_equal(decoded, gguf.dequantize(block, TYPES.MXFP4))
        levels = np.append(block[1:] & 15, block[1:] >> 4).view(ml_dtypes.float4_e2m1fn).astype(float)
        np.testing.assert_array_equal(
            decoded, levels * block[:1].view(ml_dtypes.float8_e8m0fnu).astype(float)
        )


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp4_levels", ml_dtypes.float4_e2m1fn), ("fp8_levels", ml_dtypes.float8_e4m3fn)]
)
def test_the_lessons_small_floats_are_those_of_ml_dtypes(name, dtype, lesson):
    every_half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = every_half[np.isfinite(every_half)].astype(np.float32)
    largest = float(ml_dtypes.finfo(dtype).max)
    # The lesson breaks ties towards zero, as gguf does, and ml_dtypes breaks them towards an even code.
    untied = np.nextafter(values, np.float32(0))
    wanted = untied.clip(-largest, largest).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(lesson["nearest"](values, lesson[name]), wanted)


def test_the_lessons_formats_are_those_that_gguf_reads(lesson):
    weights = np.random.default_rng(0).standard_t(4, size=(8, 64)).astype(np.float32)
    wanted = gguf.dequantize(gguf.quantize(weights, TYPES.Q4_0), TYPES.Q4_0)
    np.testing.assert_allclose(lesson["round_plainly"](weights), wanted, rtol=1e-3)  # its scales are F16

    # gguf cannot write NVFP4, so ml_dtypes makes the codes, and gguf reads them.
    groups, matrix_scale = weights.reshape(-1, 16), np.abs(weights).max() / (6 * 448)
    scales = (np.abs(groups).max(axis=1, keepdims=True) / 6 / matrix_scale).astype(ml_dtypes.float8_e4m3fn)
    codes = (groups / matrix_scale / scales.astype("f4")).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)
    packed = codes[:, :8] | codes[:, 8:] << 4
    blocks = np.hstack([scales.view(np.uint8).reshape(8, 4), packed.reshape(8, 32)])
    wanted = matrix_scale * gguf.dequantize(blocks, TYPES.NVFP4)
    np.testing.assert_allclose(lesson["nvfp4"](weights), wanted, rtol=1e-5)


def by_norm(divisor):
    """An answer that divides each channel's sum of squares by `divisor(tokens)`."""

    def answer(weights, inputs, alpha, quantise):
        factors = (np.linalg.norm(inputs, axis=0) / math.sqrt(divisor(len(inputs)))) ** alpha
        return (quantise(weights * factors) / factors).astype(np.float32)

    return answer


def divided_by_channels(weights, inputs, alpha, quantise):
    factors = np.sqrt(np.sum(inputs**2, axis=0) / inputs.shape[1]) ** alpha
    return quantise(weights * factors) / factors


def with_a_least_size(weights, inputs, alpha, quantise):
    factors = np.sqrt(np.mean(inputs**2, axis=0)).clip(min=1e-4) ** alpha
    return quantise(weights * factors) / factors


def test_a_wrong_size_is_not_taken_for_another_mistake():
    assert "plain rounding" not in exercises.check("scale_and_round", with_a_least_size).message
    one_too_few = by_norm(lambda tokens: tokens - 1)
    assert "by the number of tokens" in exercises.check("scale_and_round", one_too_few).message


@pytest.mark.parametrize("epsilon", [1e-12, 1e-8, 1e-6, 1e-5])
def test_an_epsilon_of_any_usual_size_is_named(epsilon):
    def answer(weights, inputs, alpha, quantise):
        factors = np.sqrt(np.mean(inputs**2, axis=0) + epsilon) ** alpha
        return quantise(weights * factors) / factors

    assert "Do not add an epsilon" in exercises.check("scale_and_round", answer).message


def row_by_row(weights, inputs, alpha, quantise):
    return np.vstack([scale_and_round(row[None], inputs, alpha, quantise) for row in weights])


def step_in_loops(weights, column, rounded, coefficients):
    rows = weights.tolist()
    for row, level in zip(rows, rounded, strict=True):
        for later, coefficient in enumerate(coefficients, column + 1):
            row[later] -= (level - row[column]) * coefficient
        row[column] = level
    return np.array(rows)


def decode_by_table(block):
    table = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
    codes = [byte % 16 for byte in block[1:]] + [byte // 16 for byte in block[1:]]
    return np.float32([math.ldexp(table[code], block[0] - 127) for code in codes])


def decode_by_gguf(block):
    return gguf.dequantize(np.frombuffer(block, np.uint8), TYPES.MXFP4)


def scale_float32_in_place(weights, inputs, alpha, quantise):
    weights, factors = np.asarray(weights, np.float32), np.sqrt(np.mean(inputs**2, axis=0)) ** alpha
    weights *= factors
    return quantise(weights) / factors


def divide_with_an_epsilon(weights, inputs, alpha, quantise):
    factors = np.sqrt(np.mean(inputs**2, axis=0)) ** alpha
    return quantise(weights * factors) / (factors + 1e-8)


def step_by_index(weights, column, rounded, coefficients):
    summed = np.zeros_like(coefficients)
    for coefficient in coefficients:
        summed[list(coefficients).index(coefficient)] += coefficient
    return gptq_step(weights, column, rounded, summed)


def step_in_place(weights, column, rounded, coefficients):
    weights[:] = gptq_step(weights, column, rounded, coefficients)
    return weights


@pytest.mark.parametrize(
    ("name", "answer", "passes"),
    [
        ("scale_and_round", by_norm(lambda tokens: tokens), True),
        ("gptq_step", step_in_loops, True),
        ("decode_mxfp4", decode_by_table, True),
        ("scale_and_round", lambda w, x, alpha, _: scale_and_round(w, x, alpha, np.round), False),
        ("scale_and_round", lambda w, x, alpha, q: scale_and_round(w, x[1:], alpha, q), False),
        ("scale_and_round", lambda w, x, alpha, q: scale_and_round(w, w, alpha, q), False),
        ("scale_and_round", by_norm(lambda tokens: 1), False),
        ("scale_and_round", by_norm(lambda tokens: tokens - 1), False),
        ("scale_and_round", divided_by_channels, False),
        ("scale_and_round", row_by_row, False),
        ("scale_and_round", with_a_least_size, False),
        ("gptq_step", step_in_place, False),
        ("gptq_step", step_by_index, False),
        ("gptq_step", lambda w, *others: step_in_place(np.asarray(w, np.float32), *others), False),
        ("scale_and_round", scale_float32_in_place, False),
        ("scale_and_round", divide_with_an_epsilon, False),
        (
            "gptq_step",
            lambda w, at, r, c: gptq_step(w, at, r, c) if any(c) or not len(c) else w.copy(),
            False,
        ),
        ("gptq_step", lambda w, at, r, c: gptq_step(w, at, r, c).clip(-8, 7), False),
        ("gptq_step", lambda w, at, _, c: gptq_step(w, at, np.round(w[:, at]), c), False),
        ("gptq_step", lambda w, at, r, c: gptq_step(w, at, r, c[::-1]), False),
        ("gptq_step", lambda w, at, r, c: gptq_step(w, at, r, c) if all(w[:, at] - r) else w.copy(), False),
        ("gptq_step", lambda w, at, r, c: gptq_step(w, at, r, c) if any(w[:, at] - r) else w, False),
        ("decode_mxfp4", lambda block: decode_mxfp4(block[:1] + block.lstrip(block[:1])), False),
        ("decode_mxfp4", lambda block: decode_mxfp4(block).astype(np.float16), False),
        ("decode_mxfp4", decode_by_gguf, False),
        ("decode_mxfp4", lambda block: decode_mxfp4(block.strip()), False),
        ("decode_mxfp4", lambda block: decode_mxfp4(block.strip(b"\0").ljust(17, b"\0")), False),
        ("decode_mxfp4", lambda block: decode_mxfp4(block[:1] + block[1:].lstrip(b"\0")), False),
        ("decode_mxfp4", lambda block: decode_mxfp4(block).round(8), False),
    ],
)
def test_other_right_answers_pass_and_near_misses_do_not(name, answer, passes):
    assert bool(exercises.check(name, answer)) == passes
