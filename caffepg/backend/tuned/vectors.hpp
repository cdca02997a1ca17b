// Vectors of floats, as wide as the instruction set that this is compiled for.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace vectors {

// Load and Store move only the first `count` lanes. Min and Max give `b` if either is NaN.
#if defined(__AVX512F__)

using Vector = __m512;
inline __mmask16 First(int count) { return (1u << count) - 1; }
inline Vector Load(const float* from, int count) {
  return count == 16 ? _mm512_loadu_ps(from) : _mm512_maskz_loadu_ps(First(count), from);
}
inline void Store(float* to, Vector v, int count) {
  count == 16 ? _mm512_storeu_ps(to, v) : _mm512_mask_storeu_ps(to, First(count), v);
}
inline Vector Min(Vector a, Vector b) { return _mm512_min_ps(a, b); }
inline Vector Max(Vector a, Vector b) { return _mm512_max_ps(a, b); }

#elif defined(__AVX2__)

using Vector = __m256;
inline __m256i First(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
inline Vector Load(const float* from, int count) {
  return count == 8 ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, First(count));
}
inline void Store(float* to, Vector v, int count) {
  count == 8 ? _mm256_storeu_ps(to, v) : _mm256_maskstore_ps(to, First(count), v);
}
inline Vector Min(Vector a, Vector b) { return _mm256_min_ps(a, b); }
inline Vector Max(Vector a, Vector b) { return _mm256_max_ps(a, b); }

#else

using Vector = __m128;
inline Vector Load(const float* from, int count) {
  if (count == 4) return _mm_loadu_ps(from);
  return Vector{count > 0 ? from[0] : 0, count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
inline void Store(float* to, Vector v, int count) {
  if (count == 4) return _mm_storeu_ps(to, v);
  for (int lane = 0; lane < count; ++lane) to[lane] = v[lane];
}
inline Vector Min(Vector a, Vector b) { return _mm_min_ps(a, b); }
inline Vector Max(Vector a, Vector b) { return _mm_max_ps(a, b); }

#endif

constexpr int kLanes = sizeof(Vector) / sizeof(float);
using Integers = decltype(Vector{} < Vector{});

inline Vector Filled(float x) { return x - Vector{}; }

// Calls work(i, count) for each vector among n floats. In all but the last call, count is a constant.
template <class Work>
__attribute__((always_inline)) inline void ForEach(long n, Work work) {
  long i = 0;
  for (; i + kLanes <= n; i += kLanes) work(i, kLanes);
  if (i < n) work(i, n - i);
}

// Sets to[i] = function(from[i]...), a vector at a time. `to` may be one of `from`.
template <class Function, class... Floats>
inline void Map(long n, float* to, Function function, const Floats*... from) {
  ForEach(n, [&](long i, int count) { Store(to + i, function(Load(from + i, count)...), count); });
}

// Returns the sum of function(from[i]...), which must be 0 for zeros. The order of the additions is
// the same for any width of vector, so that MPI ranks on different CPUs clip their gradients alike.
template <class Function, class... Floats>
inline float Total(long n, Function function, const Floats*... from) {
  constexpr int kSums = 64;
  Vector sums[kSums / kLanes] = {};
  for (long i = 0; i < n; i += kSums) {
#pragma GCC unroll 16
    for (int v = 0; v < kSums / kLanes; ++v) {
      const long first = i + v * kLanes, count = std::min<long>(n - first, kLanes);
      if (count > 0) sums[v] += function(Load(from + first, count)...);
    }
  }
  float lanes[kSums];
  std::memcpy(lanes, sums, sizeof lanes);
#pragma GCC unroll 6
  for (int half = kSums / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) lanes[i] += lanes[i + half];
  }
  return lanes[0];
}

// The lanes form groups of COUNT units, and a unit has UNIT lanes. In each group, the result has the
// even units (ODD = 0) or the odd units of `a`, and then those of `b`. This is one instruction for
// single lanes within a block of four lanes, and for whole blocks.
template <int ODD, int UNIT, int COUNT, int... LANE>
inline Vector Alternate(Vector a, Vector b, std::integer_sequence<int, LANE...>) {
  constexpr auto source = [](int lane) {
    const int unit = 2 * (lane / UNIT % COUNT) + ODD, group = lane - lane % (UNIT * COUNT);
    return unit / COUNT * kLanes + group + unit % COUNT * UNIT + lane % UNIT;
  };
  return __builtin_shuffle(a, b, Integers{source(LANE)...});
}
constexpr std::make_integer_sequence<int, kLanes> kEachLane;
constexpr int kBlocks = kLanes / 4;

// Turns `count` vectors into count / COUNT vectors, by adding up the units within each group.
template <int UNIT, int COUNT>
__attribute__((always_inline)) inline void AddUnits(Vector* vectors, int count) {
#pragma GCC unroll 2
  for (int left = count / 2; left >= count / COUNT; left /= 2) {
#pragma GCC unroll 8
    for (int i = 0; i < left; ++i) {
      const Vector a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] =
          Alternate<0, UNIT, COUNT>(a, b, kEachLane) + Alternate<1, UNIT, COUNT>(a, b, kEachLane);
    }
  }
}

// Lane i of the result is the sum of the lanes of square[i].
__attribute__((always_inline)) inline Vector Sums(Vector* square) {
  AddUnits<1, 4>(square, kLanes);
  AddUnits<4, kBlocks>(square, kBlocks);
  return square[0];
}

// Transposes the units within each group of COUNT vectors, which are UNIT vectors apart.
template <int UNIT, int COUNT>
__attribute__((always_inline)) inline void TransposeUnits(Vector* vectors) {
#pragma GCC unroll 2
  for (int round = 1; round < COUNT; round *= 2) {
    Vector next[COUNT];
#pragma GCC unroll 2
    for (int i = 0; i < COUNT / 2; ++i) {
      const Vector a = vectors[2 * i * UNIT], b = vectors[(2 * i + 1) * UNIT];
      next[i] = Alternate<0, UNIT, COUNT>(a, b, kEachLane);
      next[i + COUNT / 2] = Alternate<1, UNIT, COUNT>(a, b, kEachLane);
    }
#pragma GCC unroll 4
    for (int i = 0; i < COUNT; ++i) vectors[i * UNIT] = next[i];
  }
}

__attribute__((always_inline)) inline void Transpose(Vector* square) {
#pragma GCC unroll 4
  for (int block = 0; block < kBlocks; ++block) TransposeUnits<1, 4>(square + 4 * block);
#pragma GCC unroll 4
  for (int lane = 0; lane < 4; ++lane) TransposeUnits<4, kBlocks>(square + lane);
}

inline Vector Clamped(Vector x, float low, float high) {
  return Min(Filled(high), Max(Filled(low), x));  // NaN passes through
}

// This is a rational fit on [-9, 9], beyond which tanh is 1 in float32. Its error is below 5e-7.
__attribute__((always_inline)) inline Vector Tanh(Vector x) {
  x = Clamped(x, -9, 9);
  const Vector u = x * x;
  const Vector p =
      1.f + u * (0.133839805f + u * (3.49899631e-3f + u * (2.06612665e-5f + u * 1.34198276e-8f)));
  const Vector q =
      1.f + u * (0.467173019f + u * (2.58902073e-2f + u * (3.29103876e-4f + u * 7.80473167e-7f)));
  return Clamped(x * p / q, -1, 1);
}

// The function that follows a product.
struct Activation {
  enum Kind { kNone, kTanh, kRelu } kind = kNone;
  float slope = 0;  // of a ReLU below zero

  Vector Relu(Vector x, Vector value) const { return x > 0.f ? value : slope * value; }

  template <Kind KIND>
  Vector Gradient(Vector y, Vector dy) const {
    return KIND == kTanh ? dy * (1.f - y * y) : Relu(y, dy);
  }

  void Forward(long n, const float* x, float* y) const {
    if (kind == kTanh) Map(n, y, [](Vector x) { return Tanh(x); }, x);
    if (kind == kRelu) Map(n, y, [*this](Vector x) { return Relu(x, x); }, x);
  }
  void Backward(long n, const float* x, const float* y, const float* dy, float* dx) const {
    if (kind == kTanh) Map(n, dx, [*this](Vector y, Vector dy) { return Gradient<kTanh>(y, dy); }, y, dy);
    if (kind == kRelu) Map(n, dx, [*this](Vector x, Vector dy) { return Relu(x, dy); }, x, dy);
  }
};

// Computes exp(x) as 2^n exp(r) with |r| <= ln(2) / 2, and with a Taylor series for exp(r). The
// result is 0 below -87, and infinite above 88.4.
inline Vector Exp(Vector x) {
  const Vector bounded = Clamped(x, -87, 89);
  const Integers biased = __builtin_convertvector(bounded * 1.44269504f + 127.5f, Integers);
  const Vector n = __builtin_convertvector(biased - 127, Vector);
  const Vector r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  const Vector tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const Vector series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)));
  return x < -87.f ? Vector{} : series * Vector(biased << 23);
}

// For finite x >= 1, computes log(x) as n ln(2) + 2 artanh((m - 1) / (m + 1)) with m = x / 2^n.
inline Vector Log(Vector x) {
  const Integers n = (Integers(x) - Integers(Filled(0.70710678f))) >> 23;
  const Vector m = Vector(Integers(x) - (n << 23)), s = (m - 1.f) / (m + 1.f), u = s * s;
  const Vector series = 2.f + u * (2.f / 3 + u * (2.f / 5 + u * (2.f / 7 + u * (2.f / 9))));
  return x == x ? __builtin_convertvector(n, Vector) * 0.693147181f + s * series : x;
}

}  // namespace vectors
