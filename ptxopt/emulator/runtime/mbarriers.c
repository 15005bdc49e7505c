/* mbarrier objects. One's state is kept beside shared memory, whose eight bytes only say that it is valid.
 *
 * Copies complete as they are issued, so the order of events here is just one of many. Each operation is therefore held
 * to what its thread knows, by its vector clock: if another order could have put it in another phase, that is a fault.
 */
#include <stdio.h>
#include <string.h>

#include "state.h"

#define MOST_COUNT ((1 << 20) - 1)
#define VALID 0x7fc17fc17fc17fc1ull /* NaN, as any float */

struct mbarrier {
    cta_t *owner;
    u32 offset, agent;
    u32 phases, first_phase; /* completed ones. The count goes on if it is initialized again, as its agent's must */
    u32 expected, pending;   /* arrivals */
    struct tally {
        u32 announced, copied; /* bytes */
        u32 line;              /* that announced some last */
        u32 has_copies;
    } current, previous;
    u32 last_thread, last_stamp; /* of the arrival that completed a phase last */
    pool_t pool;
    vector_t *completed;
    u32 asked[MAX_WARPS]; /* the lanes that have been told that the phase is not complete */
    visit_t visitor;      /* the latest from another block */
    mbarrier_t *next;
};

u64 mbarrier_events;

void mbarriers_forget(cta_t *each) {
    for (mbarrier_t *barrier; (barrier = each->mbarriers); free(barrier)) {
        each->mbarriers = barrier->next, each->mbarrier_at[barrier->offset / 8] = NULL;
        clocks_empty(&barrier->pool), clocks_assign(&barrier->completed, NULL);
    }
}

mbarrier_t *mbarriers_find(thread_t *t, u32 line, cta_t *owner, u32 offset) {
    const site_t site = {line, 0, SHARED, 8, ORDERED};
    if (offset % 8) emu_fail(t, line, "the mbarrier's address is misaligned");
    memory_require_shared(t, line, UPDATE, owner, offset, 8);
    mbarrier_t *barrier = owner->mbarrier_at[offset / 8];
    if (!barrier || *(u64 *)(owner->shared + offset) != VALID)
        emu_fail(t, line, "there is no mbarrier at byte %u%s: none was initialized before, or it was invalidated or overwritten", offset,
                 memory_whose(owner));
    memory_in_shared(t, &site, UPDATE, owner, offset);
    if (owner != cta) barrier->visitor = (visit_t){t, line, cta->knowledge[number(t)].arrivals, now};
    return barrier;
}

static mbarrier_t *mbarrier_at(thread_t *t, u32 line, u64 address) {
    u32 offset;
    cta_t *owner = clusters_owner(t, line, address, &offset);
    return mbarriers_find(t, line, owner, offset);
}

static u32 phases_known(const thread_t *t, const mbarrier_t *barrier) {
    return MAX(barrier->first_phase, clocks_entry(cta->knowledge[number(t)].vector, barrier->agent).known);
}

static int knows_of(const thread_t *t, u32 index, u32 below) {
    if (below <= clocks_entry(cta->knowledge[number(t)].vector, index).known) return 1;
    return index / threads == cta->place.cluster_ctarank && ordered(index % threads, below - 1, number(t));
}

/* A thread also knows that a phase without copies is complete if it knows of each arrival. */
static u32 phases_inferred(const thread_t *t, const mbarrier_t *barrier) {
    u32 known = phases_known(t, barrier);
    if (known == barrier->phases || barrier->previous.has_copies || !knows_of(t, barrier->last_thread, barrier->last_stamp)) return known;
    for (u32 index = 0; index < cluster_size * threads; index++)
        if (!knows_of(t, index, barrier->completed->of[index].known)) return known;
    clocks_learn(number(t), barrier->completed);
    return barrier->phases;
}

static void require_current_phase(thread_t *t, u32 line, const mbarrier_t *barrier, int is_copy) {
    if (phases_inferred(t, barrier) == barrier->phases) return;
    u32 phase = barrier->phases - barrier->first_phase;
    if (is_copy && barrier->previous.has_copies && !barrier->current.announced)
        emu_fail(t, line, "wrong byte count or phase: the mbarrier at byte %u%s was told on line %u to expect %u bytes, which earlier copies "
                 "have brought, and nothing has waited for those before this one", barrier->offset, memory_whose(barrier->owner),
                 barrier->previous.line, barrier->previous.announced);
    emu_fail(t, line, "wrong phase: it counts for phase %u of the mbarrier at byte %u%s, but nothing makes it wait until phase %u is complete",
             phase, barrier->offset, memory_whose(barrier->owner), phase - 1);
}

static void wake(const mbarrier_t *barrier) {
    for (u32 warp = 0; warp < (threads + 31) / 32; warp++)
        for (u32 lanes = barrier->asked[warp]; lanes; lanes &= lanes - 1) {
            fiber_t *fiber = &barrier->owner->fibers[32 * warp + __builtin_ctz(lanes)];
            if (fiber->state == AT_MBARRIER && fiber->id == barrier->offset) fiber->state = READY;
        }
}

static void settle(thread_t *t, u32 line, mbarrier_t *barrier) {
    const struct tally *tally = &barrier->current;
    mbarrier_events++;
    if ((u32)abs((s32)(tally->announced - tally->copied)) > MOST_COUNT || (!barrier->pending && tally->copied > tally->announced)) {
        char where[32] = "";
        if (tally->line) sprintf(where, ", as told on line %u", tally->line);
        emu_fail(t, line, "wrong byte count: the mbarrier at byte %u%s expects %u bytes%s, but its copies bring %u", barrier->offset,
                 memory_whose(barrier->owner), tally->announced, where, tally->copied);
    }
    if (barrier->pending || tally->copied != tally->announced) return;
    clocks_raise(&barrier->pool.sum, barrier->agent, ++barrier->phases, 0);
    clocks_assign(&barrier->completed, barrier->pool.sum);
    barrier->last_thread = index_in_cluster(cta, number(t)), barrier->last_stamp = now;
    barrier->previous = *tally, barrier->current = (struct tally){0}, barrier->pending = barrier->expected;
    launch->counts.mbarrier_phases++;
    wake(barrier);
}

static void count_down(thread_t *t, u32 line, mbarrier_t *barrier, u32 count) {
    if (count > barrier->pending)
        emu_fail(t, line, "wrong phase: %u arrive at the mbarrier at byte %u%s, whose phase awaits %u more and %d bytes", count, barrier->offset,
                 memory_whose(barrier->owner), barrier->pending, (s32)(barrier->current.announced - barrier->current.copied));
    barrier->pending -= count;
}

void emu_mbarrier_set(thread_t *t, u32 line, u64 address, int is_valid, u32 count) {
    const site_t site = {line, 0, SHARED, 8, PLAIN};
    u32 offset;
    if (clusters_owner(t, line, address, &offset) != cta) emu_fail(t, line, "the mbarrier is another block's");
    if (offset % 8) emu_fail(t, line, "the mbarrier's address is misaligned");
    if (is_valid && (!count || count > MOST_COUNT)) emu_fail(t, line, "an mbarrier cannot count %u arrivals", count);
    *(u64 *)memory_in_shared(t, &site, STORE, cta, offset) = is_valid ? VALID : ~0ull;
    mbarrier_t *barrier = cta->mbarrier_at[offset / 8];
    if (!barrier) {
        barrier = cta->mbarrier_at[offset / 8] = zeroed(0, sizeof *barrier);
        *barrier = (mbarrier_t){cta, offset, clocks_new_agent(), .next = cta->mbarriers};
        cta->mbarriers = barrier;
    }
    if (barrier->current.has_copies || (barrier->previous.has_copies && phases_known(t, barrier) < barrier->phases))
        emu_fail(t, line, "shared-memory race: it %s the mbarrier at byte %u, but a copy that signals it was not waited for",
                 is_valid ? "initializes" : "invalidates", offset);
    barrier->first_phase = barrier->phases, barrier->expected = barrier->pending = count;
    barrier->current = barrier->previous = (struct tally){0};
    memset(barrier->asked, 0, sizeof barrier->asked);
}

u64 emu_mbarrier_arrive(thread_t *t, u32 line, u64 address, u32 count, u32 announced, u32 copied, u32 options) {
    mbarrier_t *barrier = mbarrier_at(t, line, address);
    require_current_phase(t, line, barrier, 0);
    u64 state = (u64)barrier->phases << 32 | barrier->pending;
    count_down(t, line, barrier, count);
    if (options & DROPS) barrier->expected -= count;
    if (announced) barrier->current.announced += announced, barrier->current.line = line;
    barrier->current.copied += copied;
    now++;
    clocks_release_with_warp(&barrier->pool, number(t), options & RELAXED ? cta->knowledge[number(t)].released : now);
    settle(t, line, barrier);
    if (options & CANNOT_COMPLETE && barrier->phases != state >> 32) emu_fail(t, line, "wrong phase: a .noComplete arrival completes one");
    return state;
}

async_t mbarriers_begin_copy(thread_t *t, u32 line, mbarrier_t *barrier, int activity) {
    require_current_phase(t, line, barrier, activity == BULK_COPY);
    return (async_t){barrier->agent, barrier->phases, line, .activity = activity};
}

void mbarriers_end_copy(thread_t *t, u32 line, mbarrier_t *barrier, u32 bytes) {
    barrier->current.copied += bytes, barrier->current.has_copies = 1;
    clocks_release_with_warp(&barrier->pool, number(t), ++now);
    settle(t, line, barrier);
}

void emu_mbarrier_track_copies(thread_t *t, u32 line, u64 address, int arrives) {
    mbarrier_t *barrier = mbarrier_at(t, line, address);
    memory_deliver_copies(t, mbarriers_begin_copy(t, line, barrier, SMALL_COPY));
    count_down(t, line, barrier, arrives);
    mbarriers_end_copy(t, line, barrier, 0);
}

/* A thread that cannot know the answer is told "not yet" once, as it may be on a GPU. When it asks again, it sleeps. */
u32 emu_mbarrier_test(thread_t *t, u32 line, u64 address, u64 state, int is_parity) {
    fiber_t *fiber = (fiber_t *)t;
    mbarrier_t *barrier = mbarrier_at(t, line, address);
    if (barrier->owner != cta) emu_fail(t, line, "it waits at another block's mbarrier");
    u32 known = phases_inferred(t, barrier), *asked = &barrier->asked[t->warp], lane = 1u << t->lane;
    u32 needed = is_parity ? known + ((known - barrier->first_phase - 1 - state) & 1) : (state >> 32) + 1;
    if (needed > known && !(*asked & lane)) return *asked |= lane, 0;
    if (needed > barrier->phases) {
        fiber->line = line, fiber->id = barrier->offset;
        suspend(fiber, AT_MBARRIER);
        if (needed > barrier->phases) return 0;
    }
    if (needed < barrier->phases)
        emu_fail(t, line, "wrong phase: this wait may return once the mbarrier at byte %u has completed %u phases, but it has completed %u; "
                 "the parity is wrong, or nothing holds the next phase back", barrier->offset, needed - barrier->first_phase,
                 barrier->phases - barrier->first_phase);
    *asked &= ~lane;
    if (needed > known) clocks_learn(number(t), barrier->completed);
    return 1;
}

int mbarriers_time_out(void) {
    int found = 0;
    for (cta_t *each = ctas; each < ctas + cta_count; each++)
        for (fiber_t *fiber = each->fibers; fiber < each->fibers + threads; fiber++)
            if (fiber->state == AT_MBARRIER) fiber->state = READY, found = 1;
    return found;
}

/* A barrier that lacks only bytes is the likeliest cause of all the waiting. */
void mbarriers_report_deadlock(void) {
    for (int any_cause = 0; any_cause < 2; any_cause++)
        for (cta_t *each = ctas; each < ctas + cta_count; each++)
            for (fiber_t *fiber = each->fibers; fiber < each->fibers + threads; fiber++) {
                if (fiber->state != AT_MBARRIER) continue;
                const mbarrier_t *barrier = each->mbarrier_at[fiber->id / 8];
                if (!barrier->pending)
                    emu_fail(&fiber->thread, fiber->line,
                             "wrong byte count: it waits for ever, since the mbarrier at byte %u expects %u bytes, as told on line %u, but its copies bring %u",
                             barrier->offset, barrier->current.announced, barrier->current.line, barrier->current.copied);
                if (any_cause)
                    emu_fail(&fiber->thread, fiber->line,
                             "deadlocked barrier: phase %u of the mbarrier at byte %u lacks %u of its %u arrivals; is the count or the parity wrong?",
                             barrier->phases - barrier->first_phase, barrier->offset, barrier->pending, barrier->expected);
            }
}

void mbarriers_end_block(void) {
    for (const mbarrier_t *barrier = cta->mbarriers; barrier; barrier = barrier->next) clusters_require_waited_for(&barrier->visitor);
}
