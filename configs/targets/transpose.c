// dst[W,H] = A[H,W] transposed, in blocks of four by four that are turned in SIMD128 registers.
//
// TILE  the side of a tile that stays in the cache: a multiple of 4
#include <wasm_simd128.h>

static void turn_block(float *to, const float *from) {
    v128_t row[4];
    for (int y = 0; y < 4; y++) row[y] = wasm_v128_load(from + y * W);
    const v128_t a = wasm_i32x4_shuffle(row[0], row[1], 0, 4, 1, 5), b = wasm_i32x4_shuffle(row[2], row[3], 0, 4, 1, 5);
    const v128_t c = wasm_i32x4_shuffle(row[0], row[1], 2, 6, 3, 7), d = wasm_i32x4_shuffle(row[2], row[3], 2, 6, 3, 7);
    wasm_v128_store(to, wasm_i64x2_shuffle(a, b, 0, 2));
    wasm_v128_store(to + H, wasm_i64x2_shuffle(a, b, 1, 3));
    wasm_v128_store(to + 2 * H, wasm_i64x2_shuffle(c, d, 0, 2));
    wasm_v128_store(to + 3 * H, wasm_i64x2_shuffle(c, d, 1, 3));
}

void transpose_tiles(float *restrict dst, const float *restrict A) {
    enum { ROWS = H / 4 * 4, COLUMNS = W / 4 * 4 };
    for (int top = 0; top < ROWS; top += TILE)
        for (int left = 0; left < COLUMNS; left += TILE)
            for (int y = top; y < top + TILE && y < ROWS; y += 4)
                for (int x = left; x < left + TILE && x < COLUMNS; x += 4) turn_block(dst + x * H + y, A + y * W + x);
    for (int y = 0; y < H; y++)
        for (int x = y < ROWS ? COLUMNS : 0; x < W; x++) dst[x * H + y] = A[y * W + x];
}
