// SPDX-License-Identifier: Apache-2.0
// The calls that work on positions as JSON text. Part of python_module.cpp.
#pragma once

#include <Python.h>

#include <memory>
#include <stdexcept>

#include "body_scanner.h"
#include "position_rows.h"
#include "python_readers.h"

namespace exact_draw {
namespace {

// An argument for "y#".
struct Bytes {
  const char* data;
  Py_ssize_t size;

  operator std::string_view() const { return {data, size_t(size)}; }
};

// An argument for "y*" or "w*": a contiguous NumPy array of T.
template <class T>
struct Array {
  Py_buffer view{};

  ~Array() { PyBuffer_Release(&view); }
  T* data() const { return static_cast<T*>(view.buf); }
  int64_t size() const { return view.len / int64_t(sizeof(T)); }
};

// Returns false, with an exception set, if `work` throws.
template <class Work>
bool without_gil(Work work) {
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::bad_alloc&) {
    PyEval_RestoreThread(state);
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyEval_RestoreThread(state);
    return PyErr_Format(PyExc_ValueError, "%s", error.what());
  }
  PyEval_RestoreThread(state);
  return true;
}

template <class Items>
PyObject* as_bytes(const Items& items) {
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(items.data()),
                                   items.size() * sizeof items[0]);
}

// Parses again, so that no offset from Python is trusted.
void read_located(std::string_view text, const Located& located, CpuTeam team,
                  Listing& out) {
  if (uint64_t(located.begin) > text.size() ||
      !PositionParser(text, located.begin).read(team, out) ||
      out.count != located.count) {
    throw std::invalid_argument("there is no such position in the text");
  }
}

PyObject* split_body(PyObject*, PyObject* args) {
  Bytes text;
  if (!PyArg_ParseTuple(args, "y#", &text.data, &text.size)) return nullptr;
  ScannedBody body;
  if (!without_gil([&] { body = scan_body(text); })) return nullptr;
  return Py_BuildValue("NNN", as_bytes(body.envelope), as_bytes(body.positions),
                       as_bytes(body.ends));
}

PyObject* locate_positions(PyObject*, PyObject* args) {
  Bytes text;
  if (!PyArg_ParseTuple(args, "y#", &text.data, &text.size)) return nullptr;
  std::vector<Located> located;
  if (!without_gil([&] { scan_positions(text, 0, CpuTeam{}, located); }))
    return nullptr;
  return as_bytes(located);
}

PyObject* encode_positions(PyObject*, PyObject* args) {
  Bytes text;
  Array<const Located> located;
  if (!PyArg_ParseTuple(args, "y#y*", &text.data, &text.size, &located.view))
    return nullptr;
  std::unique_ptr<char[]> encoded;
  char* end = nullptr;
  const bool done = without_gil([&] {
    size_t entries = 0;
    for (int64_t i = 0; i < located.size(); ++i)
      entries += 1 + std::clamp<int64_t>(located.data()[i].count, 0, kMaxEntries);
    encoded.reset(end = new char[entries * kMaxEncodedEntry]);
    const CpuTeam team;
    Listing listing;
    for (int64_t i = 0; i < located.size(); ++i) {
      read_located(text, located.data()[i], team, listing);
      end = encode_for_digest(text, listing, end);
    }
  });
  return done ? PyBytes_FromStringAndSize(encoded.get(), end - encoded.get()) : nullptr;
}

PyObject* draw_positions(PyObject*, PyObject* args) {
  Bytes text, seed;
  Array<const Located> located;
  PyObject* rule_fields;
  int allow_tail;
  Array<Standing> standings;
  Array<int64_t> tokens;
  Array<int32_t> ids, weights;
  Array<double> logprobs, numbers, tail_numbers;
  if (!PyArg_ParseTuple(args, "y#y*Ops#w*w*w*w*w*w*w*", &text.data, &text.size,
                        &located.view, &rule_fields, &allow_tail, &seed.data,
                        &seed.size, &standings.view, &tokens.view, &ids.view,
                        &logprobs.view, &weights.view, &numbers.view,
                        &tail_numbers.view)) {
    return nullptr;
  }
  const int64_t count = located.size();
  if (count == 0 ||
      std::min({standings.size(), tokens.size(), numbers.size(), tail_numbers.size()}) <
          count ||
      logprobs.size() != ids.size() || weights.size() != ids.size()) {
    return PyErr_Format(PyExc_ValueError, "there must be one row for each position");
  }
  const DrawRows rows{ids.size() / count, tokens.data(),  ids.data(),
                      logprobs.data(),    weights.data(), numbers.data(),
                      tail_numbers.data()};
  const std::optional<Rule> rule = read_rule(rule_fields);
  const bool done = without_gil([&] {
    const CpuTeam team;
    const Generators generators(seed.data, seed.size);
    Listing listing;
    for (int64_t i = 0; i < count; ++i) {
      read_located(text, located.data()[i], team, listing);
      standings.data()[i] =
          rule && listing.count <= rows.width
              ? draw_row(team, text, listing, *rule, allow_tail, generators, i, rows)
              : kLeftToPython;
    }
  });
  return done ? Py_NewRef(Py_None) : nullptr;
}

}  // namespace
}  // namespace exact_draw
