# Builds each kernel file into one fatbin for every GPU from Turing to Blackwell.
#   cmake -S . -B build && cmake --build build && export CZSL_RT_KERNELS=$PWD/build
# This is optional: without it, czsl-rt compiles the same sources with NVRTC when it first meets a GPU.
cmake_minimum_required(VERSION 3.22)
set(CMAKE_CUDA_ARCHITECTURES 75 80 86 87 89 90 100 120 CACHE STRING "The SM versions to build for")
project(czsl_rt_kernels LANGUAGES CUDA)

foreach(sm IN LISTS CMAKE_CUDA_ARCHITECTURES)
  list(APPEND targets "-gencode=arch=compute_${sm},code=sm_${sm}")
endforeach()
# PTX of the newest too, which later GPUs compile for themselves.
list(GET CMAKE_CUDA_ARCHITECTURES -1 newest)
list(APPEND targets "-gencode=arch=compute_${newest},code=compute_${newest}")

foreach(name resize shortlist)
  set(source "${PROJECT_SOURCE_DIR}/kernels/${name}.cu")
  # No fused multiply-add: the resize weights must round as Pillow's do.
  add_custom_command(
    OUTPUT ${name}.fatbin
    COMMAND ${CMAKE_CUDA_COMPILER} -fatbin -std=c++17 --fmad=false -lineinfo -Werror all-warnings ${targets}
            -o ${name}.fatbin "${source}"
    DEPENDS "${source}"
    VERBATIM)
  list(APPEND fatbins ${name}.fatbin)
endforeach()
add_custom_target(kernels ALL DEPENDS ${fatbins})
