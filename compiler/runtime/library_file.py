"""A library as a file: reading what it says about itself, and putting it in place with its header."""

from __future__ import annotations

import json
import mmap
import shutil
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from opsetc.errors import LibraryError, file_errors
from opsetc.files import replacing_all
from opsetc.runtime.es_module import module_text, types_text
from opsetc.runtime.header import functions_of, header_text
from opsetc.runtime.object_files import ARCHIVE_MAGIC, LIBRARY_MAGICS, first_member, sections
from opsetc.targets.systems import WASM, System, find_system

FORMAT_VERSION = 1
DESCRIPTION_SECTION = ".opsetc"


def system_of(description: Mapping[str, Any]) -> System:
    return find_system(description.get("system", "linux"))  # the first releases had no other


def architecture_of(description: Mapping[str, Any]) -> str:
    return str(description.get("architecture", "x86_64"))  # likewise


def names_archive(path: Path, system: System) -> bool:
    """Whether a library that is saved there is to be static."""
    return path.suffix.lower() in system.static_suffixes


def companions(path: Path, system: System) -> list[Path]:
    """What is saved beside a library: its header, and for a DLL its import library; or an ES module and its types."""
    if system is WASM:
        return [path.with_suffix(".mjs"), path.with_suffix(".d.mts")]
    has_imports = system.object_format == "coff" and not names_archive(path, system)
    return [path.with_suffix(suffix) for suffix in [".lib"] * has_imports + [".h"]]


def read_description(path: Path, shown: object = None, to_load: bool = False) -> dict[str, Any]:
    """What a shared or static library says about itself, read from a section of its own without running any of it."""
    shown = shown or path
    with file_errors(shown, "read"), path.open("rb") as file:
        magic = file.read(len(ARCHIVE_MAGIC))
        if not magic.startswith(LIBRARY_MAGICS):
            raise LibraryError(f"{shown}: not a compiled library")
        is_archive = magic == ARCHIVE_MAGIC
        if is_archive and to_load:
            raise LibraryError(
                f"{shown}: a static library is only for linking; to load a model, compile it to a shared one"
            )
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as image:
            try:
                found = sections(image, first_member(image) if is_archive else 0)
                own = next((x for x in found if x.name == DESCRIPTION_SECTION.encode()), None)
                if own is None:
                    raise LibraryError(f"{shown}: a library, but not one that opsetc compiled")
                text = image[own.start : own.start + own.size].rstrip(b"\0")
                if b"\0" in text and text.split(b"\0")[-1].startswith(b"{"):
                    raise LibraryError(f"{shown}: several models are linked into this file; give one model's library")
                description: dict[str, Any] = json.loads(text)
                is_newer = description["format_version"] > FORMAT_VERSION
            except (struct.error, LookupError, ValueError, OverflowError, TypeError):
                raise LibraryError(f"{shown}: the library is truncated or damaged") from None
    if is_newer:
        raise LibraryError(f"{shown}: format version {description['format_version']} needs a newer opsetc")
    return description


def install(built: Path, path: Path) -> None:
    """Copy a library to `path`, and write its `companions`."""
    description = read_description(built)
    system = system_of(description)
    with file_errors(path, "write"), built.open("rb") as file:
        if names_archive(path, system) and file.read(len(ARCHIVE_MAGIC)) != ARCHIVE_MAGIC:
            raise LibraryError(f"{path}: a loaded library cannot become a static one; compile the model again")
    if system is WASM:
        with replacing_all(path, *companions(path, system)) as (library, module, types):
            module.write_text(module_text(path.name))
            types.write_text(types_text(description))
            shutil.copyfile(built, library)
        return
    with replacing_all(path, *companions(path, system)) as (library, *imports, header):
        header.write_text(header_text(description, system))
        for draft in imports:
            from opsetc.targets.linker import import_library  # loading a library needs no toolchain

            exports = [f"{description['name']}_{name}" for name in functions_of(description)]
            draft.write_bytes(import_library(architecture_of(description), path.name, exports))
        shutil.copyfile(built, library)
        if not names_archive(path, system):
            library.chmod(library.stat().st_mode | (library.stat().st_mode & 0o444) >> 2)
