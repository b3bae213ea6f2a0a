#include "stand_in/streams.hpp"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "stand_in/gpus.hpp"

namespace rapt::stand_in {
namespace {

/// It serves as an executable graph too.
struct Graph {
  Gpu* gpu;
  std::vector<Work> works{};
};

struct Capture {
  Graph graph;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  bool is_spoiled = false;
};

/// The null stream and the blocking ones wait for each other's earlier work.
enum class Kind { null, blocking, non_blocking };

struct Stream {
  struct Queued {
    std::uint64_t number;
    Work work;
  };

  Gpu* gpu;
  Kind kind;
  std::deque<Queued> queue{};
  std::unique_ptr<Capture> capture{};
};

constinit std::uint64_t works_sent = 0;
constinit thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

std::list<Stream>& streams() { return lasting<std::list<Stream>>(); }
std::list<Graph>& graphs() { return lasting<std::list<Graph>>(); }

template <class T>
auto find_handle(std::list<T>& all, const void* handle, const char* kind) {
  const auto found =
      std::find_if(all.begin(), all.end(), [&](const T& item) { return &item == handle; });
  require(found != all.end(), CUDA_ERROR_INVALID_HANDLE, std::string("that is not a ") + kind);
  return found;
}

/// Each thread's default stream is taken to be the null stream, which orders more.
Stream& stream_of(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return *find_handle(streams(), handle, "stream");
  }
  Gpu* gpu = &current_gpu();
  for (Stream& stream : streams()) {
    if (stream.gpu == gpu && stream.kind == Kind::null) return stream;
  }
  return streams().emplace_back(Stream{gpu, Kind::null});
}

bool are_tied(const Stream& a, const Stream& b) {
  return a.gpu == b.gpu && a.kind != b.kind && a.kind != Kind::non_blocking &&
         b.kind != Kind::non_blocking;
}

[[noreturn]] void spoil(Capture& capture, CUresult status, const std::string& reason) {
  capture.is_spoiled = true;
  throw Refusal(status, reason);
}

Capture* tied_capture(const Stream& stream) {
  for (const Stream& other : streams()) {
    if (other.capture && are_tied(stream, other)) return other.capture.get();
  }
  return nullptr;
}

constexpr const char* implicit_wait = "the null stream would wait for one that is capturing";

void require_no_tied_capture(const Stream& stream) {
  if (Capture* capture = tied_capture(stream)) {
    spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, implicit_wait);
  }
}

/// Runs the stream's work that was sent before number `end`, and what that waits for.
void drain(Stream& stream, std::uint64_t end) {
  while (!stream.queue.empty() && stream.queue.front().number < end) {
    for (Stream& other : streams()) {
      if (are_tied(stream, other)) drain(other, stream.queue.front().number);
    }
    const Work work = std::move(stream.queue.front().work);
    stream.queue.pop_front();
    const Arena::Access access(stream.gpu->memory);
    work();
  }
}

}  // namespace

void send(CUstream handle, Work work) {
  Stream& stream = stream_of(handle);
  require(stream.gpu == &current_gpu(), CUDA_ERROR_INVALID_HANDLE,
          "the stream belongs to another context");
  require_no_tied_capture(stream);
  if (!stream.capture) {
    stream.queue.push_back({works_sent++, std::move(work)});
    return;
  }
  require(!stream.capture->is_spoiled, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
          "an earlier error spoiled the capture");
  stream.capture->graph.works.push_back(std::move(work));
}

bool is_capturing(CUstream stream) { return stream_of(stream).capture != nullptr; }

void wait_for(CUstream handle) {
  Stream& stream = stream_of(handle);
  if (stream.capture) {
    spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
          "nothing can wait for a stream that is capturing");
  }
  require_no_tied_capture(stream);
  require_no_capture("waiting for a stream");
  count(Event::synchronisation);
  if (stream.kind == Kind::null) send(handle, [] {});  // It waits for the blocking streams.
  drain(stream, works_sent);
}

void wait_for_context() {
  const Gpu* gpu = &current_gpu();
  std::vector<Stream*> busy;
  for (Stream& stream : streams()) {
    if (stream.gpu != gpu) continue;
    if (stream.capture) {
      spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "nothing can wait for a context in which a stream is capturing");
    }
    if (!stream.queue.empty()) busy.push_back(&stream);
  }
  count(Event::synchronisation);
  // The last to begin goes first, which shows work that counts on another stream's.
  std::sort(busy.begin(), busy.end(), [](const Stream* a, const Stream* b) {
    return a->queue.front().number > b->queue.front().number;
  });
  for (Stream* stream : busy) drain(*stream, works_sent);
}

void require_no_capture(const char* function) {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
  for (const Stream& stream : streams()) {
    Capture* capture = stream.capture.get();
    if (capture == nullptr || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED) continue;
    const bool both_global =
        capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture->mode;
    if (both_global || capture->thread == std::this_thread::get_id()) {
      spoil(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            std::string(function) + " is not permitted while a stream is capturing");
    }
  }
}

}  // namespace rapt::stand_in

using namespace rapt::stand_in;

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return answer([&] {
    const Kind kind = (flags & CU_STREAM_NON_BLOCKING) != 0 ? Kind::non_blocking : Kind::blocking;
    *stream = reinterpret_cast<CUstream>(&streams().emplace_back(Stream{&current_gpu(), kind}));
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return answer([&] {
    const auto found = find_handle(streams(), stream, "stream");
    drain(*found, works_sent);
    streams().erase(found);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return answer([&] { wait_for(stream); });
}

CUresult cuCtxSynchronize() { return answer(wait_for_context); }

// Graphs

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return answer([&] {
    const Stream& stream = stream_of(handle);
    require(tied_capture(stream) == nullptr, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, implicit_wait);
    *status = !stream.capture              ? CU_STREAM_CAPTURE_STATUS_NONE
              : stream.capture->is_spoiled ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                           : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return answer([&] {
    Stream& stream = stream_of(handle);
    require(stream.kind != Kind::null, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
            "the null stream cannot capture");
    require(!stream.capture, CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    stream.capture =
        std::make_unique<Capture>(Capture{{stream.gpu}, mode, std::this_thread::get_id()});
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return answer([&] {
    *graph = nullptr;
    const std::unique_ptr<Capture> capture = std::move(stream_of(handle).capture);
    require(capture != nullptr, CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    require(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED ||
                capture->thread == std::this_thread::get_id(),
            CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    require(!capture->is_spoiled, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
            "an earlier error spoiled the capture");
    *graph = reinterpret_cast<CUgraph>(&graphs().emplace_back(std::move(capture->graph)));
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return answer([&] {
    Graph& copy = graphs().emplace_back(*find_handle(graphs(), graph, "graph"));
    *executable = reinterpret_cast<CUgraphExec>(&copy);
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return answer([&] {
    const Graph& graph = *find_handle(graphs(), executable, "graph");
    require(graph.gpu == &current_gpu(), CUDA_ERROR_INVALID_HANDLE,
            "the graph belongs to another context");
    for (const Work& work : graph.works) send(stream, work);
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return answer([&] { graphs().erase(find_handle(graphs(), graph, "graph")); });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return answer([&] { graphs().erase(find_handle(graphs(), executable, "graph")); });
}
