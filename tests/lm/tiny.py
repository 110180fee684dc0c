"""Tiny random models in transformers' layout. `python tiny.py FOLDER` writes one."""

import json
import pathlib
import sys
import zlib

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

RECORDED = pathlib.Path(__file__).with_name("transformers.json")
TOKENS = np.random.default_rng(0).integers(256, size=(2, 9))
LOGIT_STRIDE = 32  # of those that are recorded


def tensors(shapes):
    def draw(name, shape):
        noise = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
        return noise / 3 + (len(shape) == 1 and name.endswith("weight"))

    both_layers = {name.format(i): shape for name, shape in shapes.items() for i in range(2)}
    return {name: draw(name, shape) for name, shape in both_layers.items()}


def write(folder, case="gpt2", change=lambda arrays: arrays, **config):
    """Its tokens are the 256 bytes."""
    recorded, folder = json.loads(RECORDED.read_text())[case], pathlib.Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(recorded["config"] | config))
    save_file(change(tensors(recorded["shapes"])), folder / "model.safetensors")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


if __name__ == "__main__":
    write(sys.argv[1])
