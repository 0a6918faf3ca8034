// SPDX-License-Identifier: Apache-2.0
// What lets one source compile for the CPU and for CUDA.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define DRAW_FN __device__ inline
#define DRAW_OUTLINED_FN __device__ __noinline__ inline
#define DRAW_CONSTEXPR __host__ __device__ constexpr
#define DRAW_TABLE static __device__ constexpr
#define DRAW_UNROLL _Pragma("unroll")
#else
#define DRAW_FN inline
#define DRAW_OUTLINED_FN __attribute__((noinline)) inline
#define DRAW_CONSTEXPR constexpr
#define DRAW_TABLE inline constexpr
#define DRAW_UNROLL _Pragma("GCC unroll 64")
#endif

namespace exact_draw {

using int128 = __int128;
using uint128 = unsigned __int128;

template <class T>
DRAW_FN T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
DRAW_FN T greater(T a, T b) {
  return a > b ? a : b;
}

template <class To, class From>
DRAW_FN To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace exact_draw
