// One token's attention over a paged cache, to which it first adds its own key and value.
//
// An owner is one key head of one sequence. Its tokens are taken in runs at fixed places, which are
// merged in order. So any number of threads can share even one owner, and give the same result.
#pragma once

#include "attend_run.h"
#include "rotary.h"

namespace {

// As in pages.py.
struct PageEntry {
  int64_t first, tokens;
  char *keys, *values;
  float *key_scales, *value_scales;
  const char* key_mean;
};

struct AttendOperands {
  RotaryInputs inputs;
  const float* query_scale;  // this, sinks, starts and mask may be null
  const void* sinks;
  const PageEntry* table;
  const int64_t* starts;
  const uint8_t* mask;
  void* out;
  int64_t position, in_window, mask_length;
};

class StepAttention : AttendOperands {
  static constexpr int64_t kWorthWaking = 1 << 14;  // products of a query's and a key's elements
  static constexpr int kOwnRows = TokenHeads::kRows + 3;

 public:
  StepAttention(Team& team, const AttendPlan& plan, const AttendOperands& operands)
      : AttendOperands(operands),
        team_(team),
        plan_(plan),
        type_(plan.rotary.type),
        size_(plan.rotary.head_size),
        key_heads_(plan.rotary.key_heads),
        group_(plan.rotary.query_heads / key_heads_),
        owners_(plan.rotary.batch * key_heads_),
        first_run_(in_window / kRunTokens),
        runs_(position / kRunTokens + 1 - first_run_),
        threads_(team.threads_for(owners_ * group_ * (position - in_window) * size_, kWorthWaking)),
        own_rows_(kOwnRows * threads_, padded_row(size_)),
        queries_(owners_ * group_, size_),
        offsets_(owners_, group_),
        sums_(owners_ * runs_ * group_, size_),
        softmaxes_(owners_ * runs_, group_) {}

  Status run() const {
    if (!own_rows_ || !queries_ || !offsets_ || !sums_ || !softmaxes_) return kOutOfMemory;
    const int threads = team_.threads_for(owners_ * group_ * size_, kElementsWorthWaking / 4);
    team_.share(min(threads, threads_), owners_,
                [&](int64_t owner, int thread) { add_token(owner, thread); });
    team_.share(threads_, owners_ * runs_, [&](int64_t index, int) { attend_run(index); });
    team_.share(min(threads, threads_), owners_, [&](int64_t owner, int) { merge_runs(owner); });
    return kDone;
  }

 private:
  char* result(int64_t owner, int64_t member) const {
    return element(out, type_, (owner * group_ + member) * size_);
  }

  // Stores the new key and value, and makes the queries.
  NOINLINE void add_token(int64_t owner, int thread) const {
    const int64_t key_head = owner % key_heads_, own = kOwnRows * thread;
    const TokenHeads heads(plan_.rotary, inputs, owner / key_heads_, own_rows_, own + 3);
    const PageEntry& entry = table[position / plan_.page_tokens];
    const int64_t row = owner * entry.tokens + position - entry.first;
    float *mean = own_rows_[own], *rounded = own_rows_[own + 1], *wide = own_rows_[own + 2];
    if (plan_.quantized) {
      Quantizer quantizer = plan_.key_quantizer;
      const auto encode = [&](char* codes, float* scales) {
        quantize_row(quantizer, wide, reinterpret_cast<uint8_t*>(codes) + row * size_, scales + row,
                     nullptr, kNoLimit);
      };
      widen_row(element(entry.key_mean, type_, owner * size_), type_, size_, mean);
      heads.key(key_head, rounded);
      widen_row(rounded, type_, size_, wide);
      for (int64_t i = 0; i < size_; ++i) wide[i] -= mean[i];
      encode(entry.keys, entry.key_scales);
      heads.value(key_head, rounded);
      widen_row(rounded, type_, size_, wide);
      quantizer.rotated_columns = 0;
      encode(entry.values, entry.value_scales);
    } else {
      heads.key(key_head, element(entry.keys, type_, row * size_));
      heads.value(key_head, element(entry.values, type_, row * size_));
    }

    for (int64_t member = 0; member < group_; ++member) {
      float *query = queries_[owner * group_ + member], &offset = offsets_[owner][member];
      heads.query(key_head * group_ + member, rounded);  // rounded, as a prompt's queries are
      widen_row(rounded, type_, size_, query);
      offset = 0.0f;
      if (!plan_.quantized) continue;
      // 8-bit keys lack their mean. A plain softmax does not notice what all its logits share.
      for (int64_t i = 0; (sinks || plan_.softcap) && i < size_; ++i) offset += query[i] * mean[i];
      rotate_runs(query, plan_.key_quantizer.rotated_columns);
    }
  }

  NOINLINE void attend_run(int64_t index) const {
    const int64_t owner = index / runs_, sequence = owner / key_heads_;
    const int64_t first = (first_run_ + index % runs_) * kRunTokens;
    const int64_t oldest = starts ? min(max(in_window, starts[sequence]), position) : in_window;
    const int64_t end = min<int64_t>(position + 1 - first, kRunTokens);
    CachedRun cached;
    int count = 0;
    for (int64_t t = max<int64_t>(oldest - first, 0); t < end; ++t) {
      cached.seen[count] = t;
      count += !mask || mask[sequence * mask_length + first + t];
    }
    for (int64_t member = 0; member < group_; ++member)
      softmaxes_[index][member] = {-kNoLimit, 0.0f};
    if (!count) return;
    cached.count = count;
    memset(cached.seen + count, cached.seen[count - 1], kLanes);

    const PageEntry& entry = table[first / plan_.page_tokens];
    const int64_t row = owner * entry.tokens + first - entry.first;
    const Type stored = plan_.quantized ? kInt8 : type_;
    cached.keys = element(entry.keys, stored, row * size_);
    cached.values = element(entry.values, stored, row * size_);
    cached.key_scales = plan_.quantized ? entry.key_scales + row : nullptr;
    cached.value_scales = plan_.quantized ? entry.value_scales + row : nullptr;
    switch (stored) {
      case kFloat32:
        return attend_members<kFloat32>(cached, index);
      case kBfloat16:
        return attend_members<kBfloat16>(cached, index);
      case kFloat16:
        return attend_members<kFloat16>(cached, index);
      default:
        return attend_members<kInt8>(cached, index);
    }
  }

  template <Type T>
  INLINE void attend_members(const CachedRun& cached, int64_t index) const {
    const int64_t owner = index / runs_, most = ceil_div(group_, ceil_div(group_, kMostMembers));
    const float scale = plan_.scale * (query_scale ? query_scale[owner / key_heads_] : 1.0f);
    for (int64_t member = 0; member < group_; member += most) {
      const RunAttention<T> attention = {cached,
                                         size_,
                                         queries_.stride(),
                                         scale,
                                         plan_.softcap,
                                         queries_[owner * group_ + member],
                                         offsets_[owner] + member,
                                         softmaxes_[index] + member,
                                         sums_[index * group_ + member]};
      with_count<kMostMembers>(min(most, group_ - member), attention);
    }
  }

  NOINLINE void merge_runs(int64_t owner) const {
    const RotaryPlan& p = plan_.rotary;
    const auto weight_of = [](float logit) { return softmax_weight(splat<F32>(logit))[0]; };
    for (int64_t member = 0; member < group_; ++member) {
      const int64_t head = owner % key_heads_ * group_ + member, first = owner * runs_;
      const float sink = sinks ? load_float(sinks, plan_.sinks_type, head) : -kNoLimit;
      float top = sink, *y = queries_[owner * group_ + member];  // which has served
      for (int64_t index = first; index < first + runs_; ++index)
        top = max(softmaxes_[index][member].top, top);
      float total = weight_of(sink - softmax_shift(top));
      memset(y, 0, queries_.stride() * sizeof(float));
      for (int64_t index = first; index < first + runs_; ++index) {
        const Softmax& part = softmaxes_[index][member];
        if (part.total == 0) continue;
        const float weight = weight_of(part.top - softmax_shift(top)),
                    *sums = sums_[index * group_ + member];
        total += weight * part.total;
        for (int64_t i = 0; i < size_; i += kLanes)
          store(y + i, multiply_add(load<F32>(sums + i), splat<F32>(weight), load<F32>(y + i)));
      }

      const int64_t gate = owner / key_heads_ * p.width + head * p.query_stride + size_;
      for (int64_t i = 0; i < size_; i += kLanes) {
        F32 some = load<F32>(y + i) / (total ? total : 1.0f);  // a sequence may see nothing at all
        if (p.query_stride > size_)
          some = gated(some,
                       load_floats(element(inputs.projected, type_, gate + i), type_, size_ - i));
        store_floats(element(result(owner, member), type_, i), type_, some, size_ - i);
      }
    }
  }

  Team& team_;
  const AttendPlan& plan_;
  const Type type_;
  const int64_t size_, key_heads_, group_, owners_, first_run_, runs_;
  const int threads_;
  const Arrays<float> own_rows_, queries_, offsets_, sums_;
  const Arrays<Softmax> softmaxes_;
};

Status attend(Team& team, const AttendPlan* plan, const void* projected, const void* cos,
              const void* sin, const void* query_norm, const void* key_norm,
              const float* query_scale, const void* sinks, const PageEntry* table,
              const int64_t* position_at, const int64_t* starts, const uint8_t* mask, void* out,
              int64_t pages, int64_t mask_length) {
  const int64_t position = *position_at, page = plan->page_tokens;
  if (position < 0 || position >= pages * page || (mask && position >= mask_length))
    return kOutOfRange;
  const int64_t in_window = max<int64_t>(position - plan->window + 1, 0);
  for (int64_t index = in_window / page; index <= position / page; ++index)
    if (!table[index].keys) return kOutOfRange;
  const RotaryInputs inputs = {projected, cos, sin, query_norm, key_norm};
  const AttendOperands operands = {inputs, query_scale, sinks,    table,     starts,
                                   mask,   out,         position, in_window, mask_length};
  return StepAttention(team, *plan, operands).run();
}

}  // namespace
