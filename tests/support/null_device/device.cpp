// An "H100" that runs no kernel. Preloaded under a CUDA build of torch, it answers for the CUDA
// runtime and driver, cuBLAS, cuDNN's backend and NCCL, and logs what it is asked to do. Entry
// points that are not defined here are generated, and return success.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <unordered_map>

#define API extern "C" __attribute__((visibility("default")))
#define OK cudaSuccess

// Python reads and sets these.
extern "C" {
long null_logging;
long null_fill;  // The byte that a read of device memory gives.
long null_pinned_bytes;
}

namespace {

constexpr size_t CAPACITY = 81559ul << 20, CONTEXT = 1500ul << 20;
constexpr int VERSION = 13000;

using Blocks = std::map<char*, size_t>;

struct State {
  std::mutex lock;
  std::unordered_map<const void*, const char*> kernel_names;
  Blocks on_device, pinned;
  std::string log;
};

// Kernels are registered before static objects are built, and freed after they are destroyed.
State& state() {
  static State* made = new State;
  return *made;
}

struct Configuration {
  dim3 grid, block;
  size_t shared;
  void* stream;
};

long device_bytes;
// An event stays pending until the host next waits, as if the host ran far ahead.
std::atomic<long> epoch{1};
std::atomic<long> last_stream{0x1000};
thread_local int current_device, group_depth, group_members;
thread_local cudaError_t last_error;
thread_local Configuration configuration;

cudaError_t note(const char* kind, const char* name, size_t bytes = 0) {
  if (null_logging) {
    std::lock_guard<std::mutex> held(state().lock);
    state().log += std::string(kind) + "\t" + name + "\t" + std::to_string(bytes) + "\n";
  }
  return OK;
}

cudaError_t launch(const void* kernel) {
  auto found = state().kernel_names.find(kernel);
  return note("launch", found == state().kernel_names.end() ? "unknown" : found->second);
}

cudaError_t wait_for(const char* what) {
  epoch++;
  return note("wait", what);
}

// The calls of a group are one launch.
int communicate(const char* name, size_t count, int type) {
  static const int sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  if (!group_depth || !group_members++) note("launch", "nccl");
  return note("nccl", name, count * sizes[type]);
}

void* reserve(size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return mmap(nullptr, bytes ? bytes : 1, PROT_READ | PROT_WRITE, flags, -1, 0);
}

cudaError_t enter(Blocks& blocks, long& total, void* start, size_t bytes) {
  std::lock_guard<std::mutex> held(state().lock);
  total += blocks[(char*)start] = bytes;
  return OK;
}

size_t leave(Blocks& blocks, long& total, void* start) {
  std::lock_guard<std::mutex> held(state().lock);
  size_t bytes = blocks[(char*)start];
  blocks.erase((char*)start);
  total -= bytes;
  return bytes;
}

bool contains(Blocks& blocks, const void* address) {
  std::lock_guard<std::mutex> held(state().lock);
  auto next = blocks.upper_bound((char*)address);
  return next != blocks.begin() && (--next, (char*)address < next->first + next->second);
}

int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    default: return 0;
  }
}

template <class T, class V>
cudaError_t give(T* out, V value) {
  *out = (T)value;
  return OK;
}

cudaError_t handle(void** out) { return give(out, malloc(8)); }

int nothing() { return 0; }

}  // namespace

API const char* null_take_log() {
  static std::string taken;
  std::lock_guard<std::mutex> held(state().lock);
  taken.clear();
  taken.swap(state().log);
  return taken.c_str();
}

// Kernels

API void** __cudaRegisterFatBinary(void*) {
  static void* binary;
  return &binary;
}
API void __cudaRegisterFunction(void**, const char* kernel, char*, const char* name) {
  state().kernel_names[kernel] = name;
}
API unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void* stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}
API cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, void** stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared;
  return give(stream, configuration.stream);
}
API cudaError_t __cudaGetKernel(const void** out, const void* kernel) { return give(out, kernel); }
API cudaError_t __cudaLaunchKernel(const void* kernel) { return launch(kernel); }
API cudaError_t cudaLaunchKernel(const void* kernel, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch(kernel);
}
API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* kernel, void**) {
  return launch(kernel);
}
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->ptxVersion = out->binaryVersion = 90;
  return give(&out->maxThreadsPerBlock, 1024);
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* out, const void*, int, size_t) {
  return give(out, 4);
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* out, const void*, int, size_t, unsigned) {
  return give(out, 4);
}

// Devices

API cudaError_t cudaGetDeviceCount(int* out) { return give(out, 8); }
API cudaError_t cudaGetDevice(int* out) { return give(out, current_device); }
API cudaError_t cudaSetDevice(int device) { return give(&current_device, device); }
API cudaError_t cudaDriverGetVersion(int* out) { return give(out, VERSION); }
API cudaError_t cudaRuntimeGetVersion(int* out) { return give(out, VERSION); }
API cudaError_t cudaPeekAtLastError() { return last_error; }
API cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = OK;
  return error;
}
API cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr which, int) {
  return give(out, attribute(which));
}
API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* p, int device) {
  *p = {};
  strcpy(p->name, "NVIDIA H100 80GB HBM3");
  p->uuid.bytes[0] = device + 1;
  p->totalGlobalMem = CAPACITY;
  p->l2CacheSize = 50 << 20;
  p->unifiedAddressing = 1;
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsDim[0] = p->maxThreadsDim[1] = p->maxThreadsPerBlock, p->maxThreadsDim[2] = 64;
  p->maxGridSize[0] = attribute(cudaDevAttrMaxGridDimX);
  p->maxGridSize[1] = p->maxGridSize[2] = attribute(cudaDevAttrMaxGridDimY);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->regsPerBlock = p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return OK;
}

// Memory is address space whose pages are never touched.

API cudaError_t cudaMalloc(void** out, size_t bytes) {
  if (device_bytes + bytes > CAPACITY - CONTEXT) return last_error = cudaErrorMemoryAllocation;
  return enter(state().on_device, device_bytes, *out = reserve(bytes), bytes);
}
API cudaError_t cudaFree(void* start) {
  if (!start) return OK;
  munmap(start, leave(state().on_device, device_bytes, start));
  return wait_for("cudaFree");
}
// With expandable segments, torch maps pages into a range of addresses. A page's handle is its size.
API int cuMemAddressReserve(void** out, size_t bytes) {
  long uncounted = 0;
  return enter(state().on_device, uncounted, *out = reserve(bytes), bytes);
}
API int cuMemCreate(size_t* page, size_t bytes) {
  if (device_bytes + bytes > CAPACITY - CONTEXT) return cudaErrorMemoryAllocation;
  device_bytes += bytes;
  return give(page, bytes);
}
API int cuMemRelease(size_t page) {
  device_bytes -= page;
  return OK;
}
API cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) {
  note("pin", "cudaHostRegister", bytes);
  return enter(state().pinned, null_pinned_bytes, start, bytes);
}
API cudaError_t cudaHostUnregister(void* start) {
  leave(state().pinned, null_pinned_bytes, start);
  return wait_for("cudaHostUnregister");
}
API cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  note("pin", "cudaHostAlloc", bytes);
  return enter(state().pinned, null_pinned_bytes, *out = reserve(bytes), bytes);
}
API cudaError_t cudaFreeHost(void* start) {
  munmap(start, leave(state().pinned, null_pinned_bytes, start));
  return wait_for("cudaFreeHost");
}
API cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = CAPACITY - device_bytes;
  return give(total, CAPACITY);
}
API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* address) {
  *out = {};
  out->device = current_device;
  out->devicePointer = (void*)address;
  if (contains(state().on_device, address)) out->type = cudaMemoryTypeDevice;
  if (contains(state().pinned, address)) out->type = cudaMemoryTypeHost;
  return OK;
}
API cudaError_t cudaMemcpyAsync(
    void* to, const void*, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  bool down = kind == cudaMemcpyDeviceToHost;
  if (down && bytes < (1 << 20)) memset(to, null_fill, bytes);
  const char* name = down ? "download" : kind == cudaMemcpyHostToDevice ? "upload" : "copy";
  return note("launch", name, bytes);
}
API cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return wait_for("cudaMemcpy");
}
API cudaError_t cudaMemsetAsync(void*, int, size_t bytes, cudaStream_t) {
  return note("launch", "memset", bytes);
}

// Streams and events

API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}
API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) {
  return give(out, last_stream += 0x100);
}
API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned flags, int) {
  return cudaStreamCreateWithFlags(out, flags);
}
API cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* out) {
  return give(out, cudaStreamCaptureStatusNone);
}
API cudaError_t cudaStreamGetCaptureInfo(
    cudaStream_t, cudaStreamCaptureStatus* out, unsigned long long*, cudaGraph_t*,
    const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return give(out, cudaStreamCaptureStatusNone);
}
API cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for("stream"); }
API cudaError_t cudaDeviceSynchronize() { return wait_for("device"); }
API cudaError_t cudaEventSynchronize(cudaEvent_t) { return wait_for("event"); }
API cudaError_t cudaEventCreate(cudaEvent_t* out) { return give(out, new long(0)); }
API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }
API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) {
  return give((long*)event, epoch.load());
}
API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
API cudaError_t cudaEventQuery(cudaEvent_t event) {
  return *(long*)event < epoch ? OK : cudaErrorNotReady;
}
API cudaError_t cudaEventElapsedTime(float* out, cudaEvent_t, cudaEvent_t) { return give(out, 5); }

// The driver, for Triton and for the kernels that torch compiles as it runs

API cudaError_t cudaGetDriverEntryPointByVersion(
    const char* name, void** out, unsigned, unsigned long long,
    cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (result) *result = cudaDriverEntryPointSuccess;
  return give(out, found ? found : (void*)nothing);
}
API int cuDriverGetVersion(int* out) { return give(out, VERSION); }
API int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* active) {
  *flags = 0;
  return give(active, 1);
}
API int cuCtxGetCurrent(void** out) { return give(out, &state()); }
API int cuCtxGetDevice(int* out) { return give(out, current_device); }
API int cuDeviceGet(int* out, int ordinal) { return give(out, ordinal); }
API int cuDeviceGetAttribute(int* out, int which) { return give(out, attribute(which)); }
API int cuModuleLoad(void** out) { return handle(out); }
API int cuModuleLoadData(void** out) { return handle(out); }
API int cuModuleGetFunction(void** out, void*, const char* name) {
  *out = strdup(name);
  state().kernel_names[*out] = (char*)*out;
  return 0;
}
API int cuFuncGetAttribute(int* out, int which) {
  constexpr int MOST_THREADS = 0, REGISTERS = 4;
  return give(out, which == MOST_THREADS ? 1024 : which == REGISTERS ? 32 : 0);
}
API int cuGetErrorString(int, const char** out) { return give(out, "null device"); }
API int cuPointerGetAttribute(void** out, int, void* address) { return give(out, address); }
API int cuLaunchKernel(void* kernel) { return launch(kernel); }
API int cuLaunchKernelEx(void*, void* kernel) { return launch(kernel); }

// cuBLAS and cuDNN. Each call counts as one launch.

#define LAUNCHES(name) \
  API int name() { return note("launch", #name); }
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cudnnBackendExecute)

API int cublasCreate_v2(void** out) { return handle(out); }
API int cublasGetMathMode(void*, int* out) { return give(out, 0); }
API int cublasGetPointerMode_v2(void*, int* out) { return give(out, 0); }
API int cublasLtMatmulDescCreate(void** out) { return give(out, &state()); }
API int cublasLtMatmulPreferenceCreate(void** out) { return give(out, &state()); }
API int cublasLtMatrixLayoutCreate(void** out) { return give(out, &state()); }
API int cublasLtMatmulAlgoGetHeuristic(
    void*, void*, void*, void*, void*, void*, void*, int, void* result, int* count) {
  memset(result, 0, 96);
  return give(count, 1);
}
API int cudnnCreate(void** out) { return handle(out); }
API int cudnnBackendCreateDescriptor(int, void** out) { return handle(out); }
API int cudnnBackendGetAttribute(void*, int, int type, long wanted, long* count, void* out) {
  constexpr int BOOLEAN = 2, INT64 = 3, DESCRIPTOR = 15;
  if (count) *count = type == DESCRIPTOR || (type == INT64 && wanted == 1);
  if (out && type == INT64) memset(out, 0, 8 * wanted);
  else if (out && type != DESCRIPTOR && wanted == 1) memset(out, 0, type == BOOLEAN ? 1 : 4);
  return 0;
}

// NCCL. The bytes of a gather or a scatter are those of one rank's part.

API int ncclGetUniqueId(char* out) { return memset(out, 1, 128), 0; }
API int ncclCommInitRankConfig(void** out) { return handle(out); }
API int ncclCommSplit(void*, int, int, void** out) { return out ? handle(out) : OK; }
API int ncclCommFinalize() { return wait_for("ncclCommFinalize"); }
API int ncclCommGetAsyncError(void*, int* out) { return give(out, 0); }
API int ncclGroupStart() { return give(&group_depth, group_depth + 1); }
API int ncclGroupEnd() { return give(&group_members, --group_depth ? group_members : 0); }
API int ncclAllGather(void*, void*, size_t n, int type) { return communicate("all_gather", n, type); }
API int ncclAllReduce(void*, void*, size_t n, int type) { return communicate("all_reduce", n, type); }
API int ncclAlltoAll(void*, void*, size_t n, int type) { return communicate("all_to_all", n, type); }
API int ncclSend(void*, size_t n, int type) { return communicate("send", n, type); }
API int ncclRecv(void*, size_t n, int type) { return communicate("receive", n, type); }
API int ncclReduceScatter(void*, void*, size_t n, int type) {
  return communicate("reduce_scatter", n, type);
}
