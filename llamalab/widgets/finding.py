"""Searching a GGUF file's keys, tokens and tensors, for text as people type it."""

import unicodedata
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from llamalab._errors import brief
from llamalab.files.regions import Region
from llamalab.text.bpe import BYTE_OF_LETTER
from llamalab.text.sentencepiece import SPACE

MOST_ITEMS = 50  # matches from any one array
SPELT = ("tokenizer.ggml.tokens", "tokenizer.ggml.merges")  # in the tokenizer's own alphabet


class Match(NamedTuple):
    label: str
    region: Region
    position: int | None = None  # within the region, for an item of an array


class Search:
    def __init__(self, regions: list[Region]) -> None:
        self._tensors = [region for region in regions if region.tensor]
        self._values = {region: region.fields[-1].value for region in regions if region.section == "metadata"}

    def tensors(self, query: str) -> Iterator[Match]:
        for region in self._tensors:
            if tensor := region.tensor:
                label = f"{tensor.name[:80]}  {tensor.shape}  {tensor.type}"
                if all(word in label.lower() for word in query.lower().split()):
                    yield Match(label, region)

    def keys(self, query: str) -> Iterator[Match]:
        """Keys by name or value; then, for a number, that item of each array; then items by their text."""
        query = unicodedata.normalize("NFC", query)
        digits = query.strip().replace(",", "")
        index = int(digits) if digits.isdecimal() and len(digits) < 20 else None
        wanted = query.strip().lower()
        for region, value in self._values.items():
            text = f"{len(value):,} items" if isinstance(value, list) else brief(value, 60)
            searched = f"{region.name} {text if isinstance(value, list) else value}".lower()
            if wanted in searched or (index is not None and index == value):
                yield Match(f"{region.name[:80]} = {text}", region)
        for region, value in self._values.items() if wanted else ():
            if index is not None and isinstance(value, list) and index < len(value):
                yield self._item(region, index)
        for region in self._texts if wanted else ():
            yield from self._items(region, query)

    def _items(self, region: Region, query: str) -> Iterator[Match]:
        spellings, texts, wanted = self._values[region], self._texts[region], query.strip().lower()
        found = [
            i for i, text in enumerate(texts) if wanted in text.lower() or wanted in spellings[i].lower()
        ]
        found.sort(key=lambda i: (query not in (texts[i], spellings[i]), len(texts[i])))  # the closest first
        yield from (self._item(region, index) for index in found[:MOST_ITEMS])
        if len(found) > MOST_ITEMS:
            yield Match(f"… and {len(found) - MOST_ITEMS:,} more {_short(region)}", region, found[MOST_ITEMS])

    def _item(self, region: Region, index: int) -> Match:
        item = self._values[region][index]
        label = f"{_short(region)}[{index}] = {brief(item, 60)}"
        if region in self._texts and (text := self._texts[region][index]) != item:
            label += f", which spells {brief(text, 60)}"
        return Match(label, region, None if isinstance(item, list) else index)

    @cached_property
    def _texts(self) -> dict[Region, list[str]]:
        """What each array of strings says. Byte-level BPE stores " café" as "ĠcafÃ©"."""
        by_bytes = any(r.name == "tokenizer.ggml.model" and v == "gpt2" for r, v in self._values.items())
        read = _from_letters if by_bytes else lambda item: item.replace(SPACE, " ")
        return {
            region: list(map(read, items)) if region.name in SPELT else items
            for region, items in self._values.items()
            if isinstance(items, list) and items and isinstance(items[0], str)
        }


def _from_letters(item: str) -> str:
    data = b"".join(BYTE_OF_LETTER.get(letter) or letter.encode(errors="replace") for letter in item)
    return data.decode(errors="replace")


def _short(region: Region) -> str:
    return region.name.rpartition(".")[2][:40]
