// The calls of libtorch that tch does not bind. It needs the wheel's headers, and no CUDA toolkit.

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_efficient_attention_backward.h>
#include <ATen/ops/_efficient_attention_forward.h>
#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/empty.h>

#include <cstring>

using at::Tensor;

namespace {

// Causal, with a sequence's last query at its last key. Flash attention means that by `is_causal`.
constexpr int64_t CAUSAL_FROM_BOTTOM_RIGHT = 2;

// `Chains` in unbound.rs.
struct Chains {
    const Tensor *query_starts, *key_starts;
    int64_t most_queries, most_keys, window;
    double scale;
    bool flash;

    std::optional<int64_t> left() const { return window ? std::optional(window - 1) : std::nullopt; }
    std::optional<int64_t> right() const { return window ? std::optional<int64_t>(0) : std::nullopt; }
};

// Hands over the tensors that `work` gives, or else a message for the caller to free.
template <class Work> char *guarded(Tensor **out, Work work) {
    try {
        for (const Tensor &tensor : work()) *out++ = new Tensor(tensor);
        return nullptr;
    } catch (const std::exception &error) {
        return strdup(error.what());
    }
}

}  // namespace

extern "C" {

void troupe_avoid_cudnn() { at::globalContext().setSDPUseCuDNN(false); }

char *troupe_empty_cache(Tensor **out) {
    return guarded(out, [] { return at::accelerator::emptyCache(), std::vector<Tensor>{}; });
}

char *troupe_pin(Tensor **out, const Tensor *const *in) {
    return guarded(out, [&] { return std::vector{in[0]->pin_memory()}; });
}

// On a generator of its own, since the device's is every thread's.
char *troupe_coin_flips(Tensor **out, const Tensor *const *in, double chance, uint64_t seed) {
    return guarded(out, [&] {
        at::Generator generator = at::globalContext().defaultGenerator(in[0]->device()).clone();
        generator.set_current_seed(seed);
        return std::vector{at::empty(in[0]->sizes(), in[0]->options().dtype(at::kBool)).bernoulli_(chance, generator)};
    });
}

// Takes q, k and v. Gives the output, the log of each row's total, and two tensors of the generator's state.
char *troupe_attend(Tensor **out, const Tensor *const *in, const Chains &c) {
    return guarded(out, [&] {
        const Tensor &q = *in[0], &k = *in[1], &v = *in[2];
        if (c.flash) {
            const auto r = at::_flash_attention_forward(q, k, v, *c.query_starts, *c.key_starts, c.most_queries, c.most_keys,
                                                        0.0, true, false, std::optional(c.scale), c.left(), c.right());
            return std::vector{std::get<0>(r), std::get<1>(r), std::get<2>(r), std::get<3>(r)};
        }
        TORCH_CHECK(!c.window, "the efficient kernel's gradient is wrong with a window");
        const auto r = at::_efficient_attention_forward(q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0), std::nullopt,
                                                        *c.query_starts, *c.key_starts, c.most_queries, c.most_keys, 0.0,
                                                        CAUSAL_FROM_BOTTOM_RIGHT, true, c.scale);
        return std::vector{std::get<0>(r).squeeze(0), std::get<1>(r), std::get<2>(r), std::get<3>(r)};
    });
}

// Takes q, k and v, those four, and the output's gradient. Its arguments are those of libtorch's derivatives.yaml.
char *troupe_attend_backward(Tensor **out, const Tensor *const *in, const Chains &c) {
    return guarded(out, [&] {
        const Tensor &q = *in[0], &k = *in[1], &v = *in[2], &mixed = *in[3], &log_totals = *in[4], &d = *in[7];
        if (c.flash) {
            const auto r = at::_flash_attention_backward(d, q, k, v, mixed, log_totals, *c.query_starts, *c.key_starts,
                                                         c.most_queries, c.most_keys, 0.0, true, *in[5], *in[6], c.scale,
                                                         c.left(), c.right());
            return std::vector{std::get<0>(r), std::get<1>(r), std::get<2>(r)};
        }
        const auto r = at::_efficient_attention_backward(d.unsqueeze(0), q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0),
                                                         std::nullopt, mixed.unsqueeze(0), *c.query_starts, *c.key_starts,
                                                         c.most_queries, c.most_keys, log_totals, 0.0, *in[5], *in[6],
                                                         CAUSAL_FROM_BOTTOM_RIGHT, false, c.scale);
        return std::vector{std::get<0>(r).squeeze(0), std::get<1>(r).squeeze(0), std::get<2>(r).squeeze(0)};
    });
}

}
