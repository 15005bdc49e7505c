/* Y[M, N] = W[M, K] X[N, K]^T, exact in int32, for structured-sparse weights q = 4 hi + lo of 6 bits.
 *
 * The weights are packed in the order of the instruction's fragments, so each lane reads its own straight from global
 * memory. The activations go through shared memory, where they are put into the form that the instruction takes.
 *
 * BITS, PASSES   8 and 2: a pass of 4 hi and one of lo.  4 and 2: a pass of hi and one of lo, summed apart.
 *                8 and 1: q is put together in registers, for one pass.
 * PAIRED         the pattern is 4:8. For the 8-bit instruction, the even and the odd columns are then each 2:4.
 */
#include <stdint.h>

#define INLINE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

enum {
    THREADS = 32 * ROW_WARPS * COLUMN_WARPS,
    DOWN = WARP_ROWS / 16,     /* a warp's tiles */
    ACROSS = WARP_COLUMNS / 8,
    COLUMNS = COLUMN_WARPS * WARP_COLUMNS,
    ROW_TILES = (M + 15) / 16,
    TURNS = (K + 127) / 128,
    STEPS = BITS / 4,          /* instructions along the 128 columns of a turn */
    PITCH = 64 * STEPS + 16,   /* the gap keeps ldmatrix free of bank conflicts */
    PIECES = (8 * COLUMNS + THREADS - 1) / THREADS, /* of 16 activations, for each thread in a turn */
};

struct weights { uint32_t hi[4], lo[2], places[2]; };
struct operand { uint32_t hi[4], lo[4], places; };
struct sums { int hi[4], lo[4]; }; /* 8-bit passes use only `lo` */

#define SPARSE(shape, a_type, c, a, b, places)                                                              \
    asm volatile("mma.sp::ordered_metadata.sync.aligned." shape ".row.col.s32." a_type "." X_TYPE ".s32 "   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, 0;"        \
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                           \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(b[2]), "r"(b[3]), "r"(places))

INLINE operand decoded(const weights &w, int step) {
    operand a;
    a.places = w.places[PAIRED ? 0 : step];
    UNROLLED for (int r = 0; r < 4; r++) {
        const uint32_t lo = w.lo[r / 2] >> r % 2 * 2;
        if (BITS == 4) {
            a.hi[r] = w.hi[r], a.lo[r] = lo & 0x33333333;
        } else {
            const uint32_t hi = w.hi[r] >> 4 * step;
            a.hi[r] = (hi << 2 & 0x3c3c3c3c) | (hi & 0x08080808) * 24; /* 4 hi, with its sign */
            a.lo[r] = (lo >> 4 * step & 0x03030303) | (PASSES == 1 ? a.hi[r] : 0);
        }
    }
    return a;
}

INLINE void multiply(sums &sum, const operand &a, const uint32_t (&b)[4]) {
#if BITS == 4
    SPARSE("m16n8k128", "s4", sum.hi, a.hi, b, a.places);
    SPARSE("m16n8k128", "u4", sum.lo, a.lo, b, a.places);
#else
    if (PASSES == 2) SPARSE("m16n8k64", "s8", sum.lo, a.hi, b, a.places);
    SPARSE("m16n8k64", "s8", sum.lo, a.lo, b, a.places);
#endif
}

INLINE int total(const sums &sum, int at) { return 4u * sum.hi[at] + sum.lo[at]; }

#ifndef PEAK

INLINE weights read_weights(const uint8_t *hi, const uint8_t *lo, const uint8_t *places, int tile, int turn) {
    const size_t at = ((size_t)(tile < ROW_TILES ? tile : ROW_TILES - 1) * TURNS + turn) * 32 + threadIdx.x % 32;
    const uint4 h = ((const uint4 *)hi)[at];
    const uint2 l = ((const uint2 *)lo)[at], p = PAIRED ? uint2{((const uint32_t *)places)[at], 0} : ((const uint2 *)places)[at];
    return {{h.x, h.y, h.z, h.w}, {l.x, l.y}, {p.x, p.y}};
}

INLINE uint4 read_piece(const int8_t *x, int column, int k) {
    const int8_t *from = x + (size_t)column * K + k;
    if (K % 16 == 0) return (N % COLUMNS == 0 || column < N) && (K % 128 == 0 || k < K) ? *(const uint4 *)from : uint4{};
    uint32_t words[4] = {};
    UNROLLED for (int at = 0; at < 16; at++)
        if (column < N && k + at < K) words[at / 4] |= (uint32_t)(uint8_t)from[at] << at % 4 * 8;
    return {words[0], words[1], words[2], words[3]};
}

INLINE void write_piece(uint8_t *row, int piece, uint4 v) {
    const uint2 even = {__byte_perm(v.x, v.y, 0x6420), __byte_perm(v.z, v.w, 0x6420)};
    const uint2 odd = {__byte_perm(v.x, v.y, 0x7531), __byte_perm(v.z, v.w, 0x7531)};
    if (!PAIRED)
        ((uint4 *)row)[piece] = v;
    else if (BITS == 8)
        ((uint2 *)row)[piece] = even, ((uint2 *)row)[8 + piece] = odd;
    else
        ((uint2 *)row)[piece] = {(even.x & 0x0f0f0f0f) | (odd.x << 4 & 0xf0f0f0f0), (even.y & 0x0f0f0f0f) | (odd.y << 4 & 0xf0f0f0f0)};
}

extern "C" __global__ void __maxnreg__(127) ENTRY(const uint8_t *__restrict__ hi, const uint8_t *__restrict__ lo,
        const uint8_t *__restrict__ places, const int8_t *__restrict__ x, int32_t *__restrict__ y) {
    __shared__ __align__(16) uint8_t staged[2][COLUMNS][PITCH];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, wide = (N + COLUMNS - 1) / COLUMNS;
    const int top = (blockIdx.x / wide * ROW_WARPS + warp / COLUMN_WARPS) * DOWN; /* in tiles */
    const int left = blockIdx.x % wide * COLUMNS, own = warp % COLUMN_WARPS * WARP_COLUMNS;
    sums sum[DOWN][ACROSS] = {};
    weights next[DOWN];
    uint4 pieces[PIECES];
    const auto read = [&](int turn) {
        UNROLLED for (int i = 0; i < DOWN; i++) next[i] = read_weights(hi, lo, places, top + i, turn);
        UNROLLED for (int i = 0, at = threadIdx.x; i < PIECES; i++, at += THREADS)
            if (8 * COLUMNS % THREADS == 0 || at < 8 * COLUMNS) pieces[i] = read_piece(x, left + at / 8, turn * 128 + at % 8 * 16);
    };
    read(0);
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn++) {
        weights now[DOWN];
        UNROLLED for (int i = 0; i < DOWN; i++) now[i] = next[i];
        UNROLLED for (int i = 0, at = threadIdx.x; i < PIECES; i++, at += THREADS)
            if (8 * COLUMNS % THREADS == 0 || at < 8 * COLUMNS) write_piece(staged[turn % 2][at / 8], at % 8, pieces[i]);
        __syncthreads(); /* with two buffers, it also keeps the next turn's writes from the last turn's reads */
        if (turn + 1 < TURNS) read(turn + 1);
        UNROLLED for (int step = 0; step < STEPS; step++) {
            operand a[DOWN];
            UNROLLED for (int i = 0; i < DOWN; i++) a[i] = decoded(now[i], step);
            UNROLLED for (int j = 0; j < ACROSS; j++) {
                const uint8_t *row = &staged[turn % 2][own + 8 * j + lane % 8][64 * step + lane / 8 * 16];
                uint32_t b[4];
                asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                             : "=r"(b[0]), "=r"(b[1]), "=r"(b[2]), "=r"(b[3]) : "r"((uint32_t)__cvta_generic_to_shared(row)) : "memory");
                UNROLLED for (int i = 0; i < DOWN; i++) multiply(sum[i][j], a[i], b);
            }
        }
    }
    UNROLLED for (int i = 0; i < 2 * DOWN; i++)
        UNROLLED for (int j = 0; j < ACROSS; j++) {
            const int row = 16 * top + 8 * i + lane / 4, column = left + own + 8 * j + lane % 4 * 2;
            const int2 pair = {total(sum[i / 2][j], i % 2 * 2), total(sum[i / 2][j], i % 2 * 2 + 1)};
            int32_t *to = y + (size_t)row * N + column;
            if (row >= M || column >= N) continue;
            if (N % 2 == 0) {
                *(int2 *)to = pair;
            } else {
                to[0] = pair.x;
                if (column + 1 < N) to[1] = pair.y;
            }
        }
}

#else

/* The same products of one turn, over and over, on operands that stay in registers. `farm evidence` builds this. */
extern "C" __global__ void __maxnreg__(127) compute_peak(const uint32_t *__restrict__ random, int32_t *__restrict__ out, int iterations) {
    const uint32_t *mine = random + threadIdx.x % 32 * 16;
    const uint32_t b[4] = {mine[8], mine[9], mine[10], mine[11]};
    const weights w = {{mine[0], mine[1], mine[2], mine[3]}, {mine[4], mine[5]}, {0x4e9d8c4e, 0xd84ce9d8}};
    sums sum[DOWN][ACROSS] = {};
#pragma unroll 1
    for (int turn = 0; turn < iterations; turn++)
        UNROLLED for (int step = 0; step < STEPS; step++)
            UNROLLED for (int at = 0; at < DOWN * ACROSS; at++) multiply(sum[at % DOWN][at / DOWN], decoded(w, step), b);
    uint32_t all = 0;
    UNROLLED for (int at = 0; at < 4 * DOWN * ACROSS; at++) all = 31 * all + total(sum[at / 4 % DOWN][at / 4 / DOWN], at % 4);
    out[blockIdx.x * blockDim.x + threadIdx.x] = all;
}

#endif
