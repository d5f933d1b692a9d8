"""The step, the loop and checkpoints: the only part that knows Accelerate."""
