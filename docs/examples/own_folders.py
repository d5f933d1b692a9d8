"""From two folders to predictions, a report and an ONNX file: python own_folders.py SOURCE TARGET OUT"""

import sys
from typing import Any

import fastuda


def adapt(source: str, target: str, out: str, **settings: Any) -> None:
    run = fastuda.train(source, target, out=out, freeze_backbone=True, **settings)
    print(run.metrics["verdict"])
    for path, label, confidence in run.predict(target)[:5]:
        print(f"{path}: {label} ({confidence:.0%})")
    print(fastuda.report(run), run.export())


if __name__ == "__main__":
    adapt(*sys.argv[1:])
