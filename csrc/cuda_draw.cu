// SPDX-License-Identifier: Apache-2.0
// The CUDA library: one block for each row, behind a C interface. A call queues one
// kernel on the caller's stream and returns null, or the text of an error. It
// allocates nothing, copies nothing and never waits.
#include "cuda_team.h"
#include "sample_logits.h"

namespace exact_draw {
namespace {

// Two blocks fit a multiprocessor, so an H100 holds 256 rows at once.
constexpr int kSampleThreads = 512;
constexpr int kDrawThreads = 64;

template <class Logit>
__global__ void __launch_bounds__(kSampleThreads, 2) sample_kernel(Step step) {
  __shared__ SampleScratch scratch;
  sample_row(BlockTeam{}, step, blockIdx.x, logits_of<Logit>(step, blockIdx.x),
             scratch);
}

__global__ void draw_kernel(Batch batch) {
  __shared__ DrawScratch scratch;
  const Generators generators(batch.base_seed, batch.base_seed_size);
  draw_position(BlockTeam{}, batch, generators, blockIdx.x, scratch);
}

template <class Argument>
const char* launch(void (*kernel)(Argument), const Argument& argument, int64_t blocks,
                   int threads, int device, void* stream) {
  if (blocks == 0) return nullptr;
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(unsigned(blocks));
  config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream);
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) error = cudaLaunchKernelEx(&config, kernel, argument);
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

}  // namespace

#define DRAW_EXPORT extern "C" __attribute__((visibility("default")))

DRAW_EXPORT const char* exact_draw_sample(const Step* step, int device, void* stream) {
  const auto kernel = step->logit_type == kFloat32    ? sample_kernel<float>
                      : step->logit_type == kBFloat16 ? sample_kernel<BFloat16>
                                                      : sample_kernel<Float16>;
  return launch(kernel, *step, step->num_rows, kSampleThreads, device, stream);
}

// The draw alone, on parsed positions: how a GPU is checked against the corpus.
DRAW_EXPORT const char* exact_draw_packed(const Batch* batch, int64_t num_positions,
                                          int device, void* stream) {
  return launch(draw_kernel, *batch, num_positions, kDrawThreads, device, stream);
}

}  // namespace exact_draw
