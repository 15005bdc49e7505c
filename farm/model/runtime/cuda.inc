/* An NVIDIA GPU, through the driver, which is opened when it is needed. `choice` is the GPU's number. */
#include <dlfcn.h>
#include <stdlib.h>

#define CUDA_FUNCTIONS(F) \
    F(cuInit, unsigned) F(cuDeviceGet, int *, int) F(cuDevicePrimaryCtxRetain, void **, int) \
    F(cuCtxPushCurrent_v2, void *) F(cuCtxPopCurrent_v2, void **) \
    F(cuCtxSynchronize, void) F(cuGetErrorString, int, const char **) F(cuMemAlloc_v2, uint64_t *, size_t) \
    F(cuMemFree_v2, uint64_t) F(cuMemcpyHtoD_v2, uint64_t, const void *, size_t) \
    F(cuMemcpyDtoH_v2, void *, uint64_t, size_t) F(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void *) \
    F(cuModuleLoadData, void **, const void *) F(cuModuleUnload, void *) \
    F(cuModuleGetFunction, void **, void *, const char *) F(cuFuncSetAttribute, void *, int, int) \
    F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **)

struct cuda {
#define CUDA_MEMBER(name, ...) int (*name)(__VA_ARGS__);
    CUDA_FUNCTIONS(CUDA_MEMBER)
    const struct target *target;
    int device, is_resident;
    void *context, *stream, **modules, **functions;
    uint64_t bases[2]; /* by `enum space` */
};

/* The caller's own context is current again after each call. */
static const char *cuda_leave(struct cuda *cuda, int status) {
    const char *cause = "the CUDA driver failed";
    cuda->cuCtxPopCurrent_v2(&(void *){NULL});
    if (status) cuda->cuGetErrorString(status, &cause);
    return !status ? NULL : cause ? cause : "the CUDA driver failed";
}

static int cuda_load(struct cuda *cuda, const char *weights) {
    enum { MAX_DYNAMIC_SHARED_BYTES = 8 };
    const struct target *target = cuda->target;
    int status = cuda->cuMemAlloc_v2(&cuda->bases[ARENA], target->arena_bytes + 1);
    if (!status) status = cuda->cuMemAlloc_v2(&cuda->bases[WEIGHTS], target->weights_bytes + 1);
    if (!status && target->weights_bytes) status = cuda->cuMemcpyHtoD_v2(cuda->bases[WEIGHTS], weights, target->weights_bytes);
    /* Another GPU than the one that it was built for compiles the PTX. */
    for (int i = 0; !status && i < target->module_count; i++)
        if (cuda->cuModuleLoadData(&cuda->modules[i], target->modules[i].binary))
            status = cuda->cuModuleLoadData(&cuda->modules[i], target->modules[i].text);
    for (int i = 0; !status && i < target->function_count; i++)
        status = cuda->cuModuleGetFunction(&cuda->functions[i], cuda->modules[target->functions[i].module], target->functions[i].name);
    for (const struct launch *its = target->launches; !status && its < target->launches + target->launch_count; its++)
        if (its->shared_bytes) status = cuda->cuFuncSetAttribute(cuda->functions[its->function], MAX_DYNAMIC_SHARED_BYTES, its->shared_bytes);
    return status;
}

static const char *cuda_open(void **state, const struct target *target, const char *weights, const char *choice) {
    struct cuda *cuda = *state = zeroed(sizeof *cuda + (target->module_count + target->function_count) * sizeof(void *));
    if (!cuda) return "there is not enough memory";
    cuda->target = target;
    cuda->functions = (cuda->modules = (void **)(cuda + 1)) + target->module_count;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver) return "NVIDIA's driver is not installed";
#define CUDA_FIND(name, ...) if (!(*(void **)&cuda->name = dlsym(driver, #name))) return "NVIDIA's driver lacks " #name;
    CUDA_FUNCTIONS(CUDA_FIND)
    if (cuda->cuInit(0) || cuda->cuDeviceGet(&cuda->device, choice ? atoi(choice) : 0)) return "there is no such GPU";
    /* The context that torch and the CUDA runtime use. It stays for the life of the process. */
    if (cuda->cuDevicePrimaryCtxRetain(&cuda->context, cuda->device) || cuda->cuCtxPushCurrent_v2(cuda->context))
        return "the GPU cannot be used";
    return cuda_leave(cuda, cuda_load(cuda, weights));
}

static const char *cuda_copy(void *state, uint64_t offset, void *host, size_t bytes, int to_device) {
    struct cuda *cuda = state;
    uint64_t place = cuda->bases[ARENA] + offset;
    cuda->cuCtxPushCurrent_v2(cuda->context);
    if (cuda->is_resident)
        return cuda_leave(cuda, cuda->cuMemcpyDtoDAsync_v2(to_device ? place : (uintptr_t)host, to_device ? (uintptr_t)host : place, bytes, cuda->stream));
    return cuda_leave(cuda, to_device ? cuda->cuMemcpyHtoD_v2(place, host, bytes) : cuda->cuMemcpyDtoH_v2(host, place, bytes));
}

static const char *cuda_launch(void *state, int number, void *const *lent) {
    struct cuda *cuda = state;
    const struct launch *its = &cuda->target->launches[number];
    uint64_t values[MOST_OPERANDS];
    void *operands[MOST_OPERANDS];
    for (int i = 0; i < its->count; i++) {
        const struct operand *each = &its->operands[i];
        values[i] = each->as.offset + (each->space > WEIGHTS ? 0 : cuda->bases[each->space]);
        if (each->tensor >= 0 && lent[each->tensor]) values[i] = (uintptr_t)lent[each->tensor];
        operands[i] = &values[i];
    }
    cuda->cuCtxPushCurrent_v2(cuda->context);
    return cuda_leave(cuda, cuda->cuLaunchKernel(cuda->functions[its->function], its->grid[0], its->grid[1], its->grid[2],
                                                 its->block[0], its->block[1], its->block[2], its->shared_bytes, cuda->stream, operands, NULL));
}

static const char *cuda_wait(void *state) {
    struct cuda *cuda = state;
    cuda->cuCtxPushCurrent_v2(cuda->context);
    return cuda_leave(cuda, cuda->cuCtxSynchronize());
}

/* All streams share the arena, so the last one's work must be over. */
static const char *cuda_enter(void *state, int is_resident, void *stream) {
    struct cuda *cuda = state;
    const char *cause = stream != cuda->stream ? cuda_wait(state) : NULL;
    cuda->is_resident = is_resident;
    cuda->stream = stream;
    return cause;
}

static void cuda_close(void *state) {
    struct cuda *cuda = state;
    if (cuda && cuda->context) {
        cuda->cuCtxPushCurrent_v2(cuda->context);
        cuda->cuCtxSynchronize();
        for (int i = 0; i < cuda->target->module_count; i++)
            if (cuda->modules[i]) cuda->cuModuleUnload(cuda->modules[i]);
        for (int i = 0; i < 2; i++)
            if (cuda->bases[i]) cuda->cuMemFree_v2(cuda->bases[i]);
        cuda_leave(cuda, 0);
    }
    free(cuda);
}

static const struct device cuda_device = { cuda_open, cuda_copy, cuda_launch, cuda_wait, cuda_close, 0, cuda_enter };
