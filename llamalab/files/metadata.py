"""Read settings from a file's keys, checking that each is the kind of value it should be."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from llamalab._errors import LlamalabError, brief, number, whole_number

REQUIRED: Any = object()


class WatchedKeys(dict[str, Any]):
    """Values for a `Metadata` that note which keys are asked for, so that the others can be reported."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.asked_for: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self.asked_for.add(key)
        return super().get(key, default)


def unknown_key(keys: "Metadata", name: str) -> LlamalabError:
    key = brief(keys.prefix + name).strip("'")
    return LlamalabError(
        f"{keys.file} has the key {key}, which llamalab does not apply to this architecture, so its answers "
        f"could be wrong. If the key means nothing, remove it: llamalab convert SOURCE TARGET --unset {key}"
    )


@dataclass(frozen=True)
class Metadata:
    """GGUF metadata or a JSON object. An error names the key and the file."""

    values: Mapping[str, Any]
    file: str
    prefix: str = ""

    def under(self, prefix: str) -> "Metadata":
        return Metadata(self.values, self.file, f"{self.prefix}{prefix}.")

    def by_name(self) -> dict[str, Any]:
        """The keys under the prefix, without it."""
        found = ((key, value) for key, value in self.values.items() if key.startswith(self.prefix))
        return {key.removeprefix(self.prefix): value for key, value in found}

    def __contains__(self, key: str) -> bool:
        return self.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(self.prefix + key)
        if value is None and default is REQUIRED:
            raise LlamalabError(f"{self.file} lacks the key {self.prefix}{key}.")
        return default if value is None else value

    def label(self, key: str) -> str:
        return f"{self.prefix}{key} in {self.file}"

    def count(self, key: str, default: Any = REQUIRED, least: int = 1) -> int:
        if key not in self:
            return self.get(key, default)
        value = self.get(key)
        if isinstance(value, list) and value:  # one for each block
            if value.count(value[0]) != len(value):
                raise LlamalabError(f"{self.label(key)} differs from block to block, which is not supported.")
            value = value[0]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return whole_number(self.label(key), value, least)

    def real(self, key: str, default: Any = REQUIRED, **bounds: float) -> float:
        return number(self.label(key), self.get(key), **bounds) if key in self else self.get(key, default)

    def text(self, key: str, default: Any = REQUIRED) -> str:
        return self._of_type(key, default, str, "text")

    def flag(self, key: str, default: Any = REQUIRED) -> bool:
        return self._of_type(key, default, bool, "true or false")

    def section(self, key: str) -> "Metadata":
        """A nested JSON object; an empty one if the key is absent."""
        return Metadata(self._of_type(key, {}, dict, "an object"), self.file)

    def items(self, key: str, *kinds: type, default: Any = REQUIRED) -> list[Any]:
        values = self._of_type(key, default, list, "a list")
        if key in self and not set(map(type, values)) <= set(kinds):
            raise LlamalabError(f"{self.label(key)} must be a list of {kinds[0].__name__}.")
        return values

    def _of_type(self, key: str, default: Any, kind: type, words: str) -> Any:
        value = self.get(key, default)
        if key in self and not isinstance(value, kind):
            raise LlamalabError(f"{self.label(key)} must be {words}, not {brief(value)}.")
        return value
