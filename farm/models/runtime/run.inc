/* Choosing a device, and running a batch on it. The tables `targets` and `tensors` come before this. */
#ifndef __wasm__
#include <stdio.h>
#include <time.h>
#endif

struct NAMED(model) {
    const struct target *target;
    void *state;
    struct lock lock;
    void *lent[INPUTS + OUTPUTS]; /* the caller's memory, where the program under way uses it in place */
    char *weights; /* if they are ours to free */
    double times[]; /* for each step: seconds, and calls */
};

static const char forked[] = "its driver was started before this process was forked; fork first, and then open the model";

static _Thread_local char last_error[1024];

static void add_to_error(const char *text) {
    size_t at = 0;
    while (last_error[at]) at++;
    while (*text && at < sizeof last_error - 1) last_error[at++] = *text++;
    last_error[at] = 0;
}

static int fail(const char *cause) {
    last_error[0] = 0;
    add_to_error(cause);
    return 1;
}

const char *NAMED(error)(void) { return last_error; }

const char *NAMED(target)(const NAMED(model) *model) { return model->target->name; }

void NAMED(close)(NAMED(model) *model) {
    if (!model) return;
    if (!is_driver_lost(model->target - targets)) model->target->device->close(model->state);
    lock_close(&model->lock);
    __builtin_free(model->weights);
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

/* Gives the target's weights, and sets `*memory` if they are to be freed. */
typedef const char *fetcher(void *source, const struct target *, char **memory);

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
        NAMED(model) *model = zeroed(sizeof *model + 2 * its->step_count * sizeof(double));
        if (!model) return fail("there is not enough memory"), NULL;
        model->target = its;
        lock_open(&model->lock);
        const char *weights = fetch(source, its, &model->weights), *cause = "the weights cannot be read into memory";
        int is_named = wanted || sizeof targets == sizeof *targets;
        if (weights) cause = open_device(model, weights, is_named ? choice : NULL);
        if (!cause && !its->device->is_host) __builtin_free(model->weights), model->weights = NULL;
        if (!cause) return model;
        add_to_error(tried++ ? "; " : ": "), add_to_error(its->name), add_to_error(": "), add_to_error(cause);
        NAMED(close)(model);
    }
    if (!tried) fail("the model was not compiled for the target "), add_to_error(wanted ? wanted : "of this machine");
    return NULL;
}

static const char *from_memory(void *source, const struct target *target, char **memory) {
    (void)memory;
    return (const char *)source + target->weights_at;
}

NAMED(model) *NAMED(open_memory)(const void *weights, size_t bytes, const char *target) {
    if (!weights || (uintptr_t)weights % 16) return fail("the weights must be aligned to 16 bytes"), NULL;
    return open_first(weights, bytes, bytes == WEIGHTS_BYTES ? checksum(weights, bytes, 0) : 0, from_memory, (void *)weights, target);
}

#ifndef __wasm__
static const char *from_file(void *file, const struct target *target, char **memory) {
    char *weights = large(target->weights_bytes, memory);
    int is_read = weights && !fseeko(file, target->weights_at, SEEK_SET) &&
                  fread(weights, 1, target->weights_bytes, file) == target->weights_bytes;
    return is_read ? weights : NULL;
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
                           1e-9 * step->flops * calls / seconds, step->live_bytes / 1024.0, step->kernel, step->nodes);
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
    for (int i = target->steps[number].first; !cause && i < target->steps[number + 1].first; i++)
        cause = target->device->launch(model->state, i, model->lent);
#if PROFILE
    if (!cause) cause = target->device->wait(model->state);
    model->times[2 * number] += now() - began;
    model->times[2 * number + 1]++;
#endif
    return cause;
}

/* The caller's memory for the samples from `first` on, if it lies as the program wants it. */
static void *in_place(const struct program *program, int number, char *data, size_t batch, size_t first) {
    const struct tensor *tensor = &tensors[number];
    size_t wide = program->batch;
    if (program->places[number].tensor < 0 || (tensor->has_batch && (tensor->outer > 1 ? batch != wide : batch - first < wide))) return NULL;
    char *start = tensor->has_batch ? data + first * tensor->inner : data;
    return (uintptr_t)start % 16 ? NULL : start;
}

/* The samples from `first` on. A program for more than are left gets the last of them again. */
static const char *copy_tensor(NAMED(model) *model, const struct program *program, int number, char *host, size_t batch, size_t first) {
    const struct tensor *tensor = &tensors[number];
    size_t wide = program->batch, inner = tensor->inner;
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

/* The largest of which at least a third is of use: a wide program reads the weights once for all its samples. */
static const struct program *program_for(const struct target *target, int64_t left) {
    const struct program *program = target->programs + target->program_count - 1;
    while (program > target->programs && (program->batch + 2) / 3 > left) program--;
    while (program > target->programs && program[-1].batch >= left) program--;
    return program;
}

/* The samples from `first` on, as many as the program takes. */
static const char *run_program(NAMED(model) *model, const struct program *program, void *const *data, int64_t batch, int64_t first, int is_resident) {
    const struct device *device = model->target->device;
    const char *cause = NULL;
    for (int i = 0; i < INPUTS + OUTPUTS; i++)
        model->lent[i] = is_resident || device->is_host ? in_place(program, i, data[i], batch, first) : NULL;
    for (int i = 0; !cause && i < INPUTS; i++) cause = copy_tensor(model, program, i, data[i], batch, first);
    for (int i = 0; !cause && i < program->steps; i++) cause = run_step(model, program->first_step + i);
    if (cause && program->direct) return run_program(model, model->target->programs + program->direct, data, batch, first, is_resident);
    if (!cause && !is_resident) cause = device->wait(model->state);
    for (int i = INPUTS; !cause && i < INPUTS + OUTPUTS; i++) cause = copy_tensor(model, program, i, data[i], batch, first);
    return cause;
}

static int call(NAMED(model) *model, int64_t batch, void *const *data, int is_resident, void *stream) {
    if (!model || !data) return fail("the model or the list of tensors is NULL");
    if (batch < 0 || (!HAS_BATCH && batch != 1)) return fail(HAS_BATCH ? "the batch is negative" : "the model's shapes are fixed, so `batch` must be 1");
    for (int i = 0; i < INPUTS + OUTPUTS; i++) {
        if (batch && !data[i] && tensors[i].outer && tensors[i].inner) return fail("an input or an output is NULL");
        if (!batch && !tensors[i].has_batch && i >= INPUTS) return fail("the batch is empty, but an output has no batch");
    }
    if (is_resident && !model->target->device->enter) return fail("only the target cuda takes tensors that are on the device");
    const char *cause = enter(model, is_resident, stream);
    for (int64_t first = 0; !cause && first < batch;) {
        const struct program *program = program_for(model->target, batch - first);
        cause = run_program(model, program, data, batch, first, is_resident);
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

int NAMED(call)(NAMED(model) *model, int64_t batch, void *const *data) { return call(model, batch, data, 0, NULL); }

int NAMED(enqueue)(NAMED(model) *model, int64_t batch, void *const *data, void *stream) { return call(model, batch, data, 1, stream); }
