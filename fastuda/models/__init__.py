"""The backbone, the bottleneck, the classifier and the discriminator."""
