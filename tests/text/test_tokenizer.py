import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamalab
from llamalab.text.merging import merge
from llamalab.text.splitting import SPLITTERS
from llamalab.text.tokenizer import StreamDecoder
from tests.support import altered, public, refused, tiny_path

VOCABULARIES = ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact"]


@functools.cache
def vocabulary(name):
    return llamalab.load_tokenizer(tiny_path() if name == "tiny" else public(f"vocab/{name}.gguf"))


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_46_cases(name):
    texts = public(f"vocab/{name}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = public(f"vocab/{name}.out").read_text().split("\n")[:46]
    assert len(texts) == 46
    assert [vocabulary(name).encode(text, bos=False) for text in texts] == [
        list(map(int, line.split())) for line in lines
    ]


@pytest.mark.parametrize("name", ["tiny", "llama-bpe", "llama-spm", "qwen2"])
def test_decoding_undoes_encoding(name):
    tokenizer = vocabulary(name)

    # SentencePiece spells a space as ▁, and so cannot tell the two apart.
    @given(
        st.lists(st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.just("<|im_end|></s> "))
    )
    def check(pieces):
        for special in (False, True):
            assert tokenizer.decode(tokenizer.encode("".join(pieces), False, special)) == "".join(pieces)

    check()


@pytest.mark.parametrize(
    ("name", "text", "special", "ids"),
    [
        ("llama-bpe", " Việt", False, [128000, 101798]),
        ("llama-bpe", "1234567", False, [128000, 4513, 10961, 22]),
        ("qwen2", "<think>", False, [151667]),
        ("qwen2", "e\u0301", False, [68, 53839]),
        ("llama-spm", "", False, [1]),
        ("llama-spm", " Hello", False, [1, 29871, 15043]),
        ("llama-spm", "</s>Hi", True, [1, 2, 6324]),
        ("phi-3", "<|user|>\nHi<|end|>\n<|assistant|>\n", True, [1, 32010, 6324, 32007, 32001]),
    ],
)
def test_known_ids(name, text, special, ids):
    assert vocabulary(name).encode(text, special=special) == ids


def test_stop_tokens():
    assert vocabulary("llama-bpe").stop_ids == {128001, 128008, 128009}
    assert vocabulary("phi-3").stop_ids == {2, 32000, 32007}
    assert 128247 not in vocabulary("qwen2").stop_ids  # the ordinary token "</s>"


def test_streaming_never_splits_a_character():
    decoder = StreamDecoder(vocabulary("llama-spm"))
    assert [decoder.push(token) for token in (243, 162, 169, 156)] == ["", "", "", "🦙"]


def test_merging_asks_for_few_ranks_on_a_long_run():
    asked = []
    symbols = merge(
        "a" * 100_000, lambda a, b: asked.append(1) or (len(a) if a == b and len(a) < 8 else None)
    )
    assert symbols == ["a" * 8] * 12_500 and len(asked) < 300_000


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("tekken", ["camel", "Case", "'s", " ", "1", "2", "3", "4", ";\n/", "É"]),
        ("gpt-4o", ["camel", "Case's", " ", "123", "4", ";\n/", "É"]),
        ("dbrx", ["camelCase", "'s", " ", "123", "4", ";\n", "/É"]),
    ],
)
def test_splitters_with_no_vocabulary_here(name, words):
    assert SPLITTERS[name].split("".join(words)) == words


def test_a_missing_byte_is_named(default_model):
    with pytest.warns(llamalab.LlamalabWarning, match="0x04"):
        assert default_model.tokenizer.decode(default_model.tokenizer.encode("a\x04b")) == "ab"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "falcon", "pre-tokenizer 'falcon'"),
        ("model", "bert", "tokenizer 'bert'"),
        ("model", None, "no tokenizer"),
        ("tokens", [1, 2], "list of str"),
        ("token_type", [1], "1 items for 320"),
        ("merges", None, "merges"),
    ],
)
def test_an_unknown_or_broken_tokenizer(tmp_path, key, value, message):
    with refused(message):
        llamalab.load_tokenizer(altered(tmp_path, metadata={f"tokenizer.ggml.{key}": value}))


def test_an_unnamed_splitter_is_a_warning(tmp_path):
    with pytest.warns(llamalab.LlamalabWarning, match="pre-tokenizer"):
        llamalab.load_tokenizer(altered(tmp_path, metadata={"tokenizer.ggml.pre": None}))


def test_bad_arguments():
    for text in (b"bytes", None, "\ud83d"):
        with refused("must be a str|half a character"):
            vocabulary("tiny").encode(text)
    for ids in ([320], [-1], [1.5], [[1]], "abc"):
        with refused("outside the vocabulary|whole numbers"):
            vocabulary("tiny").decode(ids)
