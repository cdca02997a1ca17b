// Implements VonMises of layers.py, which has the formulas, for a process without Python layers.
#pragma once

#include "../tuned/common.hpp"
#include "caffe/layer.hpp"

namespace {

class VonMises : public caffe::Layer<float> {
 public:
  using caffe::Layer<float>::Layer;
  const char* type() const override { return "Python"; }
  int ExactNumBottomBlobs() const override { return 2; }
  int ExactNumTopBlobs() const override { return 2; }
  void Reshape(const Blobs& bottom, const Blobs& top) override {
    CHECK(bottom[0]->shape() == bottom[1]->shape()) << "offsets and concentrations need one shape";
    for (caffe::Blob<float>* blob : top) blob->ReshapeLike(*bottom[0]);
    moments_.resize(bottom[0]->count());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const float *offset = bottom[0]->cpu_data(), *k = bottom[1]->cpu_data();
    float *log_density = top[0]->mutable_cpu_data(), *entropy = top[1]->mutable_cpu_data();
    const int width = bottom[0]->count(1);
    for (int i = 0; i < bottom[0]->count(); ++i) {
      const bool as_above = i >= width && k[i] == k[i - width];  // Usually all rows are alike.
      const Moments& m = moments_[i] = as_above ? moments_[i - width] : Integrate(k[i]);
      log_density[i] = -k[i] * Versine(offset[i]) - m.log_z;
      entropy[i] = m.log_z + k[i] * m.mean;
    }
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>&, const Blobs& bottom) override {
    const float *offset = bottom[0]->cpu_data(), *k = bottom[1]->cpu_data();
    const float *d_density = top[0]->cpu_diff(), *d_entropy = top[1]->cpu_diff();
    float *d_offset = bottom[0]->mutable_cpu_diff(), *d_k = bottom[1]->mutable_cpu_diff();
    for (int i = 0; i < bottom[0]->count(); ++i) {
      const Moments& m = moments_[i];
      d_offset[i] = -d_density[i] * k[i] * std::sin(offset[i]);
      d_k[i] = d_density[i] * (m.mean - Versine(offset[i])) - d_entropy[i] * k[i] * m.variance;
    }
  }

 private:
  struct Moments {
    double log_z, mean, variance;
  };
  static double Versine(double angle) { return 2 * std::pow(std::sin(angle / 2), 2); }
  static Moments Integrate(double k) {
    const int nodes = 32;
    const double reach = std::min(12 / std::sqrt(k), M_PI);
    double mass = 0, sum = 0, squares = 0;
    for (int node = 0; node < nodes; ++node) {
      const double u = Versine(reach * (node + 0.5) / nodes), density = std::exp(-k * u) / nodes;
      mass += density, sum += density * u, squares += density * u * u;
    }
    const double mean = sum / mass;
    return {std::log(2 * reach * mass), mean, squares / mass - mean * mean};
  }
  std::vector<Moments> moments_;
};

}  // namespace
