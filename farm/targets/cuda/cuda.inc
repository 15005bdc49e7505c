/* An NVIDIA GPU, through the driver, which is opened when it is needed. `choice` is the GPU's number. */
#include "libcuda.h"

struct cuda {
    struct driver cu;
    const struct target *target;
    int device, is_resident;
    void *context, *stream, *arena_free, **modules, **functions;
    uint64_t bases[2]; /* by `enum space` */
};

/* Each GPU's copy of the weights, which all the models that are open on it share. */
enum { MOST_GPUS = 64 };
static struct { uint64_t address; int users; } cuda_weights[MOST_GPUS];

static int cuda_share_weights(struct cuda *cuda, const char *weights) {
    uint64_t bytes = cuda->target->weights_bytes, *address = &cuda_weights[cuda->device].address;
    int status = 0;
    lock_globals();
    if (!cuda_weights[cuda->device].users && !(status = cuda->cu.cuMemAlloc_v2(address, bytes + 1)) && bytes &&
        (status = cuda->cu.cuMemcpyHtoD_v2(*address, weights, bytes))) cuda->cu.cuMemFree_v2(*address);
    if (!status) cuda->bases[WEIGHTS] = *address, cuda_weights[cuda->device].users++;
    unlock_globals();
    return status;
}

/* The caller's own context is current again after each call. */
static const char *cuda_pop(struct cuda *cuda, int status) {
    const char *cause = "the CUDA driver failed";
    cuda->cu.cuCtxPopCurrent_v2(&(void *){NULL});
    if (status) cuda->cu.cuGetErrorString(status, &cause);
    return !status ? NULL : cause ? cause : "the CUDA driver failed";
}

static int cuda_load(struct cuda *cuda, const char *weights) {
    enum { NO_TIMING = 2 };
    const struct target *target = cuda->target;
    int status = cuda->cu.cuEventCreate(&cuda->arena_free, NO_TIMING);
    if (!status) status = cuda->cu.cuMemAlloc_v2(&cuda->bases[ARENA], target->arena_bytes + 1);
    if (!status) status = cuda_share_weights(cuda, weights);
    /* The copy may still be on its way when it returns, and a caller's stream would not wait for it. */
    if (!status) status = cuda->cu.cuEventRecordWithFlags(cuda->arena_free, NULL, 0);
    /* Another GPU than the one that it was built for compiles the PTX. */
    for (int i = 0; !status && i < target->module_count; i++) {
        const struct module *its = &target->modules[i];
        if (i && !its[-1].text && cuda->modules[i - 1]) continue;
        if (!cuda->cu.cuModuleLoadData(&cuda->modules[i], its->binary)) continue;
        cuda->modules[i] = NULL;
        if (its->text) status = cuda->cu.cuModuleLoadData(&cuda->modules[i], its->text);
    }
    for (int i = 0; !status && i < target->function_count; i++) {
        void *module = cuda->modules[target->functions[i].module];
        if (module) status = cuda->cu.cuModuleGetFunction(&cuda->functions[i], module, target->functions[i].name);
    }
    for (const struct launch *its = target->launches; !status && its < target->launches + target->launch_count; its++)
        if (its->shared_bytes && cuda->functions[its->function])
            status = cuda->cu.cuFuncSetAttribute(cuda->functions[its->function], DRIVER_MAX_DYNAMIC_SHARED_BYTES, its->shared_bytes);
    return status;
}

static const char *cuda_open(void **state, const struct target *target, const char *weights, const char *choice) {
    struct cuda *cuda = *state = zeroed(sizeof *cuda + (target->module_count + target->function_count) * sizeof(void *));
    if (!cuda) return "there is not enough memory";
    cuda->target = target;
    cuda->functions = (cuda->modules = (void **)(cuda + 1)) + target->module_count;
    const char *cause = driver_open(&cuda->cu);
    if (cause) return cause;
    if (cuda->cu.cuInit(0) || cuda->cu.cuDeviceGet(&cuda->device, choice ? atoi(choice) : 0) || cuda->device >= MOST_GPUS)
        return "there is no such GPU";
    /* The context that torch and the CUDA runtime use. It stays for the life of the process. */
    if (cuda->cu.cuDevicePrimaryCtxRetain(&cuda->context, cuda->device) || cuda->cu.cuCtxPushCurrent_v2(cuda->context))
        return "the GPU cannot be used";
    return cuda_pop(cuda, cuda_load(cuda, weights));
}

static const char *cuda_copy(void *state, uint64_t offset, void *host, size_t bytes, int to_device) {
    struct cuda *cuda = state;
    uint64_t place = cuda->bases[ARENA] + offset;
    cuda->cu.cuCtxPushCurrent_v2(cuda->context);
    if (cuda->is_resident)
        return cuda_pop(cuda, cuda->cu.cuMemcpyDtoDAsync_v2(to_device ? place : (uintptr_t)host, to_device ? (uintptr_t)host : place, bytes, cuda->stream));
    return cuda_pop(cuda, to_device ? cuda->cu.cuMemcpyHtoD_v2(place, host, bytes) : cuda->cu.cuMemcpyDtoH_v2(host, place, bytes));
}

static const char *cuda_launch(void *state, int number, void *const *lent, const int64_t *sizes) {
    struct cuda *cuda = state;
    const struct launch *its = &cuda->target->launches[number];
    uint64_t values[MOST_OPERANDS];
    void *operands[MOST_OPERANDS + MOST_MAPS];
    _Alignas(64) char maps[MOST_MAPS][128];
    if (!cuda->functions[its->function]) return NULL;
    for (int i = 0; i < its->count; i++) {
        const struct operand *each = &its->operands[i];
        values[i] = each->as.offset + (each->space > WEIGHTS ? 0 : cuda->bases[each->space]);
        if (each->space == SIZE) values[i] = sizes[each->as.offset];
        if (each->tensor >= 0 && lent[each->tensor]) values[i] = (uintptr_t)lent[each->tensor];
        operands[i] = &values[i];
    }
    cuda->cu.cuCtxPushCurrent_v2(cuda->context);
    for (int i = 0; i < its->map_count; i++) {
        const struct tensor_map *map = &its->maps[i];
        struct driver_tiling tiling = { map->data_type, map->rank, map->swizzle, .steps = {1, 1, 1, 1, 1} };
        memcpy(tiling.sizes, map->sizes, sizeof map->sizes);
        memcpy(tiling.strides, map->strides, sizeof map->strides);
        memcpy(tiling.box, map->box, sizeof map->box);
        int status = driver_tensor_map(&cuda->cu, operands[its->count + i] = maps[i], values[map->operand], &tiling);
        if (status) return cuda_pop(cuda, status);
    }
    return cuda_pop(cuda, cuda->cu.cuLaunchKernel(cuda->functions[its->function], grid_along(its, sizes, 0),
                                                 grid_along(its, sizes, 1), grid_along(its, sizes, 2), its->block[0], its->block[1],
                                                 its->block[2], its->shared_bytes, cuda->stream, operands, NULL));
}

static const char *cuda_wait(void *state) {
    struct cuda *cuda = state;
    cuda->cu.cuCtxPushCurrent_v2(cuda->context);
    return cuda_pop(cuda, cuda->cu.cuStreamSynchronize(cuda->stream));
}

/* In a graph, an event is waited for or recorded at each launch only if it is marked as external. */
static unsigned cuda_event_flags(struct cuda *cuda) { return driver_capturing(&cuda->cu, cuda->stream) != NULL; }

/* All streams and graphs share the arena, so each call's work waits for the last one's. The host does not. */
static const char *cuda_enter(void *state, int is_resident, void *stream) {
    struct cuda *cuda = state;
    cuda->is_resident = is_resident;
    cuda->stream = stream;
    cuda->cu.cuCtxPushCurrent_v2(cuda->context);
    return cuda_pop(cuda, cuda->cu.cuStreamWaitEvent(stream, cuda->arena_free, cuda_event_flags(cuda)));
}

static const char *cuda_leave(void *state) {
    struct cuda *cuda = state;
    cuda->cu.cuCtxPushCurrent_v2(cuda->context);
    return cuda_pop(cuda, cuda->cu.cuEventRecordWithFlags(cuda->arena_free, cuda->stream, cuda_event_flags(cuda)));
}

static void cuda_close(void *state) {
    struct cuda *cuda = state;
    if (cuda && cuda->context) {
        cuda->cu.cuCtxPushCurrent_v2(cuda->context);
        int mode = DRIVER_RELAXED_CAPTURE;
        cuda->cu.cuThreadExchangeStreamCaptureMode(&mode);
        if (cuda->arena_free) cuda->cu.cuEventSynchronize(cuda->arena_free), cuda->cu.cuEventDestroy_v2(cuda->arena_free);
        for (int i = 0; i < cuda->target->module_count; i++)
            if (cuda->modules[i]) cuda->cu.cuModuleUnload(cuda->modules[i]);
        if (cuda->bases[ARENA]) cuda->cu.cuMemFree_v2(cuda->bases[ARENA]);
        lock_globals();
        if (cuda->bases[WEIGHTS] && !--cuda_weights[cuda->device].users) cuda->cu.cuMemFree_v2(cuda->bases[WEIGHTS]);
        unlock_globals();
        cuda->cu.cuThreadExchangeStreamCaptureMode(&mode);
        cuda_pop(cuda, 0);
    }
    free(cuda);
}

static const struct device cuda_device = { cuda_open, cuda_copy, cuda_launch, cuda_wait, cuda_close, 0, cuda_enter, cuda_leave };
