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
}


def record(config, folder):
    automatic = transformers.AutoModelForCausalLM
    (folder / "config.json").write_text(json.dumps(config))
    automatic.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tiny.tensors(shapes), folder / "model.safetensors")
    tokens = torch.tensor(tiny.TOKENS)
    logits = automatic.from_pretrained(folder).eval()(tokens).logits[:, :-1].transpose(1, 2)
    losses = torch.nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none")
    rounded = losses.double().round(decimals=5).tolist()
    return {"config": config, "shapes": shapes, "losses": rounded, "by": transformers.__version__}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        found = {name: record(config, pathlib.Path(folder)) for name, config in CONFIGS.items()}
    tiny.RECORDED.write_text(json.dumps(found) + "\n")
