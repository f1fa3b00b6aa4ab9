"""Lesson 23's prefix tree: matching and inserting a prompt, and evicting the oldest leaf."""

import copy
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from llamalab._errors import LlamalabError
from llamalab.course.exercise import Exercise, Function

Node = dict[str, Any]  # {"used": a time, "children": {block: node}}


def match_and_insert(root: dict, blocks: list, now: int) -> int:
    node, found = root, 0
    for block in blocks:
        if block in node["children"]:
            found += 1
        else:
            node["children"][block] = {"used": now, "children": {}}
        node = node["children"][block]
        node["used"] = now
    return found


def _edges(parent: Node) -> Iterator[tuple[Node, Hashable, Node]]:
    """(parent, block, child) for every node below this one."""
    for block, child in parent["children"].items():
        yield parent, block, child
        yield from _edges(child)


def _outline(node: Node, path: str = "") -> dict[str, int | None]:
    """The time of every node below this one, by its path. It is easier to read than the nested dicts."""
    times: dict[str, int | None] = {}
    for block, child in node["children"].items():
        if not child:  # an answer emptied this node, and left it in the tree
            times[f"{path}{block}"] = None
            continue
        times[f"{path}{block}"] = child["used"]
        times |= _outline(child, f"{path}{block}/")
    return times


def _tree(*prompts: Sequence[Hashable], start: int = 1) -> Node:
    """The tree after these prompts have come, at the times `start`, `start + 1` and so on."""
    root: Node = {"used": 0, "children": {}}
    for now, blocks in enumerate(prompts, start):
        match_and_insert(root, list(blocks), now)
    return root


def _slipped_match(slip: str, root: Node, blocks: Sequence[Hashable], now: int) -> int:
    anywhere = {block for _, block, _ in _edges(root)}
    node, found = root, 0
    for index, block in enumerate(blocks):
        is_new = block not in node["children"]
        found += not is_new
        if is_new and (slip == "no insert" or (slip == "one insert" and index > found)):
            break
        if is_new and slip == "siblings":
            node["children"].clear()
        if is_new or slip == "overwrites":
            node["children"][block] = {"used": now, "children": {}}
        child = node["children"][block]
        if slip == "parent":
            node["used"] = now
        elif slip != "stale":
            child["used"] = now
        if slip != "flat":
            node = child
    return {"anywhere": sum(block in anywhere for block in blocks), "length": len(blocks)}.get(slip, found)


def _matched(function: Function, root: Node, blocks: Sequence[Hashable], now: int) -> dict[str, Any]:
    root = copy.deepcopy(root)
    found = function(root, blocks, now)
    for parent, _, child in _edges(root):
        if child["children"] is parent["children"]:
            raise LlamalabError('Two nodes share one dict of `"children"`. Give each new node its own `{}`')
    return {"returned": found, "time of each node": _outline(root)}


MATCH_AND_INSERT = Exercise(
    solution=match_and_insert,
    starter='''
def match_and_insert(root, blocks, now):
    """Put a prompt's blocks in the tree -> how many of them were there already."""
    raise NotImplementedError
''',
    hints=[
        "Keep a variable `node`. It starts at the root, and moves down one level for each block.",
        'If the block is in `node["children"]`, count it. If not, put a new node there.',
        'Either way, move to that child, and set its `"used"` to `now`.',
    ],
    cases=[
        (_tree("SA"), ["S", "B"], 2),
        (_tree(), ["S", "A", "B"], 1),
        (_tree("SAB", "SC"), ["S", "A", "B", "D", "E"], 7),
        (_tree("SAB"), ["T", "A", "B"], 2),
        (_tree("SAB"), ["S", "C", "B"], 2),
        (_tree("SAB", "T"), ["S", "A"], 3),
        (_tree("SA"), ["S", "A"], 5),
        (_tree("SAB"), ["S", "A", "C"], 1),  # two prompts at the same time
        (_tree("S"), ["S", "S", "S"], 2),
        (_tree("SAS", "SC"), ["S", "A", "S", "B"], 3),
        (_tree("SA", start=0), ["S", "A"], 1),
        (_tree("T", "SA", "SB", "SC", "U"), ["S", "B"], 6),  # neither the first child nor the last
        (_tree("SA"), [], 2),
        (_tree([(5, 9), (2, 2)]), [(5, 9), (2, 7)], 2),
    ],
    observe=_matched,
    observed="ended with",
    mistakes={
        partial(_slipped_match, slip): hint
        for slip, hint in {
            "no insert": "Add the blocks that are missing, so that the next prompt can find them.",
            "one insert": "Add all the missing blocks, each as a child of the one before.",
            "overwrites": "Keep a node that is there already. A new one in its place loses its children.",
            "siblings": 'Add the new node to its parent\'s `"children"`, and keep the others there.',
            "stale": 'Set `"used"` on the nodes that you find too, or a popular prefix will look old.',
            "parent": 'The last node of the path kept its old time. Move down first, and then set `"used"`.',
            "flat": "Move down to the child after each block. Yours all hang from the root.",
            "anywhere": "A block counts only if all the blocks before it match too. Follow one path down.",
            "length": "Count only the blocks that were in the tree before this call.",
        }.items()
    },
)


def evict_leaf(root: dict) -> None:
    leaves = []
    to_visit = [root]
    while to_visit:
        parent = to_visit.pop()
        for block, child in parent["children"].items():
            if child["children"]:
                to_visit.append(child)
            else:
                leaves.append((child["used"], parent, block))
    _, parent, block = min(leaves, key=lambda leaf: leaf[0])
    del parent["children"][block]


def _slipped_eviction(slip: str, root: Node) -> None:
    edges = list(_edges(root))
    leaves = [edge for edge in edges if not edge[2]["children"]]
    if slip == "zero":
        leaves = [edge for edge in leaves if edge[2]["used"]]
    if slip == "greedy":
        node = root
        while node["children"]:
            parent = node
            block, node = min(parent["children"].items(), key=lambda item: item[1]["used"])
    elif slip == "first":
        parent, block, _ = leaves[0]
    else:
        choose = max if slip == "newest" else min
        parent, block, _ = choose(edges if slip == "inner" else leaves, key=lambda edge: edge[2]["used"])
    if slip == "same block":
        parents = {edge[1]: edge[0] for edge in leaves}
        parent = parents[block]
    if slip == "siblings":
        parent["children"].clear()
    elif slip == "emptied":
        parent["children"][block] = None
    elif slip != "kept":
        del parent["children"][block]


def _leaf(used: float) -> Node:
    return {"used": used, "children": {}}


def _evicted(function: Function, root: Node) -> dict[str, int | None]:
    root = copy.deepcopy(root)
    function(root)
    return _outline(root)


EVICT_LEAF = Exercise(
    solution=evict_leaf,
    starter='''
def evict_leaf(root):
    """Remove the least recently used leaf from a tree that has at least one block."""
    raise NotImplementedError
''',
    hints=[
        "Keep a list of the nodes that you have yet to visit. It starts as `[root]`.",
        "Take a node from that list. Note its children that are leaves, and add the others to the list.",
        'For each leaf, note its time, its parent and its block. Then `del parent["children"][block]`.',
    ],
    cases=[
        (_tree("SA", "SB"),),
        (_tree("S"),),
        (_tree("SA", "SB", "SA"),),
        (_tree("SABC", "SD"),),
        (_tree("SA", "S"),),  # the parent becomes a leaf, and keeps its own time
        (_tree("SA", "TB", "SC"),),
        (_tree("TA", "SAB", "SCB", "U", "TA", "SAB"),),
        (_tree("SAB", "T", "SAB", "SC"),),
        (_tree("SB", "SC", "SA", "SB"),),
        (_tree("SABCDEFG", "T", "SABCDEH"),),
        (_tree("SA", "SB", "T", start=0),),
        (_tree("SA", "TA", "UA", "SA"),),  # three leaves have the same block
        (_tree("SA", "SB", "SA", start=2_000_000_000),),  # as large as the times of a real clock
        ({"used": 0, "children": {"S": _leaf(9.75), "T": _leaf(9.5), "U": _leaf(10)}},),
    ],
    observe=_evicted,
    observed="left the times",
    mistakes={
        partial(_slipped_eviction, slip): hint
        for slip, hint in {
            "inner": "Remove only a leaf. Removing a node that has children throws them away as well.",
            "newest": "A leaf that you left is older. Take the one with the smallest time, at any depth.",
            "first": 'Compare the `"used"` of all the leaves. Their places in the tree do not matter.',
            "greedy": "The oldest leaf may hang from a node that was used a moment ago. Visit every branch.",
            "same block": "Two leaves can have the same block. Note each leaf's parent as you find it.",
            "siblings": 'Delete just that leaf, and keep the rest of its parent\'s `"children"`.',
            "zero": "A leaf can have the time 0. Use `None`, and not 0, to mean that you have none yet.",
            "emptied": 'The leaf\'s block is still a key of `"children"`. Remove the key with `del`.',
            "kept": 'The tree has not changed. Delete the leaf from its parent\'s `"children"`.',
        }.items()
    },
)
