/* Every access to memory: its bounds and alignment and, in shared memory, whether it races or reads nothing. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

#define MAX_SHARED_SPAN (1 << 20)
#define RESERVED_END 1024 /* below it, cooperative groups clear their barriers' bits with atomics, whatever was there */
/* An allocation begins in the middle of its window, so that a negative index is reported against it. */
#define GLOBAL_START (1ull << (WINDOW_BITS - 1))

typedef struct {
    u32 stamp; /* 0: none */
    u32 thread : 10, swapping : 1, line : 21;
} access_t;

/* Of the reads that nothing has ordered yet, the first and the latest are kept. */
typedef struct history {
    access_t write, update, reads[2];
} history_t;

typedef struct {
    const site_t *site;
    u32 offset, group;
    u8 bytes[16];
} copy_t;

typedef struct queue {
    copy_t *copies; /* oldest first */
    u32 count, room;
} queue_t;

void memory_begin_launch(cta_t *each) {
    u32 span = launch->shared_span + 32; /* a widened load may reach beyond the end */
    if (launch->shared_span > MAX_SHARED_SPAN) abort();
    each->shared = zeroed(span, 1), each->history = zeroed(span, sizeof(history_t));
    each->in_parts = zeroed(span / 4, 1), each->in_flight = zeroed(span / 4, sizeof(u32));
    each->queues = zeroed(threads, sizeof(queue_t)), each->copies_in_flight = 0;
}

void memory_end_launch(cta_t *each) {
    for (u32 thread = 0; thread < threads; thread++) free(each->queues[thread].copies);
    free(each->shared), free(each->history), free(each->in_parts), free(each->in_flight), free(each->queues);
}

/* Stamps go on rising from block to block, so the history needs no clearing. */
void memory_begin_block(void) {
    for (queue_t *queue = cta->queues; cta->copies_in_flight; queue++)
        for (; queue->count; cta->copies_in_flight--) memset(&cta->in_flight[queue->copies[--queue->count].offset / 4], 0, 16);
    memset(cta->shared, launch->unwritten, launch->shared_span);
}

/* Names the block whose shared memory it is, unless that is the thread's own. */
static const char *whose(const cta_t *owner) {
    static char text[64];
    const u32 *id = owner->fibers->thread.ctaid;
    sprintf(text, " of block (%u,%u,%u)", id[0], id[1], id[2]);
    return owner == cta ? "" : text;
}

static __attribute__((noreturn, cold)) void race(thread_t *t, const site_t *site, int kind, const cta_t *owner, u32 offset,
                                                 const access_t *other, const char *what) {
    char who[160];
    describe_thread(other->thread, who);
    if (!is_own(other->stamp)) describe_block_at(other->stamp, strchr(strcat(who, " of "), 0));
    emu_fail(t, site->line, "shared-memory race: it %s byte %u%s, which %s %s on line %u, with no barrier between",
             VERBS[kind], offset, whose(owner), who, what, other->line);
}

/* `in_cluster` is a constant, so that a launch without clusters pays nothing for them. */
INLINE int unordered(access_t earlier, u32 later, int in_cluster) {
    if (in_cluster && !is_own(earlier.stamp))
        return earlier.stamp >= residents_began && !ordered_across(earlier.thread, earlier.stamp, later);
    return !ordered(earlier.thread, earlier.stamp, later);
}

INLINE void check_shared(thread_t *t, const site_t *site, int kind, cta_t *owner, u32 offset, int changes, int in_cluster) {
    history_t *past = &owner->history[offset];
    access_t mine = {now, number(t), site->order == SWAPPING, site->line};
#define UNORDERED(access) unordered(access, mine.thread, in_cluster)
    if (kind != STORE && past->write.stamp < residents_began && past->update.stamp < residents_began && launch->unwritten > 255 &&
        offset >= RESERVED_END)
        emu_fail(t, site->line, "%s shared memory that was never written, at byte %u%s", VERBS[kind], offset, whose(owner));
    /* Threads that store the same value do not race: in any order the result is the same. */
    if (changes && UNORDERED(past->write) && !(launch->has_replicas && kind == STORE && past->write.line == site->line))
        race(t, site, kind, owner, offset, &past->write, "wrote");
    /* A compare-and-swap loop begins with a plain read, and does not mind if that is stale. */
    if (!site->order && changes && !(kind == LOAD && past->update.swapping) && UNORDERED(past->update))
        race(t, site, kind, owner, offset, &past->update, "updated");
    if (kind != LOAD && changes && site->order != SWAPPING)
        for (int which = 0; which < 2; which++)
            if (UNORDERED(past->reads[which])) race(t, site, kind, owner, offset, &past->reads[which], "read");
    if (kind == UPDATE || (kind == STORE && site->order))
        past->update = mine;
    else if (kind == STORE)
        past->write = mine;
    else if (!site->order)
        past->reads[UNORDERED(past->reads[0])] = mine;
#undef UNORDERED
}

INLINE u8 *locate_shared(thread_t *t, const site_t *site, int kind, cta_t *owner, u32 offset, const u8 *stored, int in_cluster) {
    u32 bytes = extent(site);
    u8 *shared = owner->shared, *in_parts = owner->in_parts;
    if ((u64)offset + bytes > launch->shared_span || !launch->shared_layout[offset] ||
        !launch->shared_layout[offset + bytes - 1])
        emu_fail(t, site->line, "%s %u bytes out of bounds, outside every shared array%s", VERBS[kind], bytes, whose(owner));
    for (u32 word = offset / 4; owner->copies_in_flight && word <= (offset + bytes - 1) / 4; word++)
        if (owner->in_flight[word])
            emu_fail(t, site->line, "shared-memory race: it %s byte %u%s, but the asynchronous copy to it on line %u was not waited for",
                     VERBS[kind], word * 4, whose(owner), owner->in_flight[word]);
    if (bytes == 4 && !site->unused && !in_parts[offset / 4]) {
        check_shared(t, site, kind, owner, offset, !stored || *(u32 *)(shared + offset) != *(const u32 *)stored, in_cluster);
        return shared + offset;
    }
    for (u32 at = offset, step; at < offset + bytes; at += step) {
        if ((bytes < 4 || site->unused) && !in_parts[at / 4]) {
            in_parts[at / 4] = 1;
            for (int part = 1; part < 4; part++) owner->history[at / 4 * 4 + part] = owner->history[at / 4 * 4];
        }
        step = in_parts[at / 4] ? 1 : 4;
        if (site->unused >> (at - offset) & 1) continue;
        check_shared(t, site, kind, owner, at, !stored || memcmp(shared + at, stored + (at - offset), step), in_cluster);
    }
    return shared + offset;
}

static __attribute__((noinline)) u8 *locate_in_cluster(thread_t *t, const site_t *site, int kind, u32 offset, const u8 *stored) {
    u32 rank = (offset >> RANK_SHIFT) - 1;
    if (rank < cluster_size && site->reaches_peers)
        return locate_shared(t, site, kind, clusters_visit(t, site, kind, rank), offset % (1 << RANK_SHIFT), stored, 1);
    /* It may be reading a flag by which its visitors say that they are done. This errs towards silence. */
    if (site->order == SWAPPING || (kind == LOAD && site->order)) cta->visitor.thread = NULL;
    return locate_shared(t, site, kind, cta, offset, stored, 1);
}

static __attribute__((noinline)) void note_watched(watch_t *watch, const site_t *site, int kind, u64 offset) {
    u8 found = 0, *flags = watch->flags + offset;
    for (u32 at = 0; at < site->bytes; at++) {
        if (site->unused >> at & 1) continue;
        found |= flags[at] & (flags[at] & STORED ? FOREIGN : FOREIGN | UNSET);
        flags[at] |= kind == LOAD ? LOADED : kind == STORE ? STORED : LOADED | STORED;
    }
#define NOTE(line_of, condition) if (!watch->line_of && (condition)) watch->line_of = site->line
    NOTE(load_line, kind != STORE);
    NOTE(store_line, kind != LOAD);
    NOTE(unset_line, kind != STORE && found & UNSET);
    NOTE(foreign_load_line, kind == LOAD && found & FOREIGN);
    NOTE(foreign_store_line, kind != LOAD && found & FOREIGN);
#undef NOTE
}

/* The window of the mapped allocation that holds one of the host's addresses or, failing that, ends just before it. */
static __attribute__((noinline)) u64 mapped_window(thread_t *t, const site_t *site, int kind, u64 address) {
    for (u64 slack = 0; slack <= 64; slack += 64)
        for (u64 window = GLOBAL; window < launch->window_count; window++) {
            const allocation_t *each = &launch->windows[window];
            if (each->is_mapped && address - (u64)each->bytes < each->size + slack) return window;
        }
    emu_fail(t, site->line, "%s %u bytes out of bounds, at an address in no allocation", VERBS[kind], site->bytes);
}

INLINE u8 *locate_in_window(thread_t *t, const site_t *site, int kind, u64 window, s64 offset, const u8 *stored) {
    allocation_t *allocation = &launch->windows[window];
    if (offset < 0 || offset + extent(site) > (s64)allocation->size)
        emu_fail(t, site->line, "%s %u bytes out of bounds, at offset %lld of %s, which has %llu bytes", VERBS[kind],
                 site->bytes, offset, allocation->name, allocation->size);
    if (kind != LOAD && window < GLOBAL) emu_fail(t, site->line, "writes to %s, which is read-only", allocation->name);
    if (kind != LOAD) launch->counts.written_bytes += site->bytes;
    if (kind != LOAD && allocation->marks)
        for (u32 at = 0; at < site->bytes; at++) allocation->marks[offset + at] |= kind == UPDATE ? ATOMIC : WRITTEN;
    if (allocation->watch) note_watched(allocation->watch, site, kind, offset);
    return window < GLOBAL ? allocation->bytes + offset : races_check(t, site, kind, window, offset, stored);
}

INLINE u8 *locate(thread_t *t, const site_t *site, int kind, u64 address, const void *stored) {
    u64 window = address >> WINDOW_BITS;
    int space = site->space;
    s64 offset = (u32)address; /* an address within a named space has 32 bits */
    if (space == GENERIC || space == PARAMETER) {
        space = window > GENERIC && window < FUNCTION ? (int)window : GLOBAL;
        offset = address - WINDOW(window);
        if (space != GLOBAL && offset >> 32) space = GLOBAL;
    }
    if (address & (site->bytes - 1))
        emu_fail(t, site->line, "%s %u bytes at a misaligned address, %u past a multiple of %u", VERBS[kind],
                 site->bytes, (u32)(address & (site->bytes - 1)), site->bytes);
    t->observed |= site->order;
    if (kind != STORE && site->strength) note_strong_read(address);
    if (site->space != PARAMETER) requests_note(t, site, space, kind, space == GLOBAL ? address : (u64)offset);
    switch (space) {
    case SHARED:
        if (cluster_size > 1) return locate_in_cluster(t, site, kind, offset, stored);
        return locate_shared(t, site, kind, cta, offset, stored, 0);
    case LOCAL:
        if (offset + extent(site) > t->stack)
            emu_fail(t, site->line, "%s %u bytes out of bounds, beyond its local memory", VERBS[kind], site->bytes);
        return cta->local + (u64)number(t) * LOCAL_BYTES + offset;
    case GLOBAL:
        offset = address - WINDOW(window) - GLOBAL_START;
        if (window < GLOBAL || window >= launch->window_count || !launch->windows[window].bytes) {
            window = mapped_window(t, site, kind, address);
            offset = address - (u64)launch->windows[window].bytes;
        }
        return locate_in_window(t, site, kind, window, offset, stored);
    default:
        return locate_in_window(t, site, kind, space, offset, NULL);
    }
}

u64 emu_load(thread_t *t, const site_t *site, u64 address) {
    const u8 *from = locate(t, site, LOAD, address, NULL);
    return site->bytes == 4 ? *(u32 *)from : site->bytes == 8 ? *(u64 *)from : site->bytes == 2 ? *(u16 *)from : *from;
}

void emu_load_wide(thread_t *t, const site_t *site, u64 address, void *to) {
    memcpy(to, locate(t, site, LOAD, address, NULL), extent(site));
}

void emu_store_wide(thread_t *t, const site_t *site, u64 address, const void *from) {
    memcpy(locate(t, site, STORE, address, from), from, site->bytes);
}

void emu_store(thread_t *t, const site_t *site, u64 address, u64 value) { emu_store_wide(t, site, address, &value); }

/* Fibers switch only when they ask to, so what the caller does with the bytes is atomic. */
void *emu_atomic(thread_t *t, const site_t *site, u64 address) { return locate(t, site, UPDATE, address, NULL); }

void emu_copy_async(thread_t *t, const site_t *to_site, u64 to, const site_t *from_site, u64 from, u32 size) {
    queue_t *queue = &cta->queues[number(t)];
    if (queue->count == queue->room && !(queue->copies = realloc(queue->copies, sizeof(copy_t) * (queue->room += 64)))) abort();
    if (size > to_site->bytes) emu_fail(t, to_site->line, "it copies %u bytes into %u", size, to_site->bytes);
    copy_t copy = {to_site, to, t->commits};
    site_t part = *from_site;
    part.unused = (1u << part.bytes) - (1u << size);
    if (size) emu_load_wide(t, &part, from, copy.bytes);
    locate(t, to_site, STORE, to, NULL); /* it may land at any time from now on */
    for (u32 word = 0; word < to_site->bytes / 4u; word++) cta->in_flight[copy.offset / 4 + word] = to_site->line;
    queue->copies[queue->count++] = copy, cta->copies_in_flight++;
}

void emu_commit(thread_t *t) { t->commits++; }

void emu_wait(thread_t *t, u32 groups_left) {
    queue_t *queue = &cta->queues[number(t)];
    u32 done = 0;
    for (; done < queue->count && (u64)queue->copies[done].group + groups_left < t->commits; done++) {
        const copy_t *copy = &queue->copies[done];
        memset(&cta->in_flight[copy->offset / 4], 0, copy->site->bytes);
        memcpy(locate_shared(t, copy->site, STORE, cta, copy->offset, NULL, cluster_size > 1), copy->bytes, copy->site->bytes);
    }
    cta->copies_in_flight -= done, queue->count -= done;
    memmove(queue->copies, queue->copies + done, sizeof(copy_t) * queue->count);
}

void emu_copy_local(thread_t *t, u64 to, u64 from, u32 bytes) {
    u8 *own = cta->local + (u64)number(t) * LOCAL_BYTES;
    memmove(own + (u32)to, own + (u32)from, bytes);
}

void emu_assert_failed(thread_t *t, u32 line, u64 message) {
    const site_t site = {line, 0, PARAMETER, 1, 0};
    char text[200] = "";
    for (u32 at = 0; at + 1 < sizeof text && (text[at] = emu_load(t, &site, message + at)); at++) {}
    emu_fail(t, line, "the assertion `%s` failed", text);
}
