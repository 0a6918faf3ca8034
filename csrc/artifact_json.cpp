// SPDX-License-Identifier: Apache-2.0
// vllm._artifact_json: writes one position of an artifact, straight from its listing.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <array>
#include <charconv>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace {

// As in vllm/v1/sample/ops/draw_layout.py.
struct Entry {
  int64_t token_id, millionths;
};
constexpr int64_t kTailId = -2;
constexpr size_t kMostEntries = 65;

constexpr size_t kLongestInteger = 20;
constexpr size_t kLongestEntry = 2 * kLongestInteger + sizeof R"("":"-.",)";

constexpr auto kThreeDigits = [] {
  std::array<char, 3 * 1000 + 3> table{};  // Four bytes can be read from any digit.
  for (int n = 0; n < 1000; n++)
    for (int place = 2, rest = n; place >= 0; place--, rest /= 10)
      table[3 * n + place] = char('0' + rest % 10);
  return table;
}();

// Each writer returns the end of its text, and may scribble on three bytes after it.

char* write_text(char* out, std::string_view text) {
  memcpy(out, text.data(), text.size());
  return out + text.size();
}

char* write_three_digits(char* out, uint32_t value) {
  memcpy(out, &kThreeDigits[3 * value], 4);
  return out + 3;
}

// Most numbers are short, and of a length that a branch would mispredict.
char* write_integer(char* out, uint64_t value) {
  if (value >= 1'000'000) return std::to_chars(out, out + kLongestInteger, value).ptr;
  const uint32_t thousands = uint32_t(value) / 1000, units = uint32_t(value) % 1000;
  const uint32_t first = thousands ? thousands : units;
  const int zeros = (first < 100) + (first < 10);
  memcpy(out, &kThreeDigits[3 * first + zeros], 4);
  out += 3 - zeros;
  return thousands ? write_three_digits(out, units) : out;
}

char* write_logprob(char* out, int64_t millionths) {
  const uint64_t size = millionths < 0 ? -uint64_t(millionths) : millionths;
  const uint32_t fraction = size % 1'000'000;
  *out = '-';
  out = write_integer(out + (millionths < 0), size / 1'000'000);
  out = write_text(out, ".");
  return write_three_digits(write_three_digits(out, fraction / 1000), fraction % 1000);
}

char* write_position(char* out, uint64_t token, const Entry* entries, size_t count) {
  out = write_integer(write_text(out, R"({"token":")"), token);
  out = write_text(out, R"(","logprobs":{)");
  for (size_t i = 0; i < count; i++) {
    const Entry entry = entries[i];
    out = write_text(out, "\"");
    out = entry.token_id == kTailId ? write_text(out, "tail")
                                    : write_integer(out, entry.token_id);
    out = write_logprob(write_text(out, R"(":")"), entry.millionths);
    out = write_text(out, "\",");
  }
  return write_text(out - (count > 0), "}}");
}

PyObject* position_json(PyObject*, PyObject* args) {
  Py_ssize_t token;
  Py_buffer listing;
  if (!PyArg_ParseTuple(args, "ny*", &token, &listing)) return nullptr;
  PyObject* json = nullptr;
  const size_t count = listing.len / sizeof(Entry);
  if (listing.itemsize != sizeof(int64_t) || listing.len % sizeof(Entry) ||
      count > kMostEntries) {
    PyErr_Format(PyExc_ValueError, "a listing is at most %zu pairs of int64",
                 kMostEntries);
  } else {
    char text[(kMostEntries + 2) * kLongestEntry];
    const char* end =
        write_position(text, token, static_cast<const Entry*>(listing.buf), count);
    json = PyBytes_FromStringAndSize(text, end - text);
  }
  PyBuffer_Release(&listing);
  return json;
}

PyMethodDef methods[] = {
    {"position_json", position_json, METH_VARARGS, "(token, listing) -> bytes"},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT,
                      "_artifact_json",
                      nullptr,
                      0,
                      methods,
                      nullptr,
                      nullptr,
                      nullptr,
                      nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__artifact_json() { return PyModuleDef_Init(&module); }
