#!/usr/bin/env python3
"""Runs every kind of job on a device and on the CPU, in the folder that random_world.py wrote, and compares them."""

import sys
from pathlib import Path

import lab

SWEEP = """
model = "distilgpt2"
precision = "PRECISION"

[tasks.reviews]
train = "train.jsonl"
dev = "dev.jsonl"
test = "test.jsonl"
template = "{text} is this review negative or positive ?"
labels = ["negative", "positive"]
rows = { train = 256, dev = 8, test = 16 }

[prefixes.standard]
lr = [0.02, 0.05]
max_steps = 8
eval_every = 2
together = true
select = "best"

[prefixes.adversarial]
recipe = "paper"
lr = 0.001
max_steps = 4
eval_every = 1
pgd_steps = 2
radius = 0.1
ball = ["word", "sentence"]
only = { attack = "clean", defence = "none" }

[attacks.textbugger]

[attacks.uat]
epochs = 1
rows = 4
beam = 1

[defences.robust]
method = "robust-prefix"
lr = 0.02
batch = [1, 8]

[defences.chosen]
method = "robust-prefix"
grid = [0.02]
"""

POSITIVE = "iif(predicted = 'positive', confidence, 1 - confidence)"
CLEAN = f"SELECT {POSITIVE} AS x FROM predictions WHERE attack = 'clean' AND defence = '%s' ORDER BY job, row"
# Each check is numbers that must agree, and the mean difference allowed in f32 and in bf16. A search can take another
# turn on a rounding error, so attacks are held only to their accuracy.
CHECKS = {
    "training losses": ("SELECT train_loss AS x FROM curves ORDER BY job, variant, step", 0.002, 0.03),
    "dev losses": ("SELECT dev_loss AS x FROM curves ORDER BY job, variant, step", 0.002, 0.03),
    "clean probabilities": (CLEAN % "none", 0.002, 0.02),
    "robust probabilities": (CLEAN % "robust", 0.01, 0.03),
    "attacked accuracies": ("SELECT accuracy AS x FROM results WHERE attack <> 'clean' ORDER BY job", 0.15, 0.15),
}
KINDS = {"train", "time", "select", "collect", "attack", "evaluate", "choose"}


def run(folder: Path, name: str, device: str, precision: str) -> Path:
    (folder / "check.toml").write_text(SWEEP.replace("PRECISION", precision))
    lab.run(folder / "check.toml", folder / name, "--device", device)
    kinds = {row["kind"] for row in lab.query(folder / name, "SELECT kind FROM timings")}
    if kinds != KINDS:
        sys.exit(f"on {device}, no job of these kinds ran: {KINDS - kinds}")
    return folder / name


def main() -> None:
    folder, device = Path(sys.argv[1]), sys.argv[2]
    reference, all_agree = run(folder, "reference", "cpu", "f32"), True
    print("| against the CPU in f32 | mean difference | allowed | |\n|---|--:|--:|---|")
    for column, precision in enumerate(["f32", "bf16"]):
        checked = run(folder, precision, device, precision)
        name = lab.query(checked, "SELECT device FROM timings")[0]["device"]
        for check, (sql, *allowed) in CHECKS.items():
            pairs = list(zip(lab.query(reference, sql), lab.query(checked, sql), strict=True))
            difference = sum(abs(a["x"] - b["x"]) for a, b in pairs) / len(pairs)
            agrees = difference <= allowed[column]
            all_agree &= agrees
            verdict = "ok" if agrees else "DIFFERS"
            print(f"| {name}, {precision}: {check} | {difference:.5f} | {allowed[column]} | {verdict} |", flush=True)
    sys.exit(0 if all_agree else 1)


if __name__ == "__main__":
    main()
