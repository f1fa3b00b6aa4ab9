"""What a user gives as a prompt, a text or a chat, as the token ids that the model goes on from."""

from collections.abc import Mapping
from typing import Any

from llamalab._errors import LlamalabError, brief, warn
from llamalab.text.chat import EXAMPLE, checked_keywords
from llamalab.text.tokenizer import Tokenizer


def is_chat(prompt: Any) -> bool:
    """Is it meant as messages? A lone message counts, so that the error can show how a chat is written."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else prompt
    return isinstance(first, Mapping)


def prompt_ids(
    tokenizer: Tokenizer,
    prompt: Any,
    *,
    continue_final_message: bool = False,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> tuple[Any, bool]:
    """The ids of a text or a chat, and whether the reply opens a new message. Ids come back as given.

    A reply that continues a text, or the final message, does not: its first space is part of it.
    """
    if is_chat(prompt):
        variables = checked_keywords(chat_template_kwargs)
        if continue_final_message:
            variables["continue_final_message"] = continue_final_message
        return tokenizer.encode_chat(prompt, **variables), not variables.get("continue_final_message")
    if continue_final_message or chat_template_kwargs:
        keyword = "continue_final_message" if continue_final_message else "chat_template_kwargs"
        raise LlamalabError(
            f"{keyword} is for a chat, and the prompt is {brief(prompt, 40)}. Give messages, like {EXAMPLE}."
        )
    if not isinstance(prompt, str):
        return prompt, False
    return text_ids(tokenizer, prompt), False


def text_ids(tokenizer: Tokenizer, text: str) -> list[int]:
    """For a user's plain text, in which the spelling of a special token is only text."""
    _warn_of_markers(tokenizer, text)
    return opening_ids(tokenizer, text)


def opening_ids(tokenizer: Tokenizer, text: str, special: bool = False) -> list[int]:
    """For a text that the model is to go on with: BOS if the file asks for it, but never EOS."""
    return tokenizer.encode(text, tokenizer._add_bos, special)


def continuing_ids(tokenizer: Tokenizer, text: str, after: int | None) -> list[int]:
    """For a text that goes on from the token `after`, or with None opens a message.

    SentencePiece puts a space before a run of text, and must not put one in the middle of it.
    """
    return tokenizer._encode(text, special=False, continues=not tokenizer._adds_space_after(after))


def _warn_of_markers(tokenizer: Tokenizer, text: str) -> None:
    """A text never steers the model, so a chat that was rendered first would be read as gibberish."""
    vocabulary = tokenizer._vocabulary
    special = [vocabulary.spellings[i] for i in tokenizer._pieces(text, special=True) if isinstance(i, int)]
    if found := [spelling for spelling in special if spelling in vocabulary.controls]:
        spells_bos = vocabulary.special[found[0]] == tokenizer.bos_id and text.startswith(found[0])
        warn(
            f"The text spells out the special token {brief(found[0])}, which is read as ordinary text. "
            "For a chat, pass the messages themselves, not their rendering. Or else pass the ids from "
            f"tokenizer.encode(text, {'bos=False, ' if spells_bos else ''}special=True)."
        )
