"""Rewrites transformers.json: what transformers saves and computes for the tiny models.

It needs the `devinterp` extra, which the tests do not.
"""

import json
import pathlib
import tempfile

import tiny
import torch
import transformers
from safetensors.numpy import load_file, save_file

GPT2 = {"model_type": "gpt2", "vocab_size": 256, "n_positions": 64, "n_embd": 8}
GPT2 |= {"n_head": 2, "n_layer": 2}
ROTARY = {"vocab_size": 256, "max_position_embeddings": 64, "hidden_size": 16}
ROTARY |= {"num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 12}
NEOX = ROTARY | {"model_type": "gpt_neox", "rotary_pct": 0.5, "rotary_emb_base": 50}
LLAMA = ROTARY | {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 32, "rope_theta": 100.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
LOCAL_FIRST = ["sliding_attention", "full_attention"]
LINEAR = {"rope_type": "linear", "factor": 4.0}
GEMMA = LLAMA | {"head_dim": 6, "query_pre_attn_scalar": 3, "sliding_window": 3}
GEMMA3 = GEMMA | {"model_type": "gemma3_text"}
CONFIGS = {
    "gpt2": GPT2,
    "gpt2-untied": GPT2
    | {"tie_word_embeddings": False, "n_inner": 5, "activation_function": "relu"}
    | {"layer_norm_epsilon": 0.1},
    "neox": NEOX,
    "neox-serial": NEOX
    | {"use_parallel_residual": False, "attention_bias": False}
    | {"rope_scaling": {"type": "linear", "factor": 2.0}},
    "llama": LLAMA | {"tie_word_embeddings": True, "rope_theta": 30.0},
    "llama3": LLAMA
    | {"head_dim": 8, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "qwen2": LLAMA | {"model_type": "qwen2", "sliding_window": 2, "rms_norm_eps": 0.1},
    "qwen2-window": LLAMA | WINDOW | {"model_type": "qwen2", "max_window_layers": 1},
    "qwen3": LLAMA
    | WINDOW
    | {"model_type": "qwen3", "head_dim": 6, "layer_types": LOCAL_FIRST, "attention_bias": True},
    "gemma2": GEMMA | {"model_type": "gemma2", "attn_logit_softcapping": 2.0},
    "gemma3": GEMMA3
    | {"sliding_window_pattern": 2, "rope_theta": 40.0, "rope_local_base_freq": 5.0}
    | {"rope_scaling": LINEAR, "final_logit_softcapping": 3.0},
    "gemma3-by-type": GEMMA3
    | {"layer_types": LOCAL_FIRST[::-1], "rope_parameters": {"full_attention": LINEAR}},
    "olmo2": LLAMA | {"model_type": "olmo2"},
    "neo": {"model_type": "gpt_neo", "vocab_size": 256, "max_position_embeddings": 64}
    | {"hidden_size": 8, "num_heads": 2, "num_layers": 2, "window_size": 3}
    | {"attention_types": [[["global", "local"], 1]]},
    "mistral": LLAMA
    | {"model_type": "mistral", "sliding_window": 3, "head_dim": 8, "rope_scaling": LLAMA3},
    "phi": LLAMA | {"model_type": "phi", "hidden_size": 32, "rope_theta": 20.0},
    "phi3": LLAMA
    | {"model_type": "phi3", "sliding_window": 4, "partial_rotary_factor": 0.5, "pad_token_id": 0},
    "phi3-longrope": LLAMA
    | {"model_type": "phi3", "original_max_position_embeddings": 16, "pad_token_id": 0}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.5, 3], "long_factor": [4, 9]}}
    | {"auto_map": {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}},
    "qwen2-default-groups": ROTARY
    | {"model_type": "qwen2", "num_attention_heads": 64, "head_dim": 2},
    "smollm3": LLAMA
    | WINDOW
    | {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0},
}


def record(config, folder):
    automatic = transformers.AutoModelForCausalLM
    (folder / "config.json").write_text(json.dumps(config))
    automatic.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny.tensors(shapes), folder / "model.safetensors")
    tokens = torch.tensor(tiny.TOKENS)
    # The other implementations of attention leave out Gemma 2's cap.
    model = automatic.from_pretrained(folder, attn_implementation="eager").eval()
    logits = model(tokens).logits.double()
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, tokens[:, 1:], reduction="none")
    found = {"losses": losses, "logits": logits[0, -1, :: tiny.LOGIT_STRIDE]}
    found = {name: x.round(decimals=5).tolist() for name, x in found.items()}
    # Every layer has the shapes of the first.
    shapes = {name.replace(".0.", ".{}."): x for name, x in shapes.items() if ".1." not in name}
    return {"config": config, "shapes": shapes, **found, "by": transformers.__version__}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = {name: record(config, pathlib.Path(folder)) for name, config in CONFIGS.items()}
    lines = (f"{json.dumps(name)}: {json.dumps(x)}" for name, x in found.items())
    tiny.RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
