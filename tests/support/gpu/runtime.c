/* Runs one kernel, whose translated instructions are in "kernel.inc".
 *
 * A GPU thread is a call of resume() that returns at each barrier, shuffle or matrix product, and goes on from there
 * when it is called again. A warp runs as far as it can before the next one starts, in either order, so a missing
 * barrier gives a wrong result. Every access is checked for range and alignment.
 */
#include <fenv.h>
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64; typedef unsigned __int128 u128;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64; typedef __int128 s128;
typedef float f32; typedef double f64;

enum { WARP = 32, MAX_THREADS = 1024, MAX_SHARED = 256 << 10 };
enum State { RUNNING, FINISHED, AT_BARRIER, AT_SHUFFLE, AT_PRODUCT, FAULTED };
enum Error { PART_OF_A_WARP = -1, DIFFERENT_BARRIERS = -2 }; /* a positive error is the line of a bad access */

typedef struct { u64 start, stop; } Range;
typedef struct {
    u64 registers[REGISTERS];
    int line; /* where it stopped */
    enum State state;
} Thread;

static Thread threads[MAX_THREADS];
static _Alignas(16) u8 shared[MAX_SHARED];
static u32 offered[WARP], shuffled[WARP];
static const u64 *parameters;
static const Range *allocations; /* sorted */
static u64 allocation_count, shared_bytes, block;

static inline f32 to_f32(u32 bits) { f32 value; memcpy(&value, &bits, 4); return value; }
static inline f64 to_f64(u64 bits) { f64 value; memcpy(&value, &bits, 8); return value; }
static inline u32 bits_of_f32(f32 value) { u32 bits; memcpy(&bits, &value, 4); return bits; }
static inline u64 bits_of_f64(f64 value) { u64 bits; memcpy(&bits, &value, 8); return bits; }

static f32 fma_down(f32 a, f32 b, f32 c) {
    volatile f32 first = a, result; /* keeps the arithmetic between the two changes of mode */
    fesetround(FE_DOWNWARD);
    result = fmaf(first, b, c);
    fesetround(FE_TONEAREST);
    return result;
}

static inline u64 low_bits(u32 count) { return count >= 64 ? ~0ull : (1ull << count) - 1; }

/* prmt: each nibble of the selector picks one of eight bytes, and its top bit asks for that byte's sign alone. */
static inline u32 permuted(u32 low, u32 high, u32 selector) {
    u32 result = 0;
    for (int i = 0; i < 4; i++, selector >>= 4) {
        s8 byte = ((u64)high << 32 | low) >> 8 * (selector & 7);
        result |= (u32)(u8)(selector & 8 ? byte >> 7 : byte) << 8 * i;
    }
    return result;
}

/* mma.m8n8k16 on s8: D = A B + C, with whole matrices. Lanes hold the elements that the PTX ISA gives them under
 * "Matrix Fragments for mma.m8n8k16", where a group is four lanes. */
static s8 matrix_a[8][16], matrix_b[16][8];
static u32 matrix_c[8][8], matrix_d[8][8];

static __attribute__((noinline)) void offer_fragments(u32 lane, u32 a, u32 b, u32 c0, u32 c1) {
    u32 group = lane >> 2, in_group = lane % 4;
    for (int i = 0; i < 4; i++) {
        matrix_a[group][in_group * 4 + i] = a >> 8 * i;
        matrix_b[in_group * 4 + i][group] = b >> 8 * i;
    }
    matrix_c[group][in_group * 2] = c0, matrix_c[group][in_group * 2 + 1] = c1;
}

static void multiply_matrices(void) {
    memcpy(matrix_d, matrix_c, sizeof matrix_d);
    for (int row = 0; row < 8; row++)
        for (int column = 0; column < 8; column++)
            for (int k = 0; k < 16; k++) matrix_d[row][column] += matrix_a[row][k] * matrix_b[k][column];
}

static __attribute__((noinline)) u32 result_fragment(u32 lane, int i) { return matrix_d[lane >> 2][lane % 4 * 2 + i]; }

static void *shared_at(u32 address, u64 size) {
    return address % size == 0 && address + size <= shared_bytes ? shared + address : 0;
}

static void *global_at(u64 address, u64 size) {
    u64 low = 0, high = allocation_count;
    while (high - low > 1) {
        u64 middle = (low + high) / 2;
        if (allocations[middle].start <= address) low = middle; else high = middle;
    }
    int inside = allocations[low].start <= address && address + size <= allocations[low].stop;
    return inside && address % size == 0 ? (void *)address : 0;
}

#define STOP(at, why) { self->line = at; return why; }
#define PAUSE(at, why) STOP(at, why) case at:;

static enum State resume(Thread *self, u32 thread) {
    u64 *restrict r = self->registers;
    u32 lane = thread % WARP;
    switch (self->line) {
    case 0:;
#include "kernel.inc"
    }
    return FINISHED;
}

static inline u64 in_order(u64 index, u64 count, int reversed) { return reversed ? count - 1 - index : index; }

/* Until each of its threads has finished or waits at a barrier. */
static int run_warp(u32 first, int reversed) {
    for (;;) {
        int meeting = 0;
        for (int i = 0; i < WARP; i++) {
            u32 number = first + in_order(i, WARP, reversed);
            Thread *thread = threads + number;
            if (thread->state == RUNNING) thread->state = resume(thread, number);
            if (thread->state == FAULTED) return thread->line;
            meeting += thread->state == AT_SHUFFLE || thread->state == AT_PRODUCT;
        }
        if (!meeting) return 0;
        enum State reason = threads[first].state;
        for (Thread *thread = threads + first; thread < threads + first + WARP; thread++) {
            if (meeting < WARP || thread->line != threads[first].line) return PART_OF_A_WARP;
            thread->state = RUNNING;
        }
        if (reason == AT_PRODUCT) multiply_matrices(); else memcpy(shuffled, offered, sizeof shuffled);
    }
}

static int run_block(u32 size, int reversed) {
    memset(shared, 0xFF, shared_bytes); /* NaN, for whoever reads before writing */
    for (u32 i = 0; i < size; i++) threads[i].line = 0, threads[i].state = RUNNING;
    for (;;) {
        for (u32 i = 0; i < size / WARP; i++) {
            int error = run_warp(WARP * in_order(i, size / WARP, reversed), reversed);
            if (error) return error;
        }
        enum State state = threads[0].state;
        for (u32 i = 0; i < size; i++)
            if (threads[i].state != state || (state == AT_BARRIER && threads[i].line != threads[0].line))
                return DIFFERENT_BARRIERS;
        if (state == FINISHED) return 0;
        for (u32 i = 0; i < size; i++) threads[i].state = RUNNING;
    }
}

int launch(u64 blocks, u64 size, u64 shared_size, const u64 *words, const Range *ranges, u64 count, u64 reversed) {
    parameters = words, allocations = ranges, allocation_count = count, shared_bytes = shared_size;
    for (u64 i = 0; i < blocks; i++) {
        block = in_order(i, blocks, reversed);
        int error = run_block(size, reversed);
        if (error) return error;
    }
    return 0;
}
