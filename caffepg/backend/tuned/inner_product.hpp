// The stock InnerProduct, with products.hpp in place of the BLAS.
#pragma once

#include "common.hpp"
#include "caffe/layers/inner_product_layer.hpp"
#include "products.hpp"

namespace {

using namespace products;

class InnerProductLayer : public FixedShape<caffe::InnerProductLayer<float>> {
 public:
  using FixedShape::FixedShape;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    if (transpose_) return Stock::Forward_cpu(bottom, top);
    const Strided bias = bias_term_ ? EachRow(blobs_[1]->cpu_data()) : kZeros;
    Dense(M_, N_, K_, bottom[0]->cpu_data(), blobs_[0]->cpu_data(), bias,
          top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (transpose_) return Stock::Backward_cpu(top, down, bottom);
    const float* dy = top[0]->cpu_diff();
    if (param_propagate_down_[0]) {
      AddToWeights(M_, N_, K_, bottom[0]->cpu_data(), dy, blobs_[0]->mutable_cpu_diff());
    }
    if (bias_term_ && param_propagate_down_[1]) AddRows(M_, N_, dy, blobs_[1]->mutable_cpu_diff());
    if (down[0]) {
      SharedMultiply(M_, K_, N_, Rows(dy, N_), Rows(blobs_[0]->cpu_data(), K_), kZeros,
                     bottom[0]->mutable_cpu_diff());
    }
  }
};

}  // namespace
