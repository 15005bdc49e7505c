/* The runtime's own state. One launch runs at a time. */
#ifndef STATE_H
#define STATE_H

#include <stdlib.h>

#include "emulator.h"

#define INLINE static inline __attribute__((always_inline)) /* so that each kind of access gets its own code */
#define MAX_THREADS 1024
#define MAX_WARPS (MAX_THREADS / 32)
#define LOCAL_BYTES (512 << 10)

/* The structures down to `launch_t` are mirrored in native.py. */
typedef struct {
    u8 *bytes;
    u8 *marks; /* optional: WRITTEN and ATOMIC, for each byte */
    u64 size;
    const char *name;
    u32 is_input;     /* reads of it are not remembered until it is written */
    u32 is_shared;    /* result: two blocks made plain stores to one byte */
    u64 stored_bytes; /* result: by plain stores, counting each byte once for each block */
} allocation_t;
enum { WRITTEN = 1, ATOMIC = 2 };

/* A read that races with an earlier write is a fault, or gets what the launch began with, or what was written. */
enum { FAULTING, STALE, FRESH };

/* A request is one warp's execution of one instruction. */
typedef struct {
    u64 load_requests, load_sectors, store_requests, store_sectors, atomic_requests, atomic_sectors;
    u64 lines;           /* 128-byte lines, over all global requests */
    u64 block_sectors;   /* sectors loaded, counting each once for each block */
    u64 shared_requests, shared_wavefronts, bank_conflicts;
    u64 local_requests, constant_requests, barriers, thread_instructions, written_bytes;
    u64 tensor_work;     /* in dense products of 16-bit elements that would take as long */
} counts_t;

typedef struct {
    void (*entry)(thread_t *);
    allocation_t *windows;
    u64 window_count;
    const u8 *shared_layout; /* for each byte, whether it belongs to a variable */
    u32 shared_span, dynamic_shared, total_shared, sites, basic_blocks;
    u32 unwritten; /* the byte that unwritten shared memory reads as; above 255, reading it is a fault */
    u32 racing_reads;
    u32 continues; /* these are further blocks of the previous call's launch */
    u32 signals;   /* result: a block wrote what another might wait for */
    u32 grid[3], block[3];
    u64 most_loops; /* of one block, beyond which it is taken to wait for ever; 0: no limit */
    u64 *warp_visits; /* for each basic block, how often a warp went through it */
    counts_t counts;
    char message[600];
} launch_t;

extern launch_t *launch;

static inline u32 number(const thread_t *t) { return t->warp * 32 + t->lane; }
void describe_thread(u32 number, char *text);

static inline void *resized(void *memory, u64 bytes) {
    if (!(memory = realloc(memory, bytes + 1))) abort();
    return memory;
}

enum { LOAD, STORE, UPDATE };
static const char *const VERBS[] = {[LOAD] = "reads", [STORE] = "writes", [UPDATE] = "updates"};

/* Up to the last byte that matters. */
INLINE u32 extent(const site_t *site) {
    return site->unused ? 32 - __builtin_clz(~site->unused & ~0u >> (32 - site->bytes)) : site->bytes;
}

/* order.c: what each thread knows to have happened. */
extern u32 now, known_to_all, block_began;
void order_reset(void);
void order_block(void);
void order_warps(u32 arrived, u32 waiting);
void order_lanes(u32 warp, u32 mask);
int ordered_slowly(u32 earlier, u32 stamp, u32 later);
static inline int ordered(u32 earlier, u32 stamp, u32 later) {
    return stamp < known_to_all || earlier == later || ordered_slowly(earlier, stamp, later);
}

/* memory.c */
void memory_begin_launch(void);
void memory_begin_block(u64 number);

/* races.c */
void races_begin_launch(void);
void races_end_launch(void);
/* Returns where the bytes of this access to global memory are. */
u8 *races_check(thread_t *t, const site_t *site, int kind, u64 window, u64 offset, const u8 *stored);

/* signals.c */
void signals_begin_launch(void);
void signals_begin_block(u64 number);
void signals_fence(int is_wide);
/* For a strong write to the word that has this signal, or NULL if it is narrow. Returns whether a fence came first. */
int signals_send(u32 *signal);
void signals_receive(thread_t *t, u32 signal);
/* Whether a signal has told the thread `later` of the access with this stamp. */
int signals_order(u32 stamp, u32 later);
u64 signals_block_at(u32 stamp);

/* requests.c */
void requests_begin_launch(void);
void requests_note(thread_t *t, const site_t *site, int space, int kind, u64 address);
void requests_flush(void);
void requests_end_block(void);

#endif
