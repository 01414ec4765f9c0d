/* CUDA's runtime for two made-up GPUs, whose memory is the host's. Preloaded, it lets torch's own
   allocator, streams, generators, graphs and autograd threads run. kernels.py does the arithmetic. */

#include <cuda_runtime_api.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define DEVICES 2
#define SUCCEEDS(name) int simulated_##name(void) __asm__(#name); \
    int simulated_##name(void) { return 0; }

static __thread int current_device;
static uintptr_t last_handle = 0x100;
static cudaStream_t capturing_stream;
static int is_capture_spoilt;

/* Read or set from Python. */
uintptr_t captured_graph;
cudaError_t (*replay)(uintptr_t graph);
long graph_launches, copies, waits;

static void *new_handle(void) { return (void *)__sync_add_and_fetch(&last_handle, 0x100); }

cudaError_t cudaGetDeviceCount(int *count) { *count = DEVICES; return 0; }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return 0; }
cudaError_t cudaSetDevice(int device) { current_device = device; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int one, int other) { *can = 0; return 0; }
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = 1 << 20;
    return 0;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -3;
    return 0;
}
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "simulated", .major = 9, .multiProcessorCount = 132, .totalGlobalMem = 1L << 34,
        .warpSize = 32, .regsPerMultiprocessor = 65536, .maxThreadsPerMultiProcessor = 2048,
        .maxThreadsPerBlock = 1024, .maxGridSize = {INT32_MAX, 65535, 65535},
        .maxThreadsDim = {1024, 1024, 64}, .l2CacheSize = 50 << 20, .sharedMemPerBlock = 48 << 10};
    return 0;
}

/* With this set, only the process of that id gets memory. */
static int is_starved(void) {
    const char *owner = getenv("SIMULATED_MEMORY_OWNER");
    return owner && atoi(owner) != getpid();
}

cudaError_t cudaMalloc(void **memory, size_t size) {
    return is_starved() || posix_memalign(memory, 512, size) ? cudaErrorMemoryAllocation : 0;
}

/* Torch caches pinned memory, so there are few blocks. */
#define MAX_PINNED 4096
static struct { char *start; size_t size; } pinned[MAX_PINNED];
static int pinned_count;

cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) {
    if (pinned_count == MAX_PINNED || cudaMalloc(memory, size)) return cudaErrorMemoryAllocation;
    pinned[pinned_count].start = *memory, pinned[pinned_count++].size = size;
    return 0;
}
cudaError_t cudaFree(void *memory) { free(memory); return 0; }
cudaError_t cudaFreeHost(void *memory) { return 0; } /* or its address would still pass for pinned */
cudaError_t cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = 1L << 34; return 0; }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    copies += !captured_graph;
    memmove(to, from, size);
    return 0;
}
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    memset(to, value, size);
    return 0;
}
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    *found = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
    for (int i = 0; i < pinned_count; i++) {
        if ((size_t)((char *)pointer - pinned[i].start) < pinned[i].size) found->type = cudaMemoryTypeHost;
    }
    return 0;
}

static cudaError_t synchronise(void) {
    waits++, is_capture_spoilt = captured_graph != 0;
    return captured_graph ? cudaErrorStreamCaptureUnsupported : 0;
}
cudaError_t cudaDeviceSynchronize(void) { return synchronise(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return synchronise(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return synchronise(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    *stream = new_handle();
    return 0;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof(double));
    return 0;
}
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return 0; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *(double *)event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return 0;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = *(double *)end - *(double *)start;
    return 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capturing_stream = stream, captured_graph = (uintptr_t)new_handle();
    return 0;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    int was_spoilt = is_capture_spoilt;
    *graph = was_spoilt ? NULL : (cudaGraph_t)captured_graph;
    captured_graph = is_capture_spoilt = 0;
    return was_spoilt ? cudaErrorStreamCaptureInvalidated : 0;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = captured_graph && stream == capturing_stream;
    return 0;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    if (id) *id = captured_graph;
    if (graph) *graph = (cudaGraph_t)captured_graph;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;
    return 0;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph,
                                          unsigned long long flags) {
    *runnable = (cudaGraphExec_t)graph;
    return 0;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    graph_launches++;
    return replay ? replay((uintptr_t)runnable) : 0;
}

#ifndef STUB_DRIVER
/* A native kernel that kernels.py has not replaced must not pass for having run. */
static __thread cudaError_t last_error;
int launch(void) __asm__("__cudaPushCallConfiguration");
int launch(void) { return last_error = cudaErrorNoKernelImageForDevice; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = 0;
    return error;
}
#endif

SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cudaGraphDestroy)
SUCCEEDS(cudaGraphExecDestroy)

/* The little of the driver that torch asks for. */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = 1;
    return 0;
}
int cuCtxGetCurrent(void **context) { *context = &last_handle; return 0; }

#ifdef STUB_DRIVER
#include "stub_driver.c"
#endif
