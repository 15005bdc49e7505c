/* What four warps do together: `wgmma`, and moving registers through the block's pool.
 *
 * A product is worked out when the last of its 128 threads issues it. Its registers then carry a tag in their upper
 * half, which says until which group's completion they may not be used. A `mov` passes the tag on: compilers put such
 * copies between a product and its wait, and ptxas removes them.
 */
#include <string.h>

#include "state.h"

#define ROWS 64
#define MOST_COLUMNS 256
#define DEPTH_BYTES 32
enum { WAITING_FOR_PRODUCTS = 10, RESIZING }; /* kinds of exchange */

/* With neither bit, a tag is the number of fences before the register was written. */
#define UNREADY (1ull << 63) /* it cannot be read */
#define HELD (1ull << 62)    /* it cannot be written */
#define COUNT_OF(tagged) ((u32)((tagged) >> 32) & 0x3fffffff)
#define TAGGED(bits, flags, count) ((u32)(bits) | (flags) | (u64)(count) << 32)

typedef double doubles_t __attribute__((vector_size(64), aligned(8)));

static double left[ROWS][DEPTH_BYTES], right[DEPTH_BYTES][MOST_COLUMNS], sums[ROWS][MOST_COLUMNS];

void warpgroups_forget(cta_t *each) {
    for (warpgroup_t *group = each->warpgroups; group < each->warpgroups + MAX_WARPS / 4; group++) {
        for (u32 at = 0; at < GROUPS_KEPT; at++) clocks_assign(&group->committed[at], NULL);
        clocks_empty(&group->issued);
        *group = (warpgroup_t){0};
    }
    each->spare_registers = 0;
    for (u32 warp = 0; warp < MAX_WARPS; warp++) each->registers[warp] = launch->registers;
}

static void require_done(thread_t *t, u32 line, u64 tagged, u64 flag, int kind) {
    if (tagged & flag && COUNT_OF(tagged) >= t->products_done)
        emu_fail(t, line, "register race: it %s %s of the wgmma on line %u, which was not %s", VERBS[kind],
                 tagged & UNREADY ? "an accumulator" : "an operand", cta->warpgroups[t->warp / 4].lines[COUNT_OF(tagged) % GROUPS_KEPT],
                 COUNT_OF(tagged) < t->products_committed ? "waited for" : "committed and waited for");
}

u64 emu_read_tagged(thread_t *t, u32 line, u64 tagged) {
    require_done(t, line, tagged, UNREADY, LOAD);
    return (u32)tagged;
}

void emu_write_tagged(thread_t *t, u32 line, u64 *to, u32 bits) {
    require_done(t, line, *to, HELD, STORE);
    *to = TAGGED(bits, 0, t->product_fences);
}

void emu_move_tagged(thread_t *t, u32 line, u64 *to, u64 from) {
    if (from & UNREADY && COUNT_OF(from) >= t->products_done)
        *to = from & ~HELD;
    else
        require_done(t, line, *to, HELD, STORE), *to = from & (UNREADY | HELD) ? (u32)from : from;
}

static void decode_chunk(const u8 *chunk, u32 type, double scale, double *to, u32 stride) {
    static float halves[1 << 16];
    if (type == E_F16 && !halves[1])
        for (u32 bits = 0; bits < 1 << 16; bits++) halves[bits] = emu_from_half(bits);
    if (type == E_F16 || type == E_BF16)
        for (u32 at = 0; at < 8; at++) to[at * stride] = scale * (type == E_F16 ? halves[((u16 *)chunk)[at]] : F32(((u16 *)chunk)[at] << 16));
    else if (type == E_TF32)
        for (u32 at = 0; at < 4; at++) to[at * stride] = scale * matrices_value(type, ((u32 *)chunk)[at]);
    else
        for (u32 at = 0; at < CHUNK; at++) to[at * stride] = scale * matrices_value(type, chunk[at]);
}

/* Decodes rows of the matrix that a descriptor names. A row is one of A or a column of B; `across` is their distance in `to`. */
static void fetch(issue_t *issue, u64 descriptor, const operand_t *operand, u32 depth, u32 first, u32 end, double *to, u32 across, u32 along) {
    u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    u32 span = descriptor >> 62 ? 256 >> (descriptor >> 62) : CHUNK, base = descriptor >> 49 & 7, in_chunk = depth / 2;
    for (u32 row = first; row < end; row += operand->is_transposed ? in_chunk : 1)
        for (u32 k = 0; k < depth; k += operand->is_transposed ? 1 : in_chunk) {
            u32 offset;
            if (!operand->is_transposed)
                offset = row / 8 * stride + row % 8 * span + (k ? span == CHUNK ? leading : CHUNK : 0);
            else if (span == CHUNK)
                offset = row / 8 * stride + k % 8 * CHUNK + k / 8 * leading;
            else
                offset = (2 * row & (span - 1)) + (2 * row >> __builtin_ctz(span)) * leading + k % 8 * span + k / 8 * stride;
            const u8 *chunk = tiles_access(issue, LOAD, cta, swizzled(start + offset, span, base), CHUNK);
            decode_chunk(chunk, operand->type, operand->scale, to + row * across + k * along, operand->is_transposed ? across : along);
        }
    launch->counts.bulk_shared_bytes += (end - first) * DEPTH_BYTES;
}

static void sum_products(u32 columns, u32 depth) {
    for (u32 row = 0; row < ROWS; row += 4)
        for (u32 column = 0; column < columns; column += 8) {
            doubles_t s0 = {0}, s1 = {0}, s2 = {0}, s3 = {0};
            for (u32 k = 0; k < depth; k++) {
                doubles_t b = *(doubles_t *)&right[k][column];
                s0 += left[row][k] * b, s1 += left[row + 1][k] * b, s2 += left[row + 2][k] * b, s3 += left[row + 3][k] * b;
            }
            *(doubles_t *)&sums[row][column] = s0, *(doubles_t *)&sums[row + 1][column] = s1;
            *(doubles_t *)&sums[row + 2][column] = s2, *(doubles_t *)&sums[row + 3][column] = s3;
        }
}

static void take_registers(const wide_product_t *product, const share_t *share, u32 thread, u32 group) {
    for (u32 at = 0, wide = product->depth / 8; at < 4; at++) {
        u64 *held = &share->registers[product->a_registers[at]];
        double *to = &left[thread / 32 * 16 + thread % 32 / 4 + at % 2 * 8][(at / 2 * 4 + thread % 4) * wide];
        for (u32 part = 0, bits = 32 / wide; part < wide; part++)
            to[part] = product->a.scale * matrices_value(product->a.type, (u32)*held >> part * bits & ~0u >> (32 - bits));
        *held = TAGGED(*held, launch->is_lenient ? 0 : HELD, launch->is_lenient ? 0 : group);
    }
}

static void accumulate(const wide_product_t *product, const share_t *share, u32 thread, u32 group) {
    const double *own = &sums[thread / 32 * 16 + thread % 32 / 4][thread % 4 * 2];
    const u16 *places = product->d_registers;
    u64 *registers = share->registers, tag = TAGGED(0, UNREADY | HELD, group), kept = share->keeps ? ~0u : 0;
    u32 type = product->d;
    for (u32 pair = 0; pair < product->columns / 4u; pair++) {
        const double *two = own + pair % 2 * 8 * MOST_COLUMNS + pair / 2 * 8;
        if (type == E_F16) {
            u64 *held = &registers[places[pair]], old = *held & kept;
            *held = tag | matrices_bits(type, 0, matrices_value(type, (u16)old) + two[0]) |
                    matrices_bits(type, 0, matrices_value(type, old >> 16) + two[1]) << 16;
            continue;
        }
        for (u32 at = 0; at < 2; at++) {
            u64 *held = &registers[places[2 * pair + at]], old = *held & kept;
            *held = tag | (type == E_F32 ? BITS32(F32(old) + two[at]) : matrices_bits(type, product->saturates, (s32)old + two[at]));
        }
    }
}

static void multiply_together(u32 line, const wide_product_t *product, u32 first) {
    warpgroup_t *group = &cta->warpgroups[first / WARPGROUP];
    fiber_t *fibers = cta->fibers + first;
    const share_t *leader = (share_t *)fibers->value;
    u32 count = fibers->thread.products_committed;
    if (!group->agent) group->agent = clocks_new_agent();
    async_t access = {group->agent, count, line, .activity = PRODUCT};
    for (u32 warp = 0; warp < 4; warp++) order_lanes(first / 32 + warp, ~0u);
    for (u32 thread = 0; thread < WARPGROUP; thread++) {
        const share_t *share = (share_t *)fibers[thread].value;
        if (share->a != leader->a || share->b != leader->b)
            emu_fail(&fibers[thread].thread, line, "its matrix descriptors differ from those of the first thread of its warpgroup");
        if (product->a_registers) take_registers(product, share, thread, count);
        clocks_release(&group->issued, first + thread, now);
    }
    for (u32 warp = 0; !product->a_registers && warp < 4; warp++)
        fetch(&(issue_t){first + 32 * warp, 1, access}, leader->a, &product->a, product->depth, 16 * warp, 16 * warp + 16, *left, DEPTH_BYTES, 1);
    fetch(&(issue_t){first, 4, access}, leader->b, &product->b, product->depth, 0, product->columns, *right, 1, MOST_COLUMNS);
    sum_products(product->columns, product->depth);
    for (u32 thread = 0; thread < WARPGROUP; thread++) {
        accumulate(product, (share_t *)fibers[thread].value, thread, count);
        fibers[thread].state = READY;
    }
    group->lines[count % GROUPS_KEPT] = line;
    launch->counts.warpgroup_work += ROWS * product->columns * DEPTH_BYTES / 2;
}

/* Compilers move the writes of registers past a fence, and ptxas then adds one. So any fence in the group will do. */
static void require_fence(thread_t *t, u32 line, const u64 *registers, const u16 *places, u32 count) {
    for (u32 at = 0; at < count; at++)
        if (registers[places[at]] >> 32 == t->product_fences)
            emu_fail(t, line, "missing fence: no wgmma.fence comes between this wgmma and the writing of its registers");
}

void emu_multiply_async(thread_t *t, u32 line, const wide_product_t *product, const share_t *share) {
    fiber_t *fiber = (fiber_t *)t;
    warpgroup_t *group = &cta->warpgroups[t->warp / 4];
    u32 first = number(t) / WARPGROUP * WARPGROUP;
    if (first + WARPGROUP > threads) emu_fail(t, line, "wgmma needs all 128 threads of a warpgroup");
    for (u32 at = 0; product->a_registers && at < 4; at++) require_done(t, line, share->registers[product->a_registers[at]], UNREADY, LOAD);
    if (!t->is_group_fenced) {
        require_fence(t, line, share->registers, product->d_registers, product->columns / (product->d == E_F16 ? 4 : 2));
        require_fence(t, line, share->registers, product->a_registers, product->a_registers ? 4 : 0);
    }
    if (group->arrivals++ && group->line != line)
        emu_fail(t, line, "deadlocked barrier: other threads of this warpgroup wait at the wgmma on line %u", group->line);
    fiber->line = group->line = line, fiber->value = (u64)share;
    if (group->arrivals < WARPGROUP) return suspend(fiber, AT_WARPGROUP);
    group->arrivals = 0;
    multiply_together(line, product, first);
    suspend(fiber, READY); /* to go on in step with its warp */
}

void emu_products_commit(thread_t *t) {
    warpgroup_t *group = &cta->warpgroups[t->warp / 4];
    t->is_group_fenced = 0;
    if (++t->products_committed <= group->commits || !group->agent) return;
    clocks_raise(&group->issued.sum, group->agent, group->commits = t->products_committed, 0);
    clocks_assign(&group->committed[(group->commits - 1) % GROUPS_KEPT], group->issued.sum);
}

/* A product is one operation of the four warps, so one thread's wait speaks for all. CUTLASS's pipelines rely on that. */
void emu_products_wait(thread_t *t, u32 line, u32 groups_left) {
    u32 present;
    emu_exchange(t, line, WAITING_FOR_PRODUCTS, ~0u, 0, &present);
    if ((u64)t->products_done + groups_left >= t->products_committed) return;
    t->products_done = t->products_committed - groups_left;
    clocks_learn(number(t), cta->warpgroups[t->warp / 4].committed[(t->products_done - 1) % GROUPS_KEPT]);
}

void emu_set_registers(thread_t *t, u32 line, u32 count, int increases) {
    u32 present, *own = &cta->registers[t->warp];
    emu_exchange(t, line, RESIZING, ~0u, 0, &present);
    if (!launch->registers) return;
    if (increases ? count < *own : count > *own)
        emu_fail(t, line, "setmaxnreg.%s cannot go from %u registers to %u", increases ? "inc" : "dec", *own, count);
    ((fiber_t *)t)->value = count;
    while (count > *own + cta->spare_registers) suspend((fiber_t *)t, AT_REGISTER_POOL);
    if (count == *own) return;
    cta->spare_registers += *own - count, *own = count;
    for (fiber_t *fiber = cta->fibers; fiber < cta->fibers + threads; fiber++)
        if (fiber->state == AT_REGISTER_POOL) fiber->state = READY;
}

void warpgroups_report_deadlock(void) {
    for (cta_t *each = ctas; each < ctas + cta_count; each++)
        for (fiber_t *fiber = each->fibers; fiber < each->fibers + threads; fiber++)
            if (fiber->state == AT_REGISTER_POOL)
                emu_fail(&fiber->thread, fiber->line, "deadlocked setmaxnreg: it wants %llu registers and has %u, but the block's pool has %u to "
                         "spare for one warp's threads; each thread began with %u", fiber->value, each->registers[fiber->thread.warp],
                         each->spare_registers, launch->registers);
}
