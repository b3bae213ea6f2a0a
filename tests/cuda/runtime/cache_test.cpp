// The disk cache of kernels.
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <set>

#include "cuda/jit/kernel_cache.hpp"
#include "process.hpp"

namespace rapt::test {
namespace {

using cuda::CacheEntry;
using cuda::Recipe;

constexpr std::array<cuda::Header, 1> headers{{{"a.hpp", "int a;"}}};

class DiskCache : public testing::Test {
 protected:
  DiskCache() { set("RAPT_CACHE_DIR", folder.path()); }

  const ScratchFolder folder;
  const Recipe recipe{{"kernel", "text"}, 80, headers, {"-a", "-b"}, "compiler"};
  const cuda::Compiled compiled{{"machine\0code\0", 13}, "a\nlog"};
};

TEST_F(DiskCache, ReturnsWhatWasLastWritten) {
  EXPECT_EQ(CacheEntry(recipe).read(), std::nullopt);
  CacheEntry(recipe).write({"a longer and older cubin", "and its log"});
  CacheEntry(recipe).write(compiled);
  EXPECT_EQ(CacheEntry(recipe).read(), compiled);
  EXPECT_EQ(folder.count_files(), 1);
}

TEST_F(DiskCache, MakesItsFolders) {
  set("RAPT_CACHE_DIR", folder.path() + "/a/b/");
  CacheEntry(recipe).write(compiled);
  EXPECT_EQ(CacheEntry(recipe).read(), compiled);
}

TEST_F(DiskCache, OthersMayReadButNeverWrite) {
  set("RAPT_CACHE_DIR", folder.path() + "/a/b");
  in_child([&] {
    umask(0);
    const CacheEntry entry(recipe);
    entry.write(compiled);
    const auto mode = [](const std::string& path) {
      struct stat status{};
      return stat(path.c_str(), &status) == 0 ? status.st_mode & 0777U : 0U;
    };
    EXPECT_EQ(mode(entry.path()), 0644U);
    EXPECT_EQ(mode(folder.path() + "/a"), 0755U);
    EXPECT_EQ(mode(folder.path() + "/a/b"), 0755U);
  });
}

TEST_F(DiskCache, KeyCoversTheWholeRecipe) {
  constexpr std::array<cuda::Header, 3> others{
      {{"b.hpp", "int a;"}, {"a.hpp", "int b;"}, {"a.hppi", "nt a;"}}};
  std::vector<Recipe> recipes(11, recipe);
  recipes[1].source.kernel = "other";
  recipes[2].source.text = "test";
  recipes[3].architecture = 86;
  recipes[4].options = {"-a"};
  recipes[5].options = {"-a-", "b"};
  recipes[6].compiler = "another";
  for (std::size_t n = 0; n < others.size(); ++n) recipes[7 + n].headers = {&others.at(n), 1};
  recipes[10].source.is_specific = true;
  std::set<std::string> paths;
  for (const Recipe& changed : recipes) paths.insert(CacheEntry(changed).path());
  EXPECT_EQ(paths.size(), recipes.size());
}

TEST_F(DiskCache, NoticesEveryFlippedBitAndEveryTruncation) {
  const CacheEntry entry(recipe);
  entry.write(compiled);
  const std::string sound = read_file(entry.path());
  std::vector<std::string> damaged{sound + '\0', std::string(sound.size(), '\0')};
  for (std::size_t at = 0; at < sound.size(); ++at) {
    damaged.push_back(sound.substr(0, at));
    for (int bit = 0; bit < 8; ++bit)
      damaged.emplace_back(sound)[at] = static_cast<char>(sound[at] ^ (1 << bit));
  }
  for (const std::string& bytes : damaged) {
    write_file(entry.path(), bytes);
    ASSERT_EQ(entry.read(), std::nullopt);
  }
  entry.write(compiled);
  EXPECT_EQ(entry.read(), compiled);
}

TEST_F(DiskCache, NoticesAnotherKernelsFile) {
  Recipe other = recipe;
  other.architecture = 90;
  CacheEntry(other).write(compiled);
  write_file(CacheEntry(recipe).path(), read_file(CacheEntry(other).path()));
  EXPECT_EQ(CacheEntry(recipe).read(), std::nullopt);
}

TEST_F(DiskCache, BearsAnEntryThatIsNoFile) {
  const CacheEntry entry(recipe);
  for (const auto make : {mkdir, mkfifo}) {
    std::remove(entry.path().c_str());
    ASSERT_EQ(make(entry.path().c_str(), 0700), 0);
    in_child([&] { EXPECT_EQ(entry.read(), std::nullopt); });
    entry.write(compiled);
    EXPECT_EQ(folder.count_files(), entry.read() ? 1 : 0);
  }
}

TEST_F(DiskCache, ServesWhenReadOnly) {
  CacheEntry(recipe).write(compiled);
  ASSERT_EQ(chmod(folder.path().c_str(), 0555), 0);
  in_child([&] {
    constexpr uid_t nobody = 65534;  // Permissions do not hold root back.
    ASSERT_TRUE(geteuid() != 0 || seteuid(nobody) == 0);
    CacheEntry(recipe).write({"another", ""});
    EXPECT_EQ(CacheEntry(recipe).read(), compiled);
  });
  chmod(folder.path().c_str(), 0700);
}

TEST_F(DiskCache, BearsAFolderThatCannotBeMade) {
  write_file(folder.path() + "/file", "");
  set("RAPT_CACHE_DIR", folder.path() + "/file/cache");
  CacheEntry(recipe).write(compiled);
  EXPECT_EQ(CacheEntry(recipe).read(), std::nullopt);
}

TEST_F(DiskCache, LeavesNothingOnAFullDisk) {
  in_child([&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit few_bytes{.rlim_cur = 5, .rlim_max = 5};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &few_bytes), 0);
    CacheEntry(recipe).write(compiled);
  });
  EXPECT_EQ(folder.count_files(), 0);
}

TEST_F(DiskCache, ManyProcessesNeverSeePartOfAnEntry) {
  set("RAPT_CACHE_DIR", folder.path() + "/made/by/all");
  in_children(12, [&] {
    const std::string mine(50'000, static_cast<char>(getpid()));
    for (int round = 0; round < 20; ++round) {
      CacheEntry(recipe).write({mine, ""});
      const std::string found = CacheEntry(recipe).read().value_or(compiled).cubin;
      ASSERT_TRUE(found == std::string(mine.size(), found.front()));
    }
  });
  EXPECT_EQ(folder.count_files(), 1);
}

TEST_F(DiskCache, FolderFollowsTheEnvironment) {
  in_child([&] {
    set("XDG_CACHE_HOME", "/caches");
    set("HOME", "/home/me");
    EXPECT_EQ(cuda::cache_folder(), folder.path());
    set("RAPT_CACHE_DIR", "");
    EXPECT_EQ(cuda::cache_folder(), "/caches/rapt");
    set("XDG_CACHE_HOME", "relative");
    EXPECT_EQ(cuda::cache_folder(), "/home/me/.cache/rapt");
    unsetenv("HOME");
    EXPECT_EQ(cuda::cache_folder(), std::nullopt);
    CacheEntry(recipe).write(compiled);
    EXPECT_EQ(CacheEntry(recipe).read(), std::nullopt);
  });
}

}  // namespace
}  // namespace rapt::test
