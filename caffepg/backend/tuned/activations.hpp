// The layers TanH, ReLU and Bias, which work on a vector at a time.
#pragma once

#include "common.hpp"
#include "caffe/layers/bias_layer.hpp"
#include "caffe/layers/neuron_layer.hpp"
#include "products.hpp"

namespace {

using namespace products;

template <Activation::Kind KIND>
class ActivationLayer : public FixedShape<caffe::NeuronLayer<float>> {
 public:
  using FixedShape::FixedShape;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    activation_.Forward(top[0]->count(), bottom[0]->cpu_data(), top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    activation_.Backward(top[0]->count(), bottom[0]->cpu_data(), top[0]->cpu_data(),
                         top[0]->cpu_diff(), bottom[0]->mutable_cpu_diff());
  }

 private:
  const Activation activation_ = {KIND, layer_param_.relu_param().negative_slope()};
};

// Speeds up the Bias that adds one learned row to each row of the batch, as log_std does. The stock
// layer calls the BLAS for each row.
class BiasLayer : public FixedShape<caffe::BiasLayer<float>> {
 public:
  using FixedShape::FixedShape;

 protected:
  void Plan(const Blobs& bottom) override {
    if (bottom.size() > 1 || blobs_[0]->num_axes() == 0) return;
    const int axis = bottom[0]->CanonicalAxisIndex(layer_param_.bias_param().axis());
    if (bottom[0]->count(axis) == blobs_[0]->count()) width_ = blobs_[0]->count();
  }
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    if (!width_) return Stock::Forward_cpu(bottom, top);
    const float *x = bottom[0]->cpu_data(), *bias = blobs_[0]->cpu_data();
    float* y = top[0]->mutable_cpu_data();
    for (int row = 0; row < top[0]->count(); row += width_) {
      for (int j = 0; j < width_; ++j) y[row + j] = x[row + j] + bias[j];
    }
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!width_) return Stock::Backward_cpu(top, down, bottom);
    const int n = top[0]->count();
    const float* dy = top[0]->cpu_diff();
    if (down[0] && bottom[0] != top[0]) std::copy_n(dy, n, bottom[0]->mutable_cpu_diff());
    if (param_propagate_down_[0]) AddRows(n / width_, width_, dy, blobs_[0]->mutable_cpu_diff());
  }

 private:
  int width_ = 0;  // It stays 0 for any other kind of Bias.
};

}  // namespace
