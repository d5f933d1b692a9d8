"""Triton forms of the losses and of the augmentation. The root folder kernels/ has their derivations."""
