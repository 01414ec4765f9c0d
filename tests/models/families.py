"""Small members of the model families that MagPy's paper measures, and a few newer ones.

`build(name)` gives a model in eval mode. `inputs(name, batch, size)` gives its keyword arguments,
where `size` is the length of a sequence or the side of an image.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, WIDTH, CLASSES, LONGEST = 50, 16, 10, 128


# Convolutional networks.


class Bottleneck(nn.Module):
    def __init__(self, channels_in, channels_out, stride, conv):
        super().__init__()
        narrow = channels_out // 2
        self.convs = nn.ModuleList(
            [
                conv(channels_in, narrow, 1, bias=False),
                conv(narrow, narrow, 3, stride, 1, bias=False),
                conv(narrow, channels_out, 1, bias=False),
            ]
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(one.out_channels) for one in self.convs)
        self.relu = nn.ReLU(inplace=True)
        self.project = None
        if stride > 1 or channels_in != channels_out:
            self.project = nn.Sequential(
                conv(channels_in, channels_out, 1, stride, bias=False), nn.BatchNorm2d(channels_out)
            )

    def forward(self, x):
        h = x
        for depth, (conv, norm) in enumerate(zip(self.convs, self.norms)):
            h = norm(conv(self.relu(h) if depth else h))
        h += x if self.project is None else self.project(x)
        return self.relu(h)


class ResNet(nn.Module):
    def __init__(self, conv=nn.Conv2d, stem=8, first=16, depths=(2, 1)):
        super().__init__()
        self.stem = nn.Sequential(
            *(conv(3, stem, 7, 2, 3, bias=False), nn.BatchNorm2d(stem)),
            *(nn.ReLU(True), nn.MaxPool2d(3, 2, 1)),
        )
        self.blocks, channels = nn.Sequential(), stem
        for stage, depth in enumerate(depths):
            for at in range(depth):
                stride = 2 if stage and not at else 1
                self.blocks.append(Bottleneck(channels, first << stage, stride, conv))
                channels = first << stage
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(channels, CLASSES)

    def forward(self, images):
        h = self.pool(self.blocks(self.stem(images)))
        return self.head(h.view(h.size(0), -1))


class DenseBlock(nn.ModuleDict):
    def __init__(self, channels, growth, depth):
        super().__init__()
        for at in range(depth):
            seen = channels + at * growth
            self[f"layer{at}"] = nn.Sequential(
                *(nn.BatchNorm2d(seen), nn.ReLU(True), nn.Conv2d(seen, 2 * growth, 1)),
                *(
                    nn.BatchNorm2d(2 * growth),
                    nn.ReLU(True),
                    nn.Conv2d(2 * growth, growth, 3, 1, 1),
                ),
            )

    def forward(self, x):
        maps = [x]
        for _, layer in self.items():
            maps.append(layer(torch.cat(maps, 1)))
        return torch.cat(maps, 1)


class DenseNet(nn.Module):
    def __init__(self, growth=4, depths=(2, 3)):
        super().__init__()
        channels = 2 * growth
        self.features = nn.Sequential(nn.Conv2d(3, channels, 7, 2, 3), nn.MaxPool2d(3, 2, 1))
        for stage, depth in enumerate(depths):
            if stage:
                narrowing = nn.Conv2d(channels, channels // 2, 1)
                self.features.extend([nn.ReLU(True), narrowing, nn.AvgPool2d(2)])
                channels //= 2
            self.features.append(DenseBlock(channels, growth, depth))
            channels += growth * depth
            self.features.append(nn.BatchNorm2d(channels))
        self.head = nn.Linear(channels, CLASSES)

    def forward(self, images):
        h = F.relu(self.features(images), inplace=True)
        return self.head(torch.flatten(F.adaptive_avg_pool2d(h, (1, 1)), 1))


class SameConv(nn.Conv2d):
    """It works out its padding with NumPy, on each call."""

    def forward(self, x):
        margin = int(np.floor((self.kernel_size[0] - 1) / 2))
        return F.elu(super().forward(F.pad(x, (margin,) * 4)), inplace=True)


class MonoDepth(nn.Module):
    """An encoder and a decoder with skips. It keeps its disparities, one for each scale."""

    def __init__(self, width=4):
        super().__init__()
        wide = 2 * width
        self.down = nn.ModuleList(
            [SameConv(3, width, 7, 2), SameConv(width, wide, 5, 2), SameConv(wide, wide, 3, 2)]
        )
        plan = (2 * wide, wide), (wide + width + 2, width), (width + 5, width)
        self.up = nn.ModuleList(SameConv(*channels, 3) for channels in plan)
        self.heads = nn.ModuleList(nn.Conv2d(conv.out_channels, 2, 1) for conv in self.up)

    def forward(self, images):
        skips = [images]
        for conv in self.down:
            skips.append(conv(skips[-1]))
        carried = [skips.pop()]
        for scale, (conv, head) in enumerate(zip(self.up, self.heads)):
            skip = skips.pop()
            grown = [
                F.interpolate(one, skip.shape[2:], mode="bilinear", align_corners=True)
                for one in carried
            ]
            h = conv(torch.cat([*grown, skip], 1))
            setattr(self, f"disparity{scale}", 0.3 * torch.sigmoid(head(h)))
            carried = [h, getattr(self, f"disparity{scale}")]
        return self.disparity2, self.disparity1, self.disparity0


class TridentBlock(nn.Module):
    """One kernel, used at several dilations."""

    def __init__(self, channels, dilations=(1, 2, 3)):
        super().__init__()
        self.dilations = dilations
        self.weight = nn.Parameter(torch.randn(channels, channels, 3, 3) / channels)
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x):
        branches = x if isinstance(x, list) else [x] * len(self.dilations)
        mixed = [
            F.conv2d(branch, self.weight, padding=dilation, dilation=dilation)
            for branch, dilation in zip(branches, self.dilations)
        ]
        return [F.relu_(self.norm(new) + old) for new, old in zip(mixed, branches)]


class TridentNet(nn.Module):
    def __init__(self, width=8, depth=2):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, width, 3, 2, 1), Bottleneck(width, width, 2, nn.Conv2d)
        )
        self.blocks = nn.Sequential(*(TridentBlock(width) for _ in range(depth)))

    def forward(self, images):
        shared = self.stem(images)
        return {"shared": shared, "branches": torch.cat(self.blocks(shared))}


class Span(NamedTuple):
    low: torch.Tensor
    width: torch.Tensor
    bits: int


class Quantise(torch.autograd.Function):
    """Rounds to evenly spaced levels. The gradient passes straight through."""

    @staticmethod
    def forward(ctx, x, span):
        ctx.bits = span.bits
        top = 2.0**span.bits - 1
        step = span.width / top
        with torch.no_grad():
            return x.clone().sub_(span.low).div_(step).clamp_(0, top).round_().mul_(step) + span.low

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


class QuantisedConv(nn.Conv2d):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.register_buffer("low", torch.tensor(-4.0))
        self.register_buffer("width", torch.tensor(8.0))

    def forward(self, x):
        low, high = (end.view(-1, 1, 1, 1) for end in self.weight.flatten(1).aminmax(dim=1))
        weight = Quantise.apply(self.weight, Span(low, high - low, bits=8))
        x = Quantise.apply(x, Span(self.low, self.width, bits=8))
        return F.conv2d(x, weight, self.bias, self.stride, self.padding)


# Recurrent networks.


class HandWrittenLstm(nn.Module):
    def __init__(self, width=WIDTH, depth=2):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.gates = nn.ModuleList(nn.Linear(2 * width, 4 * width) for _ in range(depth))

    def forward(self, input_ids):
        x = self.embed(input_ids)
        states = [(x.new_zeros(len(x), x.size(2)),) * 2 for _ in self.gates]
        outputs = []
        for time in range(x.size(1)):
            h = x[:, time]
            for depth, gates in enumerate(self.gates):
                hidden, cell = states[depth]
                admit, keep, new, show = gates(torch.cat([h, hidden], 1)).chunk(4, 1)
                cell = keep.sigmoid() * cell + admit.sigmoid() * new.tanh()
                h = show.sigmoid() * cell.tanh()
                states[depth] = h, cell
            outputs.append(h)
        return torch.stack(outputs, 1), states


class BuiltInLstm(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, width)
        self.lstm = nn.LSTM(width, width, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        self.lstm.flatten_parameters()
        return self.lstm(self.embed(input_ids))


class DecoderStep(nn.Module):
    """One step of a sequence-to-sequence decoder, with additive attention."""

    def __init__(self, width=WIDTH):
        super().__init__()
        self.embed, self.drop = nn.Embedding(VOCABULARY, width), nn.Dropout(0.1)
        self.energy, self.score = nn.Linear(2 * width, width), nn.Linear(width, 1)
        self.gru, self.head = nn.GRU(2 * width, width), nn.Linear(2 * width, VOCABULARY)

    def forward(self, token, hidden, memory):
        query = hidden[-1].unsqueeze(1).expand_as(memory)
        scores = self.score(torch.tanh(self.energy(torch.cat([query, memory], 2))))
        weights = F.softmax(scores, 1).transpose(1, 2)
        context = weights.bmm(memory).transpose(0, 1)
        output, hidden = self.gru(
            torch.cat([self.drop(self.embed(token))[None], context], 2), hidden
        )
        scores = F.log_softmax(self.head(torch.cat([output, context], 2)[0]), 1)
        return scores, scores.argmax(1), hidden, weights


# Transformers.

_LAYERS = dict(hidden_size=WIDTH, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
_TEXT = dict(_LAYERS, vocab_size=VOCABULARY, max_position_embeddings=LONGEST)


def _from_transformers(name, **config):
    def make():
        import transformers

        cls = getattr(transformers, name)
        return cls(cls.config_class(**config))

    return make


_BART = dict(vocab_size=VOCABULARY, d_model=WIDTH, max_position_embeddings=LONGEST) | {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in dict(layers=2, attention_heads=2, ffn_dim=32).items()
}
_ALIGN_VISION = dict(
    image_size=32,
    width_coefficient=1.0,
    depth_coefficient=1.0,
    kernel_sizes=[3, 5],
    in_channels=[32, 16],
    out_channels=[16, WIDTH],
    strides=[1, 2],
    num_block_repeats=[1, 2],
    expand_ratios=[1, 2],
    hidden_dim=WIDTH,
    initializer_range=0.5,
)


# Inputs.


def _images(batch, size):
    return {"images": torch.randn(batch, 3, size, size)}


def _pixels(batch, size):
    return {"pixel_values": torch.randn(batch, 3, size, size)}


def _tokens(batch, size):
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, size))}


def _padded_tokens(batch, size):
    mask = torch.ones(batch, size, dtype=torch.long)
    mask[-1, -2:] = 0
    return _tokens(batch, size) | {"attention_mask": mask}


def _captioned_pixels(batch, size):
    return _pixels(batch, size) | _padded_tokens(batch, 8)


def _decoder_state(batch, size, width=WIDTH):
    return {
        "token": torch.randint(VOCABULARY, (batch,)),
        "hidden": torch.randn(1, batch, width),
        "memory": torch.randn(batch, size, width),
    }


class Family(NamedTuple):
    make: Callable[[], nn.Module]
    make_inputs: Callable[[int, int], dict[str, torch.Tensor]]
    size: int


FAMILIES = {
    "resnet": Family(ResNet, _images, 32),
    "densenet": Family(DenseNet, _images, 32),
    "monodepth": Family(MonoDepth, _images, 32),
    "tridentnet": Family(TridentNet, _images, 32),
    "quantised_resnet": Family(lambda: ResNet(QuantisedConv), _images, 32),
    "hand_written_lstm": Family(HandWrittenLstm, _tokens, 6),
    "built_in_lstm": Family(BuiltInLstm, _tokens, 6),
    "decoder_step": Family(DecoderStep, _decoder_state, 6),
    "bert": Family(_from_transformers("BertModel", **_TEXT), _padded_tokens, 8),
    "deberta": Family(
        _from_transformers(
            "DebertaModel", **_TEXT, relative_attention=True, pos_att_type=["c2p", "p2c"]
        ),
        _padded_tokens,
        8,
    ),
    "bart": Family(_from_transformers("BartModel", **_BART), _padded_tokens, 8),
    "align": Family(
        _from_transformers(
            "AlignModel", text_config=_TEXT, vision_config=_ALIGN_VISION, projection_dim=WIDTH
        ),
        _captioned_pixels,
        32,
    ),
    "llama": Family(
        _from_transformers("LlamaForCausalLM", **_TEXT, num_key_value_heads=1), _padded_tokens, 8
    ),
    "vit": Family(
        _from_transformers("ViTModel", **_LAYERS, image_size=32, patch_size=8), _pixels, 32
    ),
}


# For benchmarks. The transformers are of base size, and the rest are these same classes, grown.
_RESNET_50 = dict(stem=64, first=256, depths=(3, 4, 6, 3))
_EFFICIENTNET_B0 = dict(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=320)
FULL_SIZE = {
    "resnet": Family(lambda: ResNet(**_RESNET_50), _images, 224),
    "densenet": Family(lambda: DenseNet(32, (6, 12, 24, 16)), _images, 224),
    "monodepth": Family(lambda: MonoDepth(64), _images, 256),
    "tridentnet": Family(lambda: TridentNet(256, 8), _images, 224),
    "quantised_resnet": Family(lambda: ResNet(QuantisedConv, **_RESNET_50), _images, 224),
    "hand_written_lstm": Family(lambda: HandWrittenLstm(256), _tokens, 32),
    "built_in_lstm": Family(lambda: BuiltInLstm(256), _tokens, 32),
    "decoder_step": Family(lambda: DecoderStep(256), partial(_decoder_state, width=256), 32),
    "bert": Family(_from_transformers("BertModel"), _padded_tokens, 256),
    "deberta": Family(
        _from_transformers("DebertaModel", relative_attention=True, pos_att_type=["c2p", "p2c"]),
        _padded_tokens,
        256,
    ),
    "bart": Family(
        _from_transformers("BartModel", encoder_layers=6, decoder_layers=6), _padded_tokens, 256
    ),
    "align": Family(
        # With the default range of weights, its results are NaN.
        _from_transformers(
            "AlignModel",
            vision_config=_EFFICIENTNET_B0 | {"initializer_range": 0.2},
            projection_dim=320,
            initializer_range=0.2,
        ),
        _captioned_pixels,
        224,
    ),
}


def build(name):
    """The same weights each time. The caller's random state is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return FAMILIES[name].make().eval()


def inputs(name, batch=2, size=None):
    family = FAMILIES[name]
    return family.make_inputs(batch, size or family.size)
