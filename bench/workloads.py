"""The parameter shapes of real architectures."""

import random


def _conv(out, inputs, kernel=1):
    return [(out, inputs, kernel, kernel), (out,), (out,)]  # with its batch norm


def _linear(out, inputs):
    return [(out, inputs), (out,)]


def resnet50():
    shapes, inputs = _conv(64, 3, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            shapes += _conv(width, inputs) + _conv(width, width, 3) + _conv(4 * width, width)
            shapes += _conv(4 * width, inputs) if block == 0 else []
            inputs = 4 * width
    return shapes + _linear(1000, 2048)


def _inverted_residuals(stages, squeeze):
    shapes, inputs = _conv(32, 3, 3), 32
    for expand, out, blocks, kernel in stages:
        for _ in range(blocks):
            hidden = inputs * expand
            shapes += (_conv(hidden, inputs) if expand > 1 else []) + _conv(hidden, 1, kernel)
            if squeeze:
                shapes += _conv(inputs // 4, hidden)[:2] + _conv(hidden, inputs // 4)[:2]
            shapes += _conv(out, hidden)
            inputs = out
    return shapes + _conv(1280, inputs) + _linear(1000, 1280)


def mobilenet_v2():
    stages = (1, 16, 1), (6, 24, 2), (6, 32, 3), (6, 64, 4), (6, 96, 3), (6, 160, 3), (6, 320, 1)
    return _inverted_residuals([(*stage, 3) for stage in stages], squeeze=False)


def efficientnet_b0():
    early = (1, 16, 1, 3), (6, 24, 2, 3), (6, 40, 2, 5), (6, 80, 3, 3)
    late = (6, 112, 3, 5), (6, 192, 4, 5), (6, 320, 1, 3)
    return _inverted_residuals(early + late, squeeze=True)


def _encoder(width, layers, transposed=False):
    linear = (lambda out, inputs: [(inputs, out), (out,)]) if transposed else _linear
    attention = linear(3 * width, width) + linear(width, width)
    block = attention + linear(4 * width, width) + linear(width, 4 * width) + [(width,)] * 4
    return block * layers + [(width,)] * 2


def gpt2():
    return [(50257, 768), (1024, 768), *_encoder(768, 12, transposed=True)]


def distilbert():
    block = _linear(768, 768) * 4 + _linear(3072, 768) + _linear(768, 3072) + [(768,)] * 4
    return [(30522, 768), (512, 768), (768,), (768,), *block * 6]


def vit_b():
    stem = [(1, 1, 768), (1, 197, 768), (768, 3, 16, 16), (768,)]
    return stem + _encoder(768, 12) + _linear(1000, 768)


def decoder_1b():
    """TinyLlama's 1.1 billion parameters."""
    attention = [(2048, 2048), (256, 2048), (256, 2048), (2048, 2048)]
    block = [*attention, (5632, 2048), (5632, 2048), (2048, 5632), (2048,), (2048,)]
    return [(32000, 2048), *block * 22, (2048,), (32000, 2048)]


def lora(rank):
    return [(rank, 1024), (1024, rank)] * 128


def tiny(count=500):
    draw = random.Random(0).randint
    return [(draw(2, 32), draw(2, 32)) if i % 2 else (draw(1, 64),) for i in range(count)]


def mlp():
    return _linear(64, 64) + _linear(32, 64) + _linear(10, 32)


def convnext(inputs, depths):
    shapes = [(inputs, 3, 4, 4), *[(inputs,)] * 3]
    for width, blocks in [(inputs << stage, depth) for stage, depth in enumerate(depths)]:
        shapes += [(inputs,), (inputs,), (width, inputs, 2, 2), (width,)] * (width > inputs)
        block = [(width, 1, 7, 7), *[(width,)] * 4]
        shapes += (block + _linear(4 * width, width) + _linear(width, 4 * width)) * blocks
        inputs = width
    return [*shapes, (inputs,), (inputs,), *_linear(1000, inputs)]


def densenet121():
    shapes, inputs = _conv(64, 3, 7), 64
    for layers in (6, 12, 24, 16):
        for _ in range(layers):
            shapes += [(inputs,), (inputs,), *_conv(128, inputs), (32, 128, 3, 3)]
            inputs += 32
        shapes += [(inputs,)] * 2
        if layers != 16:
            shapes.append((inputs // 2, inputs, 1, 1))
            inputs //= 2
    return shapes + _linear(1000, inputs)


def dlrm():
    """Narrow embedding tables, and MLPs of odd widths."""
    tables = [(rows, 16) for rows in (1460, 583, 305, 12517, 93145, 5683, 286181, 142572)]
    widths = (512, 13), (256, 512), (64, 256), (16, 64), (512, 367), (256, 512), (1, 256)
    return tables + [shape for pair in widths for shape in _linear(*pair)]


def long_rows():
    """A dense head on an unpooled 64 x 56 x 56 feature map."""
    return _conv(64, 3, 7) + _linear(100, 200704) + _linear(10, 100)


# name: (shapes, size)
MAIN = {
    "ResNet-50": (resnet50(), "large"),
    "GPT-2": (gpt2(), "large"),
    "ViT-B": (vit_b(), "large"),
    "MobileNetV2": (mobilenet_v2(), "middle"),
    "LoRA r=4": (lora(4), "middle"),
    "LoRA r=8": (lora(8), "middle"),
    "LoRA r=16": (lora(16), "middle"),
    "500 tiny": (tiny(), "many small"),
    "MLP": (mlp(), "mlp"),
}
OTHERS = {
    "EfficientNet-B0": (efficientnet_b0(), "middle"),
    "DLRM": (dlrm(), "large"),
    "Long rows": (long_rows(), "large"),
    "ConvNeXt-T": (convnext(96, (3, 3, 9, 3)), "large"),
    "DenseNet-121": (densenet121(), "middle"),
}
SHAPES = {name: shapes for name, (shapes, _) in (MAIN | OTHERS).items()}
SHAPES |= {"1B decoder": decoder_1b(), "ResNet-50 x10": resnet50() * 10}
SHAPES |= {"DistilBERT": distilbert(), "ConvNeXt-Atto": convnext(40, (2, 2, 6, 2))}
SHAPES["ResNet-50, cut in ten"] = [(-(-x[0] // 10), *x[1:]) for x in resnet50()] * 10
