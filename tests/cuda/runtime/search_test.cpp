// The search for NVRTC.
#include <unistd.h>

#include "cuda/jit/nvrtc_search.hpp"
#include "process.hpp"

namespace rapt::test {
namespace {

using cuda::FoundNvrtc;
using cuda::Library;
using cuda::search_for_nvrtc;
using cuda::Version;

constexpr Version cuda_12{12, 0};
constexpr Version cuda_13{13, 0};

class Search : public testing::Test {
 protected:
  Search() { unsetenv("RAPT_NVRTC"); }

  /// Its file, or else the obstacle.
  static std::string outcome(const FoundNvrtc& found) {
    return found.obstacle.value_or(found.nvrtc ? found.nvrtc->api.library.path() : "");
  }

  const std::string folder_12 = scripted("cu12");
  const std::string folder_13 = scripted("cu13");
  const std::string file_12 = folder_12 + "/libnvrtc.so.12";
  const std::string file_13 = folder_13 + "/libnvrtc.so.13";
};

TEST_F(Search, TriesGivenFoldersBeforeToolkits) {
  in_child([] {
    set("CUDA_HOME", "/home");
    set("CUDA_PATH", "/path");
    cuda::set_nvrtc_folders({"/a", "/b"});
    const std::vector<std::string> expected{
        "/a",        "/b", "/home/lib64",           "/home/lib",          "/path/lib64",
        "/path/lib", "",   "/usr/local/cuda/lib64", "/usr/local/cuda/lib"};
    EXPECT_EQ(cuda::nvrtc_folders(), expected);
  });
}

TEST_F(Search, TakesTheFirstCopy) {
  in_child([&] {
    EXPECT_EQ(outcome(search_for_nvrtc(cuda_13, {scripted("absent"), folder_12, folder_13})),
              file_12);
  });
  in_child([&] { EXPECT_EQ(outcome(search_for_nvrtc({}, {folder_13, folder_12})), file_13); });
}

TEST_F(Search, PrefersALoadedCopy) {
  in_child([&] {
    const Library loaded(file_12);
    EXPECT_EQ(outcome(search_for_nvrtc(cuda_13, {folder_13})), file_12);
  });
}

TEST_F(Search, PassesOverWhatTheDriverCannotServe) {
  in_child([&] {
    EXPECT_EQ(outcome(search_for_nvrtc(cuda_12, {folder_13, folder_12})), file_12);
    EXPECT_FALSE(Library::is_loaded("libnvrtc.so.13"));
  });
  in_child([&] {
    const Library loaded(file_13);
    EXPECT_EQ(outcome(search_for_nvrtc(cuda_12, {folder_12})), file_12);
  });
}

TEST_F(Search, ExplainsACopyThatIsTooNew) {
  in_child([&] {
    const FoundNvrtc found = search_for_nvrtc(Version{12, 4}, {folder_13});
    EXPECT_TRUE(found.nvrtc);
    EXPECT_TRUE(says(found.obstacle, {"serves CUDA 12.4", "NVRTC 13.1", file_13, "release 580",
                                      "pip install --upgrade nvidia-cuda-nvrtc-cu12"}));
  });
}

TEST_F(Search, SaysWhatToInstallForTheDriver) {
  in_child([] {
    EXPECT_TRUE(says(search_for_nvrtc(cuda_12, {}).obstacle,
                     {"not found", "nvidia-cuda-nvrtc-cu12", "RAPT_NVRTC", "libnvrtc.so.12"}));
    EXPECT_TRUE(says(search_for_nvrtc(cuda_13, {}).obstacle, {"'nvidia-cuda-nvrtc==13.*'"}));
  });
}

TEST_F(Search, GoesOnPastABrokenCopyAndNamesIt) {
  const ScratchFolder broken;
  const std::string file = broken.path() + "/libnvrtc.so.13";
  write_file(file, "not a library");
  in_child([&] {
    EXPECT_TRUE(
        says(search_for_nvrtc(cuda_13, {broken.path()}).obstacle, {file + " cannot be used"}));
    EXPECT_EQ(outcome(search_for_nvrtc(cuda_13, {broken.path(), folder_13})), file_13);
  });
}

TEST_F(Search, OpensTheBuiltinsBesideTheFileItself) {
  const ScratchFolder links;
  ASSERT_EQ(symlink(file_13.c_str(), (links.path() + "/libnvrtc.so.13").c_str()), 0);
  in_child([&] {
    EXPECT_EQ(outcome(search_for_nvrtc(cuda_13, {links.path()})), file_13);
    EXPECT_TRUE(Library::is_loaded("libnvrtc-builtins.so.13.1"));
  });
}

TEST_F(Search, ObeysTheVariableOrBlamesIt) {
  in_child([&] {
    const Library loaded(file_13);
    const auto choosing = [&](const std::string& file, Version driver) {
      set("RAPT_NVRTC", file);
      return outcome(search_for_nvrtc(driver, {folder_12, folder_13}));
    };
    EXPECT_EQ(choosing(file_12, cuda_13), file_12);
    EXPECT_TRUE(says(choosing(file_13, cuda_12), {"serves CUDA 12.0", "chosen by RAPT_NVRTC"}));
    EXPECT_TRUE(
        says(choosing(scripted("absent"), cuda_13), {"RAPT_NVRTC names " + scripted("absent")}));
    EXPECT_TRUE(says(choosing(scripted("driver/libscripted.so"), cuda_13),
                     {"RAPT_NVRTC names", "no function nvrtcVersion"}));
  });
}

TEST_F(Search, TellsBuildsApartButNotCopies) {
  const ScratchFolder copied;
  const ScratchFolder patched;
  write_file(copied.path() + "/libnvrtc.so.12", read_file(file_12));
  write_file(patched.path() + "/libnvrtc.so.12", read_file(file_12) + "more");
  in_child([&] {
    const auto identity = [](const std::string& folder) {
      return cuda::Nvrtc(Library(folder + "/libnvrtc.so.12")).identity;
    };
    EXPECT_EQ(identity(folder_12), identity(copied.path()));
    EXPECT_NE(identity(folder_12), identity(patched.path()));
  });
}

}  // namespace
}  // namespace rapt::test
