/* Runs the resident blocks' threads as fibers, and lets them meet at barriers and warp-wide instructions. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "state.h"

/* A thread that loops keeps its block's turn for so many rounds, unless it is seen to poll. */
#define ROUNDS_IN_A_TURN 1024
/* A cooperative grid's blocks all finish at its end, so their first fences count as progress too. Not all: a loop
 * around the grid's barrier may be endless. */
#define FENCES_THAT_ARE_PROGRESS 100
#define INSTRUCTIONS_IN_A_REPORT (1 << 20)
/* A wait at an mbarrier ends in vain when no thread can go on, and now and then while some loop: its thread may have
 * something else to do. After so many times with nothing else happening, it is taken to wait for ever. */
#define MOST_TIME_OUTS 1000
#define YIELDS_IN_A_TIME_OUT (1 << 14)

enum { FINISHED, FAULTED, LACKING }; /* as in native.py */

launch_t *launch;
cta_t *ctas, *cta;
u32 cta_count, cluster_size, threads;
static cluster_t *clusters;
static fiber_t *fibers; /* of all resident blocks */
static u32 warps, *visits;
static int has_yielded, has_polled, is_at_fence; /* any thread, in this turn */
static jmp_buf failure;

void describe_thread(u32 index, char *text) {
    const u32 *tid = fibers[index].thread.tid;
    sprintf(text, "thread (%u,%u,%u)", tid[0], tid[1], tid[2]);
}

void emu_fail(thread_t *t, u32 line, const char *format, ...) {
    char who[64];
    describe_thread(number(t), who);
    int used = sprintf(launch->message, "PTX line %u, %s of block (%u,%u,%u): ", line, who, t->ctaid[0], t->ctaid[1],
                       t->ctaid[2]);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(launch->message + used, sizeof launch->message - used, format, arguments);
    va_end(arguments);
    _longjmp(failure, FAULTED);
}

u64 emu_grid_workspace(thread_t *t) {
    t->wants_grid = 1;
    return launch->grid_workspace;
}

void emu_trap(thread_t *t, u32 line) {
    int wants_grid = t->wants_grid && !launch->grid_workspace;
    emu_fail(t, line, "it executed trap%s", wants_grid ? ", as a grid's sync does unless the launch has `cooperative = true`" : "");
}

void emu_lack(u32 which) {
    launch->lacked = which;
    _longjmp(failure, LACKING);
}

void emu_yield(thread_t *t, u32 line) {
    if (launch->most_loops && (cta->loops += LOOPS_IN_A_TURN) > launch->most_loops)
        emu_fail(t, line, "deadlocked loop: it waits for what no earlier block has written");
    static u32 yields;
    if (launch->is_asynchronous && ++yields % YIELDS_IN_A_TIME_OUT == 0) mbarriers_time_out();
    has_yielded = 1;
    suspend((fiber_t *)t, READY);
}

void note_strong_read(u64 address) {
    static u64 last;
    has_polled |= address == last, last = address;
}

void let_other_blocks_run(thread_t *t) {
    is_at_fence = 1;
    suspend((fiber_t *)t, AT_FENCE);
}

void emu_exit(thread_t *t) {
    ((fiber_t *)t)->state = DONE;
    cta->alive[t->warp] &= ~(1u << t->lane), cta->living--;
    clusters_exit(t);
    stacks_leave();
}

u32 emu_barrier(thread_t *t, u32 line, u32 id, u32 expected, int waits, int aligned, int predicate) {
    fiber_t *fiber = (fiber_t *)t;
    if (id >= BARRIERS || expected % 32) emu_fail(t, line, "there is no barrier %u for %u threads", id, expected);
    barrier_t *barrier = &cta->barriers[id];
    /* A thread that did not wait may come round again before the barrier has opened. */
    while (barrier->arrived[t->warp] >> t->lane & 1) {
        fiber->line = line, fiber->id = id;
        suspend(fiber, AT_BARRIER);
    }
    if (!barrier->arrived[t->warp]) barrier->line[t->warp] = line;
    if (aligned && barrier->line[t->warp] != line)
        emu_fail(t, line, "deadlocked barrier: other threads of this warp wait at the one on line %u",
                 barrier->line[t->warp]);
    barrier->arrived[t->warp] |= 1u << t->lane;
    barrier->expected = expected, barrier->predicates += !!predicate, barrier->arrivals++;
    if (launch->is_asynchronous) clocks_release(&barrier->pool, number(t), ++now);
    if (!waits) return 0;
    fiber->line = line, fiber->id = id;
    suspend(fiber, AT_BARRIER);
    return fiber->result;
}

/* As on the hardware, whole warps are counted, and threads that have exited are not waited for. */
static int open_barrier(u32 id) {
    barrier_t *barrier = &cta->barriers[id];
    fiber_t *own = cta->fibers;
    u32 complete = 0, living = 0, waiting = 0, *alive = cta->alive;
    if (!barrier->arrivals) return 0;
    for (u32 warp = 0; warp < warps; warp++) {
        living |= (u32)!!alive[warp] << warp;
        complete |= (u32)(barrier->arrived[warp] && !(alive[warp] & ~barrier->arrived[warp])) << warp;
    }
    if (barrier->expected ? 32 * (u32)__builtin_popcount(complete) < barrier->expected : living & ~complete) return 0;
    for (u32 index = 0; index < threads; index++)
        if (complete >> index / 32 & 1 && own[index].state == AT_BARRIER && own[index].id == id) {
            own[index].state = READY, own[index].result = barrier->arrivals << 16 | barrier->predicates;
            waiting |= 1u << index / 32;
            if (launch->is_asynchronous) clocks_learn(index, barrier->pool.sum);
        }
    if (living & ~waiting)
        order_warps(complete, waiting);
    else
        order_block();
    barrier->arrivals = barrier->predicates = 0;
    for (u32 warp = 0; warp < warps; warp++) {
        if (complete >> warp & 1) barrier->arrived[warp] = 0;
        barrier->arrivals += __builtin_popcount(barrier->arrived[warp]);
    }
    if (!barrier->arrivals) clocks_empty(&barrier->pool);
    launch->counts.barriers++;
    return 1;
}

const u64 *emu_exchange(thread_t *t, u32 line, u32 kind, u32 mask, u64 value, u32 *present) {
    fiber_t *fiber = (fiber_t *)t;
    if (!(mask >> t->lane & 1)) emu_fail(t, line, "its own lane is not in the member mask 0x%08x", mask);
    fiber->line = line, fiber->id = kind, fiber->mask = mask, fiber->value = value;
    suspend(fiber, AT_EXCHANGE);
    *present = fiber->result;
    return fiber->gathered;
}

u64 emu_shuffle(thread_t *t, u32 line, u32 mode, u32 a, u32 b, u32 c, u32 mask) {
    enum { FROM_BELOW, FROM_ABOVE, BUTTERFLY, INDEXED };
    u32 present;
    const u64 *values = emu_exchange(t, line, mode, mask, a, &present);
    int lane = t->lane, offset = b & 31, segment = c >> 8 & 31, limit = (lane & segment) | (c & 31 & ~segment);
    int source = mode == FROM_BELOW   ? lane - offset
                 : mode == FROM_ABOVE ? lane + offset
                 : mode == BUTTERFLY  ? lane ^ offset
                                      : (lane & segment) | (offset & ~segment);
    int in_range = mode == FROM_BELOW ? source >= limit : source <= limit;
    if (!in_range) source = lane;
    /* What an absent lane gives is undefined. As a float this is NaN, so it shows if it is used. */
    return (u64)in_range << 32 | (present >> source & 1 ? (u32)values[source] : 0xffdeadffu);
}

u32 emu_active_mask(thread_t *t, u32 line) {
    fiber_t *fiber = (fiber_t *)t;
    fiber->line = line;
    suspend(fiber, AT_ACTIVE_MASK);
    return fiber->result;
}

/* Lets go the lanes of one warp that have all that they wait for. Returns whether there were any. */
static int gather(u32 warp) {
    fiber_t *lanes = cta->fibers + 32 * warp;
    const u32 *alive = cta->alive;
    int released = 0;
    for (u32 left = alive[warp]; left; left &= left - 1) {
        fiber_t *first = &lanes[__builtin_ctz(left)];
        int state = first->state;
        if (state != AT_EXCHANGE && state != AT_ACTIVE_MASK) continue;
        u32 group = 0;
        u64 values[32] = {0};
        for (u32 rest = alive[warp]; rest; rest &= rest - 1) {
            fiber_t *other = &lanes[__builtin_ctz(rest)];
            int same = state == AT_EXCHANGE ? other->id == first->id && other->mask == first->mask
                                            : other->line == first->line;
            if (other->state == state && same) group |= rest & -rest, values[other - lanes] = other->value;
        }
        if (state == AT_EXCHANGE && group != (first->mask & alive[warp])) continue;
        for (u32 rest = group; rest; rest &= rest - 1) {
            fiber_t *member = &lanes[__builtin_ctz(rest)];
            member->state = READY, member->result = group;
            memcpy(member->gathered, values, sizeof values);
        }
        if (state == AT_EXCHANGE) order_lanes(warp, group == alive[warp] ? ~0u : group);
        released = 1;
    }
    return released;
}

static void report_deadlock(void) {
    fiber_t *first = fibers, *other = NULL, *end = fibers + (u64)cta_count * threads;
    warpgroups_report_deadlock(), mbarriers_report_deadlock();
    while (first->state == DONE) first++;
    for (fiber_t *each = first; each < end && !other; each++)
        if (each->state != DONE && each->line != first->line) other = each;
    if (!other) emu_fail(&first->thread, first->line, "deadlocked barrier: it waits for threads that cannot come");
    char who[128];
    const u32 *id = other->thread.ctaid;
    describe_thread(number(&other->thread), who);
    if (other->thread.place != first->thread.place) sprintf(strchr(who, 0), " of block (%u,%u,%u)", id[0], id[1], id[2]);
    emu_fail(&first->thread, first->line, "deadlocked barrier: it waits here while %s waits on line %u", who,
             other->line);
}

/* A warp goes through a basic block as often as its busiest lane does. */
static void count_visits(void) {
    const fiber_t *own = cta->fibers;
    for (u32 warp = 0; warp < warps; warp++)
        for (u32 block = 0; block < launch->basic_blocks; block++) {
            u32 most = 0;
            for (u32 index = 32 * warp; index < 32 * warp + 32 && index < threads; index++)
                if (own[index].thread.visits[block] > most) most = own[index].thread.visits[block];
            launch->warp_visits[block] += most;
        }
    for (u32 index = 0; index < threads; index++) launch->counts.thread_instructions += own[index].thread.clock;
}

static void unravel(u64 number, const u32 *extent, u32 *place) {
    place[0] = number % extent[0], place[1] = number / extent[0] % extent[1], place[2] = number / extent[0] / extent[1];
}

static void forget_asynchronous(cta_t *each) {
    clocks_forget(each), mbarriers_forget(each), tensor_maps_forget(each), warpgroups_forget(each);
}

static void begin_block(u64 cluster, u32 rank) {
    const u32 *grid = launch->grid, *size = launch->block;
    place_t *place = &cta->place;
    *place = (place_t){.cluster_ctarank = rank, cluster_size, launch->is_explicit_cluster};
    for (int axis = 0; axis < 3; axis++)
        place->cluster_nctaid[axis] = launch->cluster[axis], place->nclusterid[axis] = grid[axis] / launch->cluster[axis];
    unravel(cluster, place->nclusterid, place->clusterid), unravel(rank, launch->cluster, place->cluster_ctaid);
    u32 id[3], *own_visits = visits + (cta->fibers - fibers) * launch->basic_blocks;
    for (int axis = 0; axis < 3; axis++) id[axis] = place->clusterid[axis] * launch->cluster[axis] + place->cluster_ctaid[axis];
    if (launch->is_asynchronous) forget_asynchronous(cta);
    memset(cta->barriers, 0, sizeof cta->barriers);
    memset(cta->alive, 0, sizeof cta->alive);
    memset(cta->knowledge, 0, sizeof *cta->knowledge * threads);
    memset(own_visits, 0, sizeof *visits * threads * launch->basic_blocks);
    cta->loops = cta->turns_at_fences = 0, cta->living = threads;
    clusters_begin_block();
    order_block();
    memory_begin_block();
    if (launch->is_asynchronous) clocks_begin_block(), tiles_begin_block();
    signals_begin_block(id[0] + grid[0] * (id[1] + (u64)grid[1] * id[2]));
    for (u32 index = 0; index < threads; index++) {
        fiber_t *fiber = &cta->fibers[index];
        fiber->thread = (thread_t){
            .tid = {index % size[0], index / size[0] % size[1], index / size[0] / size[1]},
            .ntid = {size[0], size[1], size[2]},
            .ctaid = {id[0], id[1], id[2]},
            .nctaid = {grid[0], grid[1], grid[2]},
            .lane = index % 32,
            .warp = index / 32,
            .dynamic_shared = launch->dynamic_shared,
            .total_shared = launch->total_shared,
            .place = place,
            .visits = own_visits + (u64)index * launch->basic_blocks,
        };
        fiber->state = READY, fiber->fresh = 1;
        cta->alive[index / 32] |= 1u << index % 32;
    }
}

/* Runs each thread of the block that can run, until it must wait. Returns whether anything happened. */
static int run_round(void) {
    cta_t *own = cta;
    int moved = 0;
    for (u32 warp = 0; warp < warps; warp++) {
        for (u32 lanes = own->alive[warp]; lanes; lanes &= lanes - 1) {
            fiber_t *fiber = &own->fibers[32 * warp + __builtin_ctz(lanes)];
            if (fiber->state == READY) stacks_run(fiber), moved = 1;
        }
        requests_flush();
        moved |= gather(warp);
        for (u32 id = 0; id < BARRIERS; id++)
            if (own->barriers[id].expected) moved |= open_barrier(id); /* before more arrive than it counts */
    }
    for (u32 id = 0; id < BARRIERS; id++) moved |= open_barrier(id);
    return moved;
}

static void report_progress(u64 instructions) {
    static u64 unreported;
    if (launch->progress && (unreported += instructions) >= INSTRUCTIONS_IN_A_REPORT) unreported = 0, launch->progress();
}

/* Runs the block until it ends, or may be waiting for another. Returns whether anything happened. */
static int take_turn(void) {
    turn_began = ++now;
    signals_begin_turn();
    stacks_take();
    for (u32 index = 0; launch->grid_workspace && index < threads; index++)
        if (cta->fibers[index].state == AT_FENCE) cta->fibers[index].state = READY;
    int moved = has_yielded = has_polled = is_at_fence = 0;
    for (u32 rounds = 0; cta->living && run_round(); has_yielded = 0) {
        moved = 1;
        if (cta_count > 1 && has_yielded && (has_polled || ++rounds == ROUNDS_IN_A_TURN)) break;
    }
    requests_end_turn();
    if (is_at_fence && cta->turns_at_fences++ < FENCES_THAT_ARE_PROGRESS) report_progress(INSTRUCTIONS_IN_A_REPORT);
    if (cta->living) return moved;
    u64 before = launch->counts.thread_instructions;
    clusters_end_block();
    if (launch->is_asynchronous) tiles_end_block(), mbarriers_end_block();
    count_visits();
    report_progress(launch->counts.thread_instructions - before + 50 * threads);
    return 1;
}

/* Of one cluster or, in a cooperative launch, of all. */
static void run_residents(u64 first_cluster) {
    if (now >= 1u << 30) {
        order_reset();
        races_begin_launch();
        for (cta = ctas; cta < ctas + cta_count; cta++) memory_end_launch(cta), memory_begin_launch(cta);
    }
    residents_began = ++now;
    for (cta = ctas; cta < ctas + cta_count; cta++)
        begin_block(first_cluster + (cta - ctas) / cluster_size, (cta - ctas) % cluster_size);
    u64 events = mbarrier_events;
    for (u32 living = 1, time_outs = 0; living;) {
        int moved = living = 0;
        for (cta = ctas; cta < ctas + cta_count; cta++)
            if (cta->living) moved |= take_turn(), living |= cta->living;
        if (!living || moved) continue;
        time_outs = events == mbarrier_events ? time_outs + 1 : 0, events = mbarrier_events;
        if (time_outs == MOST_TIME_OUTS || !mbarriers_time_out()) report_deadlock();
    }
}

static void begin_launch(void) {
    threads = launch->block[0] * launch->block[1] * launch->block[2], warps = (threads + 31) / 32;
    cluster_size = launch->cluster[0] * launch->cluster[1] * launch->cluster[2];
    cta_count = launch->grid_workspace ? launch->grid[0] * launch->grid[1] * launch->grid[2] : cluster_size;
    ctas = zeroed(cta_count, sizeof *ctas), clusters = zeroed(cta_count / cluster_size, sizeof *clusters);
    fibers = resized(NULL, sizeof *fibers * cta_count * threads);
    visits = resized(NULL, sizeof *visits * cta_count * threads * launch->basic_blocks);
    for (u32 index = 0; index < cta_count; index++) {
        cta_t *each = &ctas[index];
        each->fibers = fibers + (u64)index * threads;
        each->cluster = &clusters[index / cluster_size], each->cluster->ctas = each - index % cluster_size;
        each->between_lanes = zeroed(warps, sizeof *each->between_lanes);
        each->knowledge = zeroed(threads, sizeof *each->knowledge);
        if (launch->is_asynchronous) each->mbarrier_at = zeroed(launch->shared_span / 8, sizeof *each->mbarrier_at);
        memory_begin_launch(each);
    }
    now = 1;
    stacks_begin_launch();
    races_begin_launch();
}

/* Runs these clusters, numbered with x fastest. Without clusters each is a block, and a cooperative launch has just
 * the number 0, for all. Returns FINISHED, FAULTED with `given->message` set, or LACKING. */
__attribute__((visibility("default"))) int emu_run(launch_t *given, const u64 *numbers, u64 count) {
    launch = given;
    if (!launch->continues) begin_launch();
    requests_begin_launch();
    switch (_setjmp(failure)) {
    case FAULTED:
        return FAULTED;
    case LACKING:
        return LACKING;
    }
    for (u64 index = 0; index < count; index++) run_residents(numbers[index]);
    return FINISHED;
}

/* After a launch's last call of `emu_run`. */
__attribute__((visibility("default"))) void emu_finish(void) {
    races_end_launch();
    for (cta_t *each = ctas; each < ctas + cta_count; each++) {
        if (each->mbarrier_at) forget_asynchronous(each), free(each->mbarrier_at), free(each->chunks);
        memory_end_launch(each), free(each->between_lanes), free(each->knowledge), free(each->parked);
    }
    free(ctas), free(clusters), free(fibers), free(visits);
    ctas = NULL, clusters = NULL, fibers = NULL, visits = NULL, cta_count = 0;
}
