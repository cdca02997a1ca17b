// Declares what every tuned layer needs. This file has to come before Caffe's own headers.
#pragma once

// Caffe's headers include cblas.h for one enum, and its packages do not bring that file.
#define CAFFE_UTIL_MKL_ALTERNATE_H_
enum CBLAS_TRANSPOSE { CblasNoTrans = 111, CblasTrans = 112, CblasConjTrans = 113 };

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

// conda-forge's caffe.pb.h uses two names that its protobuf headers do not have yet.
#define AuxiliaryParseTableField AuxillaryParseTableField
namespace google::protobuf {
using ConstStringParam = const std::string&;
}

#include "caffe/blob.hpp"

using Blobs = std::vector<caffe::Blob<float>*>;

// Moves a blob's data and gradient to the start of a cache line. Caffe aligns them only to 16 bytes,
// so that each load or store of a wide vector would touch two lines.
inline void Align(caffe::Blob<float>* blob) {
  constexpr size_t kLine = 64;
  for (const auto* shared : {&blob->data(), &blob->diff()}) {
    auto& memory = const_cast<caffe::shared_ptr<caffe::SyncedMemory>&>(*shared);
    char* block = static_cast<char*>(std::calloc(memory->size() + kLine, 1));
    if (!block) return;
    char* start = block + kLine - reinterpret_cast<uintptr_t>(block) % kLine;
    if (memory->head() != memory->UNINITIALIZED) std::memcpy(start, memory->cpu_data(), memory->size());
    const auto destroy = [block](caffe::SyncedMemory* own) { delete own, std::free(block); };
    memory.reset(new caffe::SyncedMemory(memory->size()), destroy);
    memory->set_cpu_data(start);
  }
}

// A stock layer that works out its shapes once. Caffe asks for them before every forward pass.
template <class Layer>
class FixedShape : public Layer {
 public:
  using Stock = Layer;
  using Layer::Layer;
  void Reshape(const Blobs& bottom, const Blobs& top) override {
    if (bottom[0]->shape() == shape_) return;
    shape_ = bottom[0]->shape();
    Layer::Reshape(bottom, top);
    Plan(bottom);
  }

 protected:
  virtual void Plan(const Blobs& bottom) {}

 private:
  std::vector<int> shape_;
};
