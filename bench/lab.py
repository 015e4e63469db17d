"""Runs the real command from the benchmark scripts."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Any

BINARIES = Path(os.environ.get("PREFIXLAB_BIN", Path(__file__).resolve().parent.parent / "target/release"))
# The time, in seconds since 1970, at which any program that is still running is stopped.
DEADLINE = os.environ.get("BENCH_DEADLINE")

Row = dict[str, Any]


def output_of(*command: object, variables: dict[str, str] | None = None) -> str:
    environment, left = os.environ | (variables or {}), float(DEADLINE) - time.time() if DEADLINE else None
    words = [str(part) for part in command]
    done = subprocess.run(words, env=environment, timeout=left, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} ended with status {done.returncode}:\n{done.stderr}")
    return done.stdout


def run(sweep: Path, lab: Path, *options: str) -> None:
    output_of(BINARIES / "prefixlab", "run", sweep, "--dir", lab, *options)


def query(lab: Path, sql: str) -> list[Row]:
    rows: list[Row] = json.loads(output_of(BINARIES / "prefixlab", "query", sql, "--dir", lab, "--format", "json"))
    return rows


def read_rows(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def write_rows(path: Path, rows: list[Row]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
