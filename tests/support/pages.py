"""Reading the pages that the library writes."""

import re
from xml.etree.ElementTree import fromstring


def tables_in(page):
    """The texts in the cells of each table of a page."""
    text = re.sub(r' (title|alt)="[^"]*"', "", page.read_text(encoding="utf-8"))
    text = re.sub(r"</?(img|wbr)[^>]*>", "", text)
    tables = map(fromstring, re.findall(r"<table.*?</table>", text, re.DOTALL))
    return [[["".join(c.itertext()) for c in row] for row in each.iter("tr")] for each in tables]
