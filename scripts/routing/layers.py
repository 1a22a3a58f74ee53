"""The layers that measure.py times: those of published networks, and depthwise ones of other forms."""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# Names of timm's, or after `tv:` of torchvision's.
NETWORKS = """resnet18 resnet50d wide_resnet50_2 seresnext26d_32x4d resnext101_32x8d res2net50_26w_4s regnetx_008
regnety_032 regnetz_b16 densenet169 dla34 hrnet_w18_small inception_v4 legacy_xception vgg11_bn cspresnet50
ese_vovnet39b repvgg_a2 mobilenetv2_100 mobilenetv3_small_100 mobilenetv4_conv_small mobilenetv4_conv_large
efficientnet_b2 efficientnetv2_rw_s mnasnet_100 mixnet_l ghostnet_100 rexnet_100 fastvit_t8 mobileone_s1 edgenext_small
convnext_nano convnextv2_base inception_next_small convmixer_768_32 focalnet_tiny_srf mobilevit_s nasnetalarge
vit_small_patch16_224 tv:shufflenet_v2_x1_0 tv:squeezenet1_1 tv:googlenet tv:lraspp_mobilenet_v3_large
tv:deeplabv3_resnet50 resnet50_gn poolformer_s12 regnety_040_sgn"""
# How often a kind is drawn, if more than once. We win often there, and norms are quick to measure.
SHARES = {"depthwise 3x3": 3, "depthwise": 3, "grouped": 3, "stem": 2, "dense": 2, "pointwise": 2}
SHARES |= {"batch norm": 16, "layer norm": 4, "group norm": 4, "linear": 4}
# The rank, and whether it is transposed. The next two lists are by rank.
FORMS = [(1, False), (2, False), (3, False), (2, True)]
KERNELS = [[3, 3, 4, 5, 7, 9, 15, 31, 51], [2, 3, 4, 4, 5, 7, 9, 13, 31], [3, 3, 3, 5, 7]]
SIDES = [[100, 197, 256, 500, 1024, 1500, 4000], [14, 19, 28, 32, 33, 56, 64], [8, 14, 16, 28, 32, 48]]


@dataclass(frozen=True, order=True)
class Layer:
    """A convolution; without a window a linear layer, whose groups are heads; or without a weight a norm.

    Tokens are laid out as a square image.
    """

    image: tuple[int, ...]
    weight: tuple[int, ...] = ()
    has_bias: bool = False
    window: tuple[tuple[int, ...], ...] = ()
    groups: int = 1
    is_transposed: bool = False
    norm: str = "batch"

    def convolution_arguments(self) -> tuple[Any, ...]:
        """Those of `aten::convolution` after the bias."""
        return *self.window, self.is_transposed, [0] * (len(self.image) - 1), self.groups

    def kind(self) -> str:
        if not self.weight:
            return f"{self.norm} norm"
        if not self.window:
            return "linear"
        if self.groups > 1:
            is_plain = self.weight[2:] == (3, 3) and max(self.window[2]) == 1
            return "grouped" if self.weight[1] > 1 else "depthwise 3x3" if is_plain else "depthwise"
        return "stem" if self.image[0] <= 4 else "pointwise" if self.weight[2:] == (1, 1) else "dense"

    def resized(self, factor: float) -> "Layer":
        """A map stays at least as large as a window that fitted it without padding."""
        least = self.weight[2:] or (1, 1)
        factor **= 2 / len(least)
        sides = (max(round(side * factor), min(side, reach)) for side, reach in zip(self.image[1:], least, strict=True))
        return replace(self, image=(self.image[0], *sides))


class Collector(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: set[Layer] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.convolution.default and args[0].dim() == 4 and not args[6]:
            window = tuple(map(tuple, args[3:6]))
            self.layers.add(Layer(tuple(args[0].shape[1:]), tuple(args[1].shape), args[2] is not None, window, args[8]))
        elif "batch_norm" in str(func) and args[0].dim() == 4:
            self.layers.add(Layer(tuple(args[0].shape[1:])))
        elif func is torch.ops.aten.native_group_norm.default and args[0].dim() == 4:
            self.layers.add(Layer(tuple(args[0].shape[1:]), groups=args[6], norm="group"))
        elif func is torch.ops.aten.native_layer_norm.default:
            channels = math.prod(args[1])
            side = math.isqrt(args[0][0].numel() // channels)
            self.layers.add(Layer((channels, side, side), norm="layer"))
        elif func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default):
            *bias, a, b = args
            heads, (depth, columns) = max(math.prod(a.shape[:-2]) // 2, 1), b.shape[-2:]
            side = max(math.isqrt(a.numel() // (2 * heads * depth)), 1)
            self.layers.add(Layer((depth, side, side), (columns, depth), bool(bias), groups=heads))
        return func(*args, **(kwargs or {}))


def other_depthwise_layers(rank: int, is_transposed: bool) -> list[Layer]:
    """The forms that image classifiers lack: those of speech, video, volumes and learned upsampling."""
    draw, layers = random.Random(rank), []
    for _ in range(1000):
        channels, multiplier = draw.randint(2, 64) * draw.choice([1, 8, 8, 8]), draw.choice([1, 1, 1, 1, 2])
        side = draw.choice(KERNELS[rank - 1])
        kernel = [side if draw.random() < 0.85 else draw.choice(KERNELS[rank - 1]) for _ in range(rank)]
        stride, dilation = draw.choice([(2, 1)] * (9 if is_transposed else 2) + 4 * [(1, 1)] + [(1, 2), (1, 6)])
        window = (stride,) * rank, tuple(dilation * (side - 1) // 2 for side in kernel), (dilation,) * rank
        image = channels, *(draw.choice(SIDES[rank - 1]) for _ in range(rank))
        counts = (channels, multiplier) if is_transposed else (channels * multiplier, 1)
        layers.append(Layer(image, (*counts, *kernel), draw.random() < 0.5, window, channels, is_transposed))
    return layers


def create_network(name: str) -> torch.nn.Module:
    import timm
    from torchvision import models

    if not name.startswith("tv:"):
        model: torch.nn.Module = timm.create_model(name)
    elif name[3:] in models.list_models(models.segmentation):
        model = models.get_model(name[3:], weights_backbone=None)
    else:
        model = models.get_model(name[3:])
    return model


def layers_of(name: str, side: int = 224) -> set[Layer]:
    model, collector = create_network(name).to("meta").eval(), Collector()
    with collector:
        model(torch.empty(2, 3, side, side, device="meta"))
    return collector.layers


def layers_by_kind(names: list[str]) -> list[list[Layer]]:
    """A kind is repeated by its share."""
    kinds = defaultdict(list)
    for layer in sorted({layer for name in names for layer in layers_of(name)}):
        kinds[layer.kind()].append(layer)
    real = [layers for kind, layers in kinds.items() for _ in range(SHARES.get(kind, 1))]
    return [*real, *(other_depthwise_layers(*form) for form in FORMS)]
