#include "stand_in/modules.hpp"

#include <dlfcn.h>
#include <elf.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <map>
#include <string_view>

#include "stand_in/host_compiler.hpp"
#include "stand_in/streams.hpp"

namespace rapt::stand_in {
namespace {

/// Drivers before CUDA 12.1 take the lesser, and only Hopper's kernels may count on a later one.
constexpr int most_parameter_bytes = 4096;
constexpr int most_hopper_parameter_bytes = 32764;

struct Module {
  void* library;
  const Gpu* gpu;
  int architecture;
  bool is_sm_90a;
  std::list<Function> functions{};
};

std::list<Module>& modules() { return lasting<std::list<Module>>(); }

auto find_module(const void* handle) {
  const auto found = std::find_if(modules().begin(), modules().end(),
                                  [&](const Module& loaded) { return &loaded == handle; });
  require(found != modules().end(), CUDA_ERROR_INVALID_HANDLE, "that is not a module");
  return found;
}

template <class T>
T read_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return value;
}

Elf64_Ehdr header_of(const char* image) {
  require(std::strncmp(image, ELFMAG, SELFMAG) == 0, CUDA_ERROR_INVALID_IMAGE,
          "device kernel image is invalid");
  const auto header = read_at<Elf64_Ehdr>(image);
  require(header.e_entry == static_cast<Elf64_Addr>(fingerprint()), CUDA_ERROR_INVALID_IMAGE,
          "the image was not built by this stand-in with these flags");
  return header;
}

/// The driver is not told an image's size.
std::size_t size_of(const char* image, const Elf64_Ehdr& header) {
  const std::size_t table_end = header.e_shoff + header.e_shnum * sizeof(Elf64_Shdr);
  std::size_t size = table_end;
  for (std::size_t at = header.e_shoff; at < table_end; at += sizeof(Elf64_Shdr)) {
    const auto section = read_at<Elf64_Shdr>(image + at);
    if (section.sh_type != SHT_NOBITS) size = std::max(size, section.sh_offset + section.sh_size);
  }
  return size;
}

/// Neither the object nor its file is ever closed: work that was sent may still run it, and a
/// sanitizer's report reads its lines from the file. So GPUs that have the same code share them.
void* open_object(std::string_view image) {
  const std::size_t hash = std::hash<std::string_view>{}(image.substr(sizeof(Elf64_Ehdr)));
  void*& library = lasting<std::map<std::size_t, void*>>()[hash];
  if (library != nullptr) return library;

  const int file = memfd_create("kernel", MFD_CLOEXEC);
  require(file >= 0 && write(file, image.data(), image.size()) == std::ssize(image),
          CUDA_ERROR_OUT_OF_MEMORY, "the module could not be put in a file");
  const std::string path = "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
  library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library != nullptr) return library;
  close(file);
  throw Refusal(CUDA_ERROR_INVALID_IMAGE, dlerror());
}

}  // namespace

Function& function_of(CUfunction handle) {
  for (Module& loaded : modules()) {
    for (Function& function : loaded.functions) {
      if (reinterpret_cast<CUfunction>(&function) == handle) return function;
    }
  }
  throw Refusal(CUDA_ERROR_INVALID_HANDLE, "that is not a function");
}

}  // namespace rapt::stand_in

using namespace rapt::stand_in;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) {
  return answer([&] {
    const Gpu& gpu = current_gpu();
    require_no_capture("cuModuleLoadData");  // It may allocate and wait.
    const auto* bytes = static_cast<const char*>(image);
    const Elf64_Ehdr header = header_of(bytes);
    const int architecture = static_cast<int>(header.e_flags) & ~specific_target;
    const bool is_sm_90a = header.e_flags == sm_90a;
    require(
        architecture / 10 == gpu.model.architecture / 10 && architecture <= gpu.model.architecture,
        CUDA_ERROR_NO_BINARY_FOR_GPU,
        "code for sm_" + std::to_string(architecture) + (is_sm_90a ? "a" : "") +
            " cannot run on this GPU");
    modules().push_back(
        {open_object({bytes, size_of(bytes, header)}), &gpu, architecture, is_sm_90a});
    count(Event::module_load);
    *handle = reinterpret_cast<CUmodule>(&modules().back());
  });
}

CUresult cuModuleUnload(CUmodule handle) {
  return answer([&] { modules().erase(find_module(handle)); });
}

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule within, const char* name) {
  return answer([&] {
    Module& loaded = *find_module(within);
    void* symbol = dlsym(loaded.library, name);
    require(symbol != nullptr, CUDA_ERROR_NOT_FOUND, std::string("there is no kernel ") + name);
    const auto entry = reinterpret_cast<rapt::emulator::Entry (*)()>(symbol)();
    const int limit = loaded.is_sm_90a ? most_hopper_parameter_bytes : most_parameter_bytes;
    require(entry.parameter_bytes <= limit, CUDA_ERROR_INVALID_IMAGE,
            "the parameter has " + std::to_string(entry.parameter_bytes) +
                " bytes, and older drivers take " + std::to_string(limit));
    loaded.functions.push_back({name, entry, loaded.gpu, loaded.architecture, loaded.is_sm_90a});
    *handle = reinterpret_cast<CUfunction>(&loaded.functions.back());
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return answer([&] {
    Function& function = function_of(handle);
    require(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_NOT_SUPPORTED,
            "the stand-in lacks function attribute " + std::to_string(attribute));
    const int limit = function.gpu->model.shared_per_block_kib << 10;
    require(value >= 0 && value <= limit, CUDA_ERROR_INVALID_VALUE,
            "this GPU gives a block at most " + std::to_string(limit) + " bytes of shared memory");
    function.most_shared_bytes = value;
  });
}
