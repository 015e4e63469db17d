#!/usr/bin/env python3
"""Times each kind of job through `prefixlab run`, and the tuned peer on the same rows, and prints a table."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import lab
import torch
from peer import key_shape
from safetensors.torch import save_file
from transformers import AutoConfig

PREFIX_LENGTH = 10
TUNING_STEPS = 10
PROGRAM = Path(__file__).resolve().parent.parent / "examples/drop_words.py"
FROM_FILE = '[prefixes.file]\npath = "prefix.safetensors"\n'
# Dev rows are scored once, outside the time that is compared.
ONE_EPOCH = "epochs = 1\neval_every = 1000000\ntogether = true\n"
# prefixlab's default.
ROBUST_BATCH = 64
COLUMNS = [
    "rows",
    "prefixlab",
    "tuned peer",
    "speed-up",
    "in the model",
    "share of product speed",
    "peak memory",
    "peer's",
]


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    rows: int
    tables: str
    # Which rows of `timings` are the job's.
    pattern: str
    # The peer's arguments, where it has such a job.
    peer: str | None
    seeds: int = 1


def training(name: str, title: str, rows: int, batch: int, recipe: str, pgd: int = 0, seeds: int = 1) -> Job:
    table = f"[prefixes.adversarial]\npgd_steps = {pgd}" if pgd else "[prefixes.standard]"
    tables = f'{table}\n{ONE_EPOCH}recipe = "{recipe}"\nbatch = {batch}\n'
    title = f"{title}, batch {batch}" + ", the paper's recipe" * (recipe == "paper")
    return Job(name, title, rows, tables, "train:%", f"train --recipe {recipe} --batch {batch} --pgd {pgd}", seeds)


def attack(name: str, title: str, rows: int, keys: str = "") -> Job:
    return Job(name, title, rows, f"{FROM_FILE}[attacks.{name}]\n{keys}", "attack:%", None)


JOBS = [
    Job("score", "scoring", 256, FROM_FILE, "evaluate:%", "score"),
    Job("queries", "attack queries", 16, FROM_FILE, "evaluate:%", "attack"),
    Job(
        "robust",
        "robust tuning",
        128,
        FROM_FILE + "[defences.robust-prefix]\nlr = 0.05\n",
        "evaluate:%/robust-prefix",
        f"robust --batch {ROBUST_BATCH}",
    ),
    training("train4", "training", 64, 4, "default"),
    training("train16", "training", 64, 16, "default"),
    training("pgd", "PGD-10", 16, 4, "default", pgd=10),
    training("seeds", "8 seeds together", 64, 4, "default", seeds=8),
    training("paper4", "training", 64, 4, "paper"),
    training("paper32", "training", 64, 32, "paper"),
    training("paper-pgd", "PGD-10", 16, 4, "paper", pgd=10),
    Job("collect", "collection", 128, FROM_FILE + "[defences.robust-prefix]\nlr = 0\n", "collect:%", None),
    attack("pwws", "PWWS", 8),
    attack("textbugger", "TextBugger", 16),
    attack("viper", "VIPER", 8, "max_queries = 20\n"),
    attack("rewrite", "rewriting by rule", 64),
    attack("typos", "typos", 128),
    attack("command", "examples/drop_words.py", 8, f"command = {json.dumps([sys.executable, str(PROGRAM)])}\n"),
    Job("uat", "trigger search", 8, FROM_FILE + "[attacks.uat]\nepochs = 1\nbeam = 2\n", "search:%", None),
]


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_memory_bytes: int
    tokens: int = 0
    model_seconds: float | None = None
    remark: str = ""


class Bench:
    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.args, self.folder = args, folder
        self.rows = lab.read_rows(args.data)
        self.labels = sorted({row["label"] for row in self.rows})
        self.config = AutoConfig.from_pretrained(args.model)
        self.key_width = math.prod(key_shape(self.config))
        width = 2 * self.config.num_hidden_layers * self.key_width
        prefix = 0.1 * torch.randn(PREFIX_LENGTH, width, generator=torch.Generator().manual_seed(1))
        save_file({"prompt_embeddings": prefix}, folder / "prefix.safetensors")

    def ours(self, job: Job) -> Measured:
        rows = self.rows[: job.rows]
        one_of_each = [next(row for row in self.rows if row["label"] == label) for label in self.labels]
        test = one_of_each if job.pattern.startswith(("train", "collect", "search")) else rows
        lab.write_rows(self.folder / "train.jsonl", rows + (one_of_each if job.name == "uat" else []))
        lab.write_rows(self.folder / "dev.jsonl", one_of_each)
        lab.write_rows(self.folder / "test.jsonl", without_each_word(rows) if job.name == "queries" else test)
        sweep = self.folder / "bench.toml"
        sweep.write_text(
            f"model = {json.dumps(self.args.model)}\nseed = {list(range(1, job.seeds + 1))}\n"
            f'precision = "{self.args.precision}"\n'
            '[tasks.bench]\ntrain = "train.jsonl"\ndev = "dev.jsonl"\ntest = "test.jsonl"\n'
            f"template = {json.dumps('{text} ' + self.args.question)}\nlabels = {json.dumps(self.labels)}\n{job.tables}"
        )
        with tempfile.TemporaryDirectory(dir=self.folder) as name:
            lab.run(sweep, Path(name), "--device", self.args.device)
            sums = "sum(compute_seconds) AS seconds, max(peak_memory_bytes) AS peak_memory_bytes, sum(tokens) AS tokens"
            sums += ", sum(model_seconds) AS model_seconds"
            (found,) = lab.query(Path(name), f"SELECT {sums} FROM timings WHERE job LIKE '{job.pattern}'")
            if job.pattern.startswith("train"):
                found["seconds"] = lab.query(Path(name), "SELECT max(seconds) AS s FROM curves")[0]["s"]
        return Measured(**found)

    def peer(self, job: Job) -> Measured | None:
        if job.peer is None or self.args.no_peer:
            return None
        args, dtype = self.args, {"bf16": "bfloat16", "f32": "float32"}[self.args.precision]
        common = ["--tuned", "--dtype", dtype, "--model", args.model, "--data", args.data, "--device", args.device]
        task = ["--labels", *self.labels, "--rows", job.rows, "--question", args.question]
        # A GPU wants larger batches than the peer's default. A job's own batch comes later, and wins.
        common += [] if args.device == "cpu" else ["--batch", 128]
        command = [sys.executable, Path(__file__).with_name("peer.py"), *common, *task, *job.peer.split()]

        def run(variables: dict[str, str]) -> Measured:
            found = json.loads(lab.output_of(*command, variables=variables).splitlines()[-1])
            return Measured(found["seconds"], found["peak_memory_bytes"])

        if args.device == "cpu":
            return run({})
        # cuDNN's attention is fast, but makes a plan for each new shape. The peer gets the better of both ways.
        without_cudnn = run({"TORCH_CUDNN_SDPA_DEPRIORITIZED": "1"})
        try:
            return min(run({}), without_cudnn, key=lambda measured: measured.seconds)
        except SystemExit:
            return replace(without_cudnn, remark=" (it fails with cuDNN)")

    def product_flops(self, job: Job, tokens: int) -> float | None:
        """The operations in the blocks' matrix products, for the tokens that prefixlab computed."""
        config, width = self.config, self.config.hidden_size
        queries = config.num_attention_heads * key_shape(config)[1]
        mlp = 8 * width if config.model_type == "gpt2" else 3 * config.intermediate_size
        block, keys_values = 2 * width * (2 * queries + 2 * self.key_width + mlp), 4 * width * self.key_width
        # The last block needs only keys and values, except at the answer.
        whole = block * (config.num_hidden_layers - 1) + keys_values
        if job.name == "robust":
            # A tuning step is the first block after its attention and the second's keys and values, both ways.
            return float(tokens / (TUNING_STEPS + 1) * (whole + TUNING_STEPS * 2 * (block - 2 * width * queries)))
        if job.name == "uat":
            return None
        return float(tokens * whole * (2 if job.pattern.startswith("train") else 1))


def without_each_word(rows: list[lab.Row]) -> list[lab.Row]:
    """The peer's attack queries."""
    split = [(row["text"].split(), row["label"]) for row in rows]
    return [{"text": " ".join(w[:i] + w[i + 1 :]), "label": label} for w, label in split for i in range(len(w))]


def product_speed(device: str, precision: str, width: int) -> float:
    """The best operations per second that libtorch reaches on one large product with weights laid out in advance."""
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    rows = 1024 if device == "cpu" else 16384
    x, weight = (torch.randn(count, width, device=device).to(dtype) for count in (rows, 4 * width))
    packed: Any = torch.ops.mkldnn._reorder_linear_weight(weight, None) if device == "cpu" else None
    times = []
    for _ in range(30):
        start = time.perf_counter()
        if packed is None:
            torch.nn.functional.linear(x, weight)
            torch.cuda.synchronize(device)
        else:
            torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")
        times.append(time.perf_counter() - start)
    return 8 * rows * width**2 / min(times)


def median(runs: list[Measured]) -> Measured:
    middle = statistics.median_low(run.seconds for run in runs)
    return next(run for run in runs if run.seconds == middle)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSON Lines with `text` and `label`")
    parser.add_argument("--question", default="is this review negative or positive ?")
    parser.add_argument("--model", default="openai-community/gpt2-medium")
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--precision", choices=["bf16", "f32"], default="bf16")
    parser.add_argument("--jobs", nargs="+", choices=[job.name for job in JOBS], default=[job.name for job in JOBS])
    parser.add_argument("--repeats", type=int, default=1, help="runs of each side, in turn; the median is shown")
    parser.add_argument("--scale", type=float, default=1, help="a factor on each job's rows")
    parser.add_argument("--no-peer", action="store_true")
    args = parser.parse_args()
    if Path(args.model).is_dir():
        args.model = str(Path(args.model).resolve())

    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args, Path(folder))
        ceiling = product_speed(args.device, args.precision, bench.config.hidden_size)
        setup = ", ".join([Path(args.model).name, args.data.name, args.device, args.precision])
        print(f"{setup}; products reach {ceiling / 1e9:.0f} GFLOP/s\n")
        print(f"| job | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
        for job in (job for job in JOBS if job.name in args.jobs):
            job = replace(job, rows=min(max(2, round(job.rows * args.scale)), len(bench.rows)))
            try:
                pairs = [(bench.ours(job), bench.peer(job)) for _ in range(args.repeats)]
            except subprocess.TimeoutExpired:
                print(f"\nTime ran out at `{job.name}`. Name the jobs that are missing with --jobs.")
                return
            ours, peers = median([pair[0] for pair in pairs]), [pair[1] for pair in pairs if pair[1]]
            flops = bench.product_flops(job, ours.tokens)
            share = f"{flops / ceiling / ours.seconds:.0%}" if flops else ""
            theirs, ratio, memory = "", "", ""
            if peers:
                peer = median(peers)
                theirs = f"{job.seeds} x " * (job.seeds > 1) + f"{peer.seconds:.3g} s{peer.remark}"
                ratio, memory = (
                    f"{job.seeds * peer.seconds / ours.seconds:.2f}x",
                    f"{peer.peak_memory_bytes / 1e9:.1f} GB",
                )
            cells = [
                job.title,
                str(job.rows),
                f"{ours.seconds:.3g} s",
                theirs,
                ratio,
                f"{ours.model_seconds / ours.seconds:.1%}" if ours.model_seconds else "",
                share,
                f"{ours.peak_memory_bytes / 1e9:.1f} GB",
                memory,
            ]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
