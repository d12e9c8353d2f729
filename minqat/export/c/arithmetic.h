/* The C helpers of a network, as docs/integer-arithmetic.md specifies its ops. An export copies the paragraphs that it
 * uses, so a paragraph holds no empty line, and comes after those that it needs. */

/* Every size is a constant where a helper is called, so that inlining gives each layer code of its own. */
#if defined(__GNUC__) && defined(__OPTIMIZE__)
#define MQ_INLINE static inline __attribute__((always_inline, unused))
#elif defined(__GNUC__)
#define MQ_INLINE static inline __attribute__((unused))
#else
#define MQ_INLINE static inline
#endif

/* Layers use the same memory for different types in turn, so no access may move from one layer into another. */
#ifdef __GNUC__
#define MQ_LAYER static __attribute__((noinline))
#define MQ_FENCE() __asm__ __volatile__("" ::: "memory")
#else
#define MQ_LAYER static
#define MQ_FENCE() ((void)0)
#endif

/* Arm's DSP instructions multiply two pairs of 16-bit numbers at once. NEON does better on the portable code. */
#if defined(__ARM_FEATURE_SIMD32) && defined(__ARM_FEATURE_UNALIGNED) && !defined(__ARM_NEON) && \
    !defined(__ARM_BIG_ENDIAN) && defined(__thumb2__) && (defined(__clang__) || __GNUC__ >= 10) && \
    !defined(MINQAT_PORTABLE)
#include <arm_acle.h>
#define MQ_DSP 1
#else
#define MQ_DSP 0
#endif

/* MQ_UNROLL is for a loop of a few turns. MQ_EACH is for one whose turns are independent, though it may work in place. */
#if defined(__clang__) && defined(__OPTIMIZE__) && MQ_DSP
#define MQ_UNROLL _Pragma("clang loop unroll(enable)")
#define MQ_EACH
#elif defined(__clang__) || !defined(__GNUC__) || __GNUC__ < 8 || defined(__OPTIMIZE_SIZE__)
#define MQ_UNROLL
#define MQ_EACH
#elif MQ_DSP
#define MQ_UNROLL _Pragma("GCC unroll 16")
#define MQ_EACH _Pragma("GCC unroll 4")
#else
#define MQ_UNROLL _Pragma("GCC unroll 16")
#define MQ_EACH _Pragma("GCC ivdep")
#endif

MQ_INLINE int32_t mq_clamp(int32_t value, int32_t low, int32_t high) {
    value = value < low ? low : value;
    return value > high ? high : value;
}

#if MQ_DSP
#define MQ_SATURATE(value, bits) ((int32_t)__ssat(value, bits))
#else
#define MQ_SATURATE(value, bits) mq_clamp(value, -((int32_t)1 << (bits - 1)), ((int32_t)1 << (bits - 1)) - 1)
#endif

/* The one rounding rule: total / 2^shift to the nearest whole number, with ties going up. */
MQ_INLINE int64_t mq_round(int64_t total, int shift) { return (total + (((int64_t)1 << shift) >> 1)) >> shift; }

/* Round a total, and give the code that is so many steps from zero, saturating. */
MQ_INLINE int32_t mq_place(int64_t total, int shift, int32_t zero, int32_t low, int32_t high) {
    const int64_t code = mq_round(total, shift) + zero;
    return (int32_t)(code < low ? low : code > high ? high : code);
}

/* mq_round(total * multiplier, 32) + plus. A multiplier can mostly be scaled so that its shift is 32. */
MQ_INLINE int32_t mq_round_high(int32_t total, int32_t multiplier, int32_t plus) {
#if MQ_DSP
    __asm__("smmlar %0, %1, %2, %3" : "=r"(total) : "r"(total), "r"(multiplier), "r"(plus));
    return total;
#else
    return (int32_t)mq_round((int64_t)total * multiplier, 32) + plus;
#endif
}

/* mq_round(total * multiplier, 32 + shift). The low word of the product cannot change it. */
MQ_INLINE int32_t mq_round_beyond(int32_t total, int32_t multiplier, int shift) {
    const int32_t half = (int32_t)1 << (shift - 1);
#if MQ_DSP
    __asm__("smmla %0, %1, %2, %3" : "=r"(total) : "r"(total), "r"(multiplier), "r"(half));
    return total >> shift;
#else
    return ((int32_t)((int64_t)total * multiplier >> 32) + half) >> shift;
#endif
}

/* The quotient is cut towards zero. A divisor of zero counts as one step. */
MQ_INLINE int64_t mq_quotient(int64_t total, int32_t divisor) { return total / (divisor ? divisor : 1); }

/* Read between two entries of a table, which lie 2^spacing positions apart. */
MQ_INLINE int32_t mq_between(int32_t below, int32_t above, int32_t position, int spacing) {
    const int32_t steps = (int32_t)1 << spacing;
    return below + (((above - below) * (position & (steps - 1)) + (steps >> 1)) >> spacing);
}

MQ_INLINE int32_t mq_look_up(const int16_t *table, int spacing, int32_t position) {
    const int16_t *entry = table + (position >> spacing);
    return spacing ? mq_between(entry[0], entry[1], position, spacing) : entry[0];
}

/* ---- Matrix products. Both sides are widened to 16 bits a few rows at a time, and lengths are multiples of 4. ---- */

/* Where value i of a widened row lies. Widening four bytes with DSP instructions gives the order 0, 2, 1, 3. */
MQ_INLINE size_t mq_at(size_t i) { return MQ_DSP ? (i & ~(size_t)3) | (i >> 1 & 1) | (i << 1 & 2) : i; }

/* The same for row 0 or 1 of a pair of weights, which DSP instructions read in turns of four values. */
MQ_INLINE size_t mq_pair_at(size_t row, size_t i, size_t length) {
    return MQ_DSP ? 2 * (i & ~(size_t)3) + 4 * row + mq_at(i & 3) : row * length + i;
}

#if MQ_DSP
typedef struct {
    int32_t first, second;
} mq_words;
typedef int64_t __attribute__((may_alias, aligned(4))) mq_long;
/* Keeps the compiler from working out each address of an unrolled loop ahead, which it would have to store. */
#define MQ_HIDE(first, second) __asm__ __volatile__("" : "+r"(first), "+r"(second))
/* `at` is a multiple of 4. These stay in the order written, which is one that fits the registers. */
MQ_INLINE mq_words mq_load(const void *at) {
    mq_words words;
    __asm__ __volatile__("ldrd %0, %1, %2" : "=r"(words.first), "=r"(words.second) : "m"(*(const mq_long *)at));
    return words;
}
MQ_INLINE void mq_store(void *at, mq_words words) {
    __asm__ __volatile__("strd %1, %2, %0" : "=m"(*(mq_long *)at) : "r"(words.first), "r"(words.second));
}
MQ_INLINE int32_t mq_word(const void *at) {
    int32_t word;
    __builtin_memcpy(&word, at, 4);
    return word;
}
/* Four bytes as two pairs: the even ones, and then the odd ones. */
MQ_INLINE mq_words mq_spread(int32_t bytes) {
    mq_words words;
    __asm__("sxtb16 %0, %1, ror #8" : "=r"(words.second) : "r"(bytes));
    words.first = __sxtb16(bytes);
    return words;
}
MQ_INLINE int32_t mq_add_four(mq_words x, mq_words weights, int32_t total) {
    total = __smlad(x.second, weights.second, __smlad(x.first, weights.first, total));
    __asm__ __volatile__("" : "+r"(total));
    return total;
}
#endif

MQ_INLINE void mq_widen(int16_t *to, const int8_t *from, size_t count) {
#if MQ_DSP
    MQ_HIDE(to, from);
    MQ_UNROLL for (size_t i = 0; i < count; i += 4) mq_store(to + i, mq_spread(mq_word(from + i)));
#else
    MQ_EACH for (size_t i = 0; i < count; i++) to[i] = from[i];
#endif
}

MQ_INLINE void mq_fill(int16_t *to, int16_t code, size_t count) {
#if MQ_DSP
    const int32_t both = code * 65536 + (uint16_t)code;
    const mq_words four = {both, both};
    MQ_EACH for (size_t i = 0; i < count; i += 4) mq_store(to + i, four);
#else
    for (size_t i = 0; i < count; i++) to[i] = code;
#endif
}

/* Two rows of bytes, which start at a multiple of 4. */
MQ_INLINE void mq_widen_pair(int16_t *pair, const int8_t *rows, size_t length) {
#if MQ_DSP
    MQ_HIDE(pair, rows);
    MQ_UNROLL for (size_t i = 0; i < length / 8 * 8; i += 8) MQ_UNROLL for (size_t row = 0; row < 2; row++) {
        const mq_words eight = mq_load(rows + row * length + i);
        mq_store(pair + 2 * i + 4 * row, mq_spread(eight.first));
        mq_store(pair + 2 * i + 4 * row + 8, mq_spread(eight.second));
    }
    if (length % 8) {
        mq_store(pair + 2 * length - 8, mq_spread(mq_word(rows + length - 4)));
        mq_store(pair + 2 * length - 4, mq_spread(mq_word(rows + 2 * length - 4)));
    }
#else
    mq_widen(pair, rows, 2 * length);
#endif
}

/* The packed codes of 2 to 4 bits from `index` on: at least four if that is a multiple of 4, and otherwise one. */
MQ_INLINE uint32_t mq_packed(const uint8_t *codes, size_t index, unsigned bits) {
    const uint8_t *at = codes + index * bits / 8;
    return ((uint32_t)at[0] | (uint32_t)at[1] << 8) >> (index * bits % 8);
}
MQ_INLINE int32_t mq_unpack(uint32_t packed, unsigned which, unsigned bits) {
    return (int32_t)(packed << (32 - bits - which * bits)) >> (32 - bits);
}

/* Add the products of up to three rows, which lie `step` apart, with a pair of weights: two totals for each row. */
#if MQ_DSP
MQ_INLINE void mq_dot_piece(int32_t *totals, size_t rows, const int16_t *x, size_t step, const int16_t *pair,
                            size_t length) {
    MQ_UNROLL for (size_t i = 0; i < length; i += 4) {
        const mq_words first = mq_load(pair + 2 * i), second = mq_load(pair + 2 * i + 4);
        MQ_UNROLL for (size_t row = 0; row < rows; row++) {
            const mq_words four = mq_load(x + row * step + i);
            totals[2 * row] = mq_add_four(four, first, totals[2 * row]);
            totals[2 * row + 1] = mq_add_four(four, second, totals[2 * row + 1]);
        }
    }
}
#endif
MQ_INLINE void mq_dot(int32_t *totals, size_t rows, const int16_t *x, size_t step, const int16_t *pair, size_t length) {
#if MQ_DSP
    const size_t piece = length % 48 ? 64 : 48;
    const int16_t *const end = x + length / piece * piece;
    MQ_HIDE(x, pair);
    if (length < 2 * piece) {
        mq_dot_piece(totals, rows, x, step, pair, length / piece * piece);
        x += length / piece * piece, pair += 2 * (length / piece * piece);
    } else {
        do {
            mq_dot_piece(totals, rows, x, step, pair, piece);
            x += piece, pair += 2 * piece;
            MQ_HIDE(x, pair);
        } while (x != end);
    }
    mq_dot_piece(totals, rows, x, step, pair, length % piece);
#else
    MQ_UNROLL for (size_t row = 0; row < rows; row++, x += step) {
        int32_t first = 0, second = 0;
        for (size_t i = 0; i < length; i++) {
            first += (int32_t)x[i] * pair[i];
            second += (int32_t)x[i] * pair[length + i];
        }
        totals[2 * row] += first, totals[2 * row + 1] += second;
    }
#endif
}

/* The same for one row whose totals need more than 32 bits. `zeros` are the weights' zero points. */
MQ_INLINE void mq_long_dot(int64_t *totals, const int16_t *x, const int16_t *pair, const int32_t *zeros, size_t length) {
    int64_t first = 0, second = 0, sum = 0;
    for (size_t i = 0; i < length; i++) {
        const int32_t value = x[MQ_DSP ? mq_at(i) : i];
        first += value * pair[mq_pair_at(0, i, length)];
        second += value * pair[mq_pair_at(1, i, length)];
        sum += value;
    }
    totals[0] += first - sum * zeros[0], totals[1] += second - sum * zeros[1];
}

/* One row of bytes with four of weights, where widening would not pay. The rows take turns of 16 weights. */
MQ_INLINE void mq_dot_bytes(int32_t *totals, const int8_t *x, const int8_t *weights, size_t length) {
#if MQ_DSP
    const size_t piece = length % 64 ? length % 32 ? 16 : 32 : 64;
    const int8_t *const end = x + length;
    do {
        MQ_HIDE(x, weights);
        MQ_UNROLL for (size_t i = 0; i < piece; i += 8) {
            const mq_words eight = mq_load(x + i), low = mq_spread(eight.first), high = mq_spread(eight.second);
            MQ_UNROLL for (size_t row = 0; row < 4; row++) {
                const mq_words two = mq_load(weights + i / 16 * 64 + 16 * row + i % 16);
                totals[row] = mq_add_four(low, mq_spread(two.first), totals[row]);
                totals[row] = mq_add_four(high, mq_spread(two.second), totals[row]);
            }
        }
        x += piece, weights += 4 * piece;
    } while (x != end);
#else
    for (size_t start = 0; start < length; start += 16) MQ_UNROLL for (size_t row = 0; row < 4; row++, weights += 16) {
        int32_t total = 0;
        for (size_t i = 0; i < 16; i++) total += (int32_t)x[start + i] * weights[i];
        totals[row] += total;
    }
#endif
}

/* Four channels of a depthwise convolution. Its taps lie `step` apart, and their weights side by side. */
MQ_INLINE void mq_depthwise(int32_t *totals, const int16_t *x, size_t step, const int16_t *weights, size_t taps) {
#if MQ_DSP
    MQ_HIDE(x, weights);
    MQ_UNROLL for (size_t tap = 0; tap < taps; tap++) {
        const mq_words four = mq_load(x + tap * step), by = mq_load(weights + 4 * tap);
        __asm__ __volatile__("smlabb %0, %1, %2, %0" : "+r"(totals[0]) : "r"(four.first), "r"(by.first));
        __asm__ __volatile__("smlabt %0, %1, %2, %0" : "+r"(totals[1]) : "r"(four.second), "r"(by.first));
        __asm__ __volatile__("smlatb %0, %1, %2, %0" : "+r"(totals[2]) : "r"(four.first), "r"(by.second));
        __asm__ __volatile__("smlatt %0, %1, %2, %0" : "+r"(totals[3]) : "r"(four.second), "r"(by.second));
    }
#else
    MQ_UNROLL for (size_t tap = 0; tap < taps; tap++)
        for (size_t i = 0; i < 4; i++) totals[i] += (int32_t)x[tap * step + i] * weights[4 * tap + i];
#endif
}

/* ---- Layer norm, softmax and gates ---- */

/* floor(sqrt(value)), for a value from 1 to 2^62: its leading 16 bits one at a time, and then Newton's method. */
MQ_INLINE int64_t mq_root(int64_t value) {
    int halved = 0;
    for (uint32_t high = (uint32_t)(value >> 32); high; high >>= 2) halved++;
    uint32_t rest = (uint32_t)(value >> 2 * halved), leading = 0;
    for (uint32_t bit = (uint32_t)1 << 30; bit; bit >>= 2) {
        const uint32_t trial = leading + bit;
        leading >>= 1;
        if (rest >= trial) rest -= trial, leading += bit;
    }
    if (!halved) return leading;
    int64_t root = ((int64_t)leading + 1) << halved;
    root = (root + value / root) >> 1; /* from above, and so still not below the root */
    while (root * root > value) root--;
    return root;
}

MQ_INLINE int mq_is_hidden(int32_t steps, int32_t threshold) { return steps > threshold || -steps > threshold; }

/* Replace scores with their softmax in Q0.15. The table holds 2^(24 - i / 256) for i from 0 to 256. */
MQ_INLINE void mq_probabilities(int64_t *scores, size_t count, int32_t multiplier, int shift, const int32_t *table) {
    int64_t peak = scores[0], total = 0;
    for (size_t i = 1; i < count; i++) peak = scores[i] > peak ? scores[i] : peak;
    for (size_t i = 0; i < count; i++) {
        const int64_t exponent = mq_round((peak - scores[i]) * multiplier, shift);
        const int32_t fraction = (int32_t)(exponent & 65535), *entry = table + (fraction >> 8);
        scores[i] = exponent >> 16 > 30 ? 0 : mq_between(entry[0], entry[1], fraction, 8) >> (int)(exponent >> 16);
        total += scores[i];
    }
    const uint64_t reciprocal = (uint64_t)(((int64_t)1 << 55) / total);
    for (size_t i = 0; i < count; i++)
        scores[i] = mq_clamp((int32_t)mq_round((int64_t)((uint32_t)scores[i] * reciprocal), 40), 0, 32767);
}

/* Round a total to Q3.12, and give its sigmoid or tanh in Q0.15. */
MQ_INLINE int32_t mq_squash(const int16_t *table, int spacing, int64_t total, int shift) {
    return mq_look_up(table, spacing, mq_place(total, shift, 32768, 0, 65535));
}
