from fastuda.methods.streams import Views
from fastuda.methods.terms.pl import PseudoLabels


class FixMatch(PseudoLabels, name="fixmatch"):
    """The weak view's confident predictions label the strong view."""

    views = Views.STRONG_TARGET
