"""The text of each source file as it was when its code was loaded, since people edit during a long run."""

import linecache

_texts: dict[str, list[str]] = {}
#: The files that have been read for the running sessions. It is emptied when the last session ends.
current: set[str] = set()


def remember(file: str, *, anew: bool = False) -> None:
    """Keep the file's text as it is now, unless it has been read already."""
    if anew or file not in current:
        current.add(file)
        linecache.checkcache(file)
        _texts[file] = linecache.getlines(file)


def lines_of(file: str) -> list[str]:
    return _texts.get(file) or linecache.getlines(file)
