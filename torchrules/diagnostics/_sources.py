"""The text of each source file as it was when its code was loaded, since people edit during a long run."""

import linecache

_texts: dict[str, list[str]] = {}


def remember(file: str, *, anew: bool = False) -> None:
    """Keep the file as it is now, unless an earlier text of it is kept."""
    if anew or file not in _texts:
        linecache.checkcache(file)
        _texts[file] = linecache.getlines(file)


def lines_of(file: str) -> list[str]:
    return _texts.get(file) or linecache.getlines(file)
