// Loops that write or read every word of a buffer as fast as memory allows. They are C, so that the peers share them.
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef uint32_t Lanes __attribute__((vector_size(32), aligned(4), may_alias));

__attribute__((always_inline)) static inline void write_lanes(uint32_t* words, size_t count, uint32_t first) {
  Lanes next = {0, 1, 2, 3, 4, 5, 6, 7};
  next += first;
  size_t i = 0;
  for (; i + 16 <= count; i += 16, next += 16) {
    Lanes* const at = (Lanes*)(words + i);
    at[0] = next;
    at[1] = next + 8;
  }
  for (; i < count; ++i) words[i] = first + (uint32_t)i;
}

__attribute__((always_inline)) static inline uint32_t sum_lanes(const uint32_t* words, size_t count) {
  uint32_t sum = 0;
  size_t i = 0;
  if (count >= 32) {
    Lanes a = {0}, b = {0}, c = {0}, d = {0};
    for (; i + 32 <= count; i += 32) {
      const Lanes* const at = (const Lanes*)(words + i);
      a += at[0];
      b += at[1];
      c += at[2];
      d += at[3];
    }
    a += b + c + d;
    for (int lane = 0; lane < 8; ++lane) sum += a[lane];
  }
  for (; i < count; ++i) sum += words[i];
  return sum;
}

#if defined(__x86_64__)
#define SWEEP_WIDE __attribute__((target("avx2")))
#define SWEEP_CAN_BE_WIDE __builtin_cpu_supports("avx2")
#else
#define SWEEP_WIDE
#define SWEEP_CAN_BE_WIDE 0
#endif

SWEEP_WIDE static inline void write_wide(uint32_t* words, size_t count, uint32_t first) {
  write_lanes(words, count, first);
}

SWEEP_WIDE static inline uint32_t sum_wide(const uint32_t* words, size_t count) { return sum_lanes(words, count); }

/// Makes the words count up from `first`.
static inline void sweep_write(uint32_t* words, size_t count, uint32_t first) {
  if (SWEEP_CAN_BE_WIDE) {
    write_wide(words, count, first);
  } else {
    write_lanes(words, count, first);
  }
}

/// Reads every word, and tells whether they add up to what `sweep_write` wrote.
static inline int sweep_read(const uint32_t* words, size_t count, uint32_t first) {
  const uint32_t expected = (uint32_t)((uint64_t)count * (count - 1) / 2) + ((uint32_t)count * first);
  return expected == (SWEEP_CAN_BE_WIDE ? sum_wide(words, count) : sum_lanes(words, count));
}

/// Whether each word is what `sweep_write` wrote there.
static inline int sweep_matches(const uint32_t* words, size_t count, uint32_t first) {
  uint32_t difference = 0;
  for (size_t i = 0; i < count; ++i) difference |= words[i] ^ (first + (uint32_t)i);
  return difference == 0;
}
