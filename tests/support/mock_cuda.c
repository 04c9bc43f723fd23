/* A libcuda.so.1 with host memory and no kernels. MOCK_CUDA and MOCK_SM give its version and its card. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
typedef struct { void *to; const void *from; size_t size; } Copy;
typedef struct { Copy copies[16]; int count; } Work;
static Work *capturing;
static __thread int current;
static int context;

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static int make(void **made, size_t size) { *made = calloc(1, size); return current ? OK : INVALID_CONTEXT; }
static int drop(void *made) { free(made); return current ? OK : INVALID_CONTEXT; }
static int queue(Work *stream, Copy copy) {
    Work *work = capturing ? capturing : stream;
    work->copies[work->count++] = copy;
    return current ? OK : INVALID_CONTEXT;
}

int cuInit(unsigned flags) { return flags ? INVALID_VALUE : OK; }
int cuDriverGetVersion(int *version) { *version = setting("MOCK_CUDA", 13000); return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = 7; return ordinal ? INVALID_VALUE : OK; }
int cuDeviceGetName(char *name, int size, int device) { strncpy(name, "Mock", size); return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return OK; }
int cuDeviceComputeCapability(int *major, int *minor, int device) {
    *major = setting("MOCK_SM", 89) / 10, *minor = setting("MOCK_SM", 89) % 10;
    return OK;
}
int cuDevicePrimaryCtxRetain(void **given, int device) { *given = &context; return device == 7 ? OK : INVALID_VALUE; }
int cuDevicePrimaryCtxRelease(int device) { return device == 7 ? OK : INVALID_VALUE; }
int cuCtxPushCurrent(void *given) { current++; return given == &context ? OK : INVALID_CONTEXT; }
int cuCtxPopCurrent(void **given) { *given = &context; return current-- ? OK : INVALID_CONTEXT; }
int cuStreamCreate(void **stream, unsigned flags) { return flags == 1 ? make(stream, sizeof(Work)) : INVALID_VALUE; }
int cuStreamDestroy(void *stream) { return drop(stream); }
int cuMemAlloc(void **address, size_t size) { return make(address, size); }
int cuMemFree(void *address) { return drop(address); }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { return make(address, size); }
int cuMemFreeHost(void *address) { return drop(address); }
int cuMemcpyHtoDAsync(void *to, const void *from, size_t size, Work *stream) { return queue(stream, (Copy){to, from, size}); }
int cuMemcpyDtoHAsync(void *to, const void *from, size_t size, Work *stream) { return queue(stream, (Copy){to, from, size}); }
int cuStreamSynchronize(Work *stream) {
    for (Copy *copy = stream->copies; stream->count; copy++, stream->count--) memcpy(copy->to, copy->from, copy->size);
    return OK;
}
int cuStreamBeginCapture(Work *stream, int mode) { return mode == 1 ? make((void **)&capturing, sizeof(Work)) : INVALID_VALUE; }
int cuStreamEndCapture(Work *stream, Work **graph) { *graph = capturing, capturing = NULL; return OK; }
int cuGraphInstantiateWithFlags(Work **executable, Work *graph, unsigned long long flags) { *executable = graph; return OK; }
int cuGraphLaunch(Work *executable, Work *stream) { *stream = *executable; return OK; }
int cuGraphExecDestroy(Work *executable) { return OK; }
int cuGraphDestroy(Work *graph) { return drop(graph); }

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
    *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    return *function ? OK : NOT_FOUND;
}
