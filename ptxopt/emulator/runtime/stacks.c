/* The fibers' stacks and local memory.
 *
 * There is one set for each rank in a cluster. A cooperative grid may have 300,000 threads, too many for a stack each,
 * so its blocks share those sets: the little that a waiting block has on them is copied out, and back for its turn.
 */
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "state.h"

#define STACK_BYTES (4 << 20) /* address space: only what is used takes memory */
#define STACK_RESERVE (64 << 10)

typedef struct {
    char *base, *end;
    jmp_buf start;
} fiber_stack_t;

typedef struct {
    fiber_stack_t stacks[MAX_THREADS];
    u8 *local;
    cta_t *user;
} stack_set_t;

static stack_set_t sets[MAX_CLUSTER], *set;
static fiber_stack_t *newborn;
static fiber_t *starting;
static jmp_buf scheduler;

void stacks_leave(void) { _longjmp(scheduler, 1); }

static __attribute__((noinline)) char *below_caller(void) { return __builtin_frame_address(0); }

void suspend(fiber_t *fiber, int state) {
    fiber->state = state;
    if (launch->grid_workspace) fiber->lowest = below_caller();
    if (!_setjmp(fiber->resume)) stacks_leave();
}

__attribute__((noinline)) void stacks_run(fiber_t *fiber) {
    jmp_buf *next = fiber->fresh ? &set->stacks[number(&fiber->thread)].start : &fiber->resume;
    fiber->fresh = 0, starting = fiber;
    if (!_setjmp(scheduler)) _longjmp(*next, 1);
}

u32 emu_push(thread_t *t, u32 line, u32 bytes, u32 alignment) {
    u64 start = (t->stack + alignment - 1) / alignment * alignment;
    if (start + bytes > LOCAL_BYTES || (char *)__builtin_frame_address(0) < set->stacks[number(t)].base + 16 * STACK_RESERVE)
        emu_fail(t, line, "the stack overflows");
    t->stack = start + bytes;
    return start;
}

/* A stack is made once, with makecontext. After that _longjmp moves between stacks, without system calls. */
static void fiber_main(void) {
    if (!_setjmp(newborn->start)) stacks_leave();
    thread_t *t = &starting->thread;
    launch->entry(t);
    emu_exit(t);
}

static void *reserved(u64 bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) abort();
    return memory;
}

static void create(fiber_stack_t *stack, u32 index) {
    static ucontext_t context;
    stack->base = reserved(STACK_BYTES);
    stack->end = stack->base + STACK_BYTES - index % 61 * 576; /* or all would share cache sets */
    mprotect(stack->base, STACK_RESERVE, PROT_NONE);
    getcontext(&context);
    context.uc_stack.ss_sp = stack->base, context.uc_stack.ss_size = stack->end - stack->base;
    makecontext(&context, fiber_main, 0);
    newborn = stack;
    if (!_setjmp(scheduler)) setcontext(&context);
}

void stacks_begin_launch(void) {
    for (set = sets; set < sets + cluster_size; set++) {
        if (!set->local) set->local = reserved((u64)MAX_THREADS * LOCAL_BYTES);
        for (u32 index = 0; index < threads; index++)
            if (!set->stacks[index].base) create(&set->stacks[index], index);
        set->user = NULL;
    }
}

enum { MEASURING, PARKING, RESTORING };

/* Returns how many bytes the block has on the set. */
static u64 transfer(cta_t *user, int way) {
    u64 total = 0;
    for (u32 index = 0; index < threads; index++) {
        fiber_t *fiber = &user->fibers[index];
        if (fiber->fresh || fiber->state == DONE) continue;
        void *places[] = {fiber->lowest, set->local + (u64)index * LOCAL_BYTES};
        u64 sizes[] = {set->stacks[index].end - fiber->lowest, fiber->thread.stack};
        for (int part = 0; part < 2; total += sizes[part++]) {
            if (way == PARKING) memcpy(user->parked + total, places[part], sizes[part]);
            if (way == RESTORING) memcpy(places[part], user->parked + total, sizes[part]);
        }
    }
    return total;
}

void stacks_take(void) {
    set = &sets[cta->place.cluster_ctarank];
    cta_t *last = set->user;
    if (last && last != cta) {
        last->parked = resized(last->parked, transfer(last, MEASURING));
        transfer(last, PARKING), transfer(cta, RESTORING);
    }
    set->user = cta, cta->local = set->local;
}
