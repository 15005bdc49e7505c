/* A libcuda.so.1 that launches nothing. It has one GPU of sm_80. The benchmark adds the functions that only succeed. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

long long launches;

int cuLaunchKernel(void) { return launches++, 0; }
int cuLaunchKernelEx(void) { return launches++, 0; }
int cuDriverGetVersion(int *version) { return *version = 13000, 0; }
int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGet(int *device) { return *device = 0, 0; }
int cuDeviceGetName(char *name, int room) { return snprintf(name, room, "%s", getenv("NULL_DRIVER_NAME")), 0; }
int cuDeviceGetAttribute(int *value, int which) { return *value = which == 75 ? 8 : which == 76 ? 0 : 1 << 16, 0; }
int cuFuncGetAttribute(int *value, int which) { return *value = which == 0 ? 1024 : 0, 0; }
int cuCtxGetCurrent(void **context) { return *context = &launches, 0; }
int cuDevicePrimaryCtxRetain(void **context) { return *context = &launches, 0; }
int cuModuleLoadData(void **module) { return *module = &launches, 0; }
int cuModuleGetFunction(void **function) { return *function = &launches, 0; }

int cuPointerGetAttribute(void *value, int which, uint64_t address) {
    enum { DEVICE_POINTER = 3 };
    if (which == DEVICE_POINTER) *(uint64_t *)value = address;
    else *(int *)value = 0;
    return 0;
}
