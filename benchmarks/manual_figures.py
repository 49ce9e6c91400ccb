"""Draw the figures of docs/plots.md by running that page: python -m benchmarks.manual_figures"""

import contextlib
import re
from pathlib import Path

import matplotlib
from PIL import Image

DOCS = Path(__file__).resolve().parents[1] / "docs"
FIGURES = "plots.png", "path.png"


def main():
    matplotlib.use("agg")
    page = (DOCS / "plots.md").read_text(encoding="utf-8")
    with contextlib.chdir(DOCS / "figures"):
        exec("\n".join(re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)), {})
        for name in FIGURES:  # A palette makes the files less than half the size.
            Image.open(name).convert("RGB").quantize(256).save(name, optimize=True)


if __name__ == "__main__":
    main()
