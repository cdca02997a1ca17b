// C functions over Caffe's Net and Solver, which libcaffe.py calls. A function that takes an index
// gives null, or -1, past the end.

#include "gather.hpp"
#include "von_mises.hpp"
#include "caffe/net.hpp"
#include "caffe/sgd_solvers.hpp"
#include "caffe/solver_factory.hpp"
#include "caffe/util/upgrade_proto.hpp"
#include "google/protobuf/descriptor.pb.h"

using Blob = caffe::Blob<float>;
using Net = caffe::Net<float>;
using Solver = caffe::Solver<float>;
using Layers = caffe::LayerRegistry<float>;

namespace {

caffe::shared_ptr<caffe::Layer<float>> InPlaceOfPython(const caffe::LayerParameter& param) {
  const caffe::PythonParameter& python = param.python_param();
  caffe::shared_ptr<caffe::Layer<float>> layer;
  if (python.module() == "caffepg.backend.layers") {
    if (python.layer() == "GatherLoss") layer.reset(new GatherLoss(param));
    if (python.layer() == "VonMises") layer.reset(new VonMises(param));
  }
  if (!layer) {
    LOG(FATAL) << "a Python layer needs pycaffe, and this Python has only the C interface. "
                  "scripts/run, in a caffepg checkout, has pycaffe";
  }
  return layer;
}

// Caffe keeps a solver's place in a multistep schedule protected.
struct Schedule : Solver {
  static int Of(const Solver& solver) { return solver.*(&Schedule::current_step_); }
};

}  // namespace

extern "C" {

// libcaffe's own Python layer would call into a second interpreter, Python 3.8.
void caffepg_prepare() { Layers::Registry()["Python"] = InPlaceOfPython; }

// Returns caffe.proto as a serialised FileDescriptorProto.
const char* caffepg_schema(int* size) {
  static std::string bytes;
  google::protobuf::FileDescriptorProto file;
  caffe::NetParameter::descriptor()->file()->CopyTo(&file);
  file.SerializeToString(&bytes);
  *size = bytes.size();
  return bytes.data();
}

const char* caffepg_layer_types() {
  static std::string names;
  names.clear();
  for (const std::string& name : Layers::LayerTypeList()) names += name + " ";
  return names.c_str();
}

void caffepg_set_random_seed(unsigned seed) { caffe::Caffe::set_random_seed(seed); }

Net* caffepg_net_new(const char* path) { return new Net(path, caffe::TRAIN); }
void caffepg_net_delete(Net* net) { delete net; }
const char* caffepg_net_layer_name(Net* net, int layer) {
  return layer < net->layer_names().size() ? net->layer_names()[layer].c_str() : nullptr;
}
Blob* caffepg_net_param(Net* net, int layer, int index) {
  const auto& blobs = net->layers()[layer]->blobs();
  return index < blobs.size() ? blobs[index].get() : nullptr;
}
Blob* caffepg_net_blob(Net* net, const char* name) { return net->blob_by_name(name).get(); }
void caffepg_net_forward(Net* net, int start, int end) { net->ForwardFromTo(start, end); }
void caffepg_net_backward(Net* net, int start, int end) { net->BackwardFromTo(start, end); }
void caffepg_net_clear_param_diffs(Net* net) { net->ClearParamDiffs(); }
void caffepg_net_share_with(Net* net, Net* owner) { net->ShareTrainedLayersWith(owner); }

int caffepg_blob_dim(Blob* blob, int axis) {
  return axis < blob->num_axes() ? blob->shape(axis) : -1;
}
float* caffepg_blob_data(Blob* blob) { return blob->mutable_cpu_data(); }
float* caffepg_blob_diff(Blob* blob) { return blob->mutable_cpu_diff(); }
void caffepg_blob_set_data(Blob* blob, float* data) { blob->set_cpu_data(data); }

Solver* caffepg_solver_new(const char* path) {
  caffe::SolverParameter param;
  caffe::ReadSolverParamsFromTextFileOrDie(path, &param);
  return caffe::SolverRegistry<float>::CreateSolver(param);
}
void caffepg_solver_delete(Solver* solver) { delete solver; }
Net* caffepg_solver_net(Solver* solver) { return solver->net().get(); }
int caffepg_solver_iteration(Solver* solver) { return solver->iter(); }
void caffepg_solver_step(Solver* solver) { solver->Step(1); }
void caffepg_solver_snapshot(Solver* solver) { solver->Snapshot(); }

// Returns a serialised SolverState, which stays valid until this thread's next call.
const char* caffepg_solver_state(Solver* solver, size_t* size) {
  static thread_local std::string bytes;
  caffe::SolverState state;
  state.set_iter(solver->iter());
  state.set_current_step(Schedule::Of(*solver));
  for (const auto& blob : static_cast<caffe::SGDSolver<float>*>(solver)->history()) {
    blob->ToProto(state.add_history());
  }
  bytes = state.SerializeAsString();
  *size = bytes.size();
  return bytes.data();
}

void caffepg_solver_restore(Solver* solver, const char* path) { solver->Restore(path); }

}  // extern "C"
