"""Packages a working directory as a zip archive whose bytes depend only on names, contents and executable bits."""

import asyncio
import hashlib
import os
import re
import shutil
import stat
import tempfile
import weakref
import zipfile
from collections.abc import AsyncGenerator, Sequence
from pathlib import Path
from typing import IO

from .directory_scan import DirectoryScanner, Entry
from .errors import InvalidSpecError, PackageTooLargeError
from .progress import Progress, ProgressCallback

MAX_PACKAGE_BYTES = 500 << 20
"""Ray's GCS stores a package as one value, of less than 512 MiB."""
MAX_FILE_COUNT = 100_000
_CHUNK_BYTES = 1 << 20
_ZIP_HEADER_BYTES = 76
_LISTED_FILE_COUNT = 5
_WINDOWS_PATH = re.compile(r"\\|^.:")
_EXCLUSION_HINT = "list what the job does not need in .gitignore or .rayignore"


class Package:
    """An archive in a temporary file, which is deleted with this object."""

    def __init__(self, file: IO[bytes], root: Path, names: Sequence[str], skipped_links: Sequence[str]) -> None:
        weakref.finalize(self, file.close)
        self._file = file
        self.root, self.names, self.skipped_links = root, names, skipped_links
        file.seek(0)
        checksum = hashlib.sha256()
        while chunk := file.read(_CHUNK_BYTES):
            checksum.update(chunk)
        self.digest, self.size = checksum.hexdigest(), file.tell()

    def describe_contents(self) -> str:
        description = f"Packaged {len(self.names)} file{'s' * (len(self.names) != 1)}, {format_size(self.size)}"
        for notice, names in (
            ("skipped symbolic links to files outside the package", self.skipped_links),
            ("Ray does not extract names that resemble Windows paths", list(filter(_WINDOWS_PATH.search, self.names))),
        ):
            if names:
                description += f"; {notice}: {', '.join(names[:_LISTED_FILE_COUNT])}"
        return description

    async def iter_chunks(
        self, start: int, end: int, on_progress: ProgressCallback, message: str
    ) -> AsyncGenerator[bytes, None]:
        """Yield the bytes from `start` to `end`, and report each chunk to `on_progress` with `message`."""
        for offset in range(start, end, _CHUNK_BYTES):
            chunk = await asyncio.to_thread(os.pread, self._file.fileno(), min(_CHUNK_BYTES, end - offset), offset)
            yield chunk
            on_progress(Progress("uploading", message, offset + len(chunk), self.size))


def build_package(directory: str, excludes: Sequence[str] = ()) -> Package:
    """Package `directory`. Raises PackageTooLargeError before it reads any file's contents."""
    root = Path(os.path.realpath(Path(directory).expanduser()))
    if not directory or not root.is_dir():
        raise InvalidSpecError(f"working_dir is {directory!r}, which is not a directory", "working_dir")
    try:
        scanner = DirectoryScanner(root, excludes)
        entries = _list_within_limits(scanner, root)
        file = tempfile.TemporaryFile()  # noqa: SIM115 - the Package closes it.
        _write_archive(entries, file)
        return Package(file, root, [entry.name for entry in entries], scanner.skipped_links)
    except OSError as error:
        message = f"cannot package {error.filename or root}: {error.strerror}; {_EXCLUSION_HINT}"
        raise InvalidSpecError(message, "working_dir") from None


def format_size(size: int) -> str:
    unit, shift = ("GiB", 30) if size >= 1 << 30 else ("MiB", 20) if size >= 1 << 20 else ("KiB", 10)
    return f"{size / (1 << shift):.1f} {unit}"


def _list_within_limits(scanner: DirectoryScanner, root: Path) -> list[Entry]:
    entries, size = [], 0
    for entry in scanner.iter_entries():
        try:
            size += entry.size + _ZIP_HEADER_BYTES + 2 * len(entry.name.encode())
        except UnicodeEncodeError:
            message = f"the file name {entry.name!a} in working_dir is not UTF-8; rename the file, or {_EXCLUSION_HINT}"
            raise InvalidSpecError(message, "working_dir") from None
        entries.append(entry)
        if len(entries) > MAX_FILE_COUNT:
            raise _build_size_error(f"{root} has more than the limit of {MAX_FILE_COUNT} files", entries)
    if size + _ZIP_HEADER_BYTES > MAX_PACKAGE_BYTES:
        cause = f"{root} has {format_size(size)} to upload, and the limit is {MAX_PACKAGE_BYTES >> 20} MiB"
        raise _build_size_error(cause, entries)
    return sorted(entries)


def _build_size_error(cause: str, entries: list[Entry]) -> PackageTooLargeError:
    top_files = [
        (entry.name, entry.size) for entry in sorted(entries, key=lambda entry: -entry.size)[:_LISTED_FILE_COUNT]
    ]
    listing = ", ".join(f"{name} ({format_size(size)})" for name, size in top_files)
    return PackageTooLargeError(f"{cause}; {_EXCLUSION_HINT}. The largest files: {listing}", top_files)


def _write_archive(entries: list[Entry], file: IO[bytes]) -> None:
    """Store without compression, whose output differs between builds of zlib and would change the digest."""
    with zipfile.ZipFile(file, "w", zipfile.ZIP_STORED) as archive:
        for entry in entries:
            info = zipfile.ZipInfo(entry.name)
            if info.is_dir():
                info.external_attr = (stat.S_IFDIR | 0o755) << 16
                archive.writestr(info, b"")
                continue
            info.external_attr = (stat.S_IFREG | (0o755 if entry.is_executable else 0o644)) << 16
            with entry.path.open("rb") as source, archive.open(info, "w") as destination:
                shutil.copyfileobj(source, destination, _CHUNK_BYTES)
