/* Which accesses are ordered by barriers. Each access is stamped with `now`, which every barrier advances.
 * A thread knows of another's accesses that are stamped below the entry for the two of them. */
#include <string.h>

#include "state.h"

u32 now, residents_began, turn_began;

void order_reset(void) {
    for (cta_t *each = ctas; each < ctas + cta_count; each++) {
        memset(each->between_warps, 0, sizeof each->between_warps);
        memset(each->between_lanes, 0, sizeof *each->between_lanes * ((threads + 31) / 32));
    }
    now = 1;
}

void order_block(void) { cta->known_to_all = ++now, cta->waits_of_all = cta->most_waits; }

/* All who wait learn what any who arrived did or knew. */
static void join(u32 (*known)[32], u32 arrived, u32 waiting) {
    u32 merged[32] = {0};
    now++;
    for (int from = 0; from < 32; from++)
        if (arrived >> from & 1) {
            for (int of = 0; of < 32; of++) merged[of] = known[from][of] > merged[of] ? known[from][of] : merged[of];
            merged[from] = now;
        }
    for (int to = 0; to < 32; to++)
        if (waiting >> to & 1) memcpy(known[to], merged, sizeof merged);
}

void order_warps(u32 arrived, u32 waiting) { join(cta->between_warps, arrived, waiting); }

void order_lanes(u32 warp, u32 mask) {
    if (launch->is_asynchronous) clocks_join_lanes(warp, mask);
    if (mask == ~0u)
        cta->between_warps[warp][warp] = ++now;
    else
        join(cta->between_lanes[warp], mask, mask);
}

/* Locks and flags. Which word the two threads met at is not followed, so this errs towards silence. */
void emu_fence(thread_t *t, int is_wide) {
    /* Who waits for this block's last signal must read it before the next, or would seem to know of all that came
     * between: no race between two of a grid's barriers would be found. */
    if (is_wide && launch->grid_workspace) let_other_blocks_run(t);
    knowledge_t *own = &cta->knowledge[number(t)];
    own->released = ++now;
    if (t->observed) own->acquired = now;
    signals_fence(is_wide);
    if (!launch->is_asynchronous) return;
    clocks_pass_on(&cta->cluster->at_fences, number(t));
    if (t->observed) clocks_learn(number(t), cta->cluster->at_fences.sum);
}

static int ordered_in_warp(u32 earlier, u32 stamp, u32 later) {
    u32 warp = later / 32;
    return earlier == later || stamp < cta->between_warps[warp][warp] || stamp < cta->between_lanes[warp][later % 32][earlier % 32];
}

/* One lane often releases for its warp, and one acquires for it. */
static __attribute__((noinline)) int ordered_by_fences(u32 earlier, u32 stamp, u32 later) {
    const knowledge_t *of = cta->knowledge;
    if (earlier / 32 == later / 32) return stamp < of[earlier].released && stamp < of[later].acquired;
    int is_released = 0;
    for (u32 lane = earlier / 32 * 32; !is_released && lane < earlier / 32 * 32 + 32 && lane < threads; lane++)
        is_released = stamp < of[lane].released && ordered_in_warp(earlier, stamp, lane);
    for (u32 lane = later / 32 * 32; is_released && lane < later / 32 * 32 + 32 && lane < threads; lane++)
        if (stamp < of[lane].acquired && ordered_in_warp(lane, of[lane].acquired, later)) return 1;
    return 0;
}

static int ordered_by_clocks(const cta_t *its, u32 earlier, u32 stamp, u32 later) {
    return launch->is_asynchronous && stamp < clocks_entry(cta->knowledge[later].vector, index_in_cluster(its, earlier)).known;
}

int ordered_slowly(u32 earlier, u32 stamp, u32 later) {
    if (stamp < cta->between_warps[later / 32][earlier / 32]) return 1;
    if (earlier / 32 == later / 32 && stamp < cta->between_lanes[later / 32][later % 32][earlier % 32]) return 1;
    if (ordered_by_clocks(cta, earlier, stamp, later)) return 1;
    if (stamp < cta->fenced && ordered_by_fences(earlier, stamp, later)) return 1;
    return cta->most_waits && clusters_order(cta, earlier, stamp, later);
}

int ordered_across(u32 earlier, u32 stamp, u32 later) {
    const cta_t *its = cluster_size > 1 && stamp >= residents_began ? resident_at(stamp) : NULL;
    if (its && its->cluster == cta->cluster) {
        if (clusters_order(its, earlier, stamp, later) || ordered_by_clocks(its, earlier, stamp, later)) return 1;
        /* A flag in shared memory, which one thread often reads for its block. */
        for (u32 reader = 0; stamp < its->fenced_widely && reader < threads; reader++) {
            u32 acquired = cta->knowledge[reader].acquired;
            if (stamp < acquired && ordered(reader, acquired, later)) return 1;
        }
    }
    return signals_order_across(stamp);
}
