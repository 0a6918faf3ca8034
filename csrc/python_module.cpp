// SPDX-License-Identifier: Apache-2.0
// vllm._exact_draw: private to vllm/v1/sample/ and vllm/validation/.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cpu_draw.h"
#include "python_positions.h"
#include "python_readers.h"

namespace exact_draw {
namespace {

int count_entries(PyObject* logprobs) {
  const Py_ssize_t size = PyDict_CheckExact(logprobs) ? PyDict_Size(logprobs) : 0;
  return size <= kMaxEntries ? int(size) : 0;
}

bool read_entries(PyObject* logprobs, bool allow_tail, Entry* out) {
  PyObject *key, *value;
  for (Py_ssize_t cursor = 0; PyDict_Next(logprobs, &cursor, &key, &value);) {
    const auto name = parse_name(read_text(key), allow_tail);
    const auto logprob = read_number(value, parse_logprob);
    if (!name || !logprob) return false;
    *out++ = {*name, *logprob};
  }
  return true;
}

template <class T>
PyObject* new_array(Py_ssize_t count) {
  PyObject* array = PyByteArray_FromStringAndSize(nullptr, count * sizeof(T));
  if (array != nullptr && count > 0)
    memset(PyByteArray_AsString(array), 0, count * sizeof(T));
  return array;
}

template <class T>
T* items(PyObject* array) {
  return reinterpret_cast<T*>(PyByteArray_AsString(array));
}

// Takes over both references, either of which may be null after an error.
PyObject* pair(PyObject* first, PyObject* second) {
  return Py_BuildValue("NN", first, second);
}

PyObject* pack(PyObject*, PyObject* args) {
  PyObject *logprobs, *rules;
  int allow_tail;
  if (!PyArg_ParseTuple(args, "O!O!p", &PyTuple_Type, &logprobs, &PyTuple_Type, &rules,
                        &allow_tail)) {
    return nullptr;
  }
  const Py_ssize_t count = PyTuple_Size(logprobs);
  if (PyTuple_Size(rules) != count) {
    return PyErr_Format(PyExc_ValueError, "there must be one rule for each position");
  }
  Py_ssize_t num_entries = 0;
  for (Py_ssize_t i = 0; i < count; ++i)
    num_entries += count_entries(PyTuple_GetItem(logprobs, i));
  PyObject* positions = new_array<Position>(count);
  PyObject* entries = new_array<Entry>(num_entries);
  if (positions == nullptr || entries == nullptr) return pair(positions, entries);

  PyObject* last_rule = nullptr;
  std::optional<Rule> rule;
  for (Py_ssize_t i = 0, first = 0; i < count; ++i) {
    if (PyObject* next = PyTuple_GetItem(rules, i); next != last_rule) {
      rule = read_rule(last_rule = next);
    }
    PyObject* listed = PyTuple_GetItem(logprobs, i);
    const int size = count_entries(listed);
    if (rule && size > 0 && first + size <= num_entries &&
        read_entries(listed, allow_tail, items<Entry>(entries) + first)) {
      items<Position>(positions)[i] = {*rule, first, size};
      first += size;
    }
  }
  return pair(positions, entries);
}

PyObject* draw_packed(PyObject*, PyObject* args) {
  PyObject *positions, *entries;
  const char* seed;
  Py_ssize_t seed_size;
  long long first_position;
  if (!PyArg_ParseTuple(args, "YYy#L", &positions, &entries, &seed, &seed_size,
                        &first_position)) {
    return nullptr;
  }
  const Py_ssize_t count = PyByteArray_Size(positions) / sizeof(Position);
  PyObject* drawn = new_array<int32_t>(count);
  PyObject* weights = new_array<int32_t>(PyByteArray_Size(entries) / sizeof(Entry));
  if (drawn != nullptr && weights != nullptr) {
    const Batch batch{items<Position>(positions),
                      items<Entry>(entries),
                      seed,
                      seed_size,
                      first_position,
                      items<int32_t>(drawn),
                      items<int32_t>(weights)};
    PyThreadState* state = PyEval_SaveThread();
    draw_on_cpu(batch, count);
    PyEval_RestoreThread(state);
  }
  return pair(drawn, weights);
}

PyObject* sample(PyObject*, PyObject* args) {
  const char* bytes;
  Py_ssize_t size;
  int num_threads, most_simd = int(Simd::kAvx512);
  if (!PyArg_ParseTuple(args, "y#i|i", &bytes, &size, &num_threads, &most_simd))
    return nullptr;
  if (size != sizeof(Step))
    return PyErr_Format(PyExc_ValueError, "not a Step: rebuild csrc/");
  Step step;
  memcpy(&step, bytes, sizeof step);
  PyThreadState* state = PyEval_SaveThread();
  const bool done =
      sample_on_cpu(step, num_threads, std::min(best_simd(), Simd(most_simd)));
  PyEval_RestoreThread(state);
  if (!done) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"pack", pack, METH_VARARGS,
     "(logprobs, rules, allow_tail) -> (positions, entries)"},
    {"draw_packed", draw_packed, METH_VARARGS,
     "(positions, entries, base_seed, first_position) -> (drawn, weights)"},
    {"sample", sample, METH_VARARGS, "(step, num_threads, most_simd=2) -> None"},
    {"split_body", split_body, METH_VARARGS, "(text) -> (envelope, located, ends)"},
    {"locate_positions", locate_positions, METH_VARARGS, "(text) -> located"},
    {"encode_positions", encode_positions, METH_VARARGS, "(text, located) -> bytes"},
    {"draw_positions", draw_positions, METH_VARARGS,
     "(text, located, rule, allow_tail, base_seed, standings, *draws) -> None"},
    {},
};

int add_sizes(PyObject* self) {
  if (PyModule_AddIntConstant(self, "POSITION_SIZE", sizeof(Position)) < 0) return -1;
  return PyModule_AddIntConstant(self, "ENTRY_SIZE", sizeof(Entry));
}

PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(add_sizes)}, {}};

PyModuleDef module = {PyModuleDef_HEAD_INIT,
                      "_exact_draw",
                      nullptr,
                      0,
                      methods,
                      slots,
                      nullptr,
                      nullptr,
                      nullptr};

}  // namespace
}  // namespace exact_draw

PyMODINIT_FUNC PyInit__exact_draw() { return PyModuleDef_Init(&exact_draw::module); }
