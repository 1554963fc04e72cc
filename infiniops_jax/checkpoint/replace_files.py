"""Replaces a set of files in a folder, all or none."""

import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def replace_files(
    folder: Path, writers: Mapping[str, Callable[[BinaryIO], object]], stale: Iterable[str]
) -> None:
    """Gives the folder each file that `writers` writes, and removes the `stale` ones.

    The last of `writers` leaves first and arrives last, so a folder that has it is never a mixture.
    """
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    moves: list[tuple[Path, Path]] = []
    moving = threading.Lock()  # The executor does not wait for a thread whose start was interrupted.

    def move_all() -> None:
        with moving:
            _move_all(moves, work)

    try:
        for index, write in enumerate(writers.values()):
            with (work / f"{index}.new").open("wb") as file:
                write(file)
                file.flush()
                os.fsync(file.fileno())
        leaving = [
            name for name in dict.fromkeys([*reversed(list(writers)), *stale]) if _is_file(folder / name)
        ]
        moves = [(folder / name, work / "old" / name) for name in leaving]
        moves += [(work / f"{index}.new", folder / name) for index, name in enumerate(writers)]
        # Ctrl-C reaches only the main thread, so it cannot come between two moves.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(move_all).result()
    finally:
        # Whichever thread makes "old" owns `work`. So this never deletes files that are on the move.
        with moving, suppress(FileExistsError, FileNotFoundError):
            for path in work.glob("*.new") if not moves else ():  # First, in case the disk is full.
                path.unlink()
            (work / "old").mkdir()
            shutil.rmtree(work)


def _is_file(path: Path) -> bool:
    return path.is_file() or path.is_symlink()


def _move_all(moves: list[tuple[Path, Path]], work: Path) -> None:
    """If it cannot undo a failure either, it leaves `work`, which has the earlier files."""
    (work / "old").mkdir()
    done = []
    try:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            os.replace(source, target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            os.replace(target, source)
        shutil.rmtree(work)
        raise
    shutil.rmtree(work)
