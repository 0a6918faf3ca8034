# SPDX-License-Identifier: Apache-2.0
# Stands in for torch's own CMake package, which in torch's default Linux wheel
# demands a CUDA toolkit. The CPU kernels need only what every flavour has, so one
# binary loads beside any of them. run_python is upstream's, from cmake/utils.cmake.

run_python(TORCH_INSTALL_PREFIX "import torch; print(torch.__path__[0])"
  "Failed to locate torch")

add_library(torch INTERFACE IMPORTED)
target_include_directories(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/include"
  "${TORCH_INSTALL_PREFIX}/include/torch/csrc/api/include")
target_link_libraries(torch INTERFACE
  "${TORCH_INSTALL_PREFIX}/lib/libtorch_cpu.so"
  "${TORCH_INSTALL_PREFIX}/lib/libc10.so")
