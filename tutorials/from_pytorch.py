"""Compile a PyTorch module: into a library in one call, from a .pt2 file, and as a backend of `torch.compile`."""

import tempfile
import timeit
from pathlib import Path

import numpy as np
import torch
from torch import nn

import opsetc
from opsetc.testing import assert_close


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential()
        for inputs, outputs in (3, 32), (32, 64), (64, 128):
            self.features.extend([nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()])
        self.head = nn.Linear(128, 10)

    def forward(self, image):
        return {"scores": self.head(self.features(image).mean((2, 3))).softmax(1)}


torch.manual_seed(0)
torch.set_grad_enabled(False)
net, one, four = Classifier().eval(), torch.randn(1, 3, 96, 96), torch.randn(4, 3, 96, 96)

with tempfile.TemporaryDirectory() as folder:
    # The library's input is named after the argument, and its output after the key. A word makes a size dynamic.
    opsetc.compile(net, example=(one,), shapes={"image": ("batch", 3, 96, 96)}).save(Path(folder, "classifier.so"))
    library = opsetc.load(Path(folder, "classifier.so"))  # this needs only NumPy, and C can call it too
    assert_close(library.run({"image": four.numpy()})["scores"], net(four)["scores"].numpy())
    print(f"compiled {library}")

    # An exported program holds its own example. On the command line: opsetc compile classifier.pt2
    torch.export.save(torch.export.export(net, (one,)), Path(folder, "classifier.pt2"))
    print(f"read {opsetc.read(Path(folder, 'classifier.pt2'))}")

# Within PyTorch, the first call compiles. Tensors go in and come out without copies.
fast = torch.compile(net, backend="opsetc")
assert_close(fast(one)["scores"].numpy(), net(one)["scores"].numpy())
for name, function in {"eager PyTorch": net, "opsetc": fast}.items():
    seconds = np.median(timeit.repeat(lambda function=function: function(one), number=1, repeat=200))
    print(f"{name} takes {1e3 * seconds:.2f} ms")

# The weights are compiled in, but a change to them is noticed.
net.head.bias.data[3] += 10
assert fast(one)["scores"].argmax() == 3
