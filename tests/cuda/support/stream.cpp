#include "support/device.hpp"
#include "support/driver.hpp"

namespace rapt::test {
namespace {

CUstream stream_of(const Stream& stream) { return static_cast<CUstream>(stream.handle()); }

}  // namespace

Stream::Stream(int gpu) : gpu_(gpu) {
  const InContext context(gpu_);
  CUstream created = nullptr;
  RAPT_CALL_DRIVER(cuStreamCreate, &created, CU_STREAM_NON_BLOCKING);
  handle_ = created;
}

Stream::~Stream() {
  releasing([&] {
    const InContext context(gpu_);
    RAPT_CALL_DRIVER(cuStreamDestroy, stream_of(*this));
  });
}

void Stream::wait() const {
  const InContext context(gpu_);
  const Uncounted uncounted;
  RAPT_CALL_DRIVER(cuStreamSynchronize, stream_of(*this));
}

Graph::Graph(const Stream& stream, FunctionRef<void()> body) : stream_(stream) {
  CUgraph graph = nullptr;
  {
    // The body runs with no context, so that the library has to make its own current.
    const InContext context(stream.gpu());
    RAPT_CALL_DRIVER(cuStreamBeginCapture, stream_of(stream), CU_STREAM_CAPTURE_MODE_GLOBAL);
  }
  try {
    body();
  } catch (...) {
    const InContext context(stream.gpu());
    if (RAPT_DRIVER(cuStreamEndCapture)(stream_of(stream), &graph) == CUDA_SUCCESS) {
      RAPT_CALL_DRIVER(cuGraphDestroy, graph);
    }
    throw;
  }
  const InContext context(stream.gpu());
  RAPT_CALL_DRIVER(cuStreamEndCapture, stream_of(stream), &graph);
  CUgraphExec executable = nullptr;
  RAPT_CALL_DRIVER(cuGraphInstantiateWithFlags, &executable, graph, 0);
  executable_ = executable;
  RAPT_CALL_DRIVER(cuGraphDestroy, graph);
}

Graph::~Graph() {
  releasing([&] {
    const InContext context(stream_.gpu());
    RAPT_CALL_DRIVER(cuGraphExecDestroy, static_cast<CUgraphExec>(executable_));
  });
}

void Graph::replay() const {
  const InContext context(stream_.gpu());
  RAPT_CALL_DRIVER(cuGraphLaunch, static_cast<CUgraphExec>(executable_), stream_of(stream_));
}

}  // namespace rapt::test
