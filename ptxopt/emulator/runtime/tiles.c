/* Checks asynchronous accesses to shared memory, against each other and against ordinary ones.
 *
 * Such an access moves its bytes when it is issued, but counts as going on until a thread knows, by its vector clock,
 * that it has completed. So whether a race is found does not depend on which of the two accesses happened to be first.
 */
#include <string.h>

#include "state.h"

#define READERS 4 /* of one chunk that are remembered, such as warpgroups that share an operand */

/* What has happened to 16 bytes. */
typedef struct chunk {
    async_t write, reads[READERS]; /* since that write */
    u16 filled;                    /* a bit for each byte that any asynchronous write has set */
    u8 readers;
    u8 is_read, is_written; /* in the ordinary way, so that memory.c has a history of it */
} chunk_t;

static const char *const ACTIVITIES[] = {[BULK_COPY] = "bulk copy", [PRODUCT] = "wgmma", [SMALL_COPY] = "asynchronous copy",
                                         [SMALL_STORE] = "asynchronous store"};

static u32 chunk_count(void) { return launch->shared_span / CHUNK + 3; }

void tiles_begin_block(void) {
    cta->chunks = memset(cta->chunks ? cta->chunks : resized(NULL, sizeof(chunk_t) * chunk_count()), 0, sizeof(chunk_t) * chunk_count());
}

INLINE int has_completed(const async_t *access, const vector_t *known) { return access->count < clocks_entry(known, access->agent).known; }

static __attribute__((noreturn, cold)) void too_early(thread_t *t, u32 line, int kind, const cta_t *owner, u32 offset,
                                                      const async_t *other, const char *way) {
    emu_fail(t, line, "shared-memory race: it %s byte %u%s, but the %s %s it on line %u was not waited for", VERBS[kind], offset,
             memory_whose(owner), ACTIVITIES[other->activity], way, other->line);
}

void tiles_check_ordinary(thread_t *t, const site_t *site, int kind, cta_t *owner, u32 offset, u32 bytes) {
    const vector_t *known = cta->knowledge[number(t)].vector;
    u64 wanted = (((1ull << bytes) - 1) & ~(u64)site->unused) << offset % CHUNK;
    for (chunk_t *chunk = &owner->chunks[offset / CHUNK]; wanted; chunk++, wanted >>= CHUNK) {
        if (chunk->write.bytes & wanted && !has_completed(&chunk->write, known))
            too_early(t, site->line, kind, owner, offset, &chunk->write, "to");
        for (u32 at = 0; kind != LOAD && at < chunk->readers; at++)
            if (!has_completed(&chunk->reads[at], known)) too_early(t, site->line, kind, owner, offset, &chunk->reads[at], "from");
        *(kind == LOAD ? &chunk->is_read : &chunk->is_written) = 1;
    }
}

int tiles_is_filled(const cta_t *owner, u32 offset) { return owner->chunks && owner->chunks[offset / CHUNK].filled >> offset % CHUNK & 1; }

void tiles_waited_for(u32 offset, u32 bytes, u32 agent, u32 count) {
    async_t *write = &cta->chunks[offset / CHUNK].write;
    if (write->agent == agent && write->count == count) write->bytes &= ~(((1u << bytes) - 1) << offset % CHUNK);
}

/* Every warp that issues the access must know. */
static void require_completed(issue_t *issue, int kind, const cta_t *owner, u32 offset, const async_t *other, int is_write) {
    for (u32 thread = issue->first; thread < issue->first + 32 * issue->warps; thread += 32) {
        thread_t *t = &cta->fibers[thread].thread;
        entry_t entry = clocks_entry(cta->knowledge[thread].vector, other->agent);
        if (other->count >= entry.known) too_early(t, issue->access.line, kind, owner, offset, other, is_write ? "to" : "from");
        if (other->activity == SMALL_STORE && issue->access.activity < SMALL_COPY && other->count >= entry.fenced)
            memory_lacks_fence(t, issue->access.line, kind, owner, offset, other->line);
    }
    issue->cleared = *other;
}

INLINE void require_after(issue_t *issue, int kind, const cta_t *owner, u32 offset, const async_t *other, int is_write) {
    if (other->agent != issue->cleared.agent || other->count != issue->cleared.count || other->line != issue->cleared.line)
        require_completed(issue, kind, owner, offset, other, is_write);
}

u8 *tiles_access(issue_t *issue, int kind, cta_t *owner, u32 offset, u32 bytes) {
    thread_t *t = &cta->fibers[issue->first].thread;
    async_t mine = issue->access;
    mine.bytes = ((1u << bytes) - 1) << offset % CHUNK, mine.is_reduction = kind == UPDATE;
    memory_require_shared(t, mine.line, kind, owner, offset, bytes);
    chunk_t *chunk = &owner->chunks[offset / CHUNK];
    if (chunk->write.bytes & mine.bytes && !(mine.is_reduction && chunk->write.is_reduction))
        require_after(issue, kind, owner, offset, &chunk->write, 1);
    if (chunk->is_written || owner->copies_in_flight || (kind != LOAD && chunk->is_read) || (kind != STORE && mine.bytes & ~chunk->filled))
        memory_check_asynchronous(issue, kind, owner, offset, bytes);
    if (kind == LOAD) {
        u32 at = 0;
        while (at < chunk->readers && at < READERS - 1 && chunk->reads[at].agent != mine.agent) at++;
        chunk->reads[at] = mine, chunk->readers = MAX(chunk->readers, at + 1);
        return owner->shared + offset;
    }
    for (u32 at = 0; at < chunk->readers; at++) require_after(issue, kind, owner, offset, &chunk->reads[at], 0);
    chunk->filled |= mine.bytes;
    if (bytes == CHUNK && mine.activity == BULK_COPY) { /* what would race with the earlier accesses now races with this one */
        if (chunk->is_read || chunk->is_written) memory_forget(owner, offset, CHUNK);
        chunk->readers = chunk->is_read = chunk->is_written = 0;
    }
    if (chunk->write.agent == mine.agent && chunk->write.count == mine.count) mine.bytes |= chunk->write.bytes;
    chunk->write = mine;
    return owner->shared + offset;
}

/* The next block gets the memory, while the copy may go on. */
void tiles_end_block(void) {
    for (const chunk_t *chunk = cta->chunks, *end = chunk + chunk_count(); chunk < end; chunk++)
        for (const async_t *access = &chunk->write; access <= &chunk->write + chunk->readers; access++)
            if (access->bytes && access->activity == BULK_COPY && !has_completed(access, cta->at_exit.sum))
                emu_fail(&cta->fibers->thread, access->line,
                         "shared-memory race: the block exits, but this bulk copy %s its byte %u was not waited for",
                         access == &chunk->write ? "to" : "from", (u32)(chunk - cta->chunks) * CHUNK);
}
