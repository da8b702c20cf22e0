"""The container of saved models and checkpoints: one npz with a versioned JSON header, and no pickle."""

import contextlib
import glob
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dalcrf._data.memory import require_memory

FilePath = str | os.PathLike[str]

FORMAT = 4
_MOST_DEFLATED = 1032  # The format of zip files can shrink data by no larger factor.


def write_archive(
    path: FilePath,
    header: dict[str, Any],
    arrays: dict[str, Any],
    *,
    compress: bool = False,
) -> None:
    """Write to exactly `path`, which at every moment holds the earlier file or the whole new one."""
    target = _writable(path)
    text = json.dumps({"library": "dalcrf", "format": FORMAT, **header})
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, partial)
            write = np.savez_compressed if compress else np.savez
            write(file, header=np.frombuffer(text.encode(), np.uint8), **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_writes(path: FilePath) -> None:
    """Delete what killed processes left while writing to `path`."""
    target = _writable(path)
    for partial in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.partial"):
        with contextlib.suppress(OSError):
            partial.unlink()


def read_archive(path: FilePath) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the header and the arrays, or raise an error that says what is wrong with the file."""
    with (
        open(path, "rb") as file,
        damage_reported(f"{path} is not a dalcrf file, or it is cut off or damaged"),
    ):
        with zipfile.ZipFile(file) as archive:
            length = os.path.getsize(path)
            for member in archive.infolist():  # No checksum covers the sizes in the directory.
                growth = 1 if member.compress_type == zipfile.ZIP_STORED else _MOST_DEFLATED
                if member.comment or not member.file_size <= growth * member.compress_size <= growth * length:
                    raise ValueError(f"the entry of {member.filename} in its directory is wrong")
            size = sum(member.file_size for member in archive.infolist())
            require_memory(size, f"Loading {path}", "Load it on a larger machine.", on_host=True)
            # NumPy stops where a member's own header says, so it may never reach the check at the end.
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")
        file.seek(0)
        with np.load(file, allow_pickle=False) as members:
            arrays = dict(members)
        header = json.loads(arrays.pop("header").tobytes())
        version = header["format"]
        if header["library"] != "dalcrf" or not isinstance(version, int):
            raise ValueError("another program wrote it")
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this dalcrf reads up to format {FORMAT}. Upgrade dalcrf."
        )
    return header, arrays


@contextlib.contextmanager
def damage_reported(message: str) -> Iterator[None]:
    """Turn the many errors that decoders raise on a bad file into a `ValueError` with the cause."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{message} ({type(error).__name__}: {error}).") from error


def _writable(path: FilePath) -> Path:
    """Resolve a path, or raise if its folder is missing."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {path}: the folder {target.parent} does not exist.")
    return target
