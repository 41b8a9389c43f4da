"""What all pictures share: colours, and names made fit to show."""

import unicodedata

INK, FAINT, LINE, PAPER = "#1f2933", "#6b7785", "#b8c2cc", "#eef2f6"
BELIEF, EVIDENCE, RISE, FALL = "#3b78b5", "#d9822b", "#1a7f4b", "#b3392f"
_LONGEST, _UNSEEN = 40, ("Cc", "Cs", "Cn", "Zl", "Zp")


def shown(name: str) -> str:
    """With control characters spelled out, and the middle of a very long one left out."""
    text = "".join(ascii(c)[1:-1] if unicodedata.category(c) in _UNSEEN else c for c in name)
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 11]}…{text[-10:]}"


def percent(p: float) -> str:
    """Only what is impossible or certain reads as 0% or 100%."""
    if p in (0, 1):
        return f"{p:.0%}"
    return "<0.1%" if p < 0.0005 else ">99.9%" if p > 0.9995 else f"{p:.1%}"
