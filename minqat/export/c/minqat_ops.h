/* The integer ops of format versions 1 and 2, as docs/integer-arithmetic.md specifies them.
 *
 * Every bound that keeps this arithmetic from overflowing was proved for the model's constants before they were
 * written out. Arrays are in row-major order, and hold one sample.
 */
#ifndef MINQAT_OPS_H
#define MINQAT_OPS_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* ---- Fixed-point arithmetic ---- */

/* The codes that a value may take. Row r of a value belongs to group r % groups. */
typedef struct {
    int32_t qmin, qmax, groups, rectified;
    const int16_t *zero;
} mq_grid;

/* One group of a grid. */
typedef struct {
    int32_t zero, low, high;
} mq_range;

static inline mq_range mq_range_of(const mq_grid *grid, size_t row) {
    const int32_t zero = grid->zero[row % (size_t)grid->groups];
    const mq_range range = {zero, grid->rectified ? zero : grid->qmin, grid->qmax};
    return range;
}

/* The one rounding rule: total / 2^shift to the nearest whole number, with ties going up. C leaves the shift of
 * a negative number to the compiler, so none is shifted. */
static inline int64_t mq_round(int64_t total, int shift) {
    total += ((int64_t)1 << shift) >> 1;
    return total < 0 ? ~(~total >> shift) : total >> shift;
}

/* Round a total, and give the code that is so many steps from zero, saturating. */
static inline int16_t mq_place(int64_t total, int shift, mq_range range) {
    int64_t code = mq_round(total, shift) + range.zero;
    code = code < range.low ? range.low : code;
    return (int16_t)(code > range.high ? range.high : code);
}

static inline int mq_is_on_grid(const int16_t *codes, size_t count, int32_t qmin, int32_t qmax) {
    for (size_t i = 0; i < count; i++)
        if (codes[i] < qmin || codes[i] > qmax) return 0;
    return 1;
}

/* The exact sum of (a - a_zero) * (b - b_zero). `narrow` says that the differences fit 16 bits and the sum fits 32,
 * and compilers then use vector instructions. */
static inline int64_t mq_dot(const int16_t *a, int32_t a_zero, const int16_t *b, int32_t b_zero, size_t count,
                             int narrow) {
    const size_t whole = narrow ? count & ~(size_t)7 : 0;
    int32_t part = 0;
    int64_t rest = 0;
    for (size_t i = 0; i < whole; i++) part += (int32_t)(int16_t)(a[i] - a_zero) * (int16_t)(b[i] - b_zero);
    for (size_t i = whole; i < count; i++) rest += (int64_t)(a[i] - a_zero) * (b[i] - b_zero);
    return part + rest;
}

/* Rows of `width` codes: int16_t at 16 bits, int8_t at 8, and at 2 to 4 end to end in bytes, low bits first. */
typedef struct {
    size_t width;
    int bits;
    const void *codes;
    const int16_t *zero; /* of each row, or NULL for none */
} mq_weight;

/* Unpack one row into `row`, and give its zero point. */
static inline int32_t mq_weight_row(const mq_weight *weight, size_t index, int16_t *restrict row) {
    const size_t width = weight->width, first = index * width;
    if (weight->bits == 16) {
        memcpy(row, (const int16_t *)weight->codes + first, width * sizeof *row);
    } else if (weight->bits == 8) {
        const int8_t *codes = (const int8_t *)weight->codes + first;
        for (size_t i = 0; i < width; i++) row[i] = codes[i];
    } else {
        const unsigned bits = (unsigned)weight->bits, sign = 1u << (bits - 1);
        const uint8_t *next = (const uint8_t *)weight->codes + first / 8 * bits + first % 8 * bits / 8;
        unsigned held = 8 - (unsigned)(first % 8 * bits % 8), stream = (unsigned)*next++ >> (8 - held);
        for (size_t i = 0; i < width; i++, stream >>= bits, held -= bits) {
            if (held < bits) {
                stream |= (unsigned)*next++ << held;
                held += 8;
            }
            row[i] = (int16_t)((int)(stream & (sign - 1)) - (int)(stream & sign));
        }
    }
    return weight->zero ? weight->zero[index] : 0;
}

/* `rows` rows of `length` codes, which lie 2^spacing input codes apart. */
typedef struct {
    size_t rows, length;
    int spacing;
    const int16_t *codes;
} mq_lookup;

static inline int32_t mq_between(int32_t below, int32_t above, int32_t position, int spacing) {
    return below + (int32_t)mq_round((int64_t)(above - below) * (position & ((1 << spacing) - 1)), spacing);
}

static inline int32_t mq_look_up(const int16_t *row, int spacing, int32_t position) {
    const int16_t *entry = row + (position >> spacing);
    return spacing ? mq_between(entry[0], entry[1], position, spacing) : entry[0];
}

/* How to read an array as if it had another shape: `rows` rows, which the outer axes count, of `width` values. */
typedef struct {
    size_t rows, width, step, axes;
    const uint32_t *sizes, *strides; /* of the outer axes, innermost first */
} mq_view;

static inline size_t mq_row_start(const mq_view *view, size_t row) {
    size_t start = 0;
    for (size_t axis = 0; axis < view->axes; row /= view->sizes[axis++])
        start += row % view->sizes[axis] * view->strides[axis];
    return start;
}

/* ---- Moves. They serve codes and category indices alike, so `item` is the size of one in bytes. ---- */

/* For slices and concatenation. */
static inline void mq_copy_rows(void *out, size_t out_stride, const void *x, size_t x_stride, size_t rows,
                                size_t width, size_t item) {
    for (size_t row = 0; row < rows; row++)
        memcpy((char *)out + row * out_stride * item, (const char *)x + row * x_stride * item, width * item);
}

static inline void mq_transpose(const mq_view *view, const void *x, void *out, size_t item) {
    for (size_t row = 0; row < view->rows; row++)
        mq_copy_rows((char *)out + row * view->width * item, 1, (const char *)x + mq_row_start(view, row) * item,
                     view->step, view->width, 1, item);
}

/* For codes only. The input is (stacks, size, width), and the result (stacks, count, width). */
typedef struct {
    size_t stacks, size, width, count;
    const int32_t *indices; /* -1 gives `zero` */
    int16_t zero;
} mq_take_layer;

static inline void mq_take(const mq_take_layer *layer, const int16_t *x, int16_t *out) {
    const size_t width = layer->width;
    for (size_t stack = 0; stack < layer->stacks; stack++, x += layer->size * width)
        for (size_t at = 0; at < layer->count; at++) {
            const int32_t index = layer->indices[at];
            for (size_t i = 0; i < width; i++) *out++ = index < 0 ? layer->zero : x[(size_t)index * width + i];
        }
}

/* ---- The windows of format version 1, whose images are (channels, height, width) ---- */

typedef struct {
    size_t count; /* of windows */
    int32_t size, kernel, stride, padding; /* the padding before the first pixel */
    int32_t dilation;                      /* which mq_source leaves to its caller */
} mq_axis;

typedef struct {
    size_t stacks, channels;
    mq_axis down, across;
    int edge; /* whether the padding repeats the nearest pixel. Otherwise it is `zero` */
    int16_t zero;
} mq_patches_layer;

/* The index that a place in a window reads along one axis, or -1 for `zero`. */
static inline int64_t mq_source(const mq_axis *axis, size_t window, int32_t place, int edge) {
    const int64_t index = (int64_t)window * axis->stride - axis->padding + place;
    if (index >= 0 && index < axis->size) return index;
    return !edge ? -1 : index < 0 ? 0 : axis->size - 1;
}

/* Lay each window out as a row, channel after channel. A convolution is a linear layer on these rows. */
static inline void mq_patches(const mq_patches_layer *layer, const int16_t *x, int16_t *out) {
    const mq_axis *down = &layer->down, *across = &layer->across;
    const size_t pixels = (size_t)down->size * (size_t)across->size;
    for (size_t stack = 0; stack < layer->stacks; stack++, x += layer->channels * pixels)
        for (size_t window = 0; window < down->count * across->count; window++)
            for (size_t channel = 0; channel < layer->channels; channel++)
                for (int32_t i = 0; i < down->kernel; i++) {
                    const int16_t *image = x + channel * pixels;
                    const int64_t row = mq_source(down, window / across->count, i, layer->edge);
                    for (int32_t j = 0; j < across->kernel; j++) {
                        const int64_t column = mq_source(across, window % across->count, j, layer->edge);
                        *out++ = row < 0 || column < 0 ? layer->zero : image[row * across->size + column];
                    }
                }
}

static inline void mq_row_max(const int16_t *x, int16_t *out, size_t rows, size_t width) {
    for (size_t row = 0; row < rows; row++, x += width) {
        out[row] = x[0];
        for (size_t i = 1; i < width; i++) out[row] = x[i] > out[row] ? x[i] : out[row];
    }
}

/* ---- Sums of products ---- */

typedef struct {
    size_t rows, groups, outputs; /* `rows` of each group */
    int narrow;
    const mq_grid *x, *out;
    mq_weight weight;
    const int32_t *bias, *multiplier;
    const uint8_t *shift;
} mq_linear_layer;

static inline void mq_linear(const mq_linear_layer *layer, const int16_t *x, int16_t *out, int16_t *scratch) {
    const size_t inputs = layer->weight.width, groups = layer->groups, outputs = layer->outputs;
    for (size_t group = 0; group < groups; group++) {
        const int32_t x_zero = mq_range_of(layer->x, group).zero;
        const mq_range range = mq_range_of(layer->out, group);
        for (size_t output = 0; output < outputs; output++) {
            const size_t channel = group * outputs + output;
            const int32_t weight_zero = mq_weight_row(&layer->weight, channel, scratch);
            const int64_t bias = layer->bias ? layer->bias[channel] : 0, multiplier = layer->multiplier[channel];
            const int shift = layer->shift[channel];
            for (size_t row = group; row < layer->rows * groups; row += groups) {
                const int64_t total = mq_dot(x + row * inputs, x_zero, scratch, weight_zero, inputs, layer->narrow);
                out[row * outputs + output] = mq_place((total + bias) * multiplier, shift, range);
            }
        }
    }
}

typedef struct {
    size_t rows, columns;
    const int32_t *sizes; /* the count of categories in each column */
    const mq_grid *out;
    mq_weight weight;
    const int32_t *multiplier;
    const uint8_t *shift;
} mq_embedding_layer;

/* Gives 0 at an index that is out of range, without reading its row. */
static inline int mq_embedding(const mq_embedding_layer *layer, const int32_t *indices, int16_t *out) {
    const mq_range range = mq_range_of(layer->out, 0);
    for (size_t row = 0; row < layer->rows; row++) {
        for (size_t column = 0, first = 0; column < layer->columns; first += (size_t)layer->sizes[column++]) {
            const int32_t index = *indices++;
            if (index < 0 || index >= layer->sizes[column]) return 0;
            const size_t entry = first + (size_t)index;
            const int64_t zero = mq_weight_row(&layer->weight, entry, out);
            for (size_t i = 0; i < layer->weight.width; i++, out++)
                *out = mq_place((*out - zero) * layer->multiplier[entry], layer->shift[entry], range);
        }
    }
    return 1;
}

typedef struct {
    size_t rows, terms, width;
    const mq_grid *weights, *values, *out;
    const int32_t *multiplier;
    int shift;
} mq_weighted_sum_layer;

static inline void mq_weighted_sum(const mq_weighted_sum_layer *layer, const int16_t *weights, const int16_t *values,
                                   int16_t *out, int64_t *totals) {
    const size_t width = layer->width;
    const mq_range range = mq_range_of(layer->out, 0);
    for (size_t row = 0; row < layer->rows; row++) {
        memset(totals, 0, width * sizeof *totals);
        for (size_t term = 0; term < layer->terms; term++, values += width) {
            const int64_t weight = ((int64_t)*weights++ - layer->weights->zero[0]) * layer->multiplier[term];
            const int32_t zero = mq_range_of(layer->values, term).zero;
            for (size_t i = 0; i < width; i++) totals[i] += weight * (values[i] - zero);
        }
        for (size_t i = 0; i < width; i++) *out++ = mq_place(totals[i], layer->shift, range);
    }
}

/* For a product of (stacks, rows, terms) and (stacks, terms, width), and for a sum over the terms of the latter. */
typedef struct {
    size_t stacks, rows, terms, width;
    const mq_grid *a, *b, *out;
    int32_t multiplier;
    int shift;
} mq_matmul_layer;

static inline void mq_matmul(const mq_matmul_layer *layer, const int16_t *a, const int16_t *b, int16_t *out) {
    const size_t terms = layer->terms, width = layer->width;
    const int64_t a_zero = layer->a->zero[0], b_zero = layer->b->zero[0];
    const mq_range range = mq_range_of(layer->out, 0);
    for (size_t stack = 0; stack < layer->stacks; stack++, b += terms * width)
        for (size_t row = 0; row < layer->rows; row++, a += terms)
            for (size_t i = 0; i < width; i++) {
                int64_t total = 0;
                for (size_t term = 0; term < terms; term++) total += (a[term] - a_zero) * (b[term * width + i] - b_zero);
                *out++ = mq_place(total * layer->multiplier, layer->shift, range);
            }
}

static inline void mq_sum(const mq_matmul_layer *layer, const int16_t *b, int16_t *out) {
    const size_t terms = layer->terms, width = layer->width;
    const int64_t zero = layer->b->zero[0];
    const mq_range range = mq_range_of(layer->out, 0);
    for (size_t stack = 0; stack < layer->stacks; stack++, b += terms * width)
        for (size_t i = 0; i < width; i++) {
            int64_t total = 0;
            for (size_t term = 0; term < terms; term++) total += b[term * width + i] - zero;
            *out++ = mq_place(total * layer->multiplier, layer->shift, range);
        }
}

/* ---- Convolution and pooling, whose images are (height, width, channels). No window is ever laid out. ---- */

typedef struct {
    size_t stacks, channels;
    mq_axis down, across;
} mq_windows;

static inline size_t mq_window_count(const mq_windows *windows) {
    return windows->stacks * windows->down.count * windows->across.count;
}

static inline size_t mq_tap_count(const mq_windows *windows) {
    return (size_t)windows->down.kernel * (size_t)windows->across.kernel;
}

/* The channels of the pixel that a tap of a window reads, or NULL for padding. Both count in row-major order. */
static inline const int16_t *mq_pixel(const mq_windows *windows, const int16_t *x, size_t window, size_t tap) {
    const mq_axis *down = &windows->down, *across = &windows->across;
    const size_t line = window / across->count, stack = line / down->count;
    const int64_t row = mq_source(down, line % down->count, (int32_t)tap / across->kernel * down->dilation, 0);
    const int64_t column = mq_source(across, window % across->count, (int32_t)tap % across->kernel * across->dilation, 0);
    if (row < 0 || column < 0) return NULL;
    return x + ((stack * (size_t)down->size + (size_t)row) * (size_t)across->size + (size_t)column) * windows->channels;
}

typedef struct {
    mq_windows windows;
    mq_linear_layer linear; /* on each window. A row of its weight is (taps, channels of a group) */
} mq_conv_layer;

static inline void mq_conv(const mq_conv_layer *layer, const int16_t *x, int16_t *out, int16_t *scratch) {
    const mq_linear_layer *linear = &layer->linear;
    const size_t taps = mq_tap_count(&layer->windows), inputs = layer->windows.channels / linear->groups;
    const size_t channels = linear->groups * linear->outputs;
    const int32_t x_zero = linear->x->zero[0];
    const mq_range range = mq_range_of(linear->out, 0);
    for (size_t channel = 0; channel < channels; channel++) {
        const int16_t *group = x + channel / linear->outputs * inputs;
        const int32_t weight_zero = mq_weight_row(&linear->weight, channel, scratch);
        for (size_t window = 0; window < linear->rows; window++) {
            int64_t total = linear->bias ? linear->bias[channel] : 0;
            for (size_t tap = 0; tap < taps; tap++) {
                const int16_t *pixel = mq_pixel(&layer->windows, group, window, tap);
                if (pixel) total += mq_dot(pixel, x_zero, scratch + tap * inputs, weight_zero, inputs, linear->narrow);
            }
            out[window * channels + channel] = mq_place(total * linear->multiplier[channel], linear->shift[channel], range);
        }
    }
}

static inline void mq_max_pool(const mq_windows *windows, const int16_t *x, int16_t *out) {
    const size_t channels = windows->channels;
    for (size_t window = 0; window < mq_window_count(windows); window++, out += channels) {
        for (size_t i = 0; i < channels; i++) out[i] = INT16_MIN;
        for (size_t tap = 0; tap < mq_tap_count(windows); tap++) {
            const int16_t *pixel = mq_pixel(windows, x, window, tap);
            for (size_t i = 0; pixel && i < channels; i++) out[i] = pixel[i] > out[i] ? pixel[i] : out[i];
        }
    }
}

typedef struct {
    mq_windows windows;
    const mq_grid *x, *out;
    size_t multipliers; /* 1, or the count of one image's windows */
    const int32_t *multiplier;
    int shift;
} mq_avg_pool_layer;

static inline void mq_avg_pool(const mq_avg_pool_layer *layer, const int16_t *x, int16_t *out) {
    const mq_windows *windows = &layer->windows;
    const int64_t zero = layer->x->zero[0];
    const mq_range range = mq_range_of(layer->out, 0);
    for (size_t window = 0; window < mq_window_count(windows); window++)
        for (size_t i = 0; i < windows->channels; i++) {
            int64_t total = 0;
            for (size_t tap = 0; tap < mq_tap_count(windows); tap++) {
                const int16_t *pixel = mq_pixel(windows, x, window, tap);
                if (pixel) total += pixel[i] - zero;
            }
            *out++ = mq_place(total * layer->multiplier[window % layer->multipliers], layer->shift, range);
        }
}

/* ---- Value by value. `out` may be the first input. ---- */

typedef struct {
    size_t groups;
    const mq_grid *a, *b, *out;
    mq_view a_view, b_view;
    const int32_t *multiplier; /* for each group; to add, a's and then b's */
    const uint8_t *shift;
} mq_pair_layer;

/* A change of grid is a sum whose second multiplier is 0. */
static inline void mq_add(const mq_pair_layer *layer, const int16_t *a, const int16_t *b, int16_t *out) {
    const size_t width = layer->a_view.width, a_step = layer->a_view.step, b_step = layer->b_view.step;
    for (size_t row = 0; row < layer->a_view.rows; row++, out += width) {
        const size_t group = row % layer->groups;
        const int16_t *a_row = a + mq_row_start(&layer->a_view, row), *b_row = b + mq_row_start(&layer->b_view, row);
        const int64_t a_factor = layer->multiplier[group], b_factor = layer->multiplier[layer->groups + group];
        const int32_t a_zero = mq_range_of(layer->a, row).zero, b_zero = mq_range_of(layer->b, row).zero;
        const mq_range range = mq_range_of(layer->out, row);
        const int shift = layer->shift[group];
        for (size_t i = 0; i < width; i++) {
            const int64_t total = (a_row[i * a_step] - a_zero) * a_factor + (b_row[i * b_step] - b_zero) * b_factor;
            out[i] = mq_place(total, shift, range);
        }
    }
}

static inline void mq_multiply(const mq_pair_layer *layer, const int16_t *a, const int16_t *b, int16_t *out) {
    const size_t width = layer->a_view.width, a_step = layer->a_view.step, b_step = layer->b_view.step;
    for (size_t row = 0; row < layer->a_view.rows; row++, out += width) {
        const int16_t *a_row = a + mq_row_start(&layer->a_view, row), *b_row = b + mq_row_start(&layer->b_view, row);
        const int64_t factor = layer->multiplier[row % layer->groups];
        const int32_t a_zero = mq_range_of(layer->a, row).zero, b_zero = mq_range_of(layer->b, row).zero;
        const mq_range range = mq_range_of(layer->out, row);
        const int shift = layer->shift[row % layer->groups];
        for (size_t i = 0; i < width; i++)
            out[i] = mq_place(factor * (a_row[i * a_step] - a_zero) * (b_row[i * b_step] - b_zero), shift, range);
    }
}

/* The quotient is cut towards zero before it is rounded. A divisor of zero counts as one step. */
static inline void mq_divide(const mq_pair_layer *layer, const int16_t *a, const int16_t *b, int16_t *out) {
    const size_t width = layer->a_view.width, a_step = layer->a_view.step, b_step = layer->b_view.step;
    for (size_t row = 0; row < layer->a_view.rows; row++, out += width) {
        const int16_t *a_row = a + mq_row_start(&layer->a_view, row), *b_row = b + mq_row_start(&layer->b_view, row);
        const int64_t factor = layer->multiplier[row % layer->groups];
        const int32_t a_zero = mq_range_of(layer->a, row).zero, b_zero = mq_range_of(layer->b, row).zero;
        const mq_range range = mq_range_of(layer->out, row);
        const int shift = layer->shift[row % layer->groups];
        for (size_t i = 0; i < width; i++) {
            const int32_t divisor = b_row[i * b_step] - b_zero;
            out[i] = mq_place(factor * (a_row[i * a_step] - a_zero) / (divisor ? divisor : 1), shift, range);
        }
    }
}

typedef struct {
    size_t rows, width;
    int32_t qmin; /* of the input */
    mq_lookup table;
} mq_table_layer;

static inline void mq_table(const mq_table_layer *layer, const int16_t *x, int16_t *out) {
    for (size_t row = 0; row < layer->rows; row++) {
        const int16_t *entries = layer->table.codes + row % layer->table.rows * layer->table.length;
        for (size_t i = 0; i < layer->width; i++)
            *out++ = (int16_t)mq_look_up(entries, layer->table.spacing, *x++ - layer->qmin);
    }
}

#endif
