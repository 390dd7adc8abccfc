// What translated PTX runs on: registers, memory, and the order in which threads take turns.
#include <fenv.h>
#include <stdint.h>
#include <string.h>
#include <tgmath.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64;
typedef __int128 s128; typedef float f32; typedef double f64;

typedef union {
    u8 u8[8]; u16 u16[4]; u32 u32[2]; u64 u64[1];
    s8 s8[8]; s16 s16[4]; s32 s32[2]; s64 s64[1];
    _Float16 f16[4]; u16 bf16[4]; f32 f32[2]; f64 f64[1];
    void *label;
} Register;

typedef struct {
    u32 id;
    void *resume;
    Register offer;
    Register registers[REGISTERS];
} Thread;

// program.py knows the faults by these numbers.
enum Stop { FINISHED, MISALIGNED, OUTSIDE_SHARED, DIVERGED, FOR_WARP, FOR_BLOCK };

static Thread threads[1024];
static Register offers[32];
static u32 grid[3], block[3], shared_size;
static _Alignas(16) u8 shared[1 << 18];

#define CONSTANT(value) ((Register){.u64 = {value}})
#define LANE (thread->id % 32)
#define WAIT(stop) { __label__ next; thread->resume = &&next; return stop; next:; }
// After this, `offers` holds the value from each thread of the warp.
#define OFFER(value) { thread->offer = CONSTANT(value); WAIT(FOR_WARP); }
#define GLOBAL(address, size) ({ \
    u64 at = address; \
    if (at % size) return MISALIGNED; \
    (void *)at; })
#define SHARED(address, size) ({ \
    u64 offset = (u32)(address); \
    if (offset + size > shared_size) return OUTSIDE_SHARED; \
    GLOBAL((u64)shared + offset, size); })

#include "arithmetic.h"

// Eight threads offer the addresses of a matrix's rows, and each thread holds two of its cells.
static u32 matrix_cell(int matrix, int lane, int part, int transposed) {
    int major = lane / 4, minor = lane % 4 * 2 + part;
    int row = transposed ? minor : major, column = transposed ? major : minor;
    return offers[8 * matrix + row].u32[0] + 2 * column;
}

static enum Stop advance(Thread *thread);

static u64 in_order(u64 i, u64 count, int reverse) { return reverse ? count - 1 - i : i; }

// No thread starts until the one before it has to wait, so a missing barrier gives wrong values.
static enum Stop run_warp(Thread *warp, int reverse) {
    enum Stop stop;
    do {
        for (int i = 0; i < 32; i++) {
            stop = advance(&warp[in_order(i, 32, reverse)]);
            if (stop == MISALIGNED || stop == OUTSIDE_SHARED) return stop;
        }
        for (int i = 0; i < 32; i++) {
            if (warp[i].resume != warp[0].resume) return DIVERGED;
            offers[i] = warp[i].offer;
        }
    } while (stop == FOR_WARP);
    return stop;
}

static enum Stop run_block(int warps, const u64 *arguments, int reverse) {
    memset(shared, 0xff, shared_size);  // Unwritten memory reads as NaN.
    for (int i = 0; i < 32 * warps; i++) {
        threads[i].id = i;
        threads[i].resume = 0;
        memcpy(threads[i].registers, arguments, PARAMETERS * sizeof(u64));
    }
    enum Stop stop;
    do {
        for (int i = 0; i < warps; i++) {
            stop = run_warp(&threads[32 * in_order(i, warps, reverse)], reverse);
            if (stop != FOR_BLOCK && stop != FINISHED) return stop;
        }
        for (int i = 0; i < warps; i++)
            if (threads[32 * i].resume != threads[0].resume) return DIVERGED;
    } while (stop == FOR_BLOCK);
    return stop;
}

enum Stop launch(u32 x, u32 y, u32 z, int warps, u32 shared_bytes, u64 *arguments, int reverse) {
    grid[0] = x, grid[1] = y, grid[2] = z;
    shared_size = shared_bytes;
    u64 count = (u64)x * y * z;
    for (u64 i = 0; i < count; i++) {
        u64 index = in_order(i, count, reverse);
        block[0] = index % x, block[1] = index / x % y, block[2] = index / x / y;
        enum Stop stop = run_block(warps, arguments, reverse);
        if (stop != FINISHED) return stop;
    }
    return FINISHED;
}
