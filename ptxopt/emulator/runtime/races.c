/* Finds races in global memory, between blocks and within one, from a history of each word during one launch. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "state.h"

#define SITE_BITS 20

typedef struct {
    u32 stamp; /* 0: none */
    u32 thread : 10, site : SITE_BITS;
    u32 decisive : 1; /* a plain write: the word is no longer what it was at first. A strong one: a fence came first */
    u32 settled : 1;  /* a plain write: its block had stored this value before. A strong one: it has been read */
} mark_t;

/* Each array has an entry for each word. They are address space: only the pages that are used take memory. */
typedef struct {
    mark_t *writes;  /* the latest plain one */
    mark_t *updates; /* the latest strong write or atomic */
    mark_t *reads;   /* the earliest that a write could race with. A store of the value that is there counts as one */
    u32 *signals;
    u8 *first; /* each byte's value before the launch wrote to it; kept only for STALE reads */
    u64 words;
    u32 shift; /* a word has 1 << shift bytes: four, until the allocation is accessed in smaller parts */
    u32 is_written, is_updated;
} past_t;

static past_t *pasts;
static u64 past_count;
static struct {
    site_t site;
    int kind;
} *marked_sites;

static u64 mapped_bytes(const past_t *past) { return past->words * (3 * sizeof(mark_t) + sizeof(u32) + (1 << past->shift)); }

static void forget(past_t *past) {
    if (past->writes) munmap(past->writes, mapped_bytes(past));
    *past = (past_t){0};
}

void races_end_launch(void) {
    while (past_count) forget(&pasts[--past_count]);
}

void races_begin_launch(void) {
    races_end_launch();
    past_count = launch->window_count;
    pasts = memset(resized(pasts, sizeof *pasts * past_count), 0, sizeof *pasts * past_count);
    marked_sites = resized(marked_sites, sizeof *marked_sites * launch->sites);
    signals_begin_launch(), bulk_begin_launch();
}

/* Makes the history, or one of smaller words. */
static __attribute__((cold)) void divide(past_t *past, u64 size, u32 shift) {
    past_t finer = *past;
    finer.shift = shift, finer.words = (size + 35) / 4 * 4 >> shift; /* a widened load may reach beyond the end */
    finer.writes = mmap(NULL, mapped_bytes(&finer), 3, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (finer.writes == MAP_FAILED) abort();
    finer.updates = finer.writes + finer.words, finer.reads = finer.updates + finer.words;
    finer.signals = (u32 *)(finer.reads + finer.words), finer.first = (u8 *)(finer.signals + finer.words);
    for (u64 word = 0; past->writes && word < finer.words; word++) {
        u64 whole = word >> (past->shift - shift);
        if (past->reads[whole].stamp) finer.reads[word] = past->reads[whole];
        if (past->is_written && past->writes[whole].stamp) finer.writes[word] = past->writes[whole];
        if (past->is_updated && past->updates[whole].stamp)
            finer.updates[word] = past->updates[whole], finer.signals[word] = past->signals[whole];
    }
    if (past->writes && launch->racing_reads == STALE) memcpy(finer.first, past->first, size);
    forget(past);
    *past = finer;
}

INLINE int is_bulk_store(mark_t mark) {
    return launch->is_asynchronous && marked_sites[mark.site].site.is_bulk && marked_sites[mark.site].kind != LOAD;
}

static __attribute__((noreturn, cold)) void global_race(thread_t *t, const site_t *site, int kind,
                                                        const allocation_t *allocation, u64 offset, mark_t other) {
    static const char *const PAST_VERBS[] = {[LOAD] = "read", [STORE] = "wrote", [UPDATE] = "updated"};
    char who[64], where[80];
    describe_thread(other.thread, who), describe_block_at(other.stamp, where);
    if (is_bulk_store(other) && !bulk_completion(other.stamp))
        emu_fail(t, site->line, "global-memory race: it %s byte %llu of %.200s, but the bulk copy to it by %s on line %u was not waited for",
                 VERBS[kind], offset, allocation->name, where, marked_sites[other.site].site.line);
    emu_fail(t, site->line, "global-memory race: it %s byte %llu of %.200s, which %s of %s %s on line %u, %s",
             VERBS[kind], offset, allocation->name, who, where, PAST_VERBS[marked_sites[other.site].kind],
             marked_sites[other.site].site.line,
             other.stamp < residents_began ? "with no fence and flag between; use an atomic, or another launch"
                                           : "with no barrier between");
}

/* Within the running block, by its own thread or by a barrier. */
INLINE int plainly_before(mark_t earlier, mark_t mine) {
    return is_own(earlier.stamp) && ordered(earlier.thread, earlier.stamp, mine.thread);
}

INLINE int concurrent(mark_t earlier, mark_t mine) {
    if (!earlier.stamp) return 0;
    if (is_bulk_store(earlier) && !(earlier.stamp = bulk_completion(earlier.stamp))) return 1;
    if (!is_own(earlier.stamp)) return !ordered_across(earlier.thread, earlier.stamp, mine.thread);
    return !ordered(earlier.thread, earlier.stamp, mine.thread) && !signals_order(earlier.stamp, mine.thread);
}

/* A read from before a grid's or a cluster's barrier must not hide those that follow it. */
INLINE int superseded(mark_t read, mark_t mine) {
    return cta_count > 1 && read.stamp >= residents_began ? !concurrent(read, mine) : plainly_before(read, mine);
}

INLINE int both_strong(mark_t earlier, const site_t *site) {
    const site_t *its = &marked_sites[earlier.site].site;
    return its->strength && site->strength && (is_own(earlier.stamp) || !(its->is_narrow || site->is_narrow));
}

static int conflicts_with_update(mark_t update, const site_t *site, int kind) {
    int its = marked_sites[update.site].site.strength;
    if (both_strong(update, site)) /* two volatile stores are a sum without atomics, unless they pass a turn on */
        return kind == STORE && its == VOLATILE && site->strength == VOLATILE && !update.decisive;
    if (site->strength) return 1;
    if (kind == LOAD && its == IDEMPOTENT) return 0;
    return !update.settled || (kind == LOAD && its == VOLATILE);
}

static int conflicts_with_read(mark_t read, const site_t *site) {
    return !both_strong(read, site) && !(site->strength == IDEMPOTENT && marked_sites[read.site].kind == LOAD);
}

/* The access that this one races with, or one with no stamp. */
INLINE mark_t rival(const past_t *past, u64 word, const site_t *site, int kind, mark_t mine) {
    if (past->is_written) {
        mark_t write = past->writes[word];
        int is_visible = write.decisive && !(write.settled && is_own(write.stamp));
        if ((kind != LOAD || is_visible) && concurrent(write, mine)) return write;
    }
    if (past->is_updated) {
        mark_t update = past->updates[word];
        if (update.stamp && conflicts_with_update(update, site, kind) && concurrent(update, mine)) return update;
    }
    if (kind != LOAD) {
        mark_t read = past->reads[word];
        if (read.stamp && conflicts_with_read(read, site) && concurrent(read, mine)) return read;
    }
    return (mark_t){0};
}

INLINE void note_read(mark_t *read, mark_t mine) {
    if (!read->stamp || (marked_sites[read->site].site.strength
                             ? !marked_sites[mine.site].site.strength || superseded(*read, mine)
                             : !marked_sites[mine.site].site.strength && superseded(*read, mine)))
        *read = mine;
}

INLINE void note_plain_write(past_t *past, allocation_t *allocation, u64 word, mark_t mine, int changes) {
    mark_t before = past->writes[word];
    int was_own = is_own(before.stamp);
    if (!was_own) allocation->stored_bytes += 1 << past->shift, allocation->is_shared |= before.stamp != 0;
    if (changes) { /* what would race with the earlier accesses now races with this one */
        if (past->reads[word].stamp) past->reads[word].stamp = 0;
        if (past->is_updated && past->updates[word].stamp) past->updates[word].stamp = past->signals[word] = 0;
    } else if (before.stamp) {
        note_read(&past->reads[word], before);
    }
    mine.decisive = changes || before.decisive, mine.settled = !changes && was_own;
    past->writes[word] = mine, past->is_written = 1;
}

static void note_strong(thread_t *t, past_t *past, u64 word, const site_t *site, int kind, mark_t mine) {
    if (kind != STORE) signals_receive(t, past->is_updated && !site->is_narrow ? past->signals[word] : 0);
    if (kind == LOAD) {
        if (past->is_updated && past->updates[word].stamp) past->updates[word].settled = 1;
        return note_read(&past->reads[word], mine);
    }
    if (kind == STORE) past->signals[word] = 0; /* an atomic passes on the signal that it finds */
    mine.decisive = signals_send(site->is_narrow ? NULL : &past->signals[word]);
    past->updates[word] = mine, past->is_updated = 1;
    launch->signals |= !site->is_narrow && (past->signals[word] || site->strength <= EXCHANGING);
}

static __attribute__((noinline)) void require_proxy_fence(thread_t *t, const site_t *site, int kind, const allocation_t *allocation,
                                                          u64 offset, mark_t write) {
    if (write.stamp && write.decisive && !is_bulk_store(write) && !signals_is_proxy_fenced(write.stamp))
        emu_fail(t, site->line, "missing fence: it %s byte %llu of %.200s, which was written on line %u, with no fence.proxy.async between", VERBS[kind],
                 offset, allocation->name, marked_sites[write.site].site.line);
}

inline __attribute__((always_inline)) u8 *races_check(thread_t *t, const site_t *site, int kind, u64 window, u64 offset,
                                                      const u8 *stored) {
    static _Alignas(32) u8 stale[32];
    allocation_t *allocation = &launch->windows[window];
    past_t *past = &pasts[window];
    u8 *found = allocation->bytes + offset;
    if (kind == LOAD && allocation->is_input && !past->writes) return found;
    u32 shift = site->bytes == 1 || (site->unused ^ site->unused >> 1) & 0x77777777 ? 0 : site->bytes == 2 ? 1 : 2;
    if (!past->writes || shift < past->shift) divide(past, allocation->size, shift);
    mark_t mine = {now, number(t), site->index};
    marked_sites[mine.site].site = *site, marked_sites[mine.site].kind = kind;
    for (u32 at = 0, step = 1 << past->shift; at < site->bytes; at += step) {
        if (site->unused >> at & 1) continue;
        u64 word = (offset + at) >> past->shift;
        /* Threads that store the same value do not race: in any order the result is the same. */
        int changes = !stored || (step == 4 ? *(u32 *)(found + at) != *(const u32 *)(stored + at) : memcmp(found + at, stored + at, step) != 0);
        mark_t other = changes ? rival(past, word, site, kind, mine) : (mark_t){0};
        if (other.stamp && (kind != LOAD || launch->racing_reads == FAULTING))
            global_race(t, site, kind, allocation, offset + at, other);
        if (site->is_bulk && past->is_written && !other.stamp) require_proxy_fence(t, site, kind, allocation, offset + at, past->writes[word]);
        if (launch->racing_reads == STALE) {
            if (other.stamp && found != stale) found = memcpy(stale, found, extent(site));
            if (other.stamp) memcpy(stale + at, past->first + offset + at, step);
            if (kind != LOAD && !past->writes[word].stamp && !past->updates[word].stamp)
                memcpy(past->first + offset + at, found + at, step);
        }
        if (site->strength)
            note_strong(t, past, word, site, kind, mine);
        else if (kind == LOAD)
            note_read(&past->reads[word], mine);
        else
            note_plain_write(past, allocation, word, mine, changes);
    }
    return found;
}
