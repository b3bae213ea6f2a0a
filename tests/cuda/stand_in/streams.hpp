// Streams. Their work is put off until something waits for it, which is as late as a GPU could be.
#pragma once

#include <functional>

#include "stand_in/answer.hpp"

namespace rapt::stand_in {

/// It runs with the GPU's memory in reach. If it throws, whoever was waiting gets the refusal.
using Work = std::function<void()>;

/// Adds work to a stream of the current context, or to the graph that the stream is capturing.
void send(CUstream stream, Work work);

bool is_capturing(CUstream stream);

/// These count as synchronisations.
void wait_for(CUstream stream);
void wait_for_context();

/// For a call that a graph could not repeat. Unless this thread's mode allows it, the call is
/// refused while a capture is under way, and spoils that capture.
void require_no_capture(const char* function);

}  // namespace rapt::stand_in
