"""Loss functions for any training loop. Each returns an fp32 scalar, and uses Triton on an NVIDIA GPU.

B is the batch, K the classes, N the source images and D the embedding's width. docs/methods.md has the background.
"""

from fastuda.losses.dispatch import cross_correlation, instance_correlation, leco, mcc, use

__all__ = ["cross_correlation", "instance_correlation", "leco", "mcc", "use"]
