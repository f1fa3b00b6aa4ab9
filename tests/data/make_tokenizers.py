"""Record the ids that transformers' AutoTokenizer gives, for each way in which a checkpoint may tokenize.

python make_tokenizers.py OUT.json

The result has two small vocabularies, and cases that each put other settings around one of them.
"""

import json
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
LEARNED_FROM = "The lamp is lit, and the llama reads by it. Then it sleeps in the café.    It hums!  " * 3
TEXTS = [
    "", " ", "The lamp", " The lamp", "  the    llama \n\n reads ", "\tcafe\u0301 caf\u00e9 \U0001f999 2024",
    "<s>The lamp</s>", "<s> The lamp </s> is lit", "it</s><s>it", "<|user|>\n it<|end|>\n<|user|>",
    "the  <mask>  lamp<mask>\u00a0it\u00a0<mask>", "<think>it <think> is<think>", "hum hums inhum (hum)",
    "camelCase's  12345;\n/", " llamas",
]  # fmt: skip
CHAT = [{"role": "user", "content": "The lamp"}, {"role": "assistant", "content": " is lit"}]
TEMPLATE = "{% for message in messages %}<|user|>\n{{ message.content }}{{ eos_token }}\n{% endfor %}"
ADDED = {"<unk>": True, "<s>": True, "</s>": True, "<|user|>": True, "<|end|>": True, "<mask>": True}
ADDED |= {"<think>": False, "hum": False}  # each with whether it is special

REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, REPLACE]}
GEMMA = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
OPTIONS = {"<|user|>": ["rstrip"], "<|end|>": ["rstrip"], "<mask>": ["lstrip"], "hum": ["single_word"]}
NORMALISED = {"<think>": ["normalized"], "</s>": ["normalized"], "<mask>": ["normalized", "lstrip", "rstrip"]}
LLAMA = {"tokenizer_class": "LlamaTokenizer"}


def metaspace(scheme, split=False):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}
    return {"pre_tokenizer": step}


def case(spec, settings=None, options=None, model_type="mistral", vocabulary="pieces", model=None):
    return dict(
        spec=spec,
        settings=settings or {},
        options=options or {},
        model_type=model_type,
        vocabulary=vocabulary,
        model=model or {},
    )


CASES = {
    "Prepend": case({"normalizer": PREPEND}),
    "Prepend, with options, as Phi-3": case({"normalizer": PREPEND}, LLAMA | {"legacy": False}, OPTIONS),
    "Prepend, with normalised tokens": case({"normalizer": PREPEND}, options=NORMALISED),
    "Metaspace first, as Mistral": case(metaspace("first"), LLAMA),
    "Metaspace first, with options": case(metaspace("first"), options=OPTIONS | NORMALISED),
    "Metaspace always": case(metaspace("always"), options=OPTIONS),
    "Metaspace never": case(metaspace("never")),
    "Metaspace that splits": case(metaspace("always", split=True)),
    "Metaspace with NFC": case(metaspace("first") | {"normalizer": {"type": "NFC"}}),
    "Llama 2": case({"normalizer": PREPEND}, LLAMA | {"legacy": False}, model_type="llama"),
    "Llama 2, legacy": case({"normalizer": PREPEND}, LLAMA | {"legacy": True}, NORMALISED, "llama"),
    "Llama 2, no prefix": case({"normalizer": PREPEND}, LLAMA | {"add_prefix_space": False}, None, "llama"),
    "Gemma": case(
        {"normalizer": REPLACE, "pre_tokenizer": GEMMA}, {"tokenizer_class": "GemmaTokenizer"}, None, "llama"
    ),
    "no BOS": case({"normalizer": PREPEND, "post_processor": None}, {"add_bos_token": True}),
    "bytes": case({"pre_tokenizer": BYTE_LEVEL}, vocabulary="bytes"),
    "bytes, with NFC and options": case(
        {"pre_tokenizer": BYTE_LEVEL, "normalizer": {"type": "NFC"}},
        options=OPTIONS | NORMALISED,
        vocabulary="bytes",
    ),
    "bytes, with whole words": case(
        {"pre_tokenizer": BYTE_LEVEL}, vocabulary="bytes", model={"ignore_merges": True}
    ),
}


def write_tokenizer(folder, vocabularies, case):
    """Put the case's tokenizer files in a checkpoint's folder. The tests call this too."""
    model = vocabularies[case["vocabulary"]] | case["model"]
    added = [
        {"id": model["vocab"][text], "content": text, "special": special}
        | {
            name: name in case["options"].get(text, [])
            for name in ("single_word", "lstrip", "rstrip", "normalized")
        }
        for text, special in ADDED.items()
    ]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    bos = {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}}
    post = {"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": bos}
    spec = {"version": "1.0", "added_tokens": added, "post_processor": post, "model": model} | case["spec"]
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    settings |= {"unk_token": "<unk>", "pad_token": "<unk>", "mask_token": "<mask>"} | case["settings"]
    config = json.loads((HERE / "safetensors/mistral/config.json").read_text(encoding="utf-8"))
    config |= {"model_type": case["model_type"], "vocab_size": len(model["vocab"])}
    files = {"tokenizer.json": spec, "tokenizer_config.json": settings, "config.json": config}
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")


def learn(pre_tokenizer, first_tokens, **settings):
    from tokenizers import Tokenizer, models, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    words = [LEARNED_FROM, *LEARNED_FROM.split(), "  ", "    "]
    tokenizer.train_from_iterator(words, trainers.BpeTrainer(vocab_size=70, show_progress=False))
    model = json.loads(tokenizer.to_str())["model"]
    tokens = dict.fromkeys([*ADDED, *first_tokens, *model["vocab"]])
    return model | {"vocab": {token: i for i, token in enumerate(tokens)}} | settings


def record(out):
    from tokenizers.pre_tokenizers import ByteLevel, Metaspace
    from transformers import AutoTokenizer

    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    vocabularies = {
        "pieces": learn(Metaspace(split=False), byte_tokens, byte_fallback=True, unk_token="<unk>"),
        "bytes": learn(ByteLevel(add_prefix_space=False), [*sorted(ByteLevel.alphabet()), "Ġllamas"]),
    }
    results = {}
    for name, one in CASES.items():
        with tempfile.TemporaryDirectory() as folder:
            write_tokenizer(Path(folder), vocabularies, one)
            tokenizer = AutoTokenizer.from_pretrained(folder)
        chat = tokenizer.apply_chat_template(CHAT, return_dict=False)
        results[name] = {"texts": [tokenizer.encode(text) for text in TEXTS], "chat": chat}
    text = json.dumps({"vocabularies": vocabularies, "ids": results}, separators=(",", ":"))
    Path(out).write_text(text + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
