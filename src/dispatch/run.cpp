#include "dispatch/run.hpp"

#include <atomic>
#include <memory>

#include "base/text.hpp"

namespace rapt {

void run(const Job& job, std::byte* workspace, ParallelFor parallel_for) {
  for (int phase = 0; phase < job.phases(); ++phase) {
    const Index pieces = job.pieces(phase);
    std::atomic<Index> next = 0;
    const auto work = [&](int worker) {
      for (Index piece = next++; piece < pieces; piece = next++) {
        job.run_piece(phase, piece, worker, workspace);
      }
    };
    const auto workers = static_cast<int>(std::min<Index>(job.workers(), pieces));
    if (workers > 1) {
      parallel_for(workers, work);
    } else {
      work(0);
    }
  }
}

void run(const Job& job, ParallelFor parallel_for) {
  const std::size_t bytes = job.workspace_bytes() + workspace_alignment;
  const Workspace memory = job.allocate(bytes);
  if (!memory)
    fail<OutOfMemoryError>("there is not enough memory for ", bytes, " bytes of workspace");
  run(job, aligned(memory.get()), parallel_for);
}

void run_alone(const Job& job) {
  run(job, [](int count, Task task) {
    for (int index = 0; index < count; ++index) task(index);
  });
}

}  // namespace rapt
