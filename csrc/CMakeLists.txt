# Run by setup.py, which passes XSIMD_INCLUDE_DIR, SOURCE_HASH and, if it found one, NVCC.
cmake_minimum_required(VERSION 3.24)
project(fastdet LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
# Without fused multiply-adds, IoU is bit-identical on every back end.
add_compile_options(-ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
Python_add_library(_C MODULE WITH_SOABI bindings.cpp cpu/runtime.cpp cpu/sort.cpp)
target_link_libraries(_C PRIVATE pybind11::headers)

if(APPLE)
  # The symbols come from the libomp that torch has loaded; a second one would abort the process.
  target_compile_options(_C PRIVATE -Xclang -fopenmp)
else()
  target_link_libraries(_C PRIVATE gomp)  # with clang too: it is the runtime that torch loads
endif()

file(GLOB cpu_kernels CONFIGURE_DEPENDS cpu/*.cpp)
list(FILTER cpu_kernels EXCLUDE REGEX "/(runtime|sort)\\.cpp$")

function(add_instruction_set name)
  add_library(${name} OBJECT ${cpu_kernels})
  target_include_directories(${name} SYSTEM PRIVATE "${XSIMD_INCLUDE_DIR}")
  target_compile_definitions(${name} PRIVATE FASTDET_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(_C PRIVATE ${name})
  set(built_for ${built_for} ${name} PARENT_SCOPE)
endfunction()

# First, so that the linker keeps the baseline's copy of any function that several sets share.
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt -mtune=haswell)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx2_flags} -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl)
  target_compile_definitions(_C PRIVATE FASTDET_X86)
endif()

if(NVCC)
  # nvcc is called directly: CMake's own CUDA support does not know the layout of NVIDIA's wheels.
  file(GLOB cuda_kernels CONFIGURE_DEPENDS cuda/*.cu)
  # In a file, so that the tests inspect code that is compiled in the same way.
  file(STRINGS cuda/nvcc-options.txt nvcc_options)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS cuda/nvcc-options.txt)
  foreach(source IN LISTS cuda_kernels)
    cmake_path(GET source FILENAME name)
    add_custom_command(
      OUTPUT ${name}.o
      COMMAND "${NVCC}" -c "${source}" -o ${name}.o -MD -MF ${name}.d -I "${PROJECT_SOURCE_DIR}" -ccbin "${CMAKE_CXX_COMPILER}"
              ${nvcc_options} ${NVCC_TARGETS}
      DEPFILE ${name}.d
      VERBATIM)
    target_sources(_C PRIVATE ${name}.o)
  endforeach()
  # Static, so that the extension loads on a machine without a driver.
  target_link_libraries(_C PRIVATE "${CUDART_STATIC}" ${CMAKE_DL_LIBS} rt pthread)
  target_link_options(_C PRIVATE -Wl,--exclude-libs,ALL)
  target_compile_definitions(_C PRIVATE FASTDET_CUDA)
  list(APPEND built_for "cuda (${CUDA_TARGET_NAMES})")
endif()

list(JOIN built_for ", " built_for)
set_source_files_properties(bindings.cpp PROPERTIES
  COMPILE_DEFINITIONS "FASTDET_BUILT_FOR=\"${built_for}\";FASTDET_SOURCE_HASH=\"${SOURCE_HASH}\"")
