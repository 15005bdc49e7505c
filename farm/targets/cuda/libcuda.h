/* NVIDIA's driver, opened when it is needed. Each of its functions gives 0 if all went well. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DRIVER_FUNCTIONS(F) \
    F(cuInit, unsigned) F(cuGetErrorString, int, const char **) F(cuDeviceGet, int *, int) \
    F(cuDeviceGetName, char *, int, int) F(cuDeviceGetAttribute, int *, int, int) \
    F(cuDevicePrimaryCtxRetain, void **, int) F(cuCtxPushCurrent_v2, void *) F(cuCtxPopCurrent_v2, void **) \
    F(cuCtxGetId, void *, unsigned long long *) F(cuCtxGetDevice, int *) \
    F(cuMemAlloc_v2, uint64_t *, size_t) F(cuMemFree_v2, uint64_t) \
    F(cuMemAllocAsync, uint64_t *, size_t, void *) F(cuMemFreeAsync, uint64_t, void *) \
    F(cuMemcpyHtoD_v2, uint64_t, const void *, size_t) F(cuMemcpyDtoH_v2, void *, uint64_t, size_t) \
    F(cuMemcpyHtoDAsync_v2, uint64_t, const void *, size_t, void *) \
    F(cuMemcpyDtoDAsync_v2, uint64_t, uint64_t, size_t, void *) \
    F(cuMemsetD8Async, uint64_t, unsigned char, size_t, void *) F(cuMemsetD16Async, uint64_t, unsigned short, size_t, void *) \
    F(cuMemsetD2D32Async, uint64_t, size_t, unsigned, size_t, size_t, void *) \
    F(cuModuleLoadData, void **, const void *) F(cuModuleUnload, void *) \
    F(cuModuleGetFunction, void **, void *, const char *) F(cuFuncSetAttribute, void *, int, int) \
    F(cuModuleGetGlobal_v2, uint64_t *, size_t *, void *, const char *) \
    F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void *, void **, void **) \
    F(cuStreamSynchronize, void *) F(cuStreamWaitEvent, void *, void *, unsigned) \
    F(cuEventCreate, void **, unsigned) F(cuEventDestroy_v2, void *) F(cuEventSynchronize, void *) \
    F(cuEventRecordWithFlags, void *, void *, unsigned) \
    F(cuStreamGetCaptureInfo_v2, void *, int *, uint64_t *, void **, void *, size_t *) \
    F(cuThreadExchangeStreamCaptureMode, int *) \
    F(cuUserObjectCreate, void **, void *, void (*)(void *), unsigned, unsigned) \
    F(cuGraphRetainUserObject, void *, void *, unsigned, unsigned)

/* As CUlaunchAttribute and CUlaunchConfig. */
struct driver_attribute { int id, padding; unsigned value[16]; };
struct driver_launch { unsigned grid[3], block[3], shared_bytes; void *stream; struct driver_attribute *attributes; unsigned count; };

struct driver {
#define DRIVER_MEMBER(name, ...) int (*name)(__VA_ARGS__);
    DRIVER_FUNCTIONS(DRIVER_MEMBER)
    int (*cuLaunchKernelEx)(const struct driver_launch *, void *, void **, void **); /* NULL if the driver lacks it */
    int (*cuTensorMapEncodeTiled)(void *, int, unsigned, uint64_t, const uint64_t *, const uint64_t *, const unsigned *,
                                  const unsigned *, int, int, int, int); /* likewise */
    int (*cuDriverGetVersion)(int *);
};

enum {
    DRIVER_OUT_OF_MEMORY = 2,
    DRIVER_CAPABILITY_MAJOR = 75,
    DRIVER_CAPABILITY_MINOR = 76,
    DRIVER_MAX_DYNAMIC_SHARED_BYTES = 8,
    DRIVER_COOPERATIVE = 2,
    DRIVER_CLUSTER_DIMENSION = 4,
    /* A capture refuses calls that it cannot record, such as loading a module, unless the thread is in this mode. */
    DRIVER_RELAXED_CAPTURE = 2
};

/* Gives NULL, or else the cause. */
static inline const char *driver_open(struct driver *driver) {
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) return "NVIDIA's driver is not installed";
#define DRIVER_FIND(name, ...) if (!(*(void **)&driver->name = dlsym(library, #name))) return "NVIDIA's driver lacks " #name;
    DRIVER_FUNCTIONS(DRIVER_FIND)
    *(void **)&driver->cuLaunchKernelEx = dlsym(library, "cuLaunchKernelEx");
    *(void **)&driver->cuTensorMapEncodeTiled = dlsym(library, "cuTensorMapEncodeTiled");
    *(void **)&driver->cuDriverGetVersion = dlsym(library, "cuDriverGetVersion");
    return NULL;
}

/* The values of cuTensorMapEncodeTiled: the innermost dimension first, which has no stride. */
struct driver_tiling { int data_type, rank, swizzle, fills_with_nans; uint64_t sizes[5], strides[5]; unsigned box[5], steps[5]; };

/* Writes a tensor map's 128 bytes to `to`, which is aligned to 64. */
static inline int driver_tensor_map(const struct driver *driver, void *to, uint64_t address, const struct driver_tiling *its) {
    enum { NO_INTERLEAVE = 0, L2_PROMOTION_128 = 2, NOT_SUPPORTED = 801, LAST_FAULTY_CUDA = 13010, SMALL_BYTES = 128 << 10 };
    static const unsigned char element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4, 1, 1, 1};
    int version = 0, status;
    if (!driver->cuTensorMapEncodeTiled || !driver->cuDriverGetVersion || driver->cuDriverGetVersion(&version)) return NOT_SUPPORTED;
    status = driver->cuTensorMapEncodeTiled(to, its->data_type, its->rank, address, its->sizes, its->strides, its->box, its->steps,
                                            NO_INTERLEAVE, its->swizzle, L2_PROMOTION_128, its->fills_with_nans);
    uint64_t last = (its->sizes[0] - 1) * element_bytes[its->data_type];
    for (int i = 1; i < its->rank; i++) last += (its->sizes[i] - 1) * its->strides[i - 1];
    /* Such drivers set bit 21 of the second word, which is wrong for a small tensor. */
    if (version <= LAST_FAULTY_CUDA && last + 1 < SMALL_BYTES) ((unsigned char *)to)[10] &= ~(1 << 5);
    return status;
}

/* The graph that the stream is being captured into, or NULL. */
static inline void *driver_capturing(const struct driver *driver, void *stream) {
    int is_capturing = 0;
    void *graph = NULL;
    return !driver->cuStreamGetCaptureInfo_v2(stream, &is_capturing, NULL, &graph, NULL, NULL) && is_capturing ? graph : NULL;
}

/* With an element of 1, 2, 4, 8 or 16 bytes. A wide one is set word by word, as the columns of a matrix. */
static inline int driver_fill(const struct driver *driver, uint64_t to, size_t bytes, const char *element, size_t width, void *stream) {
    unsigned words[4] = {0};
    int status = 0;
    memcpy(words, element, width);
    if (!memcmp(element, element + 1, width - 1)) return driver->cuMemsetD8Async(to, *element, bytes, stream);
    if (width == 2) return driver->cuMemsetD16Async(to, *words, bytes / 2, stream);
    for (size_t at = 0; !status && at < width / 4; at++)
        status = driver->cuMemsetD2D32Async(to + 4 * at, width, words[at], 1, bytes / width, stream);
    return status;
}

/* `host` may go as soon as this returns. A graph reads the host at each launch, so it gets its own copy. */
static inline int driver_upload(const struct driver *driver, uint64_t to, const void *host, size_t bytes, void *stream) {
    enum { NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };
    void *graph = driver_capturing(driver, stream), *copy, *owner;
    if (graph) {
        if (!(copy = malloc(bytes))) return DRIVER_OUT_OF_MEMORY;
        host = memcpy(copy, host, bytes);
        int status = driver->cuUserObjectCreate(&owner, copy, free, 1, NO_DESTRUCTOR_SYNC);
        if (status) free(copy);
        if (status || (status = driver->cuGraphRetainUserObject(graph, owner, 1, MOVE))) return status;
    }
    return driver->cuMemcpyHtoDAsync_v2(to, host, bytes, stream);
}
