#include "expr/decisive.hpp"

#include "expr/signature.hpp"

namespace rapt::expr {

std::vector<bool> find_decisive(const Graph& graph) {
  std::vector<bool> decisive(graph.size());
  for (Id id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    const bool jumps = !is_real(node.type) || node.op == Op::floor || node.op == Op::round ||
                       node.op == Op::floor_divide || node.op == Op::remainder ||
                       (node.op == Op::convert && size_of(node.dtype) == 2);
    if ((node.uses & uses_score) != 0 || !(jumps || decisive[id])) continue;
    for (const Id operand : node.operands) decisive[operand] = true;
  }
  return decisive;
}

}  // namespace rapt::expr
