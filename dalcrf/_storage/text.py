"""The lines of a text file, plain or compressed."""

import gzip
import lzma
import os
import zlib
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".xz": lzma.open}


def read_lines(path: FilePath, encoding: str = "utf-8", advice: str = "Save it as UTF-8") -> list[str]:
    """Read text with any line ends. A name that ends in .gz or .xz is unpacked."""
    try:
        with _OPENERS.get(Path(path).suffix.lower(), open)(path, "rt", encoding=encoding) as file:
            return file.read().removeprefix("\ufeff").split("\n")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise ValueError(
            f"{path}, line {line}: this is not {encoding.upper()} text. {advice} or, if it is compressed, "
            "end its name in .gz or .xz."
        ) from error
    except (EOFError, gzip.BadGzipFile, lzma.LZMAError, zlib.error) as error:
        raise ValueError(
            f"{path} is cut off, damaged, or not compressed as its name says ({error})."
        ) from error


def format_suffix(path: FilePath) -> str:
    """Return the last suffix that is not that of a compression, in lower case."""
    name = Path(Path(path).name.lower())
    return Path(name.stem).suffix if name.suffix in _OPENERS else name.suffix
