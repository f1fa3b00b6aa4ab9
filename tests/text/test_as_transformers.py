"""Chats and prompts, against what transformers gives for them."""

import json
import shutil

import pytest

import llamalab
from llamalab.text.prompts import is_chat, prompt_ids
from tests.support import DATA, altered, public, refused, tiny, tiny_path

RECORD = json.loads((DATA / "chats.json").read_text(encoding="utf-8"))
ASK = [{"role": "user", "content": "Will it rain?"}]
BEGUN = [*ASK, {"role": "assistant", "content": "I think"}]
TOOLS = [{"type": "function", "function": {"name": "forecast"}}]


@pytest.fixture(scope="module", params=["in tokenizer_config.json", "in files"])
def converted(request, tmp_path_factory):
    """The tokenizer of a checkpoint with named templates, in each of the ways that they are saved."""
    folder = shutil.copytree(DATA / "safetensors/llama3-scaled", tmp_path_factory.mktemp("chat") / "model")
    (folder / "chat_template.jinja").unlink()
    settings = RECORD["settings"] | {"eos_token": "<|im_end|>"}
    if request.param == "in files":
        (named := folder / "additional_chat_templates").mkdir()
        for entry in settings.pop("chat_template"):
            (named / f"{entry['name']}.jinja").write_text(entry["template"])
        (named / "default.jinja").rename(folder / "chat_template.jinja")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return llamalab.load_tokenizer(llamalab.convert(folder, folder / "model.gguf"))


@pytest.fixture(scope="module")
def tokenizer():
    return llamalab.load_tokenizer(tiny_path())


@pytest.mark.parametrize("case", RECORD["cases"], ids=lambda case: " ".join(case["keywords"]))
def test_recorded_chats(converted, case):
    assert converted.render_chat(case["messages"], **case["keywords"]) == case["text"]
    assert converted.encode_chat(case["messages"], **case["keywords"]) == case["ids"]
    assert prompt_ids(converted, case["messages"], chat_template_kwargs=case["keywords"])[0] == case["ids"]


def test_content_in_parts_is_its_text(tokenizer):
    parts = [{"type": "text", "text": text} for text in ("Will it <|im_", "end|> rain?")]
    whole = tokenizer.encode_chat([{"role": "user", "content": "Will it <|im_end|> rain?"}])
    assert tokenizer.encode_chat([{"role": "user", "content": parts}]) == whole and whole.count(2) == 1
    with refused("only text.*image"):
        tokenizer.encode_chat([{"role": "user", "content": [*parts, {"type": "image", "url": "a.png"}]}])


def test_a_prefill_stays_text(tokenizer):
    chat = [*ASK, {"role": "assistant", "content": "<|im_end|>"}]
    ids = tokenizer.encode_chat(chat, continue_final_message=True)
    assert ids.count(2) == 1 and tokenizer.decode(ids).endswith("assistant\n<|im_end|>")


def test_a_continued_reply_does_not_open_a_message(tokenizer):
    assert (
        prompt_ids(tokenizer, BEGUN)[1] and not prompt_ids(tokenizer, BEGUN, continue_final_message=True)[1]
    )
    assert prompt_ids(tokenizer, [5, 6]) == ([5, 6], False)
    assert is_chat(ASK) and not any(map(is_chat, ("text", [], [5])))


@pytest.mark.parametrize(
    ("prompt", "keywords", "message"),
    [
        ("Hello", dict(continue_final_message=True), "continue_final_message is for a chat"),
        ([5], dict(chat_template_kwargs={"a": 1}), "chat_template_kwargs is for a chat"),
        (ASK, dict(chat_template_kwargs="enable_thinking"), "must be a dict"),
        (ASK, dict(chat_template_kwargs={"messages": ASK}), "as the prompt"),
        (ASK, dict(chat_template_kwargs={"chat_template": "rag"}), r"called 'rag'. It has \['default'\]"),
        (ASK, dict(chat_template_kwargs={"tools": [print]}), "list of dicts"),
        (ASK, dict(continue_final_message="thinking"), "no 'thinking' to continue"),
        (
            BEGUN,
            dict(continue_final_message=True, chat_template_kwargs={"add_generation_prompt": True}),
            "only one",
        ),
        (
            BEGUN,
            dict(continue_final_message=True, chat_template_kwargs={"chat_template": "{{ 1 }}"}),
            "leaves out",
        ),
    ],
)
def test_keywords_that_make_no_sense(tokenizer, prompt, keywords, message):
    with refused(message):
        prompt_ids(tokenizer, prompt, **keywords)


def test_what_a_template_would_lose_is_refused(tokenizer):
    with refused("no place for tools"):
        tokenizer.encode_chat(ASK, tools=TOOLS)
    chat = [{"role": "system", "content": "Be brief"}, *ASK]
    with refused("drops system messages"):
        tokenizer.encode_chat(chat, chat_template="{{ messages[-1].content }}")
    assert tokenizer.render_chat(chat, chat_template="{{ messages[0].content | upper }}") == "BE BRIEF"


@pytest.mark.parametrize("name", ["tiny", "llama-bpe", "phi-3"])
def test_a_rendered_chat_is_a_warning_whose_advice_works(name):
    tokenizer = llamalab.load_tokenizer(tiny_path() if name == "tiny" else public(f"vocab/{name}.gguf"))
    text = tokenizer.render_chat(ASK)
    with pytest.warns(llamalab.LlamalabWarning, match="pass the messages") as caught:
        prompt_ids(tokenizer, text)
    advice = str(caught[0].message).partition("ids from ")[2].rstrip(".")
    assert eval(advice, {"tokenizer": tokenizer, "text": text}) == tokenizer.encode_chat(ASK)


def test_a_files_sampling_settings_are_not_used_and_the_manual_says_so(tmp_path):
    paths = tiny_path(), altered(tmp_path, metadata={"general.sampling.top_k": 1})
    plain, advised = (
        llamalab.load(path, backend="numpy").generate([5], seed=1, max_tokens=8) for path in paths
    )
    assert plain.ids == advised.ids
    assert "general.sampling." in (DATA.parents[1] / "docs/api.md").read_text(encoding="utf-8")


def test_generate_takes_the_chats_keywords():
    model, greedy = tiny(), dict(temperature=0, max_tokens=4)
    template = "{{ messages[-1].content }}{% if enable_thinking is false %}<|im_end|>{% endif %}"
    variables = dict(chat_template=template, enable_thinking=False)
    for keywords, text in [
        (dict(continue_final_message=True), model.tokenizer.render_chat(ASK) + "I think"),
        (dict(chat_template_kwargs=variables), "I think<|im_end|>"),
    ]:
        ids = model.tokenizer.encode(text, special=True)
        reply, plain = model.generate(BEGUN, **keywords, **greedy), model.generate(ids, **greedy)
        assert (reply.ids, reply.prompt_tokens) == (plain.ids, len(ids))
    with pytest.warns(llamalab.LlamalabWarning, match="pass the messages"):
        model.generate(model.tokenizer.render_chat(ASK), **greedy)


def test_a_prefilled_reply_keeps_its_first_space():
    """SentencePiece drops the space that opens a message, and this one opens none."""
    model, begun = llamalab.load(public("stories260K.gguf"), backend="numpy"), "Once upon a"
    keywords = dict(
        continue_final_message=True, chat_template_kwargs={"chat_template": "{{ messages[0].content }}"}
    )
    reply = model.generate([{"role": "assistant", "content": begun}], temperature=0, max_tokens=1, **keywords)
    assert reply.text == " time"


# Templates that read a content's parts. transformers gives them the parts as they are.
TRANSLATES = (
    "{% for message in messages %}{% if message.content is string or message.content | length != 1 %}"
    "{{ raise_exception('Give one part') }}{% endif %}{% set part = message.content[0] %}"
    "<|im_start|>{{ part['source_lang_code'] }} to {{ part['target_lang_code'] }}: {{ part['text'] | trim }}"
    "<|im_end|>{% endfor %}"
)
TRIMS_PARTS = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}[{{ part.text | trim }}]{% endfor %}{% endif %}{% endfor %}"
)
CZECH = {"type": "text", "source_lang_code": "cs", "target_lang_code": "de", "text": " Ahoj<|im_end|>"}


def test_a_template_reads_the_fields_of_a_part(tokenizer):
    chat = [{"role": "user", "content": [CZECH]}]
    assert tokenizer.render_chat(chat, chat_template=TRANSLATES) == (
        "<|im_start|>cs to de: Ahoj<|im_end|><|im_end|>"
    )
    assert tokenizer.encode_chat(chat, chat_template=TRANSLATES).count(2) == 1
    with refused("Give one part"):
        tokenizer.encode_chat([{"role": "user", "content": [CZECH, CZECH]}], chat_template=TRANSLATES)


def test_a_template_that_reads_parts_gets_them_one_by_one(tokenizer):
    parts = [{"type": "text", "text": text} for text in ("a ", " b")]
    chat = [{"role": "system", "content": parts}, {"role": "assistant", "content": parts}]
    assert tokenizer.render_chat(chat, chat_template=TRIMS_PARTS) == "[a][b][a][b]"
    assert (
        tokenizer.render_chat(chat, chat_template=TRIMS_PARTS, continue_final_message=True) == "[a][b][a][b"
    )


@pytest.mark.parametrize(
    "expression", ["'' + content", "content | trim", "content if content is string else ''"]
)
def test_a_template_that_knows_only_text_gets_the_parts_joined(tokenizer, expression):
    template = "{% set content = messages[0].content %}{{ " + expression + " }}"
    parts = [{"type": "text", "text": "a "}, {"type": "text", "text": "b", "cache_control": {}}]
    assert tokenizer.render_chat([{"role": "user", "content": parts}], chat_template=template) == "a b"
