"""Starts the `prefixlab` program, which lies in this package beside its worker."""

import importlib.util
import os
import signal
import sys
from pathlib import Path


def main() -> None:
    package = Path(__file__).parent
    # The worker finds a torch beside this package by itself. One that is installed elsewhere must be named.
    torch = importlib.util.find_spec("torch")
    if torch and torch.origin and not (package.parent / "torch/lib").is_dir():
        paths = [str(Path(torch.origin).with_name("lib")), os.environ.get("LD_LIBRARY_PATH")]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    # Python ignores this signal, which the program would inherit.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execv(package / "bin/prefixlab", ["prefixlab", *sys.argv[1:]])
