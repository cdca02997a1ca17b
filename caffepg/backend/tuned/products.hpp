// Matrix products for small layers. A BLAS first copies its operands into panels, which pays for
// large matrices and takes 40% of the time for 64 x 64 ones. These read the operands in place.
#pragma once

#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))

namespace products {

inline bool Supported() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

// A matrix whose entry (i, j) is data[i * down + j * across], so that a transpose is free.
struct Strided {
  const float* data;
  long down, across;
  const float* Row(int i) const { return data + i * down; }
  long Column(int j) const { return j * across; }
  Strided From(int j) const { return {data + j * across, down, across}; }
};

// A matrix whose entry (i, j) is data[rows[i] + columns[j]], such as the patches of an image.
struct Gathered {
  const float* data;
  const int *rows, *columns;
  const float* Row(int i) const { return data + rows[i]; }
  long Column(int j) const { return columns[j]; }
  Gathered From(int j) const { return {data, rows, columns + j}; }
};

// What a product is added to: nothing, one row for all rows (down = 0), or a whole matrix.
struct Start {
  const float* data;
  long down;
};

// A tile of ROWS x 8 VECTORS results, kept in registers throughout.
template <int ROWS, int VECTORS, class A>
AVX2 inline void Tile(int i, int j, int n, int depth, A a, const float* b, Start start, float* c) {
  __m256 sums[ROWS][VECTORS];
  const float* left[ROWS];
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; ++r) {
    left[r] = a.Row(i + r);
#pragma GCC unroll 2
    for (int v = 0; v < VECTORS; ++v) {
      sums[r][v] = start.data ? _mm256_loadu_ps(start.data + (i + r) * start.down + j + 8 * v)
                              : _mm256_setzero_ps();
    }
  }
  const float* right = b + j;
  for (int k = 0; k < depth; ++k, right += n) {
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) {
      const __m256 factor = _mm256_set1_ps(left[r][a.Column(k)]);
#pragma GCC unroll 2
      for (int v = 0; v < VECTORS; ++v) {
        sums[r][v] = _mm256_fmadd_ps(factor, _mm256_loadu_ps(right + 8 * v), sums[r][v]);
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; ++r) {
#pragma GCC unroll 2
    for (int v = 0; v < VECTORS; ++v) _mm256_storeu_ps(c + long(i + r) * n + j + 8 * v, sums[r][v]);
  }
}

template <int ROWS, class A>
AVX2 inline void Band(int i, int n, int depth, A a, const float* b, Start start, float* c) {
  int j = 0;
  for (; j + 16 <= n; j += 16) Tile<ROWS, 2>(i, j, n, depth, a, b, start, c);
  if (j < n) Tile<ROWS, 1>(i, j, n, depth, a, b, start, c);
}

// c (m x n) = start + a (m x depth) b (depth x n), where 8 divides n.
template <class A = Strided>
AVX2 inline void Multiply(int m, int n, int depth, A a, const float* b, Start start, float* c) {
  const int slab = 64;  // rows of b at a time, so that they stay in the first cache
  for (int k = 0; k < depth; k += slab, start = {c, n}) {
    const int part = depth - k < slab ? depth - k : slab;
    const A left = a.From(k);
    const float* right = b + long(k) * n;
    int i = 0;
    for (; i + 6 <= m; i += 6) Band<6>(i, n, part, left, right, start, c);
    for (; i + 4 <= m; i += 4) Band<4>(i, n, part, left, right, start, c);
    for (; i + 2 <= m; i += 2) Band<2>(i, n, part, left, right, start, c);
    if (i < m) Band<1>(i, n, part, left, right, start, c);
  }
}

// total (n) += the sum of the m rows.
inline void AddRows(int m, int n, const float* rows, float* total) {
  if (n % 8 == 0) {
    const float one = 1.f;
    return Multiply(1, n, m, {&one, 0, 0}, rows, {total, 0}, total);
  }
  for (int j = 0; j < n; ++j) {
    float sum = 0;
    for (long i = 0; i < m; ++i) sum += rows[i * n + j];
    total[j] += sum;
  }
}

// Four dot products of length `depth`: those of `one` with the rows at others + r * step.
AVX2 inline __m128 FourDots(int depth, const float* one, const float* others, long step) {
  __m256 s0 = _mm256_setzero_ps(), s1 = s0, s2 = s0, s3 = s0;
  int k = 0;
  for (; k + 8 <= depth; k += 8) {
    const __m256 x = _mm256_loadu_ps(one + k);
    s0 = _mm256_fmadd_ps(x, _mm256_loadu_ps(others + k), s0);
    s1 = _mm256_fmadd_ps(x, _mm256_loadu_ps(others + step + k), s1);
    s2 = _mm256_fmadd_ps(x, _mm256_loadu_ps(others + 2 * step + k), s2);
    s3 = _mm256_fmadd_ps(x, _mm256_loadu_ps(others + 3 * step + k), s3);
  }
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(s0, s1), _mm256_hadd_ps(s2, s3));
  __m128 dots = _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
  for (; k < depth; ++k) {
    const float* column = others + k;
    dots += one[k] * _mm_setr_ps(column[0], column[step], column[2 * step], column[3 * step]);
  }
  return dots;
}

// y (m x n) = bias + x (m x depth) transpose(w (n x depth)), for few rows or few outputs.
AVX2 inline void Dots(int m, int n, int depth, const float* x, const float* w, const float* bias,
                      float* y) {
  const int fours = n / 4 * 4;
  for (long j = 0; j < fours; j += 4) {  // outermost, so that large weights are fetched once
    for (long i = 0; i < m; ++i) {
      const __m128 dots = FourDots(depth, x + i * depth, w + j * depth, depth);
      _mm_storeu_ps(y + i * n + j, dots + _mm_loadu_ps(bias + j));
    }
  }
  for (long j = fours; j < n; ++j) {  // the outputs that are left, for four rows at a time
    for (long i = 0; i < m;) {
      const int rows = i + 4 <= m ? 4 : 1;
      const __m128 dots = FourDots(depth, w + j * depth, x + i * depth, rows == 4 ? depth : 0);
      for (int r = 0; r < rows; ++r, ++i) y[i * n + j] = dots[r] + bias[j];
    }
  }
}

// to (n x m) = transpose(from (m x n)), in blocks of 4 x 4 where they fit.
AVX2 inline void Transpose(int m, int n, const float* from, float* to) {
  const int rows = m / 4 * 4, columns = n / 4 * 4;
  for (long i = 0; i < rows; i += 4) {
    for (long j = 0; j < columns; j += 4) {
      __m128 block[4];
      for (int r = 0; r < 4; ++r) block[r] = _mm_loadu_ps(from + (i + r) * n + j);
      _MM_TRANSPOSE4_PS(block[0], block[1], block[2], block[3]);
      for (int r = 0; r < 4; ++r) _mm_storeu_ps(to + (j + r) * m + i, block[r]);
    }
  }
  for (long i = 0; i < m; ++i) {
    for (long j = i < rows ? columns : 0; j < n; ++j) to[j * m + i] = from[i * n + j];
  }
}

}  // namespace products
