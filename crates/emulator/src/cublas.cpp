// cublasGemmEx on 16-bit matrices, in columns, as its manual defines it.

#include <algorithm>
#include <bit>
#include <cstdint>

#include "queue.h"

namespace {

enum { NOT_INITIALIZED = 1, BLAS_INVALID_VALUE = 7, NOT_SUPPORTED = 15 };
enum { FLOAT = 0, HALF = 2, BFLOAT = 14, COMPUTE_32F = 68 };

struct Handle { const Context *context; Stream *stream = nullptr; bool has_workspace = false; };

float read(const void *values, int type, size_t at) {
    if (type == FLOAT) return ((const float *)values)[at];
    return type == HALF ? (float)((const _Float16 *)values)[at] : std::bit_cast<float>((uint32_t)((const uint16_t *)values)[at] << 16);
}

void write(void *values, int type, size_t at, float x) {
    const uint32_t bits = std::bit_cast<uint32_t>(x);
    if (type == FLOAT) ((float *)values)[at] = x;
    else if (type == HALF) ((_Float16 *)values)[at] = x;
    else ((uint16_t *)values)[at] = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Lines of `k` terms each, in float32. Term l of line i is at i · across + l · along.
void widen(float *out, const void *values, int type, size_t first, size_t lines, size_t k, size_t across, size_t along) {
    for (size_t i = first; i < first + lines; i++, out += k) {
        const uint16_t *line = (const uint16_t *)values + i * across;
        if (type == BFLOAT && along == 1) {
#pragma omp simd
            for (size_t l = 0; l < k; l++) out[l] = std::bit_cast<float>((uint32_t)line[l] << 16);
        } else {
            for (size_t l = 0; l < k; l++) out[l] = read(line, type, l * along);
        }
    }
}

// Four lines against four.
void tile(float (&sums)[16], const float *a, const float *b, size_t k) {
    using Lanes = float __attribute__((vector_size(32), aligned(4)));
    Lanes wide[16] = {};
    size_t l = 0;
    for (; l + 8 <= k; l += 8)
#pragma GCC unroll 16
        for (int cell = 0; cell < 16; cell++) wide[cell] += *(Lanes *)&a[cell / 4 * k + l] * *(Lanes *)&b[cell % 4 * k + l];
    for (int cell = 0; cell < 16; cell++) {
        sums[cell] = 0;
        for (int lane = 0; lane < 8; lane++) sums[cell] += wide[cell][lane];
        for (size_t rest = l; rest < k; rest++) sums[cell] += a[cell / 4 * k + rest] * b[cell % 4 * k + rest];
    }
}

}  // namespace

extern "C" {

int cublasCreate_v2(Handle **handle) { return *handle = new Handle{current}, current ? int(SUCCESS) : NOT_INITIALIZED; }
int cublasDestroy_v2(Handle *handle) { return delete handle, SUCCESS; }
int cublasSetMathMode(Handle *, int) { return SUCCESS; }
int cublasSetStream_v2(Handle *handle, Stream *stream) { return handle->stream = stream, handle->has_workspace = false, SUCCESS; }

int cublasSetWorkspace_v2(Handle *handle, void *workspace, size_t) {
    return handle->has_workspace = true, (uintptr_t)workspace % 256 ? BLAS_INVALID_VALUE : int(SUCCESS);
}

// C (m x n) = alpha · op(A) (m x k) · op(B) (k x n) + beta · C. With a beta of 0, C need not hold numbers.
int cublasGemmEx(Handle *handle, int transposed_a, int transposed_b, int m, int n, int k, const float *alpha, const void *a,
                 int type, int lda, const void *b, int b_type, int ldb, const float *beta, void *c, int c_type, int ldc,
                 int compute, int) {
    const std::lock_guard entered(emulator);
    if (current != handle->context) return NOT_INITIALIZED;
    if (std::min({m, n, k}) < 0 || lda < std::max(1, transposed_a ? k : m) || ldb < std::max(1, transposed_b ? n : k) ||
        ldc < std::max(1, m))
        return BLAS_INVALID_VALUE;
    const bool narrow = type == HALF || (type == BFLOAT && current->major >= 8);
    if (!narrow || b_type != type || (c_type != type && c_type != FLOAT) || compute != COMPUTE_32F) return NOT_SUPPORTED;
    if (is_capturing(handle->stream) && !handle->has_workspace) return NOT_SUPPORTED;
    counts.launches += !is_capturing(handle->stream);
    return submit(handle->stream, [=, alpha = *alpha, beta = *beta] {
        constexpr int PANEL = 32;
        std::vector<float> rows(size_t(PANEL) * k), columns(size_t(n + 3) * k);
        widen(columns.data(), b, type, 0, n, k, transposed_b ? 1 : ldb, transposed_b ? ldb : 1);
        for (int first = 0; first < m; first += PANEL) {
            const int count = std::min(PANEL, m - first);
            widen(rows.data(), a, type, first, count, k, transposed_a ? lda : 1, transposed_a ? 1 : lda);
            for (int j = 0; j < n; j += 4)
                for (int i = 0; i < count; i += 4) {
                    float sums[16];
                    tile(sums, &rows[size_t(i) * k], &columns[size_t(j) * k], k);
                    for (int cell = 0; cell < 16; cell++) {
                        const size_t at = first + i + cell / 4 + size_t(j + cell % 4) * ldc;
                        if (i + cell / 4 < count && j + cell % 4 < n)
                            write(c, c_type, at, alpha * sums[cell] + (beta ? beta * read(c, c_type, at) : 0));
                    }
                }
        }
    });
}

}
