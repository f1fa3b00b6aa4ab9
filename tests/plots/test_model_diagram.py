import re
from dataclasses import replace
from itertools import combinations, pairwise

import pytest

from llamalab import measure, plots
from llamalab.model import families
from llamalab.plots.architecture.graph import Graph
from llamalab.plots.architecture.scene import tall_scene, whole_scene, wide_scene
from tests.plots.test_diagrams import misplaced_text
from tests.support import EVERY_MODEL, refused, tiny


def texts(figure):
    return [text.get_text() for text in figure.axes[0].texts]


def meet(first, second):
    """Whether two of (left, top, right, bottom) share more than an edge."""
    return all(first[i] < second[i + 2] - 0.01 and second[i] < first[i + 2] - 0.01 for i in (0, 1))


def collisions(scene):
    """Boxes on boxes, arrows through boxes, and arrows across arrows."""
    boxes = [(s.x, s.y, s.x + s.width, s.y + s.height) for s in scene.shapes if s.role in ("step", "stream")]
    lines = [
        (min(x, u), min(y, v), max(x, u), max(y, v))
        for arrow in scene.arrows
        for (x, y), (u, v) in pairwise(arrow.points)
    ]
    return [pair for pair in combinations(boxes + lines, 2) if meet(*pair)]


@pytest.mark.parametrize("name", EVERY_MODEL)
def test_each_kind_of_block_shows_what_a_trace_has_and_nothing_collides(name):
    model = tiny(name)
    graph, cache = Graph(model), model.new_cache()
    model.logits([1, 2], cache=cache)
    trace = model.trace([3, 4, 5, 6, 7], cache=cache)
    for block in {model.config.by_block.index(kind) for kind in model.config.by_block}:
        wanted = {key for key in trace if key.startswith(f"blk.{block}.") and not key.endswith("_state")}
        for scene in wide_scene(graph, block), tall_scene(graph, block), whole_scene(graph):
            shown = {s.name: s.caption for s in scene.shapes if s.name in trace and s.caption}
            assert wanted <= shown.keys() if scene.prefix else {"embed", "logits"} <= shown.keys()
            for key, caption in shown.items():
                shape = re.search(r"\(.*?\)", caption)[0].replace("T", "5").replace("S", "7")
                assert shape == str(trace[key].shape)
            assert collisions(scene) == []
            assert not any(", with" in shape.title for shape in scene.shapes)  # every arrow is drawn


@pytest.mark.parametrize("name", ["gpt2", "gemma3-softcap", "granitemoe-shared", "qwen35"])
def test_its_text_is_in_the_clear(name):
    model, (tall, ax) = tiny(name), plots.subplots(size=(5, 10))
    plots.model_diagram(model, model.config.blocks - 1, here="mid", ax=ax)
    for figure in (
        tall,
        plots.model_diagram(model, here="mid"),
        plots.model_diagram(model, None, here="logits"),
    ):
        assert misplaced_text(figure) == []


def test_the_arrows_are_those_of_a_llama():
    scene = wide_scene(Graph(tiny()), 0)

    def at(point):
        inside = (s for s in scene.shapes if s.role == "step" and s.x < point[0] < s.x + s.width)
        return next((s.name for s in inside if s.y - 0.01 < point[1] < s.y + s.height + 0.01), "stream")

    found = [f"{at(a.points[0])}>{at(a.points[-1])}" for a in scene.arrows if a.role == "flow"]
    assert sorted(arrow.replace("blk.0.", "") for arrow in found) == sorted(
        "stream>attn_norm attn_norm>q attn_norm>k attn_norm>v q>q_rope k>k_rope k_rope>cache v>cache "  # noqa: SIM905
        "q_rope>attn_scores cache>attn_scores attn_scores>attn_weights attn_weights>attn_heads "
        "cache>attn_heads attn_heads>attn_out attn_out>stream stream>ffn_norm ffn_norm>ffn_gate "
        "ffn_norm>ffn_up ffn_gate>ffn_hidden ffn_up>ffn_hidden ffn_hidden>ffn_out ffn_out>stream".split()
    )


def test_it_follows_an_edited_forward_pass_even_where_arrows_would_cross(monkeypatch):
    def forward(run):
        ops, see = run.ops, run.see
        x = see("embed", ops.embed(run.weights.token_embd, run.inputs["ids"]))
        three = [see(f"blk.0.{op}", getattr(ops, op)(x)) for op in ("gelu", "silu", "sigmoid")]
        a, b, c = (ops.multiply(*pair) for pair in combinations(three, 2))
        return see("blk.0.out", ops.add(x, ops.swiglu(ops.swiglu(a, b), c)))

    config = replace(tiny().config, architecture="mine")
    monkeypatch.setitem(families.ARCHITECTURES, "mine", replace(families.llama.LLAMA, forward=forward))
    scene = tall_scene(Graph(config), 0)
    flows = sum(arrow.role == "flow" for arrow in scene.arrows)
    named = sum(shape.title.count(", with") for shape in scene.shapes)
    assert (flows + named, collisions(scene)) == (14, [])
    assert named


def test_you_are_here():
    model = tiny()
    figure = plots.model_diagram(model, 1, here=["[qk]", "blk.1.ffn_out"])
    bold = {text.get_text() for text in figure.axes[0].texts if text.get_weight() == "bold"}
    assert {text for text in bold if text.startswith("×")} == {"× attn_q", "× attn_k", "× ffn_down"}
    assert "you are here" in bold
    assert "you are here" not in texts(plots.model_diagram(model))
    with refused(r"here='query' names no step.*attn_norm, q, "):
        plots.model_diagram(model, here="query")
    with refused("blocks 0 to 1, and no block 2"):
        plots.model_diagram(model, 2)


def test_shapes_need_no_weights_and_shared_axes_get_one_scale():
    figure, axes = plots.subplots(1, 2, size=(9, 7), sharex=True, sharey=True)
    for ax, name in zip(axes, ["granite-3-1b-a400m", "llama-3.1-8b"], strict=True):
        plots.model_diagram(measure.SHAPES[name], ax=ax)
    assert "8 of 32\nexperts" in texts(figure)
    assert misplaced_text(figure) == []
    assert axes[0].texts[0].get_fontsize() == pytest.approx(axes[1].texts[0].get_fontsize())
