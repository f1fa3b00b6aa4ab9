import re

import pytest

from tests.support import ROOT, tiny

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
API = (ROOT / "docs/api.md").read_text(encoding="utf-8")


@pytest.mark.default_model
def test_the_api_examples_run(capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", API, re.DOTALL)), {})
    assert capsys.readouterr().out.startswith("The sky is blue because")


def test_every_trace_name_and_config_field_is_listed():
    model = tiny("qwen3")
    names = [re.sub(r"blk\.\d+", "", name) for name in model.trace([1])] + list(vars(model.config))
    assert [name for name in names if f"{name}`" not in API] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
