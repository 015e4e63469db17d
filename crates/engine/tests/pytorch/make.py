#!/usr/bin/env python3
"""Writes the tiny models in this folder, and what the robust prefix makes of them according to PyTorch.

It follows the paper with transformers, autograd and torch's Adam, in f64 and one row at a time, and shares nothing with
the engine. To run it: make .tools/peer/installed && .tools/peer/bin/python crates/engine/tests/pytorch/make.py
"""

import json
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, DynamicCache, GPT2Config, LlamaConfig

LAYERS, WIDTH, HEAD_WIDTH, VOCABULARY, PREFIX_LENGTH = 3, 16, 8, 40, 4
BLOCKS, SHARE, STEPS, LR = 2, 0.8, 10, 0.05
LABELS = [7, 21]
SHARED = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
CONFIGS = {
    "gpt2": GPT2Config(n_layer=LAYERS, n_embd=WIDTH, n_head=2, n_positions=32, **SHARED),
    "llama": LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=32,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=HEAD_WIDTH,
        max_position_embeddings=32,
        **SHARED,
    ),
}


def read(model, prefix, row):
    """The stream at the last token after each of the first blocks, and the labels' probabilities there."""
    cache = DynamicCache()
    for layer, (key, value) in enumerate(prefix.view(PREFIX_LENGTH, LAYERS, 2, -1, HEAD_WIDTH).permute(1, 2, 3, 0, 4)):
        cache.update(key[None], value[None], layer)
    output = model(torch.tensor([row]), past_key_values=cache, output_hidden_states=True)
    states = torch.stack([state[0, -1] for state in output.hidden_states[1 : 1 + BLOCKS]])
    return states, output.logits[0, -1, LABELS].softmax(0)


def read_all(model, prefix, rows):
    states, probabilities = zip(*(read(model, prefix, row) for row in rows), strict=True)
    return torch.stack(states, 1), torch.stack(probabilities)


def projector(h):
    _, singular, v = torch.linalg.svd(h - h.mean(0), full_matrices=False)
    rank = int((singular.cumsum(0) <= SHARE * singular.sum()).sum()) + 1
    return v[:rank].T @ v[:rank], rank


def tune(model, prefix, projectors, batch):
    offset = torch.zeros_like(prefix, requires_grad=True)
    adam, losses = torch.optim.Adam([offset], LR), []
    for _ in range(STEPS):
        states, _ = read_all(model, prefix + offset, batch)
        centred = states - states.mean(1, keepdim=True) if len(batch) > 1 else states
        loss = sum((h - h @ q).square().mean() for h, q in zip(centred, projectors, strict=True))
        adam.zero_grad()
        loss.backward()
        adam.step()
        losses.append(loss.item())
    return {"rows": batch, "losses": losses, "probabilities": read_all(model, prefix + offset, batch)[1].tolist()}


def main():
    for name, config in CONFIGS.items():
        torch.manual_seed(1)
        draw, folder = random.Random(1), Path(__file__).with_name(name)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").requires_grad_(False).eval()
        model.save_pretrained(folder)
        (folder / "generation_config.json").unlink()
        model, prefix = model.double(), torch.randn(PREFIX_LENGTH, LAYERS * 2 * 2 * HEAD_WIDTH).double()
        rows = [[draw.randrange(VOCABULARY) for _ in range(draw.randint(1, 14))] for _ in range(160)]

        train, gold = rows[:100], [draw.randrange(2) for _ in range(100)]
        states, probabilities = read_all(model, prefix, train)
        is_correct = probabilities.argmax(1) == torch.tensor(gold)
        projectors, ranks = zip(*(projector(h[is_correct]) for h in states), strict=True)
        values = {
            "settings": {"blocks": BLOCKS, "share": SHARE, "steps": STEPS, "lr": LR, "labels": LABELS},
            "prefix": prefix.tolist(),
            "train": list(zip(train, gold, strict=True)),
            "correct": int(is_correct.sum()),
            "ranks": ranks,
            "batches": [tune(model, prefix, projectors, batch) for batch in (rows[100:152], rows[152:159], rows[159:])],
        }
        (folder / "expected.json").write_text(json.dumps(values, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
