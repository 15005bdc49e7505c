/* A cluster's barrier, and which of its blocks' shared memory a thread may reach. */
#include <string.h>

#include "state.h"

void clusters_begin_block(void) {
    cluster_t *cluster = cta->cluster;
    cluster->phase = 0, cluster->living = cluster->missing = cluster_size * threads;
    memset(cta->published, 0, sizeof cta->published);
    cta->most_waits = 0, cta->visitor.thread = NULL;
}

static void count_arrival(cluster_t *cluster) {
    if (--cluster->missing || !cluster->living) return;
    cluster->phase++, cluster->missing = cluster->living;
    for (cta_t *each = cluster->ctas; each < cluster->ctas + cluster_size; each++) {
        each->published[cluster->phase % PHASES] = each->published[(cluster->phase - 1) % PHASES];
        for (fiber_t *fiber = each->fibers; fiber < each->fibers + threads; fiber++)
            if (fiber->state == AT_CLUSTER_BARRIER) fiber->state = READY;
    }
    clocks_assign(&cluster->opened, cluster->arrived.sum);
    signals_pool(cluster);
    launch->counts.barriers += cluster_size;
}

/* A relaxed arrival releases only what a fence has. */
void emu_cluster_arrive(thread_t *t, u32 line, int releases) {
    knowledge_t *own = &cta->knowledge[number(t)];
    u32 phase = cta->cluster->phase, *of_all = &cta->published[phase % PHASES];
    if (own->arrivals > phase) emu_fail(t, line, "it arrives at the cluster's barrier again, before that has opened");
    own->published[phase % PHASES] = releases ? ++now : own->published[(phase - 1) % PHASES];
    if (releases && cta->known_to_all > *of_all) *of_all = cta->known_to_all;
    if (cta->fenced_widely > *of_all) *of_all = cta->fenced_widely;
    if (launch->is_asynchronous) clocks_release(&cta->cluster->arrived, number(t), releases ? now : own->released);
    own->arrivals++;
    count_arrival(cta->cluster);
}

void emu_cluster_wait(thread_t *t, u32 line) {
    knowledge_t *own = &cta->knowledge[number(t)];
    if (own->waits == own->arrivals) emu_fail(t, line, "deadlocked barrier: it waits at the cluster's, but has not arrived");
    ((fiber_t *)t)->line = line;
    if (own->arrivals > cta->cluster->phase) suspend((fiber_t *)t, AT_CLUSTER_BARRIER);
    own->waits = own->arrivals;
    if (launch->is_asynchronous) clocks_learn(number(t), cta->cluster->opened);
    if (own->waits > cta->most_waits) cta->most_waits = own->waits;
}

/* The barrier does not wait for a thread that has exited. */
void clusters_exit(thread_t *t) {
    cta->cluster->living--;
    if (launch->is_asynchronous) clocks_pass_on(&cta->at_exit, number(t));
    if (launch->is_asynchronous && cluster_size > 1) clocks_pass_on(&cta->cluster->arrived, number(t));
    if (cta->knowledge[number(t)].arrivals == cta->cluster->phase) count_arrival(cta->cluster);
}

static u32 phases_known_to(u32 thread) {
    u32 own = cta->knowledge[thread].waits;
    return own > cta->waits_of_all ? own : cta->waits_of_all;
}

int clusters_order(const cta_t *its, u32 earlier, u32 stamp, u32 later) {
    const knowledge_t *other = &its->knowledge[earlier];
    u32 phases = phases_known_to(later), last = (phases - 1) % PHASES;
    if (!phases) return 0;
    return other->arrivals < phases /* so it had exited */ || stamp < other->published[last] || stamp < its->published[last];
}

cta_t *clusters_reach(thread_t *t, u32 line, int kind, u32 rank) {
    cta_t *owner = &cta->cluster->ctas[rank];
    const u32 *id = owner->fibers->thread.ctaid;
    if (owner != cta && (!owner->living || !phases_known_to(number(t))))
        emu_fail(t, line, "it %s the shared memory of block (%u,%u,%u), which %s", VERBS[kind], id[0], id[1], id[2],
                 owner->living ? "may not have started; synchronize the cluster first"
                               : "has exited; synchronize the cluster before a block exits");
    return owner;
}

cta_t *clusters_owner(thread_t *t, u32 line, u64 address, u32 *offset) {
    u32 rank = emu_rank_of(t, address);
    if (address >> WINDOW_BITS > SHARED || rank >= cluster_size) emu_fail(t, line, "an address is out of bounds: it must be in shared memory");
    *offset = address % (1 << RANK_SHIFT);
    return clusters_reach(t, line, UPDATE, rank);
}

cta_t *clusters_visit(thread_t *t, const site_t *site, int kind, u32 rank) {
    cta_t *owner = clusters_reach(t, site->line, kind, rank);
    if (owner == cta) return owner;
    u32 phase = cta->knowledge[number(t)].arrivals;
    if (!owner->visitor.thread || phase >= owner->visitor.phase) owner->visitor = (visit_t){t, site->line, phase, now};
    return owner;
}

/* That the visitor came in time was luck, unless the block has waited for it since. */
void clusters_require_waited_for(const visit_t *visit) {
    const u32 *id = cta->fibers->thread.ctaid;
    if (!visit->thread || cta->most_waits > visit->phase || signals_order_across(visit->stamp)) return;
    u32 index = visit->thread->place->cluster_ctarank * threads + number(visit->thread);
    if (launch->is_asynchronous && visit->stamp < clocks_entry(cta->at_exit.sum, index).known) return;
    emu_fail(visit->thread, visit->line,
             "it uses the shared memory of block (%u,%u,%u), which may have exited; synchronize the cluster before a block exits",
             id[0], id[1], id[2]);
}

void clusters_end_block(void) { clusters_require_waited_for(&cta->visitor); }

u64 emu_map_address(thread_t *t, u32 line, u64 address, u32 rank) {
    if (rank >= cluster_size) emu_fail(t, line, "the rank %u is out of bounds: the cluster has %u blocks", rank, cluster_size);
    u64 own = address & ~(0xffull << RANK_SHIFT);
    return rank == t->place->cluster_ctarank ? own : own | (rank + 1) << RANK_SHIFT;
}

u32 emu_rank_of(thread_t *t, u64 address) {
    u32 field = (u32)address >> RANK_SHIFT;
    return field ? field - 1 : t->place->cluster_ctarank;
}
