#include "harness/subjects.hpp"

#include <gmock/gmock.h>

#include <array>
#include <fstream>
#include <map>
#include <stdexcept>

namespace rapt::test {

std::string build_subjects(const cuda::Source& source, int architecture) {
  if (!is_stand_in())
    throw std::runtime_error("these tests need the stand-in; run them with CTest");
  return cuda::compile(source, architecture).cubin;
}

CUfunction function_in(const std::string& image, const char* name) {
  CUmodule loaded = nullptr;
  CUfunction function = nullptr;
  RAPT_CALL_DRIVER(cuModuleLoadData, &loaded, image.data());
  RAPT_CALL_DRIVER(cuModuleGetFunction, &function, loaded, name);
  return function;
}

const std::string& subjects_for(int architecture) {
  static const cuda::Source source{"subjects",
                                   "#include \"harness/attention_kernel.hpp\"\n"
                                   "#include \"harness/small_kernels.hpp\"\n"};
  static std::map<int, std::string> images;
  std::string& image = images[architecture];
  if (image.empty()) image = build_subjects(source, architecture);
  return image;
}

CUfunction subject_named(const char* name, int gpu) {
  constexpr std::array architectures{90, 80, 80, 75};
  return function_in(subjects_for(architectures.at(gpu)), name);
}

std::vector<std::uint32_t> run_small(const char* name, const Shape& shape,
                                     std::vector<std::uint32_t> words, int a, int b, int gpu) {
  const InContext context(gpu);
  Mirror mirror(gpu);
  void* copy = mirror(MutableTensorView(words.data(), DType::u32, {std::ssize(words)}, {1})).data;
  const subject::Small call{static_cast<std::uint32_t*>(copy), a, b};
  require_success(launch(subject_named(name, gpu), shape, call), name);
  RAPT_CALL_DRIVER(cuCtxSynchronize);
  mirror.fetch();
  return words;
}

int line_named(const std::string& file, const std::string& name) {
  std::ifstream lines(RAPT_HARNESS_DIR "/" + file);
  const std::string comment = "// [" + name + ']';
  int number = 1;
  for (std::string line; std::getline(lines, line); ++number) {
    if (line.ends_with(comment)) return number;
  }
  throw std::invalid_argument(file + " has no line named " + name);
}

testing::AssertionResult faults(const std::string& pattern, FunctionRef<void()> body) {
  try {
    body();
  } catch (const std::runtime_error& error) {
    return testing::AssertionResult(testing::Value(error.what(), testing::ContainsRegex(pattern)))
           << "it threw \"" << error.what() << "\", against \"" << pattern << '"';
  }
  return testing::AssertionFailure() << "it threw nothing";
}

}  // namespace rapt::test
