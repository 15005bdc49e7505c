/* Groups threads' accesses into the requests that their warp would make, and counts what each costs.
 *
 * A warp's lanes run one after another. Their n-th executions of one instruction are taken as one request.
 */
#include <stdlib.h>
#include <string.h>

#include "state.h"

#define SECTOR 32
#define LINE 128
#define BANKS 32

typedef struct {
    u64 addresses[32];
    u32 lanes;
    u8 space, kind, bytes;
} request_t;

typedef struct {
    request_t *requests;
    u32 count, room, next, lane;
} log_t;

static log_t *logs;
static u32 log_count, *touched, touched_count;

/* The sectors that this block has loaded: a hash set, which a new `generation` empties. */
#define SEEN_SLOTS (1 << 20)
static struct {
    u64 sector, generation;
} seen[SEEN_SLOTS];
static u64 generation;

void requests_begin_launch(void) {
    while (log_count) free(logs[--log_count].requests);
    log_count = launch->sites, touched_count = 0;
    logs = memset(resized(logs, sizeof *logs * log_count), 0, sizeof *logs * log_count);
    touched = resized(touched, sizeof *touched * log_count);
    generation++;
}

inline __attribute__((always_inline)) void requests_note(thread_t *t, const site_t *site, int space, int kind,
                                                         u64 address) {
    log_t *log = &logs[site->index];
    if (!log->count) touched[touched_count++] = site->index;
    if (!log->count || log->lane != t->lane) log->lane = t->lane, log->next = 0;
    if (log->next == log->count) {
        if (log->count == log->room)
            log->requests = resized(log->requests, sizeof(request_t) * (log->room = 2 * log->room + 1));
        request_t *fresh = &log->requests[log->count++];
        fresh->lanes = 0, fresh->space = space, fresh->kind = kind, fresh->bytes = site->bytes;
    }
    request_t *request = &log->requests[log->next++];
    request->addresses[t->lane] = address, request->lanes |= 1u << t->lane;
}

/* The distinct values of address / unit among `lanes`. Returns how many. */
static inline u32 distinct(const request_t *request, u32 lanes, u32 unit, u64 *found) {
    u32 count = 0;
    u64 highest = 0;
    for (; lanes; lanes &= lanes - 1) {
        u64 value = request->addresses[__builtin_ctz(lanes)] / unit;
        u32 at = !count || value > highest ? 0 : count;
        while (at && found[at - 1] != value) at--;
        if (!at) found[count++] = value;
        if (value > highest) highest = value;
    }
    return count;
}

static void count_global(const request_t *request, counts_t *counts) {
    u64 sectors[32], lines[32];
    u32 count = distinct(request, request->lanes, SECTOR, sectors);
    counts->lines += distinct(request, request->lanes, LINE, lines);
    if (request->kind == STORE) counts->store_requests++, counts->store_sectors += count;
    if (request->kind == UPDATE) counts->atomic_requests++, counts->atomic_sectors += count;
    if (request->kind != LOAD) return;
    counts->load_requests++, counts->load_sectors += count;
    for (u32 index = 0; index < count; index++) {
        /* A collision forgets a sector, as a cache would. Neighbours stay neighbours, for our own caches' sake. */
        u64 slot = (sectors[index] + (sectors[index] >> 20) * 0x9e3779b1u) % SEEN_SLOTS;
        counts->block_sectors += seen[slot].generation != generation || seen[slot].sector != sectors[index];
        seen[slot].generation = generation, seen[slot].sector = sectors[index];
    }
}

/* The passes that these lanes need: as many as the most distinct words that they want of one bank. */
static u32 passes(const request_t *request, u32 lanes, u32 *words_wanted) {
    u64 units[32];
    u8 depth[BANKS] = {0};
    u32 unit = request->bytes < 4 ? 4 : request->bytes, most = 0;
    u32 count = unit == 4 ? distinct(request, lanes, 4, units) : distinct(request, lanes, unit, units);
    for (u32 index = 0; index < count; index++) {
        u32 level = ++depth[units[index] * (unit / 4) % BANKS];
        if (level > most) most = level;
    }
    *words_wanted = count * (unit / 4);
    return most;
}

/* Most requests want one word of each bank at most, and that is quickly seen. */
static int conflict_free(const request_t *request) {
    u32 word_in[BANKS] = {0}, clashes = 0;
    if (request->lanes != ~0u || request->bytes > 4) return 0;
    for (int lane = 0; lane < 32; lane++) word_in[request->addresses[lane] / 4 % BANKS] = request->addresses[lane] / 4;
    for (int lane = 0; lane < 32; lane++)
        clashes |= word_in[request->addresses[lane] / 4 % BANKS] ^ (u32)(request->addresses[lane] / 4);
    return !clashes;
}

/* Wide accesses go by half or quarter warps, though fewer where lanes share what they read. */
static void count_shared(const request_t *request, counts_t *counts) {
    if (conflict_free(request)) {
        counts->shared_requests++, counts->shared_wavefronts++;
        return;
    }
    u32 words, ignored, together = passes(request, request->lanes, &words), apart = 0, groups = 0;
    u32 width = request->bytes <= 4 ? 32 : 128 / request->bytes;
    for (u32 first = 0; first < 32 && width < 32; first += width) {
        u32 lanes = request->lanes & ((1u << width) - 1) << first;
        if (lanes) apart += passes(request, lanes, &ignored), groups++;
    }
    int shares = words * 4 < (u32)__builtin_popcount(request->lanes) * request->bytes;
    u32 ideal = (words + BANKS - 1) / BANKS, wavefronts = together;
    if (width < 32 && !shares) wavefronts = apart, ideal = groups;
    counts->shared_requests++, counts->shared_wavefronts += wavefronts;
    counts->bank_conflicts += wavefronts - ideal;
}

void requests_flush(void) {
    counts_t *counts = &launch->counts;
    while (touched_count) {
        log_t *log = &logs[touched[--touched_count]];
        for (request_t *request = log->requests; request < log->requests + log->count; request++) {
            u64 words[32];
            if (request->space == GLOBAL) count_global(request, counts);
            if (request->space == SHARED) count_shared(request, counts);
            if (request->space == LOCAL) counts->local_requests++;
            /* Constant memory serves one address at a time. */
            if (request->space == CONSTANT) counts->constant_requests += distinct(request, request->lanes, 4, words);
        }
        log->count = 0;
    }
}

void requests_end_turn(void) { generation++; }
