"""Importing this names every missing package at once, before anything slow is imported."""

import re
import sys
import tomllib
from importlib.util import find_spec

from checkout import ROOT

MODULES = {"pillow": "PIL", "scikit-learn": "sklearn"}
# Wheels carried to a machine without a network do not bring what they depend on.
INDIRECT = ["pydantic_core", "annotated-types", "typing-inspection", "typing_extensions"]
FOR_LATER_STAGES = ["pytest", "hypothesis", "torchvision"]


def missing(packages: list[str]) -> str:
    return ", ".join(name for name in packages if not find_spec(MODULES.get(name, name.replace("-", "_"))))


_declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
if _names := missing(FOR_LATER_STAGES):
    print(f"The tests or the baselines will fail without: {_names}", file=sys.stderr)
if _names := missing([re.split("[<>=]", each)[0] for each in _declared] + INDIRECT):
    sys.exit(f"Missing packages: {_names}")
