"""Mark a lesson's cells for its slides, and hide the results of its predictions.

run_lessons.py does both whenever it saves a lesson. docs/contributing.md gives the rules.
"""

import hashlib
import re

import nbformat

from llamalab.exercises.checker.checks import STAND_IN

PREDICTION, ANSWER = "**Predict:**", "<details><summary>Show the answer</summary>"
# JupyterLab shows the first line of a collapsed output, so this line goes in front of the result.
COVER = "Predict first. The saved result is:"
# Cells about the learner's own progress or about loading, and lines that only say that two results agree.
NOT_FOR_AN_AUDIENCE = r"exercises\.(check|results|keep|write_engine)\(|got as far as|llamalab\.load\("
SELF_CHECK = r"True$|argest difference|relative error \d"
SECTIONS_SHOWN_WHOLE = ("Recap", "Projects")
FEW_LINES, MOST_LINES = 2, 20  # of printed text: too few for a slide of their own, and the most for one


def is_prediction(cell):
    return cell.cell_type == "markdown" and cell.source.startswith(PREDICTION)


def is_answer(cell):
    return cell.cell_type == "markdown" and cell.source.startswith(ANSWER)


def is_cover(output):
    return output.get("data", {}).get("text/plain") == COVER


def predicted_results(cells):
    """The ids of the code cells that stand between a prediction and its answer."""
    found, is_open = set(), False
    for cell in cells:
        if cell.cell_type == "markdown":
            is_open = is_prediction(cell)
        elif is_open:
            found.add(cell.id)
    return found


def hide_results(notebook):
    hidden = predicted_results(notebook.cells)
    for cell in notebook.cells:
        if cell.cell_type != "code":
            continue
        cell.outputs = [output for output in cell.outputs if not is_cover(output)]
        cell.metadata.pop("collapsed", None)
        cell.metadata.pop("jupyter", None)
        if cell.id in hidden and cell.outputs:
            cell.outputs.insert(0, nbformat.v4.new_output("display_data", {"text/plain": COVER}))
            cell.metadata.update(collapsed=True, jupyter={"outputs_hidden": True})


def kind_of(paragraph):
    if re.match(r"#+ ", paragraph):
        return "heading"
    if paragraph.startswith("|") or (paragraph.startswith("$$") and paragraph.endswith("$$")):
        return "exhibit"  # a table or a formula
    return "prose"


def pieces(source):
    """Each heading, table and displayed formula on its own, and the runs of prose between them."""
    found = []
    for paragraph in source.split("\n\n"):
        is_in_code = found and found[-1].count("```") % 2 == 1
        is_more_prose = found and kind_of(found[-1]) == kind_of(paragraph) == "prose"
        is_the_lessons_question = found and re.fullmatch(r"# .*", found[-1]) and paragraph.startswith("**")
        if is_in_code or is_more_prose or is_the_lessons_question:
            found[-1] += "\n\n" + paragraph
        else:
            found.append(paragraph)
    return found


def split_cells(notebook):
    """A cell is either on a slide or in its notes, so what belongs on a slide needs a cell of its own."""
    cells = []
    for cell in notebook.cells:
        cells.append(cell)
        if cell.cell_type == "markdown" and not is_prediction(cell) and not is_answer(cell):
            cell.source, *others = pieces(cell.source)
            for piece in others:
                identifier = hashlib.sha256(f"{cell.id}{piece}".encode()).hexdigest()[:8]
                cells.append(nbformat.v4.new_markdown_cell(piece, id=identifier))
    notebook.cells = cells


def printed_by(cell):
    return STAND_IN.sub("", "".join(output.get("text", "") for output in cell.outputs))


def is_text(cell):
    kinds = {kind for output in cell.get("outputs", []) for kind in output.get("data", {})}
    return cell.cell_type == "code" and kinds <= {"text/plain"}


def has_result_to_show(cell, is_predicted):
    """A slide shows no code, so a bare value such as (5, 576) needs a prediction to say what it is."""
    bundles = [output.get("data", {}) for output in cell.outputs if not is_cover(output)]
    if is_predicted:
        return bool(printed_by(cell) or any(bundles))
    if any("image/png" in data for data in bundles):
        return True
    if re.search(NOT_FOR_AN_AUDIENCE, cell.source):
        return False
    if any("text/html" in data for data in bundles):
        return True
    lines = printed_by(cell).splitlines()
    return len(lines) <= MOST_LINES and not all(re.search(SELF_CHECK, line) for line in lines)


def heading_level(cell):
    match = re.match(r"(#+) ", cell.source) if cell.cell_type == "markdown" else None
    return len(match[1]) if match else 0


def cells_to_show(cells):
    """The ids of the cells that go on slides."""
    predicted, shown, headings = predicted_results(cells), set(), []
    for cell in cells:
        if level := heading_level(cell):
            headings = [outer for outer in headings if heading_level(outer) < level]
            headings += [] if "# Exercise" in cell.source else [cell]  # which the audience does not do
            is_shown = level == 1
        elif cell.cell_type == "code":
            is_shown = has_result_to_show(cell, cell.id in predicted)
        else:
            section = headings[-1].source.lstrip("# ") if headings else ""
            is_summary = section.startswith(SECTIONS_SHOWN_WHOLE) and not cell.source.startswith("**Next")
            is_shown = is_summary or is_prediction(cell) or kind_of(cell.source) == "exhibit"
        if is_shown:  # and with it, the headings that it stands under
            shown.update(each.id for each in [*headings, cell])
    return shown


def mark_slides(notebook):
    """A heading starts a slide, and shares it with the first thing under it. Later things get one each."""
    shown, previous = cells_to_show(notebook.cells), None
    for cell in notebook.cells:
        if cell.id not in shown:
            slide_type = "notes" if cell.cell_type == "markdown" else "skip"
        elif previous and heading_level(previous) > 1:
            slide_type = "-"
        elif heading_level(cell):
            slide_type = "slide"
        elif is_text(cell) and (is_prediction(previous) or printed_by(cell).count("\n") <= FEW_LINES):
            slide_type = "fragment"  # it appears under what is there, at the next key
        else:
            slide_type = "subslide"
        cell.metadata["slideshow"] = {"slide_type": slide_type}
        previous = cell if cell.id in shown else previous


def prepare(notebook):
    split_cells(notebook)
    hide_results(notebook)
    mark_slides(notebook)
    return notebook
