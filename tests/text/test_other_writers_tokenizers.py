"""Tokenizers in files that leave keys out or spell them differently, as Ollama's converter does."""

import warnings

import pytest

import llamalab
from llamalab import measure
from tests.support import altered, public, refused, tiny, tiny_path, write_gguf

PRE = "tokenizer.ggml.pre"
TEXT = "  12345 camelCase's cafe\u0301 हिन्दी;\n/"
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hi "},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
]


def vocabulary_file(folder, name, changes, respelt=()):
    """A real vocabulary with other keys, and with other control tokens at some ids. None removes a key."""
    keys = llamalab.open_gguf(public(f"vocab/{name}.gguf")).metadata
    keys = {key: value for key, value in keys.items() if key.startswith("tokenizer.")} | changes
    for i, spelling in respelt:
        keys["tokenizer.ggml.tokens"][i], keys["tokenizer.ggml.token_type"][i] = spelling, 3
    path = folder / f"{len(list(folder.iterdir()))}.gguf"
    return write_gguf(path, {key: value for key, value in keys.items() if value is not None})


def gemma(folder, **changes):
    keys = {"tokenizer.ggml.add_space_prefix": None, "tokenizer.chat_template": None} | changes
    markers = [(31998, "<start_of_turn>"), (31999, "<end_of_turn>")]
    return llamalab.load_tokenizer(vocabulary_file(folder, "llama-spm", keys, markers))


def test_a_gemma_vocabulary_puts_no_space_before_a_text(tmp_path):
    assert gemma(tmp_path).encode("Hello<end_of_turn>Hi", special=True) == [1, 10994, 31999, 18567]
    stated = gemma(tmp_path, **{"tokenizer.ggml.add_space_prefix": True})
    assert stated.encode("Hello") == [1, 15043]


def test_a_gemma_model_puts_no_space_before_a_text(tmp_path):
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.add_bos_token": False}
    model = llamalab.load(altered(tmp_path, "gemma3", keys), backend="numpy")
    assert model.tokenizer.encode("a") == [model.file.metadata["tokenizer.ggml.tokens"].index("a")]


def test_ollamas_gemma_chats_in_gemmas_format_and_a_base_model_does_not(tmp_path):
    assert gemma(tmp_path).render_chat(CHAT) == (
        "<s><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )
    with refused("no chat template"):
        gemma(tmp_path, **{"tokenizer.ggml.add_space_prefix": False}).render_chat(CHAT)


@pytest.mark.parametrize("name", ["llama-bpe", "refact"])
def test_an_unnamed_pre_tokenizer_is_known_by_its_vocabulary(tmp_path, name):
    path = vocabulary_file(tmp_path, name, {PRE: "default", "general.architecture": "llama"})
    with warnings.catch_warnings(action="error"):
        ids = llamalab.load_tokenizer(path).encode(TEXT)
    assert ids == llamalab.load_tokenizer(public(f"vocab/{name}.gguf")).encode(TEXT)


@pytest.mark.parametrize("unnamed", ["default", "", None])
@pytest.mark.parametrize(
    ("name", "pre"),
    [("mistral3", "tekken"), ("qwen2", "qwen2"), ("qwen3moe", "qwen2"), ("qwen35", "qwen35")],
)
def test_an_unnamed_pre_tokenizer_is_the_familys(tmp_path, name, pre, unnamed):
    with warnings.catch_warnings(action="error"):
        ours = llamalab.load_tokenizer(altered(tmp_path, name, {PRE: unnamed}))
    named = llamalab.load_tokenizer(altered(tmp_path, name, {PRE: pre}))
    assert ours.encode(TEXT) == named.encode(TEXT) and ours._scheme.words(TEXT) == named._scheme.words(TEXT)


def test_every_id_in_ollamas_list_ends_a_reply(tmp_path):
    path = altered(tmp_path, metadata={"tokenizer.ggml.eos_token_ids": [1, 106, 246, 9999, -1]})
    assert llamalab.load_tokenizer(path).stop_ids == llamalab.load_tokenizer(tiny_path()).stop_ids | {
        1,
        106,
        246,
    }


def test_qwen_composes_accents_whoever_wrote_the_file():
    tokenizer = llamalab.load_tokenizer(public("vocab/qwen2.gguf"))
    assert tokenizer.encode("cafe\u0301") == tokenizer.encode("caf\u00e9")


def test_ollamas_padding_is_not_text(tmp_path):
    keys = tiny().file.metadata
    tokens, types = keys["tokenizer.ggml.tokens"][:-1], keys["tokenizer.ggml.token_type"][:-1]
    ollamas, ours = (
        llamalab.load(
            altered(
                tmp_path,
                metadata={
                    "tokenizer.ggml.tokens": [*tokens, name],
                    "tokenizer.ggml.token_type": [*types, kind],
                },
            ),
            backend="numpy",
        )
        for name, kind in (("[PAD0]", 4), ("[PAD319]", 5))
    )
    assert ollamas.tokenizer.decode([319]) == "" and 319 not in ollamas.tokenizer.encode("[PAD0]")
    assert measure.compare_models(ollamas, ours, "The lamp").kl == 0


def test_ollamas_gemma_may_list_an_image_token_that_has_no_embedding(tmp_path):
    keys = tiny("gemma3").file.metadata
    more = {"tokenizer.ggml.tokens": "<image_soft_token>", "tokenizer.ggml.token_type": 4}
    path = altered(tmp_path, "gemma3", {key: [*keys[key], last] for key, last in more.items()})
    greedy = dict(temperature=0, max_tokens=4)
    reply = llamalab.load(path, backend="numpy").generate("The lamp", **greedy)
    assert reply.ids == tiny("gemma3").generate("The lamp", **greedy).ids
