"""The sizes of published models, as their config.json files give them."""


def llama(width, layers, heads, key_heads, inner, vocabulary, tied, **more):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "intermediate_size": inner, "vocab_size": vocabulary}
    attention = {"num_attention_heads": heads, "num_key_value_heads": key_heads, "max_position_embeddings": 8192}
    usual = {"model_type": "llama", "hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": tied}
    return usual | sizes | attention | more


CONFIGS = {
    "BERT-base": {
        "model_type": "bert",
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "vocab_size": 30522,
        "max_position_embeddings": 512,
        "hidden_dropout_prob": 0.1,
        "attention_probs_dropout_prob": 0.1,
    },
    "GPT-2": {"model_type": "gpt2", "n_embd": 768, "n_layer": 12, "n_head": 12, "vocab_size": 50257},
    "SmolLM2-135M": llama(576, 30, 9, 3, 1536, 49152, True),
    "SmolLM2-360M": llama(960, 32, 15, 5, 2560, 49152, True),
    "Qwen2.5-0.5B": llama(896, 24, 14, 2, 4864, 151936, True, model_type="qwen2"),
    "Llama-3.2-1B": llama(2048, 16, 32, 8, 8192, 128256, True),
    "Llama-3.2-3B": llama(3072, 28, 24, 8, 8192, 128256, True),
    "Llama-3.1-8B": llama(4096, 32, 32, 8, 14336, 128256, False),
    "Qwen2.5-14B": llama(5120, 48, 40, 8, 13824, 152064, False, model_type="qwen2"),
    "Qwen2.5-32B": llama(5120, 64, 40, 8, 27648, 152064, False, model_type="qwen2"),
    "Llama-3.1-70B": llama(8192, 80, 64, 8, 28672, 128256, False),
}
