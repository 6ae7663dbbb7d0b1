// What the stand-in libraries share: streams as graphs of work, and each thread's state.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

struct Counts { size_t launches, graphs, graph_nodes, operators, waits, bytes_sent, bytes_received; };

// A GPU's context.
struct Context { const char *name; int major, minor; mutable size_t used = 0; };

extern thread_local const Context *current;

// Whether the current one has been taken away.
bool is_lost();

// Work, and what it must follow.
struct Node {
    std::function<void()> work;
    std::vector<std::shared_ptr<Node>> after;
    // Of the last run that reached it, if it is in a graph.
    size_t run = 0;
    bool recorded = false;
};

struct Capture { size_t nodes = 0; };

struct Stream {
    std::vector<std::shared_ptr<Node>> tails;
    std::shared_ptr<Capture> capture;
    bool began_capture = false;
    const Context *context = current;
};

enum { SUCCESS, INVALID_VALUE, OUT_OF_MEMORY, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_FOUND = 500,
       ILLEGAL_ADDRESS = 700, CAPTURE_UNSUPPORTED = 900, CAPTURE_INVALIDATED, CAPTURE_UNMATCHED = 903, CAPTURE_UNJOINED, CAPTURE_ISOLATION };

// Each entry point starts with it. One thread runs kernels at a time.
#define ENTER                                  \
    const std::lock_guard entered(emulator);   \
    if (!current) return INVALID_CONTEXT;      \
    if (is_lost()) return ILLEGAL_ADDRESS

extern std::mutex emulator;
extern thread_local Counts counts;

// Queues `work`. On the default stream it runs at once, as libtorch's own work does on a CPU.
int submit(Stream *stream, std::function<void()> work);
bool is_capturing(const Stream *stream);
