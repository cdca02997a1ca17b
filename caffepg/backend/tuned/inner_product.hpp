// The stock InnerProduct with products.hpp in place of the BLAS. It can also do the work of an
// activation that follows it in place, while the sums are still in registers.
#pragma once

#include "common.hpp"
#include "caffe/layers/inner_product_layer.hpp"
#include "products.hpp"

namespace {

using namespace products;

template <Activation::Kind KIND>
class InnerProductLayer : public FixedShape<caffe::InnerProductLayer<float>> {
 public:
  using FixedShape::FixedShape;
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    Stock::LayerSetUp(bottom, top);
    Reshape(bottom, top);
    Align(top[0]);
    Align(blobs_[0].get());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const Strided bias = bias_term_ ? EachRow(blobs_[1]->cpu_data()) : kZeros;
    Dense(M_, N_, K_, bottom[0]->cpu_data(), blobs_[0]->cpu_data(), bias,
          top[0]->mutable_cpu_data(), activation_);
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    float* dy = top[0]->mutable_cpu_diff();
    float* d_bias = bias_term_ && param_propagate_down_[1] ? blobs_[1]->mutable_cpu_diff() : nullptr;
    if (KIND != Activation::kNone && d_bias) {
      AddRowsOf(M_, N_, d_bias, [&, y = top[0]->cpu_data()](long at, int count) {
        const Vector gradient = activation_.template Gradient<KIND>(Load(y + at, count), Load(dy + at, count));
        Store(dy + at, gradient, count);
        return gradient;
      });
    } else {
      activation_.Backward(top[0]->count(), top[0]->cpu_data(), top[0]->cpu_data(), dy, dy);
      if (d_bias) AddRows(M_, N_, dy, d_bias);
    }
    if (param_propagate_down_[0]) {
      AddToWeights(M_, N_, K_, bottom[0]->cpu_data(), dy, blobs_[0]->mutable_cpu_diff());
    }
    if (down[0]) {
      SharedMultiply(M_, K_, N_, Rows(dy, N_), Rows(blobs_[0]->cpu_data(), K_), kZeros,
                     bottom[0]->mutable_cpu_diff());
    }
  }

 private:
  const Activation activation_ = {KIND, layer_param_.relu_param().negative_slope()};
};

}  // namespace
