// SPDX-License-Identifier: Apache-2.0
#include "cpu_draw.h"

#include <dlfcn.h>

#include <atomic>
#include <new>
#include <vector>

namespace exact_draw {
namespace {

struct Job {
  const Step& step;
  CpuTeam team;
  std::atomic<int64_t> next_row{0};
  std::atomic<bool> out_of_memory{false};
};

// Every pass then reads float32 from the cache, and is compiled only once.
template <class Logit>
const float* as_float32(const Job& job, int64_t index) {
  const Logit* logits = logits_of<Logit>(job.step, index);
  if (logits == nullptr) return nullptr;
  static thread_local std::vector<float> buffer;
  const int64_t size = job.step.vocabulary;
  buffer.resize(size);
  float* out = buffer.data();
  job.team.vectorised([=] {
    for (int64_t i = 0; i < size; ++i) out[i] = to_float(logits[i]);
  });
  return out;
}

void sample_rows(void* argument) {
  Job& job = *static_cast<Job*>(argument);
  const Step& step = job.step;
  SampleScratch scratch;
  try {
    for (int64_t i; (i = job.next_row++) < step.num_rows;) {
      const float* logits = step.logit_type == kFloat32 ? logits_of<float>(step, i)
                            : step.logit_type == kBFloat16
                                ? as_float32<BFloat16>(job, i)
                                : as_float32<Float16>(job, i);
      sample_row(job.team, step, i, logits, scratch);
    }
  } catch (const std::bad_alloc&) {
    job.out_of_memory = true;
  }
}

}  // namespace

void draw_on_cpu(const Batch& batch, int64_t num_positions) {
  const CpuTeam team;
  const Generators generators(batch.base_seed, batch.base_seed_size);
  DrawScratch scratch;
  for (int64_t i = 0; i < num_positions; ++i) {
    draw_position(team, batch, generators, i, scratch);
  }
}

bool sample_on_cpu(const Step& step, int num_threads, Simd simd) {
  // vLLM pins torch's OpenMP threads to cores, so new threads would all share the
  // caller's core. Borrow that pool. GNU, LLVM and Intel runtimes all export this
  // entry, and looking it up spares a validator without torch the dependency.
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto parallel =
      reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  Job job{step, CpuTeam{simd}};
  if (parallel != nullptr && num_threads > 1 && step.num_rows > 1) {
    parallel(sample_rows, &job, unsigned(num_threads), 0);
  } else {
    sample_rows(&job);
  }
  return !job.out_of_memory;
}

}  // namespace exact_draw
