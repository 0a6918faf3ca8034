// SPDX-License-Identifier: Apache-2.0
// A team of one CPU thread. See exact_draw.h for what the methods do.
#pragma once

#include <algorithm>
#include <functional>

#include "vocabulary_passes.h"

namespace exact_draw {

enum class Simd { kBaseline, kAvx2, kAvx512 };

// Each of these inlines `f` and compiles it for one instruction set.
template <class F>
__attribute__((flatten, noinline)) void run_baseline(F f) {
  f();
}

#ifdef __x86_64__
template <class F>
__attribute__((flatten, target("avx2,fma"))) void run_avx2(F f) {
  f();
}

template <class F>
__attribute__((flatten, target("avx512f,avx512bw,avx512dq,avx512vl,fma"))) void
run_avx512(F f) {
  f();
}
#endif

inline Simd best_simd() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
    return Simd::kBaseline;
  const bool avx512 =
      __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return avx512 ? Simd::kAvx512 : Simd::kAvx2;
#else
  return Simd::kBaseline;
#endif
}

struct CpuTeam {
  Simd simd = best_simd();

  template <class F>
  void vectorised(F f) const {
#ifdef __x86_64__
    if (simd == Simd::kAvx512) return run_avx512(f);
    if (simd == Simd::kAvx2) return run_avx2(f);
#endif
    run_baseline(f);
  }

  template <class F>
  void for_each(int count, F f) const {
    for (int i = 0; i < count; ++i) f(i);
  }

  template <class F>
  auto once(F f) const {
    return f();
  }

  template <class T>
  T fetch_add(T* target, T value) const {
    return (*target += value) - value;
  }

  void top(const uint64_t* keys, int count, int k, uint64_t* out) const {
    if (count > (simd == Simd::kBaseline ? 16 : 256)) {
      std::partial_sort_copy(keys, keys + count, out, out + k, std::greater<>());
      return;
    }
    // Counting is quadratic, but it vectorises and has no branch to mispredict. A
    // group of keys and their ranks stay in registers while all keys pass by.
    vectorised([=] {
      constexpr int kGroup = 32;
      for (int first = 0; first < count; first += kGroup) {
        const int size = std::min(kGroup, count - first);
        uint64_t group[kGroup] = {}, ranks[kGroup] = {};
        std::copy_n(keys + first, size, group);
        for (int j = 0; j < count; ++j) {
          for (int i = 0; i < kGroup; ++i) ranks[i] += keys[j] > group[i];
        }
        for (int i = 0; i < size; ++i) {
          if (ranks[i] < uint64_t(k)) out[ranks[i]] = group[i];
        }
      }
    });
  }

  template <class Map, class Op, class F>
  void reduce(Chunks chunks, Map map, Op op, F f) const {
    vectorised([=] {
      for (int chunk = 0; chunk < chunks.count; ++chunk) {
        decltype(map(0)) value = 0;
        for (int32_t id = chunks.begin(chunk), end = chunks.end(chunk); id < end;
             ++id) {
          value = op(value, map(id));
        }
        f(chunk, value);
      }
    });
  }

  template <class Which, class Map, class F>
  void visit(Chunks chunks, int count, Which which, Map map, F f) const {
    vectorised([=] {
      uint32_t values[kSlots];
      for (int i = 0; i < count; ++i) {
        const int32_t begin = chunks.begin(which(i)),
                      size = chunks.end(which(i)) - begin;
        uint32_t any = 0;
        for (int j = 0; j < size; ++j) any |= values[j] = map(begin + j);
        for (int j = 0; any && j < size; ++j) {
          if (values[j]) f(begin + j, values[j]);
        }
      }
    });
  }
};

}  // namespace exact_draw
