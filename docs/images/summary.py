"""Makes summary.svg, the picture in the README: python docs/images/summary.py"""

import io
from pathlib import Path

from rich.console import Console

import unifreeze as uf

# Rich's own template fetches a font from the web.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" role="img">
<title>ResNet-18 with a new head and layer4 unfrozen</title>
<style>
.{unique_id}-matrix {{ font: {char_height}px/{line_height}px Menlo, "DejaVu Sans Mono", monospace }}
.{unique_id}-title {{ font: 18px sans-serif }}
{styles}
</style>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
<defs>{lines}</defs>
</svg>
"""

net = uf.load("timm/resnet18.a1_in1k", engine="torch")
net.replace("fc", uf.nn.Linear(512, 10)).unfreeze("layer4")

console = Console(file=io.StringIO(), record=True, width=80, color_system="truecolor")
console.print(net.summary())
picture = console.export_svg(title="net.summary()", code_format=TEMPLATE, unique_id="uf")
Path(__file__).with_suffix(".svg").write_text(picture, encoding="utf-8")
