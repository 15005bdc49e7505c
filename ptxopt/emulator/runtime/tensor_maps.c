/* Reads tensor maps, and lets a kernel make its own. The unit that copies has a cache of them, which takes two fences. */
#include <string.h>

#include "state.h"

#define MAP_BYTES 128
#define ALIGNMENT 64
enum { COPYING_A_MAP = 12 }; /* a kind of exchange */

/* A map in global memory that the block has written. */
struct edit {
    u64 address;
    u32 line, is_released;
    u32 acquirer, acquired; /* a thread and a stamp */
    struct edit *next;
};

void tensor_maps_forget(cta_t *each) {
    for (struct edit *edit; (edit = each->edits); free(edit)) each->edits = edit->next;
}

static struct edit *edit_of(u64 address) {
    struct edit *edit = cta->edits;
    while (edit && edit->address != address) edit = edit->next;
    return edit;
}

static void note_edit(u64 address, u32 line, int is_released) {
    struct edit *edit = edit_of(address);
    if (!edit) edit = zeroed(0, sizeof *edit), edit->next = cta->edits, cta->edits = edit;
    *edit = (struct edit){address, line, is_released, .next = edit->next};
}

/* `site` is for 16 bytes. */
static void read_map(thread_t *t, const site_t *site, u64 address, tensor_map_t *map) {
    if (address % ALIGNMENT) emu_fail(t, site->line, "the tensor map's address is misaligned: it must be a multiple of %d", ALIGNMENT);
    for (u32 at = 0; at < sizeof *map; at += CHUNK) memcpy((u8 *)map + at, memory_uncounted(t, site, LOAD, address + at, NULL), CHUNK);
}

void tensor_maps_read(thread_t *t, const site_t *site, u64 address, u32 rank, tensor_map_t *map) {
    const struct edit *edit = edit_of(address);
    if (address >> WINDOW_BITS == SHARED || address >> WINDOW_BITS == LOCAL)
        emu_fail(t, site->line, "the tensor map is in %s memory; declare the parameter `const __grid_constant__`",
                 address >> WINDOW_BITS == SHARED ? "shared" : "local");
    if (edit && !(edit->acquired && ordered(edit->acquirer, edit->acquired, number(t))))
        emu_fail(t, site->line, "missing fence: its tensor map was written on line %u, and no fence.proxy.tensormap has %s that", edit->line,
                 edit->is_released ? "acquired" : "released");
    read_map(t, site, address, map);
    int is_valid = map->rank == rank && map->type < MAP_TYPES && map->swizzle < 4 && !map->interleave && map->address % CHUNK == 0;
    for (u32 axis = 0; is_valid && axis < rank; axis++)
        is_valid = map->box[axis] - 1u < 256 && map->steps[axis] - 1u < 8 && (!axis || map->strides[axis - 1] % CHUNK == 0);
    u32 row_bytes = is_valid ? map->box[0] * MAP_ELEMENT_BYTES[map->type] : 0;
    if (!is_valid || row_bytes % CHUNK || (map->swizzle && row_bytes > CHUNK << map->swizzle))
        emu_fail(t, site->line, "its operand is not a valid tensor map of %u dimensions without interleaving", rank);
}

void emu_map_replace(thread_t *t, const site_t *site, u64 address, u32 field, u32 axis, u64 value) {
    /* The instruction numbers the types otherwise than the driver. */
    static const u8 TYPES[] = {0, 1, 2, 3, 4, 5, MAP_F16, MAP_F32, MAP_F32_FLUSHED, MAP_F64, MAP_BF16, MAP_TF32, MAP_TF32_FLUSHED};
    tensor_map_t map;
    if (axis >= MOST_RANK - (field == GLOBAL_STRIDE)) emu_fail(t, site->line, "the dimension %u is out of bounds", axis);
    read_map(t, site, address, &map);
    switch (field) {
    case GLOBAL_ADDRESS: map.address = value; break;
    case RANK: map.rank = value + 1; break;
    case BOX_DIM: map.box[axis] = value; break;
    case GLOBAL_DIM: map.sizes[axis] = value; break;
    case GLOBAL_STRIDE: map.strides[axis] = value; break;
    case ELEMENT_STRIDE: map.steps[axis] = value; break;
    case ELEMTYPE: map.type = value < MAP_TYPES ? TYPES[value] : value; break;
    case INTERLEAVE_LAYOUT: map.interleave = value; break;
    case SWIZZLE_MODE: map.swizzle = value; break;
    case FILL_MODE: map.fills_with_nans = value; break;
    }
    for (u32 at = 0; at < sizeof map; at += CHUNK) memcpy(memory_uncounted(t, site, STORE, address + at, (u8 *)&map + at), (u8 *)&map + at, CHUNK);
    if (site->space != SHARED && address >> WINDOW_BITS != SHARED) note_edit(address, site->line, 0);
}

void emu_map_copy(thread_t *t, const site_t *to_site, u64 to, const site_t *from_site, u64 from) {
    u32 present;
    emu_exchange(t, to_site->line, COPYING_A_MAP, ~0u, 0, &present);
    if (t->lane == __builtin_ctz(present)) {
        for (u32 at = 0; at < MAP_BYTES; at += CHUNK) {
            const u8 *part = memory_uncounted(t, from_site, LOAD, from + at, NULL);
            memcpy(memory_uncounted(t, to_site, STORE, to + at, part), part, CHUNK);
        }
        note_edit(to, to_site->line, 1);
    }
    emu_exchange(t, to_site->line, COPYING_A_MAP, ~0u, 0, &present);
}

void emu_map_fence(thread_t *t, int acquires, u64 address) {
    for (struct edit *edit = cta->edits; edit; edit = edit->next) {
        edit->is_released |= !acquires;
        if (acquires && edit->address == address && edit->is_released && !edit->acquired) edit->acquirer = number(t), edit->acquired = now;
    }
}
