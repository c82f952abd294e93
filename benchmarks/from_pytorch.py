"""Take models of torchvision, timm and transformers from a module to a library, and time the `torch.compile` backend.

    python from_pytorch.py libraries [NAME ...]
    python from_pytorch.py backend [NAME ...] [--threads 2] [--seconds 3] [--backends Inductor,opsetc]

It needs opsetc[torch], torchvision, timm and transformers. A model with no pretrained weights gets seeded random ones,
and batch norms that are fitted to its activations.
"""

import argparse
import copy
import logging
import statistics
import time

import numpy as np
import torch
from tables import print_table
from torch import nn

import opsetc
from opsetc.importers.pytorch.names import named_leaves
from opsetc.testing import assert_close


def images(batch=1, side=224):
    """Smooth, as photographs are."""
    coarse = torch.rand(batch, 3, side // 8, side // 8)
    return nn.functional.interpolate(coarse, size=side, mode="bilinear") + torch.randn(batch, 3, side, side) * 0.05


def tokens(batch=1, length=128):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, length // 2 :] = 0
    return {"input_ids": torch.randint(1000, 20000, (batch, length)), "attention_mask": mask}


@torch.no_grad()
def fitted(net, side=224):
    for part in net.eval().modules():
        if isinstance(part, nn.BatchNorm2d):
            part.train().momentum = None
    net(images(4, side))
    return net


def torchvision_model(name, **options):
    import torchvision

    return torchvision.models.get_model(name, **options)


def timm_model(name, **options):
    import timm

    return timm.create_model(name, **options)


def pretrained(kind, name, **options):
    import transformers

    return getattr(transformers, kind).from_pretrained(name, **options)


def classifier(net):
    """Each model gives its module, an example, its dynamic shapes, and other inputs to check it on."""
    return net, {"x": images()}, {"x": ("batch", 3, 224, 224)}, {"x": images(3)}


def text_model(net):
    return net, tokens(), dict.fromkeys(tokens(), ("batch", "length")), tokens(3, 21)


class Detector(nn.Module):
    """SSDLite with a suppression of its own, since `torch.export` cannot trace the one in torchvision's detectors."""

    def __init__(self):
        super().__init__()
        self.net = torchvision_model("ssdlite320_mobilenet_v3_large", weights_backbone=None, num_classes=2)

    def forward(self, x):
        from torchvision.models.detection.image_list import ImageList
        from torchvision.ops import nms

        features = list(self.net.backbone(x).values())
        heads, anchors = self.net.head(features), self.net.anchor_generator(ImageList(x, [(320, 320)]), features)
        scores, best = heads["cls_logits"][0].softmax(1)[:, 1].topk(100)
        boxes = self.net.box_coder.decode_single(heads["bbox_regression"][0], anchors[0])[best]
        kept = nms(boxes, scores, 0.3)
        return {"boxes": boxes[kept], "scores": scores[kept]}


def ssdlite():
    return fitted(Detector(), 320), {"x": images(1, 320)}, None, {"x": images(1, 320)}


def segmenter():
    net = fitted(torchvision_model("lraspp_mobilenet_v3_large", weights_backbone=None))
    return net, {"input": images()}, {"input": (1, 3, "height", "width")}, {"input": images(1, 160)}


def vision_model(net, side):
    return net, {"pixel_values": images(1, side)}, None, {"pixel_values": images(1, side)}


MODELS = {
    "torchvision mobilenet_v3_small": lambda: classifier(fitted(torchvision_model("mobilenet_v3_small"))),
    "torchvision shufflenet_v2_x0_5": lambda: classifier(fitted(torchvision_model("shufflenet_v2_x0_5"))),
    "torchvision lraspp": segmenter,
    "torchvision ssdlite": ssdlite,
    "timm resnet18": lambda: classifier(timm_model("resnet18.a1_in1k", pretrained=True)),
    "timm convnext_atto": lambda: classifier(timm_model("convnext_atto", ls_init_value=0.5)),
    "timm vit_tiny": lambda: classifier(timm_model("vit_tiny_patch16_224")),
    "transformers MiniLM": lambda: text_model(pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")),
    "transformers distilgpt2": lambda: text_model(pretrained("AutoModelForCausalLM", "distilbert/distilgpt2")),
    "transformers dinov2-small": lambda: vision_model(pretrained("AutoModel", "facebook/dinov2-small"), 224),
    "transformers detr": lambda: vision_model(
        pretrained("AutoModelForObjectDetection", "facebook/detr-resnet-50"), 320
    ),
}


def arrays_in(item):
    return {name: x.numpy() for name, x in named_leaves("", item) if isinstance(x, torch.Tensor)}


def largest_error(got, want):
    """As a fraction of each output's largest magnitude. It raises if one is beyond the accuracy contract."""
    assert_close([got[name] for name in want], list(want.values()))
    return max(np.abs(got[name] - x).max(initial=0) / np.abs(x).max(initial=1e-30) for name, x in want.items())


def library_row(net, example, shapes, other, arguments):
    start = time.process_time()
    library = opsetc.compile(net, example=example, shapes=shapes, threads=arguments.threads)
    seconds = time.process_time() - start
    error = max(largest_error(library.run(arrays_in(x)), arrays_in(net(**x))) for x in (example, other))
    dynamic = dict.fromkeys(size for shape in (shapes or {}).values() for size in shape if isinstance(size, str))
    return {"dynamic": ", ".join(dynamic), "CPU seconds to compile": f"{seconds:.0f}", "error": f"{error:.0e}"}


class Refuse(logging.Handler):
    def emit(self, record):
        raise RuntimeError(record.getMessage())  # a graph that runs in PyTorch would not time opsetc


def backend_row(net, example, shapes, other, arguments):
    torch.compiler.reset()
    makers = {
        "Inductor": lambda: torch.compile(net),
        "frozen": lambda: torch.compile(net, options={"freezing": True}),
        "opsetc": lambda: torch.compile(net, backend="opsetc"),
        "opsetc-copy": lambda: torch.compile(copy.deepcopy(net), backend="opsetc"),  # which owns its weights
    }
    functions = {"eager": net} | {name: makers[name]() for name in arguments.backends.split(",")}
    results = {}
    for name, function in functions.items():
        with torch._inductor.config.patch(freezing=name == "frozen"):  # Dynamo reads it too, as it traces
            results[name] = arrays_in(function(**example))
    error = max(largest_error(got, results["eager"]) for got in results.values())
    times = {name: [] for name in functions}
    for name, function in [*functions.items()] * 3:
        time.sleep(0.05)  # the threads of the one before stop spinning
        end = time.perf_counter() + arguments.seconds / len(functions) / 3
        while (start := time.perf_counter()) < end or not times[name]:
            function(**example)
            times[name].append(time.perf_counter() - start)
    return {name: f"{1e3 * statistics.median(x):.2f}" for name, x in times.items()} | {"error": f"{error:.0e}"}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["libraries", "backend"])
    parser.add_argument("names", nargs="*", help="Parts of the names of models; by default all.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--backends", default="Inductor,frozen,opsetc,opsetc-copy")
    parser.add_argument("--seconds", type=float, default=3, help="Of timing, for each model.")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    logging.getLogger("opsetc").addHandler(Refuse(logging.WARNING))
    row, rows = library_row if arguments.what == "libraries" else backend_row, []
    for name, make in MODELS.items():
        if any(part in name for part in arguments.names or [""]):
            torch.manual_seed(0)
            net, *inputs = make()
            rows.append({"model": name} | row(net.eval(), *inputs, arguments))
    print_table("From a module to a library" if row is library_row else "Median milliseconds a call", rows)


if __name__ == "__main__":
    main()
