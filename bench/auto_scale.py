"""Time and memory of `auto` against the number of images, on generated features in DomainNet's 345 classes."""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import typer
from scale import CLASSES, peak_gb
from tables import Save, show

import fastuda

WIDTH = 384


def measure(images: int, knn: str) -> list[object]:
    """Half the images are the source. The target's classes have a long tail, and each has moved its own way."""
    random = np.random.default_rng(0)
    centres, moves = random.standard_normal((2, CLASSES, WIDTH), np.float32)
    tail = np.geomspace(1, 1 / 50, CLASSES)
    labels, truth = np.arange(images // 2) % CLASSES, random.choice(CLASSES, images // 2, p=tail / tail.sum())
    source, target = (3 * random.standard_normal((images // 2, WIDTH), np.float32) for _ in range(2))
    source += centres[labels]
    target += (centres + 2 * moves)[truth]
    started = time.perf_counter()
    adapter = fastuda.FeatureAdapter(knn).fit(source, labels, target)
    fitted = time.perf_counter()
    accuracy = 100 * float(adapter.score(target, truth))
    return [f"{images:,}", fitted - started, time.perf_counter() - fitted, peak_gb(), accuracy]


def main(images: int = 600_000, knn: str = "faiss", save: Save = False) -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh:
        rows = [fresh.submit(measure, images // part, knn).result() for part in (100, 10, 1)]
    show("auto-scale", ["Images", "Fit, s", "Label the target, s", "Peak memory, GB", "Accuracy"], rows, save)


if __name__ == "__main__":
    typer.run(main)
