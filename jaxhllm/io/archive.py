"""The file that every kind of model is saved in: a zip of one JSON header and some arrays.

Reading one runs no code from it. docs/reference/models.md describes the format. Every release must open the files in
tests/io/saved, so names in the format can be added to but never changed.
"""

import io
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

FilePath = str | os.PathLike[str]

VERSION = 2
_FORMAT = "jaxhllm model"
_HEADER = "model.json"


class Archive(NamedTuple):
    """An open file. `sections` is its header, less the format, version and kind."""

    kind: str
    sections: dict[str, Any]
    members: zipfile.ZipFile

    def array(self, name: str) -> np.ndarray:
        # np.load would allocate whatever the array's header claims, before it has seen the data.
        stream = io.BytesIO(_read_member(self.members, f"{name}.npy"))
        np.lib.format.read_magic(stream)
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(stream)
        array = np.frombuffer(stream.read(), dtype).reshape(shape, order="F" if fortran_order else "C")
        return array.astype(dtype.newbyteorder("="))


class _NewerFile(Exception):
    """The file holds something that this release does not know."""


def write_archive(file: FilePath, kind: str, sections: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    """Save JSON values and arrays under exactly this name. If that fails, an earlier file is left as it was."""
    header = {"format": _FORMAT, "version": VERSION, "kind": kind, **sections}
    with replacing(file) as stream, zipfile.ZipFile(stream, "w") as members:
        # A bare ZipInfo has a fixed date, so the same model always gives the same bytes.
        members.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header, allow_nan=False))
        for name, array in arrays.items():
            with members.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, np.asarray(array, order="C"), allow_pickle=False)


def read_archive[Saved](file: FilePath, restore: Callable[[Archive], Saved]) -> Saved:
    """What `restore` makes of a file. Any fault that it finds or meets becomes a `ValueError` with a remedy."""
    name = repr(os.fspath(file))
    with Path(file).expanduser().open("rb") as stream:
        if stream.read(4) != b"PK\x03\x04":
            cause = "is not a jaxhllm model" if stream.tell() else "is empty"
            raise ValueError(f"{name} {cause}. Pass a file that was written by model.save.")
        try:
            with zipfile.ZipFile(stream) as members:
                header = json.loads(_read_member(members, _HEADER)) if _HEADER in members.namelist() else None
                if isinstance(header, dict) and header.pop("format", None) == _FORMAT:
                    if (version := header.pop("version")) > VERSION:
                        raise _NewerFile(f"format version {version}, and this release reads up to {VERSION}")
                    return restore(Archive(header.pop("kind", "Model"), header, members))
        except _NewerFile as error:
            raise ValueError(
                f"{name} was saved by a newer release of jaxhllm: it has {error}. Upgrade jaxhllm to open it."
            ) from None
        except MemoryError:
            raise
        # Between them zipfile, json, NumPy and the labels' types raise a dozen kinds of error on bad bytes.
        except Exception as error:
            raise ValueError(
                f"{name} is damaged or incomplete ({error}). Copy it again, or save the model again."
            ) from error
    raise ValueError(f"{name} is a zip, but not a jaxhllm model. Pass a file that was written by model.save.")


@contextmanager
def replacing(file: FilePath) -> Iterator[IO[bytes]]:
    """A stream whose bytes take the file's place only once they are all on disk."""
    target = Path(file).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(file)!r} is a folder or a device. Give the name of a file.")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                # Renaming would ignore that the file is read-only, and forget that it is private.
                target.open("ab").close()
                shutil.copymode(target, draft)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(file)) from error
    finally:
        if draft.exists():
            draft.unlink()


@contextmanager
def saving() -> Iterator[None]:
    """Turn a fault that is found while a model is taken apart into a message about saving."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The model cannot be saved: {error}.") from error


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def require_known(names: Any, known: Any, what: str) -> None:
    """Refuse a file that has a name from a later release, rather than read it in part."""
    for name in names:
        if name not in known:
            raise _NewerFile(f"{what} {name!r}")


def _read_member(members: zipfile.ZipFile, name: str) -> bytes:
    # With nothing compressed, a file cannot ask for much more memory than its own size.
    stored = members.getinfo(name).compress_type == zipfile.ZIP_STORED
    require(stored, f"{name} was compressed by another program")
    return members.read(name)
