"""Lesson 24, Several GPUs: column and row splits of a block, and a ring all-reduce."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function
from llamalab.course.lessons.ring import RING_ALL_REDUCE

Matrices = dict[str, np.ndarray]
MLP = ("ffn_gate", "ffn_up", "ffn_down")
ATTENTION = ("attn_q", "attn_k", "attn_v", "attn_output")


def _numbered(shapes: dict[str, tuple[int, int]]) -> Matrices:
    """Matrices in which no number occurs twice, so that any wrong cut shows."""
    matrices, first = {}, 0
    for name, (outputs, inputs) in shapes.items():
        matrices[name] = first + np.arange(outputs * inputs, dtype=np.float32).reshape(outputs, inputs)
        first += outputs * inputs
    return matrices


def _shards(names: tuple[str, ...], function: Function, w: Matrices, *arguments: Any) -> Any:
    """Each shard's shapes, which are the first thing to check, and then its matrices. It may hold more."""
    shards = function(w, *arguments)
    if shards is None:
        return None
    if isinstance(shards, Iterator):
        raise LlamalabError("Return a list. The engine reads the shards in every pass, and not just once")
    if isinstance(shards, dict):
        raise LlamalabError("Return a list with a dict for each device, and not a single dict")
    for name in w.keys() - names:
        if any(name in shard and np.shape(shard[name]) != w[name].shape for shard in shards):
            raise LlamalabError(
                f"It cuts `{name}`, which every device needs whole. Cut only {', '.join(names)}"
            )
    matrices = [[shard[name] for name in names] for shard in shards]
    return {"shapes": [[np.shape(matrix) for matrix in own] for own in matrices], "matrices": matrices}


def split_mlp(w: dict, devices: int) -> list[dict]:
    shards = []
    for hidden in np.array_split(np.arange(len(w["ffn_gate"])), devices):
        own = slice(hidden[0], hidden[-1] + 1)  # a slice makes no copy
        gate, up, down = w["ffn_gate"][own], w["ffn_up"][own], w["ffn_down"][:, own]
        shards.append({"ffn_gate": gate, "ffn_up": up, "ffn_down": down})
    return shards


def _slipped_mlp(slip: str, w: Matrices, devices: int) -> list[Matrices]:
    if slip == "gate twice":
        w = w | {"ffn_up": w["ffn_gate"]}
    axes = {"outputs": (0, 0, 0), "swapped": (1, 1, 0)}.get(slip, (0, 0, 1))
    size = len(w["ffn_gate"])
    kept = size // devices * devices if slip == "remainder" else size
    shards: list[Matrices] = [{} for _ in range(devices)]
    for name, axis in zip(MLP, axes, strict=True):
        matrix = w[name][:, :kept] if name == "ffn_down" else w[name][:kept]
        parts = (np.split if slip == "even" else np.array_split)(matrix, devices, axis)
        if slip == "rounded up":
            parts = np.split(matrix, math.ceil(size / devices) * np.arange(1, devices), axis)
        elif slip == "interleaved":
            parts = [matrix[:, rank::devices] if axis else matrix[rank::devices] for rank in range(devices)]
        elif slip == "transposed" and name == "ffn_down":
            parts = [part.T for part in parts]
        for shard, part in zip(shards, parts, strict=True):
            shard[name] = matrix if slip == "whole" and name == "ffn_down" else part
    if slip == "exchanged":
        for shard in shards:
            shard["ffn_gate"], shard["ffn_up"] = shard["ffn_up"], shard["ffn_gate"]
    return [shards[-1]] * devices if slip == "one dict" else shards


def _mlp_cases() -> Iterator[tuple[Matrices, int]]:
    for dim, hidden, devices in [(2, 4, 2), (2, 5, 2), (4, 12, 3), (5, 10, 4), (6, 6, 3), (3, 7, 1)]:
        shapes = {"ffn_gate": (hidden, dim), "ffn_up": (hidden, dim), "ffn_down": (dim, hidden)}
        yield _numbered(shapes) | {"ffn_norm": np.ones(dim)}, devices  # a real block holds more, too


SPLIT_MLP = Exercise(
    solution=split_mlp,
    starter='''
def split_mlp(w, devices):
    """-> for each device, a dict with its parts of ffn_gate, ffn_up and ffn_down."""
    raise NotImplementedError
''',
    hints=[
        "A matrix is stored as (outputs, inputs), so its outputs are axis 0 and its inputs are axis 1.",
        "`np.array_split(matrix, devices, axis=0)` gives a list with a part for each device.",
        "Split `ffn_gate` and `ffn_up` along axis 0, and `ffn_down` along axis 1. Then make a dict of each "
        "device's three parts.",
    ],
    cases=_mlp_cases,
    observe=partial(_shards, MLP),
    mistakes={
        partial(_slipped_mlp, slip): hint
        for slip, hint in {
            "outputs": "A device has only a part of `hidden`, so cut `ffn_down` by its inputs: axis 1.",
            "swapped": (
                "The axes are swapped. A matrix is stored as (outputs, inputs), so outputs are axis 0."
            ),
            "whole": "Cut `ffn_down` too. A device needs only the inputs that match its part of `hidden`.",
            "remainder": (
                "The hidden size need not divide evenly, and you dropped the rest. Use `np.array_split`."
            ),
            "even": "`np.split` needs equal parts. `np.array_split` lets the first parts be one larger.",
            "rounded up": "The parts may differ in size by at most one. Use `np.array_split`.",
            "interleaved": "Give each device neighbouring components of `hidden`, as `np.array_split` does.",
            "transposed": "Your parts of `ffn_down` are transposed. Keep them as (outputs, inputs).",
            "exchanged": "The parts of `ffn_gate` and `ffn_up` are under each other's names.",
            "gate twice": "Your parts of `ffn_up` are cut from `ffn_gate`.",
            "one dict": "Every device has the last device's parts. Make a new dict for each one.",
        }.items()
    },
)


def split_attention(w: dict, devices: int, head_size: int) -> list[dict]:
    group = len(w["attn_q"]) // len(w["attn_k"])  # the query heads that read each KV head
    shards = []
    for own in np.array_split(np.arange(len(w["attn_k"]) // head_size), devices):
        start, stop = own[0] * head_size, (own[-1] + 1) * head_size
        shard = {"attn_k": w["attn_k"][start:stop], "attn_v": w["attn_v"][start:stop]}
        shard["attn_q"] = w["attn_q"][group * start : group * stop]
        shard["attn_output"] = w["attn_output"][:, group * start : group * stop]
        shards.append(shard)
    return shards


def _slipped_attention(slip: str, w: Matrices, devices: int, head_size: int) -> list[Matrices]:
    kv_rows: np.ndarray = np.arange(len(w["attn_k"])).reshape(-1, head_size)  # (kv_heads, head_size)
    q_rows: np.ndarray = np.arange(len(w["attn_q"])).reshape(len(kv_rows), -1)  # a row for each group
    if slip == "rows":
        kv_rows, q_rows = kv_rows.ravel(), q_rows.ravel()
    elif slip == "query heads":
        q_rows = q_rows.reshape(-1, head_size)
    elif slip in ("dim", "groups of 2", "groups of 3"):
        group = {"groups of 2": 2, "groups of 3": 3}.get(slip, w["attn_q"].shape[1] // len(w["attn_k"]))
        q_rows = np.arange(group * kv_rows.size).reshape(len(kv_rows), -1)
    elif slip == "keys twice":
        w = w | {"attn_v": w["attn_k"]}
    elif slip == "no group":
        q_rows = kv_rows
    elif slip == "interleaved":
        q_rows = q_rows.reshape(-1, len(kv_rows), head_size).swapaxes(0, 1)
    elif slip == "remainder":
        kept = len(kv_rows) // devices * devices
        kv_rows, q_rows = kv_rows[:kept], q_rows[:kept]
    ranks = np.arange(1, devices)
    cuts: Any = {
        "rounded up": ranks * math.ceil(len(kv_rows) / devices),
        "last larger": ranks * len(kv_rows) // devices,
        "first takes the rest": ranks * (len(kv_rows) // devices) + len(kv_rows) % devices,
    }.get(slip, devices)
    shards = []
    for kv, q in zip(np.array_split(kv_rows, cuts), np.array_split(q_rows, cuts), strict=True):
        kv, q = kv_rows.ravel() if slip == "all keys" else kv.ravel(), q.ravel()
        q = q[q < len(w["attn_q"])]  # a slice stops at the end of the matrix
        if slip == "from zero":
            kv, q = kv - kv[0], q - q[0]
        output = w["attn_output"][q] if slip == "outputs" else w["attn_output"][:, q]
        matrices = w["attn_q"][q], w["attn_k"][kv], w["attn_v"][kv], output
        shards.append(dict(zip(ATTENTION, matrices, strict=True)))
    return shards


def _attention_cases() -> Iterator[tuple[Matrices, int, int]]:
    sizes = [  # dim, heads, KV heads, head size, devices
        (12, 6, 3, 2, 2), (8, 4, 2, 2, 2), (36, 9, 3, 4, 3), (22, 6, 6, 3, 4),
        (30, 20, 5, 2, 3), (8, 2, 1, 4, 1),
    ]  # fmt: skip
    for dim, heads, kv_heads, head_size, devices in sizes:
        q, kv = heads * head_size, kv_heads * head_size
        shapes = {"attn_q": (q, dim), "attn_k": (kv, dim), "attn_v": (kv, dim), "attn_output": (dim, q)}
        yield _numbered(shapes) | {"attn_norm": np.ones(dim)}, devices, head_size


SPLIT_ATTENTION = Exercise(
    solution=split_attention,
    starter='''
def split_attention(w, devices, head_size):
    """-> for each device, a dict with its parts of the four attention matrices."""
    raise NotImplementedError
''',
    hints=[
        'There are `len(w["attn_k"]) // head_size` KV heads. Share out their numbers with `np.array_split`.',
        "KV heads `first` to `last` are the outputs from `first * head_size` up to `(last + 1) * head_size`.",
        'For `attn_q`, multiply both ends by the group size, `len(w["attn_q"]) // len(w["attn_k"])`. '
        "`attn_output` takes that same range of its inputs.",
    ],
    cases=_attention_cases,
    observe=partial(_shards, ATTENTION),
    mistakes={
        partial(_slipped_attention, slip): hint
        for slip, hint in {
            "rows": (
                "That cuts through the middle of a head. Share out whole KV heads, and then find their rows."
            ),
            "query heads": (
                "Query heads must go with the KV head that they read. Share out only the KV heads."
            ),
            "no group": (
                "Several query heads read each KV head, so a device needs more of `attn_q` than of `attn_k`."
            ),
            "dim": "Count the query heads from the outputs of `attn_q`, which need not number `dim`.",
            "groups of 2": "A KV head need not have 2 query heads. Find the number from the shapes.",
            "groups of 3": "A KV head need not have 3 query heads. Find the number from the shapes.",
            "from zero": "Every device starts at head 0. Start each one where the device before it stopped.",
            "interleaved": (
                "The query heads of one group are neighbours: head `h` reads KV head `h // group`."
            ),
            "remainder": (
                "Some KV heads went to no device. The first devices take one more, as in `np.array_split`."
            ),
            "rounded up": "The devices' numbers of KV heads may differ by at most one. Use `np.array_split`.",
            "last larger": "The first devices take the extra KV heads, as in `np.array_split`.",
            "first takes the rest": "A device takes at most one extra KV head, as in `np.array_split`.",
            "keys twice": "Your parts of `attn_v` are cut from `attn_k`.",
            "all keys": (
                "Cut `attn_k` and `attn_v` too, so that each device stores only its own part of the cache."
            ),
            "outputs": (
                "A device has only its own heads' results, so cut `attn_output` by its inputs: axis 1."
            ),
        }.items()
    },
)


EXERCISES = [SPLIT_MLP, SPLIT_ATTENTION, RING_ALL_REDUCE]
