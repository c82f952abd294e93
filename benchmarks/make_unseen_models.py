"""Write networks unlike the zoo's, to time the untuned choices on shapes that nothing was fitted to.

    python make_unseen_models.py OUT_DIR [NAME ...]

It needs what make_models.py needs, and torchvision. The weights are seeded and random.
"""

import sys

import torch
import transformers as hf
from make_models import exported, noise, quantised, write
from torch import nn


def block(inputs, outputs, kernel, stride=1, rank=2, activation=nn.ReLU, **options):
    convolution = getattr(nn, f"Conv{rank}d")
    kernel = (kernel,) * rank if isinstance(kernel, int) else kernel
    padding = [(size - 1) // 2 * options.get("dilation", 1) for size in kernel]
    norm = getattr(nn, f"BatchNorm{rank}d")
    return nn.Sequential(convolution(inputs, outputs, kernel, stride, padding, **options), norm(outputs), activation())


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Joined(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


def inception(inputs, width):
    return Joined(
        [
            block(inputs, width, 1),
            nn.Sequential(block(inputs, width // 2, 1), block(width // 2, width + 6, 5)),
            nn.Sequential(block(inputs, width, 1), block(width, width, (1, 7)), block(width, width, (7, 1))),
            nn.Sequential(nn.AvgPool2d(3, 1, 1), block(inputs, width // 2, 1)),
        ]
    )


def odd_inception():
    """Odd channel counts and image size, with 5x5, 1x7 and 7x1 kernels."""
    stem = [block(3, 27, 3, 2), block(27, 45, 3), nn.MaxPool2d(3, 2), block(45, 91, 3)]
    body = [inception(91, 38), inception(139, 50), block(181, 203, 3, 2), inception(203, 74), inception(265, 74)]
    return nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(265, 37))


def regnet():
    """Grouped convolutions with squeeze-and-excitation."""
    config = hf.RegNetConfig(depths=[1, 3, 6, 3], hidden_sizes=[48, 104, 208, 440], groups_width=8, num_labels=100)
    return hf.RegNetForImageClassification(config)


def convnext():
    """7x7 depthwise convolutions, layer norms and GELU."""
    return hf.ConvNextForImageClassification(hf.ConvNextConfig(hidden_sizes=[40, 80, 160, 320], depths=[2, 2, 6, 2]))


def dilated_audio():
    """1-D convolutions with growing dilations."""
    layers = [block(1, 48, 15, 4, rank=1)]
    for width in (48, 72, 120):
        for dilation in (1, 3, 9):
            layers.append(
                Residual(block(width, width, 3, 1, 1, nn.SiLU, dilation=dilation), block(width, width, 1, rank=1))
            )
        layers.append(block(width, {48: 72, 72: 120, 120: 200}[width], 5, 2, rank=1))
    return nn.Sequential(*layers)


def video():
    """3-D convolutions."""
    layers = [block(3, 24, (3, 5, 5), (1, 2, 2), rank=3)]
    for inputs, outputs in ((24, 40), (40, 88)):
        layers += [Residual(block(inputs, inputs, 3, rank=3)), block(inputs, outputs, 3, 2, rank=3)]
    return nn.Sequential(
        *layers, Residual(block(88, 88, 3, rank=3)), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(88, 51)
    )


class Excite(nn.Sequential):
    def __init__(self, width, squeezed, activation, gate):
        pool = nn.AdaptiveAvgPool2d(1)
        super().__init__(pool, nn.Conv2d(width, squeezed, 1), activation(), nn.Conv2d(squeezed, width, 1), gate())

    def forward(self, x):
        return x * super().forward(x)


def inverted(inputs, width, outputs, kernel, stride, activation, excite):
    layers = [block(inputs, width, 1, activation=activation)] * (width != inputs)
    layers += [block(width, width, kernel, stride, activation=activation, groups=width), *excite]
    layers.append(block(width, outputs, 1, activation=nn.Identity))
    return (Residual if (stride, inputs) == (1, outputs) else nn.Sequential)(*layers)


def head(*widths):
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(*widths)]


def mobilenet_v3():
    """The large one: 3x3 and 5x5 depthwise convolutions, hard swish and squeeze-and-excitation."""
    early = [(16, 16, 3, 1), (64, 24, 3, 2), (72, 24, 3, 1), (72, 40, 5, 2), (120, 40, 5, 1), (120, 40, 5, 1)]
    middle = [(240, 80, 3, 2), (200, 80, 3, 1), (184, 80, 3, 1), (184, 80, 3, 1), (480, 112, 3, 1), (672, 112, 3, 1)]
    late = [(672, 160, 5, 2), (960, 160, 5, 1), (960, 160, 5, 1)]
    layers, inputs = [block(3, 16, 3, 2, activation=nn.Hardswish)], 16
    for i, (width, outputs, kernel, stride) in enumerate(early + middle + late):
        excite = [Excite(width, -(-width // 32) * 8, nn.ReLU, nn.Hardsigmoid)] * (kernel == 5 or outputs == 112)
        layers.append(inverted(inputs, width, outputs, kernel, stride, nn.ReLU if i < 6 else nn.Hardswish, excite))
        inputs = outputs
    layers += [block(160, 960, 1, activation=nn.Hardswish), *head(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers)


def efficientnet_b0():
    """SiLU throughout, and squeeze-and-excitation in every block."""
    stages = [
        (16, 1, 3, 1),
        (24, 2, 3, 2),
        (40, 2, 5, 2),
        (80, 3, 3, 2),
        (112, 3, 5, 1),
        (192, 4, 5, 2),
        (320, 1, 3, 1),
    ]
    layers, inputs = [block(3, 32, 3, 2, activation=nn.SiLU)], 32
    for outputs, count, kernel, stride in stages:
        for i in range(count):
            width = inputs * (1 if outputs == 16 else 6)
            excite = Excite(width, inputs // 4, nn.SiLU, nn.Sigmoid)
            layers.append(inverted(inputs, width, outputs, kernel, 1 if i else stride, nn.SiLU, [excite]))
            inputs = outputs
    return nn.Sequential(*layers, block(320, 1280, 1, activation=nn.SiLU), *head(1280, 1000))


class Shuffled(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        half, stride = outputs // 2, 1 if inputs == outputs else 2

        def separable(width):
            return [block(width, width, 3, stride, activation=nn.Identity, groups=width), block(width, half, 1)]

        self.left = nn.Sequential(*separable(inputs)) if stride == 2 else None
        self.right = nn.Sequential(block(inputs if stride == 2 else half, half, 1), *separable(half))

    def forward(self, x):
        left, right = (self.left(x), x) if self.left else x.chunk(2, 1)
        x = torch.cat([left, self.right(right)], 1)
        return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def shufflenet_v2():
    """Splits, concatenations and shuffles of channels, whose counts fill no whole vectors."""
    layers = [block(3, 24, 3, 2), nn.MaxPool2d(3, 2, 1)]
    for inputs, outputs, count in ((24, 116, 4), (116, 232, 8), (232, 464, 4)):
        layers += [Shuffled(outputs if i else inputs, outputs) for i in range(count)]
    return nn.Sequential(*layers, block(464, 1024, 1), *head(1024, 1000))


def separable_audio():
    """1-D depthwise convolutions of 11 to 29 taps, as in keyword spotters."""

    def separable(inputs, outputs, kernel, stride=1, dilation=1):
        depthwise = block(inputs, inputs, kernel, stride, 1, nn.Identity, groups=inputs, dilation=dilation)
        return nn.Sequential(depthwise, block(inputs, outputs, 1, rank=1))

    body = [Residual(separable(64, 64, kernel), separable(64, 64, kernel)) for kernel in (13, 15, 17)]
    return nn.Sequential(separable(80, 128, 11, 2), block(128, 64, 1, rank=1), *body, separable(64, 128, 29, 1, 2))


def from_torchvision(name, **options):
    def build():
        import torchvision

        return torchvision.models.get_model(name, **options)

    return exported(build, {"image": noise(1, 3, 224, 224)})


MODELS = {
    **{name: from_torchvision(name) for name in ("densenet121", "mnasnet1_0", "resnext50_32x4d", "swin_t")},
    "googlenet": from_torchvision("googlenet", aux_logits=False, init_weights=False),
    "odd_inception": exported(odd_inception, {"image": noise(1, 3, 201, 263)}),
    "regnet_batch4": exported(regnet, {"image": noise(4, 3, 160, 160)}),
    "convnext": exported(convnext, {"image": noise(1, 3, 236, 300)}),
    "dilated_audio": exported(dilated_audio, {"sound": noise(1, 1, 22050)}),
    "video": exported(video, {"clip": noise(1, 3, 12, 90, 110)}),
    "mobilenet_v3": exported(mobilenet_v3, {"image": noise(1, 3, 224, 224)}),
    "mobilenet_v3_int8": quantised(exported(mobilenet_v3, {"image": noise(1, 3, 224, 224)})),
    "efficientnet_b0": exported(efficientnet_b0, {"image": noise(1, 3, 224, 224)}),
    "shufflenet_v2": exported(shufflenet_v2, {"image": noise(1, 3, 224, 224)}),
    "separable_audio": exported(separable_audio, {"features": noise(1, 80, 1000)}),
}

if __name__ == "__main__":
    write(MODELS, *sys.argv[1:])
