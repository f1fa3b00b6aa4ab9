"""json_schema=. The jsonschema package judges the replies."""

import json

import jsonschema
import numpy as np
import pytest

import llamalab
from tests.support import altered, counting, refused, tiny

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["cat", "🦙", "cafe\u0301", "<|im_end|>", None]}},
}
SCHEMAS = [
    PERSON,
    {"type": "integer", "minimum": -30, "maximum": 500},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "pattern": "^[a-c]{2} \\d$"}]},
]
CHAT = [{"role": "user", "content": "Who is it?"}]


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """The tiny model, with a vocabulary like Llama 2's that is shorter than its table of embeddings."""
    pieces = ["▁", "▁{", '▁{"', '{"', '":', "▁1", "▁t", "name", '▁"', "a", "e"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    keys = {
        "model": "llama", "tokens": tokens, "token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "merges": None, "pre": None, "bos_token_id": 1, "eos_token_id": 2,
    }  # fmt: skip
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return llamalab.load(altered(tmp_path_factory.mktemp("pieces"), metadata=metadata), backend="numpy")


def assert_fits(result, schema):
    assert result.stop_reason == "stop_token" and result.text == result.text.strip()
    jsonschema.validate(json.loads(result.text), schema)


@pytest.mark.parametrize("schema", SCHEMAS, ids=["object", "integer", "anyOf"])
def test_every_sampled_reply_of_a_batch_fits(backend, schema, sentencepiece):
    model = sentencepiece if backend == "numpy" else tiny(backend=backend)
    prompts, settings = [CHAT, "Hi"] * 10, dict(json_schema=schema, temperature=3, top_p=0.95, max_tokens=150)
    results = model.generate_many(prompts, seed=0, repetition_penalty=1.2, **settings)
    for result in results:
        assert_fits(result, schema)
    assert len({result.text for result in results}) > 3
    stream = model.stream(prompts[3], seed=3, repetition_penalty=1.2, **settings)
    assert "".join(token.text for token in stream) == results[3].text


def test_a_sentencepiece_message_may_open_with_its_usual_space(sentencepiece):
    [brace] = sentencepiece.tokenizer.encode("{", bos=False)
    assert sentencepiece.tokenizer.token_bytes(brace) == b" {"

    def eager(ids, logits):
        logits[brace] += 100
        return logits

    settings = dict(json_schema={"const": {}}, logits_processor=eager, temperature=0)
    answer, continuation = (sentencepiece.generate(prompt, **settings) for prompt in (CHAT, "Hi"))
    assert answer.text == continuation.text == "{}"
    assert answer.ids[0] == brace != continuation.ids[0]


@pytest.mark.parametrize("name", ["llama2", "qwen35"])
def test_a_draft_changes_no_greedy_reply_and_guesses_within_the_schema(name):
    model, settings = tiny(name), dict(json_schema=PERSON, max_tokens=150)
    prompt = '{"name": "a", "age": 1} {"name": "b", "age": 2} '
    plain = model.generate(prompt, temperature=0, **settings)
    for draft in ("lookup", model):
        drafted = model.generate(prompt, temperature=0, draft=draft, **settings)
        assert drafted.ids == plain.ids and drafted.accepted > 0
        for result in model.generate_many([prompt] * 4, temperature=3, seed=0, draft=draft, **settings):
            assert_fits(result, PERSON)
    assert drafted.accepted == drafted.drafted


def test_a_reply_says_max_tokens_only_if_it_was_cut_short():
    model, settings = tiny(), dict(json_schema=PERSON, temperature=0)
    whole = model.generate(CHAT, **settings)
    for draft in (None, model):
        assert_fits(model.generate(CHAT, max_tokens=len(whole.ids), draft=draft, **settings), PERSON)
        cut = model.generate(CHAT, max_tokens=len(whole.ids) - 1, draft=draft, **settings)
        assert (cut.stop_reason, cut.ids) == ("max_tokens", whole.ids[:-1])


def test_a_tokens_probability_is_still_the_models_own():
    model = tiny()
    tokens = list(model.stream([5, 6], json_schema=PERSON, repetition_penalty=2, seed=0))
    wanted = np.exp(model.log_probs([token.id for token in tokens], prefix=[5, 6]))
    np.testing.assert_allclose([token.probability for token in tokens], wanted, rtol=1e-3)


def test_a_processor_cannot_lift_the_mask():
    settings = dict(json_schema=PERSON, seed=0)
    assert_fits(tiny().generate(CHAT, logits_processor=lambda ids, logits: 0 * logits, **settings), PERSON)
    with refused("every token that json_schema allows"):
        tiny().generate(CHAT, logits_processor=lambda _, x: np.where(np.arange(320), -np.inf, x), **settings)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "array", "uniqueItems": True}, r'Unimplemented keys: \["uniqueItems"\]\. Change'),
        ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ({"oneOf": [{"type": "integer"}, {"minimum": 2}]}, "write anyOf"),
        ({"type": "integer", "minimum": 5, "maximum": 2}, "Unsatisfiable"),
        ({"type": "string", "pattern": "(?=a)b"}, "look-ahead"),
        ({"$ref": "#/$defs/missing"}, "does not exist"),
        ({"items": {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}}, "0 cannot be excluded"),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, "0 cannot be excluded"),
        ({"enum": [2**60 + 1]}, "more digits"),
        ({"$ref": "#"}, "json_schema"),
        ({"name": "string"}, 'no "type"'),
        ({"enum": [{1, 2}]}, "only what JSON can"),
        ('{"type": "object"}', "must be a dict"),
    ],
)
def test_a_schema_that_cannot_be_followed_is_refused_before_any_work(schema, message):
    model, fed = counting(tiny())
    with refused(message):
        model.stream(CHAT, json_schema=schema)
    with refused(message):
        model.generate_many([CHAT], json_schema=schema)
    assert fed == []


@pytest.mark.default_model
def test_the_default_model_extracts_a_person():
    chat = [{"role": "user", "content": "Give the name and age as JSON: Maria is 34 years old."}]
    schema = PERSON | {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    result = llamalab.load(backend="numba").generate(chat, json_schema=schema, temperature=0, max_tokens=24)
    assert json.loads(result.text) == {"name": "Maria", "age": 34}
