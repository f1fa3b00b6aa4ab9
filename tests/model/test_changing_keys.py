"""`convert --set` and `save(metadata=)` refuse a change that would do nothing, or would break the file."""

import gguf
import pytest
from gguf import GGUFValueType as Type

import llamalab
from llamalab.cli import main
from llamalab.files import standard_keys
from tests.support import altered, gguf_of, read_with_gguf, refused, tiny, tiny_path

pytestmark = pytest.mark.filterwarnings("error::llamalab.LlamalabWarning")
TEMPLATE = "{% for message in messages %}\n«{{ message.content }}»\n{% endfor %}"


def convert(source, target, *settings):
    return main(["convert", str(source), str(target), *(f"--set={setting}" for setting in settings)])


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("llama.rope.theta", 5e5, "Did you mean 'llama.rope.freq_base'"),
        ("rope_theta", 5e5, "Did you mean 'llama.rope.freq_base'"),
        ("max_position_embeddings", 512, "Did you mean 'llama.context_length'"),
        ("qwen2.rope.freq_base", 5e5, "Did you mean 'llama.rope.freq_base'"),
        ("lama.context_length", 512, "Did you mean 'llama.context_length'"),
        ("llama.context_lenght", 512, "Did you mean 'llama.context_length'"),
        ("head_count", 7, "Did you mean 'llama.attention.head_count'"),
        ("rope.scaling.factor", 4, "Did you mean 'llama.rope.scaling.factor'"),
        ("general.nmae", "Mine", "Did you mean 'general.name'"),
        ("tokenizer.eos_token_id", 3, "Did you mean 'tokenizer.ggml.eos_token_id'"),
        ("general.sampling.temperature", 0.5, "Did you mean 'general.sampling.temp'"),
        ("llama.attention.head_count", 7, "7 query heads"),
        ("llama.block_count", 1, "no use for"),
        ("llama.feed_forward_length", 128, r"should have \(128, 64\)"),
        ("llama.rope.scaling.type", "yran", "'yran'"),
        ("llama.attention.clamp_kqv", 8, "clamp_kqv"),
        ("general.architecture", "qwen2", "lacks the key qwen2"),
        ("tokenizer.ggml.eos_token_id", 9999, "has 320 tokens"),
        ("tokenizer.ggml.model", "bert", "'bert'"),
        ("tokenizer.chat_template", "missing.jinja", "missing.jinja"),
        ("tokenizer.chat_template", "{% for %}", "template"),
    ],
)
def test_a_change_is_refused_and_no_file_is_left(tmp_path, capsys, key, value, message):
    target = tmp_path / "m.gguf"
    with refused(message) as caught:
        llamalab.convert(tiny_path(), target, metadata={key: value})
    with refused(message):
        tiny().save(target, metadata={key: value})
    assert convert(tiny_path(), target, f"{key}={value}") != 0
    assert key in capsys.readouterr().err and key in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_removing_a_key(tmp_path):
    target = tmp_path / "m.gguf"
    with refused("Did you mean 'llama.context_length'"):
        llamalab.convert(tiny_path(), target, metadata={"llama.context_lenght": None})
    with refused("lacks the key llama.context_length"):
        llamalab.convert(tiny_path(), target, metadata={"llama.context_length": None})
    with pytest.warns(llamalab.LlamalabWarning, match="no key 'general.url' to remove"):
        llamalab.convert(tiny_path(), target, metadata={"general.url": None})


def test_a_broken_file_can_be_mended_and_one_that_does_not_run_can_be_changed(tmp_path):
    broken = altered(tmp_path, metadata={"llama.feed_forward_length": 95})
    assert convert(broken, tmp_path / "mended.gguf", "llama.feed_forward_length=96") == 0
    assert llamalab.load(tmp_path / "mended.gguf", backend="numpy").config.ffn_dim == 96
    assert (
        convert(gguf_of(tmp_path, "falcon", {}), tmp_path / "new.gguf", "falcon.attention.clamp_kqv=8") == 0
    )


@pytest.mark.parametrize("key", ["tokenizer.chat_template", "tokenizer.chat_template.tool_use"])
def test_a_templates_file_is_read(tmp_path, monkeypatch, key):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert convert(tiny_path(), "0.gguf", f"{key}=t.jinja") == 0
    for index, value in enumerate(["t.jinja", tmp_path / "t.jinja", TEMPLATE], 1):
        tiny().save(f"{index}.gguf", metadata={key: value})
    for index in range(4):
        assert read_with_gguf(f"{index}.gguf")[0][key] == (TEMPLATE, Type.STRING)


@pytest.mark.parametrize("contents", [b"no Jinja here", b"\xff\xfe{{", b'{"chat_template": "{{ x }}"}'])
def test_a_file_that_is_no_template_is_refused(tmp_path, contents):
    (path := tmp_path / "t.txt").write_bytes(contents)
    with refused("t.txt"):
        tiny().save(tmp_path / "m.gguf", metadata={"tokenizer.chat_template": path})


def test_types_do_not_depend_on_the_version_of_the_gguf_package(tmp_path, monkeypatch, request):
    """gguf 0.17.1 has no method for any of these keys."""
    floats = ["gemma3.rope.freq_base_swa", "gemma3.rope.scaling.yarn_beta_fast", "general.sampling.temp"]
    for method in ("add_rope_freq_base_swa", "add_rope_scaling_yarn_beta_fast", "add_sampling_temp"):
        monkeypatch.delattr(gguf.GGUFWriter, method, raising=False)
    standard_keys.standard_types.cache_clear()
    request.addfinalizer(standard_keys.standard_types.cache_clear)
    for stored in (None, 10_000):  # absent, or an integer as release 0.2.0 could write it
        source, target = altered(tmp_path, "gemma3", {floats[0]: stored}), tmp_path / f"{stored}.gguf"
        assert convert(source, target, *(f"{key}=10000" for key in floats)) == 0
        assert [read_with_gguf(target)[0][key] for key in floats] == [(10_000.0, Type.FLOAT32)] * 3
