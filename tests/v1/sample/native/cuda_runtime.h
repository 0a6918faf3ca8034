// SPDX-License-Identifier: Apache-2.0
// Just enough CUDA to run csrc/cuda_draw.cu on a CPU, compiled as C++.
//
// Each thread of a block is a fibre that runs until it must wait. The order is
// reshuffled on every sweep, so a missing barrier tends to give a wrong result, and a
// barrier that not all threads reach gives a launch error. There is no copy and no
// synchronise here, so the library stops compiling if it ever asks for one.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <random>
#include <vector>

#define __global__
#define __launch_bounds__(...)
#define __shared__ static

struct dim3 {
  unsigned x;
  dim3(unsigned size = 1) : x(size) {}
};
inline dim3 threadIdx, blockIdx, blockDim;

namespace emulation {

constexpr unsigned kWarpSize = 32;
constexpr size_t kStackSize = 1 << 16;

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Fibre {
  std::unique_ptr<char[]> stack{new char[kStackSize]};
  jmp_buf resume;
  bool started = false, finished = false;
  const Barrier* barrier = nullptr;
  unsigned generation = 0;
  uint64_t offered = 0;
};

inline std::vector<Fibre> fibres;
inline std::vector<Barrier> warp_barriers;
inline Barrier block_barrier;
inline std::function<void()> body;
inline jmp_buf scheduler;

inline void wait(Barrier& barrier, unsigned size) {
  Fibre& self = fibres[threadIdx.x];
  self.barrier = &barrier;
  self.generation = barrier.generation;
  if (++barrier.arrived == size) barrier = {0, barrier.generation + 1};
  if (!_setjmp(self.resume)) _longjmp(scheduler, 1);
}

inline void run_fibre() {
  body();
  fibres[threadIdx.x].finished = true;
  _longjmp(scheduler, 1);
}

// A context makes the stack. Jumps then switch with no system call.
inline void enter(Fibre& fibre) {
  if (_setjmp(scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fibre.stack.get(), 0, kStackSize};
  makecontext(&context, run_fibre, 0);
  setcontext(&context);
}

inline bool run_block() {
  fibres.resize(blockDim.x);
  warp_barriers.assign(blockDim.x / kWarpSize, {});
  block_barrier = {};
  std::vector<unsigned> order;
  for (Fibre& fibre : fibres) {
    fibre.started = fibre.finished = false;
    order.push_back(unsigned(order.size()));
  }
  std::minstd_rand random(blockIdx.x + 1);
  for (bool moved = true; moved;) {
    moved = false;
    std::shuffle(order.begin(), order.end(), random);
    for (const unsigned thread : order) {
      Fibre& fibre = fibres[thread];
      if (fibre.finished) continue;
      if (fibre.started && fibre.barrier->generation == fibre.generation) continue;
      threadIdx.x = thread;
      enter(fibre);
      moved = true;
    }
  }
  return std::all_of(fibres.begin(), fibres.end(), [](auto& f) { return f.finished; });
}

}  // namespace emulation

inline void __syncthreads() { emulation::wait(emulation::block_barrier, blockDim.x); }

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) {
  using namespace emulation;
  Barrier& warp = warp_barriers[threadIdx.x / kWarpSize];
  fibres[threadIdx.x].offered = value;
  wait(warp, kWarpSize);
  const T taken = T(fibres[threadIdx.x ^ distance].offered);
  wait(warp, kWarpSize);
  return taken;
}

template <class T>
T atomicAdd(T* target, T value) {
  return __atomic_fetch_add(target, value, __ATOMIC_RELAXED);
}

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) {
  return "threads are stuck at a barrier";
}

template <class Argument>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config,
                               void (*kernel)(Argument), const Argument& argument) {
  blockDim = config->blockDim;
  emulation::body = [&] { kernel(argument); };
  for (blockIdx.x = 0; blockIdx.x < config->gridDim.x; ++blockIdx.x) {
    if (!emulation::run_block()) return cudaErrorLaunchFailure;
  }
  return cudaSuccess;
}
