/* dst[H,W] = the mean of each point of src[H+2,W+2] and its four neighbours.
 *
 * TILE_W  columns in a strip, which decides whether three rows of it stay in L1
 * ROWS    rows computed together, so that a row that is loaded serves up to three of them
 * UNROLL  vectors in one pass of the inner loop
 * STREAM  1: write past the caches where a row is aligned, which pays when dst does not fit in them
 */
#include <stdint.h>
#if defined(__AVX__)
#include <immintrin.h>
#endif

#if defined(__AVX512F__)
#define LANES 16
#define STREAM_TO(address, value) _mm512_stream_ps(address, value)
#elif defined(__AVX__)
#define LANES 8
#define STREAM_TO(address, value) _mm256_stream_ps(address, value)
#else
#define LANES 4
#define STREAM_TO(address, value) (*(vector *)(address) = (value))
#endif

#define PITCH ((long)W + 2)
#define PRAGMA(text) _Pragma(#text)
#define UNROLLED(times) PRAGMA(GCC unroll times)
#define AT(type, address) (*(const type *)(address))
#define MEAN(type, p) \
    ((AT(type, p) + AT(type, p - PITCH) + AT(type, p + PITCH) + AT(type, p - 1) + AT(type, p + 1)) * 0.2f)

typedef float vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

static inline __attribute__((always_inline)) void band(int rows, long width, float *restrict dst,
                                                       const float *restrict centre) {
    const int stream = STREAM && W % LANES == 0 && (uintptr_t)dst % sizeof(vector) == 0;
    const long whole = width / LANES * LANES;
    UNROLLED(UNROLL) for (long x = 0; x < whole; x += LANES) {
        vector means[ROWS];
        UNROLLED(8) for (int y = 0; y < rows; y++) means[y] = MEAN(vector, centre + y * PITCH + x);
        UNROLLED(8) for (int y = 0; y < rows; y++) {
            if (stream)
                STREAM_TO(dst + y * (long)W + x, means[y]);
            else
                *(vector *)(dst + y * (long)W + x) = means[y];
        }
    }
    for (int y = 0; y < rows; y++)
        for (long x = whole; x < width; x++) dst[y * (long)W + x] = MEAN(float, centre + y * PITCH + x);
}

void stencil(float *restrict dst, const float *restrict src) {
    for (long left = 0; left < W; left += TILE_W) {
        long width = W - left < TILE_W ? W - left : TILE_W, y = 0;
        for (; y + ROWS <= H; y += ROWS) band(ROWS, width, dst + y * W + left, src + (y + 1) * PITCH + left + 1);
        for (; y < H; y++) band(1, width, dst + y * W + left, src + (y + 1) * PITCH + left + 1);
    }
#if STREAM && defined(__AVX__)
    _mm_sfence();
#endif
}
