"""Kernels of attention: one head of one sample at a time, which stays in cache."""

from __future__ import annotations

from minqat.core.op import Array
from minqat.kernels.cpu.kernel import Kernel
from minqat.kernels.cpu.lanes import Floats, Routine, absent, load, offset, store
from minqat.kernels.cpu.matmul import matmul, product_of, transpose
from minqat.kernels.cpu.normalize import softmax_backward_row, softmax_row
from minqat.kernels.cpu.program import Program, launches
from minqat.kernels.cpu.rounding import grid_or_off
from minqat.kernels.formulas import ONE, ZERO, F, fake_quant_fixed, read_grid
from minqat.kernels.primitives import LANES, sqrt, where


@Kernel
def _attention(
    product: Routine, query: Floats, key: Floats, value: Floats, site: Floats, y: Floats, probabilities: Floats,
    transposed: Floats, rounded: Floats,
    batch: int, heads: int, queries: int, keys: int, width: int, value_width: int, shared: int, causal: int,
) -> None:  # fmt: skip
    depth, value_depth = width // heads, value_width if shared else value_width // heads
    grid, nothing, size = read_grid(site, 0, 1), (absent(y), 0), queries * keys
    share = ONE / F(heads) if shared else ONE
    for sample in range(batch):
        for head in range(heads):
            p, column = offset(probabilities, (sample * heads + head) * size), 0 if shared else head * value_depth
            transpose((offset(key, sample * keys * width + head * depth), width), transposed, keys, depth)
            q = offset(query, sample * queries * width + head * depth), width, 1
            matmul(product, q, (transposed, keys), nothing, (p, keys), queries, keys, depth)
            for row in range(queries):
                seen = keys - queries + row + 1 if causal else keys
                softmax_row(offset(p, row * keys), offset(p, row * keys), seen, ONE / sqrt(F(depth)))
                for hidden in range(seen, keys):
                    p[row * keys + hidden] = ZERO
            for i in range(0, size, LANES):
                store(rounded, i, fake_quant_fixed(load(p, i, size - i), grid)[0] * share, size - i)
            v = offset(value, sample * keys * value_width + column), value_width
            out = offset(y, sample * queries * value_width + column), value_width
            matmul(product, (rounded, keys, 1), v, out if shared and head else nothing, out, queries, value_depth, keys)


@Kernel
def _attention_backward(
    product: Routine, g: Floats, query: Floats, key: Floats, value: Floats, site: Floats, probabilities: Floats,
    d_query: Floats, d_key: Floats, d_value: Floats, transposed: Floats, rounded: Floats, d_scores: Floats,
    batch: int, heads: int, queries: int, keys: int, width: int, value_width: int, shared: int,
) -> None:  # fmt: skip
    depth, value_depth = width // heads, value_width if shared else value_width // heads
    grid, nothing, size = read_grid(site, 0, 1), (absent(g), 0), queries * keys
    share = ONE / F(heads) if shared else ONE
    for sample in range(batch):
        for head in range(heads):
            p, column = offset(probabilities, (sample * heads + head) * size), 0 if shared else head * value_depth
            arriving, v_at = offset(g, sample * queries * value_width + column), sample * keys * value_width + column
            transpose((offset(value, v_at), value_width), transposed, keys, value_depth)
            matmul(
                product,
                (arriving, value_width, 1),
                (transposed, keys),
                nothing,
                (d_scores, keys),
                queries,
                keys,
                value_depth,
            )
            for i in range(0, size, LANES):
                on_grid, inside = fake_quant_fixed(load(p, i, size - i), grid)
                store(rounded, i, on_grid * share, size - i)
                store(d_scores, i, where(inside, load(d_scores, i, size - i), ZERO), size - i)
            for at in range(0, size, keys):
                row = offset(d_scores, at)
                softmax_backward_row(row, offset(p, at), row, keys, share / sqrt(F(depth)))
            out = offset(d_value, v_at), value_width
            initial = out if shared and head else nothing
            matmul(product, (rounded, 1, keys), (arriving, value_width), initial, out, keys, value_depth, queries)
            q_at, k_at = sample * queries * width + head * depth, sample * keys * width + head * depth
            q, k = (offset(query, q_at), width), (offset(key, k_at), width)
            matmul(product, (d_scores, keys, 1), k, nothing, (offset(d_query, q_at), width), queries, depth, keys)
            matmul(product, (d_scores, 1, keys), q, nothing, (offset(d_key, k_at), width), keys, depth, queries)


@launches("attention")
def attention(
    program: Program, query: Array, key: Array, value: Array, grid: Array | None, y: Array, probabilities: Array,
    *, heads: int, causal: bool, shared_value: bool,
) -> None:  # fmt: skip
    scratch = program.scratch(key[0].size), program.scratch(probabilities[0, 0].size)
    sizes = *probabilities.shape, key.shape[2], value.shape[2]
    program.add(
        _attention,
        product_of(),
        query,
        key,
        value,
        grid_or_off(grid),
        y,
        probabilities,
        *scratch,
        *sizes,
        shared_value,
        causal,
    )


@launches("attention_backward")
def attention_backward(
    program: Program, g: Array, query: Array, key: Array, value: Array, grid: Array | None, probabilities: Array,
    *outputs: Array, heads: int, shared_value: bool,
) -> None:  # fmt: skip
    scratch = [program.scratch(array.size) for array in (value[0], probabilities[0, 0], probabilities[0, 0])]
    inputs = g, query, key, value, grid_or_off(grid), probabilities
    sizes = *probabilities.shape, key.shape[2], value.shape[2]
    program.add(_attention_backward, product_of(), *inputs, *outputs, *scratch, *sizes, shared_value)
