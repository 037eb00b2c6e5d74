cmake_minimum_required(VERSION 3.18)

string(CONCAT what_to_install "ggtool needs GCC 11 or Clang 15, or newer. On Windows, add \"Desktop development with "
  "C++\" and \"C++ Clang Compiler for Windows\" in the Visual Studio Installer, and leave CXX unset or name clang++.")
# CMake would choose Microsoft's compiler. Clang finds the headers and libraries itself, so any shell will do.
if(CMAKE_HOST_WIN32 AND NOT CMAKE_TOOLCHAIN_FILE)
  execute_process(COMMAND "$ENV{ProgramFiles\(x86\)}/Microsoft Visual Studio/Installer/vswhere.exe" -latest -utf8
    -products * -requires Microsoft.VisualStudio.Component.VC.Llvm.Clang -property installationPath
    OUTPUT_VARIABLE visual_studio OUTPUT_STRIP_TRAILING_WHITESPACE ENCODING UTF8)
  set(llvm "${visual_studio}/VC/Tools/Llvm/x64/bin")
  set(ENV{PATH} "$ENV{PATH};${llvm}")  # CMake insists on llvm-rc, and does not look beside the compiler
  if(NOT DEFINED ENV{CXX})
    find_program(CMAKE_CXX_COMPILER clang++ HINTS "${llvm}")
    if(NOT CMAKE_CXX_COMPILER)
      message(FATAL_ERROR "No clang++ was found. ${what_to_install}")
    endif()
  endif()
endif()
project(ggtool LANGUAGES CXX)

option(GGTOOL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GGTOOL_EMULATE_AVX512 "Run the AVX-512 kernels through SIMDe, to test them on any AVX2 processor" OFF)
set(GGTOOL_AVX_VNNI vex CACHE STRING
  "The encoding of the AVX-VNNI kernels' products: vex, evex to test them on an AVX-512 processor, or OFF for no such kernels")

if(MSVC OR (CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
    OR (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 15))
  message(FATAL_ERROR "${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_VERSION}) cannot build this. ${what_to_install}")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Static, because std::mutex crashes if the process has loaded an older msvcp140.dll.
set(CMAKE_MSVC_RUNTIME_LIBRARY MultiThreaded)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(native src/ggtool/native)
add_library(settings INTERFACE)
# A contracted multiply-add would round differently on each instruction set.
target_compile_options(settings INTERFACE -ffp-contract=off -fno-math-errno -fno-strict-aliasing -Wall -Wextra)
if(GGTOOL_SANITIZE)
  target_compile_options(settings INTERFACE -Og -g1 -fsanitize=address,undefined,float-cast-overflow
    -fno-sanitize-recover=all -fno-sanitize-address-use-after-scope)
  target_link_options(settings INTERFACE -fsanitize=address,undefined)
endif()

set(apart ${native}/codecs/codec_bindings.cpp ${native}/codecs/encode_blocks.cpp ${native}/codecs/gguf_blocks.cpp
  ${native}/os.cpp)
nanobind_add_module(_native STABLE_ABI NOMINSIZE NOSTRIP ${apart}
  ${native}/bindings.cpp ${native}/choose.cpp ${native}/executor.cpp ${native}/profile.cpp
  ${native}/repack/repack_cpu.cpp ${native}/repack/repack_gpu.cpp ${native}/thread_pool.cpp)
target_link_libraries(_native PRIVATE settings Threads::Threads)
# Much of these files' time goes on reading headers, which a unity build does once. The codecs' names and the
# macros of windows.h would clash with the rest.
get_directory_property(targets BUILDSYSTEM_TARGETS)  # nanobind's own library is among them
set_target_properties(${targets} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(${apart} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(MINGW)
  target_link_options(_native PRIVATE -static)
endif()

# The linker keeps the first copy of an inline function, so the plainest set is added first.
function(add_kernel_set name header)
  add_library(${name} OBJECT ${native}/kernel_set.cpp)
  target_compile_definitions(${name} PRIVATE GG_SIMD_HEADER="simd/${header}.h" GG_KERNEL_SET=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE settings)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernel_set(portable portable)
set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()
if(processor MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(settings INTERFACE GG_X86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # On Windows GCC spills wide vectors with aligned moves to a stack that it cannot align.
    list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  endif()
  add_kernel_set(avx2 avx2 ${avx2_flags})
  if(GGTOOL_AVX_VNNI)
    add_kernel_set(avx_vnni avx2 ${avx2_flags} -mavxvnni -DGG_AVX_VNNI)
  else()
    target_compile_definitions(settings INTERFACE GG_NO_AVX_VNNI)
  endif()
  if(GGTOOL_AVX_VNNI STREQUAL "evex")
    target_compile_definitions(settings INTERFACE GG_VNNI_ENCODING="evex")
  endif()
  if(GGTOOL_EMULATE_AVX512)
    target_compile_definitions(settings INTERFACE GG_AVX512_EMULATION="${CMAKE_SOURCE_DIR}/tests/native/avx512_emulation.h")
    add_kernel_set(avx512 avx512 ${avx2_flags} -Wno-psabi)
  else()
    # GCC 12 warns about the undefined vectors in its own intrinsics.
    add_kernel_set(avx512 avx512 ${avx2_flags} -mavx512f -mavx512bw -mavx512vl -mavx512dq -mavx512vnni
      $<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized -Wno-maybe-uninitialized>)
  endif()
elseif(processor MATCHES "aarch64|arm64|ARM64")
  target_compile_definitions(settings INTERFACE GG_ARM)
  add_kernel_set(neon neon $<$<NOT:$<PLATFORM_ID:Darwin>>:-march=armv8.2-a+dotprod>)  # Apple's baseline has it
endif()

install(TARGETS _native LIBRARY DESTINATION ggtool)
install(DIRECTORY kernels recipes DESTINATION ggtool)
