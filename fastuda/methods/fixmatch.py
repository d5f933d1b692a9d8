from fastuda.methods.pl import PseudoLabels
from fastuda.pipelines.plan import Views


class FixMatch(PseudoLabels, name="fixmatch"):
    """The weak view's confident predictions label the strong view."""

    views = Views.STRONG_TARGET
