"""A converted checkpoint tokenizes and stops as it does in transformers."""

import hashlib
import json
import shutil
import subprocess

import gguf
import numpy as np
import pytest
import safetensors.numpy

import llamalab
from llamalab.text import splitting
from tests.data.make_tokenizers import CASES, CHAT, TEXTS, write_tokenizer
from tests.support import DATA, llama_cpps_cases, program, public, read_with_gguf, refused

RECORD = json.loads((DATA / "tokenizers.json").read_text(encoding="utf-8"))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | changes))


def template_of(*pieces):
    """A post-processor that puts these special tokens around the text, which is None."""
    single = [{"SpecialToken": {"id": piece}} if piece else {"Sequence": {"id": "A"}} for piece in pieces]
    return {"type": "TemplateProcessing", "single": single}


def checkpoint(tmp_path, name, vocabularies=RECORD["vocabularies"]):
    """A tiny model with the tokenizer of this case, and with as many embeddings as that has tokens."""
    folder = shutil.copytree(DATA / "safetensors/mistral", tmp_path / "checkpoint")
    write_tokenizer(folder, vocabularies, CASES[name])
    size = len(vocabularies[CASES[name]["vocabulary"]]["vocab"])
    tensors = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    for key in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[key] = np.resize(tensors[key], (size, tensors[key].shape[1]))
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(tensors))
    return folder


def converted(folder):
    return llamalab.convert(folder, folder.with_suffix(".gguf"))


def tokenizer_of(folder):
    return llamalab.load_tokenizer(converted(folder))


@pytest.mark.parametrize("name", CASES)
def test_the_ids_are_those_of_transformers(tmp_path, name):
    tokenizer, theirs = tokenizer_of(checkpoint(tmp_path, name)), RECORD["ids"][name]
    for text, ids in zip(TEXTS, theirs["texts"], strict=True):
        assert tokenizer.encode(text, special=True) == ids, text
    assert tokenizer.encode_chat(CHAT) == theirs["chat"]


@pytest.mark.parametrize("name", CASES)
def test_a_message_never_spells_a_control_token(tmp_path, name):
    tokenizer = tokenizer_of(checkpoint(tmp_path, name))
    ids = tokenizer.encode_chat([{"role": "user", "content": "a <mask> <|end|> <s>"}])
    assert not {1, 4, 5} & set(ids) and "a <mask> <|end|> <s>" in tokenizer.decode(ids)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("Prepend", " The lamp</s> is<think>lit 🦙"),
        ("Prepend, with normalised tokens", "it <think> is </s>lit"),
        ("Metaspace first, as Mistral", "The lamp</s> is<think>lit"),
        ("Gemma", " The lamp</s> is<think>lit"),
    ],
)
def test_decoding_gives_back_the_spaces(tmp_path, name, text):
    tokenizer = tokenizer_of(checkpoint(tmp_path, name))
    assert tokenizer.decode(tokenizer.encode(text, special=True)) == f"<s>{text}"


def test_the_post_processor_says_which_tokens_go_around_a_text(tmp_path):
    folder = checkpoint(tmp_path, "Prepend")
    edit(folder / "tokenizer.json", post_processor=template_of("<|user|>", None, "<|end|>"))
    tokenizer = tokenizer_of(folder)
    assert tokenizer.encode("") == [3, 4] and 2 in tokenizer.stop_ids


def test_a_text_that_continues_another_gets_no_prefix(tmp_path):
    model = llamalab.load(converted(checkpoint(tmp_path, "Llama 2")), backend="numpy")
    whole = model.log_probs("The lamp, and")
    rest = model.log_probs(", and", prefix="The lamp")
    np.testing.assert_allclose(np.append(model.log_probs("The lamp"), rest), whole, atol=1e-4)


@pytest.mark.parametrize("name", ["Prepend", "Llama 2", "Gemma"])
def test_llama_cpp_tokenizes_our_file_as_transformers_does(tmp_path, name):
    path, text = converted(checkpoint(tmp_path, name)), "\tcafe\u0301 caf\u00e9 \U0001f999 2024"
    for prompt in (text, "The lamp"):
        command = [program("llama-tokenize"), "-m", path, "--stdin", "--ids", "--log-disable"]
        output = subprocess.run(command, input=prompt.encode(), capture_output=True, check=True).stdout
        assert json.loads(output) == RECORD["ids"][name]["texts"][TEXTS.index(prompt)]


def test_llama_2s_vocabulary_as_a_tokenizer_json_passes_llama_cpps_cases(tmp_path):
    """transformers lists every pair that spells a token as a merge, in the order of the tokens' scores."""
    keys = llamalab.open_gguf(public("vocab/llama-spm.gguf")).metadata
    ids = {token: i for i, token in enumerate(keys["tokenizer.ggml.tokens"])}
    pairs = [(token[:cut], token[cut:]) for token in ids for cut in range(1, len(token))]
    merges = [(left, right) for left, right in pairs if left in ids and right in ids]
    merges.sort(key=lambda pair: -keys["tokenizer.ggml.scores"][ids["".join(pair)]])
    for token in ("<|user|>", "<|end|>", "<mask>", "<think>"):
        ids[token] = len(ids)
    model = {"type": "BPE", "byte_fallback": True, "vocab": ids, "merges": merges}
    tokenizer = tokenizer_of(checkpoint(tmp_path, "Prepend", {"pieces": model}))
    for text, theirs in llama_cpps_cases("llama-spm"):
        assert tokenizer.encode(text, bos=False) == theirs


def test_an_added_run_of_spaces_is_still_merged_and_decoded_as_spaces(tmp_path):
    """Gemma lists its runs of ▁ among the added tokens, and an image token that has no embedding."""
    folder, ids = checkpoint(tmp_path, "Gemma"), RECORD["vocabularies"]["pieces"]["vocab"]
    added = {ids["▁▁"]: {"content": "▁▁"}, len(ids): {"content": "<image_soft_token>", "special": True}}
    edit(folder / "tokenizer_config.json", added_tokens_decoder=added)
    tokenizer = tokenizer_of(folder)
    assert tokenizer.encode("  ", bos=False) == [ids["▁▁"]] and tokenizer.decode([ids["▁▁"]]) == "  "
    assert len(tokenizer) == len(ids)


@pytest.mark.parametrize(
    ("pattern", "digest"),
    [(splitting.LLAMA3, "d98f9631"), (splitting.QWEN2, "1ff7f410"), (splitting.QWEN35, "00431aed")],
)
def test_our_patterns_are_spelt_as_in_real_checkpoints(pattern, digest):
    """A pre-tokenizer is recognised by its pattern's text. Ollama knows these by their SHA-256."""
    assert hashlib.sha256(pattern.encode()).hexdigest().startswith(digest)


@pytest.mark.parametrize(
    ("name", "pattern", "behavior", "whole_words"),
    [
        ("tekken", splitting.TEKKEN, "Isolated", True),
        ("qwen35", splitting.QWEN35, "Isolated", False),
        ("gpt-4o", splitting.GPT4O, "Removed", False),
        ("llama-bpe", splitting.LLAMA3, "Isolated", True),
        ("qwen2", splitting.QWEN2, "Isolated", True),
    ],
    ids=lambda value: str(value)[:9],
)
def test_a_pre_tokenizer_gets_llama_cpps_name(tmp_path, name, pattern, behavior, whole_words):
    folder = checkpoint(tmp_path, "bytes, with whole words" if whole_words else "bytes")
    split = dict(type="Split", pattern={"Regex": pattern}, behavior=behavior, invert=behavior == "Removed")
    steps = [split, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}]
    edit(folder / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    tokenizer = llamalab.load_tokenizer(path := converted(folder))
    assert llamalab.open_gguf(path).metadata["tokenizer.ggml.pre"] == name
    assert (len(tokenizer.encode(" llamas", bos=False)) == 1) == whole_words
    assert tokenizer.encode("e\u0301") != tokenizer.encode("é")  # this checkpoint does not ask for NFC


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": {"type": "Unigram", "vocab": []}}, "Unigram"),
        ({"model": RECORD["vocabularies"]["pieces"] | {"byte_fallback": False}}, "byte_fallback"),
        ({"normalizer": {"type": "NFKC"}}, "NFKC"),
        ({"post_processor": template_of("<s>", "<s>", None)}, "more than one token"),
        ({"normalizer": None}, "does not turn spaces"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
    ],
)
def test_a_tokenizer_that_would_give_other_ids_is_refused(tmp_path, changes, message):
    folder = checkpoint(tmp_path, "Prepend")
    edit(folder / "tokenizer.json", **changes)
    with refused(f"tokenizer.json.*{message}"):
        converted(folder)


def test_a_reply_stops_at_every_id_of_the_generation_config(tmp_path):
    folder = shutil.copytree(DATA / "safetensors/llama3-scaled", tmp_path / "checkpoint")
    greedy = dict(temperature=0, max_tokens=8)
    reply = llamalab.load(converted(folder), backend="numpy").generate([5, 6], **greedy).ids
    edit(folder / "generation_config.json", eos_token_id=[0, 1, 246, reply[2]])
    model = llamalab.load(converted(folder), backend="numpy")
    assert model.tokenizer.stop_ids == {0, 1, 2, 246, reply[2]}
    assert model.generate([5, 6], **greedy).ids == reply[: reply.index(reply[2])]


def test_sampling_settings_are_written_as_llama_cpp_writes_them(tmp_path):
    folder = shutil.copytree(DATA / "safetensors/llama3-scaled", tmp_path / "checkpoint")
    settings = dict(temperature=1, top_k=20, top_p=0.75, min_p=None, repetition_penalty=1.25)
    edit(folder / "generation_config.json", **settings)
    written = {key: value for key, value in read_with_gguf(converted(folder))[0].items() if "sampling" in key}
    assert written == {
        "general.sampling.temp": (1.0, gguf.GGUFValueType.FLOAT32),
        "general.sampling.top_k": (20, gguf.GGUFValueType.INT32),
        "general.sampling.top_p": (0.75, gguf.GGUFValueType.FLOAT32),
        "general.sampling.penalty_repeat": (1.25, gguf.GGUFValueType.FLOAT32),
    }
    for wrong in ("many", 2**31):
        edit(folder / "generation_config.json", top_k=wrong)
        with refused("top_k in .*generation_config.json"):
            converted(folder)
