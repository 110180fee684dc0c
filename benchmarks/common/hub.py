"""Where a pretrained model's files lie."""

from pathlib import Path

from huggingface_hub import hf_hub_download


def model_file(name: str, file: str) -> Path:
    """`name` is a folder, or a model on the Hugging Face hub."""
    return Path(name, file) if Path(name).is_dir() else Path(hf_hub_download(name, file))
