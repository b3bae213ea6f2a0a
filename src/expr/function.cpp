#include "rapt/function.hpp"

#include "base/allocation.hpp"
#include "base/lru_cache.hpp"
#include "expr/term.hpp"
#include "expr/text_form.hpp"

namespace rapt {
namespace {

/// The nodes follow from the text, and from each table's type and rank.
expr::Graph parse_once(std::string_view text, std::span<const TensorView> tables) {
  // The cache is never destroyed, since a thread may still be in a call while the process exits.
  static auto* const cache = new LruCache<expr::Graph>();
  CacheKey key;
  key.add_list(text);
  for (const TensorView& table : tables) key.add(table.dtype, table.rank());
  expr::Graph graph = *cache->get(std::move(key), [&] { return expr::parse(text, tables); });
  graph.replace_tables(tables);
  return graph;
}

}  // namespace

Function::Function(std::string_view text, std::span<const TensorView> tables)
    : graph_(reporting_allocation(expr::for_a_function, [&] {
        return std::make_shared<const expr::Graph>(parse_once(text, tables));
      })) {}

std::string Function::text() const {
  return reporting_allocation(expr::for_a_function, [&] { return expr::print(*graph_); });
}

std::span<const TensorView> Function::tables() const noexcept { return graph_->tables(); }

std::shared_ptr<const expr::Graph> Function::graph_of(const Expr& answer) {
  return reporting_allocation(expr::for_a_function, [&] {
    return std::make_shared<const expr::Graph>(expr::flatten(answer));
  });
}

}  // namespace rapt
