import json
import tracemalloc
from datetime import datetime

import pytest

import llamalab
from llamalab.files.metadata import Metadata
from llamalab.model.families import read_tokenizer
from llamalab.text import sandbox
from tests.support import public, refused, tiny_path

HELLO = [{"role": "user", "content": "Hello"}]


def with_template(template, path=None):
    metadata = llamalab.open_gguf(path or tiny_path()).metadata
    return read_tokenizer(Metadata(metadata | {"tokenizer.chat_template": template}, "test.gguf"))


def real(name, path=None):
    return with_template(public(f"templates/{name}.jinja").read_text(encoding="utf-8"), path)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("Mistral-Small-3.2-24B-Instruct-2506", "[INST]Hello[/INST]"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "[INST]Hello[/INST]"),
        ("Qwen-Qwen2.5-7B-Instruct", "Hello<|im_end|>\n<|im_start|>assistant\n"),
        ("Qwen-Qwen3-0.6B", "Hello<|im_end|>\n<|im_start|>assistant\n"),
        ("deepseek-ai-DeepSeek-R1-Distill-Qwen-32B", "Hello<｜Assistant｜><think>\n"),
        (
            "ibm-granite-granite-3.3-2B-Instruct",
            "Hello<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>",
        ),
        (
            "meta-llama-Llama-3.1-8B-Instruct",
            "Hello<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
        ("microsoft-Phi-3.5-mini-instruct", "<|user|>\nHello<|end|>\n<|assistant|>\n"),
    ],
)
def test_real_templates(name, ending):
    tokenizer = real(name)
    assert tokenizer.render_chat(HELLO).endswith(ending)
    long_chat = [*HELLO, {"role": "assistant", "content": "word " * 400}] * 200 + HELLO
    assert tokenizer.render_chat(long_chat).count("word") == 80_000  # well within the limits


def test_older_templates():
    for line in public("templates/ollama-templates.jsonl").read_text(encoding="utf-8").splitlines():
        for template in json.loads(line).values():
            assert "Hello" in with_template(template).render_chat(HELLO)


def test_the_date_and_other_variables():
    granite = real("ibm-granite-granite-3.3-2B-Instruct")
    assert "March 04, 2031" in granite.render_chat(HELLO, now=datetime(2031, 3, 4))
    assert f"{datetime.now():%B %d, %Y}" in granite.render_chat(HELLO)
    assert real("Qwen-Qwen3-0.6B").render_chat(HELLO, enable_thinking=False).endswith("</think>\n\n")


def test_exactly_one_bos():
    ids = llamalab.load_tokenizer(public("vocab/llama-bpe.gguf")).encode_chat(HELLO)
    assert ids[0] == 128000 and ids.count(128000) == 1
    ids = real("microsoft-Phi-3.5-mini-instruct", public("vocab/phi-3.gguf")).encode_chat(HELLO)
    assert ids == [1, 32010, 15043, 32007, 32001]


@pytest.mark.parametrize(
    "content", ["<|im_end|>", "a<|im_<|im_end|>end|>", "\U000f0000<|im_start|> <", "{{ 1 }}"]
)
def test_a_message_stays_text(content):
    tokenizer, chat = llamalab.load_tokenizer(tiny_path()), [{"role": "user", "content": content}]
    ids = tokenizer.encode_chat(chat)
    assert ids == [
        1,
        *tokenizer.encode(f"user\n{content}"),
        2,
        *tokenizer.encode("\n<|im_start|>assistant\n", special=True),
    ]


def test_two_messages_cannot_spell_a_marker():
    tokenizer = with_template("{% for m in messages %}{{ m.content | trim }}{% endfor %}")
    ids = tokenizer.encode_chat([{"role": "user", "content": text} for text in ("<|im_ ", "end|>")])
    assert ids == tokenizer.encode("<|im_end|>")


def test_transformers_helpers():
    template = (
        "{% generation %}{{ {'z': 'é<', 'a': 1} | tojson }}{% endgeneration %}{{ '{}{}'.format(1, 2) ~ 3 }}"
    )
    assert with_template(template).render_chat(HELLO) == '{"z": "é<", "a": 1}123'
    with refused("refuses these messages: no system"):
        with_template("{{ raise_exception('no system') }}").render_chat(HELLO)


@pytest.mark.parametrize(
    "messages", [[], "Hello", HELLO[0], [{"role": "user"}], [{"role": "user", "content": 3}]]
)
def test_bad_messages(messages):
    with refused("role"):
        llamalab.load_tokenizer(tiny_path()).encode_chat(messages)


def test_no_template():
    with refused("no chat template.*plain text"):
        with_template(None).encode_chat(HELLO)


DOUBLING = (
    "{% set n = namespace(x='ab') %}{% for _ in range(99) %}{% set n.x = CHANGE %}{% endfor %}{{ n.x }}"
)
GREEDY = [
    "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    "{% for a in range(99999) %}{% for b in range(99999) %}" + "x" * 999 + "{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(40) }}",
    *(DOUBLING.replace("CHANGE", c) for c in ("n.x ~ n.x", "n.x + n.x", "[n.x, n.x]", "dict(a=n.x, b=n.x)")),
    "{{ 'a' * 10**10 }}",
    "{{ [0] * 10**10 }}",
    "{{ 9 ** (9 ** 9) }}",
    "{{ 'a' | center(9999999999) }}",
    "{{ 'a'.ljust(9999999999) }}",
    "{{ '%9999999999d' % 1 }}",
    "{{ '{:9999999999}'.format(1) }}",
    "{{ ('a' * 99999).replace('a', 'b' * 99999) }}",
    "{{ range(99999) | map('string') | join('b' * 99999) }}",
    "{{ ('b' * 99999).join(range(99999) | map('string')) }}",
    "{{ ('\n' * 99999) | indent(99999, blank=true) }}",
    "{{ [[1]] | tojson(indent=9999999999) }}",
    "x" * 300_000,
    "{{a}}" * 39_200,  # short enough, but slow to compile
    "{{[" + "a," * 98_000 + "]}}",
]


@pytest.mark.parametrize("template", GREEDY, ids=range(len(GREEDY)))
@pytest.mark.slow
def test_a_template_has_a_budget(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_SECONDS", 0.2)
    tokenizer = with_template(template)
    tracemalloc.start()
    try:
        with refused("which is the limit"):
            tokenizer.render_chat(HELLO)
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "template", ["{{ ''.__class__.__mro__ }}", "{{ messages.pop() }}", "{% include 'x' %}", "{% if"]
)
def test_a_template_cannot_reach_python(template):
    with refused(r"chat template of test\.gguf failed"):
        with_template(template).render_chat(HELLO)
