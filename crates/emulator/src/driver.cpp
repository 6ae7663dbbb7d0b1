// The driver's calls that Troupe makes. A GPU's memory is the host's.

#include <dlfcn.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <map>
#include <string>
#include <utility>

#include "queue.h"

std::mutex emulator;
thread_local const Context *current;
thread_local Counts counts;

namespace {

const std::vector<Context> GPUS = [] {
    const Context kinds[] = {{"Emulated A100", 8, 0}, {"Emulated T4", 7, 5}, {"Emulated V100", 7, 0}};
    std::vector<Context> gpus;
    for (const char *kind = getenv("EMULATED_GPUS") ?: "012"; *kind; kind++) gpus.push_back(kinds[*kind - '0']);
    return gpus;
}();
constexpr size_t MEMORY = size_t{4} << 30, PAGE = 4096, POISONED = 8 << 20;
constexpr int PROCESSORS = 4;

using Ranges = std::map<char *, size_t>;
Ranges allocated, pinned;
size_t runs;
bool ruined;
thread_local std::string fault = getenv("EMULATED_FAULT") ?: "";
thread_local bool capturing;

struct Event { std::vector<std::shared_ptr<Node>> tails; std::shared_ptr<Capture> capture; };
struct Graph { std::vector<std::shared_ptr<Node>> tails; size_t nodes; };
struct Function { std::string name; int arguments; void (*run)(unsigned, unsigned, unsigned, const uint64_t *); const Context *context = current; };
struct Module { void *library; std::map<std::string, Function> functions; };

// Runs `nodes` after what they follow, and nothing else. Branches take turns to go first, so that a missing
// dependency shows. Gives how many had work.
size_t visit(const std::vector<std::shared_ptr<Node>> &nodes, size_t run, bool execute) {
    size_t count = 0;
    for (size_t i = 0; i < nodes.size(); i++) {
        Node &node = *nodes[run % 2 ? i : nodes.size() - 1 - i];
        if (std::exchange(node.run, run) == run) continue;
        count += visit(node.after, run, execute) + bool(node.work);
        if (execute && node.work) node.work();
        if (!node.recorded) node = {.run = run};
    }
    return count;
}

bool within(const Ranges &ranges, const void *start, size_t bytes) {
    auto found = ranges.upper_bound((char *)start);
    return found != ranges.begin() && (--found, (char *)start + bytes <= found->first + found->second);
}

size_t mapped(size_t bytes) { return (bytes + PAGE - 1) / PAGE * PAGE; }

// It ends at a page that cannot be touched.
int allocate(Ranges &ranges, char **out, size_t bytes) {
    if (capturing) return CAPTURE_UNSUPPORTED;
    if (bytes == 0) return INVALID_VALUE;
    char *start = (char *)mmap(nullptr, mapped(bytes) + PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return OUT_OF_MEMORY;
    mprotect(start + mapped(bytes), PAGE, PROT_NONE);
    *out = start + (mapped(bytes) - bytes) / 16 * 16;
    memset(*out, 0xff, std::min(bytes, POISONED));
    ranges[*out] = bytes;
    return SUCCESS;
}

int release(Ranges &ranges, char *address) {
    if (capturing) return CAPTURE_UNSUPPORTED;
    const auto range = ranges.extract(address);
    if (!range) return INVALID_VALUE;
    return munmap(address - (uintptr_t)address % PAGE, mapped(range.mapped()) + PAGE);
}

// From memory that is not page-locked, the real one may block.
int copy(void *to, const void *from, size_t bytes, Stream *stream, const void *host, const void *device) {
    if (!within(pinned, host, bytes) || !within(allocated, device, bytes)) return INVALID_VALUE;
    return submit(stream, [=] { memcpy(to, from, bytes); });
}

}  // namespace

bool is_lost() {
    static const char *const folder = getenv("EMULATED_LOST");
    return folder && std::filesystem::exists(folder + ("/" + std::to_string(current - GPUS.data())));
}

bool is_capturing(const Stream *stream) { return stream && stream->capture; }

int submit(Stream *stream, std::function<void()> work) {
    if (!stream) return work(), SUCCESS;
    if (stream->context != current) return INVALID_CONTEXT;
    stream->tails = {std::make_shared<Node>(Node{work, stream->tails, 0, is_capturing(stream)})};
    if (stream->capture) stream->capture->nodes++;
    return SUCCESS;
}

extern "C" {

Counts *emulated_counts() { return &counts; }
void emulated_fault(const char *kernel) { fault = kernel; }

int cuInit(unsigned) {
    static const bool done [[maybe_unused]] = [] {
        if (!dlopen("libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD)) return false;
        using Start = void (*)(Counts *(*)(), bool (*)());
        ((Start)dlsym(dlopen(FOLDER "/libattention.so", RTLD_NOW), "start"))([] { return &counts; }, [] { return current->major >= 8; });
        return true;
    }();
    return SUCCESS;
}

int cuDeviceGetCount(int *count) { return *count = std::size(GPUS), SUCCESS; }
int cuDeviceGet(int *device, int index) { return *device = index, unsigned(index) < std::size(GPUS) ? SUCCESS : INVALID_DEVICE; }
int cuDeviceGetName(char *name, int length, int device) { return snprintf(name, length, "%s", GPUS[device].name), SUCCESS; }
int cuDevicePrimaryCtxRetain(const Context **context, int device) { return *context = &GPUS[device], SUCCESS; }
int cuCtxSetCurrent(const Context *context) { return current = context, SUCCESS; }

int cuCtxSynchronize() { ENTER; return ruined ? ILLEGAL_ADDRESS : SUCCESS; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 16 ? PROCESSORS : attribute == 75 ? GPUS[device].major : attribute == 76 ? GPUS[device].minor : -1;
    return *value < 0 ? INVALID_VALUE : SUCCESS;
}

int cuMemGetInfo_v2(size_t *free, size_t *total) { ENTER; return *free = MEMORY - current->used, *total = MEMORY, SUCCESS; }
int cuMemAllocHost_v2(char **out, size_t bytes) { ENTER; return allocate(pinned, out, bytes); }
int cuMemFreeHost(char *address) { ENTER; return release(pinned, address); }

int cuMemAlloc_v2(char **out, size_t bytes) {
    ENTER;
    const int status = current->used + bytes > MEMORY ? OUT_OF_MEMORY : allocate(allocated, out, bytes);
    return current->used += status ? 0 : bytes, status;
}

int cuMemFree_v2(char *address) {
    ENTER;
    // It waits for all the GPU's work.
    counts.waits++, current->used -= allocated.contains(address) ? allocated[address] : 0;
    return release(allocated, address);
}

int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    ENTER;
    return counts.bytes_sent += bytes, copy(to, from, bytes, stream, from, to);
}

int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, Stream *stream) {
    ENTER;
    return counts.bytes_received += bytes, copy(to, from, bytes, stream, to, from);
}

int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, Stream *stream) {
    ENTER;
    counts.launches += !is_capturing(stream);
    return within(allocated, to, bytes) ? submit(stream, [=] { memset(to, value, bytes); }) : INVALID_VALUE;
}

// Only the non-blocking kind, since no other's ties to the default stream are modelled.
int cuStreamCreate(Stream **stream, unsigned flags) { ENTER; return *stream = new Stream, flags == 1 ? SUCCESS : INVALID_VALUE; }
int cuStreamDestroy_v2(Stream *stream) { ENTER; return delete stream, SUCCESS; }

int cuStreamSynchronize(Stream *stream) {
    ENTER;
    if (is_capturing(stream)) return CAPTURE_UNSUPPORTED;
    if (stream) visit(stream->tails, ++runs, true);
    return counts.waits++, SUCCESS;
}

int cuEventCreate(Event **event, unsigned) { ENTER; return *event = new Event, SUCCESS; }
int cuEventDestroy_v2(Event *event) { ENTER; return delete event, SUCCESS; }
int cuEventRecord(Event *event, Stream *stream) { ENTER; return *event = stream ? Event{stream->tails, stream->capture} : Event{}, SUCCESS; }

// A stream that follows one being captured joins its capture, until that ends.
thread_local std::vector<std::pair<Stream *, std::vector<std::shared_ptr<Node>>>> captured;

static void enter_capture(Stream *stream, std::shared_ptr<Capture> capture) {
    captured.emplace_back(stream, std::exchange(stream->tails, {})), stream->capture = capture;
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER;
    if (!stream || flags) return INVALID_VALUE;
    if (stream->capture && stream->capture != event->capture) return CAPTURE_ISOLATION;
    if (event->capture && !stream->capture) enter_capture(stream, event->capture);
    stream->tails.insert(stream->tails.end(), event->tails.begin(), event->tails.end());
    return SUCCESS;
}

int cuStreamBeginCapture_v2(Stream *stream, int) {
    ENTER;
    if (!stream || capturing) return CAPTURE_UNSUPPORTED;
    enter_capture(stream, std::make_shared<Capture>());
    return capturing = stream->began_capture = true, SUCCESS;
}

int cuStreamEndCapture(Stream *stream, Graph **graph) {
    ENTER;
    if (!stream || !capturing || !std::exchange(stream->began_capture, false)) return CAPTURE_UNMATCHED;
    const Graph made = {stream->tails, stream->capture->nodes};
    for (auto &[member, tails] : std::exchange(captured, {})) member->tails = tails, member->capture = nullptr;
    capturing = false;
    if (fault == "recording") return *graph = nullptr, CAPTURE_INVALIDATED;
    if (visit(made.tails, ++runs, false) != made.nodes) return *graph = nullptr, CAPTURE_UNJOINED;
    return *graph = new Graph(made), SUCCESS;
}

int cuGraphInstantiateWithFlags(Graph **made, Graph *graph, unsigned long long) { ENTER; return *made = new Graph(*graph), SUCCESS; }
int cuGraphDestroy(Graph *graph) { ENTER; return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph *graph) { ENTER; return delete graph, SUCCESS; }

int cuGraphLaunch(Graph *graph, Stream *stream) {
    ENTER;
    counts.graphs++, counts.graph_nodes += graph->nodes;
    // With the wait that runs it that makes three, so launches alternate between odd and even.
    return submit(stream, [tails = graph->tails] { visit(tails, runs += 2, true); });
}

// An image is the path of what nvrtc.cpp built.
int cuModuleLoadData(Module **module, const char *image) {
    ENTER;
    *module = new Module{dlopen(image, RTLD_NOW), {}};
    return (*module)->library ? SUCCESS : INVALID_VALUE;
}

int cuModuleUnload(Module *module) { ENTER; return delete module, SUCCESS; }

int cuModuleGetFunction(Function **function, Module *module, const char *name) {
    ENTER;
    const auto find = [&](std::string prefix) { return dlsym(module->library, (prefix + name).c_str()); };
    if (!find("launch_")) return NOT_FOUND;
    *function = &(module->functions[name] = {name, *(int *)find("arguments_"), (decltype(Function::run))find("launch_")});
    return SUCCESS;
}

int cuLaunchKernel(Function *function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared, Stream *stream, uint64_t **arguments, void **extra) {
    ENTER;
    std::vector<uint64_t> words;
    while (*arguments) words.push_back(**arguments++);
    const bool fits = x - 1 < INT32_MAX && y - 1 < 65535 && threads - 1 < 1024;
    const bool modelled = z * threads_y * threads_z == 1 && threads % 32 == 0 && !shared && !extra;
    if (function->context != current) return INVALID_CONTEXT;
    if (!fits || !modelled || int(words.size()) != function->arguments) return INVALID_VALUE;
    counts.launches += !is_capturing(stream);
    if (function->name == fault) return SUCCESS;
    if ((ruined = fault == "context")) return ILLEGAL_ADDRESS;
    return submit(stream, [=, run = function->run] { run(x, y, threads, words.data()); });
}

}
