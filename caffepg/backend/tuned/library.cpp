// The tuned path: layers and solvers that compute what the stock ones do, in less time.
// native.py compiles this file, and registers them with Caffe.

#include "activations.hpp"
#include "convolution.hpp"
#include "inner_product.hpp"
#include "solvers.hpp"

namespace {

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
  AddLayer<ConvolutionLayer>("TunedConvolution");
  AddLayer<ReLULayer>("TunedReLU");
  AddLayer<LogSoftmaxLayer>("TunedLogSoftmax");
  AddSolver<AdamSolver>("TunedAdam");
  AddSolver<RMSPropSolver>("TunedRMSProp");
}
