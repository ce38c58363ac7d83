"""Atomic writing."""

import filecmp
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fxq._support.manifest import CHECKSUMS, LIST, Manifest
from fxq.errors import FxqError

PathLike = str | os.PathLike[str]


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
def replacing(path: PathLike, side_files: Callable[[Path], Iterable[Path]] | None = None) -> Iterator[Path]:
    """Yield a scratch path of the same name. On success it replaces `path`, and files written beside it go beside that.

    Links are followed, and a file that is replaced passes on its mode and owner.

    Args:
        side_files: finds those that belong to the file now at a path. They go with it, and no other file is replaced.
            Without it, whatever stands in a side file's place is taken for the old file's, if there is an old file.
    """
    destination = writable(path)
    with _reporting_failure(destination), ExitStack() as cleanup:

        def spare_path(beside: Path) -> Path:
            """A rename is atomic only within one file system."""
            folder = tempfile.TemporaryDirectory(dir=beside.parent, prefix=".fxq-")
            return Path(cleanup.enter_context(folder), destination.name)

        main = _followed(destination)
        yield (scratch := spare_path(main))
        listed = (file for name in {destination, main} for file in side_files(name)) if side_files else ()
        stale, staged = {_followed(file.parent) / file.name for file in listed}, {}
        for file in sorted(set(scratch.parent.iterdir()) - {scratch}):
            target = _followed(writable(destination.with_name(file.name)))
            is_ours = target in map(_followed, stale) if side_files else main.exists()
            if target.exists() and not (is_ours or filecmp.cmp(target, file, shallow=False)):
                raise _in_the_way(destination, file.name)
            staged[target] = Path(shutil.move(file, spare_path(target)))
        staged[main] = scratch
        for target, file in staged.items():
            _copy_access(target if target.exists() else main, file)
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
    """Refuse one that cannot work, or that holds a model which fxq did not write."""
    folder = _followed(Path(path))
    with _reporting_failure(folder):
        if not folder.parent.is_dir():
            raise FxqError(f"Cannot write {path}: there is no folder {folder.parent}. Create it first.")
        if folder.exists() and not folder.is_dir():
            raise FxqError(f"Cannot write {path}: it exists, and is not a folder. Name a new one.")
        if (folder / "config.json").exists() and "config.json" not in Manifest.read(folder).checksums:
            raise FxqError(f"Cannot write {path}: it holds a config.json that fxq did not write. Name another folder.")
    return folder


@contextmanager
def replacing_folder(path: PathLike) -> Iterator[Path]:
    """Yield a scratch folder. On success its files replace those that fxq wrote in `path`, and nothing else changes.

    All old files leave before a new one arrives, and the model leaves first and arrives last. So at any moment the
    folder holds the old model, the new one, or none that loads, and its manifest lists what there is.
    """
    folder = writable_folder(path)
    home = folder if folder.exists() else folder.parent  # a rename is atomic only within one file system
    with _reporting_failure(folder), tempfile.TemporaryDirectory(dir=home, prefix=".fxq-") as spare:
        (scratch := Path(spare, "new")).mkdir()
        yield scratch
        old = Manifest.read(folder)
        (new := _without_users_files(Manifest.of_all(scratch), old)).write()
        bookkeeping = [name for name in (CHECKSUMS, LIST) if (folder / name).exists()]
        leaving = [*sorted(filter(old.is_intact, old.checksums), key=_is_model, reverse=True), *bookkeeping]
        arriving = [LIST, CHECKSUMS, *sorted((name for name in new.checksums if not old.is_users(name)), key=_is_model)]
        for name in arriving:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if leaving:  # a new file is as private as the old model
                _copy_access(folder / (name if name in leaving else leaving[0]), scratch / name)
        moves = {folder / name: Path(spare, str(index)) for index, name in enumerate(leaving)}
        _move_all(moves | {scratch / name: folder / name for name in arriving})
        for subfolder in {(folder / name).parent for name in leaving} - {folder}:
            with suppress(OSError):  # unless it is empty
                subfolder.rmdir()


def _without_users_files(new: Manifest, old: Manifest) -> Manifest:
    """A user's file stays in place of a new one that equals it, or equals what they edited. Others are refused."""
    checksums = dict(new.checksums)
    for name in filter(old.is_users, new.checksums):
        if (old.folder / name).is_file() and filecmp.cmp(old.folder / name, new.folder / name, shallow=False):
            del checksums[name]
        elif name not in old.checksums or old.checksums[name] != checksums[name] or checksums[name] is None:
            raise _in_the_way(old.folder, name)
    return Manifest(new.folder, checksums)


def _in_the_way(destination: Path, name: str) -> FxqError:
    return FxqError(
        f"Cannot write {destination}: that would replace {name}, which you have added or changed. Move it away, or "
        "choose another name."
    )


def _is_model(name: str) -> bool:
    return name.endswith((".onnx", ".safetensors"))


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
