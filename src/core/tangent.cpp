#include "core/tangent.hpp"

namespace rapt {

SequenceTangents TangentArrays::sequence(const Batch& batch, const Placement& placement) const {
  const auto of_queries = [&](const auto& operand) {
    return operand.slice(batch.shape, placement.entry, placement.queries.begin);
  };
  SequenceTangents t{};
  t.out = of_queries(out);
  t.statistics = of_queries(statistics);
  t.dot_out = of_queries(dot_out);
  t.dot_lse = of_queries(dot_lse);
  if (placement.padding) return t;

  t.dot_q = of_queries(dot_q);
  static_cast<Slice&>(t.dot_k) = dot_k.slice(batch.shape, placement.entry, placement.keys.begin);
  static_cast<Slice&>(t.dot_v) = dot_v.slice(batch.shape, placement.entry, placement.keys.begin);
  for (std::size_t n = 0; n < dot_biases.size(); ++n) {
    t.dot_biases[n] = dot_biases[n].slice(batch.shape, placement.entry);
  }
  t.dot_sinks = dot_sinks.slice(batch.shape, placement.entry);
  return t;
}

std::vector<const Operand*> TangentArrays::given() const {
  std::vector<const Operand*> all{&dot_q, &dot_k, &dot_v, &dot_sinks};
  for (const Operand& bias : dot_biases) all.push_back(&bias);
  for (const Operand& table : dot_tables) all.push_back(&table);
  std::erase_if(all, [](const Operand* tangent) { return !*tangent; });
  return all;
}

}  // namespace rapt
