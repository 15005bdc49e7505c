/* Vector clocks, which only a kernel with asynchronous instructions keeps.
 *
 * A vector has an entry for each thread of the cluster, and then one for each agent: an mbarrier, a warpgroup's
 * products, or a thread's bulk stores. A thread's entry counts in stamps, an agent's in phases or in groups. What a
 * thread knows of its own warp stays in order.c until it releases it.
 *
 * Threads that know the same share one vector, and the latest joins are remembered, so a warp pays for one of each.
 */
#include <string.h>

#include "state.h"

#define ENTRIES_AT_ONCE 8
#define REMEMBERED 16

static vector_t nothing = {.references = 1}, proxy_fence = {.references = 1};
static struct {
    vector_t *own, *other, *result;
} joins[REMEMBERED];
static u32 latest_join;

void clocks_assign(vector_t **holder, vector_t *vector) {
    if (vector) vector->references++;
    if (*holder && !--(*holder)->references) free(*holder);
    *holder = vector;
}

static vector_t *widened(const vector_t *vector, u32 count) {
    count = MAX(vector->count, (count + ENTRIES_AT_ONCE - 1) / ENTRIES_AT_ONCE * ENTRIES_AT_ONCE);
    vector_t *copy = resized(NULL, sizeof *copy + count * sizeof(entry_t));
    copy->references = 0, copy->count = count;
    memcpy(copy->of, vector->of, vector->count * sizeof(entry_t));
    memset(copy->of + vector->count, 0, (count - vector->count) * sizeof(entry_t));
    return copy;
}

static vector_t *writable(vector_t **holder, u32 count) {
    if (!*holder || (*holder)->references > 1 || (*holder)->count < count)
        clocks_assign(holder, widened(*holder ? *holder : &nothing, MAX(count, cluster_size * threads)));
    return *holder;
}

/* Returns whether `to` then has more than `from`. */
static int merge(vector_t *to, const vector_t *from) {
    u32 *restrict ours = &to->of->known, differs = to->count > from->count;
    const u32 *restrict theirs = &from->of->known;
    for (u32 left = from->count; left; left -= ENTRIES_AT_ONCE, ours += 2 * ENTRIES_AT_ONCE, theirs += 2 * ENTRIES_AT_ONCE)
        for (int at = 0; at < 2 * ENTRIES_AT_ONCE; at++) ours[at] = MAX(ours[at], theirs[at]), differs |= ours[at] ^ theirs[at];
    return differs != 0;
}

void clocks_learn(u32 thread, vector_t *other) {
    vector_t **own = &cta->knowledge[thread].vector;
    if (!other || other == *own) return;
    for (u32 age = 0; age < REMEMBERED; age++) {
        u32 at = (latest_join - age) % REMEMBERED;
        if (joins[at].own == *own && joins[at].other == other) return clocks_assign(own, joins[at].result);
    }
    vector_t *result = widened(*own, other->count);
    if (other == &proxy_fence)
        for (entry_t *entry = result->of; entry < result->of + result->count; entry++) entry->fenced = MAX(entry->fenced, entry->known);
    else if (!merge(result, other))
        free(result), result = other;
    u32 at = ++latest_join % REMEMBERED;
    clocks_assign(&joins[at].result, result), clocks_assign(&joins[at].other, other), clocks_assign(&joins[at].own, *own);
    clocks_assign(own, result);
}

void clocks_raise(vector_t **holder, u32 index, u32 known, u32 fenced) {
    entry_t *entry = &writable(holder, index + 1)->of[index];
    entry->known = MAX(entry->known, known), entry->fenced = MAX(entry->fenced, fenced);
}

void clocks_pass_on(pool_t *pool, u32 thread) {
    vector_t *known = cta->knowledge[thread].vector;
    if (known == pool->last) return;
    merge(writable(&pool->sum, known->count), known);
    clocks_assign(&pool->last, known);
}

void clocks_release(pool_t *pool, u32 thread, u32 below) {
    clocks_pass_on(pool, thread);
    u32 fenced = MAX(cta->knowledge[thread].proxy_fenced, cta->warps_proxy_fenced[thread / 32]);
    clocks_raise(&pool->sum, index_in_cluster(cta, thread), below, MIN(fenced, below));
}

void clocks_release_with_warp(pool_t *pool, u32 thread, u32 below) {
    u32 warp = thread / 32;
    clocks_release(pool, thread, below);
    entry_t *entries = pool->sum->of + index_in_cluster(cta, 32 * warp);
    for (u32 lane = 0; lane < 32 && 32 * warp + lane < threads; lane++) {
        u32 known = MIN(below, MAX(cta->between_warps[warp][warp], cta->between_lanes[warp][thread % 32][lane]));
        u32 fenced = MAX(cta->knowledge[32 * warp + lane].proxy_fenced, cta->warps_proxy_fenced[warp]);
        entries[lane].known = MAX(entries[lane].known, known), entries[lane].fenced = MAX(entries[lane].fenced, MIN(fenced, known));
    }
}

void clocks_empty(pool_t *pool) { clocks_assign(&pool->sum, NULL), clocks_assign(&pool->last, NULL); }

void clocks_join_lanes(u32 warp, u32 mask) {
    knowledge_t *lanes = cta->knowledge + 32 * warp;
    mask &= cta->alive[warp];
    u32 first = __builtin_ctz(mask), differs = 0;
    for (u32 rest = mask; rest; rest &= rest - 1) differs |= lanes[__builtin_ctz(rest)].vector != lanes[first].vector;
    if (!differs) return;
    pool_t pool = {0};
    for (u32 rest = mask; rest; rest &= rest - 1) clocks_pass_on(&pool, 32 * warp + __builtin_ctz(rest));
    for (u32 rest = mask; rest; rest &= rest - 1) clocks_assign(&lanes[__builtin_ctz(rest)].vector, pool.sum);
    clocks_empty(&pool);
}

void emu_proxy_fence(thread_t *t, int of_shared, int of_global) {
    if (!launch->is_asynchronous) return;
    now++;
    if (of_global) signals_proxy_fence();
    if (!of_shared) return;
    cta->knowledge[number(t)].proxy_fenced = now;
    cta->warps_proxy_fenced[t->warp] = cta->between_warps[t->warp][t->warp];
    clocks_learn(number(t), &proxy_fence);
}

int clocks_is_fenced(const cta_t *its, u32 writer, u32 stamp, u32 later) {
    entry_t entry = clocks_entry(cta->knowledge[later].vector, index_in_cluster(its, writer));
    if (stamp < entry.fenced) return 1;
    if (stamp < entry.known) return 0;
    /* The two are of one warp, or met at a flag. Where the fence lies between them is not followed. */
    return stamp < its->knowledge[writer].proxy_fenced || stamp < cta->knowledge[later].proxy_fenced ||
           stamp < its->warps_proxy_fenced[writer / 32];
}

u32 clocks_new_agent(void) { return cluster_size * threads + cta->cluster->agents++; }

void clocks_begin_block(void) {
    cta->cluster->agents = 0;
    memset(cta->warps_proxy_fenced, 0, sizeof cta->warps_proxy_fenced);
    for (u32 thread = 0; thread < threads; thread++) clocks_assign(&cta->knowledge[thread].vector, &nothing);
}

void clocks_forget(cta_t *each) {
    for (u32 thread = 0; thread < threads; thread++) clocks_assign(&each->knowledge[thread].vector, NULL);
    for (u32 id = 0; id < BARRIERS; id++) clocks_empty(&each->barriers[id].pool);
    clocks_empty(&each->at_exit), clocks_empty(&each->cluster->arrived), clocks_empty(&each->cluster->at_fences);
    clocks_assign(&each->cluster->opened, NULL);
}
