"""One reply and what led to it. The chat widgets keep these, so that any of them can be taken up again."""

from dataclasses import dataclass, field

import numpy as np

from llamalab.backends.reference import softmax
from llamalab.model.cache import Cache
from llamalab.model.generation import Token
from llamalab.model.model import Model
from llamalab.text.tokenizer import StreamDecoder


@dataclass(eq=False)
class Reply:
    model: Model
    messages: list[dict[str, str]]  # the chat so far; or one message, whose text is continued as it is
    is_chat: bool
    prompt_ids: list[int]
    tokens: list[Token] = field(default_factory=list)
    ending: str = ""  # why it ended: a `stop_reason`, "stopped" or "failed"
    speed: str = ""

    def __post_init__(self) -> None:
        self._decoder = StreamDecoder(self.model.tokenizer, None if self.is_chat else self.prompt_ids[-1])

    @property
    def text(self) -> str:
        return "".join(token.text for token in self.tokens)

    def add(self, token_id: int, probability: float) -> None:
        """The reply decodes for itself, since a branch may begin in the middle of a character."""
        self.tokens.append(Token(token_id, self._decoder.push(token_id), probability))

    def ids(self, count: int | None = None) -> list[int]:
        """The prompt, and the first `count` tokens of the reply."""
        return self.prompt_ids + [token.id for token in self.tokens[:count]]

    def up_to(self, count: int) -> "Reply":
        """A new reply that shares the first `count` tokens with this one."""
        twin = Reply(self.model, self.messages, self.is_chat, self.prompt_ids)
        for token in self.tokens[:count]:
            twin.add(token.id, token.probability)
        return twin

    def probabilities(self, count: int, cache: Cache) -> np.ndarray:
        """What the model expected after the first `count` tokens."""
        ids = self.ids(count)
        self.model.generate(
            ids, max_tokens=1, temperature=0, cache=cache
        )  # reuses what the cache has of them
        cache.truncate(len(ids) - 1)
        return softmax(self.model.logits(ids[-1:], cache=cache)[0])
