"""Libraries for WebAssembly: from Python through Node, from JavaScript, and in a browser."""

import functools
import json
import os
import queue
import runpy
import shutil
import signal
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import onnx.parser
import pytest

import opsetc
from opsetc import cli
from opsetc import opset12 as ops
from opsetc.dtypes import TABLE, numpy_type
from opsetc.runtime.es_module import array_type
from support import OPSET_CASES, ROOT, assert_close, check_case, noise, sample_of
from support.small_networks import conv, transformer_layer

NODE = int(subprocess.check_output(["node", "--version"])[1:].split(b".")[0]) if shutil.which("node") else 0
pytestmark = [pytest.mark.skipif(NODE < 18, reason="needs Node 18"), pytest.mark.opsetc_target("host")]
needs_relaxed = pytest.mark.skipif(NODE < 20, reason="relaxed SIMD needs Node 20")
each_target = pytest.mark.parametrize("target", ["wasm32", pytest.param("wasm32-relaxed", marks=needs_relaxed)])
WEIGHTS = noise(64, 64)
ODD_NAME = '*/ "`${x}\\\n </script>é'


def in_node(module, script):
    """What the script gives to `show`."""
    prelude = f"""
        import {{ create }} from {json.dumps(module.as_uri())};
        const show = (x) => console.log(JSON.stringify(x));
        const fault = async (f) => {{ try {{ await f(); }} catch (error) {{ show(error.message); }} }};
        const ones = (...shape) => ({{ data: new Float32Array(shape.reduce((a, b) => a * b)).fill(1), shape }});
    """
    command = ["node", "--input-type=module", "-e", prelude + script]
    return [json.loads(line) for line in subprocess.check_output(command, timeout=600).splitlines()]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    x, other = ops.parameter([-1, 64], "f32", name="x"), ops.parameter([-1, 64], "f32", name="other")
    path = tmp_path_factory.mktemp("with space") / "my #1 'net'.wasm"
    y = ops.add(ops.matmul(x, WEIGHTS, False, False), other, name="y")
    opsetc.compile(opsetc.Model([y], [x, other]), "wasm32").save(path)
    return path


@pytest.mark.sample
@pytest.mark.parametrize("path", sample_of(OPSET_CASES, 16), ids=lambda path: path.stem)
def test_a_sample_of_the_cases(path, opsetc_compile):
    check_case(path, lambda model: opsetc_compile(model, "wasm32"))


@each_target
@pytest.mark.parametrize("precision", ["f32", "fast"])
def test_layers_on_three_threads(target, precision):
    image, tokens = ops.parameter([1, 32, 20, 20], "f32"), ops.parameter([2, 9, 32], "f32")
    results = [conv(ops.relu(conv(image, 64, 3)), 37), transformer_layer(tokens, noise(9, 9))]
    model, inputs = opsetc.Model(results, [image, tokens]), [noise(1, 32, 20, 20), noise(2, 9, 32)]
    module = opsetc.compile(model, target, precision=precision, threads=3)
    assert_close(module.run(inputs), opsetc.interpret(model, inputs), precision)


@pytest.mark.parametrize(("target", "is_fused"), [("wasm32", False), ("wasm32-relaxed", True)])
def test_products_of_bytes_are_exact_and_only_one_target_is_relaxed(target, is_fused, monkeypatch):
    from opsetc.lowering import llvm

    text = """<ir_version: 8, opset_import: ["": 17]>
        net (uint8[9,70] a, int8[70,13] b, float[9,16] x, float[16,16] w) => (int32[9,13] c, float[9,16] y)
        { c = MatMulInteger(a, b)  y = MatMul(x, w) }"""
    listings, generate = [], llvm.generate_code

    def recorded(*arguments):
        listings.append(str(generate(*arguments).inspect_source("asm")))
        return generate(*arguments)

    monkeypatch.setattr(llvm, "generate_code", recorded)
    module = opsetc.compile(onnx.parser.parse_model(text), target)
    assert "i32x4.dot_i16x8_s" in "".join(listings) and ("relaxed_madd" in "".join(listings)) == is_fused
    if NODE >= 20 or not is_fused:
        a, b = np.full((9, 70), 255, "uint8"), np.random.default_rng(0).choice(np.int8([-128, 127]), (70, 13))
        np.testing.assert_array_equal(module.run([a, b, noise(9, 16), noise(16, 16)])["c"], a.astype(int) @ b)


def test_every_f16_widens_exactly():
    x, halves = ops.parameter([1 << 16], "f16"), np.arange(1 << 16, dtype="uint16").view("float16")
    for result in (ops.convert(x, "f64"), ops.convert(ops.convert(x, "f32"), "f64")):
        (got,) = opsetc.compile(opsetc.Model([result], [x]), "wasm32").run([halves]).values()
        np.testing.assert_array_equal(got, halves.astype("float64"), strict=True)


@pytest.mark.parametrize("threads", [1, 3])
def test_memory_grows_with_the_shapes(library, threads):
    module = opsetc.load(library, threads)
    for rows in (5, 0, 3000, 1, 40000, 700):
        x = noise(rows, 64)
        assert_close(module.run([x, x])["y"], x @ WEIGHTS + x)
    with pytest.raises(opsetc.InputError):
        module.run([x, x[:3]])
    with pytest.raises(opsetc.InputError, match="axis 0 of output 'y' must be 700, but is 2"):
        module.run([x, x], out={"y": np.empty((2, 64), "float32")})


def test_runs_keep_no_memory_and_results_are_the_callers(library):
    script = """
        const memories = [], Memory = WebAssembly.Memory;
        WebAssembly.Memory = function (limits) { return memories[memories.push(new Memory(limits)) - 1]; };
        const net = await create({ threads: 2 }), run = (n) => net.run({ x: ones(n, 64), other: ones(n, 64) }).y;
        const first = run(1), sweep = () => { for (let n = 1; n < 9000; n += 211) run(n); };
        sweep(); sweep();
        const size = memories[0].buffer.byteLength;
        sweep();
        show([net.threads, first.shape, [...first.data], memories[0].buffer.byteLength - size]);
    """
    ((threads, shape, data, growth),) = in_node(library.with_suffix(".mjs"), script)  # and Node exits, with no close
    assert (threads, shape, growth) == (2, [1, 64], 0)
    assert_close(np.float32(data), WEIGHTS.sum(0) + 1)


def test_wrong_inputs_and_files_get_clear_errors(library):
    script = f"""
        const bytes = (await import("node:fs")).readFileSync({json.dumps(str(library))});
        const net = await create({{ source: bytes }}), x = ones(2, 64);
        for (const other of [
            undefined, x.data, {{ ...x, data: [1] }}, ones(2, 3),
            {{ ...x, shape: [1.5, 64] }}, {{ ...x, shape: [3, 64] }},
        ]) await fault(() => net.run({{ x, other }}));
        await fault(() => net.run({{ x, other: x, z: x }}));
        await fault(() => net.run([x, x]));
        net.close();
        await fault(() => net.run({{ x, other: x }}));
        await fault(() => create({{ source: bytes.subarray(0, -1) }}));
        await fault(() => create({{ source: Buffer.from("<!doctype html>") }}));
        await fault(() => create({{ threads: 0 }}));
    """
    assert in_node(library.with_suffix(".mjs"), script) == [
        "input 'other' is missing",
        "input 'other' must be { data, shape }",
        "input 'other' is float32, so its data must be a Float32Array, not Array",
        "input 'other' must have the shape [?,64], but has [2,3]",
        "input 'other' must have the shape [?,64], but has [1.5,64]",
        "input 'other' has 128 elements, but its shape [3,64] needs 192",
        "there is no input 'z' (the inputs are 'x', 'other')",
        "the inputs must be an object by name, not Array",
        "the model is closed",
        "the model: the file is truncated, or not one that opsetc compiled",
        "the model: not a WebAssembly file",
        "the number of threads must be from 1 to 1024, not 0",
    ]


def test_state_reset_and_names_that_look_like_code(tmp_path):
    x = ops.parameter([1], "i64", name=ODD_NAME)
    total = ops.add(ops.read_value(ops.constant(np.zeros(1, "int64")), "total"), x, name="__proto__")
    module = opsetc.compile(opsetc.Model([total], [ops.assign(total, "total")], [x]), "wasm32")
    module.save(tmp_path / "net.wasm")
    script = f"""
        const [a, b] = [await create(), await create()], x = {{ data: BigInt64Array.of(2n ** 40n), shape: [1] }};
        const count = (net) => show(Number(net.run({{ [{json.dumps(ODD_NAME)}]: x }})["__proto__"].data[0] >> 40n));
        count(a); count(a); count(b); a.reset(); count(a);
    """
    assert in_node(tmp_path / "net.mjs", script) == [1, 2, 1, 1]
    assert f"\n  {json.dumps(ODD_NAME)}: Tensor<BigInt64Array>;\n" in (tmp_path / "net.d.mts").read_text()
    assert [int(module.run([np.ones(1, "int64")])["__proto__"][0]) for _ in range(2)] == [1, 2]
    module.reset()
    assert module.run([np.ones(1, "int64")])["__proto__"] == 1


def test_every_type_has_an_array_of_its_size(library):
    script = f"show({json.dumps([array_type(x) for x in TABLE])}.map((x) => globalThis[x].BYTES_PER_ELEMENT))"
    assert in_node(library.with_suffix(".mjs"), script) == [[numpy_type(x).itemsize for x in TABLE]]


def test_the_command_line(tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["opsetc", *arguments])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    text = '<ir_version: 8, opset_import: ["": 17]> net (float[2,3] x) => (float[2,3] y) { y = Softmax(x) }'
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    np.savez("inputs.npz", x=noise(2, 3))
    assert "for wasm32) and net.mjs and net.d.mts" in command("compile", "net.onnx", "-o", "net.wasm")
    assert "wasm32" in command("inspect", "net.wasm")
    assert "within the bound" in command("verify", "net.onnx", "inputs.npz", "--target", "wasm32")
    assert "name it .wasm" in command("compile", "net.onnx", "--target", "wasm32", "-o", "net.so")
    assert "not one for WebAssembly" in command("compile", "net.onnx", "--target", "aarch64", "-o", "net.wasm")
    assert "cannot be tuned" in command("tune", "net.onnx", "--target", "wasm32")
    assert "not timed from Python" in command("bench", "net.wasm")
    (tmp_path / "cut.wasm").write_bytes((tmp_path / "net.wasm").read_bytes()[:-1])
    assert "truncated or damaged" in command("inspect", "cut.wasm")


# Holds the tutorial's page, gives it an image of horizontal lines, and sends the server what it shows each time.
WATCHER = """<iframe src="index.html"></iframe><script type="module">
  const page = () => document.querySelector("iframe").contentDocument;
  async function report(before) {
    let text;
    while (!(text = page()?.querySelector("#result")?.textContent) || text === before)
      await new Promise((resolve) => setTimeout(resolve, 20));
    await fetch("/", { method: "POST", body: `${text}; cores: ${navigator.hardwareConcurrency}` });
    return text;
  }
  const first = await report(), image = new OffscreenCanvas(224, 224), pen = image.getContext("2d");
  pen.fillStyle = "white";
  for (let y = 0; y < 224; y += 8) pen.fillRect(0, y, 224, 1);
  const files = new DataTransfer(), input = page().querySelector("input");
  files.items.add(new File([await image.convertToBlob()], "lines.png"));
  input.files = files.files;
  input.dispatchEvent(new Event("change"));
  await report(first);
  location = "/plain/watcher.html";
</script>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_tutorial_in_a_browser_with_and_without_shared_memory(tmp_path):
    tutorial, shown = runpy.run_path(str(ROOT / "tutorials/classify_in_a_browser.py")), queue.Queue()
    (site := tmp_path / "site").mkdir()
    tutorial["build"](site)
    (site / "watcher.html").write_text(WATCHER)
    shutil.copytree(site, site / "plain")

    class Handler(tutorial["Handler"]):
        def end_headers(self):
            (SimpleHTTPRequestHandler if self.path.startswith("/plain") else tutorial["Handler"]).end_headers(self)

        def do_POST(self):
            shown.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Root can have no sandbox. The last three keep the browser to this server.
        options = ["--headless", "--no-sandbox", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
        options += ["--disable-background-networking", "--no-proxy-server"]
        options += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = f"http://127.0.0.1:{server.server_port}/watcher.html"
        with subprocess.Popen(["chromium", *options, page], process_group=0) as browser:
            try:
                texts = [shown.get(timeout=600) for _ in range(4)]
            finally:
                os.killpg(browser.pid, signal.SIGKILL)
                server.shutdown()
    assert [text.split()[0] for text in texts] == ["rising", "horizontal"] * 2
    has_one_core = texts[0].endswith("cores: 1")  # the browser inherits this thread's affinity
    assert ["threads: 1;" in text for text in texts] == [has_one_core] * 2 + [True] * 2, texts
