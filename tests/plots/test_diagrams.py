from itertools import combinations

import matplotlib
import pytest

from llamalab import LlamalabError, plots
from llamalab.course.syllabus import LESSONS
from llamalab.plots.diagrams import diagram_names
from tests.support import tiny


def misplaced_text(figure):
    """The texts that leave their axes, and the pairs that overlap."""
    figure.canvas.draw()
    wrong = []
    for ax in figure.axes:
        boxes = [
            (text.get_text(), text.get_window_extent().padded(-1)) for text in ax.texts if text.get_text()
        ]
        assert boxes
        wrong += [text for text, box in boxes if ax.bbox.count_contains(box.corners()) < 4]
        wrong += [(a, b) for (a, first), (b, second) in combinations(boxes, 2) if first.overlaps(second)]
    return wrong


@pytest.mark.parametrize("name", diagram_names())
def test_every_diagram_is_drawn_with_its_text_in_the_clear(name):
    assert misplaced_text(plots.diagram(name)) == []


def test_the_course_map_has_every_lesson_after_the_introductions_inside_a_box():
    figure = plots.course_map(tiny())
    assert misplaced_text(figure) == []
    (ax,) = figure.axes
    boxes = [patch.get_window_extent() for patch in ax.patches]
    in_boxes = [
        " ".join(text.get_text().split())
        for text in ax.texts
        if any(box.count_contains(text.get_window_extent().corners()) == 4 for box in boxes)
    ]
    assert [lesson.number for lesson in LESSONS if lesson.label not in " ".join(in_boxes)] == ["00", "01"]


def test_a_diagram_grows_with_the_font_and_shrinks_to_fit_small_axes():
    def sizes(figure):
        assert misplaced_text(figure) == []
        return [figure.get_figwidth(), *(text.get_fontsize() for text in figure.axes[0].texts)]

    usual = sizes(plots.diagram("kv-cache"))
    with matplotlib.rc_context({"font.size": 2 * matplotlib.rcParams["font.size"]}):
        assert sizes(plots.diagram("kv-cache")) == pytest.approx([2 * size for size in usual], rel=0.01)
    figure, ax = plots.subplots(size=(5, 3))
    assert plots.diagram("kv-cache", ax=ax) is figure
    assert sizes(figure)[1] < 0.7 * usual[1]


@pytest.mark.parametrize("name", ["cache", None, ["kv-cache"]])
def test_an_unknown_name_gets_the_list(name):
    with pytest.raises(LlamalabError, match=r"no diagram called .* Choose from: .*kv-cache"):
        plots.diagram(name)
