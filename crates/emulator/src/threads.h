// CUDA C++ on one CPU thread. A thread block's threads are fibers, which yield at barriers and warp operations.

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <utility>

#define EMULATED
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(...)
#define __expf expf
#define fmaxf emulated_fmaxf

using std::max, std::min;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
static uint2 threadIdx, blockIdx, blockDim, gridDim;

static float fmaxf(float x, float y) { return x > y || y != y ? x : y; }
static float rsqrtf(float x) { return 1 / sqrtf(x); }
static float __fdividef(float x, float y) { return x / y; }
static float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
static unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
static int atomicAdd(int *to, int x) { return std::exchange(*to, *to + x); }

static unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) picked |= (((uint64_t)y << 32 | x) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}

namespace fibers {

struct Barrier { unsigned arrived, round; };
struct Fiber { jmp_buf place; bool done; Barrier *barrier; unsigned round; };
static Fiber all[1024];
static Barrier block_barrier, warp_barriers[32];
static jmp_buf scheduler;
static void (*kernel)(const uint64_t *);
static const uint64_t *arguments;

[[gnu::noinline]] static void yield() {
    if (!_setjmp(all[threadIdx.x].place)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] static void resume(Fiber &fiber) {
    if (!_setjmp(scheduler)) _longjmp(fiber.place, 1);
}

static void wait(Barrier &barrier, unsigned threads) {
    if (++barrier.arrived == threads) return void(barrier = {0, barrier.round + 1});
    all[threadIdx.x].barrier = &barrier, all[threadIdx.x].round = barrier.round;
    yield();
}

// What a warp's lanes fill before any of them reads it. Two take turns, so that one barrier is enough.
template <class Table, class Fill> static const Table &exchange(Fill fill) {
    static Table tables[32][2];
    Barrier &barrier = warp_barriers[threadIdx.x / 32];
    Table &table = tables[threadIdx.x / 32][barrier.round % 2];
    fill(table), wait(barrier, 32);
    return table;
}

[[gnu::noinline]] static void create() {
    static char stacks[1024][1 << 15];
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {stacks[threadIdx.x], 0, sizeof stacks[0]};
    makecontext(&context, [] { for (;;) yield(), kernel(arguments), all[threadIdx.x].done = true; }, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

// Each warp runs as far ahead as it can, from the first or from the last, which shows a missing barrier.
static void run_block(bool backwards) {
    for (unsigned thread = 0; thread < blockDim.x; thread++) all[thread].done = false, all[thread].barrier = nullptr;
    for (unsigned left = blockDim.x, moves = 1, moved = 0; left;) {
        if (std::exchange(moved, moves) == moves) abort();  // some thread never reaches a barrier
        for (unsigned warp = 0; warp < blockDim.x; warp += 32)
            for (unsigned before = 0, first = backwards ? blockDim.x - 32 - warp : warp; std::exchange(before, moves) != moves;)
                for (threadIdx.x = first; threadIdx.x < first + 32; threadIdx.x++) {
                    Fiber &fiber = all[threadIdx.x];
                    if (fiber.done || (fiber.barrier && fiber.barrier->round == fiber.round)) continue;
                    resume(fiber), moves++, left -= fiber.done;
                }
    }
}

static void launch(void (*bound)(const uint64_t *), unsigned x, unsigned y, unsigned threads, const uint64_t *words) {
    static unsigned created;
    for (threadIdx.x = created; threadIdx.x < threads; created = ++threadIdx.x) create();
    kernel = bound, arguments = words, gridDim = {x, y}, blockDim = {threads, 1};
    for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
        for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) run_block((blockIdx.x + blockIdx.y) % 2);
}

template <class... Parameters> constexpr int count(void (*)(Parameters...)) { return sizeof...(Parameters); }

// It compiles only if every parameter is one word.
template <class... Parameters> static void call(void (*function)(Parameters...), const uint64_t *words) {
    [&]<size_t... I>(std::index_sequence<I...>) { function(std::bit_cast<Parameters>(words[I])...); }(
        std::index_sequence_for<Parameters...>());
}

}  // namespace fibers

#define EXPORT extern "C" __attribute__((visibility("default")))
#define LAUNCHER(name, most_threads)                                                             \
    EXPORT const int arguments_##name = fibers::count(name);                                     \
    EXPORT void launch_##name(unsigned x, unsigned y, unsigned threads, const uint64_t *words) { \
        if (threads > most_threads) abort();                                                     \
        fibers::launch([](const uint64_t *words) { fibers::call(name, words); }, x, y, threads, words); \
    }

static void __syncthreads() { fibers::wait(fibers::block_barrier, blockDim.x); }

[[gnu::noinline]] static float __shfl_xor_sync(unsigned, float x, int bit) {
    const int lane = threadIdx.x % 32;
    return fibers::exchange<float[32]>([&](auto &lanes) { lanes[lane] = x; })[lane ^ bit];
}

// The source defines BF16 after this, so it is read through a function that comes last.
static bool is_bfloat();

static uint16_t narrow(float x) {
    const unsigned bits = __float_as_uint(x);
    if (!is_bfloat()) return std::bit_cast<uint16_t>((_Float16)x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float widen(uint16_t bits) {
    return is_bfloat() ? __uint_as_float((unsigned)bits << 16) : (float)std::bit_cast<_Float16>(bits);
}

// mma.sync.m16n8k16, with the fragments that the PTX manual gives: each of `halves` has A's rows g and g + 8 and B's
// column g, at terms 2t and 2t + 1 of its half of the sum.
struct Half { unsigned words[3]; };
[[gnu::noinline]] static void emulated_mma(float (&c)[4], Half first, Half second) {
    using Row = float __attribute__((vector_size(32)));
    struct Matrices { float a[16][16]; Row b[16], c[16]; };
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const Matrices &all = fibers::exchange<Matrices>([&](Matrices &m) {
#pragma GCC unroll 4
        for (int i = 0; i < 4; i++) {
            const int k = i / 2 * 8 + 2 * t + i % 2, shift = i % 2 * 16;
            const unsigned *words = (i / 2 ? second : first).words;
            m.a[g][k] = widen(words[0] >> shift), m.a[g + 8][k] = widen(words[1] >> shift), m.b[k][g] = widen(words[2] >> shift);
        }
        if (fibers::warp_barriers[threadIdx.x / 32].arrived < 31) return;
        for (int row = 0; row < 16; row++) {
            Row sum = {};
#pragma GCC unroll 16
            for (int k = 0; k < 16; k++) sum += m.a[row][k] * m.b[k];
            m.c[row] = sum;
        }
    });
#pragma GCC unroll 4
    for (int i = 0; i < 4; i++) c[i] += all.c[g + i / 2 * 8][2 * t + i % 2];
}
