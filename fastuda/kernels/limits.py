"""Guards against division by zero, shared by each loss's two forms."""

# A sum of squares or of probabilities below this counts as zero. It is near the bottom of fp32's range.
TINY = 1e-30
# The least length that an embedding is divided by.
MIN_NORM = 1e-12
