"""Prints the oldest versions that pyproject.toml allows, as pip constraints, for `make test-oldest`."""

import re
from pathlib import Path

if __name__ == "__main__":
    declared = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    runtime = declared.partition("\ndependencies = [")[2].partition("\n]")[0]
    for name, version in re.findall(r'"([\w-]+)>=([\d.]+)"', runtime):
        print(f"{name}=={version}")
