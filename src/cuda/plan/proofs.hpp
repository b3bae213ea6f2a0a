// The record of hardware runs, which is kept in proved.txt. No check at run time can make a kernel
// safe that might hang or trap, so a pass of cuda-sm90 is the default only once it has a row there.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "core/backend.hpp"
#include "cuda/jit/headers.hpp"

namespace rapt::cuda {

/// The text of proved.txt, which the build embeds.
std::string_view embedded_proofs();

/// The row that would vouch for this pass as it is now: its name, and a digest of Hopper's headers
/// and of the pass's tilings. It needs no GPU.
std::string proof_row(Pass pass, std::span<const Header> headers = embedded_headers());

/// Whether a line of the record starts with that row.
bool is_proved(Pass pass);

/// Gives this process another record, in the form of proved.txt.
void use_proofs(std::string_view rows);

}  // namespace rapt::cuda
