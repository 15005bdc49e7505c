/* The runtime's own state. One launch runs at a time. */
#ifndef STATE_H
#define STATE_H

#include <setjmp.h>
#include <stdlib.h>

#include "emulator.h"

#define INLINE static inline __attribute__((always_inline)) /* so that each kind of access gets its own code */
#define MAX_THREADS 1024
#define MAX_WARPS (MAX_THREADS / 32)
#define MAX_CLUSTER 16
#define LOCAL_BYTES (512 << 10)

/* Mirrored in memory.py. Each line is that of the first such access, or 0. */
typedef struct {
    u32 load_line, store_line, unset_line, foreign_load_line, foreign_store_line;
    u8 flags[]; /* for each byte */
} watch_t;
enum { LOADED = 1, STORED = 2, UNSET = 4, FOREIGN = 8 };

/* The structures down to `launch_t` are mirrored in native.py. */
typedef struct {
    u8 *bytes;
    u8 *marks; /* optional: WRITTEN and ATOMIC, for each byte */
    u64 size;
    const char *name;
    u32 is_input;     /* reads of it are not remembered until it is written */
    u32 is_shared;    /* result: two blocks made plain stores to one byte */
    u64 stored_bytes; /* result: by plain stores, counting each byte once for each block */
    watch_t *watch;   /* optional */
    u64 is_mapped;    /* the host's address of `bytes` reaches it too */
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
    u32 lacked;    /* result: the argument of `emu_lack` */
    u32 has_replicas; /* threads that store to one shared word on one line hold one value, but for rounding */
    u32 grid[3], block[3], cluster[3], is_explicit_cluster;
    u64 grid_workspace;     /* where cooperative groups keep the grid's barrier; 0: the launch is not cooperative */
    void (*progress)(void); /* optional: called now and then, while blocks go on finishing */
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

#define BARRIERS 16
#define PHASES 4 /* of a cluster's barrier that are remembered: no thread is further behind another */

/* AT_FENCE lasts until the block's next turn. */
enum { READY, AT_BARRIER, AT_EXCHANGE, AT_ACTIVE_MASK, AT_CLUSTER_BARRIER, AT_FENCE, DONE };

typedef struct {
    thread_t thread; /* first, so that a thread's pointer is its fiber's */
    jmp_buf resume;
    char *lowest; /* of its stack in use; kept only in a cooperative launch */
    int state, fresh;
    u32 line, id, mask, result; /* of what it waits at */
    u64 value, gathered[32];
} fiber_t;

typedef struct {
    u32 expected, predicates, arrivals;
    u32 arrived[MAX_WARPS], line[MAX_WARPS]; /* each warp's lanes, and where the first of them arrived */
} barrier_t;

/* What one thread has made known, and has learned. */
typedef struct {
    u32 released, acquired, heard; /* stamps: of its last fence, of its last acquiring one, and see signals.c */
    u32 arrivals, waits;           /* at its cluster's barrier */
    u32 published[PHASES];         /* each of those arrivals released its accesses below this stamp */
} knowledge_t;

/* An access to another block's shared memory, before the thread's arrival for this phase of the cluster's barrier. */
typedef struct {
    thread_t *thread;
    u32 line, phase, stamp;
} visit_t;

typedef struct cta cta_t;

typedef struct {
    cta_t *ctas;
    u32 phase;           /* how often its barrier has opened */
    u32 living, missing; /* threads: that have not exited, and those of them that have not arrived */
} cluster_t;

/* A resident block. Each group of members belongs to the file that is named. */
struct cta {
    /* scheduler.c */
    place_t place;
    fiber_t *fibers;
    barrier_t barriers[BARRIERS];
    u32 alive[MAX_WARPS], living, turns_at_fences;
    u64 loops; /* roughly */

    /* stacks.c */
    u8 *local, *parked;

    /* clusters.c */
    cluster_t *cluster;
    u32 published[PHASES];        /* as a thread's, for the accesses of all its threads */
    u32 most_waits, waits_of_all; /* of any thread: now, and at the last barrier of the whole block */
    visit_t visitor;              /* the latest */

    /* order.c */
    u32 known_to_all;
    u32 between_warps[MAX_WARPS][MAX_WARPS]; /* [the one who knows][of whom] */
    u32 (*between_lanes)[32][32];
    knowledge_t *knowledge;

    /* memory.c */
    u8 *shared;
    u8 *in_parts; /* until a word is accessed in parts, the history of its first byte stands for all four */
    struct history *history;
    struct queue *queues;             /* each thread's asynchronous copies that it has not waited for */
    u32 *in_flight, copies_in_flight; /* for each word, the line of any such copy to it */

    /* signals.c */
    u32 sender;                           /* its index among them */
    u32 learned, vouched, sent_last;      /* signals. It passes on `vouched`, which is its cluster's accesses */
    u32 fenced, fenced_widely, signalled; /* stamps */
};

/* scheduler.c */
extern cta_t *ctas, *cta; /* the resident blocks, and the one whose turn it is */
extern u32 cta_count, cluster_size, threads;
void suspend(fiber_t *fiber, int state);
void note_strong_read(u64 address);
void let_other_blocks_run(thread_t *t);

static inline void *zeroed(u64 count, u64 size) {
    void *memory = calloc(count + 1, size);
    if (!memory) abort();
    return memory;
}

/* stacks.c */
void stacks_begin_launch(void);
void stacks_take(void); /* for the block whose turn begins */
void stacks_run(fiber_t *fiber);
void stacks_leave(void) __attribute__((noreturn));

/* clusters.c */
void clusters_begin_block(void);
void clusters_exit(thread_t *t);
void clusters_end_block(void);
cta_t *clusters_visit(thread_t *t, const site_t *site, int kind, u32 rank);
/* Whether the cluster's barrier has told the running block's thread `later` of this access by a thread of `its`. */
int clusters_order(const cta_t *its, u32 earlier, u32 stamp, u32 later);

/* order.c: what each thread knows to have happened. */
extern u32 now, residents_began, turn_began;
void order_reset(void);
void order_block(void);
void order_warps(u32 arrived, u32 waiting);
void order_lanes(u32 warp, u32 mask);
int ordered_slowly(u32 earlier, u32 stamp, u32 later);
/* For two threads of the running block. */
static inline int ordered(u32 earlier, u32 stamp, u32 later) {
    return stamp < cta->known_to_all || earlier == later || ordered_slowly(earlier, stamp, later);
}
/* For an access that another block made. */
int ordered_across(u32 earlier, u32 stamp, u32 later);

/* memory.c */
void memory_begin_launch(cta_t *each);
void memory_end_launch(cta_t *each);
void memory_begin_block(void);

/* races.c */
void races_begin_launch(void);
void races_end_launch(void);
/* Returns where the bytes of this access to global memory are. */
u8 *races_check(thread_t *t, const site_t *site, int kind, u64 window, u64 offset, const u8 *stored);

/* signals.c */
void signals_begin_launch(void);
void signals_begin_block(u64 number);
void signals_begin_turn(void);
void signals_pool(cluster_t *cluster); /* its barrier has opened */
void signals_fence(int is_wide);
/* For a strong write to the word that has this signal, or NULL if it is narrow. Returns whether a fence came first. */
int signals_send(u32 *signal);
void signals_receive(thread_t *t, u32 signal);
/* Whether a signal has told the thread `later` of its own block's access with this stamp. */
int signals_order(u32 stamp, u32 later);
int signals_order_across(u32 stamp); /* the same, for another block's access */
void describe_block_at(u32 stamp, char *text);
cta_t *resident_at(u32 stamp); /* for a stamp from `residents_began` on */
/* Whether the running block made the access with this stamp. */
INLINE int is_own(u32 stamp) { return stamp >= turn_began || (stamp >= residents_began && resident_at(stamp) == cta); }

/* requests.c */
void requests_begin_launch(void);
void requests_note(thread_t *t, const site_t *site, int space, int kind, u64 address);
void requests_flush(void);
void requests_end_turn(void);

#endif
