// The tuned path: layers and solvers that compute what the stock ones do, in less time.
// native.py compiles this file, and registers them with Caffe.

#include "activations.hpp"
#include "concat.hpp"
#include "convolution.hpp"
#include "heads.hpp"
#include "inner_product.hpp"
#include "layer_norm.hpp"
#include "lstm.hpp"
#include "solvers.hpp"

namespace {

template <class T>
void AddLayer(const char* type) {
  caffe::LayerRegistry<float>::AddCreator(type, [](const caffe::LayerParameter& param) {
    return caffe::shared_ptr<caffe::Layer<float>>(new T(param));
  });
}

thread_local Updater* newest = nullptr;  // pycaffe does not tell a solver's address.

template <class T>
void AddSolver(const char* type) {
  caffe::SolverRegistry<float>::AddCreator(
      type, [](const caffe::SolverParameter& param) -> caffe::Solver<float>* {
        T* solver = new T(param);
        newest = solver;
        return solver;
      });
}

}  // namespace

extern "C" void* newest_solver() { return newest; }

extern "C" void apply_update(void* solver, float rate_factor) {
  static_cast<Updater*>(solver)->Update(rate_factor);
}

extern "C" void register_with_caffe() {
  AddLayer<ActivationLayer<Activation::kTanh>>("TunedTanH");
  AddLayer<ActivationLayer<Activation::kRelu>>("TunedReLU");
  AddLayer<InnerProductLayer<Activation::kNone>>("TunedInnerProduct");
  AddLayer<InnerProductLayer<Activation::kTanh>>("TunedInnerProductTanH");
  AddLayer<InnerProductLayer<Activation::kRelu>>("TunedInnerProductReLU");
  AddLayer<ConvolutionLayer>("TunedConvolution");
  AddLayer<LSTMLayer>("TunedLSTM");
  AddLayer<BiasLayer>("TunedBias");
  AddLayer<ConcatLayer>("TunedConcat");
  AddLayer<MVNLayer>("TunedMVN");
  AddLayer<ScaleLayer>("TunedScale");
  AddLayer<DropoutLayer>("TunedDropout");
  AddLayer<LogSoftmaxHead>("TunedLogSoftmax");
  AddLayer<EntropyHead>("TunedEntropy");
  AddLayer<GaussianHead>("TunedGaussian");
  AddLayer<MaskHead>("TunedMask");
  AddSolver<AdamSolver>("TunedAdam");
  AddSolver<RMSPropSolver>("TunedRMSProp");
}
