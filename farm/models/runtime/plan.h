/* What `farm compile` works out, as tables, and what a kind of device must do to run them. */
#include <stddef.h>
#include <stdint.h>

enum space { ARENA, WEIGHTS, INTEGER, REAL, SIZE };
enum { MOST_OPERANDS = 256, MOST_MAPS = 8, MOST_AXES = 16, WEIGHTS_HEADER_BYTES = 64 };

/* An offset into the arena or into the target's weights, a scalar, or the number of one of the call's sizes. Where
 * `tensor` is not -1, it is that input or output, and the caller's own memory may stand in for it. */
struct operand { enum space space; int tensor; uint64_t bytes; union { uint64_t offset; int64_t integer; float real; } as; };

/* One compiled file of a GPU's kernels. `text` is PTX or source, and ends in a NUL. A module with no text is for one
 * architecture alone. The next module does its work on any other, and the launches of the one left out are skipped. */
struct module { const unsigned char *binary, *text; };

struct function { const char *name; int module; int (*call)(void **operands); const char *failure; };

/* A tensor map of one of a launch's operands: the innermost dimension first, which has no stride. */
struct tensor_map { int operand, data_type, rank, swizzle; uint64_t sizes[5], strides[5]; unsigned box[5]; };

/* The kernel takes its tensor maps after its operands. */
struct launch {
    int function, count;
    const struct operand *operands;
    unsigned grid[3], block[3], shared_bytes;
    int map_count;
    const struct tensor_map *maps;
    int sized_grid; /* if it is not 0, the grid is the call's three sizes from this one on */
};

static inline unsigned grid_along(const struct launch *launch, const int64_t *sizes, int axis) {
    return launch->sized_grid ? sizes[launch->sized_grid + axis] : launch->grid[axis];
}

/* One fused operator: the launches from `first` up to the next step's. If `sized_flops` is not 0, that one of the call's
 * sizes stands for `flops`. */
struct step { const char *kernel, *nodes; int first; double flops; uint64_t live_bytes; int sized_flops; };

/* The model for `batch` samples. `places` has each input and output. Where `direct` is not 0, a step fails on data that
 * does not suit Winograd's method, and the program of that number does the same work without it. */
struct program { int batch, first_step, steps, direct; const struct operand *places; };

/* An input or an output. Its sizes begin at `first` among a sample's. If `past` is not -1, it is a cache that continues
 * that input along the axis `grows`. */
struct tensor { const char *name, *sizes; int element_bytes, rank, first, batch_axis, past, grows, is_cache; };

/* A symbolic dimension, whose size is that of an axis of an input. */
/* Unless `branch` is -1, it counts only where the model's switch has that value. The switch itself has the axis -1. */
struct dimension { const char *name; int tensor, axis, branch; int64_t least, most, step; };

/* `outer` runs, each of `inner` bytes for every sample. A tensor with no batch is one run, for all samples. */
struct extent { size_t outer, inner; int has_batch; };

struct target;

/* Around any use of what all of the library's open models share. */
static void lock_globals(void), unlock_globals(void);

/* Each function that gives a text gives NULL if all went well, and else the cause. */
struct device {
    /* `choice` is NULL where only a GPU will do, and else what followed the target's name.
     * Call `close` whether or not it succeeds. */
    const char *(*open)(void **state, const struct target *, const char *weights, const char *choice);
    const char *(*copy)(void *state, uint64_t offset, void *host, size_t bytes, int to_device);
    const char *(*launch)(void *state, int number, void *const *lent, const int64_t *sizes); /* `lent`: by tensor, the caller's memory or NULL */
    const char *(*wait)(void *state);
    void (*close)(void *state);
    int is_host; /* or else it has a copy of the weights once it is open, and cannot read the host's tensors */
    /* Only where tensors may be on the device: says whether they are, and on which stream. */
    const char *(*enter)(void *state, int is_resident, void *stream);
    const char *(*leave)(void *state); /* after each `enter` */
};

struct target {
    const char *name;
    const struct device *device;
    const struct module *modules;
    const struct function *functions;
    const struct launch *launches;
    const struct step *steps;       /* with one more, that ends the last */
    const struct program *programs; /* in groups of `program_count`, the smallest batch first; then the direct ones */
    const char *const *faults;      /* the arena's first word is 0, or the number of one of these, from 1 */
    int module_count, function_count, launch_count, step_count, program_count, fault_count;
    uint64_t arena_bytes, weights_at, weights_bytes;
    int is_fallback; /* whether it may be taken without being named */
    const unsigned char *needs; /* on a CPU: for each entry of extensions.h, whether the kernels use it */
    /* From a call's dimensions, all that follows them. The first is the number of its group's first program. */
    void (*find_sizes)(const int64_t *dims, int64_t *sizes);
    int size_count, grows_caches;
};
