/* An OpenCL device, through the loader, which is opened when it is needed. `choice` is that library's path. */
#include <dlfcn.h>
#include <stdlib.h>

#define OPENCL_FUNCTIONS(F) \
    F(int, clGetPlatformIDs, unsigned, void **, unsigned *) F(int, clGetDeviceIDs, void *, uint64_t, unsigned, void **, unsigned *) \
    F(void *, clCreateContext, void *, unsigned, void **, void *, void *, int *) F(void *, clCreateCommandQueue, void *, void *, uint64_t, int *) \
    F(void *, clCreateBuffer, void *, uint64_t, size_t, void *, int *) F(void *, clCreateSubBuffer, void *, uint64_t, unsigned, const void *, int *) \
    F(void *, clCreateProgramWithSource, void *, unsigned, const unsigned char *const *, const size_t *, int *) \
    F(int, clBuildProgram, void *, unsigned, void **, const char *, void *, void *) F(void *, clCreateKernel, void *, const char *, int *) \
    F(int, clSetKernelArg, void *, unsigned, size_t, const void *) F(int, clFinish, void *) \
    F(int, clEnqueueWriteBuffer, void *, void *, unsigned, size_t, size_t, const void *, unsigned, void *, void *) \
    F(int, clEnqueueReadBuffer, void *, void *, unsigned, size_t, size_t, void *, unsigned, void *, void *) \
    F(int, clEnqueueNDRangeKernel, void *, void *, unsigned, const size_t *, const size_t *, const size_t *, unsigned, void *, void *) \
    F(int, clReleaseMemObject, void *) F(int, clReleaseKernel, void *) F(int, clReleaseProgram, void *) \
    F(int, clReleaseCommandQueue, void *) F(int, clReleaseContext, void *)

struct opencl {
#define OPENCL_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    OPENCL_FUNCTIONS(OPENCL_MEMBER)
    const struct target *target;
    void *context, *queue, *bases[2], **programs, **kernels, **parts; /* a kernel for each launch, a part for each operand */
    int part_count;
};

enum { CL_GPU = 4, CL_READ_WRITE = 1, CL_REGION = 0x1220 };

static void *opencl_find(const struct opencl *cl, uint64_t kind) {
    void *platforms[16], *device;
    unsigned count = 0;
    if (cl->clGetPlatformIDs(16, platforms, &count)) return NULL;
    for (unsigned i = 0; i < count && i < 16; i++)
        if (!cl->clGetDeviceIDs(platforms[i], kind, 1, &device, NULL)) return device;
    return NULL;
}

/* A kernel takes no offsets, so each operand is a buffer of its own within the whole. */
static const char *opencl_bind(struct opencl *cl, int number) {
    const struct target *target = cl->target;
    const struct launch *launch = &target->launches[number];
    const struct function *function = &target->functions[launch->function];
    if (!(cl->kernels[number] = cl->clCreateKernel(cl->programs[function->module], function->name, NULL))) return "a kernel is missing";
    for (int i = 0; i < launch->count; i++) {
        const struct operand *its = &launch->operands[i];
        if (its->space == SIZE) continue;
        const size_t region[] = { its->as.offset, its->bytes };
        void *part = cl->clCreateSubBuffer(cl->bases[its->space], 0, CL_REGION, region, NULL);
        if (part) cl->parts[cl->part_count++] = part;
        if (!part || cl->clSetKernelArg(cl->kernels[number], i, sizeof part, &part)) return "the device refuses a kernel's buffer";
    }
    return NULL;
}

static const char *opencl_open(void **state, const struct target *target, const char *weights, const char *choice) {
    size_t handles = target->module_count + target->launch_count;
    for (int i = 0; i < target->launch_count; i++) handles += target->launches[i].count;
    struct opencl *cl = *state = zeroed(sizeof *cl + handles * sizeof(void *));
    if (!cl) return "there is not enough memory";
    cl->target = target;
    cl->parts = (cl->kernels = (cl->programs = (void **)(cl + 1)) + target->module_count) + target->launch_count;
    void *loader = dlopen(choice && *choice ? choice : "libOpenCL.so.1", RTLD_NOW);
    if (!loader) return "OpenCL's loader is not installed";
#define OPENCL_FIND(result, name, ...) if (!(*(void **)&cl->name = dlsym(loader, #name))) return "OpenCL's loader lacks " #name;
    OPENCL_FUNCTIONS(OPENCL_FIND)
    void *device = opencl_find(cl, CL_GPU);
    if (!device && choice) device = opencl_find(cl, 0xFFFFFFFF);
    if (!device) return choice ? "there is no device" : "there is no GPU";
    if (!(cl->context = cl->clCreateContext(NULL, 1, &device, NULL, NULL, NULL)) ||
        !(cl->queue = cl->clCreateCommandQueue(cl->context, device, 0, NULL))) return "the device cannot be used";
    if (!(cl->bases[ARENA] = cl->clCreateBuffer(cl->context, CL_READ_WRITE, target->arena_bytes + 1, NULL, NULL)) ||
        !(cl->bases[WEIGHTS] = cl->clCreateBuffer(cl->context, CL_READ_WRITE, target->weights_bytes + 1, NULL, NULL)) ||
        (target->weights_bytes && cl->clEnqueueWriteBuffer(cl->queue, cl->bases[WEIGHTS], 1, 0, target->weights_bytes, weights, 0, NULL, NULL)))
        return "the device has not enough memory";
    for (int i = 0; i < target->module_count; i++)
        if (!(cl->programs[i] = cl->clCreateProgramWithSource(cl->context, 1, &target->modules[i].text, NULL, NULL)) ||
            cl->clBuildProgram(cl->programs[i], 1, &device, "-w", NULL, NULL)) return "the device's driver cannot build a kernel";
    const char *cause = NULL;
    for (int i = 0; !cause && i < target->launch_count; i++) cause = opencl_bind(cl, i);
    return cause;
}

static const char *opencl_copy(void *state, uint64_t offset, void *host, size_t bytes, int to_device) {
    struct opencl *cl = state;
    int status = to_device ? cl->clEnqueueWriteBuffer(cl->queue, cl->bases[ARENA], 1, offset, bytes, host, 0, NULL, NULL)
                           : cl->clEnqueueReadBuffer(cl->queue, cl->bases[ARENA], 1, offset, bytes, host, 0, NULL, NULL);
    return status ? "a copy to or from the device failed" : NULL;
}

static const char *opencl_launch(void *state, int number, void *const *lent, const int64_t *sizes) {
    (void)lent;
    struct opencl *cl = state;
    const struct launch *its = &cl->target->launches[number];
    size_t local[3], global[3];
    for (int i = 0; i < 3; i++) global[i] = (local[i] = its->block[i]) * grid_along(its, sizes, i);
    int status = 0;
    for (int i = 0; !status && i < its->count; i++)
        if (its->operands[i].space == SIZE)
            status = cl->clSetKernelArg(cl->kernels[number], i, sizeof(int32_t), &(int32_t){ sizes[its->operands[i].as.offset] });
    if (!status) status = cl->clEnqueueNDRangeKernel(cl->queue, cl->kernels[number], 3, NULL, global, local, 0, NULL, NULL);
    return status ? "the device refuses a launch; compile the model for this device" : NULL;
}

static const char *opencl_wait(void *state) {
    struct opencl *cl = state;
    return cl->clFinish(cl->queue) ? "a kernel failed" : NULL;
}

static void opencl_close(void *state) {
    struct opencl *cl = state;
    if (cl && cl->context) {
        for (int i = 0; i < cl->target->launch_count; i++)
            if (cl->kernels[i]) cl->clReleaseKernel(cl->kernels[i]);
        for (int i = 0; i < cl->target->module_count; i++)
            if (cl->programs[i]) cl->clReleaseProgram(cl->programs[i]);
        for (int i = 0; i < cl->part_count; i++) cl->clReleaseMemObject(cl->parts[i]);
        for (int i = 0; i < 2; i++)
            if (cl->bases[i]) cl->clReleaseMemObject(cl->bases[i]);
        if (cl->queue) cl->clReleaseCommandQueue(cl->queue);
        cl->clReleaseContext(cl->context);
    }
    free(cl);
}

static const struct device opencl_device = { opencl_open, opencl_copy, opencl_launch, opencl_wait, opencl_close, 0, NULL };
