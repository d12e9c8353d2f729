/* The integer ops that need a root, an exponential or a recurrence: layer norm, softmax, attention, LSTM and GRU. */
#ifndef MINQAT_LAYERS_H
#define MINQAT_LAYERS_H

#include "minqat_ops.h"

/* ---- Layer norm ---- */

/* floor(sqrt(value)), a bit at a time. */
static inline int64_t mq_root(int64_t value) {
    int64_t root = 0;
    for (int64_t bit = (int64_t)1 << 62; bit; bit >>= 2) {
        const int64_t trial = root + bit, fits = value >= trial;
        value -= fits * trial;
        root = (root >> 1) + fits * bit;
    }
    return root;
}

typedef struct {
    size_t rows, width, gain_rows, epsilons;
    int precision;
    const mq_grid *out;
    const int16_t *gain;
    const int32_t *bias, *multiplier;
    const int64_t *epsilon;
    const uint8_t *shift;
} mq_layer_norm_layer;

static inline void mq_layer_norm(const mq_layer_norm_layer *layer, const int16_t *x, int16_t *out) {
    const size_t width = layer->width;
    for (size_t row = 0; row < layer->rows; row++, x += width, out += width) {
        int64_t total = 0, squares = 0;
        for (size_t i = 0; i < width; i++) {
            total += x[i];
            squares += (int32_t)x[i] * x[i];
        }
        const int64_t variance = (int64_t)width * squares - total * total;
        const int64_t root = mq_root((variance << 2 * layer->precision) + layer->epsilon[row % layer->epsilons]);
        const int64_t inverse = ((int64_t)1 << (46 + layer->precision)) / root;
        const size_t first = row % layer->gain_rows * width, group = row % (size_t)layer->out->groups;
        const int64_t multiplier = layer->multiplier[group];
        const int shift = layer->shift[group];
        const mq_range range = mq_range_of(layer->out, row);
        for (size_t i = 0; i < width; i++) {
            const int64_t normalised = mq_round(((int64_t)width * x[i] - total) * inverse, 30); /* 16 fraction bits */
            const int64_t affine = normalised * layer->gain[first + i] + (int64_t)layer->bias[first + i] * 64;
            out[i] = mq_place(affine * multiplier, shift, range);
        }
    }
}

/* ---- Softmax and attention ---- */

typedef struct {
    int32_t multiplier;
    int shift;
    const int32_t *table; /* 2^(24 - i / 256) for i from 0 to 256 */
} mq_exponential;

/* Replace scores with their softmax in Q0.15. */
static inline void mq_probabilities(const mq_exponential *exponential, int64_t *scores, size_t count) {
    int64_t peak = scores[0], total = 0;
    for (size_t i = 1; i < count; i++) peak = scores[i] > peak ? scores[i] : peak;
    for (size_t i = 0; i < count; i++) {
        const int64_t exponent = mq_round((peak - scores[i]) * exponential->multiplier, exponential->shift);
        const int32_t fraction = (int32_t)(exponent & 65535), *entry = exponential->table + (fraction >> 8);
        scores[i] = mq_between(entry[0], entry[1], fraction, 8) >> (exponent >> 16 < 31 ? exponent >> 16 : 31);
        total += scores[i];
    }
    const int64_t reciprocal = ((int64_t)1 << 55) / total;
    const mq_range q15 = {0, 0, 32767};
    for (size_t i = 0; i < count; i++) scores[i] = mq_place(scores[i] * reciprocal, 40, q15);
}

typedef struct {
    size_t rows, width;
    mq_exponential exponential;
    const mq_grid *mask; /* this and the rest only with a mask */
    mq_view mask_view;
    int32_t threshold;
} mq_softmax_layer;

static inline void mq_softmax(const mq_softmax_layer *layer, const int16_t *x, int16_t *out, int64_t *scores) {
    for (size_t row = 0; row < layer->rows; row++) {
        for (size_t i = 0; i < layer->width; i++) scores[i] = *x++;
        mq_probabilities(&layer->exponential, scores, layer->width);
        for (size_t i = 0; i < layer->width; i++) *out++ = (int16_t)scores[i];
    }
}

/* A score is hidden where its mask is more than `threshold` steps from zero. */
static inline void mq_masked_softmax(const mq_softmax_layer *layer, const int16_t *x, const int16_t *mask, int16_t *out,
                                     int64_t *scores) {
    for (size_t row = 0; row < layer->rows; row++) {
        const int16_t *flags = mask + mq_row_start(&layer->mask_view, row);
        for (size_t i = 0; i < layer->width; i++, x++) {
            const int32_t steps = (int32_t)flags[i * layer->mask_view.step] - layer->mask->zero[0];
            scores[i] = steps > layer->threshold || -steps > layer->threshold ? -((int32_t)1 << 30) : *x;
        }
        mq_probabilities(&layer->exponential, scores, layer->width);
        for (size_t i = 0; i < layer->width; i++) *out++ = (int16_t)scores[i];
    }
}

typedef struct {
    size_t stacks, queries, keys, heads, depth, value_width; /* `depth` is the width of one head's key */
    int causal, shared_value, narrow;
    const mq_grid *query, *key, *value, *out;
    mq_exponential exponential;
    int32_t multiplier;
    int shift;
} mq_attention_layer;

static inline void mq_attention(const mq_attention_layer *layer, const int16_t *query, const int16_t *key,
                                const int16_t *value, int16_t *out, int64_t *scratch) {
    const size_t keys = layer->keys, depth = layer->depth, width = layer->heads * depth;
    const size_t value_width = layer->value_width, part = value_width / (layer->shared_value ? 1 : layer->heads);
    const int32_t query_zero = layer->query->zero[0], key_zero = layer->key->zero[0];
    const int64_t value_zero = layer->value->zero[0];
    const mq_range range = mq_range_of(layer->out, 0);
    int64_t *scores = scratch, *mixed = scratch + keys;
    for (size_t stack = 0; stack < layer->stacks; stack++, key += keys * width, value += keys * value_width)
        for (size_t step = 0; step < layer->queries; step++) {
            const size_t seen = layer->causal ? keys - layer->queries + step + 1 : keys;
            memset(mixed, 0, value_width * sizeof *mixed);
            for (size_t head = 0; head < layer->heads; head++, query += depth) {
                const size_t first = layer->shared_value ? 0 : head * part;
                for (size_t k = 0; k < seen; k++)
                    scores[k] = mq_dot(query, query_zero, key + k * width + head * depth, key_zero, depth, layer->narrow);
                mq_probabilities(&layer->exponential, scores, seen);
                for (size_t k = 0; k < seen; k++) {
                    const int64_t probability = scores[k];
                    for (size_t i = first; i < first + part; i++)
                        mixed[i] += probability * (value[k * value_width + i] - value_zero);
                }
            }
            for (size_t i = 0; i < value_width; i++) *out++ = mq_place(mixed[i] * layer->multiplier, layer->shift, range);
        }
}

/* ---- LSTM ---- */

/* Of each pair, the first serves the first step, whose state arrives on grids of its own. */
typedef struct {
    size_t stacks, steps;
    int narrow;
    const mq_grid *projected, *first_hidden, *first_cell, *hidden, *cell;
    mq_weight weight;
    const int32_t *recurrent_multiplier; /* a pair of rows */
    int32_t from_input, kept_first, kept, from_candidate, to_tanh, to_hidden;
    int gate_shift, cell_shift, tanh_shift, hidden_shift;
    mq_lookup sigmoid_table, tanh_table;
} mq_lstm_layer;

/* Round a total to Q3.12, and give its sigmoid or tanh in Q0.15. */
static inline int16_t mq_squash(const mq_lookup *table, int64_t total, int shift) {
    const mq_range q12 = {0, -32768, 32767};
    return (int16_t)mq_look_up(table->codes, table->spacing, (int32_t)mq_place(total, shift, q12) + 32768);
}

/* One step. `hidden` and `cell` are the state before it, and NULL stands for zeros. `cell` may be `new_cell`. */
static inline void mq_lstm_step(const mq_lstm_layer *layer, int first, const int16_t *projected, const int16_t *hidden,
                                const int16_t *cell, int16_t *new_hidden, int16_t *new_cell, int16_t *scratch) {
    const size_t width = layer->weight.width;
    const int32_t *recurrent = layer->recurrent_multiplier + (first ? 0 : 4 * width);
    const int32_t hidden_zero = hidden ? (first ? layer->first_hidden : layer->hidden)->zero[0] : 0;
    const int32_t cell_zero = cell ? (first ? layer->first_cell : layer->cell)->zero[0] : 0;
    const mq_range cell_range = mq_range_of(layer->cell, 0), hidden_range = mq_range_of(layer->hidden, 0);
    int16_t *gates = scratch + width;
    for (size_t i = 0; i < 4 * width; i++) {
        int64_t total = ((int64_t)projected[i] - layer->projected->zero[0]) * layer->from_input;
        if (hidden) {
            const int32_t weight_zero = mq_weight_row(&layer->weight, i, scratch);
            total += mq_dot(hidden, hidden_zero, scratch, weight_zero, width, layer->narrow) * recurrent[i];
        }
        const int is_candidate = i >= 2 * width && i < 3 * width;
        gates[i] = mq_squash(is_candidate ? &layer->tanh_table : &layer->sigmoid_table, total, layer->gate_shift);
    }
    for (size_t i = 0; i < width; i++) {
        const int64_t input_gate = gates[i], forget_gate = gates[width + i];
        const int64_t candidate = gates[2 * width + i], output_gate = gates[3 * width + i];
        const int64_t kept = cell ? forget_gate * (cell[i] - cell_zero) * (first ? layer->kept_first : layer->kept) : 0;
        new_cell[i] = mq_place(kept + input_gate * candidate * layer->from_candidate, layer->cell_shift, cell_range);
        const int64_t centred = new_cell[i] - cell_range.zero;
        const int64_t squashed = mq_squash(&layer->tanh_table, centred * layer->to_tanh, layer->tanh_shift);
        new_hidden[i] = mq_place(output_gate * squashed * layer->to_hidden, layer->hidden_shift, hidden_range);
    }
}

static inline void mq_lstm(const mq_lstm_layer *layer, const int16_t *projected, const int16_t *hidden,
                           const int16_t *cell, int16_t *hiddens, int16_t *last_cell, int16_t *scratch) {
    const size_t width = layer->weight.width;
    for (size_t stack = 0; stack < layer->stacks; stack++, last_cell += width) {
        const int16_t *h = hidden ? hidden + stack * width : NULL, *c = cell ? cell + stack * width : NULL;
        for (size_t step = 0; step < layer->steps; step++, projected += 4 * width, hiddens += width) {
            mq_lstm_step(layer, step == 0, projected, h, c, hiddens, last_cell, scratch);
            h = hiddens;
            c = last_cell;
        }
    }
}

/* ---- GRU ---- */

/* Pairs are as in the LSTM. The gates are in the order reset, update, candidate. */
typedef struct {
    size_t stacks, steps;
    int narrow;
    const mq_grid *projected, *first_hidden, *hidden;
    mq_weight weight;
    const int32_t *recurrent_multiplier; /* a pair of rows */
    const int32_t *bias;                 /* the candidate's recurrent one, in Q3.12 */
    int32_t from_input, kept_first, kept, from_candidate;
    int gate_shift, hidden_shift;
    mq_lookup sigmoid_table, tanh_table;
} mq_gru_layer;

/* One step. `hidden` is the state before it, and NULL stands for zeros. */
static inline void mq_gru_step(const mq_gru_layer *layer, int first, const int16_t *projected, const int16_t *hidden,
                               int16_t *new_hidden, int16_t *scratch) {
    const size_t width = layer->weight.width;
    const int32_t *multiplier = layer->recurrent_multiplier + (first ? 0 : 3 * width);
    const int32_t hidden_zero = hidden ? (first ? layer->first_hidden : layer->hidden)->zero[0] : 0;
    const int64_t limit = (int64_t)1 << 30;
    const int shift = layer->gate_shift;
    for (size_t i = 0; i < width; i++) {
        int64_t given[3], recurrent[3] = {0, 0, 0};
        for (size_t gate = 0, row = i; gate < 3; gate++, row += width) {
            given[gate] = ((int64_t)projected[row] - layer->projected->zero[0]) * layer->from_input;
            if (hidden) {
                const int32_t weight_zero = mq_weight_row(&layer->weight, row, scratch);
                recurrent[gate] = mq_dot(hidden, hidden_zero, scratch, weight_zero, width, layer->narrow) * multiplier[row];
            }
        }
        const int64_t reset = mq_squash(&layer->sigmoid_table, given[0] + recurrent[0], shift);
        const int64_t update = mq_squash(&layer->sigmoid_table, given[1] + recurrent[1], shift);
        int64_t carried = mq_round(recurrent[2], shift) + layer->bias[i];
        carried = carried < -limit ? -limit : carried > limit ? limit : carried;
        const int64_t entering = mq_round(given[2], shift) + mq_round(reset * carried, 15);
        const int64_t renewed = (32768 - update) * mq_squash(&layer->tanh_table, entering, 0) * layer->from_candidate;
        const int64_t kept = hidden ? update * (hidden[i] - hidden_zero) * (first ? layer->kept_first : layer->kept) : 0;
        new_hidden[i] = mq_place(kept + renewed, layer->hidden_shift, mq_range_of(layer->hidden, 0));
    }
}

static inline void mq_gru(const mq_gru_layer *layer, const int16_t *projected, const int16_t *hidden, int16_t *hiddens,
                          int16_t *scratch) {
    const size_t width = layer->weight.width;
    for (size_t stack = 0; stack < layer->stacks; stack++) {
        const int16_t *h = hidden ? hidden + stack * width : NULL;
        for (size_t step = 0; step < layer->steps; step++, projected += 3 * width, hiddens += width) {
            mq_gru_step(layer, step == 0, projected, h, hiddens, scratch);
            h = hiddens;
        }
    }
}

#endif
