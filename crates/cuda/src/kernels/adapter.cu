// The adapter's two products in the sampler, and its packed form.

// Up to 16 consecutive tokens with one version of the adapter. The grid's columns are tiles, of which some may be empty.
struct Tile { int first, count; const h16 *adapter; };

// scale · in · Aᵀ. The grid's rows have 16 of A's each, and warps share out the inputs.
extern "C" __global__ void __launch_bounds__(512)
adapt_down(h16 *out, const h16 *in, const Tile *tiles, i64 offset, i64 inputs, real scale) {
    __shared__ float sums[16][16 * 16];
    const Tile tile = tiles[blockIdx.x];
    if (tile.count == 0) return;
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const h16 *x[2], *a[2];
    EACH(i, 2) {
        x[i] = in + (tile.first + min(g + 8 * i, tile.count - 1)) * inputs;
        a[i] = tile.adapter + offset + (blockIdx.y * 16 + g + 8 * i) * inputs;
    }
    float c[2][4] = {};
    for (int first = 128 * warp; first < (int)inputs; first += 128 * warps) {
        // Few warps run, so each has 16 loads on their way at once.
        uint4 rows[4][4];
        EACH(step, 4) EACH(i, 4) {
            const int k = first + 32 * step + 8 * t;
            rows[step][i] = k < inputs ? *(const uint4 *)((i < 2 ? x : a)[i % 2] + k) : uint4{};
        }
        EACH(step, 4) EACH(j, 2) mma32(c[j], rows[step][0], rows[step][1], rows[step][2 + j]);
    }
    EACH(j, 2) EACH(i, 4) sums[warp][(g + i / 2 * 8) * 16 + j * 8 + 2 * t + i % 2] = c[j][i];
    __syncthreads();
    for (int cell = threadIdx.x; cell < tile.count * 16; cell += blockDim.x) {
        float sum = 0;
        for (int w = 0; w < warps; w++) sum += sums[w][cell];
        out[((i64)(tile.first + cell / 16) * gridDim.y + blockIdx.y) * 16 + cell % 16] = narrow(scale * sum);
    }
}

// in · Bᵀ. Each warp has 32 outputs.
extern "C" __global__ void adapt_up(h16 *out, const h16 *in, const Tile *tiles, i64 offset, i64 ranks, i64 outputs) {
    const Tile tile = tiles[blockIdx.x];
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, first = blockIdx.y * blockDim.x + threadIdx.x / 32 * 32;
    if (tile.count == 0 || first >= outputs) return;
    float c[4][4] = {};
    for (int k = 4 * t; k < ranks; k += 16) {
        const auto part = [&](const h16 *rows, int row) { return *(const uint2 *)(rows + row * ranks + k); };
        const uint2 upper = part(in, tile.first + min(g, tile.count - 1));
        const uint2 lower = part(in, tile.first + min(g + 8, tile.count - 1));
        EACH(j, 4) {
            const uint2 b = part(tile.adapter + offset, min(first + interleaved(g, j), (int)outputs - 1));
            mma(c[j], {upper.x, lower.x, b.x}, {upper.y, lower.y, b.y});
        }
    }
    EACH(half, 2) if (g + 8 * half < tile.count && first + 8 * t < outputs) {
        Eight x;
        EACH(i, 8) x.at[i] = c[i / 2][half * 2 + i % 2];
        store(out + (tile.first + g + 8 * half) * outputs + first + 8 * t, x);
    }
}

// One of the adapter's matrices: where it starts in the flat vector and in the packed one, and its rows' distance there.
struct Piece { i64 flat, packed, count, columns, stride; };

// The grid's rows are pieces.
#define EACH_OF_PIECE(from, to)                                                                             \
    const Piece piece = pieces[blockIdx.y];                                                                 \
    for (u32 i = thread_index(), columns = piece.columns; i < piece.count; i += gridDim.x * blockDim.x)     \
        if (const i64 from = piece.flat + i, to = piece.packed + i / columns * piece.stride + i % columns; true)

// The flat vector is `floats`, or else `bfloats`.
extern "C" __global__ void pack_adapter(h16 *packed, const float *floats, const h16 *bfloats, const Piece *pieces) {
    EACH_OF_PIECE(flat, at) packed[at] = narrow(floats ? floats[flat] : __uint_as_float((u32)bfloats[flat] << 16));
}

extern "C" __global__ void unpack_gradient(float *gradient, const float *packed, const Piece *pieces) {
    EACH_OF_PIECE(flat, at) gradient[flat] = packed[at];
}
