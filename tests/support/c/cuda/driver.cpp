// A stand-in for libcuda.so.1 that logs every call and refuses what the driver API's documentation does not allow.
//
// NVIDIA's own cuda.h gives it the names, signatures and constants. Queued work runs as late as it may, so a missing
// wait gives stale data. Device addresses are not canonical, so a host that follows one crashes.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "blocks.h"

using std::string;
using Work = std::function<void()>;

struct CUctx_st { int users; CUresult lasting_error; };
struct CUfunc_st { string name; const HostKernel *host; std::vector<int> sizes; unsigned most_threads; CUmodule module; };
struct CUmod_st { string ptx; void *host; std::deque<CUfunc_st> functions; };
// The memory that `work` uses must be there both when it is given and when it runs.
struct Command { std::vector<std::pair<CUdeviceptr, size_t>> ranges; Work work; };
struct CUgraphNode_st { CUgraph graph; CUgraphNodeType type; std::set<CUgraphNode> dependencies; Command command; size_t form; };
struct CUgraph_st { std::deque<CUgraphNode_st> nodes; };
struct CUgraphExec_st { std::vector<CUgraphNode> order; std::map<CUgraphNode, Command> commands; };
struct CUstream_st { std::deque<Work> work; size_t finished; CUgraph capture; bool is_spoiled, is_foreign; };
struct CUevent_st { unsigned flags; CUstream stream; size_t position; std::chrono::steady_clock::time_point time; };

static const CUdeviceptr DEVICE_TAG = 0x5DE0ull << 48;
static const size_t ALIGNMENT = 256, GUARD_BYTES = 1 << 20, DEVICE_BYTES = 4ull << 30;

static std::mutex lock;
static string calls, violations, failing_call;
static int calls_before_failure, failure_code, capability = 90, driver_version = 13000;
static bool is_initialised, skips_kernels;
static CUctx_st primary, foreign;
static CUstream_st legacy;
static std::map<const void *, string> handles;  // the live ones, with their kinds
static std::map<CUdeviceptr, size_t> allocations;
static std::map<const char *, size_t> page_locked;
static thread_local int context_depth;
static thread_local CUstream capturing;

static CUresult violate(const string &what, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  violations += what + "\n";
  return code;
}

enum Needs { NOTHING, INITIALISATION, CONTEXT, NO_CAPTURE };

static CUresult admit(const string &name, Needs needs) {
  calls += name + " ";
  if (needs >= INITIALISATION && !is_initialised) return violate(name + " before cuInit", CUDA_ERROR_NOT_INITIALIZED);
  if (needs >= CONTEXT && !(context_depth && primary.users)) return violate(name + " with no context", CUDA_ERROR_INVALID_CONTEXT);
  if (needs >= NO_CAPTURE && capturing) return violate(name + " during a capture", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  if (name != failing_call || calls_before_failure--) return CUDA_SUCCESS;
  if (capturing) capturing->is_spoiled = true;
  return (CUresult)failure_code;
}

#define BEGIN(needs) std::lock_guard guard(lock); if (CUresult code = admit(__func__, needs)) return code
#define REQUIRE(condition) if (!(condition)) return violate(string(__func__) + " needs " #condition)

// No handle is ever freed, so a stale one cannot come to life again.
template <class T> static CUresult create(T **handle, T value) {
  handles[*handle = new T(value)] = typeid(T).name();
  return CUDA_SUCCESS;
}

template <class T> static bool is_live(T *handle) { return handles.count(handle) && handles[handle] == typeid(T).name(); }

template <class T> static CUresult destroy(T *handle) {
  REQUIRE(is_live(handle));
  handles.erase(handle);
  return CUDA_SUCCESS;
}

static CUstream resolve(CUstream stream) { return !stream || stream == CU_STREAM_LEGACY ? &legacy : is_live(stream) ? stream : nullptr; }
static char *on_host(CUdeviceptr address) { return (char *)(address ^ DEVICE_TAG); }
static bool is_host(const void *address) { return address && (CUdeviceptr)address >> 48 != DEVICE_TAG >> 48; }

static bool is_allocated(CUdeviceptr address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && address + bytes <= std::prev(after)->first + std::prev(after)->second;
}

static CUresult drain(CUstream stream, size_t position = SIZE_MAX) {
  for (; !stream->work.empty() && stream->finished < position; stream->work.pop_front(), stream->finished++)
    if (!primary.lasting_error) stream->work.front()();
  return primary.lasting_error;
}

static bool is_page_locked(const void *address, size_t bytes) {
  auto after = page_locked.upper_bound((const char *)address);
  return after != page_locked.begin() && (const char *)address + bytes <= std::prev(after)->first + std::prev(after)->second;
}

static bool has_memory(const Command &command) {
  return std::ranges::all_of(command.ranges, [](auto x) { return is_allocated(x.first, x.second); });
}

static void carry_out(const Command &command) { has_memory(command) ? command.work() : (void)violate("queued work uses freed memory"); }

static CUresult enqueue(CUstream stream, Command command) {
  REQUIRE((stream = resolve(stream)) && !stream->is_foreign && has_memory(command));
  if (stream->is_spoiled) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
  if (CUgraph graph = stream->capture) {
    std::set<CUgraphNode> before;
    if (!graph->nodes.empty()) before.insert(&graph->nodes.back());
    graph->nodes.push_back({graph, CU_GRAPH_NODE_TYPE_EMPTY, before, command});
  } else {
    stream->work.push_back([=] { carry_out(command); });
  }
  return primary.lasting_error;
}

static CUresult enqueue(CUstream stream, std::vector<std::pair<CUdeviceptr, size_t>> ranges, Work work) { return enqueue(stream, {ranges, work}); }

// For tests

static const char *take(string &text) {
  static thread_local string taken;
  std::lock_guard guard(lock);
  return (taken = std::exchange(text, "")).c_str();
}

extern "C" const char *stand_in_take_calls() { return take(calls); }
extern "C" const char *stand_in_take_violations() { return take(violations); }
extern "C" int stand_in_resources() { return handles.size() + allocations.size() + page_locked.size() + primary.users + context_depth; }
extern "C" void stand_in_fail(const char *name, int after, int code) { failing_call = name, calls_before_failure = after, failure_code = code; }
extern "C" void stand_in_become(int gpu, int driver) { capability = gpu, driver_version = driver; }
extern "C" void stand_in_skip_kernels(bool skips) { skips_kernels = skips; }  // for counting the calls of a large model
extern "C" void stand_in_give_to_another_gpu(CUstream stream) { stream->is_foreign = true; }

// Devices and contexts

CUresult cuInit(unsigned flags) {
  BEGIN(NOTHING);
  REQUIRE(flags == 0);
  is_initialised = true;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult code, const char **text) {
  *text = "an error of the stand-in";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  BEGIN(INITIALISATION);
  *device = 0;
  return ordinal ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  BEGIN(INITIALISATION);
  bool is_major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
  REQUIRE(device == 0 && (is_major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  *value = is_major ? capability / 10 : capability % 10;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  BEGIN(INITIALISATION);
  REQUIRE(device == 0);
  (*context = &primary)->users++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  BEGIN(INITIALISATION);
  REQUIRE(device == 0 && primary.users > 0);
  if (--primary.users) return CUDA_SUCCESS;
  primary.lasting_error = CUDA_SUCCESS;
  REQUIRE(handles.empty() && allocations.empty() && page_locked.empty());
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  BEGIN(INITIALISATION);
  REQUIRE(context == &primary && primary.users > 0);
  context_depth++;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  BEGIN(CONTEXT);
  context_depth--, *context = &primary;
  return CUDA_SUCCESS;
}

// Modules. cuda_stand_in.py ends the PTX with the path of its code for the host, and puts the PTX after the cubin too.

static int number_after(const string &text, const char *label, size_t from = 0) {
  return atoi(text.c_str() + text.find(label, from) + strlen(label));
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  BEGIN(NO_CAPTURE);
  auto elf = (const Elf64_Ehdr *)image;
  bool is_binary = !memcmp(image, ELFMAG, SELFMAG);
  REQUIRE(!is_binary || ((uintptr_t)image % 8 == 0 && elf->e_machine == EM_CUDA));
  size_t skipped = is_binary ? std::max(elf->e_shoff + elf->e_shnum * elf->e_shentsize, elf->e_phoff + elf->e_phnum * elf->e_phentsize) : 0;
  string ptx = (const char *)image + skipped, label = "\n// on the host: ";
  REQUIRE(ptx.find(label) != string::npos);
  int target = number_after(ptx, "\n.target sm_");
  if (driver_version < 13000) return is_binary ? CUDA_ERROR_INVALID_IMAGE : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  if (target > capability || (is_binary && target / 10 != capability / 10)) return is_binary ? CUDA_ERROR_NO_BINARY_FOR_GPU : CUDA_ERROR_INVALID_PTX;
  void *host = dlopen(ptx.c_str() + ptx.find(label) + label.size(), RTLD_NOW);
  if (!host) return violate(dlerror());
  calls += is_binary ? "(cubin) " : "(ptx) ";
  return create(module, {ptx, host});
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  BEGIN(CONTEXT);
  REQUIRE(is_live(module));
  const string &ptx = module->ptx;
  size_t entry = ptx.find(".entry " + string(name) + "("), end = ptx.find(')', entry);
  REQUIRE(entry != string::npos);
  auto host = (const HostKernel *)dlsym(module->host, ("host_" + string(name)).c_str());
  int most_threads = ptx.find(".maxntid ", end) < ptx.find('{', end) ? number_after(ptx, ".maxntid ", end) : blocks::MOST_THREADS;
  *function = &module->functions.emplace_back(name, host, std::vector<int>(), most_threads, module);
  for (size_t at = entry; (at = ptx.find(".param .", at + 1)) < end;) (*function)->sizes.push_back(atoi(&ptx[at + strlen(".param .u")]) / 8);
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  BEGIN(NO_CAPTURE);
  if (is_live(module)) dlclose(module->host);
  return destroy(module);
}

// Memory. An allocation is full of NaNs, and ends as near to a page that faults as its alignment allows.

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  BEGIN(NO_CAPTURE);
  REQUIRE(bytes > 0);
  if (bytes > DEVICE_BYTES) return CUDA_ERROR_OUT_OF_MEMORY;
  size_t pages = round_up(bytes, getpagesize());
  char *start = (char *)mmap(nullptr, pages + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + GUARD_BYTES;
  if (mprotect(start, pages, PROT_READ | PROT_WRITE)) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(start, 0xFF, pages);
  allocations[*address = (CUdeviceptr)(start + pages - round_up(bytes, ALIGNMENT)) ^ DEVICE_TAG] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  BEGIN(NO_CAPTURE);
  REQUIRE(allocations.count(address));
  size_t bytes = allocations.extract(address).mapped(), pages = round_up(bytes, getpagesize());
  munmap(on_host(address) + round_up(bytes, ALIGNMENT) - pages - GUARD_BYTES, pages + 2 * GUARD_BYTES);
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **address, size_t bytes, unsigned flags) {
  BEGIN(NO_CAPTURE);
  REQUIRE(bytes > 0 && flags == 0);
  page_locked[(char *)(*address = memset(malloc(bytes), 1, bytes))] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void *address) {
  BEGIN(NO_CAPTURE);
  REQUIRE(page_locked.erase((char *)address));
  free(address);
  return CUDA_SUCCESS;
}

// Pageable memory is staged before this returns, which no graph could repeat. Page-locked memory is read in its turn.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_host(from));
  if (is_page_locked(from, bytes))
    return enqueue(stream, {{to, bytes}}, [=] { is_page_locked(from, bytes) ? (void)memcpy(on_host(to), from, bytes) : (void)violate("a copy from freed memory"); });
  return enqueue(stream, {{to, bytes}}, [to, staged = string((const char *)from, bytes)] { staged.copy(on_host(to), staged.size()); });
}

// A copy to pageable memory may hold the host up until it is done, so the log marks it.
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_host(to));
  bool is_pageable = !is_page_locked(to, bytes);
  if (is_pageable) calls += "(pageable) ";
  return enqueue(stream, {{from, bytes}}, [=] {
    is_pageable || is_page_locked(to, bytes) ? (void)memcpy(to, on_host(from), bytes) : (void)violate("a copy to freed memory");
  });
}

static CUresult copy_command(Command *command, CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  REQUIRE(to + bytes <= from || from + bytes <= to);
  *command = {{{to, bytes}, {from, bytes}}, [=] { memcpy(on_host(to), on_host(from), bytes); }};
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  BEGIN(CONTEXT);
  Command command;
  return copy_command(&command, to, from, bytes) ?: enqueue(stream, command);
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  BEGIN(CONTEXT);
  return enqueue(stream, {{to, count}}, [=] { memset(on_host(to), value, count); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  BEGIN(CONTEXT);
  REQUIRE(to % 4 == 0);
  return enqueue(stream, {{to, 4 * count}}, [=] { std::fill_n((unsigned *)on_host(to), count, value); });
}

// Kernels

static CUresult kernel_command(Command *command, const CUDA_KERNEL_NODE_PARAMS &about) {
  CUfunction function = about.func;
  unsigned grid_x = about.gridDimX, block_x = about.blockDimX;
  void **arguments = about.kernelParams;
  REQUIRE(function && is_live(function->module) && !about.extra && !about.sharedMemBytes && (!about.ctx || about.ctx == &primary));
  REQUIRE(grid_x >= 1 && grid_x <= INT32_MAX && about.gridDimY == 1 && about.gridDimZ == 1);
  REQUIRE(block_x >= 1 && block_x <= function->most_threads && block_x <= blocks::MOST_THREADS && about.blockDimY == 1 && about.blockDimZ == 1);
  REQUIRE(function->sizes.size() == strlen(function->host->kinds));
  std::vector<unsigned long long> values;
  std::vector<std::pair<CUdeviceptr, size_t>> pointers;
  for (size_t i = 0; i < function->sizes.size(); i++) {
    REQUIRE(function->sizes[i] == 8);
    CUdeviceptr value = *(CUdeviceptr *)arguments[i];
    bool is_pointer = function->host->kinds[i] == 'p';
    REQUIRE(is_pointer || !is_allocated(value, 0));
    if (is_pointer && value) pointers.emplace_back(value, 0);
    values.push_back(is_pointer ? (CUdeviceptr)on_host(value) : value);
  }
  *command = {pointers, [=] {
    if (skips_kernels) return;
    const char *fault = is_live(function->module) ? blocks::run(function->host, values.data(), grid_x, block_x) : "it is unloaded";
    if (fault) primary.lasting_error = violate(function->name + ": " + fault, CUDA_ERROR_ILLEGAL_ADDRESS);
  }};
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared_bytes, CUstream stream, void **arguments, void **extra) {
  BEGIN(CONTEXT);
  Command command;
  return kernel_command(&command, {function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes, arguments, extra})
             ?: enqueue(stream, command);
}

// Streams and events

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  BEGIN(CONTEXT);
  REQUIRE(flags == CU_STREAM_NON_BLOCKING);  // the legacy stream's waits for other kinds are not modelled
  return create(stream, {});
}

CUresult cuStreamDestroy(CUstream stream) {
  BEGIN(CONTEXT);
  REQUIRE(is_live(stream) && !stream->capture);
  drain(stream);
  return destroy(stream);
}

CUresult cuStreamSynchronize(CUstream stream) {
  std::lock_guard guard(lock);
  CUresult code = admit(__func__, NO_CAPTURE);
  REQUIRE((stream = resolve(stream)) && !stream->capture);
  CUresult lasting = drain(stream);  // a failed wait, too, leaves no work behind
  return code ? code : lasting;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  BEGIN(CONTEXT);
  REQUIRE((stream = resolve(stream)));
  *context = stream->is_foreign ? &foreign : &primary;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  BEGIN(CONTEXT);
  REQUIRE(flags == CU_EVENT_DEFAULT || flags == CU_EVENT_DISABLE_TIMING);
  return create(event, {flags});
}

CUresult cuEventDestroy(CUevent event) {
  BEGIN(CONTEXT);
  return destroy(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_live(event) && resolve(stream));
  event->stream = resolve(stream);
  event->position = event->stream->finished + event->stream->work.size() + 1;
  return enqueue(stream, {}, [=] { event->time = std::chrono::steady_clock::now(); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_live(event) && event->stream && flags == CU_EVENT_WAIT_DEFAULT);
  return enqueue(stream, {}, [recorded = *event] { drain(recorded.stream, recorded.position); });
}

// An event that was never recorded counts as complete.
CUresult cuEventQuery(CUevent event) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_live(event));
  return primary.lasting_error ?: event->stream && event->stream->finished < event->position ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  std::lock_guard guard(lock);
  CUresult code = admit(__func__, NO_CAPTURE);
  REQUIRE(is_live(event));
  CUresult lasting = event->stream ? drain(event->stream, event->position) : primary.lasting_error;
  return code ? code : lasting;
}

#undef cuEventElapsedTime  // drivers export both versions, and old ones only this
extern "C" CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  BEGIN(NO_CAPTURE);
  for (CUevent event : {start, end})
    REQUIRE(is_live(event) && event->flags == CU_EVENT_DEFAULT && event->stream && event->stream->finished >= event->position);
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return CUDA_SUCCESS;
}

// Captures, which callers and stored libraries make

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  BEGIN(CONTEXT);
  REQUIRE((stream = resolve(stream)));
  *status = stream->is_spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : stream->capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_live(stream) && !stream->capture && mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  return create(&(capturing = stream)->capture, {});
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  std::lock_guard guard(lock);
  admit(__func__, CONTEXT);  // a failure spoils the capture, and still ends it
  REQUIRE(is_live(stream) && stream == capturing);
  capturing = nullptr;
  *graph = std::exchange(stream->capture, nullptr);
  if (!std::exchange(stream->is_spoiled, false)) return CUDA_SUCCESS;
  destroy(std::exchange(*graph, nullptr));
  return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

// Graphs. A node's `form` is what an update may not change.

CUresult cuGraphCreate(CUgraph *graph, unsigned flags) {
  BEGIN(CONTEXT);
  REQUIRE(flags == 0);
  return create(graph, {});
}

static CUresult describe(CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *about, CUcontext) {
  node->type = CU_GRAPH_NODE_TYPE_KERNEL;
  return kernel_command(&node->command, *about);
}

// An update takes only copies of one dimension and some length.
static CUresult describe(CUgraphNode node, const CUDA_MEMCPY3D *about, CUcontext context) {
  REQUIRE(context == &primary && about->srcMemoryType == CU_MEMORYTYPE_DEVICE && about->dstMemoryType == CU_MEMORYTYPE_DEVICE);
  REQUIRE(about->WidthInBytes > 0 && about->Height == 1 && about->Depth == 1);
  REQUIRE(!about->reserved0 && !about->reserved1 && !about->srcLOD && !about->dstLOD);
  REQUIRE(!about->srcY && !about->srcZ && !about->dstY && !about->dstZ && !about->srcPitch && !about->dstPitch);
  node->type = CU_GRAPH_NODE_TYPE_MEMCPY;
  return copy_command(&node->command, about->dstDevice + about->dstXInBytes, about->srcDevice + about->srcXInBytes, about->WidthInBytes);
}

// Only an update of the value and the address is sure to be taken.
static CUresult describe(CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *about, CUcontext context) {
  size_t size = about->elementSize;
  REQUIRE(context == &primary && (size == 1 || size == 2 || size == 4) && about->dst % size == 0 && about->width > 0 && about->height == 1);
  node->type = CU_GRAPH_NODE_TYPE_MEMSET, node->form = 8 * about->width + size;
  node->command = {{{about->dst, about->width * size}}, [size, about = *about] {
    for (size_t i = 0; i < about.width; i++) memcpy(on_host(about.dst) + i * size, &about.value, size);
  }};
  return CUDA_SUCCESS;
}

static CUresult add_node(CUgraphNode *made, CUgraph graph, const CUgraphNode *dependencies, size_t count, auto about, CUcontext context) {
  REQUIRE(is_live(graph) && (dependencies || !count));
  CUgraphNode_st node = {graph, {}, {dependencies, dependencies + count}};
  REQUIRE(node.dependencies.size() == count && std::ranges::all_of(node.dependencies, [=](auto x) { return x && x->graph == graph; }));
  if (CUresult code = describe(&node, about, context)) return code;
  REQUIRE(has_memory(node.command));
  *made = &graph->nodes.emplace_back(node);
  return CUDA_SUCCESS;
}

// It changes later launches only, and the node must still be in the graph that `executable` was made from.
static CUresult update_node(CUgraphExec executable, CUgraphNode node, auto about, CUcontext context) {
  REQUIRE(is_live(executable) && executable->commands.count(node) && is_live(node->graph));
  CUgraphNode_st updated = {};
  if (CUresult code = describe(&updated, about, context)) return code;
  REQUIRE(updated.type == node->type && updated.form == node->form && has_memory(updated.command));
  REQUIRE(node->type == CU_GRAPH_NODE_TYPE_KERNEL || has_memory(executable->commands[node]));  // their contexts are compared
  executable->commands[node] = updated.command;
  return CUDA_SUCCESS;
}

CUresult cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *before, size_t count, const CUDA_KERNEL_NODE_PARAMS *about) {
  BEGIN(CONTEXT);
  return add_node(node, graph, before, count, about, nullptr);
}

CUresult cuGraphAddMemcpyNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *before, size_t count, const CUDA_MEMCPY3D *about,
                              CUcontext context) {
  BEGIN(CONTEXT);
  return add_node(node, graph, before, count, about, context);
}

CUresult cuGraphAddMemsetNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *before, size_t count,
                              const CUDA_MEMSET_NODE_PARAMS *about, CUcontext context) {
  BEGIN(CONTEXT);
  return add_node(node, graph, before, count, about, context);
}

CUresult cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *about) {
  BEGIN(CONTEXT);
  return update_node(executable, node, about, nullptr);
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_MEMCPY3D *about, CUcontext context) {
  BEGIN(CONTEXT);
  return update_node(executable, node, about, context);
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_MEMSET_NODE_PARAMS *about, CUcontext context) {
  BEGIN(CONTEXT);
  return update_node(executable, node, about, context);
}

// Of the nodes that may run next, the one that was added last does, so a missing dependency shows.
CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_live(graph) && flags == 0);
  CUgraphExec_st made;
  std::map<CUgraphNode, std::vector<CUgraphNode>> followers;
  std::map<CUgraphNode, size_t> waits;
  std::vector<CUgraphNode> ready;
  for (CUgraphNode_st &node : graph->nodes) {
    for (CUgraphNode before : node.dependencies) followers[before].push_back(&node);
    if (!(waits[&node] = node.dependencies.size())) ready.push_back(&node);
    made.commands[&node] = node.command;
  }
  while (!ready.empty()) {
    made.order.push_back(ready.back());
    ready.pop_back();
    for (CUgraphNode next : followers[made.order.back()])
      if (!--waits[next]) ready.push_back(next);
  }
  return create(executable, made);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  BEGIN(NO_CAPTURE);
  REQUIRE(is_live(executable));
  std::vector<Command> commands;
  for (CUgraphNode node : executable->order) commands.push_back(executable->commands[node]);
  return enqueue(stream, {}, [=] { for (const Command &command : commands) if (!primary.lasting_error) carry_out(command); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  BEGIN(CONTEXT);
  return destroy(executable);
}

CUresult cuGraphDestroy(CUgraph graph) {
  BEGIN(CONTEXT);
  return destroy(graph);
}
