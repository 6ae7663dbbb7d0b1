// What libtorch does only on a GPU: its fused attention over sequences of many lengths, and copies that wait.

#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <torch/library.h>

#include <set>

#include "queue.h"

namespace {

using at::Tensor;
using Stack = torch::jit::Stack;

Counts *(*own_counts)();
bool (*has_flash)();

// An operator's arguments by name, since releases add some.
struct Arguments {
    const c10::FunctionSchema &schema;
    Stack values;

    Arguments(const c10::OperatorHandle &op, Stack *stack)
        : schema(op.schema()), values(torch::jit::pop(*stack, op.schema().arguments().size())) {}
    c10::IValue operator[](const char *name) const { return values[schema.argumentIndexWithName(name).value()]; }
    Tensor operator()(const char *name) const { return (*this)[name].toTensor(); }
};

// Sequences end to end, by token, head and number. The causal mask is aligned to each one's last key.
struct Problem {
    Tensor q, k, v, query_starts, key_starts;
    int64_t most_queries, most_keys;
    double scale;
    int64_t earlier;  // how many earlier keys a query sees, or -1 for all

    template <class Each> void for_each(Each each) const {
        TORCH_CHECK(q.element_size() == 2 && k.dtype() == q.dtype() && v.dtype() == q.dtype() && q.size(2) % 8 == 0 && q.size(2) <= 256);
        TORCH_CHECK(q.is_contiguous() && k.is_contiguous() && v.is_contiguous() && k.sizes() == v.sizes());
        const int *qs = query_starts.data_ptr<int>(), *ks = key_starts.data_ptr<int>(), count = query_starts.size(0) - 1;
        TORCH_CHECK(qs[count] == q.size(0) && ks[count] == k.size(0), "rows outside every sequence get no gradient");
        for (int i = 0; i < count; i++) {
            const int64_t queries = qs[i + 1] - qs[i], keys = ks[i + 1] - ks[i];
            TORCH_CHECK(0 < queries && queries <= keys && queries <= most_queries && keys <= most_keys);
            const auto of_queries = [&](const Tensor &t) { return t.narrow(0, qs[i], queries).transpose(0, 1); };
            const auto of_keys = [&](const Tensor &t) { return t.narrow(0, ks[i], keys).transpose(0, 1); };
            const auto wide = [&](const Tensor &t) { return of_keys(t).to(at::kFloat).repeat_interleave(q.size(1) / k.size(1), 0); };
            const Tensor behind = at::arange(keys - queries, keys).unsqueeze(1).sub(at::arange(keys));
            const Tensor unseen = behind.lt(0).logical_or(behind.gt(earlier < 0 ? keys : earlier));
            const Tensor scores = of_queries(q).to(at::kFloat).bmm(wide(k).mT()).mul(scale).masked_fill(unseen, -INFINITY);
            each(scores, wide(k), wide(v), of_queries, of_keys);
        }
    }

    // The output, and the log of each row's total.
    std::pair<Tensor, Tensor> forward() const {
        const Tensor out = at::empty(q.sizes(), q.options()), log_totals = at::empty({q.size(0), q.size(1), 1});
        for_each([&](Tensor scores, Tensor, Tensor values, auto of_queries, auto) {
            of_queries(log_totals).copy_(scores.logsumexp(-1, true));
            of_queries(out).copy_(scores.softmax(-1).to(q.dtype()).to(at::kFloat).bmm(values));
        });
        return {out, log_totals};
    }

    std::vector<Tensor> backward(const Tensor &d_out, const Tensor &out, const Tensor &log_totals) const {
        TORCH_CHECK(d_out.sizes() == q.sizes() && out.sizes() == q.sizes() && d_out.dtype() == q.dtype());
        const std::vector<Tensor> d = {at::empty(q.sizes(), q.options()), at::empty(k.sizes(), k.options()), at::empty(v.sizes(), v.options())};
        for_each([&](Tensor scores, Tensor keys, Tensor values, auto of_queries, auto of_keys) {
            const auto grouped = [&](const Tensor &t) { return t.unflatten(0, {k.size(1), -1}).sum(1); };
            const Tensor p = scores.sub(of_queries(log_totals)).exp(), upstream = of_queries(d_out).to(at::kFloat);
            const Tensor d_scores = p.mul(upstream.bmm(values.mT()).sub(upstream.mul(of_queries(out)).sum(-1, true))).mul(scale);
            of_queries(d[0]).copy_(d_scores.bmm(keys));
            of_keys(d[1]).copy_(grouped(d_scores.mT().bmm(of_queries(q).to(at::kFloat))));
            of_keys(d[2]).copy_(grouped(p.mT().bmm(upstream)));
        });
        return d;
    }
};

Problem flash(const Arguments &a) {
    TORCH_CHECK(has_flash(), "FlashAttention only supports Ampere GPUs or newer.");
    TORCH_CHECK(a["is_causal"].toBool() && a["dropout_p"].toDouble() == 0 && a("query").dim() == 3);
    return {a("query"), a("key"), a("value"), a("cum_seq_q"), a("cum_seq_k"), a["max_q"].toInt(), a["max_k"].toInt(),
            a["scale"].toDouble(), a["window_size_left"].toOptional<int64_t>().value_or(-1)};
}

Problem efficient(const Arguments &a) {
    TORCH_CHECK(a["custom_mask_type"].toInt() == 2 && a["dropout_p"].toDouble() == 0 && a["window_size"].isNone());
    TORCH_CHECK(a("query").dim() == 4 && a("query").size(0) == 1 && a("query").size(2) == a("key").size(2), "heads must be repeated");
    return {a("query")[0], a("key")[0], a("value")[0], a("cu_seqlens_q"), a("cu_seqlens_k"), a["max_seqlen_q"].toInt(),
            a["max_seqlen_k"].toInt(), a["scale"].toDouble(), -1};
}

void flash_forward(const c10::OperatorHandle &op, Stack *stack) {
    const auto [out, log_totals] = flash({op, stack}).forward();
    torch::jit::push(*stack, out, log_totals, at::empty({2}), at::empty({}), at::empty({0}));
}

void flash_backward(const c10::OperatorHandle &op, Stack *stack) {
    const Arguments a(op, stack);
    TORCH_CHECK(a("rng_state").dim() == 1 && a("unused").dim() == 0);
    const auto d = flash(a).backward(a("grad_out"), a("out"), a("logsumexp"));
    torch::jit::push(*stack, d[0], d[1], d[2]);
}

void efficient_forward(const c10::OperatorHandle &op, Stack *stack) {
    const Arguments a(op, stack);
    TORCH_CHECK(a["compute_log_sumexp"].toBool());
    const auto [out, log_totals] = efficient(a).forward();
    torch::jit::push(*stack, out.unsqueeze(0), log_totals, at::empty({}), at::empty({}), a["max_seqlen_q"], a["max_seqlen_k"]);
}

void efficient_backward(const c10::OperatorHandle &op, Stack *stack) {
    const Arguments a(op, stack);
    TORCH_CHECK(a("out").dim() == 4 && a("grad_out_").dim() == 4);
    const auto d = efficient(a).backward(a("grad_out_")[0], a("out")[0], a("logsumexp"));
    torch::jit::push(*stack, d[0].unsqueeze(0), d[1].unsqueeze(0), d[2].unsqueeze(0), Tensor());
}

thread_local int depth;

// Counts an outermost operator as what it would be on a GPU. There `to` a device waits, unless it is non-blocking.
std::unique_ptr<at::ObserverContext> observe(const at::RecordFunction &call) {
    static const std::set<std::string> waiting = {"item", "is_nonzero", "equal", "nonzero", "masked_select", "_local_scalar_dense"};
    static const std::set<std::string> free = {"empty", "view", "narrow", "slice", "select", "unsqueeze", "squeeze", "detach", "t", "expand", "alias"};
    if (depth++) return nullptr;
    const std::string name = std::string(call.name()).substr(sizeof "aten::" - 1);
    const auto inputs = call.inputs();
    Counts &counts = *own_counts();
    // A change of type names the device too, after the type.
    if (name == "to" && (inputs[1].isDevice() || inputs[1].isNone())) {
        const bool blocks = !inputs[inputs.size() - 3].toBool();
        counts.waits += blocks, (blocks ? counts.bytes_received : counts.bytes_sent) += inputs[0].toTensor().nbytes();
    } else {
        counts.waits += waiting.contains(name), counts.operators += !free.contains(name);
    }
    return nullptr;
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, CPU, library) {
    library.impl("_flash_attention_forward", torch::CppFunction::makeFromBoxedFunction<flash_forward>());
    library.impl("_flash_attention_backward", torch::CppFunction::makeFromBoxedFunction<flash_backward>());
    library.impl("_efficient_attention_forward", torch::CppFunction::makeFromBoxedFunction<efficient_forward>());
    library.impl("_efficient_attention_backward", torch::CppFunction::makeFromBoxedFunction<efficient_backward>());
}

extern "C" void start(Counts *(*counts)(), bool (*flash)()) {
    own_counts = counts, has_flash = flash;
    at::RecordFunctionCallback callback(observe, [](const at::RecordFunction &, at::ObserverContext *) { depth--; });
    at::addGlobalCallback(callback.needsInputs(true).scopes({at::RecordScope::FUNCTION}));
}
