// The entry points that write a cache.
#include "rapt/cache.hpp"

#include "cpu/jobs/write.hpp"
#include "cpu/threads/pool.hpp"
#include "cuda/backends.hpp"
#include "dispatch/adapters.hpp"
#include "dispatch/run.hpp"

namespace rapt {

void write_cache(const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                 const TensorView& k, const TensorView& v, const TensorView& slots,
                 const WriteOptions& options, int threads, ParallelFor parallel_for) {
  reporting_allocation([&] {
    const CacheWrite write = describe_write(k_cache, v_cache, k, v, slots, options);
    if (write.device_metadata) {
      run(*cuda::plan_write(write), parallel_for);
    } else {
      const cpu::WriteJob job(write, threads);
      run(job, nullptr, parallel_for);
      job.raise_fault();
    }
  });
}

void write_cache(const MutableTensorView& k_cache, const MutableTensorView& v_cache,
                 const TensorView& k, const TensorView& v, const TensorView& slots,
                 const WriteOptions& options) {
  write_cache(k_cache, v_cache, k, v, slots, options, get_num_threads(), &cpu::run_on_pool);
}

}  // namespace rapt
