// A stock solver makes some ten passes over each blob to clip its gradient, update it and clear it,
// one or two of them with a scalar pow. These solvers make two passes. They keep the same history,
// so their snapshots are stock snapshots.
#pragma once

#include "common.hpp"
#include "caffe/sgd_solvers.hpp"
#include "vectors.hpp"

namespace {

// Caffe's Step runs a forward and a backward pass before each update. caffepg runs those itself,
// so it needs the update alone, which Caffe keeps protected.
class Updater {
 public:
  virtual void Update(float rate_factor) = 0;
};

template <class Stock>
class Tuned : public Stock, public Updater {
 public:
  using Stock::Stock;
  void Update(float rate_factor) override {
    rate_factor_ = rate_factor;
    // A history that decays into the denormal numbers makes many CPUs a hundred times slower.
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    ApplyUpdate();
    _mm_setcsr(mode);
    ++this->iter_;
  }

 protected:
  // Moves the parameters of one blob against `scale` times their gradient, and clears the gradient.
  // The loop must read all its arrays before it writes any. Blobs often lie a multiple of 4096 bytes
  // apart, and a CPU then stalls a load that follows a store, which doubles the time.
  virtual void Descend(int id, float scale, float rate) = 0;

  void ApplyUpdate() override {
    const float rate = rate_factor_ * this->GetLearningRate();
    const bool decays = this->param_.weight_decay() != 0;
    if (decays) this->ClipGradients();  // The decay is added after the clip.
    const float scale = decays ? 1.f : ClipScale();
    for (int id = 0; id < this->net_->learnable_params().size(); ++id) {
      if (decays) this->Regularize(id);
      Descend(id, scale, rate * this->net_->params_lr()[id]);
    }
  }

 private:
  float ClipScale() const {
    const float limit = this->param_.clip_gradients();
    if (limit < 0) return 1.f;
    float squares = 0;
    for (const caffe::Blob<float>* blob : this->net_->learnable_params()) {
      const auto square = [](vectors::Vector g) { return g * g; };
      squares += vectors::Total(blob->count(), square, blob->cpu_diff());
    }
    const float norm = std::sqrt(squares);
    return norm > limit ? limit / norm : 1.f;
  }

  float rate_factor_ = 1.f;  // This comes from the run's learning-rate schedule.
};

class AdamSolver : public Tuned<caffe::AdamSolver<float>> {
 public:
  using Tuned::Tuned;

 protected:
  void Descend(int id, float scale, float rate) override {
    const Blobs& params = net_->learnable_params();
    const float beta1 = param_.momentum(), beta2 = param_.momentum2(), delta = param_.delta();
    if (id == 0) {
      correction_ = std::sqrt(1 - std::pow(beta2, iter_ + 1)) / (1 - std::pow(beta1, iter_ + 1));
    }
    rate *= correction_;
    const int n = params[id]->count();
    float *w = params[id]->mutable_cpu_data(), *dw = params[id]->mutable_cpu_diff();
    float* m = history_[id]->mutable_cpu_data();
    float* v = history_[id + params.size()]->mutable_cpu_data();
#pragma omp simd
    for (int i = 0; i < n; ++i) {
      const float g = scale * dw[i], before = w[i];
      const float mean = beta1 * m[i] + (1.f - beta1) * g;
      const float square = beta2 * v[i] + (1.f - beta2) * g * g;
      dw[i] = 0, m[i] = mean, v[i] = square;
      w[i] = before - rate * mean / (std::sqrt(square) + delta);
    }
  }

 private:
  float correction_ = 1.f;
};

class RMSPropSolver : public Tuned<caffe::RMSPropSolver<float>> {
 public:
  using Tuned::Tuned;

 protected:
  void Descend(int id, float scale, float rate) override {
    caffe::Blob<float>* param = net_->learnable_params()[id];
    const float decay = param_.rms_decay(), delta = param_.delta();
    const int n = param->count();
    float *w = param->mutable_cpu_data(), *dw = param->mutable_cpu_diff();
    float* v = history_[id]->mutable_cpu_data();
#pragma omp simd
    for (int i = 0; i < n; ++i) {
      const float g = scale * dw[i], before = w[i];
      const float square = decay * v[i] + (1.f - decay) * g * g;
      dw[i] = 0, v[i] = square;
      w[i] = before - rate * g / (std::sqrt(square) + delta);
    }
  }
};

}  // namespace
