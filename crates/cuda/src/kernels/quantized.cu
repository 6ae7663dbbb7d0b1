// Quantized weights. NF4 has two codes to a byte, the first in the high half, and a float32 scale for each 64 of a row.

// The 16 levels in registers, as four words of low bytes and four of high ones, from which `__byte_perm` picks.
struct Levels {
    u32 bytes[2][4];

    __device__ Levels() : bytes{} {
        const float levels[16] = {LEVELS};
        EACH(i, 16) EACH(high, 2) bytes[high][i / 4] |= (u32)(narrow(levels[i]) >> 8 * high & 255) << i % 4 * 8;
    }

    // The two pairs of levels that the low 16 bits of `codes` stand for.
    __device__ uint2 pairs(u32 codes) const {
        const u32 within = codes & 0x7777, side = 0x3210 | (codes & 0x8888) >> 1;
        u32 found[2];
        EACH(high, 2) {
            const u32(&table)[4] = bytes[high];
            found[high] = __byte_perm(__byte_perm(table[0], table[1], within), __byte_perm(table[2], table[3], within), side);
        }
        return {__byte_perm(found[0], found[1], 0x4051), __byte_perm(found[0], found[1], 0x6273)};
    }
};

// in · Wᵀ, with W never expanded outside registers. A thread block has 64 of W's rows (the grid's columns) and 64
// tokens. Its warps are two halves of those rows by four shares of the inputs. The weights are the tensor cores' wide
// operand, so that a few tokens cost little, and scales are applied to the sums.
extern "C" __global__ void __launch_bounds__(256)
multiply_nf4(h16 *out, const h16 *in, const uint2 *codes, const float *scales, i64 tokens, i64 outputs, i64 inputs) {
    __shared__ float sums[64][64 + 4];
    const int warp = threadIdx.x / 32, share = warp / 2, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int blocks = inputs / 64, first_token = blockIdx.y * 64, count = min(64, (int)tokens - first_token);
    const Levels levels;
    uint2 next_codes[4];
    float next_scales[4], c[8][2][4] = {};
    const auto fetch = [&](int block) {
        EACH(r, 4) {
            const int row = min((int)blockIdx.x * 64 + warp % 2 * 32 + 8 * r + g, (int)outputs - 1);
            const i64 at = (i64)row * blocks + min(block, blocks - 1);
            next_codes[r] = codes[4 * at + t], next_scales[r] = scales[at];
        }
    };
    uint4 next_inputs[2];
    const auto fetch_inputs = [&](int block, int j) {
        const h16 *row = in + (first_token + min(8 * j + g, count - 1)) * inputs + 64 * min(block, blocks - 1);
        EACH(i, 2) next_inputs[i] = ((const uint4 *)row)[2 * t + i];
    };
    fetch(share), fetch_inputs(share, 0);
    for (int block = share; block < blocks; block += 4) {
        uint4 w[4][2];
        float scale[4];
        EACH(r, 4) {
            EACH(i, 2) {
                const u32 word = i ? next_codes[r].y : next_codes[r].x;
                const uint2 low = levels.pairs(word), high = levels.pairs(word >> 16);
                w[r][i] = {low.x, low.y, high.x, high.y};
            }
            scale[r] = next_scales[r];
        }
        fetch(block + 4);
        EACH(j, 8) if (8 * j < count) {
            const uint4 both[2] = {next_inputs[0], next_inputs[1]};
            const bool last = 8 * j + 8 >= count;
            fetch_inputs(last ? block + 4 : block, last ? 0 : j + 1);
            EACH(m, 2) {
                float part[4] = {};
                EACH(i, 2) mma32(part, w[2 * m][i], w[2 * m + 1][i], both[i]);
                EACH(i, 4) c[j][m][i] += part[i] * scale[2 * m + i / 2];
            }
        }
    }
    for (int turn = 0; turn < 4; turn++) {
        if (share == turn) EACH(j, 8) EACH(m, 2) EACH(i, 4) {
            float &cell = sums[8 * j + 2 * t + i % 2][warp % 2 * 32 + 16 * m + i / 2 * 8 + g];
            cell = (turn ? cell : 0) + c[j][m][i];
        }
        __syncthreads();
    }
    for (int cell = threadIdx.x; cell < count * 64; cell += 256)
        if (const int row = blockIdx.x * 64 + cell % 64; row < outputs)
            out[(first_token + cell / 64) * outputs + row] = narrow(sums[cell / 64][cell % 64]);
}

// A thread has eight weights.
extern "C" __global__ void expand_nf4(h16 *out, const u32 *codes, const float *scales, i64 count) {
    __shared__ float table[16];
    const float levels[16] = {LEVELS};
    if (threadIdx.x == 0) EACH(i, 16) table[i] = levels[i];
    __syncthreads();
    const i64 word = thread_index();
    if (8 * word >= count) return;
    Eight x;
    EACH(i, 8) x.at[i] = table[codes[word] >> 4 * (i ^ 1) & 15] * scales[word / 8];
    store(out + 8 * word, x);
}

// From the format in which actors get the model: panels of 32 rows, in blocks of 32 columns that went through a
// Hadamard transform, each under a bfloat16 scale. A warp has one block of a panel, and a thread one of its rows.
extern "C" __global__ void expand_int8(h16 *out, const u32 *quads, const h16 *scales, i64 rows, i64 columns) {
    const i64 blocks = (columns + 31) / 32, block = thread_index() / 32, lane = threadIdx.x % 32;
    const i64 row = block / blocks * 32 + lane, first = block % blocks * 32;
    if (row >= rows) return;
    const float scale = __uint_as_float((u32)scales[block * 32 + lane] << 16);
    float x[32];
    EACH(i, 32) x[i] = ((int)(quads[(block * 8 + i / 4) * 32 + lane] >> i % 4 * 8 & 255) - 128) * scale;
    EACH(stage, 5) EACH(i, 32) if (const int other = i | 1 << stage; other != i) {
        const float low = x[i];
        x[i] = low + x[other], x[other] = low - x[other];
    }
    EACH(i, 32) if (first + i < columns) out[row * columns + first + i] = narrow(x[i]);
}
