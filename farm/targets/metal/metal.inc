/* An Apple GPU, through the Objective-C runtime, so that this is plain C. It has not run on Apple hardware. */
#include <dlfcn.h>
#include <stdlib.h>

struct metal_size { unsigned long x, y, z; };

struct metal {
    void *(*selector)(const char *), *(*class)(const char *), *(*push_pool)(void), (*pop_pool)(void *), (*send)(void);
    const struct target *target;
    void *device, *queue, *commands, *encoder, *pool, *bases[2], **pipelines;
};

/* A message that gives `result`, with the types of its arguments in brackets after the receiver's and the selector's. */
#define SEND(result, types, receiver, name, ...) ((result (*) types)metal->send)(receiver, metal->selector(name), __VA_ARGS__)
#define ASK(receiver, name) ((void *(*)(void *, void *))metal->send)(receiver, metal->selector(name))

static void *metal_string(const struct metal *metal, const void *text) {
    return SEND(void *, (void *, void *, const void *), metal->class("NSString"), "stringWithUTF8String:", text);
}

static const char *metal_load(struct metal *metal, const char *weights) {
    const struct target *target = metal->target;
    const uint64_t sizes[] = { target->arena_bytes, target->weights_bytes };
    for (int i = 0; i < 2; i++) /* shared with the CPU */
        if (!(metal->bases[i] = SEND(void *, (void *, void *, unsigned long, unsigned long), metal->device, "newBufferWithLength:options:", sizes[i] + 1, 0)))
            return "the GPU has not enough memory";
    __builtin_memcpy(ASK(metal->bases[WEIGHTS], "contents"), weights, target->weights_bytes);
    void *options = ASK(ASK(metal->class("MTLCompileOptions"), "new"), "autorelease");
    SEND(void, (void *, void *, signed char), options, "setFastMathEnabled:", 0);
    for (int i = 0; i < target->function_count; i++) {
        void *source = metal_string(metal, target->modules[target->functions[i].module].text);
        void *library = SEND(void *, (void *, void *, void *, void *, void *), metal->device, "newLibraryWithSource:options:error:", source, options, NULL);
        void *function = SEND(void *, (void *, void *, void *), ASK(library, "autorelease"), "newFunctionWithName:", metal_string(metal, target->functions[i].name));
        if (!function || !(metal->pipelines[i] = SEND(void *, (void *, void *, void *, void *), metal->device, "newComputePipelineStateWithFunction:error:", ASK(function, "autorelease"), NULL)))
            return "Metal cannot build a kernel";
    }
    return (metal->queue = ASK(metal->device, "newCommandQueue")) ? NULL : "the GPU cannot be used";
}

static const char *metal_open(void **state, const struct target *target, const char *weights, const char *choice) {
    (void)choice;
    struct metal *metal = *state = zeroed(sizeof *metal + target->function_count * sizeof(void *));
    if (!metal) return "there is not enough memory";
    metal->target = target;
    metal->pipelines = (void **)(metal + 1);
    void *framework = dlopen("/System/Library/Frameworks/Metal.framework/Metal", RTLD_NOW), *(*devices)(void);
    if (!framework || !(*(void **)&devices = dlsym(framework, "MTLCopyAllDevices")) ||
        !(*(void **)&metal->selector = dlsym(framework, "sel_registerName")) || !(*(void **)&metal->class = dlsym(framework, "objc_getClass")) ||
        !(*(void **)&metal->send = dlsym(framework, "objc_msgSend")) || !(*(void **)&metal->push_pool = dlsym(framework, "objc_autoreleasePoolPush")) ||
        !(*(void **)&metal->pop_pool = dlsym(framework, "objc_autoreleasePoolPop"))) return "this machine has no Metal";
    void *pool = metal->push_pool();
    metal->device = ASK(ASK(ASK(devices(), "autorelease"), "firstObject"), "retain");
    const char *cause = metal->device ? metal_load(metal, weights) : "there is no GPU";
    metal->pop_pool(pool);
    return cause;
}

static const char *metal_copy(void *state, uint64_t offset, void *host, size_t bytes, int to_device) {
    struct metal *metal = state;
    char *place = (char *)ASK(metal->bases[ARENA], "contents") + offset;
    __builtin_memcpy(to_device ? place : host, to_device ? host : place, bytes);
    return NULL;
}

static const char *metal_launch(void *state, int number, void *const *lent, const int64_t *sizes) {
    (void)lent;
    struct metal *metal = state;
    const struct launch *its = &metal->target->launches[number];
    if (!metal->commands) {
        metal->pool = metal->push_pool();
        metal->encoder = ASK(metal->commands = ASK(metal->queue, "commandBuffer"), "computeCommandEncoder");
    }
    SEND(void, (void *, void *, void *), metal->encoder, "setComputePipelineState:", metal->pipelines[its->function]);
    for (int i = 0; i < its->count; i++)
        if (its->operands[i].space == SIZE)
            SEND(void, (void *, void *, void *, unsigned long, unsigned long), metal->encoder, "setBytes:length:atIndex:",
                 &(int32_t){ sizes[its->operands[i].as.offset] }, sizeof(int32_t), i);
        else
            SEND(void, (void *, void *, void *, unsigned long, unsigned long), metal->encoder, "setBuffer:offset:atIndex:",
                 metal->bases[its->operands[i].space], its->operands[i].as.offset, i);
    const struct metal_size grid = { grid_along(its, sizes, 0), grid_along(its, sizes, 1), grid_along(its, sizes, 2) };
    const struct metal_size block = { its->block[0], its->block[1], its->block[2] };
    SEND(void, (void *, void *, struct metal_size, struct metal_size), metal->encoder, "dispatchThreadgroups:threadsPerThreadgroup:", grid, block);
    return NULL;
}

static const char *metal_wait(void *state) {
    enum { COMPLETED = 4 };
    struct metal *metal = state;
    if (!metal->commands) return NULL;
    ASK(metal->encoder, "endEncoding");
    ASK(metal->commands, "commit");
    ASK(metal->commands, "waitUntilCompleted");
    unsigned long status = (unsigned long)ASK(metal->commands, "status");
    metal->commands = NULL;
    metal->pop_pool(metal->pool);
    return status == COMPLETED ? NULL : "a kernel failed";
}

static void metal_close(void *state) {
    struct metal *metal = state;
    if (metal && metal->device) {
        for (int i = 0; i < metal->target->function_count; i++) ASK(metal->pipelines[i], "release");
        void *const rest[] = { metal->bases[ARENA], metal->bases[WEIGHTS], metal->queue, metal->device };
        for (int i = 0; i < 4; i++) ASK(rest[i], "release");
    }
    free(metal);
}

static const struct device metal_device = { metal_open, metal_copy, metal_launch, metal_wait, metal_close, 0, NULL };
