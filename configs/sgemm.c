/* C[M,N] = A[M,K] B[K,N] in float32, row-major, for any M, N and K.
 *
 * A tile of C, MR rows by NV vectors, is summed in registers over KC steps of K. Its operands are packed
 * into panels in the order that it reads them. A panel of A stays in L1 while a block of B, KC by NC,
 * streams past it from L2. Threads take equal shares of C's rows or columns, and pack for themselves.
 *
 * MR, NV      the register tile
 * KC, NC, MC  the most that a block spans; each is evened out so that no sliver is left at the end
 * UNROLL      steps of K in one pass of the inner loop
 * PACK_A      0: read A where it lies, which saves a pass over it but may cost cache and TLB misses
 * AHEAD       how many steps of K ahead B is prefetched; 0 leaves that to the hardware
 */
#include <stdlib.h>
#include <string.h>

#if defined(__aarch64__) && __GNUC__ >= 12 /* it would load so early that the tile spills */
#pragma GCC optimize("no-schedule-insns")
#endif

#ifndef FARM_THREADS
#define FARM_THREADS 1
#endif

/* Floats in a vector. GCC's vector types become AVX-512, AVX2, SSE or NEON code. */
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#define NR (NV * LANES)
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (CEIL_DIV(a, b) * (b))
#define EVENED(total, most, unit) ROUND_UP(CEIL_DIV(total, CEIL_DIV(total, ROUND_UP(most, unit))), unit)
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define FLAT PRAGMA(clang loop unroll(full))
#define APART __attribute__((noinline, min_vector_width(32 * LANES))) static
#else
#define FLAT UNROLLED(32)
#define APART __attribute__((noinline)) static
#endif

enum {
    SPLIT_ROWS = M >= N, /* each thread packs all of the operand that is not split, so split the larger */
    SHARE_M = SPLIT_ROWS ? ROUND_UP(CEIL_DIV(M, FARM_THREADS), MR) : ROUND_UP(M, MR),
    SHARE_N = SPLIT_ROWS ? ROUND_UP(N, NR) : ROUND_UP(CEIL_DIV(N, FARM_THREADS), NR),
    BLOCK_M = EVENED(SHARE_M, MC, MR),
    BLOCK_N = EVENED(SHARE_N, NC, NR),
    BLOCK_K = EVENED(K, KC, 1),
    EDGE_ROWS = M % MR,
    EDGE_COLUMNS = N % NR,
    EDGE_VECTORS = CEIL_DIV(EDGE_COLUMNS, LANES),
    /* Rows of a packed panel of A are an odd number of cache lines apart, so they share no cache sets. */
    A_STRIDE = PACK_A ? (CEIL_DIV(BLOCK_K, 16) | 1) * 16 : K,
};

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* gcc splits a chain of FMAs into multiplies and adds when it tunes for Zen, unless they are spelt out.
 * These builtins are what <immintrin.h> wraps, and that header takes longer to compile than all of this. */
INLINE vector add_product(vector sum, float a, vector b) {
#if !defined(__clang__) && LANES == 16 && defined(__AVX512F__)
    return __builtin_ia32_vfmaddps512_mask(a - (vector){0}, b, sum, -1, 4 /* the current rounding mode */);
#elif !defined(__clang__) && LANES == 8 && defined(__FMA__)
    return __builtin_ia32_vfmaddps256(a - (vector){0}, b, sum);
#else
    return sum + a * b;
#endif
}

/* `rows`, `vectors` and `columns` are constants at each call, so every edge gets code of its own size. */
INLINE void tile(int rows, int vectors, int columns, long depth, const float *a, const float *b, float *c,
                 int accumulate) {
    vector sum[MR][NV];
    FLAT for (int i = 0; i < rows; i++) {
        FLAT for (int j = 0; j < vectors; j++) sum[i][j] = (vector){0};
        FLAT for (int j = 0; j < columns; j += 16) __builtin_prefetch(c + (long)i * N + j, 1);
        __builtin_prefetch(c + (long)i * N + columns - 1, 1);
    }
    UNROLLED(UNROLL) for (const float *end = a + depth; a != end; a++, b += NR) {
        vector row[NV];
        FLAT for (int j = 0; j < vectors; j++) row[j] = ((const vector *)b)[j];
        if (AHEAD) {
            FLAT for (int j = 0; j < vectors * LANES; j += 16) __builtin_prefetch(b + AHEAD * NR + j);
        }
        FLAT for (int i = 0; i < rows; i++) {
            FLAT for (int j = 0; j < vectors; j++) sum[i][j] = add_product(sum[i][j], a[(long)i * A_STRIDE], row[j]);
        }
    }
    FLAT for (int i = 0; i < rows; i++) {
        FLAT for (int j = 0; j < vectors; j++) {
            float *to = c + (long)i * N + j * LANES;
            if ((j + 1) * LANES <= columns) {
                if (accumulate) sum[i][j] += *(vector *)to;
                *(vector *)to = sum[i][j];
            } else {
                vector part = {0};
                if (accumulate) memcpy(&part, to, columns % LANES * sizeof(float));
                part += sum[i][j];
                memcpy(to, &part, columns % LANES * sizeof(float));
            }
        }
    }
}

/* One panel of A against a block of B. */
INLINE void strip(int rows, long width, long depth, const float *a, const float *b, float *c, int accumulate) {
    long j = 0;
    for (; j + NR <= width; j += NR) tile(rows, NV, NR, depth, a, b + j * depth, c + j, accumulate);
    if (EDGE_COLUMNS != 0 && j < width)
        tile(rows, EDGE_VECTORS, EDGE_COLUMNS, depth, a, b + j * depth, c + j, accumulate);
}

/* Kept out of their caller, whose variables would compete with the tile for registers. */
APART void full_strip(long width, long depth, const float *a, const float *b, float *c, int accumulate) {
    strip(MR, width, depth, a, b, c, accumulate);
}

APART void edge_strip(long width, long depth, const float *a, const float *b, float *c, int accumulate) {
    strip(EDGE_ROWS, width, depth, a, b, c, accumulate);
}

/* Into panels of `depth` rows of NR floats, padded with zeros. A few rows at a time, so that both the reads
 * and the writes run along cache lines. */
APART void pack_b(long width, long depth, const float *from, float *to) {
    for (long top = 0; top < depth; top += 8) {
        long bottom = MIN(top + 8, depth), j = 0;
        for (; j + NR <= width; j += NR)
            for (long k = top; k < bottom; k++) {
                FLAT for (int v = 0; v < NV; v++)
                    ((vector *)(to + j * depth + k * NR))[v] = ((const vector *)(from + k * N + j))[v];
            }
        if (EDGE_COLUMNS != 0 && j < width)
            for (long k = top; k < bottom; k++) {
                memset(to + j * depth + k * NR, 0, EDGE_VECTORS * sizeof(vector));
                memcpy(to + j * depth + k * NR, from + k * N + j, EDGE_COLUMNS * sizeof(float));
            }
    }
}

/* C[top:bottom, left:right] */
static void multiply(const float *A, const float *B, float *C, long top, long bottom, long left, long right) {
    /* With one block of columns no panel of A is used twice, so all are packed into the same place. */
    const int keep_a = SHARE_N > BLOCK_N;
    const size_t b_floats = ROUND_UP((size_t)BLOCK_K * BLOCK_N, 16);
    const size_t a_floats = PACK_A ? (size_t)(keep_a ? BLOCK_M : MR) * A_STRIDE : 0;
    float *memory = malloc((b_floats + a_floats + 16) * sizeof(float));
    if (!memory) abort();
    float *packed_b = (float *)ROUND_UP((size_t)memory, 64), *packed_a = packed_b + b_floats;

    for (long i0 = top; i0 < bottom; i0 += BLOCK_M)
        for (long k = 0; k < K; k += BLOCK_K)
            for (long j = left; j < right; j += BLOCK_N) {
                long depth = MIN(BLOCK_K, K - k), width = MIN(BLOCK_N, right - j), i1 = MIN(i0 + BLOCK_M, bottom);
                pack_b(width, depth, B + k * N + j, packed_b);
                for (long i = i0; i < i1; i += MR) {
                    const float *a = A + i * K + k;
                    if (PACK_A) {
                        float *panel = packed_a + (keep_a ? (i - i0) * A_STRIDE : 0);
                        if (j == left)
                            for (long row = 0; row < MIN(MR, i1 - i); row++)
                                memcpy(panel + row * A_STRIDE, a + row * K, depth * sizeof(float));
                        a = panel;
                    }
                    if (i + MR <= i1)
                        full_strip(width, depth, a, packed_b, C + i * N + j, k > 0);
                    else if (EDGE_ROWS != 0)
                        edge_strip(width, depth, a, packed_b, C + i * N + j, k > 0);
                }
            }
    free(memory);
}

void sgemm(const float *A, const float *B, float *C) {
#if FARM_THREADS > 1
#pragma omp parallel for num_threads(FARM_THREADS) schedule(static, 1)
#endif
    for (long share = 0; share < FARM_THREADS; share++) {
        long top = SPLIT_ROWS ? share * SHARE_M : 0, left = SPLIT_ROWS ? 0 : share * SHARE_N;
        multiply(A, B, C, top, MIN(top + SHARE_M, M), left, MIN(left + SHARE_N, N));
    }
}
