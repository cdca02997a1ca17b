// Implements GatherLoss of layers.py, for a process that cannot run Caffe's Python layers:
// loss = -sum of weights[i, k] * terms[i, columns[i, k]].
#pragma once

#include "../tuned/common.hpp"
#include "caffe/layer.hpp"

namespace {

class GatherLoss : public caffe::Layer<float> {
 public:
  using caffe::Layer<float>::Layer;
  const char* type() const override { return "Python"; }
  int ExactNumBottomBlobs() const override { return 3; }
  int ExactNumTopBlobs() const override { return 1; }
  void Reshape(const Blobs& bottom, const Blobs& top) override {
    CHECK(bottom[1]->shape() == bottom[2]->shape()) << "columns and weights need one shape";
    width_ = bottom[0]->count(1);
    picks_ = bottom[1]->count(1);
    top[0]->Reshape(std::vector<int>());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const float *terms = bottom[0]->cpu_data(), *columns = bottom[1]->cpu_data();
    const float* weights = bottom[2]->cpu_data();
    float loss = 0;
    for (int i = 0; i < bottom[1]->count(); ++i) loss -= weights[i] * terms[Cell(columns, i)];
    top[0]->mutable_cpu_data()[0] = loss;
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    const float *columns = bottom[1]->cpu_data(), *weights = bottom[2]->cpu_data();
    const float loss_weight = top[0]->cpu_diff()[0];
    float* diff = bottom[0]->mutable_cpu_diff();
    std::fill_n(diff, bottom[0]->count(), 0.f);
    for (int i = 0; i < bottom[1]->count(); ++i) diff[Cell(columns, i)] = -loss_weight * weights[i];
  }

 private:
  int Cell(const float* columns, int i) const {
    CHECK(columns[i] >= 0 && columns[i] < width_) << "a column is out of range";
    return i / picks_ * width_ + int(columns[i]);
  }
  int width_ = 0, picks_ = 0;
};

}  // namespace
