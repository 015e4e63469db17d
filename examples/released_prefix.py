#!/usr/bin/env python3
"""Writes Yang and Liu's own SST-2 prefix for gpt2-medium into a folder, as `released.safetensors`."""

import io
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save
from sst2_data import PAPER, download, write_checked

PREFIX = f"{PAPER}/saved_models/gpt2-medium/finetune/sst/sst/p10lr5e-05model-stokens100"
# Of the file on which the figures in the docs were measured.
SHA256 = "a8fb08d6be14f737211e47f1b1f1a55b9984f25cc361e0b4362f6f1449fea5ad"


def write(folder: Path, fetch: Callable[[str], bytes] = download) -> None:
    # Their file is a pickle of one tensor on a GPU, already in PEFT's layout. `weights_only` runs none of its code.
    prefix = torch.load(io.BytesIO(fetch(PREFIX)), map_location="cpu", weights_only=True)
    content = save({"prompt_embeddings": prefix.detach().float().contiguous()})
    write_checked(folder / "released.safetensors", content, SHA256)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
