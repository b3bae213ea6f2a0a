"""Configuring the build: the limit on jobs, the compiler check, host projects and GoogleTest.

The files in cmake/ are included in a project of a few lines, so that the library is not compiled.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import DEADLINE_SECONDS

ROOT = Path(__file__).parents[3]
GIB = 2**30
NO_LIMIT = 2**63 - 4096  # How the first version of control groups says so.
GENERATORS = ["Ninja", "Unix Makefiles"]

# Stands in for a compiler: notes how many copies of itself run, and writes an empty object.
COUNTING_COMPILER = """\
folder=$(dirname "$0")
mkdir "$folder/running.$$"
sleep 0.2
ls -d "$folder"/running.* | wc -l >> "$folder/counts"
rmdir "$folder/running.$$"
while [ "$1" != -o ]; do shift; done
touch "$2"
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")


def include(name):
    return f'include("{ROOT / "cmake" / name}.cmake")'


def refusal(result):
    """The message of a failed configuration, which must be its only error and one line."""
    assert result.returncode != 0
    (message,) = re.findall(r"CMake Error.*\n((?:  .*\n)+)", result.stderr)
    (line,) = message.strip().splitlines()
    return line


class Project:
    def __init__(self, folder):
        self.folder = folder

    def cmake(self, *arguments, **environment):
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("CMAKE_", "MAKE", "MAX_JOBS"))
        }
        inherited["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{inherited['PATH']}"
        return subprocess.run(
            ["cmake", *arguments],
            cwd=self.folder,
            env=inherited | environment,
            capture_output=True,
            text=True,
            timeout=DEADLINE_SECONDS,
            check=False,
        )

    def configure(self, *lines, language="NONE", generator="Ninja", **environment):
        head = ["cmake_minimum_required(VERSION 3.21)", f"project(toy {language})"]
        system = f'set(RAPT_SYSTEM_ROOT "{self.folder}" CACHE PATH "")'
        write(self.folder, {"CMakeLists.txt": "\n".join([*head, system, *lines])})
        return self.cmake("-S.", "-Bbuild", "-G", generator, **environment)

    def set_free_memory(self, gibibytes):
        available = f"MemAvailable:   {int(gibibytes * GIB) // 1024} kB"
        write(self.folder, {"proc/meminfo": f"MemTotal: 999999999 kB\nMemFree: 1 kB\n{available}"})

    def jobs(self, **environment):
        result = self.configure(include("Jobs"), **environment)
        assert result.returncode == 0, result.stderr
        return int(re.search(r"Compile jobs: at most (\d+)", result.stdout)[1])

    def most_compilers_at_once(self, generator, **environment):
        """Builds six files as on a machine with 64 cores."""
        sources = {f"{number}.cpp": "" for number in range(6)}
        write(self.folder, {**sources, "compiler.sh": COUNTING_COMPILER})
        for result in (
            self.configure(
                f'set(CMAKE_CXX_COMPILER_LAUNCHER sh "{self.folder}/compiler.sh")',
                include("Jobs"),
                f"add_library(toy OBJECT {' '.join(sources)})",
                language="CXX",
                generator=generator,
                **environment,
            ),
            self.cmake("--build", "build", "--parallel", "64"),
        ):
            assert result.returncode == 0, result.stdout + result.stderr
        counts = (self.folder / "counts").read_text().split()
        assert len(counts) == len(sources)
        return max(map(int, counts))


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "a folder")
    project.set_free_memory(64)
    return project


class TestJobs:
    @pytest.mark.parametrize(("gibibytes", "jobs"), [(64, 64), (3.9, 3), (0.2, 1)])
    def test_each_job_gets_a_gibibyte_of_free_memory(self, project, gibibytes, jobs):
        project.set_free_memory(gibibytes)
        assert project.jobs() == jobs

    @pytest.mark.parametrize(
        ("max_jobs", "jobs"), [("1", 1), (" 010 ", 10), ("", 64), ("500", 64), ("9" * 30, 64)]
    )
    def test_max_jobs_only_lowers_the_limit(self, project, max_jobs, jobs):
        assert project.jobs(MAX_JOBS=max_jobs) == jobs

    def test_max_jobs_is_read_at_each_configuration(self, project):
        assert [project.jobs(MAX_JOBS="2"), project.jobs()] == [2, 64]

    @pytest.mark.parametrize("max_jobs", ["0", "-2", "1.5", "four", "2 4", "2;4"])
    def test_a_bad_max_jobs_is_refused_in_one_sentence(self, project, max_jobs):
        assert refusal(project.configure(include("Jobs"), MAX_JOBS=max_jobs)) == (
            "The environment variable MAX_JOBS must be a whole number of at least 1, "
            f"but it is '{max_jobs}'."
        )

    @pytest.mark.parametrize(
        ("files", "jobs"),
        [
            ({"a/b/memory.max": "max"}, 64),
            ({"a/b/memory.max": 4 * GIB, "a/b/memory.current": GIB}, 3),
            ({"a/b/memory.max": 9 * GIB, "a/memory.max": 2 * GIB}, 2),
            ({"a/b/memory.max": GIB, "a/b/memory.current": 2 * GIB}, 1),
            ({"memory.max": 5 * GIB}, 5),
            ({"elsewhere/memory.max": GIB}, 64),
            (
                {
                    "a/b/memory.max": 8 * GIB,
                    "a/b/memory.current": 8 * GIB,
                    "a/b/memory.stat": f"inactive_file {4 * GIB}\nactive_file {2 * GIB}",
                },
                6,
            ),
            ({"memory/c/memory.limit_in_bytes": NO_LIMIT}, 64),
            (
                {
                    "memory/c/memory.limit_in_bytes": 4 * GIB,
                    "memory/c/memory.usage_in_bytes": 3 * GIB,
                    "memory/c/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
                },
                2,
            ),
        ],
        ids=[
            "unlimited",
            "partly-used",
            "tighter-parent",
            "overdrawn",
            "container",
            "another-group",
            "file-cache",
            "v1-unlimited",
            "v1",
        ],
    )
    def test_free_memory_ends_at_the_control_groups_limit(self, project, files, jobs):
        write(project.folder, {"proc/self/cgroup": "4:memory:/c\n1:cpu:/elsewhere\n0::/a/b"})
        write(project.folder / "sys/fs/cgroup", files)
        assert project.jobs() == jobs

    def test_a_system_without_procfs_is_asked_through_cmake(self, project):
        shutil.rmtree(project.folder / "proc")
        assert project.jobs() >= 1

    @pytest.mark.parametrize("generator", GENERATORS)
    def test_max_jobs_of_one_runs_one_compiler_at_a_time(self, project, generator):
        assert project.most_compilers_at_once(generator, MAX_JOBS="1") == 1

    @pytest.mark.parametrize("generator", GENERATORS)
    def test_many_cores_and_little_memory_run_few_compilers(self, project, generator):
        project.set_free_memory(2.5)
        assert project.most_compilers_at_once(generator) <= 2

    def test_under_make_the_compiler_gets_its_arguments_and_its_errors_show(self, project):
        write(project.folder, {"a.cpp": 'static_assert(sizeof(TEXT) != 6, "came whole");'})
        project.configure(
            include("Jobs"),
            "add_library(toy OBJECT a.cpp)",
            r'target_compile_definitions(toy PRIVATE "TEXT=\"a b\;c\"")',
            language="CXX",
            generator="Unix Makefiles",
        )
        result = project.cmake("--build", "build")
        assert result.returncode != 0
        assert re.search(r"static.assert.* failed.*came whole", result.stderr)

    @pytest.mark.parametrize("generator", GENERATORS)
    def test_a_parent_project_keeps_control_of_its_build(self, project, generator):
        result = project.configure(
            f'add_subdirectory("{ROOT}" rapt)',
            "get_property(pools GLOBAL PROPERTY JOB_POOLS)",
            "get_property(pool TARGET rapt PROPERTY JOB_POOL_COMPILE)",
            "get_property(launcher TARGET rapt PROPERTY CXX_COMPILER_LAUNCHER)",
            'message(STATUS "Taken over: [${pools}${pool}${launcher}]")',
            language="CXX",
            generator=generator,
            MAX_JOBS="the parent's own",
        )
        assert result.returncode == 0, result.stderr
        assert "Taken over: []" in result.stdout


class TestInAHostProject:
    @staticmethod
    def configure(project, *settings, included=True):
        """A host with one program. Returns the arguments that compile each file, by its name."""
        write(project.folder, {"host.cpp": "int main() {}"})
        result = project.configure(
            "set(CMAKE_EXPORT_COMPILE_COMMANDS ON)",
            "enable_testing()",
            *settings,
            f'add_subdirectory("{ROOT}" rapt)' if included else "add_library(rapt INTERFACE)",
            "" if included else "add_library(rapt::rapt ALIAS rapt)",
            "add_executable(host host.cpp)",
            "target_link_libraries(host PRIVATE rapt::rapt)",
            language="CXX",
            CXXFLAGS="",
        )
        assert result.returncode == 0, result.stderr
        commands = json.loads((project.folder / "build/compile_commands.json").read_text())
        return {Path(each["file"]).name: shlex.split(each["command"]) for each in commands}

    def test_the_hosts_settings_stay_as_they_were(self, project):
        def settings():
            lines = (project.folder / "build/CMakeCache.txt").read_text().splitlines()
            ours = r"rapt_|RAPT_|CMAKE_NUMBER_OF_MAKEFILES|CMAKE_HAVE_|FIND_PACKAGE_MESSAGE|//"
            return {line for line in lines if not re.match(ours, line)}

        alone = self.configure(project, included=False)["host.cpp"], settings()
        with_rapt = self.configure(project)["host.cpp"], settings()

        assert with_rapt[1] == alone[1]
        assert set(alone[0]) <= set(with_rapt[0])
        assert set(with_rapt[0]) - set(alone[0]) <= {f"-I{ROOT / 'include'}", "-std=gnu++20"}

    def test_it_gets_no_tests_and_no_install_rules(self, project):
        self.configure(project)
        tests = project.cmake("-E", "chdir", "build", "ctest", "--show-only")
        installed = project.cmake("--install", "build", "--prefix", "prefix")

        assert "Total Tests: 0" in tests.stdout
        assert installed.returncode == 0, installed.stderr
        assert not (project.folder / "prefix").exists()

    def test_a_host_that_exports_a_library_can_install_rapt_too(self, project):
        self.configure(
            project,
            "set(RAPT_INSTALL ON)",
            "add_library(engine STATIC host.cpp)",
            "target_link_libraries(engine PUBLIC rapt::rapt)",
            "install(TARGETS engine EXPORT engine)",
            "install(EXPORT engine DESTINATION cmake)",
        )
        (exported,) = project.folder.glob("build/CMakeFiles/Export/**/engine.cmake")
        assert 'INTERFACE_LINK_LIBRARIES "rapt::rapt"' in exported.read_text()

    @pytest.mark.parametrize(
        ("setting", "levels"),
        [("", ["-O3"]), ("set(CMAKE_BUILD_TYPE Debug)", []), ("set(CMAKE_CXX_FLAGS -O1)", ["-O1"])],
    )
    def test_rapt_is_optimised_unless_the_host_chooses(self, project, setting, levels):
        command = self.configure(project, setting)["kernels.cpp"]
        assert [argument for argument in command if argument.startswith("-O")] == levels

    def test_the_hosts_unity_build_joins_none_of_rapts_files(self, project):
        commands = self.configure(project, "set(CMAKE_UNITY_BUILD ON)")
        assert {"kernels.cpp", "validate.cpp"} <= commands.keys()


class TestCompiler:
    @staticmethod
    def configure(project, name, version, *lines):
        return project.configure(
            f"set(CMAKE_CXX_COMPILER_ID {name})",
            f"set(CMAKE_CXX_COMPILER_VERSION {version})",
            "set(CMAKE_SIZEOF_VOID_P 8)",
            "set(RAPT_HAS_CXX20_LIBRARY TRUE)",
            *lines,
            include("Compiler"),
        )

    @pytest.mark.parametrize(
        ("name", "version"), [("GNU", "11.1.0"), ("GNU", "100.1"), ("Clang", "14.0.0")]
    )
    def test_the_oldest_compilers_and_newer_ones_pass(self, project, name, version):
        assert self.configure(project, name, version).returncode == 0

    @pytest.mark.parametrize(
        ("name", "version", "setting", "words"),
        [
            ("GNU", "10.5.0", "", "GCC 11 or Clang 14 or newer, but .* is GCC 10.5.0"),
            ("GNU", "9.4.0", "", "is GCC 9.4.0, so set CXX"),
            ("Clang", "13.0.1", "", "is Clang 13.0.1"),
            ("MSVC", "19.40", "set(MSVC 1)", "is MSVC 19.40"),
            ("Clang", "18.1", "set(MSVC 1)", "is Clang 18.1 with Microsoft's options"),
            ("NVHPC", "24.1", "", "is NVHPC 24.1"),
            ("GNU", "12.2", "set(CMAKE_SIZEOF_VOID_P 4)", "64-bit target, .* a 32-bit one"),
            ("Clang", "14.0", "set(RAPT_HAS_CXX20_LIBRARY 0)", r"C\+\+20 standard library"),
        ],
    )
    def test_others_are_refused_in_one_sentence(self, project, name, version, setting, words):
        assert re.search(words, refusal(self.configure(project, name, version, setting)))

    @pytest.mark.parametrize(("version", "passes"), [(15007, False), (160000, True)])
    def test_libcxx_must_be_16_or_newer(self, tmp_path, version, passes):
        """libstdc++ ignores the macro by which libc++ tells its version."""
        lines = ["cmake_minimum_required(VERSION 3.21)", "project(host CXX)", include("Compiler")]
        write(tmp_path, {"CMakeLists.txt": "\n".join(lines)})
        result = Project(tmp_path).cmake("-B", "build", CXXFLAGS=f"-D_LIBCPP_VERSION={version}")
        assert result.returncode == 0 if passes else "libc++ 16 or newer" in refusal(result)


class TestGoogleTest:
    @staticmethod
    def configure(project):
        return project.configure(
            f'set(RAPT_GOOGLETEST_SOURCE "{project.folder}/sources" CACHE PATH "")',
            include("GoogleTest"),
            "get_target_property(main GTest::gtest_main TYPE)",
            "get_target_property(mock GTest::gmock TYPE)",
            language="CXX",
        )

    def test_it_is_built_from_the_folder_that_is_named(self, project):
        libraries = [f"add_library({name} a.cpp)" for name in ("gtest", "gtest_main", "gmock")]
        write(project.folder / "sources", {"CMakeLists.txt": "\n".join(libraries), "a.cpp": ""})
        result = self.configure(project)
        assert result.returncode == 0, result.stderr

    def test_missing_sources_give_the_line_that_installs_them(self, project):
        assert refusal(self.configure(project)).endswith("sudo apt-get install googletest")
