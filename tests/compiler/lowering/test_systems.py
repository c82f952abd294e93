"""Libraries for other systems. Those that cannot run here are linked and taken apart."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import opsetc
from opsetc.relay_ops.core import transcendental
from opsetc.relay_ops.core.arithmetic import Mod, Power
from opsetc.relay_ops.core.conversion import cast
from opsetc.relay_ops.core.windows import Window
from opsetc.runtime.emulators import musl_loader, wine
from opsetc.runtime.header import FUNCTIONS
from opsetc.runtime.library_file import read_description
from opsetc.targets import resolve_target
from opsetc.targets.linker import run_compiler, run_tool
from opsetc.targets.systems import SYSTEMS
from support import HOST, OPSET_CASES, assert_close, check_case, model_of, noise, sample_of
from support.rough_data import check_all_data, convolution, input_shape, weights_for
from support.two_models import PROGRAM, STRICT, check_two_models, output_of, save_two_models

# All that a library may ask of Bionic.
FROM_BIONIC = {
    "libc": """__sched_cpucount calloc clock_gettime fclose fopen free fscanf getauxval getdelim getpid madvise memcpy
        memmove memset mmap munmap nanosleep posix_memalign pthread_attr_destroy pthread_attr_init
        pthread_attr_setstacksize pthread_create pthread_getspecific pthread_join pthread_key_create pthread_key_delete
        pthread_once pthread_setspecific pthread_sigmask sched_getaffinity sched_yield sigfillset snprintf strchr strcmp
        strdup strlen strncmp strrchr strsep strstr syscall vsnprintf""".split(),  # noqa: SIM905
    "libm": """acos acosh asin asinh atan atanh cos cosh erf erfc exp expm1 fmod log log1p pow sin sincos sinh tan
        tanh""".split(),  # noqa: SIM905
}
FUNCTIONS_OF_REALS = "Exp Log Erf ErfInv Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh"


def runnable(system, find):
    try:
        find()
    except opsetc.LibraryError as error:
        return pytest.param(system, marks=pytest.mark.skip(reason=str(error)))
    return system


RUNNABLE = [runnable("musl", musl_loader), runnable("windows", wine)]
needs_llvm = pytest.mark.skipif(not shutil.which("llvm-objdump-22"), reason="needs llvm-22")


def llvm(tool, *arguments):
    return output_of(f"llvm-{tool}-22", *arguments, text=True)


def symbols(library, *options):
    return set(llvm("nm", "--just-symbol-name", *options, library).split())


def cpu_for(target, system):
    return replace(resolve_target(target), system=SYSTEMS[system])


def model_of_helpers():
    """It needs all of the C library's maths, and each conversion that LLVM may turn into a call."""

    def build(x):
        results = [getattr(transcendental, name)()(x) for name in FUNCTIONS_OF_REALS.split()]
        narrow = [cast(cast(y, to), "float32") for y in (x, cast(x, "float32")) for to in ("float16", "bfloat16")]
        return [*results, Power()(x, x), Mod()(x, x * x), cast(x * x * 1e19, "uint64"), *narrow]

    x = np.linspace(0.05, 0.95, 37)
    return model_of(build, x), x


@pytest.mark.parametrize("system", RUNNABLE)
@pytest.mark.parametrize("path", sample_of(OPSET_CASES, 6), ids=lambda path: getattr(path, "stem", None))
def test_opset_cases(path, system):
    check_case(path, lambda model: opsetc.compile(model, system=system))


@pytest.mark.parametrize("system", RUNNABLE)
def test_maths_and_conversions(system):
    model, x = model_of_helpers()
    module = opsetc.compile(model, "x86-64-v2" if HOST.architecture == "x86_64" else "host", system=system)
    assert_close(module.run([x]), opsetc.interpret(model, [x]))


@pytest.mark.parametrize("system", RUNNABLE)
def test_threads_prepared_weights_and_errors_of_a_saved_library(system, tmp_path):
    axes = [Window(24, 3, before=1, after=1)] * 2
    weights = weights_for(axes, 64, 64)
    model = model_of(convolution(axes, weights), noise(*input_shape(axes, weights)), shapes={0: ["n", "h", 24, 64]})
    path = tmp_path / f"my net{SYSTEMS[system].shared_suffix}"
    opsetc.compile(model, system=system, threads=3).save(path)
    module = opsetc.load(path)
    check_all_data(module, axes, weights)
    with pytest.raises(opsetc.InputError, match="out0"):
        module.run([noise(1, 24, 24, 64)], out=[noise(2, 24, 24, 64)])
    assert opsetc.verify(model, [noise(1, 24, 24, 64)], library=module).ok


@pytest.mark.parametrize("system", RUNNABLE)
@pytest.mark.parametrize("is_static", [False, True])
def test_a_program_links_two_models(system, is_static, tmp_path):
    suffix = SYSTEMS[system].suffixes[is_static]
    save_two_models(tmp_path, "host", [f"layer{suffix}", f"halves{suffix}"], system)
    linked = [f"./{name}{'.lib' if system == 'windows' else suffix}" for name in ("layer", "halves")]
    options = ["-dynamic", f"-Wl,-rpath,{tmp_path}"] if system == "musl" else ["-Wno-unused-command-line-argument"]
    arguments = [*PROGRAM, *linked, *options, "-lpthread", "-o", "main.exe"]
    run_compiler(cpu_for("host", system), arguments, tmp_path)
    check_two_models(*[wine()] if system == "windows" else [], tmp_path / "main.exe")


@pytest.mark.parametrize("system", RUNNABLE[1:])
def test_wine_is_started_again_if_its_server_was_shutting_down(system, tmp_path, monkeypatch):
    (stand_in := tmp_path / "wine64").write_text(f"""#!/bin/sh
[ -e "$0.tried" ] && exec "{wine()}" "$@"
touch "$0.tried"
echo "wine: a wine server seems to be running, but I cannot connect to it." >&2
""")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    x = noise(3)
    assert_close(opsetc.compile(model_of(lambda x: x + x, x), system=system).run([x])["out0"], 2 * x)
    assert (tmp_path / "wine64.tried").exists()


@needs_llvm
def test_static_libraries_link_by_the_rules_of_msvc(tmp_path):
    save_two_models(tmp_path, "x86-64-v2", names := ["layer.lib", "halves.lib"], "windows")
    whole = [f"/wholearchive:{name}" for name in names]
    run_tool(["lld-link", "/dll", "/noentry", "/force:unresolved", "/out:both.dll", *whole], tmp_path)
    needed = symbols(tmp_path / "halves.lib", "-u") - symbols(tmp_path / "halves.lib", "--defined-only")
    assert "pow" in needed and not [name for name in needed if re.search("mingw|chkstk_ms", name)]


@needs_llvm
def test_what_a_dll_imports_and_exports(tmp_path):
    opsetc.compile(model_of_helpers()[0], "x86-64-v3", system="windows").save(tmp_path / "first.dll", "net")
    opsetc.load(tmp_path / "first.dll").save(tmp_path / "second.dll")
    listing = llvm("objdump", "-p", tmp_path / "second.dll")
    assert all(re.match("KERNEL32|api-ms-win-crt-", name) for name in re.findall(r"DLL Name: (\S+)", listing))
    assert set(re.findall(r"\d+ +0x\w+ +(\w+)", listing.split("Export Table")[1])) == {f"net_{x}" for x in FUNCTIONS}
    assert b"second.dll" in (tmp_path / "second.lib").read_bytes()


@pytest.mark.parametrize("architecture", ["x86_64", "aarch64"])
def test_the_header_as_msvc_takes_it(architecture, tmp_path):
    target = {"x86_64": "x86-64-v3", "aarch64": "aarch64"}[architecture]
    opsetc.compile(model_of(lambda x: x + x, noise(3)), target, system="windows").save(tmp_path / "net.lib")
    assert read_description(tmp_path / "net.lib")["architecture"] == architecture
    (tmp_path / "stdint.h").write_text(
        "typedef __int32 int32_t; typedef __int64 int64_t; typedef unsigned __int64 uint64_t;"
        "typedef unsigned __int8 uint8_t; typedef unsigned __int16 uint16_t;"
    )
    (tmp_path / "use.c").write_text('#include "net.h"\ntypedef char as_dlpack[sizeof(opsetc_tensor) == 48 ? 1 : -1];\n')
    for language in ("c", "c++"):
        options = ["-target", f"{architecture}-pc-windows-msvc", "-nostdinc", "-isystem.", f"-x{language}"]
        run_tool(["clang", *options, *STRICT, "-fsyntax-only", "use.c"], tmp_path)


@needs_llvm
@pytest.mark.parametrize("target", ["apple-m1", "x86-64-v3"])
def test_macos(target, tmp_path):
    for suffix in (".dylib", ".a"):
        save_two_models(tmp_path, target, names := [f"layer{suffix}", f"halves{suffix}"], "macos")
        run_compiler(cpu_for(target, "macos"), [*PROGRAM, *names, "-o", "main"], tmp_path)
        assert read_description(tmp_path / names[0])["system"] == "macos"
    # The link fails for an import that libSystem's own list lacks.
    opsetc.compile(model_of_helpers()[0], target, system="macos").save(library := tmp_path / "net.dylib")
    commands = llvm("objdump", "--macho", "--private-headers", library)
    assert re.findall(r"name (\S+dylib)", commands) == ["@rpath/net.dylib", "/usr/lib/libSystem.B.dylib"]
    assert "minos 11.0" in commands and ("LC_CODE_SIGNATURE" in commands) == (target == "apple-m1")
    functions = re.findall(r" T (\S+)", llvm("nm", "-g", library))
    assert sorted(functions) == sorted(f"_net_{name}" for name in FUNCTIONS)


@needs_llvm
@pytest.mark.parametrize("target", ["aarch64", "x86-64-v2"])
def test_android(target, tmp_path):
    module = opsetc.compile(model_of_helpers()[0], target, system="android")
    module.save(library := tmp_path / "libnet.so", "net")
    module.save(tmp_path / "libnet.a", "net")
    allowed = {*FROM_BIONIC["libc"], *FROM_BIONIC["libm"]}
    assert "pow" in symbols(library, "-D", "-u") <= allowed
    assert symbols(tmp_path / "libnet.a", "-u") - {"net.o:"} <= allowed
    assert symbols(library, "-D", "--defined-only") == {f"net_{name}" for name in FUNCTIONS}
    headers = llvm("objdump", "-p", library)
    assert re.findall(r"NEEDED +(\S+)", headers) == ["libc.so", "libm.so"]
    assert set(re.findall(r"LOAD .* align (\S+)", headers)) == {"2**14"} and not re.search("TLS|TEXTREL", headers)
    assert "x18" not in llvm("objdump", "-d", "--no-show-raw-insn", "--no-print-imm-hex", library).replace("0x18", "")
    with pytest.raises(opsetc.LibraryError, match=r"for Android on .*, which this machine cannot run"):
        module.run([model_of_helpers()[1]])


@pytest.mark.skipif("OPSETC_BIONIC" not in os.environ, reason="OPSETC_BIONIC does not name Bionic's source")
@pytest.mark.parametrize("name", FROM_BIONIC)
def test_bionic_has_had_those_symbols_since_level_21(name):
    first_version = Path(os.environ["OPSETC_BIONIC"], name, f"{name}.map.txt").read_text().split("}")[0]
    early = re.findall(r"^ +(\w+);(?: # (?:introduced\S*=(?:\d|1\d|2[01]) ?)+)?$", first_version, re.MULTILINE)
    assert set(FROM_BIONIC[name]) <= set(early)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": "beos"}, "unknown system 'beos': use linux"),
        ({"system": "macos", "target": "x86-64-v2"}, "needs at least x86-64-v3"),
        ({"system": "windows", "target": "opencl"}, "GPU is only for Linux"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(opsetc.Error, match=message):
        opsetc.compile(model_of(lambda x: x + x, noise(3)), **options)


def test_the_suffix_settles_the_system(tmp_path):
    model_of(lambda x: x + x, noise(3)).save(tmp_path / "net.xml")

    def compile(*arguments):
        command = [sys.executable, "-m", "opsetc", "compile", "net.xml", "--target", "aarch64", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert compile("-o", "NET.DYLIB").returncode == 0
    assert read_description(tmp_path / "NET.DYLIB")["system"] == "macos"
    assert ".dll means a library for Windows" in compile("-o", "net.dll", "--system", "android").stderr


def test_compiling_and_loading_without_the_calls_of_linux(tmp_path):
    script = """
import gc, os, tempfile, numpy as np, tvm
for name in ("memfd_create", "O_TMPFILE", "O_PATH", "sched_getaffinity", "uname", "pread"):
    delattr(os, name)
import platform; platform.machine = lambda machine="MACHINE": machine
import opsetc
from opsetc import opset13 as ops
x = ops.parameter([3], np.float32, "x")
opsetc.compile(opsetc.Model([ops.relu(x)], [x])).save("first.so")
module = opsetc.load("first.so")
module.save("second.so")
assert list(opsetc.load("second.so").run([np.float32([1, -2, 3])]).values())[0].tolist() == [1, 0, 3]
del module
gc.collect()
assert not [name for name in os.listdir(tempfile.gettempdir()) if name.startswith("opsetc-")]
""".replace("MACHINE", {"x86_64": "AMD64", "aarch64": "arm64"}[HOST.architecture])
    (scratch := tmp_path / "scratch").mkdir()
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"TMPDIR": str(scratch)}, check=True)
    assert sorted(x.name for x in tmp_path.iterdir()) == ["first.h", "first.so", "scratch", "second.h", "second.so"]
