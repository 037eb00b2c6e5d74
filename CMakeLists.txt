cmake_minimum_required(VERSION 3.18)
project(ggtool LANGUAGES CXX)

option(GGTOOL_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GGTOOL_EMULATE_AVX512 "Run the AVX-512 kernels through SIMDe, to test them on any AVX2 processor" OFF)
option(GGTOOL_EVEX_VNNI "Encode the AVX-VNNI kernels' products for AVX-512, to test them on such a processor" OFF)

if(CMAKE_CXX_COMPILER_FRONTEND_VARIANT STREQUAL "MSVC" OR MSVC)
  message(FATAL_ERROR "ggtool needs GCC 11 or Clang 15, or newer. On Windows use WSL2, or clang++.")
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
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

nanobind_add_module(_native NOMINSIZE NOSTRIP
  ${native}/bindings.cpp ${native}/choose.cpp ${native}/executor.cpp
  ${native}/codecs/codec_bindings.cpp ${native}/codecs/encode_blocks.cpp ${native}/codecs/gguf_blocks.cpp
  ${native}/os.cpp ${native}/profile.cpp
  ${native}/repack/repack_cpu.cpp ${native}/repack/repack_gpu.cpp ${native}/thread_pool.cpp)
target_link_libraries(_native PRIVATE settings Threads::Threads)

# The linker keeps the first copy of an inline function, so the plainest set is added first.
function(add_kernel_set name header)
  add_library(${name} OBJECT ${native}/kernel_set.cpp)
  target_compile_definitions(${name} PRIVATE GG_SIMD_HEADER="simd/${header}.h" GG_KERNEL_SET=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PRIVATE settings)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

add_kernel_set(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_compile_definitions(settings INTERFACE GG_X86)
  set(avx2_flags -mavx2 -mfma -mf16c)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # On Windows GCC spills wide vectors with aligned moves to a stack that it cannot align.
    list(APPEND avx2_flags -Wa,-muse-unaligned-vector-move)
  endif()
  add_kernel_set(avx2 avx2 ${avx2_flags})
  add_kernel_set(avx_vnni avx2 ${avx2_flags} -mavxvnni -DGG_AVX_VNNI)
  if(GGTOOL_EVEX_VNNI)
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
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  target_compile_definitions(settings INTERFACE GG_ARM)
  add_kernel_set(neon neon -march=armv8.2-a+dotprod)
endif()

install(TARGETS _native LIBRARY DESTINATION ggtool)
install(DIRECTORY kernels recipes DESTINATION ggtool)
