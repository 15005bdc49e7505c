/* Which accesses are ordered by flags, locks and counters in global memory.
 *
 * A strong write that follows a fence is a signal: who reads it knows all that the writer's block did before the
 * fence, and all that it knew. The reader needs no fence, since the usual last-block pattern has none. A fence counts
 * for its whole block. Both err towards silence.
 *
 * A vector clock for each block would take quadratic time. So signals form a graph, which is searched on demand.
 */
#include <stdio.h>

#include "state.h"

/* A block that has begun. */
typedef struct {
    u64 number;
    u32 known_below, known_in; /* in the turn `known_in`, the running block knows of this one's accesses below that stamp */
    u32 proxy_fenced;          /* the stamp of its last proxy fence for global memory */
} sender_t;

/* The stamps from `began` up to the next turn's are one block's. */
typedef struct {
    u32 began, sender;
} turn_t;

/* It stands for its block's accesses below `stamp`, and for the two earlier signals. Signal 0 stands for nothing. */
typedef struct {
    u32 sender, stamp, earlier[2];
    u32 sent, found_in; /* when it was made, and the latest turn that came upon it */
} signal_t;

static sender_t *senders;
static turn_t *turns;
static signal_t *signals;
static u32 *unread; /* the signals that this block knows and has not looked into: a heap, the latest first */
static u32 sender_count, sender_room, turn_count, turn_room, signal_count, signal_room, unread_count, unread_room;

void signals_begin_launch(void) {
    sender_count = turn_count = signal_count = 0;
    APPEND(signals, signal_count, signal_room) = (signal_t){0};
}

void signals_begin_block(u64 number) {
    cta->sender = sender_count;
    APPEND(senders, sender_count, sender_room) = (sender_t){number};
    cta->learned = cta->vouched = cta->sent_last = cta->fenced = cta->fenced_widely = cta->signalled = 0;
}

void signals_fence(int is_wide) {
    cta->fenced = now;
    if (is_wide) cta->fenced_widely = now;
}

static u32 new_signal(const cta_t *from, u32 stamp, u32 first, u32 second) {
    APPEND(signals, signal_count, signal_room) = (signal_t){from->sender, stamp, {first, second}, now};
    return signal_count - 1;
}

/* Returns whether it is new in this turn. */
static int come_upon(u32 signal) {
    if (!signal || signals[signal].found_in == turn_count) return 0;
    signals[signal].found_in = turn_count;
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

/* Other blocks have searched the graph since this one's last turn, so its search starts again. */
void signals_begin_turn(void) {
    APPEND(turns, turn_count, turn_room) = (turn_t){turn_began, cta->sender};
    unread_count = 0;
    come_upon(cta->learned);
}

static void learn(u32 signal) {
    if (!come_upon(signal)) return;
    cta->learned = cta->learned ? new_signal(cta, 0, cta->learned, signal) : signal;
    signals[cta->learned].found_in = turn_count;
}

void signals_receive(thread_t *t, u32 signal) {
    cta->knowledge[number(t)].heard = cta->signalled;
    learn(signal);
    if (launch->is_asynchronous && cta->signalled) clocks_learn(number(t), cta->cluster->at_fences.sum);
}

int signals_send(u32 *signal) {
    cta->signalled = cta->fenced;
    if (!signal || !cta->fenced_widely) return cta->fenced != 0;
    const signal_t *last = &signals[cta->sent_last];
    if (last->stamp != cta->fenced_widely || last->earlier[0] != cta->learned || last->earlier[1] != cta->vouched) {
        cta->sent_last = new_signal(cta, cta->fenced_widely, cta->learned, cta->vouched);
        signals[cta->sent_last].found_in = turn_count;
    }
    *signal = cta->sent_last;
    return 1;
}

/* What the blocks did themselves is only passed on: among them, clusters.c knows it thread by thread. */
void signals_pool(cluster_t *cluster) {
    u32 vouched = 0;
    now++;
    for (cta_t *each = cluster->ctas; each < cluster->ctas + cluster_size; each++)
        learn(each->learned), vouched = new_signal(each, now, vouched, 0);
    for (cta_t *each = cluster->ctas; each < cluster->ctas + cluster_size; each++)
        each->learned = cta->learned, each->vouched = vouched;
}

static u32 sender_at(u32 stamp) {
    static u32 low; /* the next stamp is often of the same turn */
    if (low + 1 < turn_count && turns[low].began <= stamp && stamp < turns[low + 1].began) return turns[low].sender;
    low = 0;
    for (u32 high = turn_count; high - low > 1;) *(turns[(low + high) / 2].began <= stamp ? &low : &high) = (low + high) / 2;
    return turns[low].sender;
}

void signals_proxy_fence(void) { senders[cta->sender].proxy_fenced = now; }

int signals_is_proxy_fenced(u32 stamp) { return stamp < MAX(senders[sender_at(stamp)].proxy_fenced, senders[cta->sender].proxy_fenced); }

cta_t *resident_at(u32 stamp) { return &ctas[sender_at(stamp) - ctas->sender]; }

void describe_block_at(u32 stamp, char *text) {
    u64 block = senders[sender_at(stamp)].number;
    const u32 *grid = launch->grid;
    sprintf(text, "block (%llu,%llu,%llu)", block % grid[0], block / grid[0] % grid[1], block / grid[0] / grid[1]);
}

int signals_order_across(u32 stamp) {
    if (!cta->learned) return 0;
    const sender_t *its = &senders[sender_at(stamp)];
    while (its->known_in != turn_count || its->known_below <= stamp) {
        if (!unread_count || signals[unread[0]].sent <= stamp) return 0;
        const signal_t *signal = take_latest();
        sender_t *sender = &senders[signal->sender];
        if (sender->known_in != turn_count || sender->known_below < signal->stamp)
            sender->known_in = turn_count, sender->known_below = signal->stamp;
        come_upon(signal->earlier[0]), come_upon(signal->earlier[1]);
    }
    return 1;
}

int signals_order(u32 stamp, u32 later) {
    /* One lane often waits for its whole warp. */
    for (u32 lane = later / 32 * 32; stamp < cta->signalled && lane < later / 32 * 32 + 32 && lane < threads; lane++) {
        u32 heard = cta->knowledge[lane].heard;
        if (stamp < heard && ordered(lane, heard, later)) return 1;
    }
    return 0;
}
