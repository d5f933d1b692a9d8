"""The values that become black and white in images of more than 8 bits.

A range belongs to a domain and never to an image, since an image's level may be the very thing that tells its class.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fastuda.runtime.console import say, warn

# The share of an image's pixels, and of a domain's images, that may lie beyond each end: dead pixels and bad frames.
STRAY_PIXELS = 0.001
STRAY_IMAGES = 0.01
# Values suit a range if they fill this much of it.
FILLED = 1 / 3
# Fewer images say too little about their domain to overrule a stored range.
FEW = 8


class Range(NamedTuple):
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:g} to {self.high:g}"

    def filled_by(self, span: "Range") -> float:
        return (span.high - span.low) / (self.high - self.low)

    def holds(self, span: "Range", slack: float = 0) -> bool:
        margin = slack * (self.high - self.low)
        return self.low - margin <= span.low and span.high <= self.high + margin


# What cameras and programs write, narrowest first.
USUAL = [Range(0, 1), Range(-1, 1), *(Range(0, 2**bits - 1) for bits in range(8, 17))]


def image_span(values: NDArray[np.float32]) -> tuple[float, float]:
    """NaN if it has no value. Float files mark a missing one by NaN, or by the far end of their type."""
    real = values[np.abs(values) < 1e30]
    if not real.size:
        return np.nan, np.nan
    low, high = np.quantile(real, [STRAY_PIXELS, 1 - STRAY_PIXELS], method="nearest")
    return (float(low), float(high)) if high > low else (float(real.min()), float(real.max()))


def domain_span(spans: NDArray[np.floating]) -> Range | None:
    """From each image's span, which is NaN for one of 8 bits. None if all are."""
    lows, highs = np.sort(spans[~np.isnan(spans[:, 0])], axis=0).T
    strays = int(np.ceil(STRAY_IMAGES * len(lows))) if len(lows) >= FEW else 0
    return Range(float(lows[strays]), float(highs[-1 - strays])) if len(lows) else None


def fit(span: Range) -> Range:
    """A usual range where one suits, so that 10-bit images look like their 8-bit forms. Else the span itself."""
    holding = [usual for usual in USUAL if usual.holds(span, slack=0.01)]
    if holding and holding[0].filled_by(span) >= FILLED:
        return holding[0]
    return span if span.high > span.low else next(iter(holding), Range(span.low, span.low + 1))


def fit_together(source: Range | None, target: Range | None) -> tuple[Range | None, Range | None]:
    """A range for each domain's span. Two on one scale share a range, so that a value keeps its meaning."""
    if source and target:
        both = fit(Range(min(source.low, target.low), max(source.high, target.high)))
        if both.filled_by(source) >= FILLED and (both.filled_by(target) >= FILLED or fit(target) not in USUAL):
            return both, both
    return source and fit(source), target and fit(target)


def choose(stored: Sequence[Range], span: Range, images: int) -> Range:
    """The range for new images, from a model's own. The target's comes first."""
    own = fit(span)
    other_depth = images >= FEW and own in USUAL
    for each in stored:
        if each.holds(span, slack=0.25) and not (other_depth and each.filled_by(own) < FILLED):
            return each
    if stored and not other_depth:
        warn(f"These images have values from {span}, and the model knows only {stored[0]}. The rest is clipped.")
        return stored[0]
    say(f"The model was not trained on images of this depth. Their values from {own} become black to white.")
    return own
