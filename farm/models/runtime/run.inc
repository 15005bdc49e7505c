/* Choosing a device, and running a batch on it. The table `targets` and shapes.inc come before this. */
#ifndef __wasm__
#include <stdio.h>
#include <time.h>
#endif

struct NAMED(model) {
    const struct target *target;
    void *state;
    struct lock lock;
    void *lent[INPUTS + OUTPUTS]; /* the caller's memory, where the program under way uses it in place */
    struct shared_weights *weights; /* if they were read from a file */
    int64_t *sizes;
    double times[]; /* for each step: seconds, and calls; and then each step's flops */
};

static const char forked[] = "its driver was started before this process was forked; fork first, and then open the model";

/* Each target's weights, once for all the models that are open on it. The checksum shows that all files are alike. */
static struct shared_weights { struct block block; const char *start; int users; } shared[sizeof targets / sizeof *targets];

static void drop_weights(NAMED(model) *model) {
    if (!model->weights) return;
    lock_globals();
    if (!--model->weights->users) release(&model->weights->block);
    unlock_globals();
    model->weights = NULL;
}

const char *NAMED(target)(const NAMED(model) *model) { return model->target->name; }

void NAMED(close)(NAMED(model) *model) {
    if (!model) return;
    if (!is_driver_lost(model->target - targets)) model->target->device->close(model->state);
    lock_close(&model->lock);
    drop_weights(model);
    __builtin_free(model);
}

static const char *clear_fault(NAMED(model) *model) {
    return model->target->fault_count ? model->target->device->copy(model->state, 0, &(int32_t){0}, sizeof(int32_t), 1) : NULL;
}

/* Waits, and gives what the work since the last report has found. */
static const char *report_fault(NAMED(model) *model) {
    const struct target *target = model->target;
    int32_t number = 0;
    const char *cause = target->device->wait(model->state);
    if (!cause && target->fault_count) cause = target->device->copy(model->state, 0, &number, sizeof number, 0);
    if (cause || !number || (cause = clear_fault(model))) return cause;
    return number > 0 && number <= target->fault_count ? target->faults[number - 1] : "a kernel wrote outside its tensors";
}

/* All use of a model's device lies between this and `leave`, which takes the cause of any failure so far. */
static const char *enter(NAMED(model) *model, int is_resident, void *stream) {
    const struct device *device = model->target->device;
    int was_cut_short = lock_take(&model->lock);
    if (is_driver_lost(model->target - targets)) return forked;
    return device->enter ? device->enter(model->state, is_resident, stream) : was_cut_short ? clear_fault(model) : NULL;
}

static const char *leave(NAMED(model) *model, const char *cause) {
    const struct device *device = model->target->device;
    const char *late = device->leave && cause != forked ? device->leave(model->state) : NULL;
    lock_give(&model->lock);
    return cause ? cause : late;
}

static const char *open_device(NAMED(model) *model, const char *weights, const char *choice) {
    const struct target *target = model->target;
    if (is_driver_lost(target - targets)) return forked;
    if (!target->device->is_host) start_driver(target - targets);
    const char *cause = target->device->open(&model->state, target, weights, choice);
    if (cause || !target->fault_count) return cause;
    cause = enter(model, 0, NULL);
    return leave(model, cause ? cause : clear_fault(model));
}

/* What follows the target's name in `wanted`, if that names it. `c` also names `c:x86-64-v3`. */
static const char *after_name(const char *wanted, const char *name) {
    while (*name && *wanted == *name) wanted++, name++;
    if (*name == ':' && !*wanted) return wanted;
    return *name || (*wanted && *wanted != ':') ? NULL : wanted + (*wanted == ':');
}

/* Gives the weights of the model's target. */
typedef const char *fetcher(void *source, NAMED(model) *);

static NAMED(model) *open_first(const char *header, uint64_t bytes, uint64_t sum, fetcher *fetch, void *source, const char *wanted) {
    int is_ours = bytes == WEIGHTS_BYTES;
    for (int i = 0; is_ours && i < WEIGHTS_HEADER_BYTES; i++) is_ours = header[i] == weights_header[i];
    if (!is_ours) return fail("the weights are cut short, or belong to another build of the model"), NULL;
    if (sum != WEIGHTS_CHECKSUM) return fail("the weights are damaged; copy or compile them again"), NULL;
    fail("no device can run the model");
    int tried = 0;
    for (const struct target *its = targets; its < targets + sizeof targets / sizeof *targets; its++) {
        const char *choice = wanted ? after_name(wanted, its->name) : its->is_fallback ? "" : NULL;
        if (!choice) continue;
        NAMED(model) *model = zeroed(sizeof *model + 3 * its->step_count * sizeof(double) + its->size_count * sizeof(int64_t));
        if (!model) return fail("there is not enough memory"), NULL;
        model->target = its;
        model->sizes = (int64_t *)(model->times + 3 * its->step_count);
        lock_open(&model->lock);
        const char *weights = fetch(source, model), *cause = "the weights cannot be read into memory";
        int is_named = wanted || sizeof targets == sizeof *targets;
        if (weights) cause = open_device(model, weights, is_named ? choice : NULL);
        if (!cause && !its->device->is_host) drop_weights(model);
        if (!cause) return model;
        add_to_error(tried++ ? "; " : ": "), add_to_error(its->name), add_to_error(": "), add_to_error(cause);
        NAMED(close)(model);
    }
    if (!tried) fail("the model was not compiled for the target "), add_to_error(wanted ? wanted : "of this machine");
    return NULL;
}

static const char *from_memory(void *source, NAMED(model) *model) { return (const char *)source + model->target->weights_at; }

NAMED(model) *NAMED(open_memory)(const void *weights, size_t bytes, const char *target) {
    if (!weights || (uintptr_t)weights % 16) return fail("the weights must be aligned to 16 bytes"), NULL;
    return open_first(weights, bytes, bytes == WEIGHTS_BYTES ? checksum(weights, bytes, 0) : 0, from_memory, (void *)weights, target);
}

#ifndef __wasm__
static const char *from_file(void *file, NAMED(model) *model) {
    const struct target *target = model->target;
    struct shared_weights *its = model->weights = &shared[target - targets];
    lock_globals();
    if (!its->users++ || !its->start) {
        release(&its->block);
        char *start = large(target->weights_bytes, &its->block);
        int is_read = start && !fseeko(file, target->weights_at, SEEK_SET) &&
                      fread(start, 1, target->weights_bytes, file) == target->weights_bytes;
        its->start = is_read ? start : NULL;
    }
    const char *start = its->start;
    unlock_globals();
    return start;
}

static uint64_t file_checksum(FILE *file) {
    char part[16 << 10];
    uint64_t sum = 0, offset = 0;
    rewind(file);
    for (size_t bytes; offset < WEIGHTS_BYTES && (bytes = fread(part, 1, sizeof part, file)); offset += bytes) sum += checksum(part, bytes, offset);
    return sum;
}

NAMED(model) *NAMED(open)(const char *weights, const char *target) {
    FILE *file = weights ? fopen(weights, "rb") : NULL;
    if (!file) return fail("cannot open the weights "), add_to_error(weights ? weights : "NULL"), NULL;
    char header[WEIGHTS_HEADER_BYTES];
    int is_read = fread(header, sizeof header, 1, file) && !fseeko(file, 0, SEEK_END);
    uint64_t bytes = is_read ? ftello(file) : 0;
    NAMED(model) *model = open_first(header, bytes, file_checksum(file), from_file, file, target);
    fclose(file);
    return model;
}
#endif

#if PROFILE
static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

const double *NAMED(times)(const NAMED(model) *model) { return model->times; }

void NAMED(report)(const NAMED(model) *model, FILE *to) {
    const struct target *target = model->target;
    double total = 0;
    for (int i = 0; i < target->step_count; i++) total += model->times[2 * i];
    fprintf(to, "%10s %6s %9s %10s  %s\n", "ms a call", "share", "GFLOP/s", "live KiB", "kernel: nodes");
    for (int i = 0; i < target->step_count; i++) {
        const struct step *step = &target->steps[i];
        double seconds = model->times[2 * i], calls = model->times[2 * i + 1];
        if (calls) fprintf(to, "%10.4f %5.1f%% %9.1f %10.0f  %s: %s\n", 1e3 * seconds / calls, 100 * seconds / total,
                           1e-9 * model->times[2 * target->step_count + i] / seconds, step->live_bytes / 1024.0, step->kernel, step->nodes);
    }
    fprintf(to, "peak memory: %.0f KiB of tensors and %.0f KiB of weights\n", target->arena_bytes / 1024.0, target->weights_bytes / 1024.0);
}
#endif

static const char *run_step(NAMED(model) *model, int number) {
    const struct target *target = model->target;
    const char *cause = NULL;
#if PROFILE
    double began = now();
#endif
    for (int i = target->steps[number].first; !cause && i < target->steps[number + 1].first; i++) {
        const struct launch *its = &target->launches[i];
        if (grid_along(its, model->sizes, 0) && grid_along(its, model->sizes, 1) && grid_along(its, model->sizes, 2))
            cause = target->device->launch(model->state, i, model->lent, model->sizes);
    }
#if PROFILE
    if (!cause) cause = target->device->wait(model->state);
    model->times[2 * number] += now() - began;
    model->times[2 * number + 1]++;
    const struct step *step = &target->steps[number];
    model->times[2 * target->step_count + number] += step->sized_flops ? model->sizes[step->sized_flops] : step->flops;
#endif
    return cause;
}

/* The caller's memory for the samples from `first` on, if it lies as the program wants it. */
static void *in_place(const struct program *program, int number, const struct call *call, size_t first, int is_host) {
    const struct extent *tensor = &call->extents[number];
    size_t wide = program->batch, batch = call->batch;
    char *data = call->data[number];
    if (program->places[number].tensor < 0 || (tensor->has_batch && (tensor->outer > 1 ? batch != wide : batch - first < wide))) return NULL;
    char *start = tensor->has_batch ? data + first * tensor->inner : data;
    return (uintptr_t)start % 16 && !(is_host && tensors[number].is_cache) ? NULL : start;
}

/* The samples from `first` on. A program for more than are left gets the last of them again. */
static const char *copy_tensor(NAMED(model) *model, const struct program *program, int number, const struct call *call, size_t first) {
    const struct extent *tensor = &call->extents[number];
    size_t wide = program->batch, inner = tensor->inner, batch = call->batch;
    char *host = call->data[number];
    if (!tensor->has_batch) wide = batch = 1, first = 0;
    size_t count = model->lent[number] ? 0 : batch - first < wide ? batch - first : wide;
    const char *cause = NULL;
    for (size_t run = 0; count && inner && !cause && run < tensor->outer; run++) {
        uint64_t place = program->places[number].as.offset + run * wide * inner;
        char *start = host + (run * batch + first) * inner;
        cause = model->target->device->copy(model->state, place, start, count * inner, number < INPUTS);
        for (size_t spare = count; !cause && number < INPUTS && spare < wide; spare++)
            cause = model->target->device->copy(model->state, place + spare * inner, start + (count - 1) * inner, inner, 1);
    }
    return cause;
}

/* The largest of which at least a third is of use: a wide program reads the weights once for all its samples.
 * With symbolic dimensions one sample may be work enough, so all of it must be of use. */
static const struct program *program_for(const NAMED(model) *model, int64_t left) {
    const struct program *group = model->target->programs + model->sizes[0], *program = group + model->target->program_count - 1;
    while (program > group && (DIMS ? program->batch : (program->batch + 2) / 3) > left) program--;
    while (program > group && program[-1].batch >= left) program--;
    return program;
}

/* The samples from `first` on, as many as the program takes. */
static const char *run_program(NAMED(model) *model, const struct program *program, const struct call *call, int64_t first, int is_resident) {
    const struct device *device = model->target->device;
    const char *cause = NULL;
    for (int i = 0; i < INPUTS + OUTPUTS; i++)
        model->lent[i] = is_resident || device->is_host ? in_place(program, i, call, first, device->is_host) : NULL;
    for (int i = 0; !cause && i < INPUTS; i++) cause = copy_tensor(model, program, i, call, first);
    for (int i = 0; !cause && i < program->steps; i++) cause = run_step(model, program->first_step + i);
    if (cause && program->direct) return run_program(model, model->target->programs + program->direct, call, first, is_resident);
    if (!cause && !is_resident) cause = device->wait(model->state);
    for (int i = INPUTS; !cause && i < INPUTS + OUTPUTS; i++) cause = copy_tensor(model, program, i, call, first);
    return cause;
}

static int run_call(NAMED(model) *model, const struct call *call, int is_resident, void *stream) {
    if (!model) return fail("the model or the list of tensors is NULL");
    for (int i = 0; i < INPUTS + OUTPUTS; i++) {
        const struct extent *its = &call->extents[i];
        if (call->batch && !call->data[i] && its->outer && its->inner) return fail("an input or an output is NULL");
        if (!call->batch && !its->has_batch && i >= INPUTS) return fail("the batch is empty, but an output has no batch");
    }
    if (is_resident && !model->target->device->enter) return fail("only the target cuda takes tensors that are on the device");
    if ((call->is_in_place || call->dims[DIMS]) && !model->target->grows_caches) return fail("only the targets c and wasm update a cache in place");
    const char *cause = enter(model, is_resident, stream);
    model->target->find_sizes(call->dims, model->sizes);
    for (int64_t first = 0; !cause && first < call->batch;) {
        const struct program *program = program_for(model, call->batch - first);
        cause = run_program(model, program, call, first, is_resident);
        first += program->batch;
    }
    cause = leave(model, cause || is_resident ? cause : report_fault(model));
    return cause ? fail(cause) : 0;
}

int NAMED(wait)(NAMED(model) *model) {
    if (!model) return fail("the model is NULL");
    const char *cause = enter(model, 0, NULL);
    cause = leave(model, cause ? cause : report_fault(model));
    return cause ? fail(cause) : 0;
}

int NAMED(call)(NAMED(model) *model, int64_t batch, void *const *data) {
    struct call call;
    return read_batch(&call, batch, data) || run_call(model, &call, 0, NULL);
}

int NAMED(enqueue)(NAMED(model) *model, int64_t batch, void *const *data, void *stream) {
    struct call call;
    return read_batch(&call, batch, data) || run_call(model, &call, 1, stream);
}

int NAMED(call_shaped)(NAMED(model) *model, const NAMED(tensor) *given) {
    struct call call;
    return read_shapes(&call, given) || run_call(model, &call, 0, NULL);
}

int NAMED(enqueue_shaped)(NAMED(model) *model, const NAMED(tensor) *given, void *stream) {
    struct call call;
    if (HAS_SWITCH) return fail("the model takes its branch from an input, so its tensors must be in the host's memory");
    return read_shapes(&call, given) || run_call(model, &call, 1, stream);
}
