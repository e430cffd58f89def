"""Prints the packages that an image needs, so that their layer outlives changes to the source."""

import re
import sys
import tomllib
from pathlib import Path

_WORKERS_ONLY = {
    "av",
    "mooncake-transfer-engine-non-cuda",
    "nixl",
    "pillow",
    "pillow-heif",
    "torch",
    "triton",
}
_LEFT_OUT = {"router": {"matplotlib", *_WORKERS_ONLY}, "cpu": {"triton"}, "cuda": set()}

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["mooncake"]:
    if re.split(r"[^\w-]", requirement)[0] not in _LEFT_OUT[sys.argv[1]]:
        print(requirement)
