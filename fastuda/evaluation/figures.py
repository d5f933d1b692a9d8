"""The report's pictures, as data URLs. They hold no text of the user's: that stays in the page."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image
from sklearn.manifold import TSNE

from fastuda.data.images import Decoder
from fastuda.data.ranges import Range
from fastuda.evaluation.snapshot import Snapshot
from fastuda.runtime.errors import FastudaError

CURVE_POINTS = 60
THUMBNAIL = 112


def run_color(number: int) -> str:
    return to_hex(colormaps["tab10"](number % 10))


def _url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _png(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=130)
    return _url(buffer.getvalue(), "png")


def curve(logs: Sequence[Sequence[dict[str, Any]]], name: str) -> str:
    """One logged value of each run, averaged over stretches of steps."""
    figure = Figure((3.6, 2.3), layout="constrained")
    axes = figure.subplots()
    for number, log in enumerate(logs):
        points = np.array([(row["step"], row[name]) for row in log if row.get(name) is not None])
        if len(points):
            stretch = 1 + len(points) // CURVE_POINTS
            means = np.array([part.mean(0) for part in np.split(points, range(0, len(points), stretch)[1:])])
            axes.plot(*means.T, color=run_color(number), linewidth=1.2, marker="." if len(means) < 10 else "")
    axes.set_xlim(0, max(log[-1]["step"] for log in logs if log))
    axes.set_xlabel("step")
    axes.spines[["top", "right"]].set_visible(False)
    return _png(figure)


def domain_map(snapshot: Snapshot) -> str:
    z = torch.cat([snapshot.source_z, snapshot.target_z]).float().numpy()
    # Its start from principal components needs two images that differ, and two dimensions.
    start = "pca" if min(z.shape) > 1 and np.ptp(z, 0).any() else "random"
    mapping = TSNE(perplexity=min(30, (len(z) - 1) / 3), max_iter=400, init=start, random_state=0)
    points = mapping.fit_transform(z) if len(z) > 1 else np.zeros((1, 2))
    source, target = np.split(points, [len(snapshot.source_z)])
    figure = Figure((4.2, 4.2), layout="constrained")
    axes = figure.subplots()
    axes.scatter(source[:, 0], source[:, 1], s=9, color="#444", alpha=0.6, linewidths=0, label="source")
    axes.scatter(target[:, 0], target[:, 1], s=7, color="#e8710a", alpha=0.6, linewidths=0, label="target")
    figure.legend(loc="outside lower center", ncols=2, frameon=False, markerscale=2)
    axes.set_axis_off()
    return _png(figure)


def confusion_picture(snapshot: Snapshot, side: int = 400) -> str:
    """For more classes than a table can show. Past `side` classes, neighbouring ones share a cell."""
    classes = len(snapshot.true_classes)
    truth, predicted, counts = snapshot.confusion.numpy().T
    cells, _, _ = np.histogram2d(truth, predicted, min(classes, side), [[0, classes]] * 2, weights=counts)
    figure = Figure((4.6, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.imshow(cells / cells.sum(1, keepdims=True).clip(1), "Blues", vmin=0, vmax=1, extent=(0, classes, classes, 0))
    axes.set(xlabel="predicted class", ylabel="true class")
    return _png(figure)


def thumbnail(packed: Callable[[str], str | None], path: str, pixel_range: Sequence[float] | None) -> str | None:
    """None if the image has gone. `packed` finds one that is inside a shard."""
    try:
        pixels = Decoder()([packed(path) or path], THUMBNAIL, Range(*pixel_range) if pixel_range else None)[0]
    except (FastudaError, OSError):
        return None
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=85)
    return _url(buffer.getvalue(), "jpeg")
