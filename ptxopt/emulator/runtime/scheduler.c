/* Runs a block's threads as fibers, and lets them meet at barriers and warp-wide instructions. */
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "state.h"

#define STACK_BYTES (4 << 20) /* address space: only what is used takes memory */
#define STACK_RESERVE (64 << 10)
#define BARRIERS 16

enum { READY, AT_BARRIER, AT_EXCHANGE, AT_ACTIVE_MASK, DONE };

typedef struct {
    thread_t thread; /* first, so that a thread's pointer is its fiber's */
    jmp_buf start, resume;
    char *stack;
    int state, fresh;
    u32 line, id, mask, result; /* of what it waits at */
    u64 value, gathered[32];
} fiber_t;

typedef struct {
    u32 expected, predicates, arrivals;
    u32 arrived[MAX_WARPS], line[MAX_WARPS]; /* each warp's lanes, and where the first of them arrived */
} barrier_t;

launch_t *launch;
static fiber_t fibers[MAX_THREADS], *newborn;
static barrier_t barriers[BARRIERS];
static u32 threads, warps, alive[MAX_WARPS], *visits;
static u64 loops; /* of the running block, roughly */
static jmp_buf scheduler, failure;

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
    _longjmp(failure, 1);
}

static void suspend(fiber_t *fiber, int state) {
    fiber->state = state;
    if (!_setjmp(fiber->resume)) _longjmp(scheduler, 1);
}

void emu_yield(thread_t *t, u32 line) {
    if (launch->most_loops && (loops += LOOPS_IN_A_TURN) > launch->most_loops)
        emu_fail(t, line, "deadlocked loop: it waits for what no earlier block has written");
    suspend((fiber_t *)t, READY);
}

void emu_exit(thread_t *t) {
    ((fiber_t *)t)->state = DONE;
    alive[t->warp] &= ~(1u << t->lane);
    _longjmp(scheduler, 1);
}

u32 emu_push(thread_t *t, u32 line, u32 bytes, u32 alignment) {
    u64 start = (t->stack + alignment - 1) / alignment * alignment;
    if (start + bytes > LOCAL_BYTES || (char *)__builtin_frame_address(0) < ((fiber_t *)t)->stack + 16 * STACK_RESERVE)
        emu_fail(t, line, "the stack overflows");
    t->stack = start + bytes;
    return start;
}

/* A fiber is made once, with makecontext. After that _longjmp moves between stacks, without system calls. */
static void fiber_main(void) {
    fiber_t *volatile fiber = newborn;
    if (!_setjmp(fiber->start)) _longjmp(scheduler, 1);
    launch->entry(&fiber->thread);
    emu_exit(&fiber->thread);
}

static void create(fiber_t *fiber) {
    static ucontext_t context;
    fiber->stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (fiber->stack == MAP_FAILED) abort();
    mprotect(fiber->stack, STACK_RESERVE, PROT_NONE);
    getcontext(&context);
    context.uc_stack.ss_sp = fiber->stack;
    context.uc_stack.ss_size = STACK_BYTES - (fiber - fibers) % 61 * 576; /* or all would share cache sets */
    makecontext(&context, fiber_main, 0);
    newborn = fiber;
    if (!_setjmp(scheduler)) setcontext(&context);
}

static __attribute__((noinline)) void run(fiber_t *fiber) {
    int fresh = fiber->fresh;
    fiber->fresh = 0;
    if (!_setjmp(scheduler)) _longjmp(fresh ? fiber->start : fiber->resume, 1);
}

u32 emu_barrier(thread_t *t, u32 line, u32 id, u32 expected, int waits, int aligned, int predicate) {
    fiber_t *fiber = (fiber_t *)t;
    if (id >= BARRIERS || expected % 32) emu_fail(t, line, "there is no barrier %u for %u threads", id, expected);
    barrier_t *barrier = &barriers[id];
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
    if (!waits) return 0;
    fiber->line = line, fiber->id = id;
    suspend(fiber, AT_BARRIER);
    return fiber->result;
}

/* As on the hardware, whole warps are counted, and threads that have exited are not waited for. */
static int open_barrier(u32 id) {
    barrier_t *barrier = &barriers[id];
    u32 complete = 0, living = 0, waiting = 0;
    if (!barrier->arrivals) return 0;
    for (u32 warp = 0; warp < warps; warp++) {
        living |= (u32)!!alive[warp] << warp;
        complete |= (u32)(barrier->arrived[warp] && !(alive[warp] & ~barrier->arrived[warp])) << warp;
    }
    if (barrier->expected ? 32 * (u32)__builtin_popcount(complete) < barrier->expected : living & ~complete) return 0;
    for (u32 index = 0; index < threads; index++)
        if (complete >> index / 32 & 1 && fibers[index].state == AT_BARRIER && fibers[index].id == id) {
            fibers[index].state = READY, fibers[index].result = barrier->arrivals << 16 | barrier->predicates;
            waiting |= 1u << index / 32;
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
    fiber_t *lanes = fibers + 32 * warp;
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
    fiber_t *first = fibers, *other = NULL;
    while (first->state == DONE) first++;
    for (fiber_t *each = first; each < fibers + threads && !other; each++)
        if (each->state != DONE && each->line != first->line) other = each;
    if (!other) emu_fail(&first->thread, first->line, "deadlocked barrier: it waits for threads that cannot come");
    char who[64];
    describe_thread(other - fibers, who);
    emu_fail(&first->thread, first->line, "deadlocked barrier: it waits here while %s waits on line %u", who,
             other->line);
}

/* A warp goes through a basic block as often as its busiest lane does. */
static void count_visits(void) {
    for (u32 warp = 0; warp < warps; warp++)
        for (u32 block = 0; block < launch->basic_blocks; block++) {
            u32 most = 0;
            for (u32 index = 32 * warp; index < 32 * warp + 32 && index < threads; index++)
                if (fibers[index].thread.visits[block] > most) most = fibers[index].thread.visits[block];
            launch->warp_visits[block] += most;
        }
    for (u32 index = 0; index < threads; index++) launch->counts.thread_instructions += fibers[index].thread.clock;
}

static void run_block(u64 block) {
    const u32 *grid = launch->grid, *size = launch->block;
    memset(barriers, 0, sizeof barriers);
    memset(alive, 0, sizeof alive);
    memset(visits, 0, sizeof *visits * threads * launch->basic_blocks);
    memory_begin_block(block);
    loops = 0;
    for (u32 index = 0; index < threads; index++) {
        fibers[index].thread = (thread_t){
            .tid = {index % size[0], index / size[0] % size[1], index / size[0] / size[1]},
            .ntid = {size[0], size[1], size[2]},
            .ctaid = {block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]},
            .nctaid = {grid[0], grid[1], grid[2]},
            .lane = index % 32,
            .warp = index / 32,
            .dynamic_shared = launch->dynamic_shared,
            .total_shared = launch->total_shared,
            .visits = visits + (u64)index * launch->basic_blocks,
        };
        fibers[index].state = READY, fibers[index].fresh = 1;
        alive[index / 32] |= 1u << index % 32;
    }
    for (u32 living = 1; living;) {
        int moved = living = 0;
        for (u32 warp = 0; warp < warps; warp++) {
            for (u32 lanes = alive[warp]; lanes; lanes &= lanes - 1) {
                fiber_t *fiber = &fibers[32 * warp + __builtin_ctz(lanes)];
                if (fiber->state == READY) run(fiber), moved = 1;
            }
            requests_flush();
            moved |= gather(warp);
            living |= alive[warp];
            for (u32 id = 0; id < BARRIERS; id++)
                if (barriers[id].expected) moved |= open_barrier(id); /* before more arrive than it counts */
        }
        for (u32 id = 0; id < BARRIERS; id++) moved |= open_barrier(id);
        if (living && !moved) report_deadlock();
    }
    requests_end_block();
    count_visits();
}

/* Runs these blocks, numbered with x fastest. Returns 0, or 1 with `given->message` set. */
__attribute__((visibility("default"))) int emu_run(launch_t *given, const u64 *blocks, u64 count) {
    launch = given;
    threads = launch->block[0] * launch->block[1] * launch->block[2], warps = (threads + 31) / 32;
    for (u32 index = 0; index < threads; index++)
        if (!fibers[index].stack) create(&fibers[index]);
    if (!(visits = realloc(visits, sizeof *visits * threads * launch->basic_blocks + 1))) abort();
    memory_begin_launch();
    requests_begin_launch();
    if (_setjmp(failure)) return 1;
    for (u64 index = 0; index < count; index++) run_block(blocks[index]);
    return 0;
}

/* After a launch's last call of `emu_run`. */
__attribute__((visibility("default"))) void emu_finish(void) { races_end_launch(); }
