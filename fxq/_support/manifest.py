"""Telling the files that fxq wrote into a folder from the user's."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from fxq.errors import FxqError

LIST, CHECKSUMS = "fxq_files.txt", "fxq_checksums.json"
_MODEL_SUFFIXES = (".onnx", ".onnx.data")


@dataclass(frozen=True)
class Manifest:
    """`checksums` go by a file's path within `folder`. One without a checksum is fxq's whatever it holds."""

    folder: Path
    checksums: Mapping[str, str | None]

    @staticmethod
    def of_all(folder: Path) -> "Manifest":
        """The model itself gets no checksum: to replace it is what the user asks for."""
        files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        return Manifest(
            folder, {name: None if name.endswith(_MODEL_SUFFIXES) else _checksum(file) for name, file in files.items()}
        )

    @staticmethod
    def read(folder: Path) -> "Manifest":
        listing, sums = folder / LIST, folder / CHECKSUMS
        try:
            names = listing.read_text(encoding="utf-8").splitlines() if listing.exists() else []
            checksums = dict(json.loads(sums.read_bytes())) if sums.exists() else {}
        except (ValueError, TypeError) as error:
            raise FxqError(f"Cannot write {folder}: its {LIST} or {CHECKSUMS} is damaged. Name a new one.") from error
        root = os.path.realpath(folder)
        inside = (name for name in names if Path(os.path.realpath((folder / name).parent)).is_relative_to(root))
        return Manifest(folder, {name: checksums.get(name) for name in inside if name != CHECKSUMS})

    def write(self) -> None:
        (self.folder / LIST).write_text("".join(f"{name}\n" for name in (*self.checksums, CHECKSUMS)), encoding="utf-8")
        (self.folder / CHECKSUMS).write_text(json.dumps(self.checksums, indent=2) + "\n", encoding="utf-8")

    def is_intact(self, name: str) -> bool:
        """Whether the file is there as fxq wrote it."""
        file = self.folder / name
        return name in self.checksums and file.is_file() and self.checksums[name] in (None, _checksum(file))

    def is_users(self, name: str) -> bool:
        """Whether the user has added it, or changed it."""
        return os.path.lexists(self.folder / name) and not self.is_intact(name)


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
