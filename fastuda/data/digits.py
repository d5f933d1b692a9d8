"""The demo's domains: digits drawn from Matplotlib's fonts, and scikit-learn's handwritten ones.

The handwritten digits are the test set of UCI's Optical Recognition of Handwritten Digits (Alpaydin and Kaynak).
"""

from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sklearn.datasets import load_digits

FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono", "DejaVuSerif", "DejaVuSerif-Bold"),
    *("STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic", "cmr10", "cmss10", "cmtt10"),
)
SIDE = 10  # about as coarse as the handwritten ones
PRINTED_PER_CLASS = 180


def _save(image: Image.Image, folder: Path, digit: int, number: int) -> None:
    (folder / str(digit)).mkdir(parents=True, exist_ok=True)
    image.save(folder / str(digit) / f"{number}.png")


def write_printed(folder: Path) -> Path:
    random = np.random.default_rng(0)
    fonts = [ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{name}.ttf"), 56) for name in FONTS]
    for digit in range(10):
        for number in range(PRINTED_PER_CLASS):
            canvas = Image.new("L", (96, 96))
            font, stroke = fonts[number % len(fonts)], int(random.integers(0, 3))
            ImageDraw.Draw(canvas).text((48, 48), str(digit), 255, font, "mm", stroke_width=stroke)
            turned = canvas.rotate(random.uniform(-12, 12), Image.Resampling.BILINEAR)
            glyph = ImageOps.expand(turned.crop(turned.getbbox()), int(random.integers(0, 4)))
            _save(ImageOps.pad(glyph, (SIDE, SIDE), Image.Resampling.BILINEAR), folder, digit, number)
    return folder


def write_handwritten(folder: Path) -> Path:
    digits = load_digits()
    for number, (levels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        _save(Image.fromarray((levels * 255 / 16).astype(np.uint8)), folder, digit, number)
    return folder
