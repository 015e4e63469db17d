"""Builds the two programs and puts them in the wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Programs(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root).resolve()
        if missing := [tool for tool in ["cargo", "make", "c++", "strip"] if not shutil.which(tool)]:
            raise SystemExit(f"building prefixlab needs {', '.join(missing)}; install that, or use a wheel")
        # Linking needs no CUDA libraries. At run time they come with the torch package.
        torch = "full" if (root / ".tools/libtorch/full").exists() else "small"
        subprocess.run(["make", "build", f"PYTHON={sys.executable}", f"TORCH={torch}"], cwd=root, check=True)

        self.stripped = tempfile.TemporaryDirectory()
        built = root / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
        for name in ["prefixlab", "prefixlab-worker"]:
            program = Path(self.stripped.name, name)
            subprocess.run(["strip", "-o", program, built / name], check=True)
            # Anyone could later make a folder where this build stood, so the worker must not look for libraries there.
            place = f":{root}/.tools/libtorch/torch/lib".encode()
            program.write_bytes(program.read_bytes().replace(place, bytes(len(place))))
            build_data["force_include"][str(program)] = f"prefixlab/bin/{name}"
        build_data.update(pure_python=False, tag=f"py3-none-{sysconfig.get_platform().replace('-', '_')}")
