"""Samples for `minqat.ops.conv`."""

from minqat.ops.conv import conv
from minqat.ops.windows import Window
from tests.support.samples.common import SAMPLES, Sample, normal

# The images, the groups, each group's outputs, and the window.
CONVOLUTIONS = [
    ((2, 5, 7, 3), 1, 5, Window((3, 3), (1, 1), (1, 1, 1, 1), (1, 1))),
    ((3, 7, 6, 19), 1, 17, Window((2, 3), (3, 2), (0, 3, 2, 1), (2, 1))),
    ((2, 1, 11, 4), 1, 1, Window((1, 3), (1, 2), (0, 4, 0, 0), (1, 2))),
    ((2, 4, 3, 33), 1, 7, Window((1, 1), (2, 1), (2, 0, 0, 2), (1, 1))),  # some windows hold only padding
    ((1, 1, 1, 1), 1, 1, Window((1, 1), (1, 1), (0, 0, 0, 0), (1, 1))),
    ((2, 9, 7, 171), 1, 3, Window((3, 3), (1, 1), (1, 1, 1, 1), (1, 1))),
    ((2, 4, 5, 6), 2, 3, Window((3, 1), (1, 1), (2, 0, 1, 0), (1, 3))),
    ((2, 5, 4, 19), 19, 1, Window((3, 2), (2, 1), (1, 0, 2, 1), (1, 2))),  # depthwise
    ((2, 3, 3, 17), 17, 1, Window((1, 1), (1, 1), (0, 0, 0, 0), (1, 1))),
    ((2, 3, 5, 3), 3, 2, Window((3, 3), (1, 1), (1, 1, 1, 1), (1, 1))),  # depthwise, with two outputs a channel
    ((2, 3, 5, 6), 3, 1, Window((2, 2), (1, 1), (0, 0, 1, 1), (1, 1))),
    ((3, 9, 14, 16), 1, 32, Window((3, 3), (1, 1), (1, 0, 2, 1), (1, 1))),  # the CPU's gradients are Winograd's
    ((2, 3, 4, 1), 1, 1, Window((2, 3), (1, 1), (1, 1, 0, 0), (1, 1))),
]


def weight_shape(images, groups, outputs, window):
    return *([groups] if groups > 1 else []), outputs, images[3] // groups * window.taps


def _samples(rng):
    for case, convolution in enumerate(CONVOLUTIONS):
        shape = weight_shape(*convolution)
        weight, bias = normal(rng, *shape) / shape[-1] ** 0.5, None if case % 3 == 2 else normal(rng, *shape[:-1])
        yield Sample(normal(rng, *convolution[0]), weight, bias, **convolution[3]._asdict())


SAMPLES["conv"] = lambda rng: [sample for sample in _samples(rng) if sample.inputs[1].ndim == 2]


SAMPLES["grouped_conv"] = lambda rng: [sample for sample in _samples(rng) if sample.inputs[1].ndim == 3]


def _arriving(rng, sample):
    return normal(rng, *conv(*sample.inputs, **sample.attrs).shape)


SAMPLES["conv_backward_input"] = lambda rng: [
    Sample(_arriving(rng, s), s.inputs[1], size=s.inputs[0].shape[1:3], **s.attrs) for s in _samples(rng)
]


SAMPLES["conv_backward_weight"] = lambda rng: [
    Sample(_arriving(rng, s), s.inputs[0], shape=s.inputs[1].shape, **s.attrs) for s in _samples(rng)
]
