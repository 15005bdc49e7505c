/* Tensor cores. The fragments of mma and ldmatrix lie as the PTX ISA says. Those of wmma are opaque, so they lie in
 * an order of our own: the lanes' elements, one after another, are the matrix's, over again if there are more. */
#include <string.h>

#include "state.h"

#define MOST_ROWS 32
#define MOST_DEPTH 128
enum { MULTIPLYING = 8, MOVING_MATRICES }; /* kinds of exchange, after those in control.py */

static const u8 BITS[] = {[E_F16] = 16, [E_BF16] = 16, [E_TF32] = 32, [E_F32] = 32, [E_F64] = 64,
                          [E_S32] = 32, [E_S8] = 8,    [E_U8] = 8,    [E_S4] = 4,   [E_U4] = 4,
                          [E_E4M3] = 8, [E_E5M2] = 8};

static inline u32 per_register(int type) { return BITS[type] < 32 ? 32 / BITS[type] : 1; }

static inline u64 raw(const u64 *registers, int type, u32 slot) {
    u32 count = per_register(type);
    return registers[slot / count] >> slot % count * BITS[type] & ~0ull >> (64 - BITS[type]);
}

static inline void put_raw(u64 *registers, int type, u32 slot, u64 bits) {
    u32 count = per_register(type);
    if (slot % count == 0) registers[slot / count] = 0;
    registers[slot / count] |= bits << slot % count * BITS[type];
}

inline __attribute__((always_inline)) double matrices_value(int type, u64 bits) {
    switch (type) {
    case E_F16: return emu_from_half(bits);
    case E_BF16: return F32(bits << 16);
    case E_TF32: return F32(bits & ~0x1fffu);
    case E_F32: return F32(bits);
    case E_F64: return F64(bits);
    case E_E4M3: return emu_from_e4m3(bits);
    case E_E5M2: return emu_from_half(bits << 8);
    case E_U8: case E_U4: return bits;
    default: return (s64)(bits << (64 - BITS[type])) >> (64 - BITS[type]);
    }
}

static inline double element(const u64 *registers, int type, u32 slot) { return matrices_value(type, raw(registers, type, slot)); }

u64 matrices_bits(int type, int saturates, double sum) {
    switch (type) {
    case E_BF16: return BITS32(emu_round(sum, 8, 127, NEAREST)) >> 16;
    case E_F16: return emu_half_bits(emu_round(sum, 11, 15, NEAREST));
    case E_F32: return BITS32(sum);
    case E_F64: return BITS64(sum);
    default: return (u32)(s64)(saturates ? CLAMP(sum, -2147483648.0, 2147483647.0) : sum);
    }
}

static const u64 *meet(thread_t *t, u32 line, u32 kind, u64 value) {
    u32 present;
    const u64 *all = emu_exchange(t, line, kind, ~0u, value, &present);
    if (present != ~0u) emu_fail(t, line, "a matrix instruction needs all 32 lanes of its warp");
    return all;
}

/* The four bits that say which two of a chunk's four places a row of a sparse A keeps. */
static u32 chunk_places(const product_t *product, fragments_t *const *lanes, u32 row, u32 chunk) {
    u32 group = 4 * (row % 8), is_low = row / 8, selector = lanes[group]->selector;
    u32 chunks = product->k / (BITS[product->a] == 4 ? 8 : 4);
    if (BITS[product->a] == 16) /* a lane has four chunks of both rows */
        return lanes[group + (selector * (chunks / 4) + chunk / 4) % 4]->metadata >> (16 * is_low + chunk % 4 * 4) & 15;
    return lanes[group + (2 * selector + is_low + chunk / 8 * 2) % 4]->metadata >> chunk % 8 * 4 & 15;
}

/* Where a kept element belongs in its row. With 4-bit elements, a place holds two. */
static u32 expanded(thread_t *t, u32 line, const product_t *product, fragments_t *const *lanes, u32 row, u32 kept) {
    u32 pair = BITS[product->a] == 4 ? 2 : 1, chunk = kept / pair / 2;
    u32 places = chunk_places(product, lanes, row, chunk), first = places & 3, second = places >> 2;
    if (first == second || (first > second && product->sparsity == ORDERED_METADATA))
        emu_fail(t, line, "row %u of the sparse matrix has the invalid metadata 0x%x in its chunk %u", row, places, chunk);
    return (4 * chunk + (kept / pair % 2 ? second : first)) * pair + kept % pair;
}

static void multiply(thread_t *t, u32 line, const product_t *product, fragments_t *const *lanes) {
    static double a[MOST_ROWS][MOST_DEPTH], b[MOST_ROWS][MOST_DEPTH];
    u32 m = product->m, n = product->n, k = product->k, wide = per_register(product->a), halves = m / 8;
    for (u32 row = 0; product->sparsity && row < m; row++) memset(a[row], 0, k * sizeof(double));
    for (u32 lane = 0; lane < 32; lane++) {
        for (u32 slot = 0; slot < product->a_slots; slot++) {
            u32 place = (lane * product->a_slots + slot) % (m * k), row = place / k, depth = place % k;
            if (!product->is_opaque) {
                row = lane / 4 + slot / wide % halves * 8;
                depth = (slot / wide / halves * 4 + lane % 4) * wide + slot % wide;
                if (product->sparsity) depth = expanded(t, line, product, lanes, row, depth);
            }
            a[row][depth] = element(lanes[lane]->a, product->a, slot);
        }
        for (u32 slot = 0; slot < product->b_slots; slot++) {
            u32 place = (lane * product->b_slots + slot) % (n * k), column = place / k, depth = place % k;
            if (!product->is_opaque) column = lane / 4, depth = (slot / wide * 4 + lane % 4) * wide + slot % wide;
            b[column][depth] = element(lanes[lane]->b, product->b, slot);
        }
    }
    for (u32 lane = 0, slots = m * n / 32; lane < 32; lane++) {
        for (u32 slot = 0; slot < slots; slot++) {
            u32 row = lane / 4 + slot / 2 * 8, column = lane % 4 * 2 + slot % 2;
            if (product->is_opaque) row = (lane * slots + slot) / n, column = (lane * slots + slot) % n;
            double sum = element(lanes[lane]->c, product->c, slot);
            for (u32 depth = 0; depth < k; depth++) sum += a[row][depth] * b[column][depth];
            put_raw(lanes[lane]->d, product->d, slot, matrices_bits(product->d, product->saturates, sum));
        }
        lanes[lane]->is_done = 1;
    }
    launch->counts.tensor_work += m * n * k * BITS[product->a] / 16 / (product->sparsity ? 2 : 1);
}

/* The first lane to go on does the work of all, while the others' operands still wait on their stacks. */
void emu_multiply(thread_t *t, u32 line, const product_t *product, fragments_t *own) {
    const u64 *all = meet(t, line, MULTIPLYING, (u64)own);
    if (!own->is_done) multiply(t, line, product, (fragments_t *const *)all);
}

/* Lane 8 j + r gives the address of row r of matrix j. */
void emu_load_matrices(thread_t *t, const site_t *site, u64 address, u32 count, int transposed, u32 *own) {
    u16 row[8];
    meet(t, site->line, MOVING_MATRICES, 0);
    if (t->lane < 8 * count) emu_load_wide(t, site, address, row);
    const u16 *const *rows = (const u16 *const *)meet(t, site->line, MOVING_MATRICES, (u64)row);
    for (u32 matrix = 0, group = t->lane / 4, pair = t->lane % 4 * 2; matrix < count; matrix++) {
        const u16 *const *its = rows + 8 * matrix;
        own[matrix] = transposed ? its[pair][group] | (u32)its[pair + 1][group] << 16 : its[group][pair] | (u32)its[group][pair + 1] << 16;
    }
    meet(t, site->line, MOVING_MATRICES, 0); /* until all have read the others' rows */
}

void emu_store_matrices(thread_t *t, const site_t *site, u64 address, u32 count, int transposed, const u32 *own) {
    const u32 *const *lanes = (const u32 *const *)meet(t, site->line, MOVING_MATRICES, (u64)own);
    u16 row[8];
    for (u32 column = 0, r = t->lane % 8; t->lane < 8 * count && column < 8; column++) {
        u32 group = transposed ? column : r, place = transposed ? r : column;
        row[column] = lanes[4 * group + place / 2][t->lane / 8] >> place % 2 * 16;
    }
    if (t->lane < 8 * count) emu_store_wide(t, site, address, row);
    meet(t, site->line, MOVING_MATRICES, 0);
}

void emu_load_bytes(thread_t *t, const site_t *site, u64 address, u32 count, u32 *own) {
    u8 row[16];
    meet(t, site->line, MOVING_MATRICES, 0);
    if (t->lane < 16 * count) emu_load_wide(t, site, address, row);
    const u8 *const *rows = (const u8 *const *)meet(t, site->line, MOVING_MATRICES, (u64)row);
    for (u32 at = 0; at < 8 * count; at++) ((u8 *)own)[at] = rows[at / 8 * 16 + t->lane % 4 * 4 + at % 4][t->lane / 4 + at / 4 % 2 * 8];
    meet(t, site->line, MOVING_MATRICES, 0);
}

void emu_store_bytes(thread_t *t, const site_t *site, u64 address, u32 count, const u32 *own) {
    const u8 *const *lanes = (const u8 *const *)meet(t, site->line, MOVING_MATRICES, (u64)own);
    u8 row[16];
    for (u32 at = 0, r = t->lane % 8; t->lane < 8 * count && at < 16; at++) row[at] = lanes[at % 8 * 4 + r / 2][t->lane / 8 * 4 + at / 8 * 2 + r % 2];
    if (t->lane < 8 * count) emu_store_wide(t, site, address, row);
    meet(t, site->line, MOVING_MATRICES, 0);
}

/* Each lane has two neighbours of a row of an 8 by 8 matrix. */
u32 emu_transpose(thread_t *t, u32 line, u32 own) {
    const u64 *all = meet(t, line, MOVING_MATRICES, own);
    u32 row = t->lane / 4, first = t->lane % 4 * 8 + row / 2, shift = row % 2 * 16;
    return (u16)(all[first] >> shift) | (u32)(u16)(all[first + 4] >> shift) << 16;
}

/* wmma's loads and stores. Our order runs along `length` elements at a time; in memory that way has the stride `along`. */
void emu_move_fragment(thread_t *t, const site_t *site, u64 address, const tile_t *tile, u32 stride, u64 *registers) {
    u32 along = tile->is_turned ? stride : 1, across = tile->is_turned ? 1 : stride;
    const u64 *all = meet(t, site->line, MOVING_MATRICES, address);
    if (all[0] != address || address % 16 || (u64)stride * BITS[tile->type] % 128)
        emu_fail(t, site->line, "the address or the stride of a wmma tile is misaligned, or differs between lanes");
    for (u32 slot = 0; slot < tile->slots; slot++) {
        u32 place = (t->lane * tile->slots + slot) % tile->elements;
        u64 bit = ((u64)(place / tile->length) * across + (u64)(place % tile->length) * along) * BITS[tile->type];
        if (tile->is_stored)
            emu_store(t, site, address + bit / 8, raw(registers, tile->type, slot));
        else
            put_raw(registers, tile->type, slot, emu_load(t, site, address + bit / 8) >> bit % 8 & ~0ull >> (64 - BITS[tile->type]));
    }
    meet(t, site->line, MOVING_MATRICES, 0);
}
