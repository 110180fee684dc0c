"""Flags that the commands share."""

import argparse
import contextlib
import pathlib
from typing import Any

import jax


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(
            f"expected a whole number from 0 to 2^32 - 1, got {text!r}"
        )
    return int(text)


def check_plot(path: pathlib.Path | None) -> None:
    if path and path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError("--plot must end in .png, .pdf or .svg.")


def take_devices(wanted: int | None) -> list[Any]:
    """That many devices, or all. A CPU is split into as many as are wanted."""
    if wanted and jax.config.values["jax_num_cpu_devices"] < wanted <= 2**10:
        with contextlib.suppress(RuntimeError):  # the caller has started JAX already
            jax.config.update("jax_num_cpu_devices", wanted)
    if wanted and wanted > jax.device_count():
        raise ValueError(f"--devices is {wanted}, but JAX sees {jax.device_count()}.")
    return jax.devices()[:wanted]
