/* Which accesses are ordered by flags, locks and counters in global memory.
 *
 * A strong write that follows a fence is a signal: who reads it knows all that the writer's block did before the
 * fence, and all that it knew. The reader needs no fence, since the usual last-block pattern has none. A fence counts
 * for its whole block. Both err towards silence.
 *
 * A vector clock for each block would take quadratic time. So signals form a graph, which is searched on demand.
 */
#include <string.h>

#include "state.h"

typedef struct {
    u64 number;
    u32 began;
    u32 known_below, known_to; /* the block `known_to` - 1 knows of this one's accesses below that stamp */
} block_t;

/* It stands for its block's accesses below `stamp`, and for the two earlier signals. Signal 0 stands for nothing. */
typedef struct {
    u32 block, stamp, earlier[2];
    u32 sent, found_by; /* when it was made, and the latest block that came upon it, plus 1 */
} signal_t;

static block_t *blocks;
static signal_t *signals;
static u32 *unread; /* the signals that this block knows and has not looked into: a heap, the latest first */
static u32 block_count, block_room, signal_count, signal_room, unread_count, unread_room;

/* Of the running block. */
static u32 learned, sent_last;  /* signals */
static u32 fenced, fenced_widely, signalled, heard[MAX_THREADS]; /* stamps */

#define APPEND(array, count, room) \
    (count == room ? array = resized(array, sizeof *array * (room = 2 * room + 64)) : array)[count++]

void signals_begin_launch(void) {
    block_count = signal_count = 0;
    APPEND(signals, signal_count, signal_room) = (signal_t){0};
}

void signals_begin_block(u64 number) {
    APPEND(blocks, block_count, block_room) = (block_t){number, block_began};
    if (signalled) memset(heard, 0, sizeof heard);
    learned = sent_last = fenced = fenced_widely = signalled = unread_count = 0;
}

void signals_fence(int is_wide) {
    fenced = now;
    if (is_wide) fenced_widely = now;
}

static u32 new_signal(u32 stamp, u32 first, u32 second) {
    APPEND(signals, signal_count, signal_room) = (signal_t){block_count - 1, stamp, {first, second}, now, block_count};
    return signal_count - 1;
}

/* Returns whether it is new to the running block. */
static int come_upon(u32 signal) {
    if (!signal || signals[signal].found_by == block_count) return 0;
    signals[signal].found_by = block_count;
    u32 at = unread_count;
    APPEND(unread, unread_count, unread_room) = signal;
    for (; at && unread[(at - 1) / 2] < signal; at = (at - 1) / 2) unread[at] = unread[(at - 1) / 2];
    unread[at] = signal;
    return 1;
}

static const signal_t *take_latest(void) {
    u32 latest = unread[0], moved = unread[--unread_count], at = 0;
    for (u32 child; (child = 2 * at + 1) < unread_count; at = child) {
        child += child + 1 < unread_count && unread[child + 1] > unread[child];
        if (unread[child] < moved) break;
        unread[at] = unread[child];
    }
    unread[at] = moved;
    return &signals[latest];
}

void signals_receive(thread_t *t, u32 signal) {
    heard[number(t)] = signalled;
    if (come_upon(signal)) learned = learned ? new_signal(0, learned, signal) : signal;
}

int signals_send(u32 *signal) {
    signalled = fenced;
    if (!signal || !fenced_widely) return fenced != 0;
    if (signals[sent_last].stamp != fenced_widely || signals[sent_last].earlier[0] != learned)
        sent_last = new_signal(fenced_widely, learned, 0);
    *signal = sent_last;
    return 1;
}

static block_t *block_at(u32 stamp) {
    u32 low = 0, high = block_count;
    while (high - low > 1) *(blocks[(low + high) / 2].began <= stamp ? &low : &high) = (low + high) / 2;
    return &blocks[low];
}

u64 signals_block_at(u32 stamp) { return block_at(stamp)->number; }

static int ordered_between_blocks(u32 stamp) {
    if (!learned) return 0;
    const block_t *its = block_at(stamp);
    while (its->known_to != block_count || its->known_below <= stamp) {
        if (!unread_count || signals[unread[0]].sent <= stamp) return 0;
        const signal_t *signal = take_latest();
        block_t *sender = &blocks[signal->block];
        if (sender->known_to != block_count || sender->known_below < signal->stamp)
            sender->known_to = block_count, sender->known_below = signal->stamp;
        come_upon(signal->earlier[0]), come_upon(signal->earlier[1]);
    }
    return 1;
}

int signals_order(u32 stamp, u32 later) {
    if (stamp < block_began) return ordered_between_blocks(stamp);
    /* One lane often waits for its whole warp. */
    for (u32 lane = later / 32 * 32; stamp < signalled && lane < later / 32 * 32 + 32; lane++)
        if (stamp < heard[lane] && ordered(lane, heard[lane], later)) return 1;
    return 0;
}
