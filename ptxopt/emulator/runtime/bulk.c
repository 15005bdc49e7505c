/* Bulk and tensor copies, their groups, and `st.async`. Each moves chunks of 16 bytes, which tiles.c checks. */
#include <string.h>

#include "state.h"

#define NAN_FILL 0x7ff7 /* in every two bytes */
#define TILE_ALIGNMENT 128

/* A copy to global memory. They are in the order of their stamps. */
typedef struct {
    u32 issued, completed; /* stamps */
    u32 group, earlier;    /* 1 more than the index of its thread's one before that is not complete */
} store_t;

static store_t *stores;
static u32 store_count, store_room;

/* A copy that is under way. */
typedef struct {
    thread_t *t;
    const transfer_t *given;
    u32 start, type, bytes; /* `start` is in the shared memory that the addresses count in */
    u32 count;
    struct {
        cta_t *owner;
        mbarrier_t *barrier;
        issue_t issue;
    } ends[MAX_CLUSTER]; /* the blocks that it writes to or, for global memory, the one that it reads */
} copying_t;

void bulk_begin_launch(void) { store_count = 0; }

u32 bulk_completion(u32 issued) {
    u32 low = 0;
    for (u32 high = store_count; high - low > 1;) *(stores[(low + high) / 2].issued <= issued ? &low : &high) = (low + high) / 2;
    return stores[low].completed;
}

static u64 reduced(u32 operation, u32 type, u64 old, u64 given) {
    u32 unused = 64 - 8 * MAP_ELEMENT_BYTES[type];
    if (type >= MAP_F16) {
        u32 kind = type == MAP_F16 ? E_F16 : type == MAP_BF16 ? E_BF16 : type == MAP_F64 ? E_F64 : E_F32;
        double a = matrices_value(kind, old), b = matrices_value(kind, given);
        return matrices_bits(kind, 0, operation == R_ADD ? a + b : emu_min_max(a, b, operation == R_MAX, 0));
    }
    int is_less = type == MAP_S32 || type == MAP_S64 ? (s64)(old << unused) < (s64)(given << unused) : old < given;
    switch (operation) {
    case R_ADD: return old + given;
    case R_MIN: return is_less ? old : given;
    case R_MAX: return is_less ? given : old;
    case R_INC: return old >= given ? 0 : old + 1;
    case R_DEC: return !old || old > given ? given : old - 1;
    case R_AND: return old & given;
    case R_OR: return old | given;
    default: return old ^ given;
    }
}

static void deposit(const copying_t *copying, u8 *to, const u8 *from, u32 bytes) {
    if (!copying->given->operation) return (void)memcpy(to, from, bytes);
    for (u32 at = 0, width = MAP_ELEMENT_BYTES[copying->type]; at < bytes; at += width) {
        u64 old = 0, given = 0;
        memcpy(&old, to + at, width), memcpy(&given, from + at, width);
        old = reduced(copying->given->operation, copying->type, old, given);
        memcpy(to + at, &old, width);
    }
}

static void require_aligned(thread_t *t, u32 line, const char *what, u64 value, u32 alignment) {
    if (value % alignment) emu_fail(t, line, "%s is misaligned: it is %u past a multiple of %u", what, (u32)(value % alignment), alignment);
}

static void begin_copying(copying_t *copying, thread_t *t, const transfer_t *given, u32 type, u32 alignment, int activity) {
    u32 line = given->site->line, barrier_at;
    copying->t = t, copying->given = given, copying->type = type, copying->bytes = copying->count = 0;
    cta_t *owner = clusters_owner(t, line, given->shared, &copying->start);
    require_aligned(t, line, "its address in shared memory", copying->start, alignment);
    if (given->is_store) {
        knowledge_t *own = &cta->knowledge[number(t)];
        if (owner != cta) emu_fail(t, line, "its source is another block's shared memory");
        if (!own->bulk_agent) own->bulk_agent = clocks_new_agent();
        APPEND(stores, store_count, store_room) = (store_t){++now, 0, t->bulk_commits, own->last_store};
        own->last_store = store_count;
        copying->ends[0].owner = cta;
        copying->ends[0].issue = (issue_t){number(t), 1, {own->bulk_agent, t->bulk_commits, line, .activity = activity}};
        return;
    }
    if (clusters_owner(t, line, given->mbarrier, &barrier_at) != owner && !given->is_multicast)
        emu_fail(t, line, "its mbarrier is not in the block that it writes to");
    u32 targets = given->is_multicast ? given->targets : 1u << owner->place.cluster_ctarank;
    if (targets >> cluster_size) emu_fail(t, line, "the mask 0x%x is out of bounds: the cluster has %u blocks", targets, cluster_size);
    for (; targets; targets &= targets - 1, copying->count++) {
        __auto_type end = &copying->ends[copying->count];
        end->owner = clusters_reach(t, line, STORE, __builtin_ctz(targets));
        end->barrier = mbarriers_find(t, line, end->owner, barrier_at);
        end->issue = (issue_t){number(t), 1, mbarriers_begin_copy(t, line, end->barrier, activity)};
    }
}

static void deliver(copying_t *copying, u32 offset, const u8 *from, u32 bytes) {
    int kind = copying->given->operation ? UPDATE : STORE;
    for (__auto_type end = copying->ends; end < copying->ends + copying->count; end++)
        deposit(copying, tiles_access(&end->issue, kind, end->owner, offset, bytes), from, bytes);
    copying->bytes += bytes;
}

/* Between a chunk of shared memory and global memory, of which only the first `inside` bytes are within the tensor. */
static void move_chunk(copying_t *copying, u32 offset, u64 address, u32 inside, u16 fill) {
    const transfer_t *given = copying->given;
    site_t site = *given->site;
    if (inside < CHUNK) site.bytes = MAP_ELEMENT_BYTES[copying->type];
    if (given->is_store) {
        const u8 *from = tiles_access(&copying->ends->issue, LOAD, cta, offset, CHUNK);
        for (u32 at = 0; at < inside; at += site.bytes) {
            u8 *to = given->operation ? memory_uncounted(copying->t, &site, UPDATE, address + at, NULL)
                                      : memory_uncounted(copying->t, &site, STORE, address + at, from + at);
            deposit(copying, to, from + at, site.bytes);
        }
        launch->counts.bulk_store_bytes += inside, launch->counts.bulk_shared_bytes += CHUNK;
        return;
    }
    u32 words[CHUNK / 4] = {fill * 0x10001u, fill * 0x10001u, fill * 0x10001u, fill * 0x10001u};
    if (inside == CHUNK) memcpy(words, memory_uncounted(copying->t, &site, LOAD, address, NULL), CHUNK);
    for (u32 at = 0; inside < CHUNK && at < inside; at += site.bytes)
        memcpy((u8 *)words + at, memory_uncounted(copying->t, &site, LOAD, address + at, NULL), site.bytes);
    for (u32 at = 0; copying->type >= MAP_TF32 && at < inside / 4; at++) words[at] = BITS32(emu_round(F32(words[at]), 11, 127, NEAREST));
    launch->counts.bulk_load_bytes += inside;
    deliver(copying, offset, (u8 *)words, CHUNK);
}

static void end_copying(const copying_t *copying) {
    launch->counts.bulk_shared_bytes += copying->bytes * copying->count;
    for (u32 at = 0; at < copying->count; at++)
        mbarriers_end_copy(copying->t, copying->given->site->line, copying->ends[at].barrier, copying->bytes);
}

void emu_bulk_copy(thread_t *t, const transfer_t *given, u64 address, u32 size, u32 type) {
    copying_t copying;
    u32 line = given->site->line, source;
    require_aligned(t, line, "its size", size, CHUNK), require_aligned(t, line, "its other address", address, CHUNK);
    begin_copying(&copying, t, given, type, CHUNK, BULK_COPY);
    if (given->site->space == SHARED) {
        issue_t reading = copying.ends->issue;
        if (clusters_owner(t, line, address, &source) != cta) emu_fail(t, line, "its source is another block's shared memory");
        for (u32 at = 0; at < size; at += CHUNK) deliver(&copying, copying.start + at, tiles_access(&reading, LOAD, cta, source + at, CHUNK), CHUNK);
    } else {
        for (u32 at = 0; at < size; at += CHUNK) move_chunk(&copying, copying.start + at, address + at, CHUNK, 0);
    }
    end_copying(&copying);
}

void emu_tensor_copy(thread_t *t, const transfer_t *given, const site_t *map_site, u64 map_address, u32 rank, const s32 *corner) {
    tensor_map_t map;
    copying_t copying;
    tensor_maps_read(t, map_site, map_address, rank, &map);
    u32 line = map_site->line, width = MAP_ELEMENT_BYTES[map.type], row_bytes = map.box[0] * width, span = CHUNK << map.swizzle;
    u32 counts[MOST_RANK], rows = 1;
    require_aligned(t, line, "its innermost coordinate, in bytes,", (s64)corner[0] * width, CHUNK);
    for (u32 axis = 0; axis < rank; axis++) {
        if (given->is_store && corner[axis] < 0) emu_fail(t, line, "the coordinate %d is out of bounds: a store's cannot be negative", corner[axis]);
        if (axis) rows *= counts[axis] = (map.box[axis] + map.steps[axis] - 1) / map.steps[axis];
    }
    begin_copying(&copying, t, given, map.type, TILE_ALIGNMENT, BULK_COPY);
    for (u32 row = 0; row < rows; row++) {
        u64 address = map.address;
        s64 end = ((s64)(u32)(map.sizes[0] - 1) + 1) * width;
        for (u32 axis = 1, rest = row; axis < rank; rest /= counts[axis++]) {
            s64 index = (s64)corner[axis] + rest % counts[axis] * map.steps[axis];
            if (index < 0 || index > (u32)(map.sizes[axis] - 1)) end = 0;
            address += index * map.strides[axis - 1];
        }
        for (u32 at = 0, start = copying.start + row * (map.swizzle ? span : row_bytes); at < row_bytes; at += CHUNK) {
            s64 byte = (s64)corner[0] * width + at;
            move_chunk(&copying, swizzled(start + at, span, 0), address + byte, byte < 0 ? 0 : CLAMP(end - byte, 0, CHUNK),
                       map.fills_with_nans ? NAN_FILL : 0);
        }
    }
    end_copying(&copying);
}

void emu_store_async(thread_t *t, const transfer_t *given, const void *from, u32 type) {
    copying_t copying;
    begin_copying(&copying, t, given, type, given->site->bytes, SMALL_STORE);
    deliver(&copying, copying.start, from, given->site->bytes);
    end_copying(&copying);
}

void emu_bulk_wait(thread_t *t, u32 groups_left, int only_for_reads) {
    knowledge_t *own = &cta->knowledge[number(t)];
    if (!own->bulk_agent || groups_left >= t->bulk_commits) return;
    u32 done = t->bulk_commits - groups_left, *link = &own->last_store;
    if (clocks_entry(own->vector, own->bulk_agent).known < done) clocks_raise(&own->vector, own->bulk_agent, done, 0);
    if (only_for_reads) return;
    while (*link && stores[*link - 1].group >= done) link = &stores[*link - 1].earlier;
    for (; *link; *link = stores[*link - 1].earlier) stores[*link - 1].completed = now;
}
