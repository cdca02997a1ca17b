// Matrix products. A BLAS first copies both operands into panels, and then adds to its result. These
// products read the left operand in place, and start from the bias. Each entry is summed in the same
// order, however the work is split among threads.
#pragma once

#include <type_traits>

#include "threads.hpp"
#include "vectors.hpp"

namespace products {

using namespace vectors;

// A matrix whose entry (i, j) is data[i * down + j * across], so that a transpose is free.
struct Strided {
  const float* data;
  long down, across;
  const float* Row(long i) const { return data + i * down; }
  long Column(long j) const { return j * across; }
  Strided From(long i, long j) const { return {data ? Row(i) + Column(j) : data, down, across}; }
};

inline Strided Rows(const float* data, long width) { return {data, width, 1}; }
inline Strided Transposed(const float* data, long width) { return {data, 1, width}; }
inline Strided EachRow(const float* row) { return {row, 0, 1}; }
constexpr Strided kZeros = {nullptr, 0, 1};

// A matrix whose entry (i, j) is data[rows[i] + columns[j]], such as the patches of an image.
struct Gathered {
  const float* data;
  const int *rows, *columns;
  const float* Row(long i) const { return data + rows[i]; }
  long Column(long j) const { return columns[j]; }
  Gathered From(long i, long j) const { return {data, rows + i, columns + j}; }
};

// Sets to (n x m) = transpose(from (m x n)). Their rows are `to_down` and `from_down` apart.
inline void Transpose(int m, int n, const float* from, long from_down, float* to, long to_down) {
  ForEach(m, [&](long i, int rows) __attribute__((always_inline)) {
    ForEach(n, [&](long j, int columns) __attribute__((always_inline)) {
      Vector square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        square[r] = r < rows ? Load(from + (i + r) * from_down + j, columns) : Vector{};
      }
      vectors::Transpose(square);
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; ++r) {
        if (r < columns) Store(to + (j + r) * to_down + i, square[r], rows);
      }
    });
  });
}

inline void Transpose(int m, int n, const float* from, float* to) {
  Transpose(m, n, from, n, to, m);
}

// A part of the right operand that fits the L1 cache, in rows of whole vectors. It is so wide that
// its products with 6 rows of the left operand fill the registers.
struct Panel {
  static constexpr int kVectors = kLanes == 16 ? 4 : 2, kWidth = kVectors * kLanes, kDepth = 128;
  int depth, width;
  Strided rows;
  Vector copy[kDepth][kVectors];

  // `readers` rows of the left operand will use the panel. For a few, an aligned copy does not pay.
  Panel(Strided b, int depth, int width, int readers) : depth(depth), width(width), rows(b) {
    const bool is_like_copy = b.down == width && uintptr_t(b.data) % sizeof(Vector) == 0;
    if (b.across == 1 && width % kLanes == 0 && (readers < 16 || is_like_copy)) return;
    float* to = reinterpret_cast<float*>(copy);
    rows = Rows(to, kWidth);
    if (b.across == 1) {
      for (int k = 0; k < depth; ++k) {
        ForEach(width, [&](long j, int count) { copy[k][j / kLanes] = Load(b.Row(k) + j, count); });
      }
    } else {
      for (int k = 0; k < depth && width % kLanes; ++k) copy[k][width / kLanes] = Vector{};
      Transpose(width, depth, b.data, b.across, to, kWidth);
    }
  }
};

// Sets c = activation(start + a b) for ROWS rows, whose sums stay in registers. The rows of c are n
// apart.
template <int ROWS, int VECTORS, class A>
__attribute__((always_inline)) inline void Tile(A a, const Panel& b, Strided start, float* c, long n,
                                                Activation activation) {
  const int last = b.width - (VECTORS - 1) * kLanes;
  const auto lanes = [last](int v) { return v + 1 < VECTORS ? kLanes : last; };
  Vector sums[ROWS][VECTORS];
  const float* left[ROWS];
#pragma GCC unroll 6
  for (int r = 0; r < ROWS; ++r) {
    left[r] = a.Row(r);
#pragma GCC unroll 4
    for (int v = 0; v < VECTORS; ++v) {
      sums[r][v] = start.data ? Load(start.Row(r) + v * kLanes, lanes(v)) : Vector{};
    }
  }
  for (long k = 0; k < b.depth; ++k) {
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) {
        sums[r][v] += left[r][a.Column(k)] * Load(b.rows.Row(k) + v * kLanes, kLanes);
      }
    }
  }
  const auto store = [&](auto function) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; ++v) Store(c + r * n + v * kLanes, function(sums[r][v]), lanes(v));
    }
  };
  if constexpr (std::is_same_v<A, Strided>) {  // Only dense layers have an activation.
    if (activation.kind == Activation::kTanh) return store([](Vector x) { return Tanh(x); });
    const auto relu = [&](Vector x) { return activation.Relu(x, x); };
    if (activation.kind == Activation::kRelu) return store(relu);
  }
  store([](Vector x) { return x; });
}

// Does the same for m rows, with no more vectors than the panel fills.
template <int VECTORS, class A>
void Tiles(int m, A a, const Panel& b, Strided start, float* c, long n, Activation f) {
  if constexpr (VECTORS > 1) {
    if (b.width <= (VECTORS - 1) * kLanes) return Tiles<VECTORS - 1>(m, a, b, start, c, n, f);
  }
  long i = 0;
  for (; i + 6 <= m; i += 6) Tile<6, VECTORS>(a.From(i, 0), b, start.From(i, 0), c + i * n, n, f);
  for (; i + 4 <= m; i += 4) Tile<4, VECTORS>(a.From(i, 0), b, start.From(i, 0), c + i * n, n, f);
  for (; i + 2 <= m; i += 2) Tile<2, VECTORS>(a.From(i, 0), b, start.From(i, 0), c + i * n, n, f);
  if (i < m) Tile<1, VECTORS>(a.From(i, 0), b, start.From(i, 0), c + i * n, n, f);
}

// Sets c (m x n) = f(start + a (m x depth) b (depth x n)). `start` may be c.
template <class A>
void Multiply(int m, int n, int depth, A a, Strided b, Strided start, float* c, Activation f = {}) {
  for (int k = 0; k < depth; k += Panel::kDepth, start = Rows(c, n)) {
    const Activation last = k + Panel::kDepth >= depth ? f : Activation();
    for (int j = 0; j < n; j += Panel::kWidth) {
      const Panel panel(b.From(k, j), std::min(depth - k, Panel::kDepth),
                        std::min(n - j, Panel::kWidth), m);
      Tiles<Panel::kVectors>(m, a.From(0, k), panel, start.From(0, j), c + j, n, last);
    }
  }
}

// Does what Multiply does, on several threads if the product is large.
inline void SharedMultiply(int m, int n, int depth, Strided a, Strided b, Strided start, float* c,
                           Activation f = {}) {
  threads::Share(m, double(m) * n * depth, [&](long first, long end) {
    Multiply(end - first, n, depth, a.From(first, 0), b, start.From(first, 0), c + first * n, f);
  });
}

// Returns the dot products of `one` with `count` rows of `others`. They must fit into a vector.
__attribute__((always_inline)) inline Vector Dots(long depth, const float* one, const float* others,
                                                  int count) {
  Vector sums[kLanes] = {};
  ForEach(depth, [&](long k, int lanes) __attribute__((always_inline)) {
    const Vector x = Load(one + k, lanes);
#pragma GCC unroll 16
    for (int r = 0; r < kLanes; ++r) {
      if (r < count) sums[r] += x * Load(others + r * depth + k, lanes);
    }
  });
  return Sums(sums);
}

// Sets y (m x n) = f(start + x (m x depth) transpose(w (n x depth))), as a dense layer does. Few
// outputs would leave most of a panel empty, and for few rows making a panel does not pay. Those two
// cases use dot products.
inline void Dense(int m, int n, int depth, const float* x, const float* w, Strided start, float* y,
                  Activation f = {}) {
  if (n <= kLanes / 4 && depth >= kLanes && m >= n) {
    ForEach(m, [&](long i, int count) __attribute__((always_inline)) {
      for (long j = 0; j < n; ++j) {
        const Vector dots = Dots(depth, w + j * depth, x + i * depth, count);
        for (int r = 0; r < count; ++r) {
          y[(i + r) * n + j] = dots[r] + (start.data ? start.Row(i + r)[j] : 0);
        }
      }
    });
  } else if (m < 4) {
    ForEach(n, [&](long j, int count) __attribute__((always_inline)) {
      for (long i = 0; i < m; ++i) {
        const Vector before = start.data ? Load(start.Row(i) + j, count) : Vector{};
        Store(y + i * n + j, before + Dots(depth, x + i * depth, w + j * depth, count), count);
      }
    });
  } else {
    return SharedMultiply(m, n, depth, Rows(x, depth), Transposed(w, depth), start, y, f);
  }
  f.Forward(long(m) * n, y, y);
}

// Adds transpose(dy (m x n)) x (m x depth) to dw (n x depth), the gradient of a layer's weights.
inline void AddToWeights(int m, int n, int depth, const float* x, const float* dy, float* dw) {
  if (depth >= n || depth >= 2 * kLanes) {
    return SharedMultiply(n, depth, m, Transposed(dy, n), Rows(x, depth), Rows(dw, depth), dw);
  }
  // Few inputs would leave the vectors partly empty, so the product is made transposed.
  std::vector<float> flipped(long(n) * depth);
  Transpose(n, depth, dw, flipped.data());
  Multiply(depth, n, m, Transposed(x, depth), Rows(dy, n), Rows(flipped.data(), n), flipped.data());
  Transpose(depth, n, flipped.data(), dw);
}

// Adds the sum of m rows of n values to `total`. value(at, count) gives a vector of those values.
template <class Value>
inline void AddRowsOf(int m, long n, float* total, Value value) {
  ForEach(n, [&](long j, int count) __attribute__((always_inline)) {
    Vector sums[4] = {};  // These four sums need not wait for each other.
    long i = 0;
    for (; i + 4 <= m; i += 4) {
      for (int r = 0; r < 4; ++r) sums[r] += value((i + r) * n + j, count);
    }
    for (; i < m; ++i) sums[0] += value(i * n + j, count);
    Store(total + j, Load(total + j, count) + (sums[0] + sums[1] + (sums[2] + sums[3])), count);
  });
}

inline void AddRows(int m, long n, const float* rows, float* total) {
  AddRowsOf(m, n, total, [rows](long at, int count) { return Load(rows + at, count); });
}

}  // namespace products
