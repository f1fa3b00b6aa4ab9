"""A model's sizes and habits. This file reads the keys that all families share; families/ adds the rest."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple

from llamalab import rope
from llamalab._display import html_table
from llamalab._errors import LlamalabError, number, one_of, whole_number
from llamalab.backends.operations import Pairing
from llamalab.files.metadata import Metadata, WatchedKeys, unknown_key
from llamalab.files.tensor import Tensor
from llamalab.rope.from_gguf import rope_from_gguf, unknown_rope_keys
from llamalab.rope.sections import Sections, sections_text
from llamalab.rope.settings import FULL, SLIDING, NoRope
from llamalab.rope.spellings import KEY_NAMES

DEFAULT_CONTEXT_LIMIT = 4096
CACHE_TYPES = {"f32": "float32", "f16": "float16"}


class BlockConfig(NamedTuple):
    """What may differ from one block to the next."""

    recurrent: bool = False  # a gated DeltaNet stands in for attention
    window: int = 0  # a token attends to only so many; 0 is for all
    rope: Literal["rope", "sliding_rope"] | None = "rope"  # which tables turn q and k


class Experts(NamedTuple):
    total: int
    used: int  # by each token
    ffn_dim: int
    shared_ffn_dim: int  # of an expert that every token uses, or 0
    stacked: bool  # gate and up are one tensor


class DeltaNet(NamedTuple):
    key_heads: int
    heads: int
    head_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """Of q, k and v together."""
        return (2 * self.key_heads + self.heads) * self.head_size


@dataclass(frozen=True, repr=False, kw_only=True)
class Config:
    name: str
    architecture: str
    blocks: int
    by_block: tuple[BlockConfig, ...]
    dim: int  # the width of the residual stream
    heads: int
    kv_heads: int
    head_size: int
    ffn_dim: int
    vocabulary: int
    context: int  # the most tokens that a cache has room for
    trained_context: int
    cache_type: str = "f32"
    sliding_window: int  # of the blocks that have one, or 0
    rope_theta: float
    rope_scaling: rope.Scaling
    rotated_size: int  # how many values of each head RoPE turns
    use_rope: bool
    sliding_rope: rope.Settings | None  # if the blocks with a window have a RoPE of their own
    rope_sections: Sections | None = None  # M-RoPE's axis for each pair. Text does not depend on it
    pairing: Pairing = "adjacent"
    qk_norm: bool = False
    norm_eps: float
    attention_scale: float
    query_growth: tuple[float, int] | None = None  # (b, L): q is multiplied by 1 + b * ln(1 + position // L)
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0  # the logits are divided by it
    logit_softcap: float = 0.0
    experts: Experts | None = None
    deltanet: DeltaNet | None = None

    @property
    def unscaled_context(self) -> int:
        """The length that the model was trained on before its RoPE was stretched, if the file says."""
        return getattr(self.rope_scaling, "original_context", None) or self.trained_context

    def __repr__(self) -> str:
        positions = f"theta {self.rope_theta:g}, {self.rope_scaling}" if self.use_rope else "no RoPE"
        return (
            f"<Config {self.architecture}: {self.blocks} blocks, dim {self.dim}, {self.heads} heads on "
            f"{self.kv_heads}, context {self.context}, {positions}>"
        )

    def _repr_html_(self) -> str:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["by_block"] = "\n".join(
            f"{self.by_block.count(block)} × {block}" for block in dict.fromkeys(self.by_block)
        )
        values["rope_sections"] = self.rope_sections and sections_text(self.rope_sections)
        return html_table("Config", [row for row in values.items() if row[1] is not None])


def common_config(metadata: Metadata, tensors: Mapping[str, Tensor], vocabulary: int, blocks: int) -> Config:
    """The config of a Llama with these keys."""
    architecture = metadata.text("general.architecture")
    keys = metadata.under(architecture)
    dim, heads = keys.count("embedding_length"), _heads(keys, "attention.head_count")
    kv_heads = _heads(keys, "attention.head_count_kv") if "attention.head_count_kv" in keys else heads
    head_size = keys.count("attention.key_length", dim // heads)
    if heads % kv_heads:
        raise LlamalabError(f"{keys.file} has {heads} query heads, which cannot share {kv_heads} KV heads.")
    if keys.count("attention.value_length", head_size) != head_size:
        raise LlamalabError(f"{keys.file} has keys and values of different lengths, which is not supported.")
    if keys.real("attention.max_alibi_bias", 0):
        raise LlamalabError(f"{keys.file} uses ALiBi (attention.max_alibi_bias), which is not supported.")
    # Granite switches RoPE off with this key. Its config still says what the RoPE would be.
    switched_on = {**metadata.values, f"{architecture}.rope.scaling.finetuned": True}
    try:
        ropes = rope_from_gguf(Metadata(switched_on, metadata.file), tensors).layers
    except NoRope:
        ropes = {}
    main = ropes.get(FULL) or next(iter(ropes.values()), None)
    sliding = ropes.get(SLIDING) if len(ropes) > 1 else None
    window, trained_context = keys.count("attention.sliding_window", 0, least=0), keys.count("context_length")
    layer_norm = "attention.layer_norm_epsilon"
    return Config(
        name=str(metadata.get("general.name", keys.file.removesuffix(".gguf"))),
        architecture=architecture,
        blocks=blocks,
        by_block=(BlockConfig(window=window, rope="rope" if main else None),) * blocks,
        dim=dim,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        ffn_dim=_ffn_dim(keys),
        vocabulary=vocabulary,
        context=min(trained_context, DEFAULT_CONTEXT_LIMIT),
        trained_context=trained_context,
        sliding_window=window,
        rope_theta=main.theta if main else 0.0,
        rope_scaling=main.scaling if main else rope.NoScaling(),
        rotated_size=main.rotated_size if main else 0,
        use_rope=main is not None,
        sliding_rope=sliding,
        rope_sections=main.sections if main else None,
        norm_eps=keys.real(
            layer_norm if layer_norm in keys and not main else "attention.layer_norm_rms_epsilon", least=0
        ),
        attention_scale=head_size**-0.5,
    )


def _ffn_dim(keys: Metadata) -> int:
    """A mixture of experts may have no dense feed-forward network, and then has its experts' width."""
    if keys.get("expert_count"):
        return keys.count("feed_forward_length", 0, least=0) or keys.count(
            "expert_feed_forward_length", 0, least=0
        )
    return keys.count("feed_forward_length")


def refuse_unused_keys(watched: WatchedKeys, file: str) -> None:
    """Once a config is complete, refuse any key that would have changed attention, and that nothing read."""
    metadata = Metadata(dict(watched), file)
    keys = metadata.under(metadata.text("general.architecture"))
    unused = [
        name
        for name in keys.by_name()
        if name.startswith(("attention.", "attn_"))
        and keys.prefix + KEY_NAMES.get(name, name) not in watched.asked_for
    ]
    if unknown := unknown_rope_keys(metadata) + unused:
        raise unknown_key(keys, unknown[0])


def _heads(keys: Metadata, key: str) -> int:
    """In a list with one for each block, a block without attention has 0."""
    value = keys.get(key)
    if isinstance(value, list):
        keys = Metadata({keys.prefix + key: [n for n in value if n != 0]}, keys.file, keys.prefix)
    return keys.count(key)


def all_but_every(keys: Metadata, key: str, period: int, blocks: int) -> list[bool]:
    """A flag for each block. A file lists them, or says that every so-manieth block is the exception."""
    if not isinstance(keys.get(key), list):
        period = keys.count(key, period, least=0)
        return [period == 0 or (index + 1) % period > 0 for index in range(blocks)]
    if len(flags := keys.items(key, bool, int)) < blocks:
        raise LlamalabError(f"{keys.label(key)} has {len(flags)} entries, and there are {blocks} blocks.")
    return [bool(flag) for flag in flags[:blocks]]


def changed_blocks(config: Config, chosen: list[bool], **changes: Any) -> Config:
    blocks = zip(config.by_block, chosen, strict=True)
    return replace(
        config, by_block=tuple(block._replace(**changes) if yes else block for block, yes in blocks)
    )


def with_choices(
    config: Config, context: int | None, cache_type: str, theta: float | None, scaling: rope.Scaling | None
) -> Config:
    """Apply the arguments of `load`, and settle the schemes that depend on the context."""
    context = config.context if context is None else whole_number("context", context, 1)
    config = replace(config, context=context, cache_type=one_of("cache_type", cache_type, tuple(CACHE_TYPES)))
    if not config.rotated_size:
        if theta is not None or scaling is not None:
            raise LlamalabError(f"{config.name} has no RoPE. Load it without rope_theta and rope_scaling.")
        return config
    theta = config.rope_theta if theta is None else number("rope_theta", theta, above=0)
    scaling = config.rope_scaling if scaling is None else scaling
    rope.frequencies(config.rotated_size, theta, scaling)  # refuses a scheme that does not fit
    return replace(config, rope_theta=theta, rope_scaling=scaling.for_context(context))
