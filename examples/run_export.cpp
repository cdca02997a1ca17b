// Runs an export with libcaffe alone: run_export FOLDER. docs/how-to/export.md builds it.
//
// It reads numbers from standard input, for each step those of the inputs in the order of
// manifest.json, and prints one line of `action` for each. A recurrent policy's state is carried
// from step to step, so one run of this program is one episode.

#include <algorithm>
#include <iostream>
#include <string>

#include <caffe/net.hpp>

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: run_export FOLDER\n";
    return 2;
  }
  FLAGS_minloglevel = 2;
  const std::string folder = argv[1];
  caffe::Net<float> net(folder + "/deploy.prototxt", caffe::TEST);
  net.CopyTrainedLayersFrom(folder + "/deploy.caffemodel");
  caffe::Blob<float>* state = net.has_blob("state_in") ? net.blob_by_name("state_in").get() : nullptr;

  while (true) {
    for (caffe::Blob<float>* input : net.input_blobs()) {
      if (input == state) continue;  // a new blob holds zeros
      float* values = input->mutable_cpu_data();
      for (int i = 0; i < input->count(); ++i) {
        if (!(std::cin >> values[i])) return 0;
      }
    }
    net.Forward();

    const caffe::Blob<float>& action = *net.blob_by_name("action");
    for (int i = 0; i < action.count(); ++i) std::cout << action.cpu_data()[i] << ' ';
    std::cout << std::endl;
    if (state) {
      const float* next = net.blob_by_name("state_out")->cpu_data();
      std::copy_n(next, state->count(), state->mutable_cpu_data());
    }
  }
}
