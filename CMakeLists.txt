# SPDX-License-Identifier: Apache-2.0
# The fork's libraries. None needs torch or upstream vLLM: see docs/design/architecture.md.
cmake_minimum_required(VERSION 3.26)
project(vllm_exact_draw LANGUAGES CXX)

option(VLLM_EXACT_DRAW_CUDA "Also build the CUDA library" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)
Python_add_library(_exact_draw MODULE USE_SABI 3.11 WITH_SOABI
                   csrc/python_module.cpp csrc/cpu_draw.cpp)
# No result depends on a flag. This one lets GCC vectorise comparisons of floats.
target_compile_options(_exact_draw PRIVATE -Wall -Wextra -fno-trapping-math)
target_link_libraries(_exact_draw PRIVATE ${CMAKE_DL_LIBS})

Python_add_library(_artifact_json MODULE USE_SABI 3.11 WITH_SOABI csrc/artifact_json.cpp)
target_compile_options(_artifact_json PRIVATE -Wall -Wextra)
install(TARGETS _exact_draw _artifact_json LIBRARY DESTINATION vllm)

if(VLLM_EXACT_DRAW_CUDA)
  # Those of upstream's wheel; the code for 8.0 also runs on 8.6 and 8.9. The last has
  # PTX too, which later GPUs compile when they load it.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90-real 100-real 110-real 120)
  endif()
  enable_language(CUDA)
  add_library(_exact_draw_cuda MODULE csrc/cuda_draw.cu)
  set_target_properties(_exact_draw_cuda PROPERTIES
    PREFIX "lib"
    OUTPUT_NAME exact_draw_cuda
    CUDA_STANDARD 17
    CUDA_RUNTIME_LIBRARY Static
    CUDA_VISIBILITY_PRESET hidden)
  install(TARGETS _exact_draw_cuda LIBRARY DESTINATION vllm)
endif()
