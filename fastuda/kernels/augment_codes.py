"""The codes of the strong view's operations, shared by the plan and the kernels."""

from enum import IntEnum

SLOTS = 2
MIRROR, UPSIDE_DOWN = 1, 2  # the bits of a crop's flip
GREY = 127  # fills cutouts, and what a warp brings in from outside


class Op(IntEnum):
    IDENTITY = 0
    AUTOCONTRAST = 1
    EQUALIZE = 2
    BRIGHTNESS = 3
    COLOR = 4
    CONTRAST = 5
    SHARPNESS = 6
    POSTERIZE = 7
    SOLARIZE = 8
    ROTATE = 9
    SHEAR_X = 10
    SHEAR_Y = 11
    TRANSLATE_X = 12
    TRANSLATE_Y = 13
