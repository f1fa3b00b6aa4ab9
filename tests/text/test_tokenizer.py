import functools
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

import llamalab
from llamalab.files.metadata import Metadata
from llamalab.model.families import read_tokenizer
from llamalab.text.merging import merge
from llamalab.text.splitting import SPLITTERS
from llamalab.text.tokenizer import StreamDecoder, Tokenizer
from tests.data import make_splitters
from tests.support import DATA, altered, llama_cpps_cases, public, refused, tiny_path

VOCABULARIES = ["gpt-2", "llama-bpe", "llama-spm", "phi-3", "qwen2", "refact"]


@functools.cache
def vocabulary(name):
    return llamalab.load_tokenizer(tiny_path() if name == "tiny" else public(f"vocab/{name}.gguf"))


@pytest.mark.parametrize("name", VOCABULARIES)
def test_llama_cpps_46_cases(name):
    for text, ids in llama_cpps_cases(name):
        assert vocabulary(name).encode(text, bos=False) == ids


@pytest.mark.parametrize("name", ["tiny", "llama-bpe", "llama-spm", "qwen2"])
def test_decoding_undoes_encoding(name):
    tokenizer = vocabulary(name)

    # SentencePiece spells a space as ▁, and so cannot tell the two apart.
    @given(
        st.lists(st.text(st.characters(codec="utf-8", exclude_characters="▁")) | st.just("<|im_end|></s> "))
    )
    def check(pieces):
        for special in (False, True):
            text = unicodedata.normalize("NFC", "".join(pieces))  # as Qwen does
            assert tokenizer.decode(tokenizer.encode(text, False, special)) == text

    check()


@pytest.mark.parametrize(
    ("name", "text", "special", "ids"),
    [
        ("llama-bpe", " Việt", False, [128000, 101798]),
        ("llama-bpe", "1234567", False, [128000, 4513, 10961, 22]),
        ("qwen2", "<think>", False, [151667]),
        ("qwen2", "e\u0301", False, [963]),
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
    # With <|fim_pad|>, <|repo_name|> and <|file_sep|>, and without the ordinary token "</s>"
    assert vocabulary("qwen2").stop_ids == {151643, 151645, 151662, 151663, 151664}


def changed(path, keys, respelt=None):
    """A file's tokenizer, with other keys and with {id: (spelling, type)}."""
    metadata = llamalab.open_gguf(path).metadata | keys
    for column, key in enumerate(("tokenizer.ggml.tokens", "tokenizer.ggml.token_type")):
        new = {i: token[column] for i, token in (respelt or {}).items()}
        metadata[key] = [new.get(i, old) for i, old in enumerate(metadata[key])]
    return read_tokenizer(Metadata(metadata, "test.gguf"))


@pytest.mark.parametrize("kind", [1, 3, 4], ids=["normal", "control", "user-defined"])
@pytest.mark.parametrize(
    "spelling", ["<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<|eot_id|>", "<|im_end|>", "<end_of_turn>"]
)
def test_a_marker_stops_a_reply_whatever_its_type(spelling, kind):
    tokenizer = changed(tiny_path(), {"tokenizer.ggml.eos_token_id": 0}, {2: (spelling, kind)})
    assert tokenizer.stop_ids == {0, 2}
    assert tokenizer.encode(spelling, False, special=True) == [2] and 2 not in tokenizer.encode(spelling)


def test_gemmas_ways():
    keys = {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.eos_token_id": 0}
    keys["tokenizer.chat_template"] = "<start_of_turn>{{ messages[0].content }}<end_of_turn>"
    respelt = {2: ("</s>", 4), 31998: ("<start_of_turn>", 4), 31999: ("<end_of_turn>", 3)}
    tokenizer = changed(public("vocab/llama-spm.gguf"), keys, respelt)
    assert tokenizer.stop_ids == {0, 31999}  # not the HTML tag
    for text, ids in (("Hello", [10994]), (" Hello", [15043]), ("<end_of_turn>Hi", [31999, 18567])):
        assert tokenizer.encode(text, False, special=True) == ids and tokenizer.decode(ids) == text
    assert tokenizer.encode_chat([{"role": "user", "content": "<start_of_turn>"}]).count(31998) == 1


def test_phi3_is_known_by_its_architecture():
    text, path = "<|user|>\nHi<|end|>\n<|assistant|>\n", public("vocab/phi-3.gguf")
    renamed = changed(path, {"general.name": "Phi 3.5 Mini Instruct"})
    assert renamed.encode(text, special=True) == [1, 32010, 6324, 32007, 32001]
    assert len(changed(path, {"general.architecture": "llama"}).encode(text, special=True)) == 11


def test_a_byte_level_phi_keeps_its_white_space():
    tokenizer = changed(tiny_path("phi3"), {"general.name": "phi3"})
    assert tokenizer.decode(tokenizer.encode("<|im_end|>\n", special=True)) == "<|im_end|>\n"


def test_each_name_of_a_splitter_cuts_as_in_llama_cpp():
    tokens, merges = make_splitters.vocabulary()
    for line in map(json.loads, (DATA / "splitters.jsonl").read_text().splitlines()):
        for name in line["names"].split():
            keys = dict(model="gpt2", pre=name, tokens=tokens, merges=merges, bos_token_id=0)
            keys["normalizer.nfc"] = False  # which llama.cpp does not apply
            tokenizer = Tokenizer(Metadata({f"tokenizer.ggml.{k}": v for k, v in keys.items()}, name))
            assert tokenizer.encode(make_splitters.TEXT) == line["ids"], name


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
        ("qwen2", ["é", "\u0301t", "\u0301\u0301!", "1", "2"]),
        ("qwen35", ["é\u0301t\u0301\u0301", "!", "1", "2"]),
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


def test_an_unnamed_splitter_is_refused_with_advice_that_works(tmp_path):
    unnamed = altered(tmp_path, metadata={"tokenizer.ggml.pre": None})
    with refused("--set tokenizer.ggml.pre="):
        llamalab.load_tokenizer(unnamed)
    llamalab.convert(unnamed, named := tmp_path / "named.gguf", metadata={"tokenizer.ggml.pre": "gpt-2"})
    tokenizer = llamalab.load_tokenizer(named)
    assert tokenizer.decode(tokenizer.encode("Hi there", False)) == "Hi there"


def test_bad_arguments():
    for text in (b"bytes", None, "\ud83d"):
        with refused("must be a str|half a character"):
            vocabulary("tiny").encode(text)
    for ids in ([320], [-1], [1.5], [[1]], "abc"):
        with refused("outside the vocabulary|whole numbers"):
            vocabulary("tiny").decode(ids)
