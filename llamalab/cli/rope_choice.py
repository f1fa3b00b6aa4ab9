"""The value of `eval --rope`, such as yarn:4, and the arguments of `load` that it stands for."""

from typing import Any, NamedTuple

from llamalab import rope
from llamalab._display import typed_tokens
from llamalab._errors import LlamalabError, brief, number
from llamalab.model.config import Config, with_choices
from llamalab.rope.schemes import stretched_context

# Each scheme that takes a factor, made from that and the length before the stretch.
SCHEMES = {
    "linear": lambda factor, original: rope.Linear(factor, original_context=original),
    "ntk": lambda factor, original: rope.NTK(factor),
    "dynamic": rope.DynamicNTK,
    "llama3": lambda factor, original: rope.Llama3(factor, 1, 4, original),
    "yarn": rope.YaRN,
}
USAGE = f"own, none, theta:VALUE, or NAME:FACTOR[:ORIGINAL_LENGTH] with one of {', '.join(SCHEMES)}"


class RopeChoice(NamedTuple):
    text: str  # as it was typed
    name: str
    value: float = 1.0  # the factor, or theta
    original: int | None = None

    def arguments(self, config: Config) -> dict[str, Any]:
        """For `load`. A stretch starts from the length that the model had before any stretch of its own."""
        if self.name == "own":
            return {}
        if self.name == "theta":
            return {"rope_theta": self.value}
        if self.name == "none":
            return {"rope_scaling": rope.NoScaling()}
        return {"rope_scaling": SCHEMES[self.name](self.value, self.original or config.unscaled_context)}

    def reach(self, config: Config) -> int:
        """The length that this choice is meant for. It refuses a model that the choice does not suit."""
        arguments = self.arguments(config)
        scaling = arguments.get("rope_scaling")
        with_choices(config, None, config.cache_type, arguments.get("rope_theta"), scaling)
        if isinstance(scaling, rope.DynamicNTK):
            return round(scaling.factor * scaling.original_context)
        return (scaling and stretched_context(scaling, config.unscaled_context)) or config.trained_context


OWN = RopeChoice("own", "own")


def rope_choice(text: str) -> RopeChoice:
    name, *numbers = text.strip().lower().split(":")
    if name in ("own", "none") and not numbers:
        return RopeChoice(text, name)
    mistake = LlamalabError(f"--rope takes {USAGE}, such as --rope yarn:4. It cannot take {brief(text)}.")
    if not ((name in SCHEMES and len(numbers) in (1, 2)) or (name == "theta" and len(numbers) == 1)):
        raise mistake
    try:
        value = number(f"The number in --rope {brief(text)}", float(numbers[0]), above=0, most=1e12)
    except ValueError:
        raise mistake from None
    original = typed_tokens("--rope's length", numbers[1], "--rope yarn:4:8k") if numbers[1:] else None
    return RopeChoice(text, name, value, original)
