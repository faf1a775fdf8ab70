#pragma once
#ifndef COTERIE_WARN_IN_HEADERS
#pragma GCC system_header
#endif

#include <bit>
#include <cstdint>

namespace coterie {

/// An IEEE 754 binary16 number, for storage: compute in `float`. Conversion rounds to nearest, ties to even.
struct Float16 {
  std::uint16_t bits = 0;

  constexpr Float16() = default;
  constexpr Float16(float value) noexcept : bits(narrow(value)) {}

  constexpr operator float() const noexcept {
    const std::uint32_t sign = (bits & 0x8000U) << 16U;
    const std::uint32_t rest = bits & 0x7fffU;
    if (rest >= 0x7c00U) return std::bit_cast<float>(sign | 0x7f800000U | (rest << 13U));
    if (rest >= 0x0400U) return std::bit_cast<float>(sign | ((rest << 13U) + rebias));
    return std::bit_cast<float>(sign | std::bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F));
  }

 private:
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;

  static constexpr std::uint16_t narrow(float value) noexcept {
    const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> 16U) & 0x8000U;
    const std::uint32_t rest = std::bit_cast<std::uint32_t>(value) & 0x7fffffffU;
    std::uint32_t magnitude = 0;
    if (rest > 0x7f800000U) {
      magnitude = 0x7e00U;
    } else if (rest >= std::bit_cast<std::uint32_t>(65520.0F)) {
      magnitude = 0x7c00U;
    } else if (rest >= std::bit_cast<std::uint32_t>(0x1p-14F)) {
      magnitude = (rest - rebias + 0x0fffU + ((rest >> 13U) & 1U)) >> 13U;
    } else {
      // The last bit of a float near 0.5 is worth 2^-24, so the addition itself rounds to a subnormal's precision.
      magnitude = std::bit_cast<std::uint32_t>(std::bit_cast<float>(rest) + 0.5F) - std::bit_cast<std::uint32_t>(0.5F);
    }
    return static_cast<std::uint16_t>(sign | magnitude);
  }
};

/// The upper half of a `float`, for storage: compute in `float`. Conversion rounds to nearest, ties to even.
struct BFloat16 {
  std::uint16_t bits = 0;

  constexpr BFloat16() = default;
  constexpr BFloat16(float value) noexcept : bits(narrow(std::bit_cast<std::uint32_t>(value))) {}

  constexpr operator float() const noexcept { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

 private:
  static constexpr std::uint16_t narrow(std::uint32_t wide) noexcept {
    if ((wide & 0x7fffffffU) > 0x7f800000U) return static_cast<std::uint16_t>((wide >> 16U) | 0x40U);
    return static_cast<std::uint16_t>((wide + 0x7fffU + ((wide >> 16U) & 1U)) >> 16U);
  }
};

}  // namespace coterie
