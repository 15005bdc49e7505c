/* The runtime's own state. One launch runs at a time. */
#ifndef STATE_H
#define STATE_H

#include "emulator.h"

#define MAX_THREADS 1024
#define MAX_WARPS (MAX_THREADS / 32)
#define LOCAL_BYTES (512 << 10)

/* The structures down to `launch_t` are mirrored in native.py. */
typedef struct {
    u8 *bytes;
    u8 *marks; /* optional: WRITTEN and ATOMIC, for each byte */
    u64 size;
    const char *name;
} allocation_t;
enum { WRITTEN = 1, ATOMIC = 2 };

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
    u32 grid[3], block[3];
    u64 *warp_visits; /* for each basic block, how often a warp went through it */
    counts_t counts;
    char message[600];
} launch_t;

extern launch_t *launch;

static inline u32 number(const thread_t *t) { return t->warp * 32 + t->lane; }
void describe_thread(u32 number, char *text);

/* order.c: what each thread knows to have happened. */
extern u32 now, known_to_all;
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
void memory_begin_block(void);

/* requests.c */
enum { LOAD, STORE, UPDATE };
void requests_begin_launch(void);
void requests_note(thread_t *t, const site_t *site, int space, int kind, u64 address);
void requests_flush(void);
void requests_end_block(void);

#endif
