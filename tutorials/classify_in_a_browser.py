"""Compile a small classifier to WebAssembly, and make a web page that runs it on an image.

    python tutorials/classify_in_a_browser.py --serve

The network tells which way the lines in an image run. Its four filters are written out, so nothing is downloaded. For a
trained one, read its file in place of `classifier`, and change the page's size and labels.
"""

import functools
import shutil
import sys
import tempfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import opsetc
from opsetc import opset12 as ops

SIZE = 224
LINES = {
    "horizontal": np.outer([0, 1, 0], [1, 1, 1]),
    "vertical": np.outer([1, 1, 1], [0, 1, 0]),
    "falling": np.eye(3),
    "rising": np.eye(3)[::-1],
}


def classifier():
    filters = np.stack([[3 * line - 1] * 3 for line in LINES.values()]).astype("float32")
    image = ops.parameter([1, 3, SIZE, SIZE], "f32", name="image")
    responses = ops.convolution(image, filters, [1, 1], [0, 0], [0, 0], [1, 1])
    strengths = ops.sqrt(ops.reduce_mean(responses * responses, [2, 3]))
    return opsetc.Model([ops.softmax(strengths, 1, name="scores")], [image])


def build(site):
    """The page needs only net.wasm and net.mjs. The model takes bytes, and scales them itself."""
    model = opsetc.with_pixels(classifier(), "image", mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))
    opsetc.compile(model, "wasm32").save(site / "net.wasm")
    shutil.copy(Path(__file__).with_suffix("") / "index.html", site)


class Handler(SimpleHTTPRequestHandler):
    def end_headers(self):
        # With these two the page may share memory, so the model gets threads. It also works without them.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        build(site := Path(folder))
        print(*(f"{path.name}: {path.stat().st_size / 1e3:.0f} kB" for path in sorted(site.iterdir())), sep="\n")

        stripes = np.zeros((1, SIZE, SIZE, 3), "uint8")
        stripes[:, :, ::8] = 255
        scores = opsetc.load(site / "net.wasm").run({"image": stripes})["scores"]  # in Node
        assert list(LINES)[scores.argmax()] == "vertical"
        print(f"in Node, vertical stripes score {scores.max():.2f} as vertical")

        if "--serve" in sys.argv:
            with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=site)) as server:
                print(f"open http://127.0.0.1:{server.server_port}/")
                server.serve_forever()
