// Caffe's LSTM with expose_hidden, as one layer. The stock one unrolls into a net with four layers
// for each step, and computes each gate with a scalar exp, in both passes.
#pragma once

#include "common.hpp"
#include "caffe/filler.hpp"
#include "caffe/layer.hpp"
#include "products.hpp"

namespace {

using namespace products;

// Computes one step of one stream. `gates` has the input, forget, output and cell gates, and this
// applies their activations in place.
void CellForward(int n, float* gates, const float* c_before, float* c, float* tanh_c, float* h) {
  const auto tanh = [](Vector x) { return Tanh(x); };
  float *i = gates, *f = i + n, *o = f + n, *g = o + n;
  Map(3 * n, gates, [](Vector x) { return 0.5f + 0.5f * Tanh(0.5f * x); }, gates);  // the sigmoid
  Map(n, g, tanh, g);
#pragma omp simd
  for (int k = 0; k < n; ++k) c[k] = f[k] * c_before[k] + i[k] * g[k];
  Map(n, tanh_c, tanh, c);
#pragma omp simd
  for (int k = 0; k < n; ++k) h[k] = o[k] * tanh_c[k];
}

// dh_later and dc come from the step after, which takes only the share `cont` of this one's state.
void CellBackward(int n, const float* gates, const float* c_before, const float* tanh_c,
                  const float* dh_top, float cont, const float* dh_later, float* dc,
                  float* d_gates) {
  const float *i = gates, *f = i + n, *o = f + n, *g = o + n;
#pragma omp simd
  for (int k = 0; k < n; ++k) {
    const float dh = dh_top[k] + cont * dh_later[k];
    const float d_cell = cont * dc[k] + dh * o[k] * (1.f - tanh_c[k] * tanh_c[k]);
    d_gates[k] = d_cell * g[k] * i[k] * (1.f - i[k]);
    d_gates[n + k] = d_cell * c_before[k] * f[k] * (1.f - f[k]);
    d_gates[2 * n + k] = dh * tanh_c[k] * o[k] * (1.f - o[k]);
    d_gates[3 * n + k] = d_cell * i[k] * (1.f - g[k] * g[k]);
    dc[k] = d_cell * f[k];
  }
}

// Bottoms: x (T, N, ...), cont (T, N), h and c (1, N, H). Tops: h (T, N, H), the last h and c.
// Blobs: x's weights (4H, D), the bias (4H), h's weights (4H, H).
class LSTMLayer : public caffe::Layer<float> {
  using Floats = std::vector<float>;

 public:
  using Layer::Layer;
  const char* type() const override { return "TunedLSTM"; }
  int ExactNumBottomBlobs() const override { return 4; }
  int ExactNumTopBlobs() const override { return 3; }

  void LayerSetUp(const Blobs& bottom, const Blobs& top) override {
    const caffe::RecurrentParameter& param = layer_param_.recurrent_param();
    T_ = bottom[0]->shape(0), N_ = bottom[0]->shape(1), D_ = bottom[0]->count(2);
    H_ = param.num_output(), G_ = 4 * H_;
    AddBlob({G_, D_}, param.weight_filler());  // The stock order gives the same random numbers.
    AddBlob({G_}, param.bias_filler());
    AddBlob({G_, H_}, param.weight_filler());
    param_propagate_down_.assign(blobs_.size(), true);

    top[0]->Reshape({T_, N_, H_});
    for (int state : {1, 2}) top[state]->Reshape({1, N_, H_});
    const long rows = long(T_) * N_;
    for (Floats* buffer : {&h_before_, &c_before_, &tanh_c_}) buffer->resize(rows * H_);
    gates_.resize(rows * G_);
    if (T_ > 1) transposed_.resize(long(G_) * H_);
  }
  void Reshape(const Blobs&, const Blobs&) override {}  // the batch size is fixed

 protected:
  void Forward_cpu(const Blobs& bottom, const Blobs& top) override {
    const float *cont = bottom[1]->cpu_data(), *w_h = blobs_[2]->cpu_data();
    float *hs = top[0]->mutable_cpu_data(), *c = top[2]->mutable_cpu_data();
    Dense(T_ * N_, G_, D_, bottom[0]->cpu_data(), blobs_[0]->cpu_data(),
          EachRow(blobs_[1]->cpu_data()), gates_.data());
    if (T_ > 1) Transpose(G_, H_, w_h, transposed_.data());

    const float* h = bottom[2]->cpu_data();
    std::copy_n(bottom[3]->cpu_data(), N_ * H_, c);
    for (long first = 0; first < T_ * N_; h = hs + first * H_, first += N_) {
      float *h_before = &h_before_[first * H_], *c_before = &c_before_[first * H_];
      for (long n = 0; n < N_; ++n) {
        const float kept = cont[first + n];
        for (long k = n * H_; k < (n + 1) * H_; ++k) h_before[k] = kept * h[k];
        for (long k = n * H_; k < (n + 1) * H_; ++k) c_before[k] = kept * c[k];
      }
      AddRecurrence(h_before, w_h, &gates_[first * G_]);
      for (long n = 0, row = first; n < N_; ++n, ++row) {
        CellForward(H_, &gates_[row * G_], c_before + n * H_, c + n * H_, &tanh_c_[row * H_],
                    hs + row * H_);
      }
    }
    std::copy_n(h, N_ * H_, top[1]->mutable_cpu_data());
  }

  void Backward_cpu(const Blobs& top, const std::vector<bool>& down, const Blobs& bottom) override {
    const int rows = T_ * N_;
    const float *cont = bottom[1]->cpu_data(), *dhs = top[0]->cpu_diff();
    const float* w_h = blobs_[2]->cpu_data();
    Floats dh(N_ * H_), dc(N_ * H_);
    d_gates_.resize(gates_.size());
    for (long first = rows - N_; first >= 0; first -= N_) {
      for (long n = 0, row = first; n < N_; ++n, ++row) {
        const float kept = row + N_ < rows ? cont[row + N_] : 0.f;
        CellBackward(H_, &gates_[row * G_], &c_before_[row * H_], &tanh_c_[row * H_],
                     dhs + row * H_, kept, &dh[n * H_], &dc[n * H_], &d_gates_[row * G_]);
      }
      if (first == 0) break;  // As in the stock layer, the first state gets no gradient.
      SharedMultiply(N_, H_, G_, Rows(&d_gates_[first * G_], G_), Rows(w_h, H_), kZeros, dh.data());
    }

    // The stock layer ignores param_propagate_down_. So the gradient of a frozen parameter is
    // computed too, and counts in the norm that the solver clips.
    const float* d_gates = d_gates_.data();
    AddToWeights(rows, G_, D_, bottom[0]->cpu_data(), d_gates, blobs_[0]->mutable_cpu_diff());
    AddRows(rows, G_, d_gates, blobs_[1]->mutable_cpu_diff());
    AddToWeights(rows, G_, H_, h_before_.data(), d_gates, blobs_[2]->mutable_cpu_diff());
    if (down[0]) {
      SharedMultiply(rows, D_, G_, Rows(d_gates, G_), Rows(blobs_[0]->cpu_data(), D_), kZeros,
                     bottom[0]->mutable_cpu_diff());
    }
  }

 private:
  void AddBlob(const std::vector<int>& shape, const caffe::FillerParameter& param) {
    blobs_.emplace_back(new caffe::Blob<float>(shape));
    caffe::shared_ptr<caffe::Filler<float>> filler(caffe::GetFiller<float>(param));
    filler->Fill(blobs_.back().get());
  }

  // Adds h transpose(w_h) to the gates of one step. Several steps share one transposed copy.
  void AddRecurrence(const float* h, const float* w_h, float* gates) const {
    if (T_ == 1) return Dense(N_, G_, H_, h, w_h, Rows(gates, G_), gates);
    SharedMultiply(N_, G_, H_, Rows(h, H_), Rows(transposed_.data(), G_), Rows(gates, G_), gates);
  }

  int T_ = 0, N_ = 0, D_ = 0, H_ = 0, G_ = 0;
  Floats gates_, d_gates_, h_before_, c_before_, tanh_c_, transposed_;
};

}  // namespace
