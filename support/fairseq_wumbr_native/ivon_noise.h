// Standard normal numbers as a function of (key, position), with the same bits on every machine.
//
// Threefry-2x32-20 (Salmon et al., 2011) turns a counter into two random words, and Box-Muller
// turns those into two normal numbers. The logarithm, exponential, sine and cosine are written out
// because libm's neither vectorise nor round alike everywhere.
#pragma once

#include <cstdint>
#include <cstring>

#define NOISE_INLINE inline __attribute__((always_inline))

namespace noise {

// Part of the stream's definition: counter c of a block fills positions c and c + kBlock / 2.
constexpr int kBlock = 256;

template <class To, class From>
NOISE_INLINE To same_bits(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

// For a positive normal x. With x = m 2^e and s = (m - 1) / (m + 1), log m = 2 atanh s.
NOISE_INLINE float log(float x) {
    const int32_t bits = same_bits<int32_t>(x);
    const int32_t e = (bits - 0x3f3504f3) >> 23;  // puts m between 1 / sqrt 2 and sqrt 2
    const float m = same_bits<float>(bits - e * (1 << 23));
    const float s = (m - 1) / (m + 1), q = s * s;
    const float series = 2 + q * (2.f / 3 + q * (2.f / 5 + q * (2.f / 7 + q * (2.f / 9))));
    return float(e) * 0.69314718f + s * series;
}

// Saturates beyond |x| = 87, where the result would leave the normal floats.
NOISE_INLINE float exp(float x) {
    x = x < -87.f ? -87.f : x;
    x = x > 87.f ? 87.f : x;
    const int32_t e = int32_t(x * 1.44269504f + 127.5f) - 127;
    // ln 2 in two parts, of which the first multiplies exactly.
    const float r = x - float(e) * 0.693359375f + float(e) * 2.12194440e-4f;
    const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    const float series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * tail)));
    return series * same_bits<float>((e + 127) * (1 << 23));
}

NOISE_INLINE void threefry(uint64_t key, uint32_t& a, uint32_t& b) {
    constexpr int rotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
    const uint32_t low = uint32_t(key), high = uint32_t(key >> 32);
    const uint32_t schedule[3] = {low, high, low ^ high ^ 0x1bd11bdau};
    a += low;
    b += high;
#pragma GCC unroll 20
    for (int round = 0; round < 20; ++round) {
        const int rotation = rotations[round % 8];
        a += b;
        b = ((b << rotation) | (b >> (32 - rotation))) ^ a;
        if (round % 4 == 3) {
            const int injection = round / 4 + 1;
            a += schedule[injection % 3];
            b += schedule[(injection + 1) % 3] + injection;
        }
    }
}

// Writes the kBlock numbers of the stream `key` from position `start`, a multiple of kBlock.
NOISE_INLINE void fill_block(uint64_t key, int64_t start, float* __restrict out) {
    constexpr int kPairs = kBlock / 2;
    const uint64_t counter = uint64_t(start) / 2;
    uint32_t radial[kPairs], angular[kPairs];
    for (int i = 0; i < kPairs; ++i) {
        uint32_t a = uint32_t(counter) + i, b = uint32_t(counter >> 32);
        threefry(key, a, b);
        radial[i] = a;
        angular[i] = b;
    }
    float radius[kPairs];
    for (int i = 0; i < kPairs; ++i) {
        const float uniform = (float(int32_t(radial[i] >> 1)) + 0.5f) * 0x1p-31f;
        radius[i] = __builtin_sqrtf(-2 * log(uniform));
    }
    for (int i = 0; i < kPairs; ++i) {
        // Half the angle lies within pi / 2, where short Taylor series are exact to rounding.
        const float t = float(int32_t(angular[i])) * (1.57079633f * 0x1p-31f), q = t * t;
        const float s_tail = -1.f / 5040 + q * (1.f / 362880 - q * (1.f / 39916800));
        const float s = t * (1 + q * (-1.f / 6 + q * (1.f / 120 + q * s_tail)));
        const float c_tail = 1.f / 40320 + q * (-1.f / 3628800 + q * (1.f / 479001600));
        const float c = 1 + q * (-0.5f + q * (1.f / 24 + q * (-1.f / 720 + q * c_tail)));
        out[i] = radius[i] * ((c - s) * (c + s));
        out[i + kPairs] = radius[i] * (2 * s * c);
    }
}

}  // namespace noise
