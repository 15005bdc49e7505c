/* Runs a grid of threadgroups, one at a time. Each thread is a fiber, which gives way to the next at a barrier.
 *
 * The functions are weak, so that objects that each hold a copy can be linked together. It serves one caller at a time. */
#undef _FORTIFY_SOURCE /* which refuses a jump to another stack */
#define _GNU_SOURCE
#include <setjmp.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#define SHARED_BY_COPIES __attribute__((weak))

enum { MOST_THREADS = 1024, MOST_SHARED_BYTES = 32 << 10, STACK_BYTES = 1 << 20, FENCE_BYTES = 64 << 10 };
enum { DONE, TOO_MANY_THREADS, TOO_MUCH_SHARED, DIVERGED, NO_MEMORY, OUT_OF_BOUNDS };

/* `kg_place` in the header. */
typedef struct {
    unsigned group[3], in_group[3], in_grid[3], groups[3], group_size[3], grid_size[3], index[3];
} place_t;

typedef void (*body_t)(void **buffers, const place_t *place);

typedef struct {
    jmp_buf resume;
    place_t place;
    const void *barrier; /* where it waits; null once it has ended */
} fiber_t;

static fiber_t fibers[MOST_THREADS], *running;
static char *stacks[MOST_THREADS];
static unsigned ready; /* how many fibers are at the top of their loop */
static jmp_buf scheduler;
static body_t body;
static void **buffers;
static unsigned long turn; /* counts threadgroups */
static size_t shared_bytes;
static int status;

/* Unlike swapcontext, these make no system call. */
static void give_way(void) {
    if (!_setjmp(running->resume)) _longjmp(scheduler, 1);
}

static void resume(fiber_t *fiber) {
    running = fiber;
    if (!_setjmp(scheduler)) _longjmp(fiber->resume, 1);
}

static void serve(void) {
    for (;;) {
        running->barrier = NULL;
        give_way();
        body(buffers, &running->place);
    }
}

static int start(unsigned at) {
    if (!stacks[at]) {
        char *stack = mmap(NULL, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (stack == MAP_FAILED) return 0;
        mprotect(stack, FENCE_BYTES, PROT_NONE);
        stacks[at] = stack;
    }
    ucontext_t context;
    getcontext(&context);
    /* Each ends at another place in its page, or all would compete for the same cache sets. */
    context.uc_stack = (stack_t){.ss_sp = stacks[at], .ss_size = STACK_BYTES - at % 64 * 448};
    makecontext(&context, serve, 0);
    running = &fibers[at];
    if (!_setjmp(scheduler)) setcontext(&context);
    return 1;
}

SHARED_BY_COPIES void kg_barrier(const void *which) {
    running->barrier = which;
    give_way();
}

/* The first thread of a group to come to a variable fills it with NaNs, so that what an earlier group left is of no use. */
SHARED_BY_COPIES void kg_declare(void *variable, size_t bytes, unsigned long *last_turn) {
    if (*last_turn == turn) return;
    *last_turn = turn;
    memset(variable, 0xFF, bytes);
    if ((shared_bytes += bytes) > MOST_SHARED_BYTES) status = TOO_MUCH_SHARED;
}

SHARED_BY_COPIES void kg_require_within(long index, long size, const char *buffer) {
    if (index >= 0 && index < size) return;
    fprintf(stderr, "out of bounds: %s[%ld], which has %ld elements\n", buffer, index, size);
    status = OUT_OF_BOUNDS;
    give_way();
}

/* Threads take their turns forwards in one group and backwards in the next, so that a missing barrier shows. */
static void run_group(unsigned threads) {
    turn++;
    shared_bytes = 0;
    do {
        for (unsigned at = 0; at < threads && !status; at++) resume(&fibers[turn % 2 ? at : threads - 1 - at]);
        for (unsigned at = 1; at < threads && !status; at++)
            if (fibers[at].barrier != fibers[0].barrier) status = DIVERGED;
    } while (!status && fibers[0].barrier);
}

static void place_threads(unsigned threads, const unsigned group[3], const unsigned grid[3], const unsigned block[3]) {
    for (unsigned at = 0; at < threads; at++) {
        place_t *place = &fibers[at].place;
        place->index[0] = at;
        for (unsigned axis = 0, rest = at; axis < 3; rest /= block[axis++]) {
            place->group[axis] = group[axis];
            place->in_group[axis] = rest % block[axis];
            place->in_grid[axis] = group[axis] * block[axis] + place->in_group[axis];
            place->groups[axis] = grid[axis];
            place->group_size[axis] = block[axis];
            place->grid_size[axis] = grid[axis] * block[axis];
        }
    }
}

SHARED_BY_COPIES int kg_dispatch(body_t its_body, void **its_buffers, const unsigned grid[3], const unsigned block[3]) {
    if ((double)block[0] * block[1] * block[2] > MOST_THREADS) return TOO_MANY_THREADS;
    const unsigned threads = block[0] * block[1] * block[2];
    for (; ready < threads; ready++)
        if (!start(ready)) return NO_MEMORY;
    body = its_body, buffers = its_buffers, status = DONE;
    unsigned group[3];
    for (group[2] = 0; group[2] < grid[2]; group[2]++)
        for (group[1] = 0; group[1] < grid[1]; group[1]++)
            for (group[0] = 0; group[0] < grid[0] && threads && !status; group[0]++) {
                place_threads(threads, group, grid, block);
                run_group(threads);
            }
    if (status) ready = 0; /* some are left in the middle of the kernel */
    return status;
}
