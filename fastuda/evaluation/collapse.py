"""Signs, without target labels, that a run went wrong."""

from fastuda.evaluation.snapshot import Snapshot

LOST_POINTS = 15


def find_collapse(before: Snapshot | None, after: Snapshot, expects_even: bool = True) -> str | None:
    """A sentence that says what collapsed, or None. Uneven predictions count only if the method `expects_even` ones."""
    counts = after.class_counts
    classes, images = len(counts), int(counts.sum())
    few = max(1, classes // 10)
    share = int(counts.topk(few).values.sum()) / images
    # 90% for one of two classes, falling to 70% for a tenth of many.
    if expects_even and images >= 20 * few and share > 0.65 + few / classes / 2:
        return (
            f"{share:.0%} of the target's predictions fall in {few} of {classes} classes. "
            "Unless the target really is that uneven, do not trust this model."
        )
    if before and (after.source_accuracy or 0) < (before.source_accuracy or 0) - LOST_POINTS:
        return (
            f"source accuracy fell from {before.source_accuracy:.0f}% to {after.source_accuracy:.0f}% "
            "during adaptation. Do not trust this model; try a lower term weight."
        )
    return None
