#include "reference/functions.hpp"

#include <limits>
#include <memory>

#include "core/backend.hpp"
#include "mask/lookup.hpp"

namespace rapt::reference {
namespace {

constexpr Index word_bits = 64;

struct Sizes {
  std::size_t mask_bytes = 0;
  std::size_t words = 0;
  std::size_t nodes = 0;

  explicit Sizes(const Problem& problem) {
    if (problem.masking.blocks) {
      mask_bytes = aligned(mask::scratch_bytes(*problem.masking.blocks));
      words = (problem.batch.key_tokens + word_bits - 1) / word_bits;
    }
    if (problem.scoring.score_mod) nodes = problem.scoring.score_mod->graph.size();
  }
};

/// Makes `count` objects at `memory`, and moves it past them.
template <class T>
std::span<T> take(std::byte*& memory, std::size_t count) {
  const std::span objects(reinterpret_cast<T*>(memory), count);
  std::uninitialized_value_construct(objects.begin(), objects.end());
  memory += objects.size_bytes();
  return objects;
}

}  // namespace

std::size_t Functions::scratch_bytes(const Problem& problem) {
  const Sizes sizes(problem);
  return aligned(sizes.mask_bytes + sizes.words * sizeof(std::uint64_t) +
                 sizes.nodes * (sizeof(expr::Outcome) + sizeof(double) + sizeof(Dual)));
}

Functions::Functions(const Problem& problem, std::byte* scratch,
                     std::span<const MutableOperand> grad_tables, const TangentArrays* tangents)
    : score_mod_(problem.scoring.score_mod.get()),
      grad_tables_(grad_tables),
      mask_scratch_(scratch) {
  const Sizes sizes(problem);
  scratch += sizes.mask_bytes;
  seen_ = take<std::uint64_t>(scratch, sizes.words);
  outcomes_ = take<expr::Outcome>(scratch, sizes.nodes);
  tangents_ = take<double>(scratch, sizes.nodes);
  gradients_ = take<Dual>(scratch, sizes.nodes);
  if (tangents != nullptr) dot_tables_ = tangents->dot_tables;
}

void Functions::start_row(const Sequence& s, Index h, Index i) {
  const Index p = s.first_position + i;
  row_ = {.batch = s.number, .head = h, .query = p};
  first_key_ = s.first_key;
  for (Index j = 0; s.blocks != nullptr && j < s.keys; j += word_bits) {
    mask::read_rows(*s.blocks, s.number, h, {p, p + 1}, first_key_ + j, &seen_[j / word_bits],
                    mask_scratch_);
  }
}

bool Functions::sees(Index j) const {
  return seen_.empty() || (seen_[j / word_bits] >> j % word_bits & 1) != 0;
}

double Functions::modify(Index j, double score) {
  if (score_mod_ == nullptr) return score;
  expr::Point point = row_;
  point.key = first_key_ + j;
  point.score = score;
  const expr::Outcome answer = expr::evaluate(score_mod_->graph, point, outcomes_);
  if (answer.fault == expr::Outcome::sound) return answer.value.real;
  score_mod_->report(point);
  return std::numeric_limits<double>::quiet_NaN();
}

Dual Functions::modify(Index j, Dual score) {
  const double answer = modify(j, score.value);
  return {answer, has_answer() ? tape().push_forward(score.tangent, dot_tables_) : score.tangent};
}

}  // namespace rapt::reference
