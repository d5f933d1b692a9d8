"""Loss functions for any training loop. Each returns an fp32 scalar, and uses Triton on CUDA tensors.

B is the batch, K the classes, N the source images and D the embedding's width. docs/methods.md has the background.
"""

from fastuda.losses.dispatch import cross_correlation, instance_correlation, leco, mcc

__all__ = ["cross_correlation", "instance_correlation", "leco", "mcc"]
