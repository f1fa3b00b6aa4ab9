"""Do two files turn the same text and the same chat into the same ids, and stop at the same tokens?

Keys may differ and mean the same, so each check compares what the two tokenizers do.
"""

from collections.abc import Iterable
from datetime import datetime
from itertools import zip_longest
from typing import NamedTuple

from llamalab._errors import LlamalabError, brief
from llamalab.files.metadata import Metadata
from llamalab.files.reader import GGUFFile
from llamalab.measure.differences import contrast
from llamalab.measure.findings import Finding
from llamalab.measure.quality import spellings
from llamalab.model.families import read_tokenizer
from llamalab.text.tokenizer import Tokenizer

# Pre-tokenizers differ in how they cut digits, contractions, spaces, line ends and changes of case.
TEXTS = (
    "Hello, world!",
    "In 2024 it cost  1234567.89 dollars,   3 times as much.",
    "I'm sure THEY'LL say it's camelCase, isn't it?",
    "def f(x):\n    if x:\n\t\treturn [x.real, (x+1)]  \r\n\n\n",
    "Naïve café, Привет, 你好世界, नमस्ते 🦙!",
)
SAMPLED_TOKENS = 2000
QUESTION = {"role": "user", "content": "What is a llama?"}
CHATS = (
    [QUESTION],
    [QUESTION, {"role": "assistant", "content": "An animal."}, {"role": "user", "content": "Which kind?"}],
    [{"role": "system", "content": "Be brief."}, QUESTION],
)
DATE = datetime(2025, 1, 1)  # for templates that print one
PRE = "tokenizer.ggml.pre"


class Side(NamedTuple):
    file: GGUFFile
    tokenizer: Tokenizer

    def tokens(self, ids: Iterable[int]) -> str:
        return (
            ", ".join(f"{brief(self.tokenizer.decode([token]), 30)} ({token})" for token in ids) or "nothing"
        )


def tokenizer_findings(a: GGUFFile, b: GGUFFile) -> list[Finding]:
    if not any("tokenizer.ggml.model" in file.metadata for file in (a, b)):
        return []
    try:
        one = _side(a)
        try:
            other = _side(b)
        except LlamalabError as error:
            return [Finding("token ids", "FAULT", f"B's tokenizer does not load. {error}")]
        return [_token_ids(one, other), _chat_template(one, other), _stop_tokens(one, other)]
    except LlamalabError as error:
        return [Finding("token ids", "skipped", str(error))]


def _side(file: GGUFFile) -> Side:
    return Side(file, read_tokenizer(Metadata(file.metadata, file.path.name)))


def _token_ids(a: Side, b: Side) -> Finding:
    def fault(text: str) -> Finding:
        return Finding("token ids", "FAULT", text)

    ours, theirs = spellings(a.file), spellings(b.file)
    if ours != theirs:
        wrong = sorted(token for token in ours | theirs if ours.get(token) != theirs.get(token))
        first, second = contrast(ours.get(wrong[0]), theirs.get(wrong[0]))
        return fault(
            f"The vocabularies differ at {len(wrong):,} ids: {wrong[0]} is {first} in A, {second} in B."
        )

    # Text made of the vocabulary's own tokens reaches merges that a fixed sample would not.
    own_text = a.tokenizer.decode(list(ours)[:: max(len(ours) // SAMPLED_TOKENS, 1)])
    last_tokens = a.tokenizer.decode(list(ours)[-300:])  # where added tokens are
    pre = [side.file.metadata.get(PRE) for side in (a, b)]
    for text in (*TEXTS, own_text, last_tokens):
        for special in (False, True):
            one, other = (side.tokenizer.encode(text, bos=False, special=special) for side in (a, b))
            if one != other:
                return fault(f"{_cause(a, b)} {_where_ids_part(a, b, one, other)}")
    added = [side.tokenizer.encode("") for side in (a, b)]
    if added[0] != added[1]:
        return fault(f"Around a text, A adds {a.tokens(added[0])} and B adds {b.tokens(added[1])}.")
    is_byte_level = b.file.metadata["tokenizer.ggml.model"] == "gpt2"
    if is_byte_level and pre[0] not in (None, "default") and pre[1] in (None, "default"):
        return fault(
            f"B names no pre-tokenizer, so llama.cpp would cut text by its default one. "
            f"Set {PRE} to {brief(pre[0])}."
        )
    return Finding("token ids", "ok", "The same for every sample of text.")


def _cause(a: Side, b: Side) -> str:
    one, other = a.file.metadata, b.file.metadata
    if one.get(PRE) != other.get(PRE) and one["tokenizer.ggml.model"] == "gpt2":
        first, second = contrast(one.get(PRE), other.get(PRE))
        return f"B has another pre-tokenizer: {PRE} is {first} in A and {second} in B."
    keys = [key for key in one | other if "tokenizer." in key and one.get(key) != other.get(key)]
    keys = [
        key for key in keys if not key.endswith(("_token_id", "_token_ids", ".tokens")) and "chat" not in key
    ]
    return f"The tokenizers differ in {', '.join(keys[:4])}." if keys else "The tokenizers differ."


def _where_ids_part(a: Side, b: Side, one: list[int], other: list[int]) -> str:
    start = next(index for index, (x, y) in enumerate(zip_longest(one, other)) if x != y)
    return f"Where A has {a.tokens(one[start : start + 2])}, B has {b.tokens(other[start : start + 2])}."


def _chat_template(a: Side, b: Side) -> Finding:
    subject = "chat template"
    if not (a.tokenizer.chat_template or b.tokenizer.chat_template):
        return Finding(subject, "ok", "Neither has one.")
    if not a.tokenizer.chat_template:
        return Finding(subject, "note", "Only B has one.")
    if not b.tokenizer.chat_template:
        return Finding(subject, "FAULT", "B has none. Add it: convert --set tokenizer.chat_template=FILE.")
    for chat in CHATS:
        (one, one_ids), (other, other_ids) = _rendered(a, chat), _rendered(b, chat)
        if (one_ids or other_ids) and one != other:
            first, second = contrast(one, other)
            return Finding(subject, "FAULT", f"A chat comes out differently: {first} in A, {second} in B.")
        if one_ids != other_ids:
            where = _where_ids_part(a, b, one_ids, other_ids)
            return Finding(subject, "FAULT", f"A chat has the same text, but other ids. {where}")
    if a.tokenizer.chat_template != b.tokenizer.chat_template:
        return Finding(subject, "note", "It is written differently, but plain chats come out the same.")
    return Finding(subject, "ok", "The same.")


def _rendered(side: Side, chat: list[dict[str, str]]) -> tuple[str, list[int]]:
    """A template may refuse a chat, such as one with a system message. That gives no ids."""
    try:
        return side.tokenizer.render_chat(chat, now=DATE), side.tokenizer.encode_chat(chat, now=DATE)
    except LlamalabError as error:
        return f"(an error: {error})", []


def _stop_tokens(a: Side, b: Side) -> Finding:
    subject, ours, theirs = "stop tokens", a.tokenizer.stop_ids, b.tokenizer.stop_ids
    if missing := sorted(ours - theirs):
        text = f"B is missing the stop token {a.tokens(missing[:4])}, so its replies may run on."
        return Finding(subject, "FAULT", text)
    if extra := sorted(theirs - ours):
        return Finding(subject, "FAULT", f"B stops at {b.tokens(extra[:4])}, which A is missing.")
    eos = a.tokenizer.eos_id
    if eos is not None and eos != b.tokenizer.eos_id:
        text = (
            f"B's eos_token_id is missing the stop token {a.tokens([eos])}. It still ends a reply here, but "
            "an engine that reads only that key would run on."
        )
        return Finding(subject, "note", text)
    return Finding(subject, "ok", f"The same: {a.tokens(sorted(ours)[:4])}.")
