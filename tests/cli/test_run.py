import io
import json

import pytest

from llamalab.cli import main
from llamalab.model.model import Model
from tests.support import altered, tiny_path

MODEL = str(tiny_path())
GREEDY = ["--backend", "numpy", "--temperature", "0", "--max-tokens", "3"]


@pytest.fixture
def prompts(monkeypatch):
    """The text of each prompt that reaches the model."""
    seen, stream = [], Model.stream

    def spy(model, prompt, **options):
        keywords = {
            key: options[key] for key in options.keys() & {"continue_final_message", "chat_template_kwargs"}
        }
        seen.append(model.tokenizer.render_chat(prompt, **keywords))
        return stream(model, prompt, **options)

    monkeypatch.setattr(Model, "stream", spy)
    return seen


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("last", ["/exit", "exit", "Quit "])
def test_commands_do_not_go_to_the_model(prompts, monkeypatch, capsys, last):
    monkeypatch.setattr("sys.stdin", io.StringIO(f"One\n/help\n/rest\n/reset\nOne\n exit\n{last}\nTwo\n"))
    assert main(["run", MODEL, "--system", "Be brief", *GREEDY]) == 0
    first, after_reset, escaped = prompts
    assert first == after_reset and "Be brief" in first and "user\n exit" in escaped
    assert capsys.readouterr().err.count("/reset  forget") == 2


def test_a_full_context_does_not_end_the_chat(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", Keyboard("Hi\n" + "word " * 99 + "\n/reset\nHi\n"))
    assert main(["run", MODEL, "--context", "64", *GREEDY]) == 0
    notes = capsys.readouterr().err
    assert "/reset forgets" in notes and notes.count("3 tokens,") == 2


def test_a_question_with_no_answer_points_to_chat(default_model, capsys):
    command = ["run", "-p", "Why is the sky blue?", *GREEDY]
    assert main(command) == 0 and "add --chat" in capsys.readouterr().err
    assert main([*command, "--chat"]) == 0
    output = capsys.readouterr()
    assert output.out.startswith("The sky") and "--chat" not in output.err


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (["Why is the sky blue?"], "--chat -p"),
        (["hello"], "--chat -p"),
        (["owner/repo"], "write hf://owner/repo"),
        (["owner/repo:Q4_K_M"], "write hf://owner/repo/FILE.gguf"),
        (["my model.gguf"], "my model.gguf does not exist"),
        ([MODEL, "--chat-template-kwargs", "enable_thinking"], "NAME=VALUE"),
        ([MODEL, "--chat-template-kwargs", "{'a': 1}"], "not valid JSON"),
        ([MODEL, "--chat-template", "rag"], "It has ['default']"),
        ([MODEL, "--tools", "absent.json"], "absent.json does not exist"),
    ],
)
def test_a_mistake_gets_a_hint(capsys, words, hint):
    assert main(["run", *words, *GREEDY]) == 1
    assert hint in capsys.readouterr().err


def test_each_reply_begins_with_the_prefill(prompts, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    assert main(["run", MODEL, "--prefill", "I think", *GREEDY]) == 0
    assert (
        all(prompt.endswith("assistant\nI think") for prompt in prompts) and prompts[1].count("I think") == 2
    )
    assert capsys.readouterr().out.count("I think") == 2


@pytest.mark.parametrize(
    ("words", "prompt"),
    [
        (["--chat-template-kwargs", "enable_thinking=False"], "[false, null]"),
        (
            ["--chat-template-kwargs", "enable_thinking=true", "--chat-template-kwargs", "effort=low"],
            '[true, "low"]',
        ),
        (["--chat-template-kwargs", '{"enable_thinking": false, "effort": 2}'], "[false, 2]"),
        (["--tools", "tools.json"], "forecast"),
        (["--chat-template", "rag"], "rag: Hi"),
        (["--chat-template", "mine.jinja"], "mine: Hi"),
    ],
)
def test_the_templates_flags(prompts, tmp_path, monkeypatch, words, prompt):
    templates = {
        "tokenizer.chat_template": "{{ [enable_thinking, effort or none] | tojson }}",
        "tokenizer.chat_template.tool_use": "{{ tools[0].name }}",
        "tokenizer.chat_template.rag": "rag: {{ messages[0].content }}",
    }
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tools.json").write_text(json.dumps([{"name": "forecast"}]), encoding="utf-8-sig")
    (tmp_path / "mine.jinja").write_text("mine: {{ messages[0].content }}\n")
    assert main(["run", str(altered(tmp_path, metadata=templates)), "-p", "Hi", *words, *GREEDY]) == 0
    assert prompts == [prompt]


def test_the_penalty_and_the_cache_type_reach_the_model(monkeypatch, capsys):
    seen, stream = [], Model.stream

    def spy(model, prompt, **options):
        seen.append((model.config.cache_type, options["repetition_penalty"]))
        return stream(model, prompt, **options)

    monkeypatch.setattr(Model, "stream", spy)
    assert (
        main(["run", MODEL, "-p", "Hi", *GREEDY, "--repetition-penalty", "1.5", "--cache-type", "F16"]) == 0
    )
    assert seen == [("f16", 1.5)]
    assert main(["run", "absent.gguf", "--repetition-penalty", "0"]) == 1
    assert "repetition_penalty must be" in capsys.readouterr().err


def test_a_template_file_may_have_any_line_ends_but_not_be_empty(prompts, tmp_path, capsys):
    words = ["run", MODEL, "-p", "Hi", "--chat-template", str(path := tmp_path / "mine.jinja"), *GREEDY]
    path.write_bytes(b"\r")
    assert main(words) == 1 and "mine.jinja is empty" in capsys.readouterr().err
    path.write_bytes("a\rb\r\n{{ messages[0].content }}".encode("utf-16"))
    assert main(words) == 0 and prompts == ["a\nb\nHi"]


def test_a_schema_prints_only_json_and_says_when_it_is_cut_short(tmp_path, capsys):
    schema = {"const": {"a": "\x9b é"}}
    (path := tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    assert main(["run", MODEL, "-p", "Hi?", "--json-schema", str(path), *GREEDY, "--max-tokens", "40"]) == 0
    output = capsys.readouterr()
    assert json.loads(output.out) == schema["const"] and "\x9b" not in output.out and "cut" not in output.err
    assert main(["run", MODEL, "-p", "Hi", "--chat", "--json-schema", json.dumps(schema), *GREEDY]) == 0
    assert "cut short. Raise --max-tokens" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        (['{"type": "thing"}'], "Invalid type"),
        (["{"], "not valid JSON"),
        (["{}", "--prefill", "A"], "--prefill"),
    ],
)
def test_a_bad_schema_is_refused_before_the_model_is_opened(capsys, words, hint):
    assert main(["run", "missing.gguf", "-p", "Hi", "--json-schema", *words]) == 1
    assert hint in capsys.readouterr().err


def test_a_bad_line_of_piped_prompts_is_named_and_the_earlier_replies_are_out(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\n" + "word " * 99 + "\n"))
    assert main(["run", MODEL, "--context", "64", *GREEDY]) == 1
    output = capsys.readouterr()
    assert output.out.strip() and "Line 2 of the input" in output.err
