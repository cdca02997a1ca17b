// What every tuned layer needs. It has to come before Caffe's own headers.
#pragma once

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

#include "caffe/blob.hpp"

// One copy of a loop for each instruction set, chosen when the library loads.
#if __GNUC__ >= 12
#define VECTORISED __attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#else
#define VECTORISED
#endif

using Blobs = std::vector<caffe::Blob<float>*>;
