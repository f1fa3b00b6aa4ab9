"""Why does my GGUF talk nonsense? Compare a suspect file, B, with a model that you trust, A.

Quantisation moves every activation, often by more than a subtle fault does, so activations alone cannot tell
the two apart. But one engine runs both files. If their settings are the same, and each weight is as close as
its type allows, then whatever is left is rounding. So those two are checked first.
"""

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from llamalab import rope
from llamalab._errors import LlamalabError, brief
from llamalab.backends.operations import Value
from llamalab.backends.scores import kl_divergences
from llamalab.files.reader import GGUFFile
from llamalab.files.tensor import BLOCKS, Tensor, from_array, stored_rows
from llamalab.measure.differences import Movement, movement
from llamalab.measure.divergence import compare_traces, in_other_pairing
from llamalab.measure.findings import Finding
from llamalab.measure.tokenizer_checks import tokenizer_findings
from llamalab.model.config import Config, with_choices
from llamalab.model.families import read_config
from llamalab.model.model import Model
from llamalab.model.reading import read_weights
from llamalab.model.tracing import Trace
from llamalab.sources.loading import load

SAMPLE = (
    "The library opened at nine, and by ten every table was taken. A student near the window was reading "
    "about the history of bridges: how the Romans built arches of stone, and why iron changed everything "
    "in 1779. She copied a drawing into her notebook, closed the book, and went to ask for another one."
)
SAMPLE_TOKENS = 64
SIZES = (
    "architecture",
    "blocks",
    "dim",
    "ffn_dim",
    "vocabulary",
    "experts",
    "deltanet",
)  # which make another model
SETTINGS = (
    "heads", "kv_heads", "head_size", "by_block", "norm_eps", "attention_scale", "query_growth",
    "embedding_scale", "residual_scale", "logit_scale", "logit_softcap",
)  # fmt: skip
FLOAT_ROUNDING = {"F64": 0.0, "F32": 0.0, "F16": 2**-11, "BF16": 2**-8}  # half a unit in the last place
STACKED_EXPERTS = "ffn_gate_up_exps"
HARMFUL_KL = 1.0  # nats for each token. Healthy four-bit files of the smallest models stay under half of it


def diagnose(a: GGUFFile, b: GGUFFile, moved: Mapping[str, Movement]) -> list[Finding]:
    """`moved` holds the movements of the tensors that have been compared already, by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about loading or encoding, which the user did not ask for
        findings = tokenizer_findings(a, b)
        try:
            for finding in _model_findings(a, b, moved):
                findings.append(finding)  # one by one, so that an error keeps those before it
        except LlamalabError as error:
            if findings:
                findings.append(Finding("activations", "skipped", str(error)))
    return findings


def _model_findings(a: GGUFFile, b: GGUFFile, moved: Mapping[str, Movement]) -> Iterator[Finding]:
    config = read_config(a)
    ours = read_weights(a, config)
    try:
        other = read_config(b)
        theirs = read_weights(b, other)
    except LlamalabError as error:
        yield Finding("weights", "FAULT", f"B does not load. {error}")
        return
    if differences := _differences(_unstacked(config), _unstacked(other), SIZES):
        yield Finding("settings", "FAULT", f"These are different models: {differences[0]}.")
        return
    of_whole_weights = {  # a stack has the name of one of its parts
        name: change
        for name, change in moved.items()
        if name in ours and ours[name].shape == a.tensors[name].shape
    }
    weights, rounded = _weights(ours, theirs, other.head_size, of_whole_weights)
    findings = [_rope(config, other)] if config.use_rope or other.use_rope else []
    findings += [_settings(config, other), weights]
    yield from findings

    context = min(SAMPLE_TOKENS, config.trained_context, other.trained_context)
    trusted, suspect = (load(file.path, backend="numpy", context=context) for file in (a, b))
    control = None
    if any(finding.verdict == "FAULT" for finding in findings):
        # B as it would be without its faults: A's settings, and those of B's weights that were only rounded.
        usable = [name for name in rounded if name in ours or name == "output.weight"]
        control = trusted.with_weights({name: _tensor(name, theirs, ours) for name in usable})
    yield _activations(trusted, suspect, control)


# Settings


def _unstacked(config: Config) -> Config:
    """How the experts are stored makes no difference, and a mixture has no use for a dense width."""
    return (
        replace(config, experts=config.experts._replace(stacked=False), ffn_dim=0)
        if config.experts
        else config
    )


def _differences(a: Config, b: Config, fields: tuple[str, ...]) -> list[str]:
    """A key is a float32, so a number may have been rounded on the way."""
    found = []
    for field in fields:
        one, other = getattr(a, field), getattr(b, field)
        if field == "by_block" and one != other:
            index = [x == y for x, y in zip(one, other, strict=True)].index(False)
            field, one, other = f"block {index}", one[index], other[index]
        if not (math.isclose(one, other, rel_tol=1e-5) if isinstance(one, float) else one == other):
            first, second = (f"{x:g}" if isinstance(x, float) else brief(x) for x in (one, other))
            found.append(f"{field} is {first} in A and {second} in B")
    return found


def _settings(a: Config, b: Config) -> Finding:
    if differences := _differences(a, b, SETTINGS):
        return Finding("settings", "FAULT", f"The forward pass differs: {'; '.join(differences[:3])}.")
    return Finding("settings", "ok", "The same heads, windows, scales and epsilon.")


def _rope(a: Config, b: Config) -> Finding:
    """By the frequencies, since one scaling can be stored in several ways. Some depend on the context."""
    longest = max(a.trained_context, b.trained_context)
    for context in (1, longest):
        ours, theirs = (_ropes(with_choices(config, context, "f32", None, None)) for config in (a, b))
        for (blocks, one), (_, other) in zip(ours.items(), theirs.items(), strict=True):
            if problem := _rope_problem(one, other):
                return Finding("RoPE", "FAULT", f"{problem}{blocks}.")
    return Finding("RoPE", "ok", "The same frequencies.")


def _ropes(config: Config) -> dict[str, rope.Settings]:
    main = rope.Settings(config.head_size, config.rotated_size, config.rope_theta, config.rope_scaling)
    return {"": main, ", in the blocks with a sliding window": config.sliding_rope or main}


def _rope_problem(a: rope.Settings, b: rope.Settings) -> str | None:
    if a.rotated_size != b.rotated_size:
        return f"It turns {a.rotated_size} values of each head in A, and {b.rotated_size} in B"
    one, other = (np.append(x.frequencies(), x.scaling.magnitude) for x in (a, b))
    if np.allclose(one, other, rtol=1e-4, atol=0):
        return None
    if not math.isclose(a.theta, b.theta, rel_tol=1e-5):
        return f"B has the wrong theta: {b.theta:,.10g}, where A has {a.theta:,.10g}"
    return f"B has the wrong scaling: {brief(b.scaling)}, where A has {brief(a.scaling)}"


# Weights


def most_rounding(type_name: str) -> float:
    """A generous bound on the relative error of a whole tensor that was rounded to this type.

    Each bit halves the error. Plain rounding to Q4_0 moves a matrix by about 10%. Calibration moves some by
    twice as much, to get less error in their outputs. Rows in the wrong order move a matrix by about 140%.
    """
    if type_name in FLOAT_ROUNDING:
        return FLOAT_ROUNDING[type_name]
    weights, nbytes = BLOCKS[type_name]
    return min(10 * 2 ** (-8 * nbytes / weights), 0.8)


def _weights(
    ours: Mapping[str, Value], theirs: Mapping[str, Value], head_size: int, moved: Mapping[str, Movement]
) -> tuple[Finding, list[str]]:
    """Also returns the names of the weights that differ by no more than rounding."""
    rounded, misordered, wrong = {}, [], {}
    for name in {**ours, **theirs, "output.weight": None}:
        if STACKED_EXPERTS in name and not (name in ours and name in theirs):
            continue  # it is compared under the names of its halves
        one, other = _tensor(name, ours, theirs), _tensor(name, theirs, ours)
        if one.shape != other.shape:
            return Finding("weights", "FAULT", f"{name} is {one.shape} in A and {other.shape} in B."), []
        # Either may have passed through F16 on its way, as the source of a quantised file usually has.
        allowed = most_rounding(one.type) + most_rounding(other.type) + FLOAT_ROUNDING["F16"]
        distance = (moved[name] if name in moved else movement(one, other)).relative
        if distance <= allowed:
            rounded[name] = distance
        elif _is_in_other_pairing(name, one, other, head_size, allowed):
            misordered.append(name)
        else:
            wrong[name] = distance

    problems = []
    if misordered:
        problems.append(
            f"q and k are in the other pairing: {len(misordered)} tensors, from {misordered[0]} on, match "
            "once each head's rows are reordered. As they are, RoPE turns the wrong values together. The "
            "converter left out the permutation from Hugging Face's order, or made one too many."
        )
    if broken := [name for name, distance in wrong.items() if not math.isfinite(distance)]:
        problems.append(f"{broken[0]} has NaN or infinite values, or is all zeros or absent in A.")
    elif wrong:
        worst = max(wrong, key=wrong.__getitem__)
        problems.append(
            f"Rounding does not explain {len(wrong)} of the tensors. The worst is {worst}, which has moved "
            f"by {100 * wrong[worst]:.3g}%. B is a fine-tune, was made from a coarser file, or is damaged."
        )
    if problems:
        return Finding("weights", "FAULT", " ".join(problems)), list(rounded)
    most = max(rounded.values())
    text = f"They differ only by rounding, by at most {100 * most:.2g}%." if most else "The same."
    return Finding("weights", "ok", text), list(rounded)


def _tensor(name: str, weights: Mapping[str, Value], others: Mapping[str, Value]) -> Tensor:
    """One of `weights`, or what takes its place in a file that stores it in another way."""
    if name in weights:
        weight = weights[name]
        return weight if isinstance(weight, Tensor) else from_array(name, weight.copy())
    if name == "output.weight":
        return weights["token_embd.weight"]
    if name.endswith(".bias"):
        return from_array(name, np.zeros(others[name].shape, np.float32))
    block, _, layer = name.removesuffix(".weight").rpartition(".")
    both = weights[f"{block}.{STACKED_EXPERTS}.weight"]
    half = both.data.reshape(both.shape[0], 2, -1)[:, int(layer == "ffn_up_exps")]
    return replace(both, shape=others[name].shape, data=half.reshape(-1), _file=None)


def _is_in_other_pairing(name: str, one: Tensor, other: Tensor, head_size: int, allowed: float) -> bool:
    """A block never crosses a row's end, so even quantised rows can be reordered as they are."""
    if (
        not any(part in name for part in (".attn_q", ".attn_k"))
        or other.shape[0] % head_size
        or head_size % 2
    ):
        return False
    orders = in_other_pairing(np.arange(other.shape[0]), head_size)
    reordered = (replace(other, _file=None, data=stored_rows(other)[order].reshape(-1)) for order in orders)
    return any(movement(one, tensor).relative <= allowed for tensor in reordered)


# Activations


def _activations(a: Model, b: Model, control: Model | None) -> Finding:
    """All get A's ids, so that a fault of the tokenizer does not hide one of the model."""
    try:
        ids = a.tokenizer.encode(SAMPLE)[: a.config.context]
    except LlamalabError:
        ids = [token % a.config.vocabulary for token in range(a.config.context)]

    def trace(model: Model) -> Trace:
        with np.errstate(all="ignore"):
            return model.trace(ids, keep=["embed", "blk.*.attn_out", "blk.*.ffn_out", "logits"])

    ours, theirs = trace(a), trace(b)
    for side, values in ("A", ours), ("B", theirs):
        if broken := [name for name in values if not np.isfinite(values[name]).all()]:
            return Finding("activations", "FAULT", f"{side} has NaN or infinite values, from {broken[0]} on.")

    kl = _kl(ours, theirs)
    same_top = np.mean(ours["logits"].argmax(axis=1) == theirs["logits"].argmax(axis=1))
    figures = (
        f"Over {len(ids)} tokens, the KL divergence is {kl:.2g} and the top token agrees for {same_top:.0%}."
    )
    if control:
        mended = trace(control)
        if first := compare_traces(mended, theirs).first:
            noise = f"Rounding alone gives a KL of {_kl(ours, mended):.2g}."
            return Finding("activations", "FAULT", f"The fault begins at {first[0]}. {figures} {noise}")
        return Finding("activations", "note", f"The fault does not show in so short a text. {figures}")
    if kl > HARMFUL_KL:
        advice = "That is enough to do harm: take a finer type, or calibrate."
        return Finding("activations", "note", f"Only quantisation noise. {figures} {advice}")
    return Finding("activations", "ok", f"Only quantisation noise. {figures}" if kl > 1e-9 else "The same.")


def _kl(reference: Trace, other: Trace) -> float:
    return float(kl_divergences(reference["logits"], other["logits"]).mean())
