// A ring of matrices, from the loaders to the consumers. Each stage may carry a note, which says
// what the matrix holds. Every loader makes the same calls, and so does every consumer.
#pragma once

#include "cuda/device/sm90/copies.hpp"
#include "cuda/device/sm90/non_finite.hpp"
#include "cuda/device/sm90/ring.hpp"

namespace rapt::gpu {

enum class Copier : std::uint8_t {
  tma,
  threads,
  either,    ///< One of those two, as the call says.
  widening,  ///< The loaders copy 8-bit numbers to two buffers of their own, and widen them.
};

template <class Matrix, int stages, Copier copier>
class Channel {
 public:
  RAPT_INLINE explicit Channel(Arena& arena, bool has_map = false)
      : has_map_(has_map),
        ring_(arena),
        landing_(arena.take_control(16)),
        notes_(arena.take_control(stages * note_bytes)),
        marks_(arena.take_control(stages * RowMarks::bytes)),
        matrices_(arena.take(stages * Matrix::bytes)),
        narrow_(arena.take(copier == Copier::widening ? Matrix::bytes : 0)) {}

  /// One thread calls this.
  RAPT_INLINE void init(int using_warps) const {
    ring_.init(by_threads() ? 1 + loaders : 1, using_warps);
    init_barrier(landing_, 1);
  }

  using RowMarks = Marks<Matrix::rows>;

  RAPT_INLINE int stage() const { return ring_.stage(); }
  RAPT_INLINE Matrix matrix() const { return {matrices_ + stage() * Matrix::bytes}; }

  /// These mean something only if the matrix was scrubbed.
  RAPT_INLINE RowMarks marks() const { return {marks_ + stage() * RowMarks::bytes}; }

  // The consumers call these.

  RAPT_INLINE void await() const {
    ring_.await_full();
    // The loaders did not wait for their copies, so they could not fence them.
    if (by_threads()) fence_shared_proxy();
  }

  template <class Note>
  RAPT_INLINE Note await_note() const {
    await();
    return load_shared<Note>(notes_ + stage() * note_bytes);
  }

  /// Waits again for the stage that is held, which does nothing. The compiler moves no wait for
  /// products above it, as it otherwise would above the whole softmax.
  RAPT_INLINE void hold_back_waits() const { ring_.await_full(); }

  RAPT_INLINE void release() { ring_.leave(ring_.empty()); }

  // For the loaders, which reserve a stage and then fill it or skip it.

  /// Under TMA the other loaders do not wait. They fill nothing, so the ring could lap them.
  RAPT_INLINE void reserve() const {
    if (!by_tma() || has_leader()) ring_.await_empty();
  }

  template <class Note>
  RAPT_INLINE void reserve(const Note& note) const {
    static_assert(sizeof(Note) == note_bytes);
    reserve();
    if (is_leader()) store_shared(notes_ + stage() * note_bytes, note);
  }

  /// Has the reserved stage bring these bytes too.
  RAPT_INLINE void attach(Shared to, const void* from, int bytes) const {
    if (!is_leader()) return;
    expect_bytes(ring_.full(), bytes);
    load_bulk(to, from, bytes, ring_.full());
  }

  /// A loader waits for the rows only if it `scrubs` them.
  template <class Rows, class SpanOf>
  RAPT_INLINE void fill(const Source<Rows>& from, const SpanOf& span_of, bool scrubs) {
    start_fill(from, span_of, scrubs);
    finish_fill(scrubs);
  }

  /// The two halves of `fill`, so that other copies may start between them.
  template <class Rows, class SpanOf>
  RAPT_INLINE void start_fill(const Source<Rows>& from, const SpanOf& span_of, bool scrubs) const {
    if (by_tma()) {
      if (is_leader()) copy_by_tma(matrix(), from, span_of, scrubs ? landing_ : ring_.full());
    } else {
      copy_by_threads(matrix(), from.rows, span_of);
    }
  }

  RAPT_INLINE void finish_fill(bool scrubs) {
    if (by_tma()) {
      if (!scrubs) return ring_.advance();
      if (has_leader()) await_phase(landing_, landings_);
      landings_ ^= 1;
    } else {
      if (!scrubs) return publish();
      commit_copies();
      await_copies<0>();
    }
    publish_stores(true);
  }

  /// Hands the stage over with its note alone.
  RAPT_INLINE void skip() {
    if constexpr (copier == Copier::widening) sync_loaders();
    publish();
  }

  /// Starts to copy 8-bit numbers to the `buffer`, which is 0 or 1.
  template <class Rows, class SpanOf>
  RAPT_INLINE void request(int buffer, const Source<Rows>& from, const SpanOf& span_of) const {
    copy_by_threads(Matrix{narrow_ + buffer * Matrix::bytes / 2}, from.rows, span_of);
  }

  /// Fills the stage from a buffer. A loader widens what it has copied itself, and has waited for.
  template <Element type>
  RAPT_INLINE void widen(int buffer, bool scrubs) {
    constexpr int batch = 4;
    constexpr int apart = rows_at_once * Matrix::line_bytes;
    const Shared narrow = narrow_ + buffer * Matrix::bytes / 2 + first_own_piece<Matrix>() / 2;
    const Shared wide = matrix().first + first_own_piece<Matrix>();
    RAPT_ROLLED
    for (int at = 0; at < Matrix::bytes; at += batch * apart) {
      EightBytes pieces[batch];
      RAPT_UNROLLED
      for (int n = 0; n < batch; ++n) {
        pieces[n] = load_shared<EightBytes>(narrow + at / 2 + n * apart / 2);
      }
      RAPT_UNROLLED
      for (int n = 0; n < batch; ++n) {
        store_shared(wide + at + n * apart, widened<type, Matrix::is_bfloat16>(pieces[n]));
      }
    }
    publish_stores(scrubs);
  }

 private:
  static constexpr int note_bytes = 16;

  RAPT_INLINE bool by_tma() const {
    return copier == Copier::either ? has_map_ : copier == Copier::tma;
  }
  RAPT_INLINE bool by_threads() const { return copier != Copier::widening && !by_tma(); }

  RAPT_INLINE void publish() {
    if (by_threads()) arrive_after_copies(ring_.full());
    if (is_leader()) arrive(ring_.full());
    ring_.advance();
  }

  /// For a matrix that has landed, and that the loaders have written to or will.
  RAPT_INLINE void publish_stores(bool scrubs) {
    if (scrubs) {
      sync_loaders();
      scrub(matrix(), marks());
    }
    fence_shared_proxy();
    sync_loaders();
    publish();
  }

  bool has_map_;
  Ring<stages> ring_;
  Shared landing_;  ///< The barrier on which TMA counts a matrix that is to be scrubbed.
  Shared notes_;
  Shared marks_;
  Shared matrices_;
  Shared narrow_;
  int landings_ = 0;  ///< Their parity.
};

}  // namespace rapt::gpu
