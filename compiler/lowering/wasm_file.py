"""Linking a library for WebAssembly.

Its memory holds the stack, the weights, the module's own data and the heap, in that order. The weights are a custom
section at the end of the file, which the loader streams into place: an engine keeps a copy of a data section.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opsetc.lowering.memory import aligned
from opsetc.runtime.es_module import element_types
from opsetc.runtime.library_file import DESCRIPTION_SECTION
from opsetc.targets import Cpu
from opsetc.targets.linker import run_compiler

WEIGHTS_AT = 2 << 20  # loader.mjs knows this too
_MOST_MEMORY = (1 << 32) - (1 << 16)  # and this, which is a page short of what 32 bits reach
_WEIGHTS_SECTION = ".weights"
_EXPORTED = ("create", "run", "error", "reset")

# In place of the symbols that other libraries have.
ADDRESSES = f"""
static struct {{ char *weights; }} addresses = {{(char *){WEIGHTS_AT}}};
static const char opsetc_description[] = "";
"""


def link_wasm(cpu: Cpu, objects: Sequence[str], weights: Path, description: Mapping[str, Any], folder: Path) -> Path:
    """The memory is an import, and not shared. Where there are threads, the loader sets that flag."""
    size, result = weights.stat().st_size, folder / "library.wasm"
    exports = ["__stack_pointer", *(f"{description['name']}_{name}" for name in _EXPORTED)]
    options = ["--import-memory", f"--max-memory={_MOST_MEMORY}", f"--global-base={WEIGHTS_AT + aligned(size)}"]
    options += [f"-z,stack-size={WEIGHTS_AT}", *(f"--export={name}" for name in exports)]
    arguments = ["-O2", "-s", "-mexec-model=reactor", *(f"-Wl,{x}" for x in options), *objects]
    run_compiler(cpu, [*arguments, "-o", result.name], folder)
    text = json.dumps({**description, "elements": element_types(description)}).encode()
    with result.open("ab") as file, weights.open("rb") as source:
        file.write(_custom_section(DESCRIPTION_SECTION, len(text)) + text + _custom_section(_WEIGHTS_SECTION, size))
        shutil.copyfileobj(source, file)
    return result


def _custom_section(name: str, size: int) -> bytes:
    """What comes before its contents."""
    label = _leb128(len(name)) + name.encode()
    return b"\0" + _leb128(len(label) + size) + label


def _leb128(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _leb128(number >> 7)
