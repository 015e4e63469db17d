#!/usr/bin/env python3
"""Runs every kind of job on a device and on the CPU, and compares them. Arguments: FOLDER MODEL DEVICE.

The folder is one that random_world.py wrote, and the model one of its shapes.
"""

import sys
from pathlib import Path

import lab

SWEEP = """
model = "MODEL"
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

# Packs too large to be one masked sequence, with dropout and without.
[prefixes.large]
method = "standard"
batch = 48
dropout = [false, true]
max_steps = 3
eval_every = 1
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
KINDS = {"train", "time", "select", "collect", "attack", "evaluate", "choose", "explain"}
PREFIXES = "SELECT prefix_file FROM costs ORDER BY job, variant"


def run(folder: Path, model: str, name: str, device: str, precision: str) -> Path:
    (folder / "check.toml").write_text(SWEEP.replace("PRECISION", precision).replace("MODEL", model))
    lab.run(folder / "check.toml", folder / name, "--device", device)
    if missing := KINDS - {row["kind"] for row in lab.query(folder / name, "SELECT kind FROM timings")}:
        sys.exit(f"on {device}, no job of these kinds ran: {missing}")
    return folder / name


def main() -> None:
    folder, model, device = Path(sys.argv[1]), sys.argv[2], sys.argv[3]
    verdicts = []

    def report(check: str, found: object, allowed: object, holds: bool) -> None:
        verdicts.append(holds)
        print(f"| {check} | {found} | {allowed} | {'ok' if holds else 'DIFFERS'} |", flush=True)

    reference = run(folder, model, "reference", "cpu", "f32")
    print("| against the CPU in f32 | mean difference | allowed | |\n|---|--:|--:|---|")
    for column, precision in enumerate(["f32", "bf16"]):
        checked = run(folder, model, precision, device, precision)
        (ran,) = lab.query(checked, "SELECT group_concat(DISTINCT backend) AS backends FROM timings")
        fast = device.split(":")[0]
        report(f"{precision}: the back end", ran["backends"], fast, ran["backends"] == fast)
        for warning in lab.query(checked, "SELECT text FROM logs WHERE text LIKE '%failed its check%' LIMIT 1"):
            report(warning["text"], "", "", False)
        for check, (sql, *allowed) in CHECKS.items():
            pairs = list(zip(lab.query(reference, sql), lab.query(checked, sql), strict=True))
            difference = sum(abs(a["x"] - b["x"]) for a, b in pairs) / len(pairs)
            report(f"{precision}: {check}", f"{difference:.5f}", allowed[column], difference <= allowed[column])

    # A prefix's file is named by its content.
    first, second = (lab.query(it, PREFIXES) for it in [checked, run(folder, model, "again", device, "bf16")])
    changed = sum(a != b for a, b in zip(first, second, strict=True))
    report(f"bf16: of {len(first)} prefixes, those that a second run changes by a bit", changed, 0, changed == 0)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
