"""What text will be shown on, and how to keep a user's text from driving it."""

import re
from dataclasses import dataclass

#: Control characters, direction overrides and lone surrogates, which a terminal would obey or choke on.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, encoding: str = "utf-8") -> str:
    shown = _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


@dataclass(frozen=True)
class Screen:
    width: int = 100
    colour: bool = False
    encoding: str = "utf-8"
