"""Generates `rulebound.v1` from the gRPC contracts whenever a wheel is built."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Generate(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        contracts = sorted(str(path.relative_to(root)) for path in root.glob("proto/rulebound/v1/*.proto"))
        outputs = [f"--{kind}_out=src" for kind in ("python", "grpc_python", "mypy", "mypy_grpc")]
        subprocess.run(
            [sys.executable, "-m", "grpc_tools.protoc", "-Iproto", *outputs, *contracts], cwd=root, check=True
        )
        (root / "src/rulebound/v1/__init__.py").touch()
