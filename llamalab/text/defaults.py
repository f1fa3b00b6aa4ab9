"""The tokenizer keys that some writers of GGUF files leave out, Ollama's converter above all."""

from collections.abc import Mapping
from typing import Any

from llamalab.files.metadata import Metadata

PRE = "tokenizer.ggml.pre"
SPACE_PREFIX = "tokenizer.ggml.add_space_prefix"

# A vocabulary can be recognised by one of its special tokens: {(id, spelling): its pre-tokenizer}.
PRE_TOKENIZERS = {
    (128006, "<|start_header_id|>"): "llama-bpe",  # Llama 3
    (3, "[INST]"): "tekken",  # Mistral Nemo and later
    (151643, "<|endoftext|>"): "qwen2",
    (151643, "<｜end▁of▁sentence｜>"): "deepseek-r1-qwen",
    (199999, "<|endoftext|>"): "gpt-4o",  # Phi-4-mini
    (100257, "<|endoftext|>"): "dbrx",  # Phi-4, Granite 4
    (1, "<fim_prefix>"): "refact",  # Granite 3
    (3, "<repo_name>"): "smollm",
    (50256, "<|endoftext|>"): "gpt-2",
}

# Ollama keeps its templates outside the GGUF file. Gemma has no turn for a system message, which goes
# at the start of the first user's turn.
GEMMA_TEMPLATE = r"""{{ bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {{- messages[0].content + '\n\n' if has_system and loop.first else '' }}
    {{- message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }}"""


def with_defaults(metadata: Metadata, family_defaults: Mapping[str, Any]) -> Metadata:
    """A file's own keys come first, then what its vocabulary shows, and last what its family usually has."""
    stated = dict(metadata.values)
    if stated.get(PRE) in ("", "default"):  # Ollama's name for any pre-tokenizer that it does not know
        del stated[PRE]
    usual = {f"tokenizer.{key}": value for key, value in family_defaults.items()}
    return Metadata(usual | _shown_by_vocabulary(metadata) | stated, metadata.file)


def _shown_by_vocabulary(metadata: Metadata) -> dict[str, Any]:
    tokens = metadata.items("tokenizer.ggml.tokens", str)
    if metadata.get("tokenizer.ggml.model") == "gpt2":
        names = [name for (i, spelling), name in PRE_TOKENIZERS.items() if spelling in tokens[i : i + 1]]
        return {PRE: names[0]} if names else {}
    # llama.cpp's converter and ours state the prefix. If they give Gemma no template, it is a base model.
    if SPACE_PREFIX not in metadata and "<start_of_turn>" in tokens and "<end_of_turn>" in tokens:
        return {SPACE_PREFIX: False, "tokenizer.chat_template": GEMMA_TEMPLATE}
    return {}
