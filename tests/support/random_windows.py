"""Random convolutions, whose sizes lie around those at which the CPU's kernels change course."""

from minqat.ops.windows import Window


def random_convolution(rng):
    """The images, the groups, each group's outputs, and the window."""

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    kernel, stride, dilation = (
        (pick(*sizes), pick(*sizes)) for sizes in ((1, 1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 1, 2))
    )
    padding = pick((0,) * 4, (kernel[0] // 2, kernel[1] // 2) * 2, tuple(rng.integers(0, 4, 4).tolist()))
    extra = pick(0, 0, 3, 8, 21), pick(0, 3, 7, 15, 70)
    size = [
        max(1, (k - 1) * d + 1 + more - padding[i] - padding[2 + i])
        for i, (k, d, more) in enumerate(zip(kernel, dilation, extra))
    ]
    dense = 1, pick(1, 3, 8, 16, 33, 64), pick(1, 4, 8, 16, 24, 49)
    groups, channels, outputs = pick(
        dense, dense, (pick(2, 8, 16, 24, 40), 1, 1), (pick(2, 5), pick(1, 4, 18), pick(2, 3, 17))
    )
    return (pick(1, 2, 3), *size, groups * channels), groups, outputs, Window(kernel, stride, padding, dilation)
