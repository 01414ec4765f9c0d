/* Kernels that do nothing, for runtime.c. Torch's own launches, Triton's compiler and Inductor's
   launcher then run as they are, which shows what a step costs the host. */

/* Read from Python. Those within a capture don't count. */
long kernel_launches;

#define LAUNCHES(name) int simulated_##name(void) __asm__(#name); \
    int simulated_##name(void) { kernel_launches += !captured_graph; return 0; }
#define MAKES_HANDLE(name) int simulated_##name(void **handle) __asm__(#name); \
    int simulated_##name(void **handle) { *handle = calloc(1, 1024); return 0; }
#define ANSWERS(name, value) int simulated_##name(int *answer) __asm__(#name); \
    int simulated_##name(int *answer) { *answer = value; return 0; }

/* The runtime. */
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
LAUNCHES(__cudaLaunchKernel)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(__cudaGetKernel)
SUCCEEDS(cudaPeekAtLastError)
SUCCEEDS(cudaGetLastError)

/* The driver. */
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
MAKES_HANDLE(cuModuleLoad)
MAKES_HANDLE(cuModuleLoadData)
MAKES_HANDLE(cuModuleGetFunction)
MAKES_HANDLE(cuDevicePrimaryCtxRetain)
ANSWERS(cuDriverGetVersion, CUDART_VERSION)
ANSWERS(cuDeviceGetAttribute, 1 << 16)
ANSWERS(cuDeviceGet, 0)
ANSWERS(cuCtxGetDevice, 0)
SUCCEEDS(cuInit)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuStreamIsCapturing)

int cuFuncGetAttribute(int *found, int attribute, void *function) {
    *found = attribute == 0 ? 1024 : 32; /* 0 asks for the most threads in a block. */
    return 0;
}

int cuPointerGetAttribute(uintptr_t *found, int attribute, uintptr_t pointer) {
    *found = pointer;
    return 0;
}

/* cuBLAS, for float32. */
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasLtMatmul)
MAKES_HANDLE(cublasCreate_v2)
MAKES_HANDLE(cublasLtCreate)
MAKES_HANDLE(cublasLtMatmulDescCreate)
MAKES_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_HANDLE(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)

#define FREES_HANDLE(name) int name(void *handle) { free(handle); return 0; }
FREES_HANDLE(cublasLtMatmulDescDestroy)
FREES_HANDLE(cublasLtMatrixLayoutDestroy)
FREES_HANDLE(cublasLtMatmulPreferenceDestroy)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}
