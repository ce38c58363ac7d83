"""Atomic writing."""

import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fxq.errors import FxqError

PathLike = str | os.PathLike[str]

_MANIFEST = "fxq_files.txt"  # lists those of a folder that fxq wrote


def writable(path: PathLike) -> Path:
    """Refuse a destination that cannot work, before long work is spent on it."""
    destination = Path(path)
    with _reporting_failure(destination):
        if destination.exists() and not destination.is_file():
            kind = "a folder" if destination.is_dir() else "a device, pipe or socket"
            raise FxqError(f"Cannot write {destination}: it is {kind}. Name a file.")
        if not (folder := _followed(destination).parent).is_dir():
            raise FxqError(f"Cannot write {destination}: there is no folder {folder}. Create it first.")
    return destination


@contextmanager
def replacing(path: PathLike, side_files: Callable[[Path], Iterable[Path]] = lambda _: ()) -> Iterator[Path]:
    """Yield a scratch path of the same name. On success it replaces `path`, and files written beside it go beside that.

    Links are followed, and a file that is replaced passes on its mode and owner.

    Args:
        side_files: finds those that belong to the file now at a path. They go with it.
    """
    destination = writable(path)
    with _reporting_failure(destination), ExitStack() as cleanup:

        def spare_path(beside: Path) -> Path:
            """A rename is atomic only within one file system."""
            folder = tempfile.TemporaryDirectory(dir=beside.parent, prefix=".fxq-")
            return Path(cleanup.enter_context(folder), destination.name)

        main = _followed(destination)
        yield (scratch := spare_path(main))
        staged = {}
        for file in sorted(set(scratch.parent.iterdir()) - {scratch}):
            target = _followed(writable(destination.with_name(file.name)))
            staged[target] = Path(shutil.move(file, spare_path(target)))
        staged[main] = scratch
        for target, file in staged.items():
            _copy_access(target if target.exists() else main, file)
        stale = {_followed(file.parent) / file.name for name in {destination, main} for file in side_files(name)}
        if len(staged) == 1 and not stale:
            scratch.replace(main)
        else:
            # The main file leaves first and arrives last, so it never stands beside another version's side files.
            old = (file for file in (main, *(stale | staged.keys()) - {main}) if file.exists())
            leaving = {file: spare_path(file) for file in old if file in staged or _followed(file) not in staged}
            _move_all(leaving | {file: target for target, file in staged.items()})


def names_folder(path: PathLike) -> bool:
    return os.fspath(path).endswith(("/", os.sep)) or Path(path).is_dir()


def writable_folder(path: PathLike) -> Path:
    """A new one, an empty one, or one that fxq wrote."""
    folder = _followed(Path(path))
    with _reporting_failure(folder):
        if not folder.parent.is_dir():
            raise FxqError(f"Cannot write {path}: there is no folder {folder.parent}. Create it first.")
        if folder.exists() and not (folder.is_dir() and ((folder / _MANIFEST).is_file() or not any(folder.iterdir()))):
            raise FxqError(f"Cannot write {path}: it exists, and is not a folder that fxq wrote. Name a new one.")
    return folder


@contextmanager
def replacing_folder(path: PathLike) -> Iterator[Path]:
    """Yield a scratch folder, which on success takes the place of `path`. Files that the user has added there stay."""
    folder = writable_folder(path)
    with _reporting_failure(folder), tempfile.TemporaryDirectory(dir=folder.parent, prefix=".fxq-") as spare:
        (scratch := Path(spare, "new")).mkdir()
        yield scratch
        (scratch / _MANIFEST).write_text("".join(f"{name}\n" for name in _files_in(scratch)), encoding="utf-8")
        if not folder.exists():
            scratch.replace(folder)
            return
        manifest = folder / _MANIFEST
        written = manifest.read_text(encoding="utf-8").splitlines() if manifest.exists() else []
        for name in set(_files_in(folder)) - {*written, *_files_in(scratch)}:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(folder / name, scratch / name, follow_symlinks=False)
        _copy_access(folder, scratch)
        _move_all({folder: Path(spare, "old"), scratch: folder})


def _files_in(folder: Path) -> list[str]:
    return sorted(
        own.relative_to(folder).as_posix() for own in folder.rglob("*") if own.is_symlink() or not own.is_dir()
    )


@contextmanager
def _reporting_failure(destination: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FxqError(f"Cannot write {destination}: {error.strerror or error}. Choose another place.") from error


def _followed(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises RuntimeError at a loop of links, before Python 3.13


def _copy_access(old: Path, new: Path) -> None:
    if old.exists():
        status = old.stat()
        if os.name == "posix":
            for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError):  # only a member may set the group, and only root the owner
                    os.chown(new, owner, group)
        new.chmod(stat.S_IMODE(status.st_mode))


def _move_all(moves: Mapping[Path, Path]) -> None:
    """In order. If one move fails, those before it are undone."""
    with ExitStack() as undo:
        for source, target in moves.items():
            source.replace(target)
            undo.callback(target.replace, source)
        undo.pop_all()
