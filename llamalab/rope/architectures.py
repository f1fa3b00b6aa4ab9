"""What a GGUF file's architecture implies about its RoPE, which no key in the file says.

These are facts from llama.cpp: `llama_model_rope_type` in src/llama-model.cpp, and each file in src/models/.
"""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their positions are learned vectors or biases, or they have none.
WITHOUT_ROPE = _names("""
    arwkv7 bert bloom clip glm5-next gpt2 inkling2 inkling2_loop jais jamba jina-bert-v2 kimi-k3 kimi-k31
    kimi-linear kokoro mamba mamba2 metis16 mpt nemotron_h nemotron_h_moe refact rwkv6 rwkv6qwen2 rwkv7
    starcoder t5 t5encoder wavtokenizer-dec
""")
# They switch RoPE off with rope.scaling.finetuned, a key that means nothing to the others.
GRANITES = _names("granite granitehybrid granitemoe graniteswitch")

# Sliding-window layers have a RoPE of their own, which is never scaled. If rope.freq_base_swa is absent,
# its theta is 10,000 in the first group, and that of the other layers in the second.
SLIDING_OWN_THETA = _names("""
    gemma-embedding gemma-embedding2 gemma3 gemma3n gemma4 gemma4-assistant lfm3 mimo2 modern-bert plamo3
    step35
""")
SLIDING_SAME_THETA = _names("laguna mellum olmo2")
# Sliding-window layers share the file's scaling, and may have a theta and a size of their own.
SLIDING_SCALED = _names("gemma2 gpt-oss spark2_5")
# Only sliding-window layers have RoPE, so rope.freq_base_swa is the theta that counts.
SLIDING_ONLY = _names("afmoe beam llama4 maple muse-glimmer muse-spark ricursive smallthinker")
# Layers that compress their keys have the file's scaling, on attention.compress_rope_freq_base.
COMPRESSING = _names("deepseek4 deepseek41")
# rope.scaling.yarn_log_multiplier holds a tenth of its usual value.
TENTH_MULTIPLIER = _names("deepseek2 deepseek32 glm-dsa mistral4 xing4_0")
# M-RoPE's time, height and width take turns from pair to pair. Elsewhere each has a run of pairs.
INTERLEAVED = _names("clef qwen35 qwen35moe qwen3tts qwen3vl qwen3vlmoe qwen4exp")
# With YaRN, rope.scaling.attn_factor is the whole magnitude. Only Ollama's converter writes it for these.
WHOLE_MAGNITUDE = _names("laguna olmo2")

# One RoPE, which the usual keys describe. Some of their layers may have none.
PLAIN = _names("""
    apertus arcee arctic baichuan bailingmoe bailingmoe2 bailingmoe3 bitnet chameleon chatglm clef clover_moe
    codeshell cohere2 cohere2moe command-r dbrx deci deepseek dots1 dream ernie4_5 ernie4_5-moe eurobert
    exaone exaone-moe exaone4 falcon falcon-h1 flint gemma glm4 glm4moe gptneox granite_swa grok grovemoe
    hrm_text hunyuan-dense hunyuan-moe hunyuan_vl hy_v3 hy_v4 internlm2 jais2 jina-bert-v3 k2-horizon
    kolibri1 lfm2 lfm2moe limite llada llada-moe llama llama-embed maincoder maion-coder minicpm minicpm3
    minimax-01 minimax-m2 minimax-m3 mistral3 nanbeige nemotron neo-bert nomic-bert
    nomic-bert-moe olmo olmoe openelm orion paddleocr pangu-embedded phi2 phi3 phimoe plamo plamo2 plm qwen
    qwen2 qwen2moe qwen2vl qwen3 qwen35 qwen35moe qwen3moe qwen3next qwen3vl qwen3vlmoe qwen4exp rnd1 seed_oss
    smollm3 stablelm starcoder2 talkie xverse
""")
CHECKED = PLAIN.union(
    GRANITES, SLIDING_OWN_THETA, SLIDING_SAME_THETA, SLIDING_SCALED, SLIDING_ONLY, COMPRESSING,
    TENTH_MULTIPLIER,
)  # fmt: skip
