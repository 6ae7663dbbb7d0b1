// Preloaded into a test on a processor without AVX-VNNI, this carries out each of its instructions when it traps.
// QEMU does not have them. It follows Intel's manual for the VEX forms of VPDPBUSD and VPDPWSSD, and aborts on any other.
#define _GNU_SOURCE
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

typedef union {
    uint8_t u8[32];
    int8_t i8[32];
    int16_t i16[16];
    uint32_t u32[8];
} Ymm;

// Where XSAVE keeps the registers' low halves, the record of what is in use, and the high halves.
enum { LOW = 160, IN_USE = 512, HIGH = 576 };

static uint64_t general(const mcontext_t *state, int number) {
    static const int names[] = {REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI,
                                REG_R8,  REG_R9,  REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15};
    return state->gregs[names[number]];
}

static Ymm vector(const uint8_t *saved, int number) {
    Ymm value;
    memcpy(value.u8, saved + LOW + 16 * number, 16);
    memcpy(value.u8 + 16, saved + HIGH + 16 * number, 16);
    return value;
}

// The address of a memory operand. `code` starts at the ModRM byte, and is left after the instruction.
static uint64_t address(const mcontext_t *state, const uint8_t **code, int high_index, int high_base) {
    int modrm = *(*code)++, mode = modrm >> 6, base = modrm & 7, has_sib = base == 4;
    uint64_t sum = 0;
    if (has_sib) {
        int sib = *(*code)++, index = (sib >> 3 & 7) | high_index;
        base = sib & 7;
        sum = index == 4 ? 0 : general(state, index) << (sib >> 6);
    }
    int baseless = mode == 0 && base == 5;
    int32_t offset = mode == 1 ? (int8_t) * (*code)++ : 0;
    if (mode == 2 || baseless) {
        memcpy(&offset, *code, 4);
        *code += 4;
    }
    return sum + offset + (!baseless ? general(state, base | high_base) : has_sib ? 0 : (uint64_t)*code);
}

static void emulate(int signal, siginfo_t *info, void *context) {
    (void)signal, (void)info;
    mcontext_t *state = &((ucontext_t *)context)->uc_mcontext;
    const uint8_t *vex = (const uint8_t *)state->gregs[REG_RIP], *code = vex + 4;
    uint8_t *saved = (uint8_t *)state->fpregs;
    int bytes = vex[3] == 0x50, extensions = ~vex[1];
    if (vex[0] != 0xc4 || (vex[1] & 31) != 2 || (vex[2] & 0x87) != 5 || !(bytes || vex[3] == 0x52)) abort();
    if (!(saved[IN_USE] & 2)) memset(saved + LOW, 0, 256);
    if (!(saved[IN_USE] & 4)) memset(saved + HIGH, 0, 256);
    saved[IN_USE] |= 6;

    int target = (*code >> 3 & 7) | (extensions >> 4 & 8);
    Ymm sums = vector(saved, target), a = vector(saved, ~vex[2] >> 3 & 15), b;
    if (*code >> 6 == 3) {
        b = vector(saved, (*code++ & 7) | (extensions >> 2 & 8));
    } else {
        memcpy(&b, (const void *)address(state, &code, extensions >> 3 & 8, extensions >> 2 & 8), sizeof b);
    }
    for (int i = 0; bytes && i < 32; i++) sums.u32[i / 4] += a.u8[i] * b.i8[i];
    for (int i = 0; !bytes && i < 16; i++) sums.u32[i / 2] += a.i16[i] * b.i16[i];
    memcpy(saved + LOW + 16 * target, sums.u8, 16);
    memcpy(saved + HIGH + 16 * target, sums.u8 + 16, 16);
    state->gregs[REG_RIP] = (greg_t)code;
}

__attribute__((constructor)) static void install(void) {
    sigaction(SIGILL, &(struct sigaction){.sa_sigaction = emulate, .sa_flags = SA_SIGINFO}, NULL);
}
