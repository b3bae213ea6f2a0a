// What the stand-in exports beyond the functions of the driver and NVRTC.
#pragma once

#include <cstddef>
#include <cstdint>

namespace rapt::stand_in {

enum class Event { compilation, module_load, launch, synchronisation, allocation };

using BankVisitor = void (*)(void* visitor, const char* kernel, const char* file, int line,
                             std::int64_t phases, std::int64_t conflicts);

}  // namespace rapt::stand_in

#pragma GCC visibility push(default)
extern "C" {

/// How many there have been in this process.
std::int64_t rapt_stand_in_count(rapt::stand_in::Event event);

/// Adds to a number of this thread's. Its events are counted only while that is 0.
void rapt_stand_in_pause_counts(int change);

/// Tells ASan, if the process has it, whether kernels and copies may touch these bytes.
void rapt_stand_in_guard(const void* first, std::size_t bytes, bool is_forbidden);

/// Visits each line that has touched shared memory since the last call.
void rapt_stand_in_take_bank_use(rapt::stand_in::BankVisitor visit, void* visitor);
}
#pragma GCC visibility pop
