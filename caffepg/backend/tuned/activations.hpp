// TanH, ReLU and the log-softmax, in loops that the compiler vectorises.
#pragma once

#include "common.hpp"
#include "caffe/layers/neuron_layer.hpp"

namespace {

// A rational fit on [-9, 9], beyond which tanh is 1 in float32. Its error is below 5e-7.
inline float Tanh(float x) {
  x = x > 9.f ? 9.f : x < -9.f ? -9.f : x;  // NaN passes through
  const float u = x * x;
  const float p =
      1.f + u * (0.133839805f + u * (3.49899631e-3f + u * (2.06612665e-5f + u * 1.34198276e-8f)));
  const float q =
      1.f + u * (0.467173019f + u * (2.58902073e-2f + u * (3.29103876e-4f + u * 7.80473167e-7f)));
  const float y = x * p / q;
  return y > 1.f ? 1.f : y < -1.f ? -1.f : y;
}

// exp(x) for x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2, and a Taylor series for exp(r).
inline float Exp(float x) {
  const float bounded = x < -87.f ? -87.f : x;
  const int32_t n = static_cast<int32_t>(bounded * 1.44269504f - 0.5f);
  const float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)));
  const int32_t bits = (n + 127) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return x < -87.f ? 0.f : series * power;
}

VECTORISED void TanhForward(int n, const float* x, float* y) {
#pragma omp simd
  for (int i = 0; i < n; ++i) y[i] = Tanh(x[i]);
}

VECTORISED void TanhBackward(int n, const float* y, const float* dy, float* dx) {
#pragma omp simd
  for (int i = 0; i < n; ++i) dx[i] = dy[i] * (1.f - y[i] * y[i]);
}

class TanHLayer : public caffe::NeuronLayer<float> {
 public:
  using NeuronLayer::NeuronLayer;
  const char* type() const override { return "TunedTanH"; }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    TanhForward(top[0]->count(), bottom[0]->cpu_data(), top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    TanhBackward(top[0]->count(), top[0]->cpu_data(), top[0]->cpu_diff(),
                 bottom[0]->mutable_cpu_diff());
  }
};

// y = v where x > 0, and slope v elsewhere. Both passes of ReLU are this.
VECTORISED void Gate(int n, const float* x, const float* v, float slope, float* y) {
#pragma omp simd
  for (int i = 0; i < n; ++i) y[i] = v[i] * (x[i] > 0.f ? 1.f : slope);
}

class ReLULayer : public caffe::NeuronLayer<float> {
 public:
  using NeuronLayer::NeuronLayer;
  const char* type() const override { return "TunedReLU"; }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const float *x = bottom[0]->cpu_data(), slope = layer_param_.relu_param().negative_slope();
    Gate(top[0]->count(), x, x, slope, top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    Gate(top[0]->count(), bottom[0]->cpu_data(), top[0]->cpu_diff(),
         layer_param_.relu_param().negative_slope(), bottom[0]->mutable_cpu_diff());
  }
};

VECTORISED void ExpForward(int n, const float* x, float* y) {
#pragma omp simd
  for (int i = 0; i < n; ++i) y[i] = Exp(x[i]);
}

// All of heads/log_softmax.prototxt. reshape_param's last dim is the size of one softmax.
class LogSoftmaxLayer : public caffe::Layer<float> {
 public:
  using Layer::Layer;
  const char* type() const override { return "TunedLogSoftmax"; }
  void Reshape(const Blobs& bottom, const Blobs& top) override {
    if (size_) return;  // the batch size is fixed
    size_ = *layer_param_.reshape_param().shape().dim().rbegin();
    top[0]->Reshape({bottom[0]->shape(0), bottom[0]->count(1)});
    probs_.resize(top[0]->count());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const int n = top[0]->count();
    const float* x = bottom[0]->cpu_data();
    float *y = top[0]->mutable_cpu_data(), *p = probs_.data();
    for (int row = 0; row < n; row += size_) {
      float largest = x[row];
      for (int i = row; i < row + size_; ++i) largest = std::max(largest, x[i]);
      for (int i = row; i < row + size_; ++i) y[i] = x[i] - largest;
    }
    ExpForward(n, y, p);
    for (int row = 0; row < n; row += size_) {
      double sum = 0;
      for (int i = row; i < row + size_; ++i) sum += p[i];
      const float log_sum = std::log(static_cast<float>(sum)), share = 1 / sum;
      for (int i = row; i < row + size_; ++i) y[i] -= log_sum, p[i] *= share;
    }
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    const int n = top[0]->count();
    const float *dy = top[0]->cpu_diff(), *p = probs_.data();
    float* dx = bottom[0]->mutable_cpu_diff();
    for (int row = 0; row < n; row += size_) {
      float sum = 0;
      for (int i = row; i < row + size_; ++i) sum += dy[i];
      for (int i = row; i < row + size_; ++i) dx[i] = dy[i] - p[i] * sum;
    }
  }

 private:
  int size_ = 0;
  std::vector<float> probs_;
};

}  // namespace
