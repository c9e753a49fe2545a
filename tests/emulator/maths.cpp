// Hands the emulator's view of the approximate maths to the tests, an array at a time.
#include "core/simota.h"

using namespace fastdet;

#define EXPORT(name, value)                                                                               \
  extern "C" __attribute__((visibility("default"))) void name##_of(int count, float* a, const float* b) { \
    for (int i = 0; i < count; ++i) a[i] = value;                                                         \
  }

constexpr Scoring kOfLogits{true, true};

// For an anchor whose classes score the neighbouring floats from `cls` up: by how much its cheapest label costs more
// than the bounds on which the kernels skip it.
static float bound_slack(float cls, float obj) {
  Simota op{};
  op.pred_obj.data = &obj, op.from_logits = true, op.cls_weight = 1;
  float scores[kFactorsPerLog] = {cls};
  for (int i = 1; i < kFactorsPerLog; ++i) scores[i] = nextafterf(scores[i - 1], kInfinity);
  auto fold = ClassFold<float>::empty();
  fold.add(kOfLogits, kOfLogits.objectness(obj), kFactorsPerLog, [&](int i) { return scores[i]; });
  float cheapest = kInfinity;
  for (float score : scores) cheapest = min(cheapest, pair_cost(op, score, obj, 1.0f).total(op, fold.miss_sum));
  return cheapest - max(least_class_cost(op, obj), least_class_cost(op, obj, fold));
}

EXPORT(exp, quick_exp(a[i]))
EXPORT(reciprocal, quick_divide(1.0f, a[i]))
EXPORT(sqrt, quick_sqrt(a[i]))
EXPORT(complement, kOfLogits.complement(a[i], kOfLogits.objectness(b[i])))
EXPORT(complement_without_objectness, (Scoring{true, false}.complement(a[i], 1.0f)))
EXPORT(bound_slack, bound_slack(a[i], b[i]))
