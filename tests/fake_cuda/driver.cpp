// A libcuda.so.1 for tests. It enforces the rules that cuda.h documents, counts what is alive, and
// can be made to fail. Device memory is host memory, work runs only when it is waited for, and a
// module's image is the path of a library that was built against device.h.
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "grid.h"
#include "kernel.h"

namespace {

std::map<std::string, long long> knobs;  // settings and counters, which tests read and write by name
using Work = std::vector<std::function<CUresult()>>;

struct Physical {
  size_t n_bytes;
  bool on_host;
  int n_references;
};
struct Mapping {
  size_t n_bytes;
  Physical* physical;
  bool is_accessible;
};
struct Function {
  const FakeKernel* kernel;
  int max_shared_bytes = 48 << 10;
};
// A stream that has waited for another's event is a branch of it. Each of its copies is as hostile as the events
// allow: it reads its source and spoils its target at the fork, and delivers only when it is awaited.
struct Stream {
  std::shared_ptr<Work> fork;
  Work deliveries;
  size_t n_awaited = 0;
};
struct Event {
  std::optional<std::chrono::steady_clock::time_point> time;
  std::shared_ptr<Work> point;  // on a main stream: the work that runs when the event is reached
  Stream* branch = nullptr;     // on a branch: that stream, and how many copies came before
  size_t n_copies = 0;
};
struct Module {
  void* library;
  std::map<std::string, Function> functions;
};

std::set<const void*> alive;
std::map<CUdeviceptr, size_t> allocations, reservations, pinned, host_mapped;
std::map<CUdeviceptr, Mapping> mappings;
Work* capture = nullptr;
CUstream captured_stream;
Work queued;
WordSet last_written;  // by the last kernel to run
thread_local bool has_context = false;

CUresult violation(const char* function, const char* rule) {
  std::fprintf(stderr, "fake CUDA: %s breaks the rule: %s\n", function, rule);
  ++knobs["violations"];
  return CUDA_ERROR_INVALID_VALUE;
}

#define REQUIRE(rule) \
  if (!(rule)) return violation(__func__, #rule)
#define IN_CONTEXT()                            \
  REQUIRE(has_context&& knobs["contexts"] > 0); \
  if (knobs["lost"]) return CUDA_ERROR_LAUNCH_TIMEOUT
#define OUTSIDE_CAPTURE() \
  IN_CONTEXT();           \
  REQUIRE(!capture)
// Every call that takes a resource counts, and the one whose number is `fail_at` fails.
#define MAY_FAIL() \
  if (++knobs["fallible_calls"] == knobs["fail_at"]) return CUDA_ERROR_OUT_OF_MEMORY

template <class Handle, class T>
CUresult create(Handle* handle, T* object) {
  alive.insert(object);
  *handle = reinterpret_cast<Handle>(object);
  return CUDA_SUCCESS;
}

template <class T>
CUresult destroy(void* handle) {
  REQUIRE(alive.erase(handle) == 1);
  delete static_cast<T*>(handle);
  return CUDA_SUCCESS;
}

// The entry that covers `address`, or null.
template <class Map, class Size>
auto* covering(Map& map, CUdeviceptr address, const Size& size_of) {
  auto after = map.upper_bound(address);
  auto* entry = after == map.begin() ? nullptr : &*std::prev(after);
  return entry && address < entry->first + size_of(entry->second) ? entry : nullptr;
}

bool is_within(std::map<CUdeviceptr, size_t>& ranges, CUdeviceptr address, size_t n_bytes) {
  const auto* range = covering(ranges, address, [](size_t size) { return size; });
  return range && address + n_bytes <= range->first + range->second;
}

// Whether mappings cover the whole range, each passing `visit`.
bool all_mapped(CUdeviceptr address, size_t n_bytes, const std::function<bool(Mapping&)>& visit) {
  for (const CUdeviceptr end = address + n_bytes; address < end;) {
    auto* entry = covering(mappings, address, [](const Mapping& mapping) { return mapping.n_bytes; });
    if (!entry || !visit(entry->second)) return false;
    address = entry->first + entry->second.n_bytes;
  }
  return true;
}

bool is_accessible(CUdeviceptr address, size_t n_bytes) {
  return is_within(allocations, address, n_bytes) || is_within(host_mapped, address, n_bytes) ||
         all_mapped(address, n_bytes, [](Mapping& mapping) { return mapping.is_accessible; });
}

// A copy of pages that cuMemMap placed. cuda.h does not promise that one may span two mappings, or touch the host's.
enum CopyKind { kPageableUpload = 1, kPinnedUpload = 2, kDownload = 4, kStaging = 8, kMemset = 16 };
#define COPIES_PAGES(kind, address, n_bytes)                                                         \
  if (auto* pages = covering(mappings, address, [](const Mapping& each) { return each.n_bytes; })) { \
    REQUIRE(address + n_bytes <= pages->first + pages->second.n_bytes);                              \
    const int on_host = pages->second.physical->on_host ? kind : 0;                                  \
    if (knobs["refused_copies"] & on_host) return CUDA_ERROR_NOT_SUPPORTED;                          \
    if (knobs["dropped_copies"] & on_host) return CUDA_SUCCESS;                                      \
  }

bool take(bool on_host, size_t n_bytes) {
  long long& used = knobs[on_host ? "host_bytes" : "device_bytes"];
  if (used + static_cast<long long>(n_bytes) > knobs[on_host ? "pin_limit" : "total_bytes"]) return false;
  used += n_bytes;
  return true;
}

void drop(Physical* physical) {
  if (--physical->n_references > 0) return;
  knobs[physical->on_host ? "host_bytes" : "device_bytes"] -= physical->n_bytes;
  delete physical;
}

// Under the knob `hollow`, memory is counted and never touched, so that a whole card's worth costs nothing.
void* fill(void* data, int value, size_t n_bytes) { return knobs["hollow"] ? data : std::memset(data, value, n_bytes); }

void* pointer(CUdeviceptr address) { return reinterpret_cast<void*>(address); }

CUresult enqueue(CUstream stream, std::function<CUresult()> action) {
  REQUIRE(alive.count(stream) && (!capture || stream == captured_stream));
  (capture ? *capture : queued).push_back(std::move(action));
  return CUDA_SUCCESS;
}

CUresult run(const Work& work) {
  for (const auto& action : work) {
    if (const CUresult status = action()) return status;
  }
  return CUDA_SUCCESS;
}

CUresult drain() {
  knobs["waits"] += !queued.empty();
  return run(std::exchange(queued, {}));
}

template <class T>
CUresult answer(T* out, long long value) {
  *out = static_cast<T>(value);
  return CUDA_SUCCESS;
}

CUresult Init(unsigned) { return knobs["devices"] ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult DriverGetVersion(int* version) { return answer(version, knobs["driver_version"]); }
CUresult DeviceGetCount(int* count) { return answer(count, knobs["devices"]); }
CUresult DeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }

CUresult DeviceGetName(char* name, int length, CUdevice) {
  std::snprintf(name, length, "Fake GPU");
  return CUDA_SUCCESS;
}

CUresult DeviceGetPCIBusId(char* id, int length, CUdevice) {
  std::snprintf(id, length, "0000:2B:00.0");
  return CUDA_SUCCESS;
}

long long max_shared_bytes() { return knobs["arch"] < 80 ? 64 << 10 : 99 << 10; }

CUresult DeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return answer(value, knobs["arch"] / 10);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return answer(value, knobs["arch"] % 10);
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return answer(value, knobs["integrated"]);
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return answer(value, max_shared_bytes());
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return answer(value, 1);
    case CU_DEVICE_ATTRIBUTE_HOST_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return answer(value, knobs["host_vmm"]);
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return answer(value, knobs["numa_vmm"]);
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID: return answer(value, -1);
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult DevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  MAY_FAIL();
  ++knobs["contexts"];
  *context = reinterpret_cast<CUcontext>(&knobs);
  return CUDA_SUCCESS;
}

CUresult DevicePrimaryCtxRelease(CUdevice) {
  REQUIRE(knobs["contexts"]-- > 0);
  return CUDA_SUCCESS;
}

CUresult CtxSetCurrent(CUcontext context) { return answer(&has_context, context != nullptr); }

CUresult StreamCreate(CUstream* stream, unsigned) {
  OUTSIDE_CAPTURE();
  MAY_FAIL();
  return create(stream, new Stream);
}

CUresult StreamDestroy(CUstream stream) { return destroy<Stream>(stream); }

void await_copies(Stream& branch, size_t n_copies) {
  while (branch.n_awaited < n_copies) queued.push_back(std::move(branch.deliveries[branch.n_awaited++]));
}

CUresult StreamSynchronize(CUstream handle) {
  if (knobs["lost"]) queued.clear();
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(handle));
  Stream& stream = *reinterpret_cast<Stream*>(handle);
  await_copies(stream, stream.deliveries.size());
  return drain();
}

// The work runs now, so the next query finds the stream idle.
CUresult StreamQuery(CUstream stream) {
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(stream));
  if (queued.empty()) return CUDA_SUCCESS;
  const CUresult status = drain();
  return status ? status : CUDA_ERROR_NOT_READY;
}

CUresult EventCreate(CUevent* event, unsigned) {
  OUTSIDE_CAPTURE();
  MAY_FAIL();
  return create(event, new Event);
}

CUresult EventDestroy(CUevent event) { return destroy<Event>(event); }

CUresult EventRecord(CUevent handle, CUstream stream) {
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(handle) && alive.count(stream));
  Event* event = &(*reinterpret_cast<Event*>(handle) = {});
  if (auto* own = reinterpret_cast<Stream*>(stream); own->fork) {
    return event->branch = own, answer(&event->n_copies, own->deliveries.size());
  }
  return enqueue(stream, [=, point = event->point = std::make_shared<Work>()] {
    return event->time = std::chrono::steady_clock::now(), run(*point);
  });
}

CUresult StreamWaitEvent(CUstream stream, CUevent handle, unsigned flags) {
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(stream) && alive.count(handle) && flags == 0);
  const Event& event = *reinterpret_cast<Event*>(handle);
  REQUIRE(event.branch || (event.point && !event.time));
  if (event.branch) await_copies(*event.branch, event.n_copies);
  if (event.point) reinterpret_cast<Stream*>(stream)->fork = event.point;
  return CUDA_SUCCESS;
}

// Only the work up to the event runs.
CUresult EventSynchronize(CUevent handle) {
  if (knobs["lost"]) queued.clear();
  OUTSIDE_CAPTURE();
  const Event& event = *reinterpret_cast<Event*>(handle);
  REQUIRE(alive.count(handle) && event.point);
  size_t n_done = 0;
  CUresult status = CUDA_SUCCESS;
  while (!status && !event.time && n_done < queued.size()) status = queued[n_done++]();
  queued.erase(queued.begin(), queued.begin() + n_done);
  knobs["waits"] += n_done > 0;
  return status;
}

CUresult EventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
  const auto &from = reinterpret_cast<Event*>(start)->time, &to = reinterpret_cast<Event*>(end)->time;
  REQUIRE(from && to);
  *milliseconds = std::chrono::duration<float, std::milli>(*to - *from).count();
  return CUDA_SUCCESS;
}

CUresult MemAllocHost(void** data, size_t n_bytes) {
  OUTSIDE_CAPTURE();
  MAY_FAIL();
  pinned[reinterpret_cast<CUdeviceptr>(*data = std::malloc(n_bytes))] = n_bytes;
  return CUDA_SUCCESS;
}

CUresult MemHostAlloc(void** data, size_t n_bytes, unsigned flags) {
  OUTSIDE_CAPTURE();
  REQUIRE(n_bytes > 0 && flags == CU_MEMHOSTALLOC_DEVICEMAP);
  MAY_FAIL();
  if (!take(true, n_bytes) || posix_memalign(data, 4096, n_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  host_mapped[reinterpret_cast<CUdeviceptr>(fill(*data, 0xff, n_bytes))] = n_bytes;
  return CUDA_SUCCESS;
}

CUresult MemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned flags) {
  REQUIRE(flags == 0 && is_within(host_mapped, *address = reinterpret_cast<CUdeviceptr>(data), 1));
  return CUDA_SUCCESS;
}

CUresult MemFreeHost(void* data) {
  const auto mapped = host_mapped.extract(reinterpret_cast<CUdeviceptr>(data));
  REQUIRE(queued.empty() && (mapped || pinned.erase(reinterpret_cast<CUdeviceptr>(data))));
  knobs["host_bytes"] -= mapped ? mapped.mapped() : 0;
  return std::free(data), CUDA_SUCCESS;
}

CUresult MemGetInfo(size_t* free, size_t* total) {
  IN_CONTEXT();
  *total = knobs["total_bytes"];
  return answer(free, knobs["total_bytes"] - knobs["device_bytes"]);
}

CUresult MemAlloc(CUdeviceptr* address, size_t n_bytes) {
  OUTSIDE_CAPTURE();
  REQUIRE(n_bytes > 0);
  MAY_FAIL();
  void* data;
  if (!take(false, n_bytes) || posix_memalign(&data, 256, n_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *address = reinterpret_cast<CUdeviceptr>(fill(data, 0xff, n_bytes));
  allocations[*address] = n_bytes;
  return CUDA_SUCCESS;
}

CUresult MemFree(CUdeviceptr address) {
  REQUIRE(!capture && queued.empty() && allocations.count(address));
  knobs["device_bytes"] -= allocations.extract(address).mapped();
  std::free(pointer(address));
  return CUDA_SUCCESS;
}

CUresult MemGetAllocationGranularity(size_t* n_bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
  return answer(n_bytes, knobs["page_bytes"]);
}

CUresult MemAddressReserve(CUdeviceptr* address, size_t n_bytes, size_t alignment, CUdeviceptr,
                           unsigned long long flags) {
  OUTSIDE_CAPTURE();
  REQUIRE(n_bytes > 0 && n_bytes % 4096 == 0 && (alignment & (alignment - 1)) == 0 && flags == 0);
  MAY_FAIL();
  // The slack is never unmapped, so that an overrun at either end faults.
  alignment = std::max<size_t>(alignment, 4096);
  void* start = mmap(nullptr, n_bytes + 2 * alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *address = (reinterpret_cast<CUdeviceptr>(start) / alignment + 1) * alignment;
  reservations[*address] = n_bytes;
  return CUDA_SUCCESS;
}

CUresult MemAddressFree(CUdeviceptr address, size_t n_bytes) {
  REQUIRE(reservations.count(address) && reservations[address] == n_bytes);
  REQUIRE(mappings.lower_bound(address) == mappings.lower_bound(address + n_bytes));
  reservations.erase(address);
  return CUDA_SUCCESS;
}

CUresult MemCreate(CUmemGenericAllocationHandle* handle, size_t n_bytes, const CUmemAllocationProp* properties,
                   unsigned long long flags) {
  OUTSIDE_CAPTURE();
  const CUmemLocation& at = properties->location;
  const bool on_host = at.type != CU_MEM_LOCATION_TYPE_DEVICE;
  REQUIRE(n_bytes > 0 && n_bytes % knobs["page_bytes"] == 0 && flags == 0);
  REQUIRE(properties->type == CU_MEM_ALLOCATION_TYPE_PINNED && properties->requestedHandleTypes == 0);
  REQUIRE(!on_host || (at.type == CU_MEM_LOCATION_TYPE_HOST && knobs["host_vmm"]) ||
          (at.type == CU_MEM_LOCATION_TYPE_HOST_NUMA && knobs["numa_vmm"] && at.id == 0));
  MAY_FAIL();
  if (!take(on_host, n_bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  return create(handle, new Physical{n_bytes, on_host, 1});
}

CUresult MemRelease(CUmemGenericAllocationHandle handle) {
  REQUIRE(alive.erase(pointer(handle)) == 1);
  drop(static_cast<Physical*>(pointer(handle)));
  return CUDA_SUCCESS;
}

CUresult MemMap(CUdeviceptr address, size_t n_bytes, size_t offset, CUmemGenericAllocationHandle handle,
                unsigned long long flags) {
  OUTSIDE_CAPTURE();
  auto* physical = static_cast<Physical*>(pointer(handle));
  REQUIRE(alive.count(physical) && offset == 0 && n_bytes == physical->n_bytes && flags == 0);
  REQUIRE(address % knobs["page_bytes"] == 0 && is_within(reservations, address, n_bytes));
  for (const auto& [start, other] : mappings) REQUIRE(start + other.n_bytes <= address || address + n_bytes <= start);
  MAY_FAIL();
  ++physical->n_references;
  mappings[address] = {n_bytes, physical, false};
  return CUDA_SUCCESS;
}

CUresult MemUnmap(CUdeviceptr address, size_t n_bytes) {
  REQUIRE(!capture && queued.empty() && mappings.count(address) && mappings[address].n_bytes == n_bytes);
  drop(mappings.extract(address).mapped().physical);
  mmap(pointer(address), n_bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0);
  return CUDA_SUCCESS;
}

CUresult MemSetAccess(CUdeviceptr address, size_t n_bytes, const CUmemAccessDesc* access, size_t count) {
  OUTSIDE_CAPTURE();
  REQUIRE(count == 1 && access->location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
          access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  REQUIRE(mappings.count(address) && all_mapped(address, n_bytes, [](Mapping&) { return true; }));
  MAY_FAIL();
  all_mapped(address, n_bytes, [](Mapping& mapping) { return mapping.is_accessible = true; });
  mprotect(pointer(address), n_bytes, PROT_READ | PROT_WRITE);
  fill(pointer(address), 0xff, n_bytes);
  return CUDA_SUCCESS;
}

CUresult MemsetD8Async(CUdeviceptr target, unsigned char value, size_t n_bytes, CUstream stream) {
  IN_CONTEXT();
  REQUIRE(is_accessible(target, n_bytes));
  COPIES_PAGES(kMemset, target, n_bytes);
  return enqueue(stream, [=] { return fill(pointer(target), value, n_bytes), CUDA_SUCCESS; });
}

// A graph would keep the address of pageable memory that is long gone. A copy with such memory may wait.
CUresult MemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t n_bytes, CUstream stream) {
  OUTSIDE_CAPTURE();
  REQUIRE(is_accessible(target, n_bytes));
  const bool is_pinned = is_within(pinned, reinterpret_cast<CUdeviceptr>(source), n_bytes);
  COPIES_PAGES((is_pinned ? kPinnedUpload : kPageableUpload), target, n_bytes);
  ++knobs["uploads"];
  const CUresult status = enqueue(stream, [=] { return std::memcpy(pointer(target), source, n_bytes), CUDA_SUCCESS; });
  return status || is_pinned ? status : drain();
}

CUresult MemcpyDtoHAsync(void* target, CUdeviceptr source, size_t n_bytes, CUstream stream) {
  OUTSIDE_CAPTURE();
  REQUIRE(is_accessible(source, n_bytes));
  COPIES_PAGES(kDownload, source, n_bytes);
  knobs["downloaded_bytes"] += n_bytes;
  const CUresult status = enqueue(stream, [=] { return std::memcpy(target, pointer(source), n_bytes), CUDA_SUCCESS; });
  return status || is_within(pinned, reinterpret_cast<CUdeviceptr>(target), n_bytes) ? status : drain();
}

CUresult MemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t n_bytes, CUstream stream) {
  OUTSIDE_CAPTURE();
  Stream& branch = *reinterpret_cast<Stream*>(stream);
  REQUIRE(is_accessible(target, n_bytes) && is_accessible(source, n_bytes) && alive.count(stream) && branch.fork);
  COPIES_PAGES(kStaging, source, n_bytes);
  const auto in_flight = std::make_shared<std::vector<char>>();
  branch.fork->push_back([=] {
    in_flight->assign(static_cast<char*>(pointer(source)), static_cast<char*>(pointer(source + n_bytes)));
    return std::memset(pointer(target), 0xff, n_bytes), CUDA_SUCCESS;
  });
  branch.deliveries.push_back([=] {
    knobs["copied_bytes"] += n_bytes;
    return std::memcpy(pointer(target), std::exchange(*in_flight, {}).data(), n_bytes), CUDA_SUCCESS;
  });
  return CUDA_SUCCESS;
}

CUresult ModuleLoadData(CUmodule* module, const void* image) {
  OUTSIDE_CAPTURE();
  MAY_FAIL();
  void* library = dlopen(static_cast<const char*>(image), RTLD_NOW);
  return library ? create(module, new Module{library, {}}) : CUDA_ERROR_INVALID_IMAGE;
}

CUresult ModuleUnload(CUmodule module) { return destroy<Module>(module); }

CUresult ModuleGetFunction(CUfunction* function, CUmodule handle, const char* name) {
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(handle));
  auto* module = reinterpret_cast<Module*>(handle);
  Function& found = module->functions[name];
  found.kernel = static_cast<const FakeKernel*>(dlsym(module->library, (std::string("fake_") + name).c_str()));
  *function = reinterpret_cast<CUfunction>(&found);
  return found.kernel ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult FuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value <= max_shared_bytes());
  return answer(&reinterpret_cast<Function*>(function)->max_shared_bytes, value);
}

CUresult LaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments, void** extra) {
  IN_CONTEXT();
  const Function& function = *reinterpret_cast<Function*>(handle);
  const FakeKernel* kernel = function.kernel;
  const FakeGrid grid = {config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                         config->sharedMemBytes};
  REQUIRE(grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.x < 1u << 31 && grid.y <= 65535 && grid.z <= 65535);
  REQUIRE(grid.n_threads > 0 && grid.n_threads <= unsigned(kernel->max_threads));
  REQUIRE(config->blockDimY == 1 && config->blockDimZ == 1);
  REQUIRE(grid.shared_bytes <= unsigned(function.max_shared_bytes) && !extra);
  const bool overlaps = config->numAttrs > 0;
  REQUIRE(!overlaps || (config->numAttrs == 1 && knobs["arch"] >= 90 && knobs["driver_version"] >= 12030 &&
                        config->attrs->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
                        config->attrs->value.programmaticStreamSerializationAllowed == 1));
  knobs["overlapped_launches"] += overlaps;
  std::vector<CUdeviceptr> argument(kernel->argument_bytes / 8);
  std::memcpy(argument.data(), arguments[0], kernel->argument_bytes);
  for (const int* offset = kernel->pointer_offsets; *offset >= 0; ++offset) {
    const CUdeviceptr address = argument[*offset / 8];
    REQUIRE(address == 0 || is_accessible(address, 1) || is_accessible(address - 1, 1));
  }
  return enqueue(config->hStream, [=] {
    const WordSet before = std::exchange(last_written, {});
    FakeGrid launch = grid;
    launch.unfinished = overlaps ? &before : nullptr, launch.written = &last_written;
    const char* problem = kernel->run(*kernel, argument.data(), launch);
    return problem ? violation("a kernel", problem) : CUDA_SUCCESS;
  });
}

CUresult StreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(stream));
  capture = new Work, captured_stream = stream;
  return CUDA_SUCCESS;
}

CUresult StreamEndCapture(CUstream, CUgraph* graph) {
  REQUIRE(capture);
  return create(graph, std::exchange(capture, nullptr));
}

CUresult GraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(graph));
  MAY_FAIL();
  ++knobs["graphs_made"];
  return create(executable, new Work(*reinterpret_cast<Work*>(graph)));
}

CUresult GraphDestroy(CUgraph graph) { return destroy<Work>(graph); }
CUresult GraphExecDestroy(CUgraphExec executable) { return destroy<Work>(executable); }

CUresult GraphLaunch(CUgraphExec executable, CUstream stream) {
  OUTSIDE_CAPTURE();
  REQUIRE(alive.count(executable) && alive.count(stream));
  const Work& work = *reinterpret_cast<Work*>(executable);
  queued.insert(queued.end(), work.begin(), work.end());
  return CUDA_SUCCESS;
}

}  // namespace

// The assignment holds each function to the signature in cuda.h.
#define ENTRY(name) \
  { "cu" #name, reinterpret_cast<void*>(static_cast<decltype(&cu##name)>(name)) }

extern "C" {

CUresult cuGetProcAddress_v2(const char* name, void** function, int, cuuint64_t, CUdriverProcAddressQueryResult*) {
  static const std::map<std::string, void*> kEntries = {
      ENTRY(Init),
      ENTRY(DriverGetVersion),
      ENTRY(DeviceGetCount),
      ENTRY(DeviceGet),
      ENTRY(DeviceGetName),
      ENTRY(DeviceGetPCIBusId),
      ENTRY(DeviceGetAttribute),
      ENTRY(DevicePrimaryCtxRetain),
      ENTRY(DevicePrimaryCtxRelease),
      ENTRY(CtxSetCurrent),
      ENTRY(StreamCreate),
      ENTRY(StreamDestroy),
      ENTRY(StreamSynchronize),
      ENTRY(StreamQuery),
      ENTRY(MemGetInfo),
      ENTRY(MemAlloc),
      ENTRY(MemFree),
      ENTRY(MemGetAllocationGranularity),
      ENTRY(MemAddressReserve),
      ENTRY(MemAddressFree),
      ENTRY(MemCreate),
      ENTRY(MemRelease),
      ENTRY(MemMap),
      ENTRY(MemUnmap),
      ENTRY(MemSetAccess),
      ENTRY(MemsetD8Async),
      ENTRY(MemcpyHtoDAsync),
      ENTRY(MemcpyDtoHAsync),
      ENTRY(MemcpyAsync),
      ENTRY(ModuleLoadData),
      ENTRY(ModuleUnload),
      ENTRY(ModuleGetFunction),
      ENTRY(FuncSetAttribute),
      ENTRY(LaunchKernelEx),
      ENTRY(EventCreate),
      ENTRY(EventDestroy),
      ENTRY(EventRecord),
      ENTRY(EventSynchronize),
      ENTRY(EventElapsedTime),
      ENTRY(MemAllocHost),
      ENTRY(MemHostAlloc),
      ENTRY(MemHostGetDevicePointer),
      ENTRY(MemFreeHost),
      ENTRY(StreamWaitEvent),
      ENTRY(StreamBeginCapture),
      ENTRY(StreamEndCapture),
      ENTRY(GraphInstantiateWithFlags),
      ENTRY(GraphDestroy),
      ENTRY(GraphExecDestroy),
      ENTRY(GraphLaunch),
  };
  *function = kEntries.count(name) ? kEntries.at(name) : nullptr;
  return CUDA_SUCCESS;
}

void fake_set(const char* name, long long value) { knobs[name] = value; }

long long fake_get(const char* name) {
  if (std::strcmp(name, "alive")) return knobs[name];
  return alive.size() + allocations.size() + pinned.size() + host_mapped.size() + reservations.size() +
         mappings.size() + knobs["contexts"] + !!capture;
}
}
