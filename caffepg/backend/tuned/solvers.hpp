// The stock solvers make seven passes over each blob, one or two of them with a scalar pow.
// These make one, and keep the same history, so their snapshots are stock snapshots.
#pragma once

#include "common.hpp"
#include "caffe/sgd_solvers.hpp"

namespace {

// Caffe's Step runs a forward and a backward pass before each update. The driver runs those itself,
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
    this->ApplyUpdate();
    ++this->iter_;
    this->net_->ClearParamDiffs();
  }

 protected:
  float rate_factor_ = 1.f;  // the driver's learning-rate schedule
};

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

class AdamSolver : public Tuned<caffe::AdamSolver<float>> {
 public:
  using Tuned::Tuned;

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
               rate_factor_ * rate * net_->params_lr()[id] * correction_);
  }

 private:
  float correction_ = 1.f;
};

class RMSPropSolver : public Tuned<caffe::RMSPropSolver<float>> {
 public:
  using Tuned::Tuned;

 protected:
  void ComputeUpdateValue(int id, float rate) override {
    caffe::Blob<float>* param = net_->learnable_params()[id];
    RMSPropUpdate(param->count(), param->mutable_cpu_diff(), history_[id]->mutable_cpu_data(),
                  param_.rms_decay(), param_.delta(), rate_factor_ * rate * net_->params_lr()[id]);
  }
};

}  // namespace
