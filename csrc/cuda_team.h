// SPDX-License-Identifier: Apache-2.0
// A team of one CUDA block. See exact_draw.h for what the methods do.
#pragma once

#include <cuda_runtime.h>

#include "vocabulary_passes.h"

namespace exact_draw {

struct BlockTeam {
  static constexpr int kWarpSize = 32;
  // Loads that a lane has in flight. A chunk is a multiple of kWarpSize * kBurst.
  static constexpr int kBurst = 8;

  template <class F>
  DRAW_FN void for_each(int count, F f) const {
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) f(i);
    __syncthreads();
  }

  template <class F>
  DRAW_FN auto once(F f) const {
    __shared__ decltype(f()) result;
    __syncthreads();
    if (threadIdx.x == 0) result = f();
    __syncthreads();
    return result;
  }

  DRAW_FN uint32_t fetch_add(uint32_t* target, uint32_t value) const {
    return atomicAdd(target, value);
  }

  DRAW_FN uint64_t fetch_add(uint64_t* target, uint64_t value) const {
    using Word = unsigned long long;
    return atomicAdd(reinterpret_cast<Word*>(target), Word(value));
  }

  DRAW_FN void top(const uint64_t* keys, int count, int k, uint64_t* out) const {
    for_each(count, [&](int i) {
      const uint64_t key = keys[i];
      int rank = 0;
      for (int j = 0; j < count; ++j) rank += keys[j] > key;
      if (rank < k) out[rank] = key;
    });
  }

  template <class Map, class Op, class F>
  DRAW_FN void reduce(Chunks chunks, Map map, Op op, F f) const {
    for_each_by_warp(chunks.count, [&](int chunk) {
      decltype(map(0)) value = 0;
      read_chunk(chunks, chunk, map,
                 [&](int32_t, auto next) { value = op(value, next); });
      for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
        value = op(value, __shfl_xor_sync(0xffffffff, value, distance));
      }
      if (threadIdx.x % kWarpSize == 0) f(chunk, value);
    });
  }

  template <class Which, class Map, class F>
  DRAW_FN void visit(Chunks chunks, int count, Which which, Map map, F f) const {
    for_each_by_warp(count, [&](int i) {
      read_chunk(chunks, which(i), map, [&](int32_t id, uint32_t value) {
        if (value) f(id, value);
      });
    });
  }

 private:
  // All lanes of a warp get the same indices.
  template <class F>
  DRAW_FN void for_each_by_warp(int count, F f) const {
    __syncthreads();
    for (int i = threadIdx.x / kWarpSize; i < count; i += blockDim.x / kWarpSize) f(i);
    __syncthreads();
  }

  // f(id, map(id)) for this lane's share of the chunk; the value is 0 past its end.
  template <class Map, class F>
  DRAW_FN void read_chunk(Chunks chunks, int chunk, Map map, F f) const {
    const int32_t end = chunks.end(chunk);
    for (int32_t first = chunks.begin(chunk) + threadIdx.x % kWarpSize; first < end;
         first += kWarpSize * kBurst) {
      decltype(map(0)) values[kBurst];
      DRAW_UNROLL
      for (int i = 0; i < kBurst; ++i) {
        // Clamped rather than skipped, so that no branch separates the loads.
        const int32_t id = first + i * kWarpSize;
        const auto value = map(lesser(id, end - 1));
        values[i] = id < end ? value : 0;
      }
      DRAW_UNROLL
      for (int i = 0; i < kBurst; ++i) f(first + i * kWarpSize, values[i]);
    }
  }
};

}  // namespace exact_draw
