// SPDX-License-Identifier: Apache-2.0
// SHA-256 (FIPS 180-4), and the contract's generator on top of it.
#pragma once

#include "portable.h"

namespace exact_draw {

DRAW_TABLE uint32_t kSha256Rounds[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
    0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
    0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
    0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
    0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
    0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
    0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
    0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
    0xc67178f2};

class Sha256 {
 public:
  DRAW_FN void put(uint8_t byte) {
    uint32_t& word = block_[length_ / 4 % 16];
    word = word << 8 | byte;
    if (++length_ % 64 == 0) compress();
  }

  DRAW_FN void put_text(const char* text, int64_t size) {
    for (int64_t i = 0; i < size; ++i) put(uint8_t(text[i]));
  }

  DRAW_FN void put_big_endian(uint64_t value) {
    for (int shift = 56; shift >= 0; shift -= 8) put(uint8_t(value >> shift));
  }

  DRAW_FN void put_decimal(int64_t value) {
    if (value < 0) put('-');
    uint64_t rest = value < 0 ? 0 - uint64_t(value) : uint64_t(value);
    uint8_t digits[20];
    int count = 0;
    do digits[count++] = uint8_t('0' + rest % 10);
    while (rest /= 10);
    while (count) put(digits[--count]);
  }

  // The first 8 bytes of the digest. Ends the hash.
  DRAW_FN uint64_t finish() {
    const uint64_t bits = length_ * 8;
    put(0x80);
    while (length_ % 4) put(0);
    while (length_ % 64 != 56) {
      block_[length_ / 4 % 16] = 0;
      if ((length_ += 4) % 64 == 0) compress();
    }
    put_big_endian(bits);
    return uint64_t(state_[0]) << 32 | state_[1];
  }

 private:
  static DRAW_FN uint32_t rotate(uint32_t x, int n) { return x >> n | x << (32 - n); }

  DRAW_OUTLINED_FN void compress() {
    uint32_t w[16], v[8];
    for (int i = 0; i < 16; ++i) w[i] = block_[i];
    for (int i = 0; i < 8; ++i) v[i] = state_[i];
    DRAW_UNROLL
    for (int i = 0; i < 64; ++i) {
      if (i >= 16) {
        const uint32_t x = w[(i + 1) % 16], y = w[(i + 14) % 16];
        w[i % 16] += (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[(i + 9) % 16] +
                     (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
      }
      const uint32_t a = v[0], e = v[4];
      const uint32_t t1 = v[7] + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                          ((e & v[5]) ^ (~e & v[6])) + kSha256Rounds[i] + w[i % 16];
      const uint32_t t2 = (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) +
                          ((a & v[1]) ^ (a & v[2]) ^ (v[1] & v[2]));
      v[7] = v[6], v[6] = v[5], v[5] = e, v[4] = v[3] + t1;
      v[3] = v[2], v[2] = v[1], v[1] = a, v[0] = t1 + t2;
    }
    for (int i = 0; i < 8; ++i) state_[i] += v[i];
  }

  uint32_t state_[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                        0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  uint32_t block_[16] = {};
  uint64_t length_ = 0;
};

// The generators on "{base_seed}|{position}". They share the hash of the base seed.
class Generators {
 public:
  DRAW_FN Generators(const char* base_seed, int64_t size) {
    prefix_.put_text(base_seed, size);
    prefix_.put('|');
  }

  DRAW_FN uint64_t draw(int64_t position, uint64_t counter) const {
    Sha256 sha = prefix_;
    sha.put_decimal(position);
    sha.put_big_endian(counter);
    return sha.finish();
  }

 private:
  Sha256 prefix_;
};

}  // namespace exact_draw
