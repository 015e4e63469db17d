#!/usr/bin/env python3
"""Writes models of a real shape with random weights, and generated reviews of about SST-2's length, into a folder."""

import random
import string
import sys
from pathlib import Path

import lab
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import GPT2Config, GPT2LMHeadModel, GPT2TokenizerFast, logging

SHAPES = {
    "tiny": {"n_layer": 2, "n_head": 2, "n_embd": 32},
    "distilgpt2": {"n_layer": 6, "n_head": 12, "n_embd": 768},
    "gpt2-medium": {"n_layer": 24, "n_head": 16, "n_embd": 1024},
}
VERDICTS = {"negative": ["awful", "boring", "dreadful"], "positive": ["great", "lovely", "superb"]}
QUESTION = " is this review negative or positive ?"


def reviews(count: int, fillers: list[str], draw: random.Random) -> list[lab.Row]:
    rows = []
    for index in range(count):
        label = list(VERDICTS)[index % 2]
        words = draw.choices(fillers, k=draw.randint(3, 36)) + draw.choices(VERDICTS[label], k=3)
        rows.append({"text": " ".join(draw.sample(words, len(words))), "label": label})
    return rows


def main() -> None:
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    folder, draw = Path(sys.argv[1]), random.Random(1)
    fillers = ["".join(draw.choices(string.ascii_lowercase, k=draw.randint(2, 7))) for _ in range(1000)]
    splits = {"train": reviews(1024, fillers, draw), "dev": reviews(32, fillers, draw)}
    splits["test"] = reviews(2048, fillers, draw)
    for name, rows in splits.items():
        lab.write_rows(folder / f"{name}.jsonl", rows)

    tokenizer = ByteLevelBPETokenizer()
    texts = [" " + row["text"] + QUESTION for row in splits["train"]]
    tokenizer.train_from_iterator(texts, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    for shape in set(sys.argv[2:]):
        torch.manual_seed(1)
        GPT2LMHeadModel(GPT2Config(**SHAPES[shape])).save_pretrained(folder / shape)
        GPT2TokenizerFast(tokenizer_file=str(folder / "tokenizer.json")).save_pretrained(folder / shape)


if __name__ == "__main__":
    main()
