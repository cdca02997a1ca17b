// The tuned path: layers and solvers that compute what the stock ones do, in loops that the
// compiler vectorises. native.py compiles this file, and loading it registers them with Caffe.

// Caffe's headers include cblas.h for one enum, and its packages do not bring that file.
#define CAFFE_UTIL_MKL_ALTERNATE_H_
enum CBLAS_TRANSPOSE { CblasNoTrans = 111, CblasTrans = 112, CblasConjTrans = 113 };

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

// conda-forge's caffe.pb.h uses two names that its protobuf headers do not have yet.
#define AuxiliaryParseTableField AuxillaryParseTableField
namespace google::protobuf {
using ConstStringParam = const std::string&;
}

#include "caffe/layers/inner_product_layer.hpp"
#include "caffe/layers/neuron_layer.hpp"
#include "caffe/sgd_solvers.hpp"
#include "products.hpp"

// One copy of a loop for each instruction set, chosen when the library loads.
#if __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

namespace {

using Blobs = std::vector<caffe::Blob<float>*>;

// A rational fit on [-9, 9], beyond which tanh is 1 in float32. Its error is below 5e-7.
inline float Tanh(float x) {
  x = x > 9.f ? 9.f : x < -9.f ? -9.f : x;  // NaN passes through
  const float u = x * x;
  const float p =
      1.f + u * (0.133839805f + u * (3.49899631e-3f + u * (2.06612665e-5f + u * 1.34198276e-8f)));
  const float q =
      1.f + u * (0.467173019f + u * (2.58902073e-2f + u * (3.29103876e-4f + u * 7.80473167e-7f)));
  const float y = x * p / q;
  return y > 1.f ? 1.f : y < -1.f ? -1.f : y;
}

// exp(x) for x <= 0, as 2^n exp(r) with |r| <= ln(2) / 2, and a Taylor series for exp(r).
inline float Exp(float x) {
  const float bounded = x < -87.f ? -87.f : x;
  const int32_t n = static_cast<int32_t>(bounded * 1.44269504f - 0.5f);
  const float r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts
  const float tail = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720 + r * (1.f / 5040)));
  const float series = 1.f + r * (1.f + r * (0.5f + r * (1.f / 6 + r * tail)));
  const int32_t bits = (n + 127) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return x < -87.f ? 0.f : series * power;
}

VECTORISED void TanhForward(int n, const float* x, float* y) {
#pragma omp simd
  for (int i = 0; i < n; ++i) y[i] = Tanh(x[i]);
}

VECTORISED void TanhBackward(int n, const float* y, const float* dy, float* dx) {
#pragma omp simd
  for (int i = 0; i < n; ++i) dx[i] = dy[i] * (1.f - y[i] * y[i]);
}

class TanHLayer : public caffe::NeuronLayer<float> {
 public:
  using NeuronLayer::NeuronLayer;
  const char* type() const override { return "TunedTanH"; }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    TanhForward(top[0]->count(), bottom[0]->cpu_data(), top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    TanhBackward(top[0]->count(), top[0]->cpu_data(), top[0]->cpu_diff(),
                 bottom[0]->mutable_cpu_diff());
  }
};

// y = v where x > 0, and slope v elsewhere. Both passes of ReLU are this.
VECTORISED void Gate(int n, const float* x, const float* v, float slope, float* y) {
#pragma omp simd
  for (int i = 0; i < n; ++i) y[i] = v[i] * (x[i] > 0.f ? 1.f : slope);
}

class ReLULayer : public caffe::NeuronLayer<float> {
 public:
  using NeuronLayer::NeuronLayer;
  const char* type() const override { return "TunedReLU"; }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const float *x = bottom[0]->cpu_data(), slope = layer_param_.relu_param().negative_slope();
    Gate(top[0]->count(), x, x, slope, top[0]->mutable_cpu_data());
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    Gate(top[0]->count(), bottom[0]->cpu_data(), top[0]->cpu_diff(),
         layer_param_.relu_param().negative_slope(), bottom[0]->mutable_cpu_diff());
  }
};

VECTORISED void ExpForward(int n, const float* x, float* y) {
#pragma omp simd
  for (int i = 0; i < n; ++i) y[i] = Exp(x[i]);
}

// All of heads/log_softmax.prototxt. reshape_param's last dim is the size of one softmax.
class LogSoftmaxLayer : public caffe::Layer<float> {
 public:
  using Layer::Layer;
  const char* type() const override { return "TunedLogSoftmax"; }
  void Reshape(const Blobs& bottom, const Blobs& top) override {
    if (size_) return;  // the batch size is fixed
    size_ = *layer_param_.reshape_param().shape().dim().rbegin();
    top[0]->Reshape({bottom[0]->shape(0), bottom[0]->count(1)});
    probs_.resize(top[0]->count());
  }

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const int n = top[0]->count();
    const float* x = bottom[0]->cpu_data();
    float *y = top[0]->mutable_cpu_data(), *p = probs_.data();
    for (int row = 0; row < n; row += size_) {
      float largest = x[row];
      for (int i = row; i < row + size_; ++i) largest = std::max(largest, x[i]);
      for (int i = row; i < row + size_; ++i) y[i] = x[i] - largest;
    }
    ExpForward(n, y, p);
    for (int row = 0; row < n; row += size_) {
      double sum = 0;
      for (int i = row; i < row + size_; ++i) sum += p[i];
      const float log_sum = std::log(static_cast<float>(sum)), share = 1 / sum;
      for (int i = row; i < row + size_; ++i) y[i] -= log_sum, p[i] *= share;
    }
  }
  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    if (!down[0]) return;
    const int n = top[0]->count();
    const float *dy = top[0]->cpu_diff(), *p = probs_.data();
    float* dx = bottom[0]->mutable_cpu_diff();
    for (int row = 0; row < n; row += size_) {
      float sum = 0;
      for (int i = row; i < row + size_; ++i) sum += dy[i];
      for (int i = row; i < row + size_; ++i) dx[i] = dy[i] - p[i] * sum;
    }
  }

 private:
  int size_ = 0;
  std::vector<float> probs_;
};

// The stock layer, with products.hpp in place of the BLAS where the shapes suit it.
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
    if (param_propagate_down_[1]) AddRows(M_, N_, dy, blobs_[1]->mutable_cpu_diff());
    if (down[0]) {
      products::Multiply(M_, K_, N_, {dy, N_, 1}, blobs_[0]->cpu_data(), {nullptr, 0},
                         bottom[0]->mutable_cpu_diff());
    }
  }

 private:
  void AddRows(int m, int n, const float* rows, float* total) {
    if (n % 8 == 0) {
      const float one = 1.f;
      return products::Multiply(1, n, m, {&one, 0, 0}, rows, {total, 0}, total);
    }
    for (int j = 0; j < n; ++j) {
      float sum = 0;
      for (long i = 0; i < m; ++i) sum += rows[i * n + j];
      total[j] += sum;
    }
  }

  bool tuned_ = false;
  std::vector<int> shape_;
  std::vector<float> transposed_;
};

// The stock solvers make seven passes over each blob, one or two of them with a scalar pow.
// These make one, and keep the same history, so their snapshots are stock snapshots.

thread_local float rate_factor = 1.f;  // the driver's learning-rate schedule

// A history that decays into the denormal numbers makes many CPUs a hundred times slower.
inline float Flushed(float x) { return std::fabs(x) < 1e-35f ? 0.f : x; }

VECTORISED void AdamUpdate(int n, float* g, float* m, float* v, float beta1, float beta2,
                           float delta, float rate) {
#pragma omp simd
  for (int i = 0; i < n; ++i) {
    m[i] = Flushed(beta1 * m[i] + (1.f - beta1) * g[i]);
    v[i] = Flushed(beta2 * v[i] + (1.f - beta2) * g[i] * g[i]);
    g[i] = rate * m[i] / (std::sqrt(v[i]) + delta);
  }
}

VECTORISED void RMSPropUpdate(int n, float* g, float* v, float decay, float delta, float rate) {
#pragma omp simd
  for (int i = 0; i < n; ++i) {
    v[i] = Flushed(decay * v[i] + (1.f - decay) * g[i] * g[i]);
    g[i] = rate * g[i] / (std::sqrt(v[i]) + delta);
  }
}

class AdamSolver : public caffe::AdamSolver<float> {
 public:
  using caffe::AdamSolver<float>::AdamSolver;

 protected:
  void ComputeUpdateValue(int id, float rate) override {
    const Blobs& params = net_->learnable_params();
    const float beta1 = param_.momentum(), beta2 = param_.momentum2();
    if (id == 0) {
      correction_ = std::sqrt(1 - std::pow(beta2, iter_ + 1)) / (1 - std::pow(beta1, iter_ + 1));
    }
    AdamUpdate(params[id]->count(), params[id]->mutable_cpu_diff(),
               history_[id]->mutable_cpu_data(), history_[id + params.size()]->mutable_cpu_data(),
               beta1, beta2, param_.delta(),
               rate_factor * rate * net_->params_lr()[id] * correction_);
  }

 private:
  float correction_ = 1.f;
};

class RMSPropSolver : public caffe::RMSPropSolver<float> {
 public:
  using caffe::RMSPropSolver<float>::RMSPropSolver;

 protected:
  void ComputeUpdateValue(int id, float rate) override {
    caffe::Blob<float>* param = net_->learnable_params()[id];
    RMSPropUpdate(param->count(), param->mutable_cpu_diff(), history_[id]->mutable_cpu_data(),
                  param_.rms_decay(), param_.delta(), rate_factor * rate * net_->params_lr()[id]);
  }
};

template <class T>
void AddLayer(const char* type) {
  caffe::LayerRegistry<float>::AddCreator(type, [](const caffe::LayerParameter& param) {
    return caffe::shared_ptr<caffe::Layer<float>>(new T(param));
  });
}

template <class T>
void AddSolver(const char* type) {
  caffe::SolverRegistry<float>::AddCreator(
      type, [](const caffe::SolverParameter& param) -> caffe::Solver<float>* {
        return new T(param);
      });
}

}  // namespace

extern "C" void set_rate_factor(float factor) { rate_factor = factor; }

extern "C" void register_with_caffe() {
  AddLayer<TanHLayer>("TunedTanH");
  AddLayer<InnerProductLayer>("TunedInnerProduct");
  AddLayer<ReLULayer>("TunedReLU");
  AddLayer<LogSoftmaxLayer>("TunedLogSoftmax");
  AddSolver<AdamSolver>("TunedAdam");
  AddSolver<RMSPropSolver>("TunedRMSProp");
}
