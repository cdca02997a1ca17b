// Each class here computes one of the files in prototxt/heads as a single layer. The layer's bottoms
// are the head's inputs and its tops are the head's results, in the order of the file.
#pragma once

#include "common.hpp"
#include "caffe/layer.hpp"
#include "vectors.hpp"

namespace {

using namespace vectors;
using Floats = std::vector<float>;

class Head : public caffe::Layer<float> {
 public:
  using Layer::Layer;
  void Reshape(const Blobs&, const Blobs&) override {}  // The batch size is fixed.

 protected:
  // Sets sums[i] to the sum of row i of `terms`, which has `width` columns.
  static void SumRows(const Floats& terms, int width, float* sums) {
    const int rows = terms.size() / width;
    if (width > kLanes) {
      for (int i = 0; i < rows; ++i) sums[i] = Total(width, Same, &terms[long(i) * width]);
      return;
    }
    for (int i = 0; i < rows; ++i) sums[i] = terms[i * width];
    for (int j = 1; j < width; ++j) {
      for (int i = 0; i < rows; ++i) sums[i] += terms[i * width + j];
    }
  }

  // Each of the `width` columns of row i of `spread` becomes values[i].
  static const float* Spread(const float* values, int width, Floats& spread) {
    if (width == 1) return values;
    const int rows = spread.size() / width;
    for (long i = 0; i < rows; ++i) {
      ForEach(width, [&](long j, int n) { Store(&spread[i * width + j], Filled(values[i]), n); });
    }
    return spread.data();
  }

  static Vector Same(Vector x) { return x; }
};

// reshape_param's last dim is the size of one softmax.
class LogSoftmaxHead : public Head {
 public:
  using Head::Head;
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    size_ = *layer_param_.reshape_param().shape().dim().rbegin();
    top[0]->Reshape({bottom[0]->shape(0), bottom[0]->count(1)});
    terms_.resize(top[0]->count());
    spread_.resize(top[0]->count());
    sums_.resize(top[0]->count() / size_);
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const int n = top[0]->count(), rows = sums_.size();
    const float* x = bottom[0]->cpu_data();
    float *y = top[0]->mutable_cpu_data(), *sums = sums_.data();
    const auto minus = [](Vector a, Vector b) { return a - b; };
    for (long i = 0; i < rows; ++i) {
      float largest = x[i * size_];
      for (int j = 1; j < size_; ++j) largest = std::max(largest, x[i * size_ + j]);
      sums[i] = largest;
    }
    Map(n, y, minus, x, Spread(sums, size_, spread_));
    Map(n, terms_.data(), [](Vector y) { return Exp(y); }, y);
    SumRows(terms_, size_, sums);
    Map(rows, sums, [](Vector sum) { return Log(sum); }, sums);
    Map(n, y, minus, y, Spread(sums, size_, spread_));
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    const float *y = top[0]->cpu_data(), *dy = top[0]->cpu_diff();
    std::copy_n(dy, terms_.size(), terms_.data());
    SumRows(terms_, size_, sums_.data());
    const auto gradient = [](Vector y, Vector dy, Vector sum) { return dy - Exp(y) * sum; };
    Map(top[0]->count(), bottom[0]->mutable_cpu_diff(), gradient, y, dy,
        Spread(sums_.data(), size_, spread_));
  }

 private:
  int size_;
  Floats terms_, spread_, sums_;
};

class EntropyHead : public Head {
 public:
  using Head::Head;
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    width_ = bottom[0]->count(1);
    top[0]->Reshape({bottom[0]->shape(0)});
    terms_.resize(bottom[0]->count());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const auto term = [](Vector log_p) { return -Exp(log_p) * log_p; };
    Map(terms_.size(), terms_.data(), term, bottom[0]->cpu_data());
    SumRows(terms_, width_, top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    const auto gradient = [](Vector log_p, Vector dy) { return -dy * Exp(log_p) * (log_p + 1.f); };
    Map(terms_.size(), bottom[0]->mutable_cpu_diff(), gradient, bottom[0]->cpu_data(),
        Spread(top[0]->cpu_diff(), width_, terms_));
  }

 private:
  int width_;
  Floats terms_;
};

class GaussianHead : public Head {
  enum { kMean, kLogStd, kAction };
  enum { kLogProbs, kEntropy };

 public:
  using Head::Head;
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    const int rows = bottom[kAction]->shape(0), n = bottom[kAction]->count();
    CHECK(bottom[kMean]->count() == n && bottom[kLogStd]->count() == n) << "the sizes differ";
    width_ = n / rows;
    top[kLogProbs]->Reshape({rows, 1});
    top[kEntropy]->Reshape({rows});
    for (Floats* buffer : {&precisions_, &z_, &terms_, &spread_}) buffer->resize(n);
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const int n = z_.size();
    const float *mean = bottom[kMean]->cpu_data(), *log_std = bottom[kLogStd]->cpu_data();
    const float* action = bottom[kAction]->cpu_data();
    Map(n, precisions_.data(), [](Vector log_std) { return Exp(-log_std); }, log_std);
    for (int i = 0; i < n; ++i) z_[i] = (action[i] - mean[i]) * precisions_[i];
    for (int i = 0; i < n; ++i) terms_[i] = -0.5f * z_[i] * z_[i] - log_std[i] - 0.9189385332f;
    SumRows(terms_, width_, top[kLogProbs]->mutable_cpu_data());
    for (int i = 0; i < n; ++i) terms_[i] = log_std[i] + 1.4189385332f;
    SumRows(terms_, width_, top[kEntropy]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    const int n = z_.size();
    const float* dy = Spread(top[kLogProbs]->cpu_diff(), width_, terms_);
    if (down[kMean]) {
      float* d_mean = bottom[kMean]->mutable_cpu_diff();
      for (int i = 0; i < n; ++i) d_mean[i] = dy[i] * z_[i] * precisions_[i];
    }
    if (down[kLogStd]) {
      const float* d_entropy = Spread(top[kEntropy]->cpu_diff(), width_, spread_);
      float* d_log_std = bottom[kLogStd]->mutable_cpu_diff();
      for (int i = 0; i < n; ++i) d_log_std[i] = dy[i] * (z_[i] * z_[i] - 1.f) + d_entropy[i];
    }
  }

 private:
  int width_;
  Floats precisions_, z_, terms_, spread_;
};

// The top's diff is the loss weight. Only the first bottom gets a gradient.
class MaskHead : public Head {
 public:
  using Head::Head;
  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    for (const auto* blob : bottom) CHECK(blob->count() == bottom[0]->count()) << "the sizes differ";
    top[0]->Reshape(std::vector<int>());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const auto loss = [](Vector term, Vector mask) { return -term * mask; };
    *top[0]->mutable_cpu_data() =
        Total(bottom[0]->count(), loss, bottom[0]->cpu_data(), bottom[1]->cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    const auto gradient = [weight = *top[0]->cpu_diff()](Vector mask) { return -weight * mask; };
    Map(bottom[0]->count(), bottom[0]->mutable_cpu_diff(), gradient, bottom[1]->cpu_data());
  }
};

}  // namespace
