"""Turns a matplotlib figure into SVG that can stand inside a page, with tooltips on its marks."""

import hashlib
import io
import re
import warnings
import xml.etree.ElementTree as ET
from collections.abc import Sequence
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.transforms import Transform

NAMESPACE = "http://www.w3.org/2000/svg"
XLINK_HREF = "{http://www.w3.org/1999/xlink}href"
# A point's tooltip answers within this many points of it.
RADIUS = 5
# Marks that are nearer than this hide each other, so each one's tooltip names the others too.
COVERED = 3
MAX_COVERED = 4
# The neutral colours follow the page, so that a figure suits a dark scheme, also in JupyterLab.
NEUTRALS = {
    "#000000": "currentColor",
    "#333333": "currentColor",
    "#ffffff": "var(--paper,var(--jp-layout-color0,#fff))",
    "#e6e6e6": "#80808033",
    "#f5f5f5": "#80808014",
}
FONT = "'DejaVu Sans',Verdana,sans-serif"


class Tooltip(NamedTuple):
    """`corners` is one point, or two opposite corners of a rectangle, in `transform`'s units."""

    text: str
    transform: Transform
    corners: Sequence[tuple[float, float]]


def draw(figure: Figure, description: str, tooltips: Sequence[Tooltip] = ()) -> str:
    """The browser draws the text, so it may have letters that matplotlib's font lacks."""
    image = io.BytesIO()
    settings = matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "perfkit"})
    with settings, warnings.catch_warnings(action="ignore"):
        figure.savefig(image, format="svg", dpi=144)
    root = ET.fromstring(image.getvalue())
    for element in root.iter():
        _simplify(element)
    for parent in list(root.iter()):
        parent[:] = [child for child in parent if child.tag not in ("metadata", "style")]
    _make_ids_unique(root)
    root.attrib = {
        "xmlns": NAMESPACE,
        "viewBox": root.attrib["viewBox"],
        "width": f"{figure.get_figwidth() * 100:.0f}",
        "role": "img",
        "aria-label": description,
        "fill": "currentColor",
        "style": f"max-width:100%;height:auto;stroke-linejoin:round;font-family:{FONT}",
    }
    root.append(_tooltip_layer(figure, tooltips))
    return ET.tostring(root, "unicode")


def _simplify(element: ET.Element) -> None:
    element.tag = element.tag.rpartition("}")[2]
    element.tail = None
    if element.tag not in ("text", "tspan"):
        element.text = None
    attributes = element.attrib
    if XLINK_HREF in attributes:
        attributes["href"] = attributes.pop(XLINK_HREF)
    for name in attributes.keys() & {"d", "x", "y"}:
        attributes[name] = " ".join(re.sub(r"(\.\d\d)\d+", r"\1", attributes[name]).split())
    if style := attributes.get("style"):
        style = re.sub(r"font-family: 'DejaVu Sans'[^;]*;?", "", style)
        style = re.sub(r"#[0-9a-f]{6}", lambda found: NEUTRALS.get(found[0], found[0]), style)
        attributes["style"] = re.sub(r"([:;]) +", r"\1", style)


def _make_ids_unique(root: ET.Element) -> None:
    """All the figures of a page share one space of ids. Those that nothing refers to go."""
    reference = re.compile(r"(^#|url\(#)([^)]+)")
    attributes = [element.attrib for element in root.iter()]
    links = [(each, key) for each in attributes for key in ("href", "clip-path", "style")]
    links = [(each, key) for each, key in links if reference.search(each.get(key, ""))]
    used = dict.fromkeys(name for each, key in links for _, name in reference.findall(each[key]))
    drawing = "".join(each.get("d", "") for each in attributes) + "".join(root.itertext())
    prefix = hashlib.sha256(drawing.encode()).hexdigest()[:6]
    ids = {name: f"f{prefix}-{at}" for at, name in enumerate(used)}
    for each, key in links:
        each[key] = reference.sub(lambda found: found[1] + ids[found[2]], each[key])
    for each in attributes:
        if (name := each.pop("id", None)) in ids:
            each["id"] = ids[name]


def _tooltip_layer(figure: Figure, tooltips: Sequence[Tooltip]) -> ET.Element:
    """Invisible shapes over the marks. A browser shows a shape's `title` when it is pointed at."""
    layer = ET.Element("g", {"class": "marks", "fill": "transparent"})
    points = []
    for tooltip in tooltips:
        corners = tooltip.transform.transform(np.array(tooltip.corners, float)) * 72 / figure.dpi
        corners[:, 1] = figure.get_figheight() * 72 - corners[:, 1]
        if not np.isfinite(corners).all():
            continue
        if len(corners) == 1:
            points.append((corners[0], tooltip.text))
            continue
        (x, y), (width, height) = corners.min(axis=0), np.ptp(corners, axis=0)
        _add_shape(layer, "rect", tooltip.text, x=x, y=y, width=max(width, 2), height=height)
    places = np.array([place for place, _ in points]).reshape(-1, 2)
    for at, (place, text) in enumerate(points):
        near = np.flatnonzero(np.hypot(*(places - place).T) < COVERED)
        covered = [points[other][1] for other in near if other != at]
        if len(covered) > MAX_COVERED:
            covered[MAX_COVERED:] = [f"and {len(covered) - MAX_COVERED} more"]
        _add_shape(layer, "circle", "\n".join([text, *covered]), cx=place[0], cy=place[1], r=RADIUS)
    return layer


def _add_shape(layer: ET.Element, kind: str, text: str, **lengths: float) -> None:
    shape = ET.SubElement(layer, kind, {name: f"{each:.1f}" for name, each in lengths.items()})
    ET.SubElement(shape, "title").text = text
