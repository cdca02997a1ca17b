// The stock Concat copies each row with a call that first looks up Caffe's thread-local mode. For
// the short rows of an observation and an action, that costs more than the layer that follows.
#pragma once

#include "common.hpp"
#include "caffe/layers/concat_layer.hpp"

namespace {

// It needs at least two bottoms, because the stock layer shares the memory of a single one.
class ConcatLayer : public FixedShape<caffe::ConcatLayer<float>> {
 public:
  using FixedShape::FixedShape;

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    float* joined = top[0]->mutable_cpu_data();
    const long total = top[0]->count(concat_axis_);
    for (const auto* part : bottom) {
      const long width = part->count(concat_axis_);
      CopyColumns(width, part->cpu_data(), width, joined, total);
      joined += width;
    }
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    const float* joined = top[0]->cpu_diff();
    const long total = top[0]->count(concat_axis_);
    for (size_t i = 0; i < bottom.size(); ++i) {
      const long width = bottom[i]->count(concat_axis_);
      if (down[i]) CopyColumns(width, joined, total, bottom[i]->mutable_cpu_diff(), width);
      joined += width;
    }
  }

 private:
  // Copies `width` columns between two matrices whose rows are `from_down` and `to_down` apart.
  void CopyColumns(long width, const float* from, long from_down, float* to, long to_down) const {
    const long rows = num_concats_;
    if (width < 8) {  // A call to memmove would cost more than such a row.
      for (long j = 0; j < width; ++j) {
        for (long i = 0; i < rows; ++i) to[i * to_down + j] = from[i * from_down + j];
      }
    } else {
      for (long i = 0; i < rows; ++i) std::copy_n(from + i * from_down, width, to + i * to_down);
    }
  }
};

}  // namespace
