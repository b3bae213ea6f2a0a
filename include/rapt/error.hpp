#pragma once

#include <stdexcept>

#pragma GCC visibility push(default)
namespace rapt {

/// The base of everything that Rapt throws. An error comes before anything is written, unless only
/// a kernel can find it.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument has the wrong shape, value, device or address.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// An array has the wrong element type.
class ArgumentTypeError : public Error {
 public:
  using Error::Error;
};

/// A mask or score function read a table out of range, and the answer needed that value. For a
/// score function only the kernel can tell, so the outputs are then unspecified.
class IndexError : public Error {
 public:
  using Error::Error;
};

/// The back end that was asked for is unknown, or cannot run this problem on this machine. Or a
/// GPU's driver or compiler has failed.
class BackendError : public Error {
 public:
  using Error::Error;
};

/// The call is meaningful, but Rapt does not implement it.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// Memory for a plan or its workspace could not be had.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace rapt
#pragma GCC visibility pop
