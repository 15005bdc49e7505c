/* What `farm compile` works out, as tables, and what a kind of device must do to run them. */
#include <stddef.h>
#include <stdint.h>

enum space { ARENA, WEIGHTS, INTEGER, REAL };
enum { MOST_OPERANDS = 256, MOST_MAPS = 8, WEIGHTS_HEADER_BYTES = 64 };

/* An offset into the arena or into the target's weights, or a scalar. Where `tensor` is not -1, it is that input or
 * output, and the caller's own memory may stand in for it. */
struct operand { enum space space; int tensor; uint64_t bytes; union { uint64_t offset; int64_t integer; float real; } as; };

/* One compiled file of a GPU's kernels. `text` is PTX or source, and ends in a NUL. A module with no text is for one
 * architecture alone. The next module does its work on any other, and the launches of the one left out are skipped. */
struct module { const unsigned char *binary, *text; };

struct function { const char *name; int module; int (*call)(void **operands); };

/* A tensor map of one of a launch's operands: the innermost dimension first, which has no stride. */
struct tensor_map { int operand, data_type, rank, swizzle; uint64_t sizes[5], strides[5]; unsigned box[5]; };

/* The kernel takes its tensor maps after its operands. */
struct launch {
    int function, count;
    const struct operand *operands;
    unsigned grid[3], block[3], shared_bytes;
    int map_count;
    const struct tensor_map *maps;
};

/* One fused operator: the launches from `first` up to the next step's. */
struct step { const char *kernel, *nodes; int first; double flops; uint64_t live_bytes; };

/* The model for `batch` samples. `places` has each input and output. Where `direct` is not 0, a step fails on data that
 * does not suit Winograd's method, and the program of that number does the same work without it. */
struct program { int batch, first_step, steps, direct; const struct operand *places; };

/* `outer` runs, each of `inner` bytes for every sample. A tensor with no batch is one run, for all samples. */
struct tensor { size_t outer, inner; int has_batch; };

struct target;

/* Each function that gives a text gives NULL if all went well, and else the cause. */
struct device {
    /* `choice` is NULL where only a GPU will do, and else what followed the target's name.
     * Call `close` whether or not it succeeds. */
    const char *(*open)(void **state, const struct target *, const char *weights, const char *choice);
    const char *(*copy)(void *state, uint64_t offset, void *host, size_t bytes, int to_device);
    const char *(*launch)(void *state, int number, void *const *lent); /* by tensor: the caller's memory, or NULL */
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
    const struct program *programs; /* the smallest batch first; the direct ones follow those that are counted */
    const char *const *faults;      /* the arena's first word is 0, or the number of one of these, from 1 */
    int module_count, function_count, launch_count, step_count, program_count, fault_count;
    uint64_t arena_bytes, weights_at, weights_bytes;
    int is_fallback; /* whether it may be taken without being named */
    const unsigned char *needs; /* on a CPU: for each entry of extensions.h, whether the kernels use it */
};
