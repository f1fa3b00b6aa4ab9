"""Turn formulas into MathML when the book is built. Browsers draw that with no script and no network."""

from docutils import nodes
from math_core import LatexError, LatexToMathML
from sphinx.application import Sphinx
from sphinx.util import logging
from sphinx.writers.html5 import HTML5Translator


def write_formula(translator: HTML5Translator, node: nodes.Element) -> None:
    is_block = isinstance(node, nodes.math_block)
    try:
        converter = LatexToMathML(fancy_error=False)
        formula = converter.convert_with_local_state(node.astext(), displaystyle=is_block)
        translator.body.append(f'<div class="formula">{formula}</div>' if is_block else formula)
    except LatexError as error:
        logging.getLogger(__name__).warning("Bad formula %r: %s", node.astext(), error, location=node)
    raise nodes.SkipNode


def setup(app: Sphinx) -> None:
    app.add_html_math_renderer("mathml", (write_formula, None), (write_formula, None))
