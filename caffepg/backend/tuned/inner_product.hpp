// The stock InnerProduct, with products.hpp in place of the BLAS where the shapes suit it.
#pragma once

#include "common.hpp"
#include "caffe/layers/inner_product_layer.hpp"
#include "products.hpp"

namespace {

class InnerProductLayer : public caffe::InnerProductLayer<float> {
  using Stock = caffe::InnerProductLayer<float>;

 public:
  using Stock::Stock;
  void Reshape(const Blobs& bottom, const Blobs& top) override {
    if (bottom[0]->shape() == shape_) return;  // Caffe calls this before every forward pass
    shape_ = bottom[0]->shape();
    Stock::Reshape(bottom, top);
    const bool small = long(N_) * K_ <= (M_ < 16 ? 1 << 22 : 1 << 14);
    const bool even = N_ % 8 == 0 || (K_ % 8 == 0 && (M_ < 16 || N_ < 8));
    tuned_ = products::Supported() && small && even && bias_term_ && !transpose_;
    if (tuned_ && (M_ >= 16 || K_ % 8)) transposed_.resize(N_ * K_);
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    if (!tuned_) return Stock::Forward_cpu(bottom, top);
    const float *x = bottom[0]->cpu_data(), *w = blobs_[0]->cpu_data(), *b = blobs_[1]->cpu_data();
    float* y = top[0]->mutable_cpu_data();
    if (N_ % 8 || transposed_.empty()) return products::Dots(M_, N_, K_, x, w, b, y);
    products::Transpose(N_, K_, w, transposed_.data());
    products::Multiply(M_, N_, K_, {x, K_, 1}, transposed_.data(), {b, 0}, y);
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!tuned_ || (down[0] && K_ % 8)) return Stock::Backward_cpu(top, down, bottom);
    const float *x = bottom[0]->cpu_data(), *dy = top[0]->cpu_diff();
    if (param_propagate_down_[0]) {
      float *dw = blobs_[0]->mutable_cpu_diff(), *flipped = transposed_.data();
      if (K_ % 8 == 0) {
        products::Multiply(N_, K_, M_, {dy, 1, N_}, x, {dw, K_}, dw);
      } else {
        products::Transpose(N_, K_, dw, flipped);
        products::Multiply(K_, N_, M_, {x, 1, K_}, dy, {flipped, N_}, flipped);
        products::Transpose(K_, N_, flipped, dw);
      }
    }
    if (param_propagate_down_[1]) products::AddRows(M_, N_, dy, blobs_[1]->mutable_cpu_diff());
    if (down[0]) {
      products::Multiply(M_, K_, N_, {dy, N_, 1}, blobs_[0]->cpu_data(), {nullptr, 0},
                         bottom[0]->mutable_cpu_diff());
    }
  }

 private:
  bool tuned_ = false;
  std::vector<int> shape_;
  std::vector<float> transposed_;
};

}  // namespace
