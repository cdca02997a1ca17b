// The functions of caffepg/kernels.py, which says what each of them computes. They must give the
// same bits as numpy does, so this file is compiled without fused multiply-adds.

#include "arrays.hpp"
#include "replay.hpp"

#include <numpy/random/bitgen.h>

#include <cmath>
#include <cstring>

namespace {

using namespace arrays;
using Arguments = PyObject* const*;

Owned None() {
  Py_INCREF(Py_None);
  return Owned(Py_None);
}

// x - x is zero for a finite x, and NaN otherwise. The compiler vectorises this form.
template <class T>
bool IsFinite(Table<T> table) {
  T sum = 0;
#pragma omp simd reduction(+ : sum)
  for (npy_intp i = 0; i < table.size(); ++i) sum += table.data[i] - table.data[i];
  return sum == 0;
}

Owned AllFinite(Arguments given) {
  if (Holds<float>(given[0])) return Own(PyBool_FromLong(IsFinite(Table<float>(given[0]))));
  if (Holds<double>(given[0])) return Own(PyBool_FromLong(IsFinite(Table<double>(given[0]))));
  return nullptr;
}

Owned RequireFinite(Arguments given) { return AllFinite(given).get() == Py_True ? None() : nullptr; }

Owned RequireWithin(Arguments given) {
  if (!PyFloat_Check(given[0])) return nullptr;
  const double value = Number(given[0]);
  const double low = PyFloat_AsDouble(given[1]), high = PyFloat_AsDouble(given[2]);
  return low <= value && value <= high && std::isfinite(value) ? None() : nullptr;
}

// Copies a float32 or float64 array with this shape, and returns whether `from` was one.
bool CopyAsSingles(PyObject* from, const npy_intp* shape, int axes, float* to) {
  const auto copy = [&](auto table) {
    const bool fits = std::equal(shape, shape + axes, table.shape, table.shape + table.axes);
    if (fits) std::copy_n(table.data, table.size(), to);
    return fits;
  };
  if (Holds<float>(from)) return copy(Table<float>(from));
  return Holds<double>(from) && copy(Table<double>(from));
}

Owned FiniteCopy(Arguments given) {
  PyObject* values = given[0];
  if (!IsPlain(values) && !PyList_CheckExact(values)) return nullptr;
  npy_intp shape[8];
  const int axes = PyArray_IntpFromSequence(given[1], shape, 8);
  Require(0 < axes && axes <= 8);
  Owned result = New<float>(shape[0], shape + 1, axes - 1);
  const Table<float> copy(result.get());
  if (PyList_CheckExact(values)) {
    if (PyList_GET_SIZE(values) != copy.rows || copy.rows == 0) return nullptr;
    for (npy_intp i = 0; i < copy.rows; ++i) {
      if (!CopyAsSingles(PyList_GET_ITEM(values, i), shape + 1, axes - 1, copy[i])) return nullptr;
    }
  } else if (!CopyAsSingles(values, shape, axes, copy.data)) {
    return nullptr;
  }
  return IsFinite(copy) ? std::move(result) : None();
}

Owned FiniteNumbers(Arguments given) {
  if (!PyList_CheckExact(given[0]) || PyList_GET_SIZE(given[0]) != Count(given[1])) return nullptr;
  Owned result = New<double>(Count(given[1]), nullptr, 0);
  const Table<double> numbers(result.get());
  for (npy_intp i = 0; i < numbers.rows; ++i) {
    PyObject* item = PyList_GET_ITEM(given[0], i);
    if (!PyFloat_Check(item) && !PyLong_Check(item) && !PyArray_IsScalar(item, Float)) return nullptr;
    numbers.data[i] = PyFloat_AsDouble(item);
  }
  Require(!PyErr_Occurred());
  return IsFinite(numbers) ? std::move(result) : None();
}

// Copies the first `count` of `rows` from a table to consecutive rows.
template <class T>
void Gather(Table<T> from, const Rows& rows, npy_intp count, float* to) {
  if (rows.IsOneBlock()) {
    std::copy_n(from[rows[0]], count * from.width, to);
  } else if (from.width < 8) {  // A call to memmove would cost more than such a row.
    for (npy_intp j = 0; j < from.width; ++j) {
      for (npy_intp i = 0; i < count; ++i) to[i * from.width + j] = from[rows[i]][j];
    }
  } else {
    for (npy_intp i = 0; i < count; ++i) std::copy_n(from[rows[i]], from.width, to + i * from.width);
  }
}

template <class T>
void FeedOne(Table<float> target, Table<T> source, PyObject* selection) {
  Require(target.HasRowsLike(source));
  const Rows rows(selection, source.rows);
  const npy_intp count = std::min<npy_intp>(rows.size, target.rows);
  if (count == 0) return;
  Gather(source, rows, count, target.data);
  for (npy_intp i = count; i < target.rows; ++i) std::copy_n(target[0], target.width, target[i]);
}

Owned Feed(Arguments given) {
  bool is_done = true;
  ForItems(given[0], [&](PyObject* name, PyObject* array) {
    const auto target = Target<float>(array);
    PyObject* source = Item(given[1], name);
    if (Holds<npy_uint8>(source)) return FeedOne(target, Table<npy_uint8>(source), given[2]);
    if (Holds<float>(source)) return FeedOne(target, Table<float>(source), given[2]);
    is_done = false;
  });
  return is_done ? None() : nullptr;
}

// Fills an array that is not empty with rows of another of its type.
void CopyRows(PyArrayObject* from, const Rows& rows, PyArrayObject* to) {
  const npy_intp bytes = PyArray_NBYTES(to) / rows.size;
  const char* source = PyArray_BYTES(from);
  char* target = PyArray_BYTES(to);
  const auto copy = [&](npy_intp size) __attribute__((always_inline)) {
    for (npy_intp i = 0; i < rows.size; ++i) {
      std::memcpy(target + i * size, source + rows[i] * size, size);
    }
  };
  if (rows.IsOneBlock()) return void(std::memcpy(target, source + rows[0] * bytes, PyArray_NBYTES(to)));
  switch (bytes) {  // A copy of a known size is no call.
    case 1: return copy(1);
    case 4: return copy(4);
    case 8: return copy(8);
    case 12: return copy(12);
    case 16: return copy(16);
    default: return copy(bytes);
  }
}

Owned Read(Arguments given) {
  Owned result = Own(PyDict_New());
  ForItems(given[0], [&](PyObject* name, PyObject* array) {
    Require(IsPlain(array) && PyArray_ISNUMBER(AsArray(array)) && PyArray_NDIM(AsArray(array)) < 8);
    PyArrayObject* source = AsArray(array);
    const Rows rows(given[1], PyArray_DIM(source, 0));
    npy_intp shape[8];
    std::copy_n(PyArray_DIMS(source), PyArray_NDIM(source), shape);
    shape[0] = rows.size;
    const Owned copy = Own(PyArray_SimpleNew(PyArray_NDIM(source), shape, PyArray_TYPE(source)));
    if (PyArray_SIZE(AsArray(copy.get()))) CopyRows(source, rows, AsArray(copy.get()));
    Require(PyDict_SetItem(result.get(), name, copy.get()) == 0);
  });
  return result;
}

Owned Write(Arguments given) {
  ForItems(given[0], [&](PyObject* name, PyObject* array) {
    const auto target = Target<float>(array);
    std::fill_n(target.data, target.size(), 0.f);
    if (!Item(given[1], name)) return;
    const Table<float> source(Item(given[1], name));
    const Rows rows(given[2], target.rows);
    Require(source.rows == rows.size && target.HasRowsLike(source));
    if (rows.IsOneBlock()) return void(std::copy_n(source.data, source.size(), target[rows[0]]));
    for (npy_intp i = 0; i < rows.size; ++i) std::copy_n(source[i], source.width, target[rows[i]]);
  });
  return None();
}

// Calls work(i, j, column) for the j-th selected column of each row i of a minibatch.
template <class Work>
void ForSelected(Table<npy_intp> columns, const Rows& rows, npy_intp width, Work work) {
  Require(columns.axes == 2);
  for (npy_intp j = 0; j < columns.width; ++j) {
    for (npy_intp i = 0; i < rows.size; ++i) {
      const npy_intp column = columns[rows[i]][j];
      Require(0 <= column && column < width);
      work(i, j, column);
    }
  }
}

Owned Pick(Arguments given) {
  const Table<float> table(given[0]);
  const Table<npy_intp> columns(given[1]);
  const Rows rows(given[2], columns.rows);
  Require(table.axes == 2 && table.rows == rows.size);
  Owned result = NewLike<float>(columns, rows.size);
  const Table<float> picked(result.get());
  ForSelected(columns, rows, table.width,
              [&](npy_intp i, npy_intp j, npy_intp column) { picked[i][j] = table[i][column]; });
  return result;
}

Owned Scatter(Arguments given) {
  if (!Holds<float>(given[0])) return nullptr;
  const Table<float> weights(given[0]);
  const float scale = Number(given[1]);
  const Table<npy_intp> columns(given[2]);
  const Rows rows(given[3], columns.rows);
  const npy_intp width = Count(given[4]);
  const bool is_per_row = weights.axes == 1;
  Require(weights.rows == rows.size && (is_per_row || weights.HasRowsLike(columns)));
  Owned result = New<float>(rows.size, &width, 1);
  const Table<float> mask(result.get());
  std::fill_n(mask.data, mask.size(), 0.f);
  ForSelected(columns, rows, width, [&](npy_intp i, npy_intp j, npy_intp column) {
    mask[i][column] = weights[i][is_per_row ? 0 : j] * scale;
  });
  return result;
}

Owned Standardize(Arguments given) {
  if (!Holds<float>(given[0]) && !Holds<double>(given[0])) return nullptr;
  const npy_intp* shape = PyArray_DIMS(AsArray(given[0]));
  const int axes = PyArray_NDIM(AsArray(given[0]));
  Owned result = New<float>(shape[0], shape + 1, axes - 1);
  const Table<float> values(result.get());
  CopyAsSingles(given[0], shape, axes, values.data);
  double count = values.size(), total = 0, squares = 0;
  for (npy_intp i = 0; i < values.size(); ++i) {
    const double value = values.data[i];
    total += value;
    squares += value * value;
  }
  if (given[1] != Py_None) {
    const Owned sums(PyObject_CallFunction(given[1], "ddd", count, total, squares));
    if (!sums || !PyArg_Parse(sums.get(), "(ddd)", &count, &total, &squares)) return nullptr;
  }
  if (!std::isfinite(squares)) return nullptr;  // All ranks then add up again, and all refuse.
  if (count < 2) return result;
  const double centre = total / count;
  const double deviation = std::sqrt(std::max(squares - total * centre, 0.0) / (count - 1));
  const float shift = centre, factor = 1 / (deviation + 1e-8);
  for (npy_intp i = 0; i < values.size(); ++i) values.data[i] = (values.data[i] - shift) * factor;
  return result;
}

Owned QuantileSums(Arguments given) {
  if (!std::all_of(given, given + 3, Holds<float>)) return nullptr;
  const Table<float> quantiles(given[0]), targets(given[1]), levels(given[2]);
  Require(quantiles.axes == 2 && targets.axes == 2 && levels.axes == 1);
  Require(quantiles.rows == targets.rows && levels.rows == quantiles.width);
  const Owned losses = NewLike<float>(quantiles, quantiles.rows);
  const Owned slopes = NewLike<float>(quantiles, quantiles.rows);
  constexpr npy_intp kBlock = 32;  // The sums of so many quantiles stay in registers.
  for (npy_intp i = 0; i < quantiles.rows; ++i) {
    for (npy_intp first = 0; first < quantiles.width; first += kBlock) {
      const npy_intp count = std::min(quantiles.width - first, kBlock);
      float own[kBlock] = {}, level[kBlock] = {}, loss[kBlock] = {}, total[kBlock] = {};
      std::copy_n(quantiles[i] + first, count, own);
      std::copy_n(levels.data + first, count, level);
      for (npy_intp k = 0; k < targets.width; ++k) {
        const float target = targets[i][k];
#pragma omp simd
        for (npy_intp j = 0; j < kBlock; ++j) {
          const float error = target - own[j], clipped = std::min(std::max(error, -1.f), 1.f);
          const float slope = (error < 0 ? 1 - level[j] : level[j]) * clipped;
          total[j] += slope;
          loss[j] += slope * (error - clipped * 0.5f);
        }
      }
      std::copy_n(loss, count, Table<float>(losses.get())[i] + first);
      std::copy_n(total, count, Table<float>(slopes.get())[i] + first);
    }
  }
  return Own(PyTuple_Pack(2, losses.get(), slopes.get()));
}

Owned Interpolate(Arguments given) {
  const double tau = Number(given[2]);
  const float kept = 1 - tau, taken = tau;
  // All pairs are checked before any changes, because this work must not be done twice.
  for (const bool is_checked : {false, true}) {
    ForItems(given[0], [&](PyObject* name, PyObject* array) {
      const auto target = Target<float>(array);
      const Table<float> source(Item(given[1], name));
      Require(target.HasShapeOf(source));
      if (!is_checked) return;
      std::transform(target.data, target.data + target.size(), source.data, target.data,
                     [=](float ours, float theirs) { return kept * ours + taken * theirs; });
    });
  }
  return None();
}

// This is Lemire's method on 32 bits, which numpy's own has too, behind microseconds of checks.
Owned Integers(Arguments given) {
  const npy_intp stop = Count(given[1]);
  if (stop < 2 || stop > UINT32_MAX) return nullptr;
  const Owned bits = Own(PyObject_GetAttrString(given[0], "bit_generator"));
  const Owned capsule = Own(PyObject_GetAttrString(bits.get(), "capsule"));
  auto* source = static_cast<bitgen_t*>(PyCapsule_GetPointer(capsule.get(), "BitGenerator"));
  Require(source);
  Owned result = New<npy_intp>(Count(given[2]), nullptr, 0);
  const Table<npy_intp> drawn(result.get());
  const uint32_t biased = (uint64_t(1) << 32) % stop;  // Remainders below this are drawn again.
  for (npy_intp i = 0; i < drawn.rows;) {
    const uint64_t product = source->next_uint32(source->state) * uint64_t(stop);
    if (uint32_t(product) >= biased) drawn.data[i++] = product >> 32;
  }
  return result;
}

// Returns the values of an optional table that is shaped like `scores`, or null for None.
template <class T>
const T* Optional(PyObject* object, Table<float> scores) {
  if (object == Py_None) return nullptr;
  const Table<T> table(object);
  Require(table.HasShapeOf(scores));
  return table.data;
}

Owned Best(Arguments given) {
  if (!Holds<float>(given[0]) || !(given[1] == Py_None || Holds<double>(given[1]))) return nullptr;
  if (given[2] != Py_None && !Holds<bool>(given[2])) return nullptr;
  const Table<float> scores(given[0]);
  const double* noise = Optional<double>(given[1], scores);
  const bool* mask = Optional<bool>(given[2], scores);
  const Table<npy_intp> sizes(given[3]);
  Owned result = New<npy_intp>(scores.rows, &sizes.rows, 1);
  const Table<npy_intp> chosen(result.get());
  const auto score = [&](npy_intp at) {
    return mask && !mask[at] ? -INFINITY : scores.data[at] + (noise ? noise[at] : 0.0);
  };
  npy_intp first = 0;
  for (npy_intp entry = 0; entry < sizes.rows; first += sizes.data[entry++]) {
    const npy_intp size = sizes.data[entry];
    Require(scores.axes == 2 && size > 0 && first + size <= scores.width);
    for (npy_intp i = 0; i < scores.rows; ++i) {
      npy_intp best = 0;
      double highest = -INFINITY;
      for (npy_intp j = 0; j < size; ++j) {
        const double value = score(i * scores.width + first + j);
        Require(!std::isnan(value));
        if (value > highest) best = j, highest = value;
      }
      chosen[i][entry] = best;
    }
  }
  Require(first == scores.width);
  return result;
}

// Copies an array of the column's own type and shape, and returns whether `values` was one.
bool StoreOne(PyObject* column, PyObject* values, npy_intp step) {
  if (!IsPlain(values)) return false;
  PyArrayObject *to = AsArray(column), *from = AsArray(values);
  const npy_intp *outer = PyArray_DIMS(to), *inner = PyArray_DIMS(from);
  if (PyArray_TYPE(from) != PyArray_TYPE(to) || !PyArray_ISNUMBER(to) ||
      !std::equal(outer + 1, outer + PyArray_NDIM(to), inner, inner + PyArray_NDIM(from))) {
    return false;
  }
  const npy_intp bytes = PyArray_NBYTES(from);
  std::memcpy(PyArray_BYTES(to) + step * bytes, PyArray_BYTES(from), bytes);
  return true;
}

Owned Append(Arguments given) {
  const npy_intp first = Count(given[2]);
  bool fits = true;
  for (const bool is_checked : {false, true}) {
    ForItems(given[1], [&](PyObject* key, PyObject* rows) {
      PyObject* column = Item(given[0], key);
      PyArrayObject *to = AsArray(column), *from = AsArray(rows);
      fits = fits && IsPlain(column) && IsPlain(rows) && PyArray_ISNUMBER(to) &&
             PyArray_TYPE(to) == PyArray_TYPE(from) &&
             first + PyArray_DIM(from, 0) <= PyArray_DIM(to, 0) &&
             PyArray_NBYTES(from) == PyArray_DIM(from, 0) * PyArray_STRIDE(to, 0);
      if (!is_checked) return;
      char* target = PyArray_BYTES(to) + first * PyArray_STRIDE(to, 0);
      std::memcpy(target, PyArray_BYTES(from), PyArray_NBYTES(from));
    });
    if (!fits) return nullptr;
  }
  return Own(PyBool_FromLong(true));
}

Owned Store(Arguments given) {
  const npy_intp step = Count(given[2]);
  ForItems(given[1], [&](PyObject* key, PyObject* values) {
    PyObject* column = Item(given[0], key);
    Require(IsPlain(column) && PyArray_ISWRITEABLE(AsArray(column)));
    Require(step < PyArray_DIM(AsArray(column), 0));
    Require(StoreOne(column, values, step) || PySequence_SetItem(column, step, values) == 0);
  });
  return None();
}

// The function that Python calls. `in_numpy` is the kernel's version in kernels.py.
template <Owned Kernel(Arguments), int kArguments>
PyObject* Call(PyObject* in_numpy, Arguments given, Py_ssize_t count) {
  try {
    Require(count == kArguments);
    if (Owned result = Kernel(given)) return result.release();
    if (PyErr_Occurred()) return nullptr;  // It is from Python code that the kernel has called.
  } catch (Unsupported) {
    PyErr_Clear();
  }
  const Owned tuple(PyTuple_New(count));
  for (Py_ssize_t i = 0; tuple && i < count; ++i) {
    Py_INCREF(given[i]);
    PyTuple_SET_ITEM(tuple.get(), i, given[i]);
  }
  return tuple ? PyObject_Call(in_numpy, tuple.get(), nullptr) : nullptr;
}

template <Owned Kernel(Arguments), int kArguments>
PyMethodDef Define(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(Call<Kernel, kArguments>), METH_FASTCALL, nullptr};
}

PyMethodDef definitions[] = {
    Define<AllFinite, 1>("all_finite"),
    Define<RequireFinite, 3>("require_finite"),
    Define<RequireWithin, 4>("require_within"),
    Define<FiniteCopy, 2>("finite_copy"),
    Define<FiniteNumbers, 2>("finite_numbers"),
    Define<Feed, 3>("feed"),
    Define<Read, 2>("read"),
    Define<Write, 3>("write"),
    Define<Pick, 3>("pick"),
    Define<Scatter, 5>("scatter"),
    Define<Standardize, 2>("standardize"),
    Define<QuantileSums, 3>("quantile_sums"),
    Define<Interpolate, 3>("interpolate"),
    Define<Integers, 3>("integers"),
    Define<Best, 4>("best"),
    Define<Append, 3>("append"),
    Define<Store, 3>("store"),
};

}  // namespace

// Replaces the functions of the module `kernels`. A failure leaves a Python exception set.
extern "C" void replace_kernels(PyObject* kernels) {
  if (_import_array() < 0) return;
  for (PyMethodDef& definition : definitions) {
    const Owned in_numpy(PyObject_GetAttrString(kernels, definition.ml_name));
    const Owned function(in_numpy ? PyCFunction_New(&definition, in_numpy.get()) : nullptr);
    if (!function || PyObject_SetAttrString(kernels, definition.ml_name, function.get()) < 0) return;
  }
}

extern "C" PyObject* compile_replay(PyObject* source) { return replay::Compile(source); }
