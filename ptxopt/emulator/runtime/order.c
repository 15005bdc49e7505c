/* Which accesses are ordered by barriers. Each access is stamped with `now`, which every barrier advances.
 * A thread knows of another's accesses that are stamped below the entry for the two of them. */
#include <string.h>

#include "state.h"

u32 now, known_to_all, block_began;
static u32 between_warps[MAX_WARPS][MAX_WARPS]; /* [the one who knows][of whom] */
static u32 between_lanes[MAX_WARPS][32][32];
static u32 released[MAX_THREADS], acquired[MAX_THREADS];

void order_reset(void) {
    memset(released, 0, sizeof released);
    memset(acquired, 0, sizeof acquired);
    memset(between_warps, 0, sizeof between_warps);
    memset(between_lanes, 0, sizeof between_lanes);
    now = known_to_all = 1;
}

void order_block(void) { known_to_all = ++now; }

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

void order_warps(u32 arrived, u32 waiting) { join(between_warps, arrived, waiting); }

void order_lanes(u32 warp, u32 mask) {
    if (mask == ~0u)
        between_warps[warp][warp] = ++now;
    else
        join(between_lanes[warp], mask, mask);
}

/* Locks and flags. Which word the two threads met at is not followed, so this errs towards silence. */
void emu_fence(thread_t *t, int is_wide) {
    released[number(t)] = ++now;
    if (t->observed) acquired[number(t)] = now;
    signals_fence(is_wide);
}

int ordered_slowly(u32 earlier, u32 stamp, u32 later) {
    if (stamp < released[earlier] && stamp < acquired[later]) return 1;
    if (stamp < between_warps[later / 32][earlier / 32]) return 1;
    return earlier / 32 == later / 32 && stamp < between_lanes[later / 32][later % 32][earlier % 32];
}
