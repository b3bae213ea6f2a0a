// The whole public API.
#pragma once

#include "rapt/attention.hpp"
#include "rapt/backends.hpp"
#include "rapt/backward.hpp"
#include "rapt/block_mask.hpp"
#include "rapt/cache.hpp"
#include "rapt/dtype.hpp"
#include "rapt/error.hpp"
#include "rapt/expr.hpp"
#include "rapt/function.hpp"
#include "rapt/merge.hpp"
#include "rapt/options.hpp"
#include "rapt/plan.hpp"
#include "rapt/stream.hpp"
#include "rapt/tensor.hpp"
#include "rapt/threads.hpp"
#include "rapt/version.hpp"
