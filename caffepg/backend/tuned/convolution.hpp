// Convolution without im2col. The stock layer copies every patch of an image out, and the BLAS
// then copies them again; here the products read the patches where they are.
#pragma once

#include "common.hpp"
#include "caffe/layers/conv_layer.hpp"
#include "products.hpp"

namespace {

using namespace products;

class ConvolutionLayer : public FixedShape<caffe::ConvolutionLayer<float>> {
  using Floats = std::vector<float>;

 public:
  using FixedShape::FixedShape;

 protected:
  void Plan(const Blobs& bottom) override {
    const bool plain = bottom.size() == 1 && num_spatial_axes_ == 2 && group_ == 1;
    tuned_ = plain && num_output_ >= 8 && LayOut();
  }

  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    if (!tuned_) return Stock::Forward_cpu(bottom, top);
    const int outputs = num_output_, places = places_.size(), depth = taps_.size();
    const float* x = bottom[0]->cpu_data();
    const Strided bias = bias_term_ ? EachRow(blobs_[1]->cpu_data()) : kZeros;
    float* y = top[0]->mutable_cpu_data();
    Transpose(outputs, depth, blobs_[0]->cpu_data(), weights_.data());
    ForEachShare([&](Share& share) {
      for (long n = share.first; n < share.end; ++n) {
        const Gathered patches = {Padded(x, n, share), places_.data(), taps_.data()};
        float* rows = share.rows.data();
        Multiply(places, outputs, depth, patches, Rows(weights_.data(), outputs), bias, rows);
        Transpose(places, outputs, rows, y + n * top_dim_);
      }
    });
  }

  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!tuned_ || (down[0] && channels_ < 8)) return Stock::Backward_cpu(top, down, bottom);
    const int outputs = num_output_, places = places_.size(), depth = taps_.size();
    const bool to_weights = param_propagate_down_[0];
    const bool to_bias = bias_term_ && param_propagate_down_[1];
    const float *x = bottom[0]->cpu_data(), *dy = top[0]->cpu_diff();
    float* dx = down[0] ? bottom[0]->mutable_cpu_diff() : nullptr;
    if (dx) {  // an outputs x channels matrix for each tap of the kernel
      const int kernel = depth / channels_;
      Transpose(outputs * channels_, kernel, blobs_[0]->cpu_data(), weights_.data());
    }
    ForEachShare([&](Share& share) {
      share.gradient.assign((depth + 1L) * outputs, 0.f);
      float *rows = share.rows.data(), *dw = share.gradient.data();
      for (long n = share.first; n < share.end; ++n) {
        Transpose(outputs, places, dy + n * top_dim_, rows);
        if (to_weights) {
          const Gathered patches = {Padded(x, n, share), taps_.data(), places_.data()};
          Multiply(depth, outputs, places, patches, Rows(rows, outputs), Rows(dw, outputs), dw);
        }
        if (to_bias) AddRows(places, outputs, rows, dw + depth * outputs);
        if (dx) ToImage(share, dx + n * bottom_dim_);
      }
    });

    float* sum = shares_[0].gradient.data();
    for (size_t s = 1; s < shares_.size(); ++s) {
      Add((depth + 1) * outputs, shares_[s].gradient.data(), sum);
    }
    if (to_weights) {
      Transpose(depth, outputs, sum, weights_.data());
      Add(depth * outputs, weights_.data(), blobs_[0]->mutable_cpu_diff());
    }
    if (to_bias) Add(outputs, sum + depth * outputs, blobs_[1]->mutable_cpu_diff());
  }

 private:
  // A share is a part of the batch's images with its own buffers. The shares do not depend on the
  // number of threads, so the rounding does not either.
  struct Share {
    long first, end;
    Floats padded;               // This is one image inside a border of zeros.
    Floats rows;                 // These are its outputs or their gradient, places x outputs.
    Floats gradient;             // This is the weights' gradient, transposed, and then the bias's.
    Floats tap, pixels, planes;  // ToImage works in these.
  };
  static constexpr int kShares = 8;

  // Computes the offsets in a padded image. Returns false for shapes that the stock layer suits.
  bool LayOut() {
    const int *kernel = kernel_shape_.cpu_data(), *stride = stride_.cpu_data();
    const int *pad = pad_.cpu_data(), *dilation = dilation_.cpu_data();
    height_ = input_shape(1), width_ = input_shape(2), top_ = pad[0], left_ = pad[1];
    if (top_ > height_ || left_ > width_) return false;
    const int lines = height_ + 2 * top_;
    line_ = width_ + 2 * left_;
    // Caffe lets a kernel overhang the padded image by less than a stride.
    if ((kernel[0] - 1) * dilation[0] >= lines || (kernel[1] - 1) * dilation[1] >= line_) {
      return false;
    }
    if (double(lines) * line_ * channels_ > 1 << 30) return false;
    plane_ = lines * line_;

    places_.clear(), taps_.clear();
    for (int i = 0; i < output_shape_[0]; ++i) {
      for (int j = 0; j < output_shape_[1]; ++j) {
        places_.push_back(i * stride[0] * line_ + j * stride[1]);
      }
    }
    for (int c = 0; c < channels_; ++c) {
      for (int i = 0; i < kernel[0]; ++i) {
        for (int j = 0; j < kernel[1]; ++j) {
          taps_.push_back(c * plane_ + i * dilation[0] * line_ + j * dilation[1]);
        }
      }
    }
    weights_.resize(blobs_[0]->count());
    const long count = std::min(num_, kShares);
    shares_.clear();
    for (long s = 0; s < count; ++s) {
      const Floats padded(top_ || left_ ? channels_ * plane_ : 0);
      shares_.push_back({num_ * s / count, num_ * (s + 1) / count, padded, Floats(top_dim_)});
    }
    return count > 0;
  }

  template <class Work>
  void ForEachShare(Work work) {
    threads::Share(shares_.size(), double(num_) * top_dim_ * taps_.size(), [&](long s, long end) {
      for (; s < end; ++s) work(shares_[s]);
    });
  }

  // Returns where line i of channel c starts in a padded image.
  long Inside(int c, int i) const { return long(c) * plane_ + (i + top_) * line_ + left_; }

  const float* Padded(const float* images, long n, Share& share) const {
    const float* x = images + n * bottom_dim_;
    if (share.padded.empty()) return x;
    for (int c = 0; c < channels_; ++c) {
      for (int i = 0; i < height_; ++i, x += width_) {
        std::copy_n(x, width_, share.padded.data() + Inside(c, i));
      }
    }
    return share.padded.data();
  }

  // Computes the gradient of one image from share.rows. It is added up with the channels last, where
  // each tap of the kernel adds whole vectors.
  void ToImage(Share& share, float* dx) const {
    const int outputs = num_output_, places = places_.size(), kernel = taps_.size() / channels_;
    share.tap.resize(long(places) * channels_);
    share.pixels.assign(plane_ * channels_, 0.f);
    share.planes.resize(plane_ * channels_);
    for (int t = 0; t < kernel; ++t) {
      Multiply(places, channels_, outputs, Rows(share.rows.data(), outputs),
               Rows(&weights_[t * outputs * channels_], channels_), kZeros, share.tap.data());
      Scatter(places, channels_, share.tap.data(), places_.data(),
              share.pixels.data() + taps_[t] * channels_);
    }
    Transpose(plane_, channels_, share.pixels.data(), share.planes.data());
    for (int c = 0; c < channels_; ++c) {
      for (int i = 0; i < height_; ++i, dx += width_) {
        std::copy_n(share.planes.data() + Inside(c, i), width_, dx);
      }
    }
  }

  // Adds row i of `from` (m x n) to row where[i] of `to`.
  static void Scatter(int m, int n, const float* from, const int* where, float* to) {
    for (long i = 0; i < m; ++i) Add(n, from + i * n, to + where[i] * n);
  }

  static void Add(int n, const float* from, float* to) {
    Map(n, to, [](Vector a, Vector b) { return a + b; }, from, to);
  }

  bool tuned_ = false;
  int height_, width_, top_, left_, line_, plane_;
  std::vector<int> places_;  // These are the offsets of the patches' corners.
  std::vector<int> taps_;    // These are the offsets of a filter's weights from such a corner.
  Floats weights_;           // The weights are rearranged for the current pass.
  std::vector<Share> shares_;
};

}  // namespace
