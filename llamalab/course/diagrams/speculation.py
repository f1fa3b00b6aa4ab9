"""Lesson 18: one pass that checks a draft, and the rule that keeps sampling unchanged."""

from llamalab.course.diagrams.registry import register
from llamalab.drawing.sketch import Sketch


@register("speculative-decoding", width=54, height=20)
def speculative_decoding(sketch: Sketch) -> None:
    fed = ["sat", "on", "the", "roof", "and"]
    chosen = ["on", "the", "mat", "of", "looked"]
    verdicts = [("accepted", "green")] * 2 + [("corrected", "orange")] + [("thrown away", "grey")] * 2
    left, step, width = 15.5, 7.8, 5.2
    target = sketch.box(left, 7, 4 * step + width, 3, "The target: one pass, five rows of logits")
    cached = sketch.box(0, 2.6, 13.5, 2.2, note="The cat  (in the KV cache)", color="grey")
    sketch.arrow(cached.bottom, (cached.bottom[0], target.left[1]), target.left)
    sketch.note(left + width / 2, 1.4, "the last token")
    sketch.line((left + step, 2), (left + step, 1.6), (target.right[0], 1.6), (target.right[0], 2))
    sketch.label(left + 2.5 * step + width / 2, 0.6, "The draft's four guesses", weight="bold")
    sketch.note(left - 1, 13.3, "the target's own choice\nof the token after each", ha="right")
    for column, (token, choice, (verdict, color)) in enumerate(zip(fed, chosen, verdicts, strict=True)):
        x = left + column * step
        above = sketch.box(x, 2.6, width, 2.2, token, color="purple" if column else "grey")
        below = sketch.box(x, 12.2, width, 2.2, choice, color=color, ls="--" if color == "grey" else "-")
        sketch.arrow(above.bottom, (above.bottom[0], target.y))
        sketch.arrow((below.top[0], target.bottom[1]), below.top)
        why = {"green": "as drafted", "orange": "from “roof”", "grey": "after “roof”"}[color]
        sketch.note(below.bottom[0], 16, f"{verdict}\n{why}")
    sketch.label(27, 19, "The cat sat on the mat: three new tokens for one pass", weight="bold")


@register("accept-or-resample", width=54, height=19)
def accept_or_resample(sketch: Sketch) -> None:
    tokens, draft, target = ["mat", "roof", "sofa"], [0.2, 0.6, 0.2], [0.5, 0.2, 0.3]
    floor, scale, width = 15, 19, 4.6
    panels = [(1, "The draft guesses", draft, "purple"), (35, "The target wants", target, "orange")]
    for left, title, chances, color in panels:
        sketch.label(left + 8.3, 0.6, title, weight="bold")
        for column, chance in enumerate(chances):
            x, shared = left + 6 * column, min(draft[column], target[column])
            sketch.box(x, floor - scale * shared, width, scale * shared, note=f"{shared:.1f}", color="green")
            if rest := chance - shared:
                sketch.box(x, floor - scale * chance, width, scale * rest, note=f"{rest:.1f}", color=color)
            sketch.note(x + width / 2, floor + 1.5, f"{tokens[column]}\n{chance:.1f}")
    sketch.arrow((12, 7.2), (34.6, 7.2), color="purple")
    sketch.note(23.5, 5.4, "rejected 0.4 of the time:\nwe sample from the orange parts")
    sketch.arrow((18, 13.4), (34.6, 13.4), color="green")
    sketch.note(26.3, 11.8, "accepted: what the two\nhave in common, 0.6")
