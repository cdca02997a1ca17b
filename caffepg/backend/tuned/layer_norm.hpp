// The layers of a regularised critic. MVN over whole rows followed by Scale is LayerNorm. The stock
// layers make a dozen passes through the BLAS, and stock Dropout draws each unit by a call.
#pragma once

#include "common.hpp"
#include "caffe/layers/mvn_layer.hpp"
#include "caffe/layers/neuron_layer.hpp"
#include "caffe/layers/scale_layer.hpp"
#include "products.hpp"

namespace caffe {
unsigned int caffe_rng_rand();
}

namespace {

using namespace products;

// Lane r of the result is the mean of term(r, at, count) over the row `first` + r.
template <class Term>
__attribute__((always_inline)) inline Vector RowMeans(long first, int rows, long width, Term term) {
  Vector sums[kLanes] = {};
  for (int r = 0; r < rows; ++r) {
    ForEach(width, [&](long j, int count) { sums[r] += term(r, (first + r) * width + j, count); });
  }
  return Sums(sums) / float(width);
}

// It needs across_channels and normalize_variance, and a top of its own.
class MVNLayer : public FixedShape<caffe::MVNLayer<float>> {
 public:
  using FixedShape::FixedShape;
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    Reshape(bottom, top);
    Align(top[0]);
  }

 protected:
  void Plan(const Blobs& bottom) override { factors_.resize(bottom[0]->shape(0)); }

  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const long width = bottom[0]->count(1);
    const float* x = bottom[0]->cpu_data();
    float* y = top[0]->mutable_cpu_data();
    ForEach(factors_.size(), [&](long first, int rows) {
      const auto value = [&](int, long at, int count) { return Load(x + at, count); };
      const Vector means = RowMeans(first, rows, width, value);
      const Vector variances = RowMeans(first, rows, width, [&](int r, long at, int count) {
        Store(y + at, Load(x + at, count) - means[r], count);
        const Vector offset = Load(y + at, count);  // The lanes past a row's end are zero again.
        return offset * offset;
      });
      for (int r = 0; r < rows; ++r) factors_[first + r] = 1 / (std::sqrt(variances[r]) + eps_);
      for (long i = first; i < first + rows; ++i) {
        Map(width, y + i * width, [f = factors_[i]](Vector y) { return y * f; }, y + i * width);
      }
    });
  }

  void Backward_cpu(const Blobs& top, const std::vector<bool>&, const Blobs& bottom) override {
    const long width = bottom[0]->count(1);
    const float *y = top[0]->cpu_data(), *dy = top[0]->cpu_diff();
    float* dx = bottom[0]->mutable_cpu_diff();
    ForEach(factors_.size(), [&](long first, int rows) {
      const auto slope = [&](int, long at, int count) { return Load(dy + at, count); };
      const auto product = [&](int, long at, int n) { return Load(dy + at, n) * Load(y + at, n); };
      const Vector shifts = RowMeans(first, rows, width, slope);
      const Vector tilts = RowMeans(first, rows, width, product);
      for (int r = 0; r < rows; ++r) {
        const long at = (first + r) * width;
        const float shift = shifts[r], tilt = tilts[r], factor = factors_[first + r];
        const auto gradient = [=](Vector y, Vector dy) { return (dy - shift - y * tilt) * factor; };
        Map(width, dx + at, gradient, y + at, dy + at);
      }
    });
  }

 private:
  std::vector<float> factors_;  // It has 1 / (deviation + eps) of each row.
};

// Speeds up the Scale that multiplies each row of the batch by one learned row.
class ScaleLayer : public FixedShape<caffe::ScaleLayer<float>> {
 public:
  using FixedShape::FixedShape;
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    Stock::LayerSetUp(bottom, top);
    Reshape(bottom, top);
    if (bottom.size() > 1 || bottom[0] == top[0] || outer_dim_ == 1 || inner_dim_ > 1) return;
    is_tuned_ = true;
    Align(top[0]);
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    if (!is_tuned_) return Stock::Forward_cpu(bottom, top);
    const float *x = bottom[0]->cpu_data(), *scale = blobs_[0]->cpu_data();
    const float* bias = bias_layer_ ? blobs_[1]->cpu_data() : nullptr;
    float* y = top[0]->mutable_cpu_data();
    const long n = scale_dim_, total = top[0]->count();
    for (long at = 0; at < total; at += n) {
      if (bias) {
        Map(n, y + at, [](Vector x, Vector s, Vector b) { return x * s + b; }, x + at, scale, bias);
      } else {
        Map(n, y + at, [](Vector x, Vector s) { return x * s; }, x + at, scale);
      }
    }
  }

  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!is_tuned_) return Stock::Backward_cpu(top, down, bottom);
    const float *x = bottom[0]->cpu_data(), *dy = top[0]->cpu_diff(), *scale = blobs_[0]->cpu_data();
    const long n = scale_dim_, total = top[0]->count();
    if (bias_layer_ && param_propagate_down_[1]) {
      AddRows(outer_dim_, n, dy, blobs_[1]->mutable_cpu_diff());
    }
    if (param_propagate_down_[0]) {
      const auto product = [=](long at, int count) { return Load(x + at, count) * Load(dy + at, count); };
      AddRowsOf(outer_dim_, n, blobs_[0]->mutable_cpu_diff(), product);
    }
    float* dx = bottom[0]->mutable_cpu_diff();
    for (long at = 0; down[0] && at < total; at += n) {
      Map(n, dx + at, [](Vector dy, Vector s) { return dy * s; }, dy + at, scale);
    }
  }

 private:
  bool is_tuned_ = false;
};

// Each pass draws one number from Caffe's generator, and a hash of that and of a unit's index decides
// whether the unit is dropped. So the backward pass needs no mask. The units are others than stock
// Dropout's for the same seed.
class DropoutLayer : public FixedShape<caffe::NeuronLayer<float>> {
 public:
  using FixedShape::FixedShape;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    key_ = caffe::caffe_rng_rand();
    Apply(top[0]->count(), bottom[0]->cpu_data(), top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (down[0]) Apply(top[0]->count(), top[0]->cpu_diff(), bottom[0]->mutable_cpu_diff());
  }

 private:
  void Apply(uint32_t n, const float* from, float* to) const {
    const double ratio = phase_ == caffe::TRAIN ? layer_param_.dropout_param().dropout_ratio() : 0;
    const uint32_t threshold = ratio * 4294967295.0, key = key_;
    const float scale = 1 / (1 - ratio);
#pragma omp simd
    for (uint32_t i = 0; i < n; ++i) {
      uint32_t bits = (i * 0x9E3779B9u) ^ key;  // The rest is the finaliser of MurmurHash3.
      bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
      bits = (bits ^ bits >> 13) * 0xC2B2AE35u;
      to[i] = from[i] * ((bits ^ bits >> 16) >= threshold ? scale : 0.f);
    }
  }

  uint32_t key_ = 0;
};

}  // namespace
